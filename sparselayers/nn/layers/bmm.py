"""SparseBmm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.layouts import Batch, read_batch
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern, stand_in
from sparselayers.core.positions import block_diagonal
from sparselayers.core.validation import as_size
from sparselayers.functional.operands import check_dense
from sparselayers.functional.products import block_product, stack_product
from sparselayers.nn.conversion.kinds import Kind, register_kind
from sparselayers.nn.entries import largest_of
from sparselayers.nn.formats.weight import Layout
from sparselayers.nn.layers.layer import SparseLayer


class SparseBmm(SparseLayer):
    """`batch` sparse matrices, each with its own pattern and nnz: y[b] = W[b] @ x[b].

    Args:
        batch, rows, cols: How many matrices there are, and the shape of each.
        sparsity: The share of all their weights that a random pattern leaves out.
        pattern: The positions to keep instead, stacked to the shape (batch × rows, cols).
        device, dtype: Those of the values.

    >>> sl.SparseBmm(3, 16, 32, sparsity=0.75)(torch.randn(3, 32, 5)).shape
    torch.Size([3, 16, 5])
    """

    _sizes = ("batch", "rows", "cols")
    _from_pattern: SparsityPattern | None = None  # its blocks on a diagonal, for compiled CPU code

    def __init__(
        self,
        batch: int,
        rows: int,
        cols: int,
        *,
        sparsity: float = 0.9,
        pattern: SparsityPattern | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.batch = as_size("batch", batch)
        self.rows, self.cols = as_size("rows", rows), as_size("cols", cols)
        super().__init__((self.batch, self.rows, self.cols), sparsity, pattern, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        """Map (batch, cols, k) to (batch, rows, k), or (batch, cols) to (batch, rows)."""
        check_dense("the input", input)
        if input.dim() not in (2, 3) or input.shape[:2] != (self.batch, self.cols):
            raise ValueError(
                f"expected an input of shape ({self.batch}, {self.cols}) or "
                f"({self.batch}, {self.cols}, k), got {tuple(input.shape)}."
            )
        columns = input if input.dim() == 3 else input.unsqueeze(2)
        output = self._product("weight", columns)
        return output if input.dim() == 3 else output.squeeze(2)

    @classmethod
    def from_dense(cls, source: Any, sparsity: float | None = None) -> SparseBmm:
        """Copy the largest entries of a 3-D tensor, over all its matrices, or its non-zeros."""
        check_dense("the source", source)
        if source.dim() != 3:
            raise ValueError(f"expected a (batch, rows, cols) tensor, got {tuple(source.shape)}.")
        matrix = SparseMatrix(*largest_of(source.flatten(0, 1), sparsity))
        layer = cls._holding(tuple(source.shape), matrix, {})
        # A plain tensor is data to start from; only a Parameter can have been frozen.
        return layer.requires_grad_(source.requires_grad or not isinstance(source, nn.Parameter))

    @classmethod
    def from_sparse(cls, matrices: Any, **options: Any) -> SparseBmm:
        """Copy a list of sparse matrices or a 3-D sparse tensor. Takes `device` and `dtype`."""
        batch = read_batch(matrices)
        return cls._holding(batch.shape, batch.stack, options)

    def to_scipy(self) -> list[Any]:
        """A copy of each matrix as a SciPy CSR array."""
        batch = Batch(self._matrix(), self.batch, self.rows, [])
        return [matrix.to_scipy() for matrix in batch.matrices()]

    def extra_repr(self) -> str:
        return f"batch={self.batch}, rows={self.rows}, cols={self.cols}, {super().extra_repr()}"

    def _product(
        self, name: str, input: Tensor, bias: Tensor | None = None, part: int | None = None
    ) -> Tensor:
        backend = self._sparse_weights[name].backend
        if input.is_cpu:
            output = block_product(self._diagonal(), self.values, self.rows, input, backend)
        else:
            output = stack_product(self.pattern, self.values, self.rows, input, backend)
        return self._observed(name, input, output)

    def _diagonal(self) -> SparsityPattern:
        own, blocks = self._sparse_weights["weight"].pattern, self._from_pattern
        is_compiled = torch.compiler.is_dynamo_compiling()
        if is_compiled and own and blocks and own.col_indices is self.col_indices:
            # Indices computed inside the graph would be checked and planned anew at each call.
            return stand_in(blocks.crow_indices, blocks.col_indices, blocks.shape)
        return block_diagonal(self.pattern, self.batch)

    def _pattern_changed(self, name: str) -> None:
        pattern = self.pattern
        keeps = pattern.col_indices.is_cpu and not pattern._is_stand_in
        self._from_pattern = block_diagonal(pattern, self.batch) if keeps else None


class _DenseBmm(nn.Module):
    weight: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return self.weight @ input if input.dim() == 3 else (self.weight @ input[..., None])[..., 0]


@register_kind
class BmmKind(Kind):
    name, layer, weight_rank = "bmm", SparseBmm, 3

    def traceable_for(self, stock: Any) -> Any:
        return _DenseBmm

    def layout(self, module: Any, name: str, stock_shape: tuple[int, ...]) -> Layout:
        return Layout(stock_shape, self.matrix_shape(stock_shape), parts=stock_shape[0])
