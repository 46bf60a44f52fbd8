"""What a backend must do."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern


class Backend(ABC):
    """The three products of a matrix W, given as `pattern` (rows × cols) and `values`.

    A dense operand or result is (features, width), or (width, features) if `batch_first`.
    Operands arrive checked, with any strides, of one dtype and on the pattern's device, with no
    size of zero and with autograd and autocast off. Results are new and contiguous, have the
    operands' dtype, and were summed in float32 or better.
    """

    name: str

    def why_missing(self, device: torch.device) -> str | None:
        """Why this backend cannot run on `device` here, and what would mend that."""
        return None

    def why_unfit(self, pattern: SparsityPattern, dtype: torch.dtype, width: int) -> str | None:
        """Why it cannot take this size or dtype, in any of the three products."""
        return None

    def loses_to_dense(self, pattern: SparsityPattern, dtype: torch.dtype, width: int) -> bool:
        """Whether the `dense` backend is known to be faster."""
        return False

    @abstractmethod
    def spmm(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        bias: Tensor | None,
        batch_first: bool,
    ) -> Tensor:
        """W @ dense, plus a bias for each row of W."""

    @abstractmethod
    def spmm_t(
        self, pattern: SparsityPattern, values: Tensor, dense: Tensor, batch_first: bool
    ) -> Tensor:
        """Wᵀ @ dense."""

    @abstractmethod
    def sddmm(
        self, pattern: SparsityPattern, left: Tensor, right: Tensor, batch_first: bool
    ) -> Tensor:
        """For each entry (r, c), the dot product of feature r of `left` and c of `right`."""
