"""A base for backends whose kernels take contiguous (features, width) float32 or float64.

The operands that those kernels get are detached.
"""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor

from sparselayers.core.caching import one_call, reused
from sparselayers.core.pattern import SparsityPattern, verify, verify_for_kernel
from sparselayers.core.positions import transposed
from sparselayers.ops.backends.base import Backend, Operands
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.unfolded import contiguous_as

# The best published scalar kernels pass float32 cuBLAS near 70%, and tensor cores near 90%.
_GPU_BREAK_EVEN = 0.8


class FeatureMajorBackend(Backend):
    @abstractmethod
    def multiply(self, pattern: SparsityPattern, values: Tensor, dense: Tensor) -> Tensor:
        """W @ dense, for `dense` of shape (cols, width)."""

    @abstractmethod
    def sample(self, pattern: SparsityPattern, left: Tensor, right: Tensor) -> Tensor:
        """left @ rightᵀ at the pattern, for shapes (rows, width) and (cols, width)."""

    def loses_to_dense(
        self, pattern: SparsityPattern, dtype: torch.dtype, width: int, conv: Convolution | None
    ) -> bool:
        # A pattern pruned to 80% may be at 79.9%.
        return not pattern.col_indices.is_cpu and round(pattern.sparsity, 2) < _GPU_BREAK_EVEN

    def product_dtype(self, operand: Tensor) -> torch.dtype:
        return torch.promote_types(operand.dtype, torch.float32)

    def spmm(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        verify_for_kernel(pattern)
        return self._spmm(pattern, operands, batch_first)

    def spmm_t(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        transpose, values = transposed_with(pattern, operands[0])
        if not values.is_cpu:  # where the kernels get no private copy of the indices
            verify_for_kernel(transpose)
        return self._spmm(transpose, (values, operands[1], None), batch_first)

    @one_call()
    def sddmm(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        verify_for_kernel(pattern)
        left, right = (self._operand(each, batch_first) for each in operands[:2])
        return self.sample(pattern, left, right).to(operands[1].dtype)

    def spmm_gradients(
        self, pattern: SparsityPattern, operands: Operands, grad: Tensor, batch_first: bool
    ) -> tuple[Tensor, Tensor]:
        """The upstream gradient is laid out for the kernels once, and serves both."""
        grad = self._operand(grad, batch_first)
        grad = grad.t() if batch_first else grad
        return super().spmm_gradients(pattern, operands, grad, batch_first)

    def _operand(self, dense: Tensor, batch_first: bool) -> Tensor:
        """Of shape (features, width), as the kernels take it."""
        return contiguous_as(dense.t() if batch_first else dense).detach()

    def _spmm(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        values, dense, bias = operands
        wide = reused(values, "widened", lambda: contiguous_as(values).detach())
        result = self.multiply(pattern, wide, self._operand(dense, batch_first))
        if bias is not None:
            result += bias.unsqueeze(1)
        return contiguous_as(result.t() if batch_first else result, values.dtype).detach()


def transposed_with(pattern: SparsityPattern, values: Tensor) -> tuple[SparsityPattern, Tensor]:
    """The transpose's pattern and values."""
    verify(pattern, thorough=values.is_cpu)
    transpose, order = transposed(pattern)
    key = "transposed", id(pattern)
    return transpose, reused(values, key, lambda: values.index_select(0, order))
