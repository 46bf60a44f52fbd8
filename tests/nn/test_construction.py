"""Making a SparseLinear, and turning it into other things."""

import subprocess
import sys

import pytest
import scipy.sparse
import torch
from oracle import mask_of
from torch import nn
from torch.nn.utils import prune

import sparselayers as sl


@pytest.mark.parametrize(("sparsity", "nnz"), [(0, 77), (0.5, 38), (0.9, 8), (0.999, 0), (1, 0)])
def test_nnz_is_rounded(sparsity, nnz):
    layer = sl.SparseLinear(11, 7, sparsity=sparsity)
    assert layer.nnz == layer.values.numel() == mask_of(layer.pattern).sum() == nnz
    assert layer.sparsity == 1 - nnz / 77
    assert set(layer.state_dict()) == {"values", "bias", "crow_indices", "col_indices", "weight"}


def test_torchs_seed_decides_the_pattern():
    def drawn(seed):
        torch.manual_seed(seed)
        return sl.SparseLinear(30, 20).to_dense()

    assert torch.equal(drawn(1), drawn(1))
    assert not torch.equal(drawn(1) != 0, drawn(2) != 0)


@pytest.mark.parametrize("sparsity", [0.5, 0.98])
def test_outputs_are_as_large_as_a_dense_layers(sparsity):
    input = torch.randn(64, 1000)
    layers = sl.SparseLinear(1000, 300, False, sparsity=sparsity), nn.Linear(1000, 300, False)
    assert layers[0](input).std().item() == pytest.approx(layers[1](input).std().item(), rel=0.05)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: sl.SparseLinear(4, 4, sparsity=90), ValueError, "got 90.*write 0.9"),
        (lambda: sl.SparseLinear(4, 4, sparsity=float("nan")), ValueError, "0 to 1, got nan"),
        (lambda: sl.SparseLinear(4, 4, sparsity="0.9"), TypeError, "got '0.9'"),
        (lambda: sl.SparseLinear(4, 4, 0.0), TypeError, "sparsity="),
        (lambda: sl.SparseLinear(4, 4, torch.ones(4)), TypeError, "True or False"),
        (lambda: sl.SparseLinear(-4, 4), ValueError, "in_features.*got -4"),
        (lambda: sl.SparseLinear(4, 4, dtype=torch.int8), TypeError, "float32.*got torch.int8"),
        (lambda: sl.SparseLinear(4, 4, pattern=torch.ones(4, 4)), TypeError, "got Tensor"),
        (
            lambda: sl.SparseLinear(4, 3, pattern=sl.SparseLinear(3, 4).pattern),
            ValueError,
            r"shape \(3, 4\), got \(4, 3\)",
        ),
        (lambda: sl.SparseLinear.from_dense(nn.Conv1d(2, 2, 1)), TypeError, "got Conv1d"),
        (
            lambda: sl.SparseLinear.from_sparse(torch.eye(3).to_sparse(), bias=torch.ones(2)),
            ValueError,
            r"shape \(3,\) or None, got shape \(2,\)",
        ),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_from_dense_keeps_the_largest_weights_and_the_settings():
    stock = nn.Linear(10, 6, dtype=torch.float64).eval()
    stock.weight.requires_grad_(False)
    generator_state = torch.get_rng_state()
    layer = sl.SparseLinear.from_dense(stock, 0.75)
    assert torch.equal(torch.get_rng_state(), generator_state)
    kept = stock.weight.abs() >= stock.weight.abs().flatten().sort().values[-15]
    back = layer.to_module()
    assert type(back) is nn.Linear
    assert torch.equal(back.weight, stock.weight * kept)
    assert torch.equal(back.bias, stock.bias)
    for module, weight in ((layer, layer.values), (back, back.weight)):
        assert (module.training, weight.requires_grad, weight.dtype) == (
            False,
            False,
            torch.float64,
        )
        assert module.bias.requires_grad
        assert module.bias.data_ptr() != stock.bias.data_ptr()


def test_from_dense_adopts_zeros_and_masks():
    stock = prune.random_unstructured(nn.Linear(10, 6), "weight", 40)
    stock.weight_orig.data.mul_(2)  # as a training step would, leaving .weight stale
    layer = sl.SparseLinear.from_dense(stock)
    assert layer.nnz == 20
    assert torch.equal(layer.to_dense(), stock.weight_orig * stock.weight_mask)


def test_from_sparse_sums_repeats_keeps_zeros_and_copies():
    matrix = scipy.sparse.coo_array(([1.0, 0.0, 2.0], ([1, 0, 1], [2, 1, 2])), shape=(2, 3))
    layer = sl.SparseLinear.from_sparse(matrix)
    matrix.data[:] = 9
    assert (layer.values.tolist(), layer.bias) == ([0, 3], None)
    assert layer.to_scipy().toarray().tolist() == [[0, 0, 0], [0, 0, 3]]


HUGE_LAYER = """
import torch, sparselayers as sl
layer = sl.SparseLinear(200_000, 200_000, sparsity=1 - 2e6 / 4e10)
optimizer, start = torch.optim.AdamW(layer.parameters()), layer.values.detach().clone()
input = torch.randn(32, 200_000, requires_grad=True)
layer(input).square().mean().backward()
optimizer.step()
assert layer.nnz == 2_000_000 and input.grad.any() and not layer.values.equal(start)
status = dict(line.split(":") for line in open("/proc/self/status"))
print(status["VmHWM"].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.slow
def test_a_huge_layer_takes_a_step_in_little_memory():
    peak_bytes = 1024 * int(subprocess.check_output([sys.executable, "-c", HUGE_LAYER]))
    print(f"peak memory: {peak_bytes / 1e9:.2f} GB")
    assert peak_bytes < 1.5e9
