"""What can be checked of the CUDA path anywhere: placement, and a broken torch-sparse."""

import sys
import warnings

import pytest
import torch
from gpu_samples import sparse_sample
from oracle import small_model
from pretend_gpu import Watcher, waits
from torch import nn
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
def test_cusparse_gets_row_major_operands():
    layer, x = sl.SparseLinear(7, 5), torch.randn(3, 7, requires_grad=True)
    upstream, calls = torch.randn(3, 5), Calls()
    with calls.watching(), sl.use_backend("torch"):
        torch.autograd.grad(layer(x), x, upstream)
    strides = [(sums.stride(), dense.stride()) for sums, _, dense in calls.arguments["addmm_"]]
    assert strides == [((3, 1), (3, 1))] * 2


def flattened(lstm):
    """As `lstm.cuda()` leaves it."""
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(lstm.parameters()), lstm.parameters()
    )
    return lstm


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_pruned_recurrent_layer_lets_go_of_cudnns_buffer(layer):
    model = nn.Sequential(flattened(layer(64, 64, 2)))
    bias, before = model[0].bias_hh_l1, model[0].bias_hh_l1.detach().clone()
    sl.sparsify(model, 0.9)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in model.parameters())
    assert model[0].bias_hh_l1 is bias
    assert torch.equal(bias, before)


class AsOnCudnn(nn.LSTM):
    def forward(self, x):
        output = super().forward(x)[0]
        if output.requires_grad and torch.backends.cudnn.enabled and not self.training:
            output.register_hook(lambda _: pytest.fail("cuDNN has no backward pass in eval mode"))
        return output


@pytest.mark.parametrize(
    "rule", [{"reconstruct": {"epochs": 1}}, {"method": "admm"}, {"distribution": "sensitivity"}]
)
def test_calibration_goes_back_through_a_dense_lstm(rule):
    blocks = [nn.Sequential(nn.Linear(8, 8), AsOnCudnn(8, 8), nn.Linear(8, 8)) for _ in range(2)]
    rule = {"sparsity": 0.5, "types": "Linear", **rule}
    report = sl.sparsify(nn.Sequential(*blocks), rule, calibration=list(torch.randn(4, 5, 3, 8)))
    assert len(report.layers) == 4
    assert torch.backends.cudnn.enabled


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    "rule",
    [
        {"method": "admm", "reconstruct": {"epochs": 1}},
        {"method": "sparsegpt", "structure": "2:4"},
        {"method": "wanda", "distribution": "sensitivity"},
        {"method": "magnitude", "distribution": "global", "structure": "2x2"},
    ],
)
def test_pruning_needs_nothing_that_cuda_refuses_in_deterministic_mode(rule):
    """The list is that of `torch.use_deterministic_algorithms`."""
    blocks = [nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)) for _ in range(2)]
    with (calls := Calls()).watching():
        sl.sparsify(
            nn.Sequential(*blocks), {"sparsity": 0.5, **rule}, calibration=torch.randn(64, 8)
        )
    seen = calls.arguments
    assert "mm" in seen or "addmm" in seen
    assert not seen.keys() & {"kthvalue", "histc", "put_"}
    assert not any(args[0].is_floating_point() for args in seen.get("cumsum", ()))
    assert all(len(args) == 1 for name in ("median", "nanmedian") for args in seen.get(name, ()))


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
