"""Closures, resuming without the Pruner's state, and weight decay, in a plain loop."""

import copy

import pytest
import torch
from common import assert_identical
from integrations.loops import jobs
from integrations.loops.jobs import GRADUAL, RECIPES
from torch import nn

import sparselayers as sl

pytestmark = pytest.mark.filterwarnings("error:.*(saw no|decays)")
BATCHES = jobs.rows(96).split(8)


def begin(recipe):
    model = jobs.network()
    optimizer = jobs.adamw(model)
    return model, optimizer, sl.Pruner(model, recipe, optimizer)


def train(model, optimizer, pruner, batches):
    for x in batches:
        optimizer.zero_grad()
        jobs.loss_of(model, x).backward()
        optimizer.step()
        if pruner:
            pruner.step()


def saved_after(recipe, steps):
    train(*(run := begin(recipe)), BATCHES[:steps])
    return copy.deepcopy([part.state_dict() for part in run])


@pytest.mark.parametrize("is_named", [False, True])
def test_movement_sees_the_gradient_that_a_closure_computes(is_named):
    model, optimizer, pruner = begin(RECIPES["movement"])
    for x in BATCHES:

        def closure(x=x):
            optimizer.zero_grad()
            (loss := jobs.loss_of(model, x)).backward()
            return loss

        assert (optimizer.step(closure=closure) if is_named else optimizer.step(closure)) > 0
        optimizer.zero_grad()
        pruner.step()
    jobs.assert_like_twin(model, jobs.twin(BATCHES, method="movement"))


@pytest.mark.parametrize(
    ("name", "steps", "parts"),
    [("magnitude", 1, 2), ("magnitude", 5, 2), ("magnitude", 5, 1), ("set", 5, 2), ("set", 11, 2)],
)
def test_a_schedule_that_would_start_over_raises(name, steps, parts):
    states, run = saved_after(RECIPES[name], steps), begin(RECIPES[name])
    for part, state in zip(run[:parts], states, strict=False):
        part.load_state_dict(state)
    for _ in range(2):
        with pytest.raises(sl.CheckpointError, match=r"start over.*pruner\.state_dict"):
            train(*run, BATCHES)
    assert run[2].state_dict()["step"] == 0


@pytest.mark.parametrize(("has_pruner", "outcome"), [(True, "start over"), (False, "stop short")])
def test_loading_before_there_is_a_pruner_raises_before_any_step(has_pruner, outcome):
    states, model = saved_after(GRADUAL, 5), jobs.network()
    optimizer = jobs.adamw(model)
    sl.load_state_dict(model, states[0])
    optimizer.load_state_dict(states[1])
    pruner = has_pruner and sl.Pruner(model, GRADUAL, optimizer)
    loaded = copy.deepcopy(model)
    with pytest.raises(sl.CheckpointError, match=f"step 10, and the schedule would {outcome}"):
        train(model, optimizer, pruner, BATCHES)
    assert_identical(model, loaded)
    del optimizer.param_groups[0]["sparselayers_pruning"]  # as the message says
    train(model, optimizer, pruner, BATCHES)


@pytest.mark.parametrize("recipe", [None, GRADUAL | {"sparsity": 0.95}])
def test_going_on_after_a_finished_schedule_is_quiet(recipe):
    states, model = saved_after(GRADUAL, 10), jobs.network()
    optimizer = jobs.adamw(model)
    sl.load_state_dict(model, states[0])
    optimizer.load_state_dict(states[1])
    train(model, optimizer, recipe and sl.Pruner(model, recipe, optimizer), BATCHES)
    assert sl.summary(model).sparsity == pytest.approx(0.95 if recipe else 0.9)


def test_a_whole_resume_and_a_copied_run_are_quiet():
    states, run = saved_after(GRADUAL, 5), begin(GRADUAL)
    for part, state in reversed(list(zip(run, states, strict=True))):
        part.load_state_dict(state)
    train(*run, BATCHES[5:7])
    train(*(run := copy.deepcopy(run)), BATCHES[7:])
    jobs.assert_like_twin(run[0], jobs.twin(BATCHES))


def grouped(model, decays):
    chosen = {True: [], False: []}
    for name, parameter in model.named_parameters():
        chosen[decays(name, parameter)].append(parameter)
    groups = [{"params": chosen[True], "weight_decay": 0.5}, {"params": chosen[False]}]
    return torch.optim.AdamW(groups, lr=0.1, weight_decay=0)


def decayed(model, optimizer):
    """Which parameters a step without gradients changes, by their numbers."""
    before = [each.detach().clone() for each in model.parameters()]
    for each in model.parameters():
        each.grad = torch.zeros_like(each)
    optimizer.step()
    return [not torch.equal(*pair) for pair in zip(model.parameters(), before, strict=True)]


def of_every_kind():
    layers = [nn.Linear(8, 8), nn.Conv2d(8, 8, 1), nn.MultiheadAttention(8, 2), nn.LSTM(8, 8)]
    return nn.ModuleList([*layers, nn.LayerNorm(8)])


def test_both_documented_ways_decay_what_a_dense_model_decays():
    recipe, dense = {"types": "all", "sparsity": 0.8}, of_every_kind()
    expected = decayed(dense, grouped(dense, lambda _, p: p.ndim >= 2))
    assert sum(expected) == 6
    model = of_every_kind()
    early = grouped(model, lambda _, p: p.ndim >= 2)
    sl.sparsify(model, recipe)
    late = grouped(model, lambda name, p: p.ndim >= 2 or name.endswith("values"))
    assert decayed(model, early) == decayed(model, late) == expected


@pytest.mark.parametrize("bias", [True, False])
def test_choosing_by_dimensions_after_conversion_is_refused(bias):
    model = nn.Sequential(sl.SparseLinear(8, 8, bias), sl.SparseLinear(8, 8, bias))
    optimizer = grouped(model, lambda _, p: p.ndim >= 2)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="leaves out 2 of the sparse weights"):
        decayed(model, optimizer)
    assert_identical(model, before)


def test_a_run_that_began_with_such_groups_resumes():
    model = nn.Sequential(sl.SparseLinear(8, 8))
    first, resumed = (grouped(model, lambda _, p: p.ndim >= 2) for _ in range(2))
    first.param_groups[0]["weight_decay"] = 0
    decayed(model, first)
    first.param_groups[0]["weight_decay"] = 0.5
    resumed.load_state_dict(first.state_dict())
    assert not any(decayed(model, resumed))


def test_sparing_sparse_weights_on_purpose_is_quiet():
    model = nn.Sequential(sl.SparseLinear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    assert decayed(model, grouped(model, lambda name, _: name != "0.values")) == [False, True]
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    optimizer = grouped(model, lambda name, _: name == "1.weight")
    sl.sparsify(model[0], 0.8, optimizer=optimizer)
    assert decayed(model, optimizer) == [False, False, True, False]
    model = nn.Sequential(sl.SparseEmbedding(8, 8), nn.Linear(8, 8))
    assert sum(decayed(model, grouped(model, lambda _, p: p.ndim >= 2))) == 1
