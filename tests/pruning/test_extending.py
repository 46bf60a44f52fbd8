"""A layer kind and a pruning method of one's own, made here with no edit to the package."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.nn.conversion import kinds
from sparselayers.nn.formats.weight import Layout
from sparselayers.nn.module import SparseModule
from sparselayers.pruning import methods
from sparselayers.recipe.rules import METHOD_NAMES


class LowRank(nn.Module):
    """Two weights, which are stored as (in, out)."""

    def __init__(self, features, rank):
        super().__init__()
        self.down = nn.Parameter(torch.randn(features, rank, dtype=torch.float64))
        self.up = nn.Parameter(torch.randn(rank, features, dtype=torch.float64))

    def forward(self, input):
        return (input @ self.down).tanh() @ self.up


class SparseLowRank(SparseModule):
    def forward(self, input):
        return self._product("up", self._product("down", input).tanh())


class LowRankKind(kinds.Kind):
    name, rule_type, layer, stock = "low_rank", "LowRank", SparseLowRank, LowRank

    def weight_names(self, module):
        return ("down", "up")

    def layout(self, module, name, stock_shape):
        return Layout(stock_shape[::-1], stock_shape[::-1], is_transposed=True)


class Restless(methods.Method):
    """Keeps the weights whose gradients have been largest in all."""

    name, needs_training = "restless", True

    def on_gradient(self, slot, gradient):
        state = slot.sparse.state
        state["total"] = state.get("total", 0) + gradient.abs()

    def scores(self, slot, entries, generator, name):
        return slot.sparse.state["total"]


@pytest.fixture(autouse=True)
def _registered():
    kinds.register_kind(LowRankKind), methods.register(Restless)
    yield
    kinds.KINDS.pop(0), methods.METHODS.pop("restless"), METHOD_NAMES.pop("restless")


def build():
    torch.manual_seed(0)
    return nn.Sequential(LowRank(8, 6), nn.Linear(8, 4, dtype=torch.float64))


def batch(step):
    return torch.randn(16, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def top(scores, count, dim=None):
    flat = scores.reshape(-1) if dim is None else scores
    best = flat.topk(count, dim=dim or 0).indices
    return torch.zeros_like(flat, dtype=torch.bool).scatter(dim or 0, best, True).view_as(scores)


def test_the_kind_is_pruned_saved_loaded_and_densified(tmp_path):
    model, twin = build(), build()
    report = sl.sparsify(model, {"types": "LowRank", "sparsity": 0.75})
    assert {name: row.shape for name, row in report.layers.items()} == {
        "0.down": (6, 8),
        "0.up": (8, 6),
    }
    for weight in (twin[0].down, twin[0].up):
        weight.data *= top(weight.abs(), 12)
    assert_close(model(batch(0)), twin(batch(0)))
    sl.save(model, tmp_path / "model")
    assert torch.equal(sl.load(build(), tmp_path / "model")(batch(0)), model(batch(0)))
    assert list(sl.tune(model, batch(0))) == ["0.down", "0.up"]
    assert type(sl.densify(model)[0]) is LowRank
    assert list(model.state_dict()) == list(twin.state_dict())
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_the_kind_is_calibrated():
    model, stock, input = build(), build()[0], batch(0) * torch.arange(1, 9)
    recipe = {"types": "LowRank", "sparsity": 0.5, "method": "wanda"}
    sl.sparsify(model, recipe, calibration=[input])
    sl.densify(model)
    for name, rows in [("down", input), ("up", (input @ stock.down).tanh())]:
        scores = getattr(stock, name).abs() * rows.norm(dim=0)[:, None]
        assert torch.equal(getattr(model[0], name) != 0, top(scores, len(scores) // 2, dim=0))


RECIPE = {
    "types": ["LowRank", "Linear"],
    "sparsity": 0.75,
    "method": "restless",
    "schedule": {"type": "linear", "end": 6, "every": 2},
}


def begin():
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return model, optimizer, sl.Pruner(model, RECIPE, optimizer)


def train(model, optimizer, pruner, steps):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)).sin().sum().backward()
        optimizer.step()
        pruner.step()


def test_the_methods_state_follows_the_pattern():
    run, twin = begin(), build()
    optimizer = torch.optim.Adam(twin.parameters(), 0.01)
    weights = [twin[0].down, twin[0].up, twin[1].weight]
    totals, masks = ([torch.full_like(each, start) for each in weights] for start in (0, 1))
    for step in range(1, 7):
        optimizer.zero_grad()
        twin(batch(step)).sin().sum().backward()
        optimizer.step()
        for weight, total, mask in zip(weights, totals, masks, strict=True):
            total += weight.grad.abs()
            if step % 2 == 0:
                mask *= top(total * mask, round(weight.numel() * (1 - step / 8)))
            weight.data *= mask
    train(*run, range(1, 7))
    assert_close(sl.densify(run[0]).state_dict(), twin.state_dict())


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_resumes_with_the_methods_state(order, tmp_path):
    whole, resumed = begin(), begin()
    train(*whole, range(3))
    torch.save([part.state_dict() for part in whole], tmp_path / "run")
    copied = copy.deepcopy(whole)
    for part, state in list(zip(resumed, torch.load(tmp_path / "run"), strict=True))[::order]:
        part.load_state_dict(state)
    for run in (whole, resumed, copied):
        train(*run, range(3, 8))
        assert_close(run[0].state_dict(), whole[0].state_dict(), rtol=0, atol=0)
