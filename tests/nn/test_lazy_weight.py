"""Parents that read a layer's .weight rather than call it."""

import copy
import operator

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import sparselayers as sl

never_dense = pytest.mark.filterwarnings("error:reading the .weight")


@pytest.fixture
def layer():
    return sl.SparseLinear(8, 6, sparsity=0.5, dtype=torch.float64)


@never_dense
def test_metadata_is_free(layer):
    weight = layer.weight
    assert isinstance(weight, torch.Tensor)
    assert (weight.shape, weight.size(1), weight.ndim, weight.numel()) == ((6, 8), 8, 2, 48)
    assert (weight.dtype, weight.device.type, weight.requires_grad) == (torch.float64, "cpu", True)
    assert "read-only" in repr(weight)
    assert not layer.requires_grad_(False).weight.requires_grad


@never_dense
def test_tensors_made_like_the_weight_are_free(layer):
    weight, input = layer.weight, torch.ones(2)
    for made in (input.to(weight), input.type_as(weight), weight.new_ones(2)):
        assert type(made) is torch.Tensor
        assert torch.equal(made, input.double())
        assert made.dtype == torch.float64
    assert (weight.data.dtype, weight.detach().shape) == (torch.float64, (6, 8))


@never_dense
def test_functional_linear_stays_sparse(layer):
    input = torch.randn(3, 8, dtype=torch.float64)
    assert torch.equal(F.linear(input, layer.weight, layer.bias), layer(input))
    assert torch.equal(F.linear(input, weight=layer.weight, bias=layer.bias), layer(input))
    assert torch.equal(F.linear(input, layer.weight.to(input.dtype), layer.bias), layer(input))
    assert_close(input @ layer.weight.T + layer.bias, layer(input))
    sl.sparsify(transposed := Conv1D(6, 8).double(), 0.5)
    for product in (input @ transposed.weight, F.linear(input, transposed.weight.t())):
        assert_close(product + transposed.bias, transposed(input))


@pytest.mark.filterwarnings("ignore:reading the .weight")
def test_a_detached_weight_gets_no_gradient(layer):
    input = torch.randn(3, 8, dtype=torch.float64)
    for weight in (layer.weight.detach(), layer.weight.data):
        result = F.linear(input, weight)
        assert not result.requires_grad
        assert not weight.requires_grad
        assert_close(result, input @ layer.to_dense().t())


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w * 2,
        lambda w: w.t() @ w,
        lambda w: torch.cat([w, w]),
        lambda w: w.T.contiguous().view(-1),
        lambda w: w.new_ones(6) @ w,
        lambda w: F.linear(w.new_ones(6), w.T.detach().T.T) + w.sum(),
        lambda w: w[1] + 1,
        lambda w: w.float(),
    ],
)
def test_other_reads_warn_and_are_differentiable(layer, read):
    with pytest.warns(UserWarning, match="builds the dense matrix"):
        result = read(layer.weight)
    expected = read(layer.to_dense())
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(r.sin().sum(), layer.values) for r in (result, expected)))


@pytest.mark.filterwarnings("ignore:reading the .weight")
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.zero_(),
        lambda w: w.data.normal_(),
        lambda w: w.detach().t()[0].fill_(1),
        lambda w: w.chunk(2)[0].zero_(),
        lambda w: setattr(w, "data", w.new_ones(6, 8)),
        lambda w: w.copy_(torch.ones(8)),
        lambda w: w.T.copy_(torch.zeros(8, 6)),
        lambda w: w[0].copy_(torch.zeros(8)),
        lambda w: setattr(w, "requires_grad", False),
        lambda w: operator.setitem(w, 0, 1.0),
        lambda w: operator.imul(w, 2),
        lambda w: operator.setitem(w.detach().numpy(), 0, 1.0),
        lambda w: torch.ones(6, 8, out=w),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: F.relu(w, inplace=True),
        lambda w: torch.ops.aten.mul_.Tensor(w, 2),
        lambda w: F.embedding(torch.tensor([0, 1]), w, max_norm=0.01),
        nn.init.kaiming_uniform_,
        nn.init.xavier_normal_,
        nn.init.orthogonal_,
        nn.init.trunc_normal_,
        nn.init.eye_,
        nn.init.zeros_,
    ],
)
def test_writes_raise(layer, write):
    with torch.no_grad(), pytest.raises((RuntimeError, ValueError), match="read-only"):
        write(layer.weight)


@pytest.mark.filterwarnings("ignore:reading the .weight")
def test_a_write_to_a_flattened_transposed_weight_raises():
    sl.sparsify(layer := Conv1D(6, 8), 0.5)
    with pytest.raises(RuntimeError, match="read-only"):
        layer.weight.data.flatten().zero_()


@pytest.mark.filterwarnings("ignore:reading the .weight")
@pytest.mark.parametrize(
    "replace",
    [
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(6, 8))),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: torch.optim.SGD([layer.weight]),
    ],
)
def test_the_weight_cannot_be_replaced_or_trained(layer, replace):
    input = torch.randn(3, 8, dtype=torch.float64)
    expected = layer(input)
    with pytest.raises((AttributeError, KeyError, ValueError, RuntimeError, TypeError)):
        replace(layer)
    assert torch.equal(layer(input), expected)


@never_dense
@pytest.mark.parametrize("training", [True, False])
def test_transformer_encoder_layer(training):
    stock = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).train(training)
    sparse, input = copy.deepcopy(stock), torch.randn(2, 5, 8)
    for name in ("linear1", "linear2", "self_attn.out_proj"):
        layer = sl.SparseLinear.from_dense(stock.get_submodule(name), 0.5)
        sparse.set_submodule(name, layer)
        stock.set_submodule(name, layer.to_module())
    with torch.set_grad_enabled(training):
        assert_close(sparse(input), stock(input))
