"""Averaged copies of a model whose patterns change, against an average of its dense weights."""

import copy
import pickle

import pytest
import torch
from kind_samples import EVERYTHING, SAMPLES, batch, masks_of, sample
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import sparselayers as sl

GRADUAL = {"sparsity": 0.75, "schedule": {"type": "linear", "end": 6, "every": 2}}
RIGL = {"sparsity": 0.75, "regrow": {"every": 3, "end": 100}}


def mlp():
    torch.manual_seed(0)
    layers = nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8)
    layers[4].weight = layers[3].weight
    return nn.Sequential(*layers).double()


def steps(model, recipe):
    """Makes the Pruner at once, and then trains a step for each item."""
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    pruner = sl.Pruner(model, recipe, optimizer)

    def step(number):
        optimizer.zero_grad()
        model(batch(number)).sin().sum().backward()
        optimizer.step(), pruner.step()
        return number

    return map(step, range(8))


def dense_state(model):
    return sl.densify(copy.deepcopy(model)).state_dict()


def mixed(average, model):
    state = dense_state(model)
    return {
        key: 0.9 * average[key] + 0.1 * each if each.is_floating_point() else each
        for key, each in state.items()
    }


def times_masks(state, model):
    return state | {key: state[key] * mask for key, mask in masks_of(model).items()}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.sweep("linear", "transposed2d")
def test_under_gradual_pruning_it_is_the_dense_average_times_the_last_mask(name):
    model = sample(name)
    average, expected = sl.MovingAverage(model, 0.9), dense_state(model)
    for _ in steps(model, GRADUAL | EVERYTHING):
        average.update()
        expected = mixed(expected, model)
    assert sl.summary(average.module).sparsity == 0.75
    assert_close(dense_state(average.module), times_masks(expected, model), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("recipe", [GRADUAL, RIGL])
@pytest.mark.parametrize("way", ["ours", "torch's", "torch's with buffers"])
@pytest.mark.parametrize("is_made_first", [False, True])
def test_an_average_follows_every_update(recipe, way, is_made_first):
    def make():
        if way == "ours":
            return (own := sl.MovingAverage(model, 0.9)), own.update
        own = AveragedModel(model, None, None, sl.ema_multi_avg_fn(0.9), "buffers" in way)
        own.update_parameters(model)
        return own, lambda: own.update_parameters(model)

    model = mlp()
    made = make() if is_made_first else None
    run = steps(model, recipe)
    (average, update), expected = made or make(), dense_state(model)
    for _ in run:
        update()
        expected = times_masks(mixed(expected, model), model)
    if way == "torch's":
        expected |= {key: each for key, each in model.state_dict().items() if "running" in key}
    assert average.module[3].values is average.module[4].values
    assert_close(dense_state(average.module), expected)
    sl.densify(model), update()
    assert not sl.summary(average.module).layers


def test_it_resumes_from_a_state_dict_or_a_pickle():
    average = sl.MovingAverage(model := mlp(), 0.9)
    for _ in steps(model, RIGL):
        average.update()
    resumed = sl.MovingAverage(fresh := mlp(), 0.9)
    resumed.load_state_dict(average.state_dict()), sl.load_state_dict(fresh, model.state_dict())
    others = resumed, pickle.loads(pickle.dumps(average))
    average.update()
    for each in others:
        each.update()
        assert_close(each.state_dict(), average.state_dict(), rtol=0, atol=0)


def test_sixteen_bits_and_infinite_buffers_lose_nothing():
    model = sl.SparseLinear(8, 8, dtype=torch.bfloat16)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    nn.init.ones_(model.values)
    average = sl.MovingAverage(model, 0.999)
    nn.init.constant_(model.values, 2), average.update()
    assert_close(average.module.values, torch.full((model.nnz,), 1.001))
    assert torch.equal(average.module.mask, model.mask)


def test_what_it_cannot_follow_raises():
    with pytest.raises(ValueError, match="from 0 to 1, got 99"):
        sl.MovingAverage(mlp(), 99)
    average = sl.MovingAverage(model := mlp().float())
    model.append(nn.Linear(8, 8))
    with pytest.raises(RuntimeError, match=r"'5\.bias' differs"):
        average.update()
    average = sl.MovingAverage(model := sl.SparseLinear(64, 64))
    sl.quantize(model)
    with pytest.raises(RuntimeError, match="quantised"):
        average.update()


def as_yolo_does(average, model):
    state = model.state_dict()
    for key, each in average.state_dict().items():
        if each.is_floating_point():
            each.mul_(0.9999).add_(state[key], alpha=0.0001)


def through_data(average, model):
    for own, source in zip(average.parameters(), model.parameters(), strict=True):
        own.data.lerp_(source.data, 0.1)


@pytest.mark.parametrize("update", [as_yolo_does, through_data])
@pytest.mark.parametrize(("recipe", "first", "last"), [(RIGL, 0, 1), (GRADUAL, 0, 0), (RIGL, 3, 3)])
def test_any_other_average_raises_at_the_first_update_that_it_misses(update, recipe, first, last):
    run, done = steps(model := mlp(), recipe), []
    average = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r"deepcopy of '0'.*sl\.MovingAverage"):  # noqa: PT012
        for number in run:
            done.append(number)
            if number >= first:
                update(average, model)
    assert done[-1] == last
    assert (average[0].pattern == model[0].pattern) == (first == 0)


def test_copies_that_are_no_averages_are_left_alone():
    run = steps(model := mlp(), RIGL)
    teacher, best, cast, rival = (copy.deepcopy(model) for _ in range(4))
    before, optimizer = dense_state(teacher), torch.optim.SGD(rival.parameters(), 0.1)
    for number in run:
        teacher.eval()(batch(0)), best.load_state_dict(model.state_dict())
        cast.to(torch.float32 if number % 2 else torch.float16)
        rival(batch(0)).sin().sum().backward(), optimizer.step(), optimizer.zero_grad()
    assert_close(dense_state(teacher), before, rtol=0, atol=0)
