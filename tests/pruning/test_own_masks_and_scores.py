"""The user's masks and scoring functions, and movement pruning."""

import copy

import pytest
import torch
from kind_samples import EVERYTHING, SAMPLES, batch, masked, masks_of, sample
from pruning.models import assert_unchanged, largest, mask_of, mlp, snapshot
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.nn.slot import slots_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("name", SAMPLES)
def test_a_mask_in_the_stock_shape_becomes_the_pattern(name):
    model, dense = sample(name), sample(name)
    slot = slots_of(model.layer)[0]
    mask = torch.rand(slot.parameter.shape) < 0.3
    report = sl.sparsify(model, masks={slot.label("layer"): mask})
    assert list(report.layers) == [slot.label("layer")]
    assert torch.equal(masks_of(model)[f"layer.{slot.name}"], mask)
    assert_close(model(batch(0)), masked(dense, model)(batch(0)))


def test_a_schedule_prunes_on_from_a_mask_that_keeps_zeros():
    layer, mask = nn.Linear(10, 10), torch.arange(100).view(10, 10) % 2 == 0
    layer.weight.data[0] = 0
    weight = layer.weight.detach().clone()
    pruner = sl.Pruner(layer, {"sparsity": 0.8, "schedule": {"end": 1}}, None, masks={"": mask})
    assert torch.equal(mask_of(layer), mask)
    pruner.step()
    assert torch.equal(mask_of(layer), largest(weight.abs() * mask, 20))
    sl.Pruner(layer, None, None, masks={"": mask})
    assert torch.equal(layer.to_dense(), weight * largest(weight.abs() * mask, 20))
    assert layer.nnz == 50


def test_a_mask_on_a_table_takes_its_head_along():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    model[1].weight, mask = model[0].weight, torch.rand(6, 4) < 0.5
    with pytest.raises(ValueError, match="one weight"):
        sl.sparsify(model, masks={"0": mask, "1": ~mask})
    sl.sparsify(model, masks={"0": mask})
    assert model[1].values is model[0].values


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda good: {"2.weight": good}, ValueError, "Name the module"),
        (lambda good: {"1": good}, ValueError, "names no weight"),
        (lambda good: {"2": good[1:]}, ValueError, "its weight's shape"),
        (lambda good: {"2": good.float()}, TypeError, "boolean tensor.*float32"),
        (lambda good: {"2": good.numpy()}, TypeError, "got ndarray"),
    ],
)
def test_a_bad_mask_is_refused_before_the_model_is_touched(bad, error, message):
    model = mlp()
    before, (first, second) = snapshot(model), (model[at].weight > 0 for at in (0, 2))
    with pytest.raises(error, match=message):
        sl.sparsify(model, masks={"0": first, **bad(second)})
    assert_unchanged(model, before)


@pytest.mark.parametrize("name", ["linear", "Conv1D", "grouped"])
def test_a_function_sees_values_gradient_and_pattern_in_one_order(name):
    def saliency(weight):
        seen.append((weight.name, sl.SparseMatrix(weight.pattern, weight.grad).to_dense()))
        return weight.values.mul_(weight.grad)

    model, dense, seen = sample(name), sample(name), []
    for each in (model, dense):
        each(batch(0)).sin().sum().backward()
    weight = dense.layer.weight
    for sparsity in (0.5, 0.75):  # while dense, then while sparse
        sl.sparsify(model, {**EVERYTHING, "sparsity": sparsity, "method": saliency})
        expected = largest(weight * weight.grad, round(weight.numel() * (1 - sparsity)))
        assert torch.equal(masks_of(model)["layer.weight"], expected)
    assert_close(model(batch(0)), masked(dense, model)(batch(0)))
    assert seen[0][0] == "layer"
    assert_close(seen[0][1], weight.grad.t() if name == "Conv1D" else weight.grad.flatten(1))


def test_negative_scores_follow_a_schedule_and_a_structure():
    layer = nn.Linear(8, 4)
    smallest = layer.weight.abs().view(-1, 4).argsort(1).argsort(1).view(4, 8) < 2
    rule = {"structure": "2:4", "method": lambda w: -w.values.abs(), "schedule": {"end": 2}}
    pruner = sl.Pruner(layer, rule, None)
    pruner.step(), pruner.step()
    assert torch.equal(mask_of(layer), smallest)


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda w: w.values[1:], r"shape \(16,\), got \(15,\)"),
        (lambda w: w.values * torch.nan, "NaN"),
    ],
)
def test_bad_scores_are_named(score, message):
    with pytest.raises(ValueError, match=message):
        sl.sparsify(nn.Linear(4, 4), {"sparsity": 0.5, "method": score})


MOVEMENT = {"sparsity": 0.75, "method": "movement", "schedule": {"start": 3, "end": 3}}


@pytest.mark.parametrize("scale", [None, 1024.0])
def test_movement_sums_minus_weight_times_gradient_though_the_loop_clears_it(scale):
    layer = nn.Linear(16, 8, dtype=torch.float32)
    twin, terms = copy.deepcopy(layer), []
    own, theirs = (torch.optim.SGD(each.parameters(), 0.1, fused=True) for each in (layer, twin))
    scaler = torch.amp.GradScaler("cpu", scale or 1, growth_interval=1, enabled=bool(scale))
    pruner = sl.Pruner(layer, MOVEMENT, own)
    for step in range(3):
        scaler.scale(layer(batch(step).float()).sin().mean()).backward()
        scaler.step(own), scaler.update(), own.zero_grad(), pruner.step()
        twin(batch(step).float()).sin().mean().backward()
        terms.append(-twin.weight.detach() * twin.weight.grad)
        theirs.step(), theirs.zero_grad()
    terms = torch.stack(terms)
    assert torch.equal(mask_of(layer), largest(terms.sum(0) + 3 * terms.norm(dim=0), 32))
    assert "methods" not in pruner.state_dict()


def test_movement_says_when_it_has_nothing_to_learn_from():
    for prune in (
        lambda m: sl.sparsify(m, MOVEMENT),
        lambda m: sl.Pruner(m, {**MOVEMENT, "schedule": None}, None),
    ):
        with pytest.raises(sl.RecipeError, match="learns its scores in training"):
            prune(nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="movement saw no gradient"):
        sl.Pruner(nn.Linear(4, 4), MOVEMENT, None).step()


def test_reconstruction_says_that_it_cannot_make_up_for_masks():
    model, masks = nn.Sequential(nn.Linear(8, 8)), {"0": torch.eye(8, dtype=torch.bool)}
    recipe = {"sparsity": 0.9, "reconstruct": {}}
    with pytest.warns(UserWarning, match="aim at the masked model"):
        sl.sparsify(model, recipe, masks=masks, calibration=[torch.randn(4, 8)])
