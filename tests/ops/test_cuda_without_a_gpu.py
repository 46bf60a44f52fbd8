"""What can be checked of the CUDA path anywhere: placement, and a broken torch-sparse."""

import sys
import warnings

import pytest
import torch
from gpu_samples import sparse_sample
from oracle import small_model
from pretend_gpu import Watcher, waits
from torch._subclasses import FakeTensorMode

import sparselayers as sl
from sparselayers import ops
from sparselayers.core.pattern import SparsityPattern, stand_in
from sparselayers.core.torch_compat import assert_async
from sparselayers.ops.backends import choice, torch_csr, torch_sparse

CUDA = torch.device("cuda", 0)


@pytest.fixture
def fake_tensors():
    """They mix devices no more than real ones do, and reading one on the host raises."""
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield


def fake_pattern():
    crow, col = (torch.empty(size, dtype=torch.int32, device=CUDA) for size in (6, 12))
    return stand_in(crow, col, (5, 7))


def test_a_layer_moves_everything_to_its_device(request):
    model = small_model()
    request.getfixturevalue("fake_tensors")
    model.to(CUDA, torch.bfloat16)
    assert model[0].col_indices.dtype == torch.int32
    assert {tensor.device for tensor in model.state_dict().values()} == {CUDA}
    result = model(torch.empty(3, 7, device=CUDA, dtype=torch.bfloat16))
    assert (result.device, result.dtype, result.shape) == (CUDA, torch.bfloat16, (3, 4))
    with pytest.raises(ValueError, match=r"on cuda:0 like the (pattern|weight), got cpu"):
        model(torch.empty(3, 7, dtype=torch.bfloat16))


@pytest.mark.usefixtures("fake_tensors")
def test_both_gradients_stay_on_the_device():
    values, left, right = (torch.empty(shape, device=CUDA) for shape in [12, (5, 3), (7, 3)])
    assert ops.spmm_t(fake_pattern(), values, left).device == CUDA
    assert ops.sddmm(fake_pattern(), left, right).device == CUDA


@pytest.mark.usefixtures("fake_tensors")
def test_torch_sparse_gets_int64_and_float32_on_the_device():
    pattern, half = fake_pattern(), torch.empty(3, 7, device=CUDA, dtype=torch.float16)
    for indices in (*torch_sparse._csr_indices(pattern), torch_sparse.row_indices(pattern)):
        assert (indices.device, indices.dtype) == (CUDA, torch.int64)
    operand = torch_sparse.TorchSparseBackend()._operand(half, batch_first=True)
    assert (operand.device, operand.dtype, operand.stride()) == (CUDA, torch.float32, (3, 1))


class Calls(Watcher):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def saw(self, func, args, kwargs, result):
        self.arguments.setdefault(func.overloadpacket.__name__, []).append(args)


@pytest.mark.usefixtures("gpu")
def test_cusparse_reads_and_writes_rows_where_they_are():
    layer, x = sl.SparseLinear(7, 5), torch.randn(3, 7, requires_grad=True)
    upstream, calls = torch.randn(3, 5), Calls()
    with calls.watching(), sl.use_backend("torch"):
        y = layer(x)
        (gradient,) = torch.autograd.grad(y, x, upstream)
    found = [(sums.data_ptr(), dense.data_ptr()) for sums, _, dense in calls.arguments["addmm_"]]
    assert found == [(y.data_ptr(), x.data_ptr()), (gradient.data_ptr(), upstream.data_ptr())]


@pytest.mark.usefixtures("fake_tensors")
@pytest.mark.parametrize(("gpu", "dtype"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)])
def test_cusparse_gets_16_bits_where_it_takes_them(monkeypatch, gpu, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu)
    values = torch.empty(3, device=CUDA, dtype=torch.bfloat16)
    assert torch_csr.TorchBackend().product_dtype(values) == dtype


def test_traced_experts_fetch_their_bounds_once(request, monkeypatch):
    layer, given = sparse_sample("experts", "cpu").layer, []
    request.getfixturevalue("fake_tensors")

    def products(name, rows, bounds):
        given.append(bounds)
        return rows.new_empty(len(rows), 16)

    monkeypatch.setattr(layer, "_products", products)
    tokens, shares = torch.empty(5, 16, device=CUDA), torch.empty(5, 2, device=CUDA)
    assert layer(tokens, shares.long(), shares).device == CUDA
    assert given[0] is given[1]
    assert given[0].is_cpu


@pytest.mark.parametrize("error", ["ImportError", "OSError", "RuntimeError"])
def test_a_broken_install_warns_once_and_falls_back(tmp_path, monkeypatch, request, error):
    (tmp_path / "torch_sparse.py").write_text(f"raise {error}('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_sparse", raising=False)
    monkeypatch.setattr(choice, "_reported_missing", set())
    monkeypatch.setattr(SparsityPattern, "device", CUDA)
    torch_sparse._why_missing.cache_clear()
    request.addfinalizer(torch_sparse._why_missing.cache_clear)
    pattern = SparsityPattern([0, 1], [0], (1, 10))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = [choice.choose("auto", pattern, torch.float32, 3).name for _ in range(2)]
    (warning,) = caught
    assert names == ["torch", "torch"]
    assert f"{error}: undefined symbol" in str(warning.message)
    assert "pip install --no-build-isolation" in str(warning.message)
    with pytest.raises(RuntimeError, match="undefined symbol"):
        choice.choose("torch_sparse", pattern, torch.float32, 3)


def test_an_unknown_backend_is_named():
    with (
        pytest.raises(ValueError, match=r"torch_sparse.*got 'cusparse'"),
        sl.use_backend("cusparse"),
    ):
        pass


def test_the_pretence_refuses_an_assertions_message_that_cuda_would():
    with waits(torch.device("cpu")), pytest.raises(AssertionError, match="CUDA refuses"):
        assert_async(torch.ones(()), "x" * 255)
