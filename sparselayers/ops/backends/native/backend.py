"""The products on the compiled kernels."""

from __future__ import annotations

import struct
from typing import ClassVar

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.ops.backends.base import Backend, LookupKernels
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.native import conversion, images, int8, library, rows
from sparselayers.ops.backends.native.handle import Dense, call

# Filling the dense matrix takes about as long as multiplying it by this many more columns.
_SCATTER_COLUMNS = 32


class NativeBackend(Backend):
    name = "native"
    formats: ClassVar = Backend.formats | {"int8": (torch.float32, torch.bfloat16, torch.float16)}
    compression_density = 0.4

    why_missing = staticmethod(library.why_missing_on)
    convolve = staticmethod(images.convolve)
    convolve_t = staticmethod(images.convolve_t)
    sample_convolution = staticmethod(images.sample_convolution)
    multiply_int8 = staticmethod(int8.multiply)

    def why_unfit(self, pattern: SparsityPattern, dtype: torch.dtype, width: int) -> str | None:
        if pattern._col.dtype is torch.int64:
            return f"it takes fewer than 2**31 rows, columns and entries, got {pattern}."
        return None

    def loses_to_dense(
        self, pattern: SparsityPattern, dtype: torch.dtype, width: int, conv: Convolution | None
    ) -> bool:
        if conv is not None:
            return images.loses_to_dense(pattern, dtype, width, conv)
        # Whether a 16-bit GEMM is fast depends on too much; sl.tune finds out.
        if width < _SCATTER_COLUMNS or dtype.itemsize < 4:
            return False
        dense_work = pattern.shape[0] * pattern.shape[1] * (width + _SCATTER_COLUMNS)
        return pattern.nnz * width > library.library().break_even_density * dense_work

    def describe(self) -> list[str]:
        runnable = ", ".join(library.instruction_sets()) or "none"
        return [f"instruction set: {library.instruction_set() or 'none'} (available: {runnable})"]

    def lookup_kernels(self, pattern: SparsityPattern) -> LookupKernels | None:
        return rows if conversion.can_copy(pattern) else None

    def compress(self, matrix: Tensor, limit: int) -> tuple[SparsityPattern, Tensor] | None:
        if conversion.can_compress(matrix):
            return conversion.compress(matrix, limit)
        return super().compress(matrix, limit)

    def spmm(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        bias: Tensor | None,
        batch_first: bool,
    ) -> Tensor:
        result = _empty(pattern.shape[0], dense, batch_first)
        call("sl_multiply", pattern, values, bias, _matrices(dense, result, batch_first))
        return result

    def spmm_t(
        self, pattern: SparsityPattern, values: Tensor, dense: Tensor, batch_first: bool
    ) -> Tensor:
        result = _empty(pattern.shape[1], dense, batch_first)
        call("sl_multiply_transposed", pattern, values, None, _matrices(result, dense, batch_first))
        return result

    def sddmm(
        self, pattern: SparsityPattern, left: Tensor, right: Tensor, batch_first: bool
    ) -> Tensor:
        values = left.new_empty(pattern.nnz)
        call("sl_sample", pattern, values, None, _matrices(right, left, batch_first))
        return values

    def spmm_gradients(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        grad: Tensor,
        batch_first: bool,
    ) -> tuple[Tensor, Tensor]:
        of_values, of_dense = values.new_empty(values.shape), dense.new_empty(dense.shape)
        results = of_values.data_ptr(), struct.pack("P2q", *_strided(of_dense, batch_first))
        call("sl_gradients", pattern, values, None, _matrices(dense, grad, batch_first), *results)
        return of_values, of_dense

    def linear(
        self, pattern: SparsityPattern, values: Tensor, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        if not input.is_contiguous():
            return super().linear(pattern, values, input, bias)
        *shape, cols = input.shape
        shape.append(rows := pattern._shape[0])
        result = input.new_empty(*shape)
        dense = input.numel() // cols, input.data_ptr(), 1, cols, result.data_ptr(), 1, rows, 0
        call("sl_multiply", pattern, values, bias, dense)
        return result


def _empty(features: int, like: Tensor, batch_first: bool) -> Tensor:
    return like.new_empty((like.shape[0], features) if batch_first else (features, like.shape[1]))


def _matrices(input: Tensor, output: Tensor, batch_first: bool) -> Dense:
    width = input.shape[0 if batch_first else 1]
    return width, *_strided(input, batch_first), *_strided(output, batch_first), 0


def _strided(dense: Tensor, batch_first: bool) -> tuple[int, int, int]:
    """An sl_dense: the address, the stride between features and the stride along the width."""
    first, second = dense.stride()
    return (dense.data_ptr(), second, first) if batch_first else (dense.data_ptr(), first, second)
