"""Products with a dense result. A batch of patterns is multiplied as one block-diagonal matrix."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparselayers import ops
from sparselayers.core.layouts import Batch, is_batch, read_batch, read_matrix
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import block_diagonal
from sparselayers.core.torch_compat import is_exporting
from sparselayers.functional.mm import mm
from sparselayers.functional.operands import add_scaled, check_inner, check_rank, matched
from sparselayers.ops.backends import AUTO, forced_backend
from sparselayers.ops.primitives import Diagonal
from sparselayers.ops.products import SPMM


def addmm(c: Tensor, a: Any, b: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * c + alpha * mm(a, b)` for a dense `c` that broadcasts to the product.

    >>> SF.addmm(torch.ones(1), torch.eye(2).to_sparse(), torch.ones(2, 1), alpha=2).tolist()
    [[3.0], [3.0]]
    """
    product = mm(a, b)
    # Compiled by torch 2.11, `to_dense` of a dense tensor loses its gradient.
    is_dense = isinstance(product, Tensor) and product.layout == torch.strided
    return add_scaled(c, product if is_dense else product.to_dense(), beta, alpha)


def mv(a: Any, v: Tensor) -> Tensor:
    """The sparse matrix `a` times the dense vector `v`.

    >>> SF.mv(torch.eye(2).to_sparse(), torch.tensor([3.0, 4.0]))
    tensor([3., 4.])
    """
    check_rank("the vector", v, 1)
    matrix, _ = read_matrix(a, v)
    check_inner(matrix.shape, v.shape)
    return ops.spmm(matrix.pattern, *matched(matrix.values, v.unsqueeze(1))).squeeze(1)


def addmv(c: Tensor, a: Any, v: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * c + alpha * mv(a, v)`.

    >>> SF.addmv(torch.ones(2), torch.eye(2).to_sparse(), torch.ones(2), beta=2)
    tensor([3., 3.])
    """
    return add_scaled(c, mv(a, v), beta, alpha)


def bmm(a: Any, b: Tensor) -> Tensor:
    """`a[i] @ b[i]` for a dense (batch, cols, k) `b`.

    `a` is a list of sparse matrices of one shape, a 3-D sparse tensor, or one shared matrix.

    >>> SF.bmm([torch.eye(2).to_sparse()] * 5, torch.ones(5, 2, 3)).shape
    torch.Size([5, 2, 3])
    """
    check_rank("the dense batch", b, 3)
    if is_batch(a):
        batch = read_batch(a, b)
        check_factors(batch, b)
        return stack_product(batch.stack.pattern, batch.stack.values, batch.rows, b)
    matrix, _ = read_matrix(a, b)
    check_inner(matrix.shape, b.shape)
    values, b = matched(matrix.values, b)
    # The batch joins the width.
    product = ops.spmm(matrix.pattern, values, b.transpose(0, 1).flatten(1))
    return product.view(matrix.shape[0], b.shape[0], b.shape[2]).transpose(0, 1).contiguous()


def baddbmm(c: Tensor, a: Any, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * c + alpha * bmm(a, b)` for a dense `c` that broadcasts to the product.

    >>> SF.baddbmm(torch.ones(3), [torch.eye(2).to_sparse()] * 5, torch.ones(5, 2, 3)).shape
    torch.Size([5, 2, 3])
    """
    return add_scaled(c, bmm(a, b), beta, alpha)


def addbmm(c: Tensor, a: Any, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * c + alpha * bmm(a, b).sum(0)`.

    >>> SF.addbmm(torch.ones(1), torch.eye(2).to_sparse(), torch.ones(5, 2, 1)).tolist()
    [[6.0], [6.0]]
    """
    products = bmm(a, b)
    # On CUDA autocast would make the sum float32.
    return add_scaled(c, products.sum(0, dtype=products.dtype), beta, alpha)


def check_factors(batch: Batch, dense: Tensor) -> None:
    if dense.shape[0] != batch.count:
        raise ValueError(
            f"expected a dense batch of {batch.count} matrices like the sparse one, "
            f"got {dense.shape[0]}."
        )
    check_inner(batch.shape, dense.shape)


def stack_product(
    stack: SparsityPattern, values: Tensor, rows: int, dense: Tensor, backend: str = AUTO
) -> Tensor:
    """`block_product` for matrices that are stacked by rows."""
    count = dense.shape[0]
    if dense.is_cpu or is_exporting():
        return block_product(block_diagonal(stack, count), values, rows, dense, backend)
    operands = *matched(values, dense.flatten(0, 1)), None
    product = Diagonal(count).multiply(SPMM, stack, operands, forced_backend() or backend)
    return product.view(count, rows, dense.shape[2])


def block_product(
    blocks: SparsityPattern, values: Tensor, rows: int, dense: Tensor, backend: str = AUTO
) -> Tensor:
    """Multiply each block of `rows` rows by its matrix of the 3-D `dense`."""
    product = ops.spmm(blocks, *matched(values, dense.flatten(0, 1)), backend=backend)
    return product.view(dense.shape[0], rows, dense.shape[2])
