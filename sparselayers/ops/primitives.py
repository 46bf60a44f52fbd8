"""The three primitives, differentiable to any order: each one's gradient is made of the three.

W is `pattern` (rows × cols) with `values`. A dense operand or result is (features, width), or
(width, features) if `batch_first`. Results are contiguous.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.ops.backends import AUTO, forced_backend
from sparselayers.ops.backends.run import SDDMM, SPMM, SPMM_T, result_shape, run, run_gradients
from sparselayers.ops.products import Arrangement, multiply, register


def spmm(
    pattern: SparsityPattern,
    values: Tensor,
    dense: Tensor,
    bias: Tensor | None = None,
    *,
    batch_first: bool = False,
    backend: str = AUTO,
) -> Tensor:
    """W @ dense, plus a bias for each row of W. `use_backend` overrides `backend`."""
    arrangement = _BATCH_FIRST if batch_first else _FEATURE_FIRST
    return multiply(SPMM, pattern, values, dense, bias, arrangement, forced_backend() or backend)


def spmm_t(
    pattern: SparsityPattern,
    values: Tensor,
    dense: Tensor,
    *,
    batch_first: bool = False,
    backend: str = AUTO,
) -> Tensor:
    """Wᵀ @ dense."""
    arrangement = _BATCH_FIRST if batch_first else _FEATURE_FIRST
    return multiply(SPMM_T, pattern, values, dense, None, arrangement, forced_backend() or backend)


def sddmm(
    pattern: SparsityPattern,
    left: Tensor,
    right: Tensor,
    *,
    batch_first: bool = False,
    backend: str = AUTO,
) -> Tensor:
    """For each entry (r, c), the dot product of feature r of `left` and feature c of `right`."""
    arrangement = _BATCH_FIRST if batch_first else _FEATURE_FIRST
    return multiply(SDDMM, pattern, left, right, None, arrangement, forced_backend() or backend)


@dataclass
class _Matrices(Arrangement):
    batch_first: bool

    schema = "bool batch_first"

    @classmethod
    def of(cls, *settings: Any) -> Arrangement:
        return cls(*settings)

    def settings(self) -> tuple[Any, ...]:
        return (self.batch_first,)

    @staticmethod
    def op_name(product: str) -> str:
        return product

    @property
    def width_dim(self) -> int:
        return 0 if self.batch_first else 1

    def run(self, product: str, pattern: SparsityPattern, operands: Any, backend: str) -> Tensor:
        first, second, bias = operands
        return run(product, pattern, first, second, bias, self.batch_first, backend)

    def run_gradients(
        self, pattern: SparsityPattern, values: Tensor, dense: Tensor, grad: Tensor, backend: str
    ) -> tuple[Tensor, Tensor]:
        return run_gradients(pattern, values, dense, grad, self.batch_first, backend)

    def empty_result(self, product: str, pattern: SparsityPattern, operands: Any) -> Tensor:
        first, second, bias = operands
        shape = result_shape(product, pattern, first, second, bias, self.batch_first)
        result: Tensor = second.new_empty(shape)
        return result

    def bias_gradient(self, grad: Tensor) -> Tensor:
        return grad.sum(self.width_dim)


_FEATURE_FIRST, _BATCH_FIRST = _Matrices(False), _Matrices(True)

register(_Matrices, SPMM, "Tensor values, Tensor dense, Tensor? bias")
register(_Matrices, SPMM_T, "Tensor values, Tensor dense")
register(_Matrices, SDDMM, "Tensor left, Tensor right")
