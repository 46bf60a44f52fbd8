"""The guards around the real torch-sparse. These run when --backends names it."""

import pytest
import torch
from oracle import assert_same_gradients, masked_twin, small_model
from torch.profiler import ProfilerActivity, profile

import sparselayers as sl
from sparselayers.ops.backends import torch_sparse
from sparselayers.ops.backends.choice import choose


@pytest.fixture(autouse=True)
def _on_torch_sparse(request):
    if "torch_sparse" not in request.config.getoption("backends").split(","):
        pytest.skip("run by `make test-torch-sparse`")
    with sl.use_backend("torch_sparse"):
        yield


def step(model, input):
    model(input).square().sum().backward()


def kernel_calls(model, input):
    """Each call's argument shapes: (row, crow, col, values, _, _, dense)."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        step(model, input)
    return [event.input_shapes for event in profiler.events() if event.name.endswith("spmm_sum")]


def test_forward_and_both_gradients_run_on_its_kernels(device):
    layer = sl.SparseLinear(7, 5, sparsity=0.5, device=device)
    input = torch.randn(3, 7, device=device, requires_grad=True)
    step(layer, input)
    dense_shapes = [call[-1] for call in kernel_calls(layer, input)]
    assert dense_shapes == [[7, 3], [7, 3], [5, 3]]


@pytest.mark.parametrize(
    ("limit", "value", "widest"),
    [("MAX_WIDTH", 4, 4), ("MAX_ELEMENTS", 30, 30 // 9), ("MAX_WARPS", 9, 11)],
)
def test_calls_are_split_at_each_limit(device, monkeypatch, limit, value, widest):
    model, input = small_model(device=device), torch.randn(11, 7)
    twin = masked_twin(model)
    monkeypatch.setattr(torch_sparse, limit, value)
    step(model, input.to(device)), step(twin, input)
    assert_same_gradients(model, twin)
    calls = kernel_calls(model, input.to(device))
    assert max(dense[1] for *_, dense in calls) == widest
    assert max(dense[0] * dense[1] for *_, dense in calls) <= torch_sparse.MAX_ELEMENTS
    assert max(row[0] for row, *_ in calls if row) <= torch_sparse.MAX_WARPS


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("MAX_WARPS", r"8 rows and columns, got shape \(9, 7\)"),
        ("MAX_ELEMENTS", "8 entries, got 25"),
    ],
)
def test_a_matrix_beyond_the_limits_is_refused(device, monkeypatch, limit, message):
    layer = small_model(device=device)[0]
    monkeypatch.setattr(torch_sparse, limit, 8)
    with pytest.raises(RuntimeError, match=message):
        layer(torch.randn(3, 7, device=device))
    assert choose("auto", layer.pattern, torch.float32, 3).name != "torch_sparse"


def test_it_is_the_default_on_cuda_only(device):
    layer = small_model(0.9, device=device)[0]
    chosen = choose("auto", layer.pattern, torch.bfloat16, 3)
    assert (chosen.name == "torch_sparse") == (not layer.values.is_cpu)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_reaches_its_kernels(device, mode):
    """Its SDDMM needs autograd, which is off inside a registered op."""
    model, input = small_model(device=device), torch.randn(3, 7)
    twin, compiled = masked_twin(model), torch.compile(model, backend="aot_eager", fullgraph=True)
    with mode():
        torch.testing.assert_close(compiled(input.to(device)).cpu(), twin(input))
    step(compiled, input.to(device)), step(twin, input)
    assert_same_gradients(model, twin)


def test_the_last_device_works_and_the_current_one_is_kept(device):
    is_cuda = device.type == "cuda"
    last = torch.device("cuda", torch.cuda.device_count() - 1) if is_cuda else device
    current = torch.cuda.current_device() if is_cuda else None
    model, input = small_model(device=last), torch.randn(3, 7)
    twin = masked_twin(model)
    step(model, input.to(last)), step(twin, input)
    assert_same_gradients(model, twin)
    assert current is None or torch.cuda.current_device() == current


def test_a_build_without_cuda_is_named(device):
    backend = torch_sparse.TorchSparseBackend()
    assert backend.why_missing(device) is None
    if torch.ops.torch_sparse.cuda_version() == -1:
        reason = backend.why_missing(torch.device("cuda", 0))
        assert "built without CUDA" in reason
        assert "FORCE_CUDA=1 pip install" in reason
