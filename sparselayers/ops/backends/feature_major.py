"""A base for backends whose kernels take contiguous (features, width) float32 or float64.

The operands that those kernels get are detached.
"""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, verify
from sparselayers.core.positions import transposed
from sparselayers.ops.backends.base import Backend


class FeatureMajorBackend(Backend):
    @abstractmethod
    def multiply(self, pattern: SparsityPattern, values: Tensor, dense: Tensor) -> Tensor:
        """W @ dense, for `dense` of shape (cols, width)."""

    @abstractmethod
    def sample(self, pattern: SparsityPattern, left: Tensor, right: Tensor) -> Tensor:
        """left @ rightᵀ at the pattern, for shapes (rows, width) and (cols, width)."""

    def spmm(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        bias: Tensor | None,
        batch_first: bool,
    ) -> Tensor:
        verify(pattern, thorough=dense.is_cpu)
        return self._spmm(pattern, values, dense, bias, batch_first)

    def spmm_t(
        self, pattern: SparsityPattern, values: Tensor, dense: Tensor, batch_first: bool
    ) -> Tensor:
        verify(pattern, thorough=dense.is_cpu)
        transpose, order = transposed(pattern)
        return self._spmm(transpose, values.index_select(0, order), dense, None, batch_first)

    def sddmm(
        self, pattern: SparsityPattern, left: Tensor, right: Tensor, batch_first: bool
    ) -> Tensor:
        verify(pattern, thorough=left.is_cpu)
        result = self.sample(pattern, _widened(left, batch_first), _widened(right, batch_first))
        return result.to(left.dtype)

    def _spmm(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        bias: Tensor | None,
        batch_first: bool,
    ) -> Tensor:
        result = self.multiply(pattern, _widened(values), _widened(dense, batch_first))
        if bias is not None:
            result += bias.unsqueeze(1)
        return _copied_if_needed(result.t() if batch_first else result, dense.dtype)


def _widened(operand: Tensor, transpose: bool = False) -> Tensor:
    dtype = torch.promote_types(operand.dtype, torch.float32)
    return _copied_if_needed(operand.t() if transpose else operand, dtype)


def _copied_if_needed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous().detach()
