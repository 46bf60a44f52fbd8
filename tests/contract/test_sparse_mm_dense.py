"""sparse_mm_dense on both sides of its switch to the dense product."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES
from sparse_operands import check
from torch.autograd import gradcheck, gradgradcheck

from sparselayers.functional import sparse_mm_dense


def spikes(shape, density, device, dtype=torch.float64):
    return (torch.randn(shape) * (torch.rand(shape) < density)).to(device, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_gradient_is_dense_at_any_density(backend, device, dtype):
    b = torch.randn(150, 70, device=device, dtype=dtype)
    for density in (0, 0.01, 0.1, 1):
        check(sparse_mm_dense, torch.matmul, spikes((40, 150), density, device, dtype), b)


@settings(max_examples=20)
@given(
    leading=st.lists(st.integers(0, 7), max_size=3),
    inner=st.integers(0, 130),
    width=st.integers(0, 80),
    density=st.sampled_from([0.01, 0.02, 0.5]),
    seed=st.integers(0, 2**16),
)
def test_any_shape_and_strides(backend, device, leading, inner, width, density, seed):
    torch.manual_seed(seed)
    a = spikes((inner, *leading), density, device, torch.float32).movedim(0, -1)
    check(sparse_mm_dense, torch.matmul, a, torch.randn(width, inner, device=device).T)


def test_higher_derivatives(backend, device):
    a = spikes((12, 40), 0.015, device).requires_grad_()
    b = torch.randn(40, 64, dtype=torch.float64, device=device, requires_grad=True)
    options = {"fast_mode": True, "nondet_tol": 1e-12, "check_batched_grad": True}
    assert gradcheck(sparse_mm_dense, (a, b), check_forward_ad=True, **options)
    assert gradgradcheck(sparse_mm_dense, (a, b), **options)


def test_nan_in_a_is_kept(backend, device):
    a = torch.zeros(64, 100, device=device)
    a[3, 5] = torch.nan
    result = sparse_mm_dense(a, torch.ones(100, 64, device=device))
    assert result.isnan().all(1).nonzero().tolist() == [[3]]


def test_zeros_are_really_skipped(backend, device):
    a, b = torch.zeros(64, 100, device=device), torch.ones(100, 64, device=device)
    a[3, 5], b[7] = 2, torch.inf
    result = sparse_mm_dense(a, b)
    if backend == "dense":
        assert result.isnan().all()
    else:
        assert torch.equal(result, a.sum(1, keepdim=True).expand(64, 64))


@pytest.mark.parametrize(("rows", "density"), [(1, 0), (1, 0.01), (3, 0.015), (8, 0.015), (8, 1)])
@pytest.mark.sweep
def test_the_default_backend_on_a_large_product(device, rows, density):
    a, b = spikes((rows, 4096), density, device), torch.randn(4096, 2048, device=device).double()
    check(sparse_mm_dense, torch.matmul, a, b)
    b[~a.any(0)] = torch.inf  # met only by zeros, so NaN would betray the dense product
    assert sparse_mm_dense(a, b).isfinite().all()
