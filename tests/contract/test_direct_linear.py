"""A call without gradients goes straight to a backend, and must notice whatever has changed."""

import pytest
import torch
from torch.nn import functional as F

import sparselayers as sl


@pytest.fixture
def layer(backend, device):
    return sl.SparseLinear(12, 7, sparsity=0.5, device=device).requires_grad_(False)


def assert_right(layer, x):
    expected = F.linear(x.double(), layer.to_dense().double(), layer.bias.double())
    for _ in range(2):
        torch.testing.assert_close(layer(x), expected.to(x.dtype))


@pytest.mark.parametrize("shape", [(12,), (1, 12), (1, 1, 12), (2, 3, 12), (0, 12), (2, 0, 12)])
def test_any_rank_and_strides_with_the_present_values(layer, device, shape):
    assert_right(layer, torch.randn(shape, device=device))
    layer.values.data.mul_(3)
    assert_right(layer, torch.randn(*shape, 2, device=device)[..., 0])
    layer.values.data = torch.randn(layer.nnz, 2, device=device)[:, 0]
    layer.bias.data = torch.randn(7, 2, device=device)[:, 0]
    assert_right(layer, torch.randn(shape, device=device))


def test_what_is_wrong_is_still_named(layer, device):
    x = torch.randn(1, 12, device=device)
    assert_right(layer, x)
    with pytest.raises(TypeError, match=r"float32, got torch\.float64"):
        layer(x.double())
    with pytest.raises(TypeError, match="got list"):
        layer(x.tolist())
    layer.values.data = layer.values[:-1]
    with pytest.raises(ValueError, match="the values to have shape"):
        layer(x)


def test_gradients_and_autocast_still_apply(layer, device):
    x = torch.randn(1, 12, device=device)
    assert_right(layer, x)
    with torch.autocast(device.type, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    for tensor in (x, layer.values, layer.bias):
        tensor.requires_grad_()
        assert layer(x).requires_grad
        tensor.requires_grad_(False)
