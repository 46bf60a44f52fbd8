"""A weight format of one's own, made here with no edit to the package."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.core.process import finish
from sparselayers.nn.conversion.change import packed, steps_to_quantize
from sparselayers.nn.formats.weight import FORMATS, Quantized, QuantizedWeight, register_format
from sparselayers.nn.slot import Slot

X = torch.randn(5, 16, generator=torch.Generator().manual_seed(0))


class TernaryWeight(QuantizedWeight):
    """Each weight is -1, 0 or 1, times a gain for its row."""

    format, extras = "ternary", ("gains",)

    @classmethod
    def tensor_names(cls, pieces):
        return "placeholder", "gains", "signs"

    def pack(self, matrix):
        return [matrix.extras["gains"].clone(), matrix.values.clone()]

    def unpack(self, buffers):
        gains, signs = buffers
        return Quantized(signs != 0, signs, {"gains": gains})

    @classmethod
    def check_saved(cls, name, tensor, sizes):
        if name == "values" and (tensor.abs() > 1).any():
            raise ValueError("expected signs.")

    def matrix_in(self, module):
        gains, signs = self.buffers_in(module)
        return (gains[:, None] * signs).to(self.values_in(module).dtype)

    def linear(self, module, input, bias, part):
        input, bias = self.operands(module, input, bias)
        gains, signs = self.buffers_in(module)
        return input @ signs.to(input.dtype).T * gains + bias


@pytest.fixture(autouse=True)
def _registered():
    register_format(TernaryWeight)
    yield
    del FORMATS["ternary"]


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4))


def ternary_with_twin(seed=0, factor=1):
    model, twin = build(seed), build(seed)
    weight = twin[0].weight.detach()
    gains = weight.abs().mean(1)
    signs = (factor * weight.sign() * (weight.abs() > gains[:, None])).to(torch.int8)
    weight.copy_(gains[:, None] * signs)
    matrix = Quantized(signs != 0, signs, {"gains": gains})
    finish(*steps_to_quantize(packed([Slot(model[0])], TernaryWeight, matrix)))
    return model, twin


def test_it_runs_and_is_reported():
    model, twin = ternary_with_twin()
    assert_close(model(X), twin(X))
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(X), twin(X))
    row = sl.summary(model).layers["0"]
    assert (row.type, row.nnz) == ("TernaryLinear", twin[0].weight.count_nonzero())
    with pytest.raises(RuntimeError, match="cannot be trained"):
        torch.optim.SGD(model.parameters()).step()


def test_it_is_saved_and_loaded_in_every_way(tmp_path):
    model, twin = ternary_with_twin()
    sl.save(model, tmp_path / "model")
    other, _ = ternary_with_twin(1)
    other.load_state_dict(model.state_dict())
    for each in (
        sl.load(build(1), tmp_path / "model"),
        sl.load(build(1).to("meta"), tmp_path / "model"),
        sl.load_state_dict(build(1), model.state_dict()),
        other,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert type(each[0]) is type(model[0])
        assert_close(each(X), twin(X))


def test_its_own_check_refuses_a_file(tmp_path):
    sl.save(ternary_with_twin(factor=2)[0], tmp_path / "model")
    with pytest.raises(sl.CheckpointError, match="expected signs"):
        sl.load(build(), tmp_path / "model")


def test_it_is_densified():
    model, twin = ternary_with_twin()
    assert type(sl.densify(model)[0]) is nn.Linear
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
