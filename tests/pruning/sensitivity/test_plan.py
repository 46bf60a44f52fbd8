"""sl.plan. Time is counted here and not measured; benchmarks/plan.py has the real thing."""

import copy
import math
import re
from collections import OrderedDict

import kind_samples
import pytest
import torch
import yaml
from common import pruned_copy
from torch import nn
from torch.nn.utils import prune

import sparselayers as sl
from sparselayers.pruning.allocation import speedups

SPARSE_COST, OTHER_WORK = 1.5, 20_000


class Net(nn.Module):
    """`each` runs for 16 rows of an example, and `once` and the delicate `head` for one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.each = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.once, self.head = nn.Linear(32, 32), nn.Linear(32, 2)

    def forward(self, x):
        for scale, layer in zip((1.0, 0.3, 0.1), self.each, strict=True):
            x = x + scale * layer(x).tanh()
        return self.head(self.once(x.mean(1)).tanh())


def inputs(seed=0):
    return list(torch.randn(4, 64, 16, 32, generator=torch.Generator().manual_seed(seed)))


def work_of(model, run, sparse_cost=SPARSE_COST):
    work = [0 if hasattr(model, "in_features") else OTHER_WORK]

    def count(layer, arguments):
        is_sparse = isinstance(layer, sl.SparseLinear)
        weights = sparse_cost * layer.nnz if is_sparse else layer.weight.numel()
        work.append(weights * arguments[0][..., 0].numel() / 4)

    layers = [each for each in model.modules() if hasattr(each, "in_features")]
    hooks = [layer.register_forward_pre_hook(count) for layer in layers]
    with torch.no_grad():
        run(model)
    for hook in hooks:
        hook.remove()
    return sum(work)


@pytest.fixture
def trials(monkeypatch):
    """What was timed. A sparse layer seems a third faster alone than it is in the model."""
    timed = []

    def seconds_of(rivals, run, rounds):
        timed.append(rivals[0])
        cost = 1.0 if hasattr(rivals[0], "in_features") else SPARSE_COST
        return [work_of(rival, run, cost) for rival in rivals]

    monkeypatch.setattr(speedups, "seconds_of", seconds_of)
    return timed


def pruned(dense, recipe, batches=None):
    return pruned_copy(dense, recipe, calibration=batches or inputs())


def speedup_of(model, dense):
    before, after = (work_of(each, lambda m: m(inputs()[0])) for each in (dense, model))
    return before / after


def error_of(model, dense):
    x = torch.cat(inputs(seed=1))
    return (model(x) - dense(x)).square().mean().item()


def sparsities_of(recipe):
    return {name: rule.sparsity for rule in recipe.prune for name in rule.targets}


@pytest.mark.parametrize("sparsity", [0.3, 0.7, "95%"])
@pytest.mark.sweep
def test_a_total_is_met_with_less_error_than_uniform(sparsity):
    dense = Net()
    recipe = sl.plan(dense, inputs(), sparsity=sparsity)
    model, uniform = pruned(dense, recipe), pruned(dense, {"sparsity": sparsity, "method": "admm"})
    assert sl.summary(model).parameters == pytest.approx(sl.summary(uniform).parameters, abs=3)
    assert error_of(model, dense) < 0.8 * error_of(uniform, dense)


@pytest.mark.parametrize("speedup", [1.3, 2, 4])
@pytest.mark.slow
def test_a_speedup_is_met_with_less_error_than_uniform(trials, speedup):
    dense = Net()
    recipe = sl.plan(dense, inputs(), speedup=speedup)
    model = pruned(dense, recipe)
    assert speedup <= speedup_of(model, dense) <= 1.06 * speedup
    slower = (s / 50 for s in reversed(range(50)))
    sparsity = next(
        s for s in slower if speedup_of(pruned(dense, {"sparsity": s}), dense) < speedup
    )
    uniform = pruned(dense, {"sparsity": sparsity, "method": "admm"})
    assert error_of(model, dense) < 0.5 * error_of(uniform, dense)
    assert "head" not in sparsities_of(recipe)
    assert sum(isinstance(each, nn.Linear) for each in trials) == 3  # `each` is timed once


@pytest.mark.parametrize("name", ["layer", "a layer!", None])
@pytest.mark.parametrize(
    ("make", "batch"),
    [
        (lambda: nn.Conv2d(16, 16, 3), torch.ones(4, 16, 6, 6).normal_),
        (lambda: nn.GRU(16, 16), torch.ones(6, 4, 16).normal_),
        (lambda: nn.TransformerEncoderLayer(16, 2, 16), torch.ones(6, 4, 16).normal_),
    ],
    ids=["convolution", "recurrent", "attention"],
)
@pytest.mark.sweep("recurrent-a layer!")
def test_every_kind_is_timed_sparse_under_any_name(monkeypatch, make, batch, name):
    def size_of(model):
        return sum(each.numel() for each in model.parameters())

    monkeypatch.setattr(speedups, "seconds_of", lambda rivals, *_: list(map(size_of, rivals)))
    dense = make() if name is None else nn.Sequential(OrderedDict({name: make()}))
    batches = [batch().clone() for _ in range(4)]
    model = pruned(dense, sl.plan(dense, batches, speedup=3), batches)
    assert 3 <= size_of(dense) / size_of(model) <= 3.2


@pytest.mark.slow
def test_a_speedup_out_of_reach_is_refused_with_the_best(trials):
    dense = Net()
    with pytest.raises(ValueError, match="speedup of 50 cannot be reached") as refusal:
        sl.plan(dense, inputs(), speedup=50)
    best = float(re.search(r"best is ([\d.]+),", str(refusal.value))[1])
    assert best == pytest.approx(speedup_of(pruned(dense, {"sparsity": 0.98}), dense), abs=0.01)
    assert speedup_of(pruned(dense, sl.plan(dense, inputs(), speedup=best)), dense) >= best


@pytest.mark.slow
def test_the_recipe_is_ordinary_and_the_model_stays_as_it_was(trials, tmp_path):
    model = Net()
    sl.sparsify(model, {"targets": "each.0", "sparsity": 0.5})
    prune.l1_unstructured(model.each[1], "weight", 0.5)
    loss = model(inputs()[0]).sum()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    classes = [type(each) for each in model.modules()]
    for goal in ({"sparsity": 0.8}, {"speedup": 2}):
        recipe = sl.plan(model, iter(inputs()), **goal)
        (tmp_path / "plan.yaml").write_text(yaml.safe_dump(recipe.to_dict()))
        assert sl.Recipe.load(tmp_path / "plan.yaml") == recipe
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [type(each) for each in model.modules()] == classes
    assert all(each.training and not each._forward_pre_hooks for each in (model, model.once))
    assert all(each.grad is None for each in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    loss.backward()  # its graph is still good


@pytest.mark.parametrize("name", kind_samples.SAMPLES)
@pytest.mark.sweep("attention", "grouped")
def test_every_kind_is_planned_and_timed(name):
    dense, batches = kind_samples.sample(name), [kind_samples.batch(seed) for seed in range(4)]
    if name == "grouped":
        with pytest.raises(ValueError, match="none can be pruned: `all` spares"):
            sl.plan(dense, batches, sparsity=0.6)
        return
    recipe = sl.plan(dense, batches, sparsity=0.6)
    assert list(sparsities_of(recipe)) == ["layer"]
    assert sl.summary(pruned(dense, recipe, batches)).sparsity == pytest.approx(0.6, abs=0.01)
    with pytest.raises(ValueError, match="cannot be reached"):
        sl.plan(dense, batches, speedup=1e6)


def test_odd_names_shared_weights_and_a_bare_layer():
    names = ("0", "a*", "a,b", "ab", "twin")
    dense = nn.Sequential()
    for name in names:
        dense.add_module(name, nn.Linear(32, 32))
    dense.twin.weight = dense.ab.weight
    recipe = sl.plan(dense, inputs(), sparsity=0.8)
    model = pruned(dense, recipe)
    assert [len(rule.targets) for rule in recipe.prune] == [1, 1, 1, 2]
    for layer, rule in zip(model, recipe.prune, strict=False):
        assert layer.sparsity == pytest.approx(rule.sparsity, abs=1e-3)
    assert model.twin.values is model.ab.values
    assert pruned(dense[0], sl.plan(dense[0], inputs(), sparsity=0.75)).nnz == 256


def test_a_layer_that_the_batches_miss_gets_no_rule():
    model = Net()
    model.spare = nn.Linear(32, 32)
    with pytest.warns(UserWarning, match="'spare', so such layers get no rule"):
        assert "spare" not in sparsities_of(sl.plan(model, inputs(), sparsity=0.5))
    with pytest.warns(UserWarning, match="spare"), pytest.raises(ValueError, match="best is 79"):
        sl.plan(model, inputs(), sparsity=0.9)


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({}, "got neither"),
        ({"sparsity": 0.5, "speedup": 2}, "got both"),
        ({"sparsity": 70}, "Write 0.7 or 70%"),
        ({"sparsity": 0}, "above 0"),
        ({"sparsity": 0.1}, "above the 12.3% that the layers already have"),
        ({"speedup": 0.5}, "above 1"),
        ({"speedup": math.nan}, "above 1"),
        ({"speedup": "2x"}, "expected a number"),
    ],
)
def test_bad_goals(goal, message):
    sl.sparsify(model := Net(), {"targets": "once", "sparsity": 0.5})
    with pytest.raises((TypeError, ValueError), match=message):
        sl.plan(model, inputs(), **goal)


@pytest.mark.parametrize("goal", [{"sparsity": 0.5}, {"speedup": 2}])
def test_a_batch_that_does_not_fit_is_named(goal):
    with pytest.raises(ValueError, match=r"batch 1 fails as model\(float32\[99, 99, 7\]\)"):
        sl.plan(Net(), [inputs()[0], torch.ones(99, 99, 7)], **goal)
