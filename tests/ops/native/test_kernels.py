"""What only the native kernels promise: rounding, threads, and memory that follows nnz."""

import pytest
import torch
from common import float_instruction_sets

import sparselayers as sl
from sparselayers.ops.backends.native import library
from sparselayers.ops.backends.native.handle import handle_of


@pytest.fixture(autouse=True, params=float_instruction_sets() or ["missing"])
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
    handle = handle_of(layer.pattern)
    assert 8 * layer.nnz <= handle.c.sl_pattern_bytes(handle.address) <= 11 * layer.nnz


def assert_step_is_exact(mask, rows, dtype, scales=(1, 1, 1)):
    """Small integers times powers of two add up exactly, so every rounding would show."""
    weight, x, upstream = (
        (torch.randint(1, 4, shape) * (torch.randint(2, shape) * 2 - 1)).double() * scale
        for shape, scale in zip(
            (mask.shape, (rows, mask.shape[1]), (rows, len(mask))), scales, strict=True
        )
    )
    weight *= mask
    layer = sl.SparseLinear.from_sparse(weight.to_sparse_csr(), dtype=dtype)
    expected = (x @ weight.t(), upstream @ weight, (upstream.t() @ x)[mask])
    for result, right in zip(step(layer, x.to(dtype), upstream.to(dtype)), expected, strict=True):
        assert torch.equal(result, right.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("rows", [20, 64, 200])
@pytest.mark.parametrize(
    ("density", "equal_rows"), [(0.1, 1), (0.35, 1), (0.8, 1), (0.5, 4), (0.01, 3)]
)
def test_rows_that_share_columns(density, equal_rows, rows, dtype):
    mask = (torch.rand(101, 333) < density).repeat_interleave(equal_rows, 0)
    assert_step_is_exact(mask, rows, dtype)
    assert_step_is_exact(mask.t(), rows, dtype)


# The processor's bfloat16 instructions would flush a subnormal factor, product or sum to zero.
@pytest.mark.parametrize("exponents", [(0, 0, 0), (-60, -70, -60), (-131, 20, 20), (20, -131, -1)])
@pytest.mark.parametrize("threads", [1, 3])
def test_tiny_bfloat16_numbers_are_not_flushed(exponents, threads):
    torch.set_num_threads(threads)
    scales = [2.0**exponent for exponent in exponents]
    assert_step_is_exact(torch.rand(70, 301) < 0.3, 77, torch.bfloat16, scales)


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.t(), lambda x: x[:, 3:], lambda x: x[::2, ::2]]
)
def test_one_subnormal_bfloat16_is_found_wherever_it_lies(view):
    torch.set_num_threads(3)
    for corner in [(0, 0), (0, -1), (-1, 0), (-1, -1), (200, 201)]:
        x = view(torch.ones(801, 803, dtype=torch.bfloat16))
        x[corner] = 2.0**-130
        identity = torch.eye(x.shape[1], dtype=torch.bfloat16).to_sparse_csr()
        assert torch.equal(sl.functional.linear(x, identity), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [64, 200])
def test_an_infinity_reaches_only_its_own_entries_in_a_whole_step(rows, dtype):
    mask = torch.rand(90, 150) < 0.4
    layer = sl.SparseLinear.from_sparse(mask.to(dtype).to_sparse_csr())
    x, upstream = torch.ones(rows, 150, dtype=dtype), torch.ones(rows, 90, dtype=dtype)
    x[-1, 7] = upstream[0, 11] = torch.inf
    expected = [
        torch.zeros(shape, dtype=torch.bool) for shape in (upstream.shape, x.shape, mask.shape)
    ]
    expected[0][-1], expected[1][0] = mask[:, 7], mask[11]
    expected[2][:, 7] = expected[2][11] = True
    expected[2] = expected[2][mask]
    for result, reached in zip(step(layer, x, upstream), expected, strict=True):
        assert torch.equal(result.isposinf(), reached)
        assert not result.isnan().any()
