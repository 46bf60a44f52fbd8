"""Gradual pruning in a training loop, and resuming it."""

import copy
import functools
import io
import json

import pytest
import torch
from pruning.models import batch, largest, linears, mask_of, mlp, train_step
from torch import nn
from torch.optim import SGD, AdamW
from torch.testing import assert_close

import sparselayers as sl

GRADUAL = {"sparsity": 0.9, "schedule": {"start": 2, "end": 9, "every": 3, "initial": 0.2}}
CUBIC = {2: 0.2, 5: 0.9 - 0.7 * (4 / 7) ** 3, 8: 0.9 - 0.7 * (1 / 7) ** 3, 9: 0.9}
OPTIMIZERS = {
    "sgd": functools.partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "fused sgd": functools.partial(SGD, lr=0.1, momentum=0.9, fused=True),
    "adamw": functools.partial(AdamW, lr=0.02, amsgrad=True),
    "foreach adamw": functools.partial(AdamW, lr=0.02, foreach=True),
    "fused adamw": functools.partial(AdamW, lr=0.02, fused=True),
}


class MaskedTraining:
    """The oracle: a dense model whose gradients and weights are multiplied by masks."""

    def __init__(self, model, sparsities, optimizer):
        self.weights = [layer.weight for layer in linears(model)]
        self.masks = [torch.ones_like(weight, dtype=torch.bool) for weight in self.weights]
        self.sparsities, self.steps = sparsities, 0
        for index, weight in enumerate(self.weights):
            weight.register_hook(lambda gradient, index=index: gradient * self.masks[index])

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for weight, mask in zip(self.weights, self.masks, strict=True):
            if self.steps in self.sparsities:
                nnz = round(weight.numel() * (1 - self.sparsities[self.steps]))
                mask.copy_(largest(torch.where(mask, weight.abs(), -1), nnz))
            weight *= mask


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_matches_masked_dense_training(name, backend):
    model = mlp()
    reference = copy.deepcopy(model)
    for each, make, plan in ((model, sl.Pruner, GRADUAL), (reference, MaskedTraining, CUBIC)):
        optimizer = OPTIMIZERS[name](each.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 14)
        train_step(each, optimizer, 99)
        pruner = make(each, plan, optimizer)
        for step in range(12):
            # The loss outlives the update, as it does in most loops.
            loss = train_step(each, optimizer, step, pruner)
            scheduler.step()
        assert loss.isfinite()
    assert sl.summary(model).nnz == 72
    assert_close(sl.densify(model).state_dict(), reference.state_dict(), rtol=1e-9, atol=1e-10)


def test_adamw_clipping_and_autocast_together_match_masked_dense_training():
    model = mlp(dtype=torch.float32)
    reference = copy.deepcopy(model)
    losses = []
    for each, make, plan in (
        (model, sl.Pruner, {"sparsity": 0.7, "schedule": {"start": 1, "end": 1}}),
        (reference, MaskedTraining, {1: 0.7}),
    ):
        optimizer = AdamW(each.parameters(), 0.01)
        pruner = make(each, plan, optimizer)
        pruner.step()
        losses.append([])
        for _ in range(12):
            input, target = batch(0, rows=32, dtype=torch.float32)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = nn.functional.mse_loss(each(input).float(), target)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(each.parameters(), 0.05)
            optimizer.step()
            pruner.step()
            losses[-1].append((loss.item(), norm.item()))
    sparse, dense = torch.tensor(losses)
    assert dense[-1, 0] < 0.9 * dense[0, 0]
    assert_close(sparse, dense, rtol=2**-6, atol=0)  # four roundings of bfloat16


def test_values_gradients_optimizer_state_and_the_file_shrink(tmp_path):
    def bytes_held():
        states = [tensor for state in optimizer.state.values() for tensor in state.values()]
        tensors = [*model.parameters(), *(each.grad for each in model.parameters()), *states]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    model = mlp(16, 200, 200, 4, dtype=torch.float32)
    optimizer = AdamW(model.parameters())
    train_step(model, optimizer, 0)
    dense = bytes_held()
    sl.save(model, tmp_path / "dense")
    sl.sparsify(model, 0.9, optimizer=optimizer)
    sl.save(model, tmp_path / "sparse")
    assert bytes_held() < 0.11 * dense
    assert (tmp_path / "sparse").stat().st_size < 0.18 * (tmp_path / "dense").stat().st_size


@pytest.mark.parametrize(
    ("schedule", "counts"),
    [
        (None, [20] * 7),
        ({"end": 0}, [20] * 7),
        ({"start": 2, "end": 2}, [100, 100, 20, 20, 20, 20, 20]),
        ({"type": "linear", "end": 4, "every": 1}, [100, 80, 60, 40, 20, 20, 20]),
        ({"type": "linear", "end": 4, "every": 3, "initial": 0.4}, [60, 60, 60, 30, 20, 20, 20]),
        ({"start": 1, "end": 5, "every": 2, "initial": 0.4}, [100, 60, 60, 25, 25, 20, 20]),
    ],
    ids=str,
)
def test_steps_count_from_one(schedule, counts):
    layer = nn.Linear(10, 10)
    pruner = sl.Pruner(layer, {"sparsity": 0.8, "schedule": schedule}, None)
    for nnz in counts:
        assert layer.nnz == nnz
        pruner.step()


@pytest.mark.parametrize("method", ["magnitude", "random", "wanda", "sparsegpt"])
@pytest.mark.parametrize("structure", ["unstructured", "1:4", "2x2"])
def test_every_method_and_structure_follows_a_schedule(structure, method):
    model = mlp()
    optimizer = AdamW(model.parameters(), 0.01)
    schedule = {"type": "linear", "end": 3, "every": 1}
    recipe = {"sparsity": 0.75, "method": method, "structure": structure, "schedule": schedule}
    once = iter([batch(0, rows=64)[0]])
    pruner = sl.Pruner(model, recipe, optimizer, calibration=once)
    for step in range(1, 4):
        before = [mask_of(layer) for layer in linears(model)]
        train_step(model, optimizer, step, pruner)
        for layer, earlier in zip(linears(model), before, strict=True):
            mask = mask_of(layer)
            assert layer.sparsity == step / 4
            assert not (mask & ~earlier).any()
            if structure == "1:4":
                assert (mask.view(-1, 4).sum(1) >= 1).all()
            if structure == "2x2":
                assert not (mask.view(len(mask) // 2, 2, -1, 2).sum((1, 3)) % 4).any()


def test_an_embedding_with_sparse_gradients_is_pruned_while_it_trains():
    table = nn.Embedding(20, 10, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters(), 0.1)
    pruner = sl.Pruner(table, {**GRADUAL, "types": "Embedding"}, optimizer)
    for _ in range(10):
        optimizer.zero_grad()
        table(torch.arange(10)).square().sum().backward()
        optimizer.step()
        pruner.step()
    assert table.nnz == 20
    assert optimizer.state[table.values]["exp_avg"].shape == (20,)


RESUMED = {
    "magnitude": {**GRADUAL, "distribution": "global"},
    "random": {**GRADUAL, "method": "random", "distribution": "erk"},
    "sparsegpt": {**GRADUAL, "method": "sparsegpt"},
    "set": {
        "sparsity": 0.8,
        "method": "random",
        "regrow": {"method": "set", "every": 2, "end": 10},
    },
    "rigl": {"sparsity": 0.8, "method": "random", "regrow": {"every": 2, "end": 10}},
    "gradual rigl": {**GRADUAL, "regrow": {"every": 2, "end": 10}},
}


@pytest.mark.parametrize("stop", [4, 5])
@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_ends_identical_to_one_never_stopped(name, stop):
    def begin(seed):
        torch.manual_seed(seed)
        model = mlp(dtype=torch.float32)
        optimizer = AdamW(model.parameters(), 0.02, fused=True)
        calibration = [batch(0, rows=64, dtype=torch.float32)[0]]
        return model, optimizer, sl.Pruner(model, RESUMED[name], optimizer, calibration=calibration)

    def train(model, optimizer, pruner, steps):
        for step in steps:
            train_step(model, optimizer, step, pruner)

    whole, stopped, resumed, file = begin(0), begin(0), begin(1), io.BytesIO()
    train(*whole, range(12))
    train(*stopped, range(stop))
    torch.save([part.state_dict() for part in stopped], file)
    file.seek(0)
    for part, state in zip(resumed, torch.load(file), strict=True):
        part.load_state_dict(state)
    train(*resumed, range(stop, 12))
    assert_close(resumed[0].state_dict(), whole[0].state_dict(), rtol=0, atol=0)
    assert_close(resumed[1].state_dict()["state"], whole[1].state_dict()["state"], rtol=0, atol=0)
    assert json.dumps(resumed[2].state_dict()) == json.dumps(whole[2].state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epoch": 1}, "with the keys"),
        ({"version": 3}, "version 1 or 2, got 3"),
        ({"step": -1}, "step to be an integer from 0, got -1"),
        ({"step": 7, "nnz": {"0": 1, "2": 1}}, "only one of the two has '4'"),
    ],
)
def test_a_foreign_state_is_refused_whole(change, message):
    pruner = sl.Pruner(mlp(), GRADUAL, None)
    state = pruner.state_dict()
    with pytest.raises(sl.CheckpointError, match=message):
        pruner.load_state_dict({**state, **change})
    assert pruner.state_dict() == state


def test_resuming_without_the_models_state_is_noticed():
    first, second = (sl.Pruner(mlp(), GRADUAL, None) for _ in range(2))
    for _ in range(9):
        first.step()
    second.load_state_dict(first.state_dict())
    with pytest.raises(sl.CheckpointError, match=r"38 weights.*got 384"):
        second.step()


def test_a_pruner_whose_model_was_densified_says_so():
    model = mlp()
    pruner = sl.Pruner(model, {"sparsity": 0.5, "schedule": {"end": 1}}, None)
    sl.densify(model)
    with pytest.raises(RuntimeError, match="make a new Pruner"):
        pruner.step()
