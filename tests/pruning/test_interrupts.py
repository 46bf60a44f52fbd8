"""Ctrl-C at any call leaves each weight wholly old or wholly new, with its optimizer state."""

import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import sparselayers as sl
from sparselayers.recipe import as_recipe

PACKAGE = str(Path(sl.__file__).parent)
INPUT = torch.randn(3, 6, generator=torch.Generator().manual_seed(0))


def interrupted(action, call):
    """Raises in the `call`-th function that the package's code calls. False if there are fewer."""
    calls, raised = itertools.count(), []

    def trace(frame, event, _):
        is_ours = frame.f_back and frame.f_back.f_code.co_filename.startswith(PACKAGE)
        is_function = not frame.f_code.co_name.endswith(("comp>", "expr>"))
        if is_ours and is_function and next(calls) == call:
            raised.append(call)
            raise KeyboardInterrupt

    earlier = sys.gettrace()
    # The outer blocks put back the modes whose own __exit__ is interrupted.
    with torch.inference_mode(False), torch.enable_grad():
        try:
            sys.settrace(trace)
            action()
        except BaseException:  # torch's C++ turns some interrupts into errors of its own
            if not raised:
                raise
        finally:
            sys.settrace(earlier)
    return bool(raised)


def dense_model(layers=2):
    torch.default_generator.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), Conv1D(4, 5))[:layers]


def trained(recipe, layers):
    model = dense_model(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    pruner = recipe and sl.Pruner(model, recipe, optimizer)
    model(INPUT).sin().sum().backward()
    optimizer.step()
    return model, optimizer, pruner


def picture(layer, optimizer=None):
    """A layer's weight, with its gradient and momentum, as dense lists."""
    is_sparse = isinstance(layer, sl.SparseLinear)
    weight = layer.values if is_sparse else layer.weight
    tensors = [weight]
    if optimizer is not None:
        tensors += [weight.grad, optimizer.state[weight]["momentum_buffer"]]
    if is_sparse:
        tensors = [sl.SparseMatrix(layer.pattern, each).to_dense() for each in tensors]
    return is_sparse, [each.tolist() for each in tensors], layer.bias.tolist()


def step(model, pruner, path):
    pruner.step()


def load(model, pruner, path):
    sl.load(model, path)


REGROW = {"every": 1, "end": 9, "fraction": 0.5}
CASES = {
    "set": ({"sparsity": 0.6, "regrow": {"method": "set", **REGROW}}, step),
    "rigl": ({"sparsity": 0.6, "regrow": {"method": "rigl", **REGROW}}, step),
    "gradual": ({"sparsity": 0.8, "schedule": {"end": 2}}, step),
    "sparsify": (None, lambda model, *_: sl.sparsify(model, 0.6)),
    "densify": (0.6, lambda model, *_: sl.densify(model)),
    "load into dense": (None, load),
    "load into sparse": (0.6, load),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep("densify")
def test_an_interrupt_at_every_call_in_turn(case, tmp_path, monkeypatch):
    (recipe, action), other, saved = CASES[case], tmp_path / "other", tmp_path / "saved"
    monkeypatch.setattr("os.fsync", lambda _: None)
    # pytest would keep each interrupt of a finalizer, and with its frames every optimizer.
    monkeypatch.setattr("sys.unraisablehook", lambda _: None)
    # A second layer shows what lies between two weights, and takes four times as long.
    layers = 2 if case in ("gradual", "load into sparse") else 1
    recipe, source = recipe and as_recipe(recipe), dense_model(layers)
    sl.sparsify(source, {"sparsity": 0.6, "method": "random"})
    sl.save(source, other)
    model, optimizer, pruner = trained(recipe, layers)
    before = [picture(layer, optimizer) for layer in model]
    action(model, pruner, other)
    after = [picture(layer, optimizer) for layer in model]
    outcomes, checked, last = set(), set(), None
    for call in itertools.count():
        assert call < 10_000
        # A model that is as it was serves again, which also shows that a retry works.
        if last is None or any(last):
            model, optimizer, pruner = trained(recipe, layers)
        if not interrupted(lambda: action(model, pruner, other), call):  # noqa: B023
            break
        now = [picture(layer, optimizer) for layer in model]
        assert all(own in pair for own, *pair in zip(now, before, after, strict=True)), call
        last = tuple(own == new for own, new in zip(now, after, strict=True))
        outcomes.add(last)
        if (
            state := repr((now, [(list(vars(m)), list(m.state_dict())) for m in model]))
        ) not in checked:
            checked.add(state)
            sl.save(model, saved)
            loaded = sl.load(dense_model(layers), saved)
            assert list(map(picture, loaded)) == list(map(picture, model)), call
            assert torch.equal(loaded(INPUT), copy.deepcopy(model)(INPUT))
    halfway = {(True, False)} if case == "gradual" else set()
    assert outcomes == {(False,) * layers, (True,) * layers} | halfway


def test_save_refuses_inconsistent_state_before_it_replaces_the_file(tmp_path):
    model, path = dense_model(), tmp_path / "model"
    sl.sparsify(model, 0.5)
    sl.save(model, path)
    before = path.read_bytes()
    model[1].values.data = model[1].values.data[1:]
    with pytest.raises(ValueError, match=r"inconsistent layer '1'.*\(10,\).*got \(9,\)"):
        sl.save(model, path)
    assert path.read_bytes() == before
