"""Read any sparse operand: a SparseMatrix, a torch or SciPy matrix, or a batch of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.interop.reading import SPARSE_LAYOUTS, Form
from sparselayers.core.interop.scipy_arrays import is_scipy, unpack_scipy
from sparselayers.core.interop.stacking import stacked, tiled, unstacked
from sparselayers.core.interop.torch_tensors import pack, unpack
from sparselayers.core.matrix import SparseMatrix, check_values
from sparselayers.core.pattern import SparsityPattern


def as_sparse(matrix: Any) -> SparseMatrix:
    """A SparseMatrix of a sparse `matrix` from torch or SciPy, so that it is sorted only once.

    Indices are checked, repeated entries are summed and stored zeros stay. The values are a
    copy, through which gradients flow back.

    >>> sl.as_sparse(torch.eye(2).to_sparse())
    SparseMatrix(shape=(2, 2), nnz=2, dtype=torch.float32)
    """
    return read_matrix(matrix)[0]


def is_sparse(operand: Any) -> bool:
    if isinstance(operand, Tensor):
        return operand.layout in SPARSE_LAYOUTS
    return isinstance(operand, SparseMatrix) or is_scipy(operand)


def is_batch(operand: Any) -> bool:
    return isinstance(operand, (list, tuple)) or (is_sparse(operand) and len(operand.shape) > 2)


def read_matrix(operand: Any, like: Any = None, leading: bool = False) -> tuple[SparseMatrix, Any]:
    """The matrix, and its Form if it was a torch tensor.

    SciPy knows neither torch's dtypes nor devices, so its matrices take those of `like`. With
    `leading`, a SparseMatrix may have values of shape (..., nnz).
    """
    if isinstance(operand, SparseMatrix):
        check_values(operand.pattern, operand.values, leading=leading)
        return operand, None
    _check_sparse(operand, "a sparse matrix (a SparseMatrix, or from torch or SciPy)")
    if len(operand.shape) != 2:
        advice = " Pass a batch to bmm as it is." if len(operand.shape) == 3 else ""
        raise ValueError(f"expected a 2-D matrix, got shape {tuple(operand.shape)}.{advice}")
    return _read(operand, like)


def read_pattern(operand: Any) -> SparsityPattern:
    """A pattern, or that of a sparse matrix."""
    is_pattern = isinstance(operand, SparsityPattern)
    return operand if is_pattern else read_matrix(operand, leading=True)[0].pattern


def write_matrix(matrix: SparseMatrix, form: Form | None) -> Any:
    """A result as a torch tensor laid out like `form`, if there is one that can hold it."""
    if form is None or len(matrix.shape) > 2:
        return matrix
    # A product's sizes need not be multiples of the factor's block.
    rows, cols = map(math.gcd, form.block, matrix.shape)
    form = replace(form, shape=matrix.shape, block=(rows, cols))
    return pack(matrix.pattern, matrix.values, form)


@dataclass
class Batch:
    """`count` matrices of one shape, stacked by rows."""

    stack: SparseMatrix
    count: int
    rows: int
    forms: list[Form | None]  # of each matrix in a list, or else the operand's one

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.count, self.rows, self.stack.shape[1]

    def matrices(self) -> list[SparseMatrix]:
        patterns = unstacked(self.stack.pattern, self.count)
        values = self.stack.values.split([pattern.nnz for pattern in patterns])
        return [SparseMatrix(*parts) for parts in zip(patterns, values, strict=True)]


def read_batch(operand: Any, like: Tensor | None = None, *, is_mask: bool = False) -> Batch:
    """Read a list of matrices, a 3-D sparse tensor, or one matrix for all of the 3-D `like`.

    The nnz in a list may differ. The values of masks are ignored, so their dtypes may differ too.
    """
    if like is not None and not is_batch(operand):
        (matrix, form), count = read_matrix(operand, like), like.shape[0]
        stack = SparseMatrix(tiled(matrix.pattern, count), matrix.values.repeat(count))
        return Batch(stack, count, matrix.shape[0], [form])
    if not isinstance(operand, (list, tuple)):
        _check_sparse(operand, "a list of sparse matrices or a 3-D sparse tensor")
        if len(operand.shape) != 3:
            raise ValueError(f"expected a 3-D batch of matrices, got shape {tuple(operand.shape)}.")
        stack, form = _read(operand, like)
        return Batch(stack, operand.shape[0], operand.shape[1], [form])
    if not operand:
        raise ValueError("expected at least one matrix in the list, got none.")
    matrices, forms = zip(*[read_matrix(item, like) for item in operand], strict=True)
    first = matrices[0]
    shared = ("shape", "device") if is_mask else ("shape", "dtype", "device")
    for index, matrix in enumerate(matrices):
        for name in shared:
            if getattr(matrix, name) != getattr(first, name):
                raise (TypeError if name == "dtype" else ValueError)(
                    f"expected matrix {index} to have the {name} of matrix 0, "
                    f"{getattr(first, name)}, got {getattr(matrix, name)}."
                )
    pattern = stacked([matrix.pattern for matrix in matrices])
    values = torch.cat([matrix.values for matrix in matrices])
    return Batch(SparseMatrix(pattern, values), len(matrices), first.shape[0], list(forms))


def _read(operand: Any, like: Any) -> tuple[SparseMatrix, Form | None]:
    if isinstance(operand, Tensor):
        pattern, values, form = unpack(operand)
        return SparseMatrix(pattern, values), form
    if isinstance(operand, SparseMatrix):  # with a leading dimension
        return SparseMatrix(tiled(operand.pattern, operand.shape[0]), operand.values.ravel()), None
    like = like if isinstance(like, Tensor | SparseMatrix) else None
    return SparseMatrix(*unpack_scipy(operand, like)), None


def _check_sparse(operand: Any, expected: str) -> None:
    if isinstance(operand, Tensor) and not is_sparse(operand):
        raise TypeError(f"expected {expected}, got a dense tensor. Call .to_sparse() on it.")
    if not is_sparse(operand):
        raise TypeError(f"expected {expected}, got {type(operand).__name__}.")
