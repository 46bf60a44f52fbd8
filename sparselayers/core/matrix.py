"""SparseMatrix: a pattern and its values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparselayers.core.interop.reading import Form
from sparselayers.core.interop.torch_tensors import pack
from sparselayers.core.pattern import SparsityPattern, verify
from sparselayers.core.positions import positions_of, transposed

if TYPE_CHECKING:
    import scipy.sparse


class SparseMatrix:
    """A matrix whose entries are `values`, in row-major order, at the positions of `pattern`.

    `values` is shared, not copied, and gradients flow to it.

    >>> sl.SparseMatrix(sl.SparsityPattern([0, 1], [2], (1, 3)), torch.ones(1)).to_dense()
    tensor([[0., 0., 1.]])
    """

    def __init__(self, pattern: SparsityPattern, values: Tensor) -> None:
        if not isinstance(pattern, SparsityPattern):
            raise TypeError(f"expected a SparsityPattern, got {type(pattern).__name__}.")
        check_values(pattern, values)
        self.pattern = pattern
        self.values = values

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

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
        return SparseMatrix(pattern, self._checked_values().index_select(0, order))

    def to_dense(self) -> Tensor:
        rows, cols = self.shape
        values = self._checked_values()
        zeros = values.new_zeros(rows * cols)
        return zeros.scatter(0, positions_of(self.pattern), values).view(rows, cols)

    def to_torch(self, layout: torch.layout = torch.sparse_csr) -> Tensor:
        """A copy as a torch sparse tensor in the CSR, CSC or COO layout. Gradients flow back."""
        if layout not in (torch.sparse_csr, torch.sparse_csc, torch.sparse_coo):
            raise ValueError(
                f"expected the layout torch.sparse_csr, sparse_csc or sparse_coo, got {layout!r}."
            )
        return pack(self.pattern, self._checked_values(), Form(layout, self.shape))

    def to_scipy(self) -> scipy.sparse.csr_array:
        """A copy. SciPy has no half precision, so float16 and bfloat16 become float32."""
        import scipy.sparse  # slow to import, and most programs never need it

        verify(self.pattern)
        values = self._checked_values().detach()
        if values.dtype in (torch.float16, torch.bfloat16):
            values = values.float()
        arrays = (values, self.pattern.col_indices, self.pattern.crow_indices)
        return scipy.sparse.csr_array(
            tuple(array.cpu().numpy() for array in arrays), shape=self.shape, copy=True
        )

    def _checked_values(self) -> Tensor:
        """They may have been replaced since, or resized by the pruning of a layer sharing them."""
        check_values(self.pattern, self.values)
        return self.values

    def __repr__(self) -> str:
        return f"SparseMatrix(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype})"


def check_values(pattern: SparsityPattern, values: Tensor) -> None:
    if not isinstance(values, Tensor):
        raise TypeError(f"expected a tensor of values, got {type(values).__name__}.")
    if values.layout != torch.strided:
        raise TypeError(f"expected an ordinary tensor of values, got layout {values.layout}.")
    if values.shape != pattern.col_indices.shape:
        raise ValueError(
            f"expected values of shape ({pattern.nnz},), one for each entry of the pattern, "
            f"got {tuple(values.shape)}."
        )
    if values.device != pattern.device:
        raise ValueError(
            f"expected values on {pattern.device} like the pattern, got {values.device}."
        )
