"""SparseMatrix: a pattern and its values."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from sparselayers.core.indexing import widened
from sparselayers.core.interop.reading import Form
from sparselayers.core.interop.torch_tensors import pack
from sparselayers.core.pattern import SparsityPattern, checked_pattern, short_lived, verify
from sparselayers.core.positions import entries_of_rows, positions_of, transposed
from sparselayers.core.validation import as_index_vector, as_size

if TYPE_CHECKING:
    import scipy.sparse


class SparseMatrix:
    """A matrix whose entries are `values`, in row-major order, at the positions of `pattern`.

    `values` is shared, not copied, and gradients flow to it. Its shape is (nnz,), or (..., nnz)
    for several matrices with one pattern, such as the heads of attention.

    >>> sl.SparseMatrix(sl.SparsityPattern([0, 1], [2], (1, 3)), torch.ones(1)).to_dense()
    tensor([[0., 0., 1.]])
    """

    _matmul: ClassVar[Callable[[Any, Any], Any]]  # set by `functional`, which imports this module
    __array_ufunc__ = None  # NumPy then leaves its operators to this class

    def __init__(self, pattern: SparsityPattern, values: Tensor) -> None:
        if not isinstance(pattern, SparsityPattern):
            raise TypeError(f"expected a SparsityPattern, got {type(pattern).__name__}.")
        check_values(pattern, values, leading=True)
        self.pattern = pattern
        self.values = values

    @staticmethod
    def from_topk(values: Tensor, indices: Tensor, columns: int) -> SparseMatrix:
        """A (rows, `columns`) matrix from the (rows, k) `values` and `indices` of torch.topk."""
        if values.dim() != 2 or values.shape != indices.shape:
            got = f"{tuple(values.shape)} and {tuple(indices.shape)}. Use .flatten(0, -2)"
            raise ValueError(f"expected values and indices of one shape (rows, k), got {got}.")
        (rows, k), (col, order) = values.shape, indices.sort(1)
        crow = torch.arange(rows + 1, device=col.device) * k
        col = as_index_vector("indices", col.flatten())
        pattern = short_lived(checked_pattern(crow, col, (rows, as_size("columns", columns))))
        return SparseMatrix(pattern, values.gather(1, order.long()).flatten())

    @property
    def shape(self) -> tuple[Any, ...]:
        return (*self.values.shape[:-1], *self.pattern.shape)

    @property
    def nnz(self) -> int:
        return self.pattern.nnz

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, *args: Any, **kwargs: Any) -> SparseMatrix:
        """This matrix with another dtype or on another device, given as to `Tensor.to`."""
        values = self.values.to(*args, **kwargs)
        return SparseMatrix(self.pattern.to(values.device), values)

    def t(self) -> SparseMatrix:
        """The transpose. Its indices are computed once per pattern; its values are a copy."""
        pattern, order = transposed(self.pattern)
        return SparseMatrix(pattern, self._checked_values().index_select(-1, order))

    def to_dense(self) -> Tensor:
        (rows, cols), values = self.pattern.shape, self._checked_values()
        zeros = values.new_zeros(*values.shape[:-1], rows * cols)
        flat = zeros.scatter(-1, positions_of(self.pattern).expand_as(values), values)
        return flat.view(self.shape)

    def sum(self, dim: int | None = None) -> Any:
        """Over everything, or along `dim` of `shape`. Only a leading one gives a SparseMatrix."""
        values, rank = self._checked_values(), len(self.shape)
        if dim is None:
            return values.sum()
        if not -rank <= dim < rank:
            raise IndexError(f"expected a dim from {-rank} to {rank - 1}, got {dim}.")
        if (dim := dim % rank - rank) < -2:
            return SparseMatrix(self.pattern, values.sum(dim + 1))
        verify(self.pattern, thorough=values.is_cpu)
        index = self.pattern.row_indices if dim == -1 else self.pattern.col_indices.long()
        terms = widened(values) if values.is_floating_point() else values.long()
        sums = terms.new_zeros(*values.shape[:-1], self.shape[-3 - dim])
        sums = sums.scatter_add(-1, index.expand(values.shape), terms)
        return sums.to(values.dtype) if values.is_floating_point() else sums

    def __getitem__(self, rows: Any) -> SparseMatrix:
        """The rows that a number, slice, list, tensor or boolean mask selects, of each matrix."""
        if isinstance(rows, tuple):
            raise IndexError("expected only rows to select. For columns, write a.t()[cols].t().")
        rows = torch.arange(self.shape[-2], device=self.device)[rows]
        rows = as_index_vector("rows", torch.atleast_1d(rows))
        crow, entries = entries_of_rows(self.pattern, rows, "rows")
        shape = (rows.shape[0], self.shape[-1])
        pattern = checked_pattern(crow, self.pattern.col_indices[entries], shape)
        return SparseMatrix(pattern, self._checked_values().index_select(-1, entries))

    def __mul__(self, factor: Any) -> SparseMatrix:
        """By a number, or by a dense tensor that broadcasts, such as one for each row."""
        if isinstance(factor, Tensor) and factor.layout == torch.strided:
            factor = self._at_entries(factor) if factor.dim() else factor
        elif not isinstance(factor, numbers.Number):
            return NotImplemented
        return SparseMatrix(self.pattern, self._checked_values() * factor)

    __rmul__ = __mul__

    def __matmul__(self, other: Any) -> Any:
        return SparseMatrix._matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return SparseMatrix._matmul(other, self)

    def _at_entries(self, dense: Tensor) -> Tensor:
        rows, cols = (dense := torch.atleast_2d(dense)).shape[-2:]
        if rows not in (1, self.shape[-2]) or cols not in (1, self.shape[-1]):
            shapes = f"{self.shape}, got shape {tuple(dense.shape)}"
            raise ValueError(f"expected a factor that broadcasts to {shapes}.")
        index = self.pattern.row_indices * (cols if rows > 1 else 0)
        index = index + self.pattern.col_indices if cols > 1 else index
        return dense.flatten(-2).index_select(-1, index)

    def to_torch(self, layout: torch.layout = torch.sparse_csr) -> Tensor:
        """A copy as a torch sparse tensor in the CSR, CSC or COO layout. Gradients flow back."""
        if layout not in (torch.sparse_csr, torch.sparse_csc, torch.sparse_coo):
            raise ValueError(
                f"expected the layout torch.sparse_csr, sparse_csc or sparse_coo, got {layout!r}."
            )
        check_values(self.pattern, self.values)
        return pack(self.pattern, self.values, Form(layout, self.shape))

    def to_scipy(self) -> scipy.sparse.csr_array:
        """A copy. SciPy has no half precision, so float16 and bfloat16 become float32."""
        import scipy.sparse  # slow to import, and most programs never need it

        verify(self.pattern)
        check_values(self.pattern, self.values)
        values = self.values.detach()
        if values.dtype in (torch.float16, torch.bfloat16):
            values = values.float()
        arrays = (values, self.pattern.col_indices, self.pattern.crow_indices)
        return scipy.sparse.csr_array(
            tuple(array.cpu().numpy() for array in arrays), shape=self.shape, copy=True
        )

    def _checked_values(self) -> Tensor:
        """They may have been replaced since, or resized by the pruning of a layer sharing them."""
        check_values(self.pattern, self.values, leading=True)
        return self.values

    def __repr__(self) -> str:
        return f"SparseMatrix(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype})"


def check_values(pattern: SparsityPattern, values: Tensor, *, leading: bool = False) -> None:
    """With `leading`, they may have more dimensions ahead of the entries'."""
    if not isinstance(values, Tensor):
        raise TypeError(f"expected a tensor of values, got {type(values).__name__}.")
    if values.layout != torch.strided:
        raise TypeError(f"expected an ordinary tensor of values, got layout {values.layout}.")
    if (values.shape[-1:] if leading else values.shape) != pattern.col_indices.shape:
        raise ValueError(
            f"expected values of shape ({pattern.nnz},), one for each entry of the pattern, "
            f"got {tuple(values.shape)}."
        )
    if values.device != pattern.device:
        raise ValueError(
            f"expected values on {pattern.device} like the pattern, got {values.device}."
        )
