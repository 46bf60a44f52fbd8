"""Assigning a dense weight to a sparse layer, as the code that folds BatchNorm does."""

import pytest
import torch
from kind_samples import Conv2dSame
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval
from torch.testing import assert_close

import sparselayers as sl

pytestmark = pytest.mark.filterwarnings("ignore:reading the .weight")


def norm_of(cls):
    norm = cls(6).double().eval()
    for each in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        each.data.uniform_(0.5, 2)
    norm.weight.data[0] = 0  # the positions of this output must stay
    return norm


def sparse(stock):
    sl.sparsify(stock, 0.75)
    return stock.double().eval()


def as_yolo_does(conv, norm):
    scale = norm.weight / (norm.eps + norm.running_var).sqrt()
    folded = torch.diag(scale) @ conv.weight.view(conv.out_channels, -1)
    conv.weight.data = folded.view(conv.weight.shape)
    conv.register_parameter("bias", nn.Parameter(norm.bias - scale * norm.running_mean))
    return conv.requires_grad_(False)


@torch.no_grad()
def in_place(conv, norm):
    fused = fuse_conv_bn_eval(conv.to_module(), norm)
    conv.weight.copy_(fused.weight), conv.bias.copy_(fused.bias)
    return conv


@pytest.mark.parametrize(
    ("make", "fold"),
    [
        (lambda: nn.Conv2d(8, 6, 3, bias=False), fuse_conv_bn_eval),
        (lambda: Conv2dSame(8, 6, 3, 2), fuse_conv_bn_eval),
        (lambda: nn.ConvTranspose2d(8, 6, 3, 2), lambda *both: fuse_conv_bn_eval(*both, True)),
        (lambda: nn.Conv2d(8, 6, 3, bias=False), as_yolo_does),
        (lambda: nn.Conv2d(8, 6, 3), in_place),
        (lambda: nn.Linear(8, 6), fuse_linear_bn_eval),
    ],
)
def test_a_folded_layer_keeps_its_pattern(make, fold):
    layer, is_linear = sparse(make()), fold is fuse_linear_bn_eval
    norm = norm_of(nn.BatchNorm1d if is_linear else nn.BatchNorm2d)
    x = torch.randn(3, 8, *[5, 5] * (not is_linear)).double()
    expected, pattern = norm(layer(x)), layer.pattern
    folded = fold(layer, norm)
    assert (type(folded), folded.pattern, folded.nnz) == (type(layer), pattern, pattern.nnz)
    assert_close(folded(x), expected)
    if folded is not layer:
        assert_close(norm(layer(x)), expected)


def test_what_cannot_be_taken_changes_nothing():
    layer, tied = sl.SparseLinear(8, 6, sparsity=0.5), sl.SparseLinear(8, 6, sparsity=0.5)
    before, twice = layer.values.clone(), nn.Parameter(2 * layer.to_dense().detach())
    for weight, says in ((twice + 1, "24 other entries"), (twice.T, "shape"), (twice.half(), "16")):
        with pytest.raises(ValueError, match=says):
            layer.weight = nn.Parameter(weight)
    with pytest.raises(AttributeError, match="swap"):
        torch.func.functional_call(layer, {"weight": twice}, torch.ones(8))
    with pytest.raises(AttributeError, match="tie"):
        layer.weight = tied.weight
    tied.load_state_dict(layer.state_dict())
    tied.values = layer.values
    with pytest.raises(AttributeError, match="untie"):
        layer.weight = twice
    assert torch.equal(layer.values, before)


def test_a_copy_never_passes_for_a_tie_or_an_undoing():
    layer, other = sl.SparseLinear(8, 6, sparsity=0.0), nn.Linear(8, 6)
    with pytest.raises(AttributeError, match="tie"):
        layer.weight = other.weight
    earlier, layer.weight = layer.weight, nn.Parameter(other.weight.detach().clone(), False)
    assert torch.equal(layer.to_dense(), other.weight)
    assert not layer.values.requires_grad
    with pytest.raises(AttributeError, match="swap"):
        layer.weight = earlier
