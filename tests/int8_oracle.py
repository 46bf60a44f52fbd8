"""What sl.quantize should make of a model, worked out in float64 on stock modules."""

import copy

import torch
from kind_samples import EVERYTHING, sample

import sparselayers as sl
from sparselayers.nn.slot import quantized_slots

QUANTIZABLE = ["linear", "Conv1D", "conv1d", "conv2d", "conv3d", "experts"]


def pruned_sample(name, seed=0, dtype=torch.float32, sparsity=0.6):
    model = sample(name, seed, dtype)
    sl.sparsify(model, {**EVERYTHING, "sparsity": sparsity})
    return model


def quantized_with_twin(model, **options):
    """The model quantised, and a dense float64 copy with each row rounded to 255 levels."""
    twin = sl.densify(copy.deepcopy(model)).double()
    for path, slot in quantized_slots(sl.quantize(model, **options)):
        module = twin.get_submodule(path)
        matrix = slot.layout.as_matrix(getattr(module, slot.name).detach())
        step = (matrix.abs().amax(1, keepdim=True) / 127).clamp(min=1e-300)
        stock = slot.layout.as_stock(((matrix / step).round() * step).contiguous())
        setattr(module, slot.name, torch.nn.Parameter(stock))
    return model, twin


def assert_near(result, expected, share=0.03):
    """The kernels round their inputs too, so the error is measured against the whole result."""
    assert result.shape == expected.shape
    assert (result.double() - expected.double()).norm() <= share * expected.double().norm()
