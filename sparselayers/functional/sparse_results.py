"""Products whose result is sparse: a torch tensor if the operand was one, else a SparseMatrix."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from sparselayers import ops
from sparselayers.core.interop.reading import Form
from sparselayers.core.interop.torch_tensors import pack
from sparselayers.core.layouts import Batch, is_batch, read_batch, read_matrix, write_matrix
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern, derived, trusted_pattern, verify
from sparselayers.core.positions import block_diagonal, pattern_at, positions_of
from sparselayers.core.torch_compat import uncompiled
from sparselayers.functional import operands
from sparselayers.functional.operands import check_inner, check_matrices, check_rank, matched
from sparselayers.functional.products import check_factors


def smm(a: Any, b: Tensor) -> Any:
    """Sparse `a` times dense `b`, storing every column of each row in which `a` has an entry.

    With a (batch, cols, k) `b`, `a` is as in `bmm` and the result is a list.

    >>> SF.smm(torch.eye(2).to_sparse(), torch.ones(2, 1)).values()
    tensor([1., 1.])
    """
    if not _is_batched(a, b):
        return write_matrix(*_smm(a, b))
    check_rank("the dense batch", b, 3)
    batch = read_batch(a, b)
    check_factors(batch, b)
    blocks = block_diagonal(batch.stack.pattern, batch.count)
    stack = _filled_rows_product(blocks, batch.stack.values, b.flatten(0, 1))
    return _as_results(dataclasses.replace(batch, stack=stack))


def sspaddmm(c: Any, a: Any, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    """`beta * c + alpha * smm(a, b)` for a sparse `c`, at the positions that either stores.

    The result is laid out like `c`, or like `a` if only that is a torch tensor.

    >>> eye = torch.eye(2).to_sparse()
    >>> SF.sspaddmm(eye, eye, torch.ones(2, 2)).values()
    tensor([2., 1., 1., 2.])
    """
    product, form = _smm(a, b)
    addend, addend_form = read_matrix(c, b)
    if addend.shape != product.shape:
        raise ValueError(f"expected an addend of shape {product.shape}, got {addend.shape}.")
    added, multiplied = matched(addend.values, product.values)
    both = torch.cat([positions_of(addend.pattern), positions_of(product.pattern)])
    positions, slots = torch.unique(both, return_inverse=True)
    terms = torch.cat([operands.scaled(added, beta), operands.scaled(multiplied, alpha)])
    values = terms.new_zeros(positions.shape).index_add(0, slots, terms)
    total = SparseMatrix(pattern_at(positions, product.shape), values)
    return write_matrix(total, addend_form or form)


def sddmm(mask: Any, x: Tensor, y: Tensor) -> Any:
    """`x @ y` at the stored positions of `mask`, whose values are ignored.

    With 3-D `x` and `y`, `mask` is as `a` in `bmm`. A tensor then gives a 3-D one, others a list.
    A SparsityPattern gives one SparseMatrix, whose values have the leading dimensions of `x @ y`.

    >>> SF.sddmm(torch.eye(2).to_sparse(), torch.ones(2, 3), torch.ones(3, 2)).values()
    tensor([3., 3.])
    """
    if isinstance(mask, SparsityPattern):
        check_matrices(mask.device, x=x, y=y)
        check_inner(x.shape, y.shape)
        leading, (x, y) = operands.as_heads(*matched(x, y))
        _check_mask((x.shape[0], *mask.shape), mask.device, x, y)
        return SparseMatrix(mask, ops.sddmm_heads(mask, x, y.mT).view(*leading, mask.nnz))
    rank = 3 if _is_batched(mask, x) else 2
    check_rank("x", x, rank)
    check_rank("y", y, rank)
    check_inner(x.shape, y.shape)
    if rank == 2:
        matrix, form = read_matrix(mask, x)
        _check_mask(matrix.shape, matrix.device, x, y)
        values = ops.sddmm(matrix.pattern, *matched(x, y.t()))
        return write_matrix(SparseMatrix(matrix.pattern, values), form)
    batch = read_batch(mask, x, is_mask=True)
    _check_mask(batch.shape, batch.stack.device, x, y)
    pattern = batch.stack.pattern
    left, right = matched(x.flatten(0, 1), y.transpose(1, 2).flatten(0, 1))
    values = ops.sddmm(block_diagonal(pattern, batch.count), left, right)
    if isinstance(mask, Tensor) and (form := batch.forms[0]):
        return pack(pattern, values, dataclasses.replace(form, shape=batch.shape))
    return _as_results(dataclasses.replace(batch, stack=SparseMatrix(pattern, values)))


def addr(a: Any, u: Tensor, v: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    """`beta * a + alpha * outer(u, v)` at the stored positions of `a`.

    >>> SF.addr(torch.eye(2).to_sparse(), torch.ones(2), torch.tensor([3.0, 4.0])).values()
    tensor([4., 5.])
    """
    check_rank("u", u, 1)
    check_rank("v", v, 1)
    matrix, form = read_matrix(a, u)
    if (u.shape[0], v.shape[0]) != matrix.shape:
        raise ValueError(
            f"expected vectors of {matrix.shape[0]} and {matrix.shape[1]} elements for a matrix "
            f"of shape {matrix.shape}, got {u.shape[0]} and {v.shape[0]}."
        )
    values, u = matched(matrix.values, u)
    outer = ops.sddmm(matrix.pattern, *matched(u.unsqueeze(1), v.unsqueeze(1)))
    total = operands.scaled(values, beta) + operands.scaled(outer, alpha)
    return write_matrix(SparseMatrix(matrix.pattern, total), form)


def _is_batched(sparse: Any, dense: Any) -> bool:
    return is_batch(sparse) or (isinstance(dense, Tensor) and dense.dim() == 3)


def _check_mask(shape: tuple[int, ...], device: torch.device, x: Tensor, y: Tensor) -> None:
    check_matrices(device, x=x)
    if shape != (*x.shape[:-1], y.shape[-1]) or x.shape[:-2] != y.shape[:-2]:
        raise ValueError(
            f"expected x @ y to have the mask's shape {shape}, "
            f"got shapes {tuple(x.shape)} and {tuple(y.shape)}."
        )


def _smm(a: Any, b: Tensor) -> tuple[SparseMatrix, Form | None]:
    check_rank("the dense factor", b, 2)
    matrix, form = read_matrix(a, b)
    check_inner(matrix.shape, b.shape)
    return _filled_rows_product(matrix.pattern, matrix.values, b), form


@uncompiled  # the result's size depends on the indices
def _filled_rows_product(pattern: SparsityPattern, values: Tensor, dense: Tensor) -> SparseMatrix:
    """The product, computed for the rows that have entries and no others."""

    def without_empty_rows() -> tuple[SparsityPattern, Tensor]:
        crow, rows_before = torch.unique_consecutive(pattern.crow_indices, return_inverse=True)
        shape = (crow.shape[0] - 1, pattern.shape[1])
        return trusted_pattern(crow, pattern.col_indices, shape), rows_before

    values, dense = matched(values, dense)
    verify(pattern, thorough=False)
    filled, rows_before = derived(pattern, "filled rows", without_empty_rows)
    product = ops.spmm(filled, values, dense)
    width = dense.shape[1]
    col = torch.arange(width, device=pattern.device).repeat(filled.shape[0])
    result = trusted_pattern(rows_before * width, col, (pattern.shape[0], width))
    return SparseMatrix(result, product.view(-1))


def _as_results(batch: Batch) -> list[Any]:
    forms = batch.forms if len(batch.forms) == batch.count else batch.forms * batch.count
    return [write_matrix(*parts) for parts in zip(batch.matrices(), forms, strict=True)]
