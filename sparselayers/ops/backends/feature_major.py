"""A base for backends whose kernels take contiguous (features, width) float32 or float64.

The operands that those kernels get are detached.
"""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor

from sparselayers.core.device.reuse import one_call, reused
from sparselayers.core.pattern import SparsityPattern, verify, verify_for_kernel
from sparselayers.core.positions import transposed
from sparselayers.ops.backends.base import Backend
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

    def spmm(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        bias: Tensor | None,
        batch_first: bool,
    ) -> Tensor:
        verify_for_kernel(pattern)
        return self._spmm(pattern, values, dense, bias, batch_first)

    def spmm_t(
        self, pattern: SparsityPattern, values: Tensor, dense: Tensor, batch_first: bool
    ) -> Tensor:
        verify(pattern, thorough=dense.is_cpu)
        transpose, order = transposed(pattern)
        if not dense.is_cpu:  # where the kernels get no private copy of the indices
            verify_for_kernel(transpose)
        values = reused(values, ("transposed", id(pattern)), lambda: values.index_select(0, order))
        return self._spmm(transpose, values, dense, None, batch_first)

    @one_call()
    def sddmm(
        self, pattern: SparsityPattern, left: Tensor, right: Tensor, batch_first: bool
    ) -> Tensor:
        verify_for_kernel(pattern)
        result = self.sample(pattern, *(self._operand(each, batch_first) for each in (left, right)))
        return result.to(left.dtype)

    def spmm_gradients(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        grad: Tensor,
        batch_first: bool,
    ) -> tuple[Tensor, Tensor]:
        """The upstream gradient is laid out for the kernels once, and serves both."""
        laid_out = self._operand(grad, batch_first)
        laid_out = laid_out.t() if batch_first else laid_out
        return (
            self.sddmm(pattern, laid_out, dense, batch_first).to(values.dtype),
            self.spmm_t(pattern, values, laid_out, batch_first),
        )

    def _operand(self, dense: Tensor, batch_first: bool) -> Tensor:
        """Of shape (features, width), as the kernels take it."""
        return contiguous_as(dense.t() if batch_first else dense).detach()

    def _spmm(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        bias: Tensor | None,
        batch_first: bool,
    ) -> Tensor:
        wide = reused(values, "widened", lambda: contiguous_as(values).detach())
        result = self.multiply(pattern, wide, self._operand(dense, batch_first))
        if bias is not None:
            result += bias.unsqueeze(1)
        return contiguous_as(result.t() if batch_first else result, values.dtype).detach()
