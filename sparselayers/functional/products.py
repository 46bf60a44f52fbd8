"""Products of one sparse matrix with a dense result."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from sparselayers import ops
from sparselayers.core.layouts import is_sparse, read_matrix
from sparselayers.functional.operands import add_scaled, check_inner, check_rank, matched


def mm(a: Any, b: Any) -> Tensor:
    """`a @ b`, where either factor is sparse and the other dense."""
    if is_sparse(a) and is_sparse(b):
        raise TypeError("expected one dense factor, got two sparse ones. Call .to_dense() on one.")
    if is_sparse(b):
        check_rank("the dense factor", a, 2)
        matrix, _ = read_matrix(b, a)
        check_inner(a.shape, matrix.shape)
        dense, values = matched(a, matrix.values)
        return ops.spmm_t(matrix.pattern, values, dense, batch_first=True)
    check_rank("the dense factor", b, 2)
    matrix, _ = read_matrix(a, b)
    check_inner(matrix.shape, b.shape)
    return ops.spmm(matrix.pattern, *matched(matrix.values, b))


def addmm(c: Tensor, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * c + alpha * mm(a, b)` for a dense `c` that broadcasts to the product."""
    return add_scaled(c, mm(a, b), beta, alpha)


def mv(a: Any, v: Tensor) -> Tensor:
    """A sparse matrix times a dense vector."""
    check_rank("the vector", v, 1)
    matrix, _ = read_matrix(a, v)
    check_inner(matrix.shape, v.shape)
    return ops.spmm(matrix.pattern, *matched(matrix.values, v.unsqueeze(1))).squeeze(1)


def addmv(c: Tensor, a: Any, v: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * c + alpha * mv(a, v)`."""
    return add_scaled(c, mv(a, v), beta, alpha)
