"""What only the native kernels promise: rounding, threads, and memory that follows nnz."""

import pytest
import torch

import sparselayers as sl
from sparselayers.ops.backends import native
from sparselayers.ops.backends.native import library
from sparselayers.ops.backends.native.handle import handle_of


@pytest.fixture(autouse=True, params=native.instruction_sets() or ["missing"])
def _each_instruction_set(request):
    loaded, threads = library.library(), torch.get_num_threads()
    before = loaded.instruction_set
    loaded.use(request.param)
    with sl.use_backend("native"):
        yield
    loaded.use(before)
    torch.set_num_threads(threads)


def step(layer, x, upstream):
    x = x.detach().requires_grad_()
    output = layer(x)
    return output, *torch.autograd.grad(output, (x, layer.values), upstream)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("factor", [1.0, 1.2578125, -0.0029296875, 333.0])
def test_every_half_value_is_read_and_rounded_as_torch_does(dtype, factor):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1024, 64)
    weight = (torch.eye(64) * factor).to(dtype)
    result = sl.functional.linear(every, weight.to_sparse_csr())
    expected = (every.float() * weight[0, 0].float()).to(dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 7, 200])
@pytest.mark.parametrize("threads", [1, 3, 16])
def test_results_are_right_and_repeat_exactly_for_a_thread_count(rows, threads):
    density = torch.rand(900, 1) ** 4
    weight = torch.randn(900, 700) * (torch.rand(900, 700) < density)
    layer = sl.SparseLinear.from_sparse(weight.to_sparse_csr())
    x, upstream = torch.randn(rows, 700), torch.randn(rows, 900)
    wide, wide_x, wide_upstream = weight.double(), x.double(), upstream.double()
    expected = (wide_x @ wide.t(), wide_upstream @ wide, (wide_upstream.t() @ wide_x)[weight != 0])
    torch.set_num_threads(threads)
    first = step(layer, x, upstream)
    for result, right in zip(first, expected, strict=True):
        torch.testing.assert_close(result.double(), right, rtol=1e-5, atol=1e-4)
    for _ in range(3):
        assert all(map(torch.equal, step(layer, x, upstream), first))


def test_plans_take_a_few_bytes_for_each_entry():
    torch.set_num_threads(2)
    layer = sl.SparseLinear(768, 3072, sparsity=0.9)
    step(layer, torch.randn(512, 768), torch.randn(512, 3072))
    assert 8 * layer.nnz <= handle_of(layer.pattern).plan_bytes() <= 11 * layer.nnz
