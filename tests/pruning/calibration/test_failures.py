import copy
import io
from collections import UserDict

import pytest
import torch
from calibration_oracle import halving_jobs, run
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.core.progress import track
from sparselayers.pruning.calibration.sequential import prune_sequentially


def make_model():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(4)))
    model[1].eval()
    model[2].register_forward_hook(lambda *_: None)
    model[0].forward = model[0].forward  # as accelerate's dispatch leaves it
    return model


def traits(model):
    return [
        (m.training, [*m._forward_hooks, *m._forward_pre_hooks, *vars(m)], vars(m).get("forward"))
        for m in model.modules()
    ]


def refuse(model, jobs, batches, error, message):
    before, applied = traits(model), []
    with pytest.raises(error, match=message):
        prune_sequentially(model, jobs, batches, lambda *call: applied.append(call))
    assert not applied
    assert traits(model) == before
    assert torch.is_grad_enabled()


GOOD = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        (None, TypeError, "iterable of model inputs, got NoneType"),
        ("valid.txt", TypeError, "iterable of model inputs, got str"),
        ([], ValueError, "at least one"),
        ([GOOD, "text"], TypeError, "batch 1 to be a tensor.*got str"),
        ([GOOD, torch.ones(3, 5)], ValueError, r"batch 1 fails as model\(float32\[3, 5\]\)"),
        ([(GOOD, torch.ones(3))], ValueError, "leave out targets"),
        ([{"inptu": GOOD}], ValueError, r"model\(inptu=float32\[3, 4\]\)"),
        ([GOOD, GOOD, GOOD / 0], ValueError, "batch 2 brings NaN or infinity to '0.0'"),
        ([GOOD * torch.nan], ValueError, "batch 0 brings NaN"),
        ([GOOD[:0]], ValueError, "every batch is empty"),
        ([GOOD * 1e30], ValueError, "overflowed"),
    ],
)
def test_bad_batches_raise_before_any_change(batches, error, message):
    model = make_model()
    refuse(model, halving_jobs(model, "sparsegpt"), batches, error, message)


def test_layers_that_are_never_reached_go_by_magnitude():
    model = make_model()
    model[3][0].spare, model[1][0].spare = nn.Linear(2, 4), nn.Linear(4, 2)
    dense = model[3][0].spare.weight.detach().clone()
    with pytest.warns(UserWarning, match="reaches '1.0.spare', '3.0.spare'.*magnitude") as caught:
        results = run(model, halving_jobs(model, "sparsegpt"), [GOOD])
    assert len(caught) == 1
    assert torch.equal(results["3.0.spare"][1], dense * (dense.abs() > dense.abs().median()))


def test_weights_that_are_not_finite_raise_before_any_change():
    model = make_model()
    last = model[3][0]
    last.weight.data[0, 0] = torch.nan
    refuse(model, halving_jobs(model, "wanda"), [GOOD], ValueError, "'3.0' holds NaN")


def test_calibration_leaves_no_trace():
    model, batches = make_model(), list(torch.randn(2, 5, 4))
    before, buffers = traits(model), copy.deepcopy(dict(model.named_buffers()))
    generator_state = torch.get_rng_state()
    run(model, halving_jobs(model, "sparsegpt"), batches)
    assert traits(model) == before
    assert_close(dict(model.named_buffers()), buffers)
    assert torch.equal(torch.get_rng_state(), generator_state)


@pytest.mark.parametrize("call", [1, 2, 3])
def test_an_interrupt_leaves_flags_and_hooks_as_they_were(call):
    model, countdown = make_model(), iter(range(call, -1, -1))

    def interrupt(*_):
        if next(countdown) == 1:
            raise KeyboardInterrupt

    model[3].register_forward_pre_hook(interrupt)
    before = traits(model)
    with pytest.raises(KeyboardInterrupt):
        run(model, halving_jobs(model, "wanda"), [GOOD])
    assert traits(model) == before


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    assert list(track(iter("abc"), "Counting [things]", total=3)) == list("abc")
    assert "Counting [things]" in stream.getvalue() if is_terminal else not stream.getvalue()


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: UserDict(input=x)])
def test_a_generator_that_refills_one_tensor_counts_as_a_list(wrap):
    batches = list(torch.randn(12, 6, 4))
    refilled = copy.deepcopy(listed := nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))

    def refilling():
        batch = wrap(buffer := torch.empty(6, 4))
        for each in batches:
            buffer.copy_(each)
            yield batch

    recipe = {"sparsity": 0.5, "method": "sparsegpt"}
    sl.sparsify(listed, recipe, calibration=batches)
    sl.sparsify(refilled, recipe, calibration=refilling())
    assert_close(refilled.state_dict(), listed.state_dict(), rtol=0, atol=0)
