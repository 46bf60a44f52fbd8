"""`mm` in all its forms: with heads, a reduction, two sparse factors or a sparse gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparselayers import ops
from sparselayers.core import pattern as patterns
from sparselayers.core.indexing import distinct, widened
from sparselayers.core.layouts import is_sparse, read_matrix, write_matrix
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.positions import entries_of_rows
from sparselayers.core.torch_compat import is_any_autocast_enabled, is_direct, uncompiled
from sparselayers.functional.operands import as_heads, check_inner, check_matrices, matched

_REDUCTIONS = ("sum", "mean", "max", "min")


def mm(a: Any, b: Any, *, reduce: str = "sum", sparse_grad: bool = False) -> Any:
    """`a @ b`, where either factor is sparse, or both are and then so is the result.

    Leading dimensions broadcast. With one sparse factor, `reduce` may also be the "mean", "max" or
    "min" of the terms that stored entries give, which is 0 if there are none. With `sparse_grad`,
    a dense 2-D `b` that is a leaf gets a sparse gradient, of the rows in use.

    >>> SF.mm(torch.ones(1, 2).to_sparse(), torch.tensor([[3.0], [5.0]]), reduce="max")
    tensor([[5.]])
    """
    if reduce not in _REDUCTIONS:
        raise ValueError(f"expected reduce to be one of {', '.join(_REDUCTIONS)}, got {reduce!r}.")
    if sparse_grad and (is_sparse(b) or getattr(b, "ndim", 0) != 2):
        raise ValueError("expected a dense 2-D b for sparse_grad.")
    if is_sparse(b):
        return _times_sparse(a, b, reduce)
    matrix, _ = read_matrix(a, b, leading=True)
    check_matrices(matrix.device, b=b)
    check_inner(matrix.shape, b.shape)
    is_plain = reduce == "sum" and matrix.values.dim() == 1 and b.dim() == 2
    if sparse_grad and takes_sparse_grad(b):
        if is_plain and is_direct() and not is_any_autocast_enabled():
            return _WithSparseGrad.apply(matrix.pattern, *matched(matrix.values, b))
        matrix, b = used_part(matrix, b, 0)
    pattern, (values, b) = matrix.pattern, matched(matrix.values, b)
    if is_plain:
        return ops.spmm(pattern, values, b)
    leading, (values, dense) = as_heads(values.unsqueeze(-1), b)
    operands = widened(values.squeeze(-1)), widened(dense)
    if reduce in ("max", "min"):
        product = ops.rowwise.extremes(pattern, 1.0 if reduce == "max" else -1.0, *operands)
    else:
        product = ops.spmm_heads(pattern, *operands)
    if reduce == "mean":
        product = product / pattern.crow_indices.diff().clamp(min=1).unsqueeze(1)
    return product.view(*leading, *product.shape[1:]).to(b.dtype)


def _times_sparse(a: Any, b: Any, reduce: str) -> Any:
    matrix, form = read_matrix(b, a, leading=True)
    if is_sparse(a):
        if reduce != "sum":
            raise ValueError(f"expected a dense factor for reduce={reduce!r}, got two sparse ones.")
        a, own_form = read_matrix(a, matrix, leading=True)
        return write_matrix(sparse_product(a, matrix), own_form or form)
    check_matrices(matrix.device, a=a)
    check_inner(a.shape, matrix.shape)
    if reduce != "sum" or len(matrix.shape) > 2:
        return mm(matrix.t(), a.mT, reduce=reduce).mT.contiguous()
    dense, values = matched(a, matrix.values)
    product = ops.spmm_t(matrix.pattern, values, dense.flatten(0, -2), batch_first=True)
    return product if a.dim() == 2 else product.view(*a.shape[:-1], matrix.shape[1])


@uncompiled  # the number of terms depends on the indices
def sparse_product(a: SparseMatrix, b: SparseMatrix, *, is_dense: bool = False) -> Any:
    """A matrix that stores each position that a term reaches, or else the dense tensor."""
    check_inner(a.shape, b.shape)
    (first, second), (rows, cols) = matched(a.values, b.values), (a.shape[-2], b.shape[-1])
    row_starts = a.pattern.row_indices * cols
    patterns.verify_for_kernel(b.pattern)
    offsets, of_b = entries_of_rows(b.pattern, a.pattern.col_indices.long(), "columns")
    of_a = torch.repeat_interleave(offsets.diff(), output_size=len(of_b))
    slots = row_starts.index_select(0, of_a) + b.pattern.col_indices.index_select(0, of_b)
    terms = widened(first).index_select(-1, of_a) * widened(second).index_select(-1, of_b)
    if not is_dense:
        positions, slots = torch.unique(slots, return_inverse=True)
    sums = terms.new_zeros(*terms.shape[:-1], rows * cols if is_dense else len(positions))
    sums = sums.index_add(-1, slots, terms).to(first.dtype)
    if is_dense:
        return sums.unflatten(-1, (rows, cols))
    return SparseMatrix(patterns.pattern_at(positions, (rows, cols)), sums)


def takes_sparse_grad(dense: Tensor) -> bool:
    """Few operations can take a sparse gradient, so a computed factor gets a dense one."""
    return dense.requires_grad and dense.is_leaf and torch.is_grad_enabled()


@uncompiled  # no compiled graph can return a sparse gradient
def used_part(a: SparseMatrix, dense: Tensor, dim: int) -> tuple[SparseMatrix, Tensor]:
    """`a` without its empty columns, and `dense` likewise along `dim`, with a sparse gradient."""
    narrow, used = _used_columns(a.pattern)
    a = SparseMatrix(narrow, a.values)
    if dim == 0:
        return a, torch.nn.functional.embedding(used.clone(), dense, sparse=True)
    return a, dense.gather(1, used.expand(len(dense), -1), sparse_grad=True)


def _used_columns(pattern: Any) -> tuple[patterns.SparsityPattern, Tensor]:
    def build() -> tuple[patterns.SparsityPattern, Tensor]:
        used, col = distinct(pattern.col_indices, pattern.shape[1])
        narrow = patterns.trusted_pattern(pattern.crow_indices, col, (pattern.shape[0], len(used)))
        return patterns.short_lived(narrow), used

    if pattern._is_stand_in:  # left unchecked by the graph that ended here
        pattern = patterns.pattern_of(pattern.crow_indices, pattern.col_indices, pattern.shape)
    return patterns.derived_for_call(pattern, "used columns", build)


class _WithSparseGrad(torch.autograd.Function):
    """The usual case, with no copy of the rows in use."""

    @staticmethod
    def forward(ctx: Any, pattern: Any, values: Tensor, dense: Tensor) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(values, dense)
        return ops.spmm(pattern, values, dense).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (values, dense), (narrow, used) = ctx.saved_tensors, _used_columns(ctx.pattern)
        of_values = ops.sddmm(ctx.pattern, grads[0], dense) if ctx.needs_input_grad[1] else None
        parts = used[None].clone(), ops.spmm_t(narrow, values, grads[0]), dense.shape
        return None, of_values, torch.sparse_coo_tensor(*parts, check_invariants=False)


def _matmul(a: Any, b: Any) -> Any:
    """The operator `@` also takes a vector."""
    if isinstance(b, Tensor) and b.dim() == 1:
        return mm(a, b.unsqueeze(1)).squeeze(-1)
    return mm(a[None], b).squeeze(-2) if isinstance(a, Tensor) and a.dim() == 1 else mm(a, b)


SparseMatrix._matmul = _matmul
