"""Movement where its plain sum is noise: the model already does what it is trained to do."""

import copy

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import sparselayers as sl


def train(model, loss_of, steps, recipe=None):
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    pruner = sl.Pruner(model, recipe, optimizer) if recipe else None
    for rows in torch.randint(1300, (steps, 32), generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        loss_of(rows).backward()
        optimizer.step()
        if pruner:
            pruner.step()


@pytest.mark.slow
def test_under_distillation_alone_the_standard_errors_halve_the_divergence(monkeypatch):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    teacher = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 10))
    train(
        teacher, lambda rows: nn.functional.cross_entropy(teacher(images[rows]), labels[rows]), 400
    )

    def divergence():
        model = copy.deepcopy(teacher)
        distil = sl.Distillation(model, teacher, outputs="softmax")
        schedule = {"start": 30, "end": 120, "every": 15}
        recipe = {"targets": "0", "sparsity": 0.93, "method": "movement", "schedule": schedule}
        train(model, lambda rows: distil(images[rows]), 150, recipe)
        own, wanted = (each(images[1300:]).log_softmax(1) for each in (model, teacher))
        return nn.functional.kl_div(own, wanted, log_target=True, reduction="batchmean")

    with_errors = divergence()
    monkeypatch.setattr("sparselayers.pruning.methods.movement._STANDARD_ERRORS", 0)
    assert with_errors < divergence() / 2
