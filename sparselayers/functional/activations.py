"""The product of an ordinary tensor that is mostly zero: spikes, or the output of a ReLU."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, short_lived, trusted_pattern
from sparselayers.core.torch_compat import holds_data, is_observed, is_view
from sparselayers.functional.operands import check_dense, check_inner, check_rank, matched
from sparselayers.ops.backends import AUTO, forced_backend
from sparselayers.ops.backends.choice import preferred
from sparselayers.ops.primitives import FEATURE_FIRST
from sparselayers.ops.products import SPMM, SPMM_T
from sparselayers.ops.registration import define_op

# Whoever names a backend wants it used, even at a loss, up to this share of non-zeros.
_FORCED_DENSITY = 0.4
# Finding and indexing a non-zero costs about as much as using it for this many columns of `b`.
_INDEXING_COLUMNS = 256
# A dense product of fewer multiplications is over before a sparse one has been set up.
_LEAST_WORK = 2**23


def sparse_mm_dense(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a (..., inner) `a` that is mostly zero, or the dense product if it is not.

    The gradient of `a` is dense. A zero that is skipped gives 0, not NaN, against inf or NaN.

    >>> SF.sparse_mm_dense(torch.randn(4, 8).relu(), torch.randn(8, 3)).shape
    torch.Size([4, 3])
    """
    check_dense("a", a)
    check_rank("b", b, 2)
    if a.dim() == 0:
        raise ValueError("expected a to have at least one dimension, got a scalar.")
    check_inner(a.shape, b.shape)
    a, b = matched(a, b)
    flat = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    backend = forced_backend() or AUTO
    if torch.compiler.is_compiling():
        product = torch.ops.sparselayers.sparse_mm_dense.default(flat, b, False, backend)
    elif not is_observed() and holds_data(flat, b):
        entries = _non_zeros(flat, b.shape[1], backend)
        product = flat @ b if entries is None else _Product.apply(flat, b, False, entries)
    else:  # a transform or tracer, which cannot follow sizes that depend on the data
        product = flat @ b
    return product.view(*a.shape[:-1], b.shape[1])


@dataclass(frozen=True)
class _Entries:
    """The non-zeros of a matrix, found once for a product and its gradients."""

    pattern: SparsityPattern
    values: Tensor
    backend: str

    def times(self, dense: Tensor, transposed: bool) -> Tensor:
        product, pattern = SPMM_T if transposed else SPMM, self.pattern
        (rows, cols), nnz = pattern.shape, pattern.nnz
        if not transposed and self.backend == AUTO and 3 * nnz < cols:
            # The kernels read all of `dense`, so give them only the rows that entries select.
            dense = dense.index_select(0, pattern.col_indices)
            own_columns = torch.arange(nnz, device=pattern.device)
            pattern = trusted_pattern(pattern.crow_indices, own_columns, (rows, nnz))
        return FEATURE_FIRST.run(product, pattern, (self.values, dense, None), self.backend)


def _non_zeros(matrix: Tensor, width: int, backend: str) -> _Entries | None:
    """None if a product with `width` columns has nothing to gain from them. NaN is one of them."""
    if backend == AUTO and matrix.numel() * width < _LEAST_WORK:
        return None
    compressor, density = preferred(backend, matrix.device), _FORCED_DENSITY
    if backend == AUTO:
        density = compressor.compression_density * width / (width + _INDEXING_COLUMNS)
    found = compressor.compress(matrix.detach(), int(density * matrix.numel()))
    return None if found is None else _Entries(short_lived(found[0]), found[1], backend)


class _Product(torch.autograd.Function):
    """`a @ b`, or `a.T @ b` if transposed, where `entries` are the non-zeros of `a`."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, transposed: bool, entries: _Entries) -> Tensor:
        ctx.transposed, ctx.entries = transposed, entries
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.save_for_forward(a, b)
        result = entries.times(b.detach(), transposed)
        return result.detach() if is_view(result) else result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (needs_a, needs_b), grad = ctx.saved_tensors, ctx.needs_input_grad[:2], grads[0]
        grad_a = _dense_gradient(grad, b, ctx.transposed) if needs_a else None
        if not needs_b:
            return grad_a, None, None, None
        if holds_data(grad) and not is_observed():
            return grad_a, _Product.apply(a, grad, not ctx.transposed, ctx.entries), None, None
        return grad_a, (a if ctx.transposed else a.t()) @ grad, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        (a, b), (a_tangent, b_tangent) = ctx.saved_tensors, tangents[:2]
        result: Tensor = _Product.apply(a, b_tangent, ctx.transposed, ctx.entries)
        return result + (a_tangent.t() if ctx.transposed else a_tangent) @ b


def _dense_gradient(grad: Tensor, b: Tensor, transposed: bool) -> Tensor:
    return b @ grad.t() if transposed else grad @ b.t()


def _compute(a: Tensor, b: Tensor, transposed: bool, backend: str) -> Tensor:
    entries = _non_zeros(a, b.shape[1], backend)
    if entries is None:
        return (a.t() if transposed else a) @ b
    return entries.times(b, transposed)


def _fake(a: Tensor, b: Tensor, transposed: bool, backend: str) -> Tensor:
    return b.new_empty(a.shape[1 if transposed else 0], b.shape[1])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.transposed, ctx.backend = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad[:2]
    op = torch.ops.sparselayers.sparse_mm_dense.default
    grad_a = _dense_gradient(grad, b, ctx.transposed) if needs_a else None
    return grad_a, op(a, grad, not ctx.transposed, ctx.backend) if needs_b else None, None, None


# In a compiled graph the choice between the two products is made inside this op.
_ARGUMENTS = "Tensor a, Tensor b, bool transposed, str backend"
_OP = define_op("sparse_mm_dense", _ARGUMENTS, _compute, _fake, needs_host=True)
torch.library.register_autograd(_OP, _backward, setup_context=_setup_context)
