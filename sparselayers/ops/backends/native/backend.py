"""The three products on the compiled kernels."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.ops.backends.base import Backend
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.lookup import LookupKernels
from sparselayers.ops.backends.native import conversion, library, rows
from sparselayers.ops.backends.native import convolution as direct
from sparselayers.ops.backends.native.handle import Dense, handle_of

_INDEX_LIMIT = 2**31 - 1
# Filling the dense matrix takes about as long as multiplying it by this many more columns.
_SCATTER_COLUMNS = 32


class NativeBackend(Backend):
    name = "native"
    compression_density = 0.4

    def why_missing(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"it runs on the CPU only, and the operands are on {device}."
        return library.why_missing()

    def why_unfit(self, pattern: SparsityPattern, dtype: torch.dtype, width: int) -> str | None:
        largest = max(*pattern.shape, pattern.nnz)
        if largest > _INDEX_LIMIT:
            return f"it takes up to {_INDEX_LIMIT} rows, columns and entries, not {largest}."
        return None

    def loses_to_dense(self, pattern: SparsityPattern, dtype: torch.dtype, width: int) -> bool:
        # Whether a 16-bit GEMM is fast depends on too much; sl.tune finds out.
        if width < _SCATTER_COLUMNS or dtype.itemsize < 4:
            return False
        dense_work = pattern.shape[0] * pattern.shape[1] * (width + _SCATTER_COLUMNS)
        return pattern.nnz * width > library.library().break_even_density * dense_work

    def convolution_loses_to_dense(
        self, pattern: SparsityPattern, dtype: torch.dtype, convolution: Convolution, batch: int
    ) -> bool:
        return direct.loses_to_dense(pattern, dtype, convolution, batch)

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
        width = dense.shape[not batch_first]
        result = dense.new_empty(result_shape(pattern.shape[0], width, batch_first))
        operands = (_strided(dense, batch_first), _strided(result, batch_first))
        handle_of(pattern).call("sl_multiply", pattern, values, bias, width, *operands)
        return result

    def spmm_t(
        self, pattern: SparsityPattern, values: Tensor, dense: Tensor, batch_first: bool
    ) -> Tensor:
        width = dense.shape[not batch_first]
        result = dense.new_empty(result_shape(pattern.shape[1], width, batch_first))
        operands = (_strided(result, batch_first), _strided(dense, batch_first))
        handle_of(pattern).call("sl_multiply_transposed", pattern, values, None, width, *operands)
        return result

    def sddmm(
        self, pattern: SparsityPattern, left: Tensor, right: Tensor, batch_first: bool
    ) -> Tensor:
        values, width = left.new_empty(pattern.nnz), left.shape[not batch_first]
        operands = (_strided(right, batch_first), _strided(left, batch_first))
        handle_of(pattern).call("sl_sample", pattern, values, None, width, *operands)
        return values

    def spmm_gradients(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        upstream: Tensor,
        batch_first: bool,
    ) -> tuple[Tensor, Tensor]:
        of_values, of_dense = values.new_empty(values.shape), dense.new_empty(dense.shape)
        width = dense.shape[not batch_first]
        operands = (width, _strided(dense, batch_first), _strided(upstream, batch_first))
        results = (of_values.data_ptr(), struct.pack("P2q", *_strided(of_dense, batch_first)))
        handle_of(pattern).call("sl_gradients", pattern, values, None, *operands, further=results)
        return of_values, of_dense

    def linear(
        self, pattern: SparsityPattern, values: Tensor, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        if not input.is_contiguous():
            return super().linear(pattern, values, input, bias)
        rows, cols = pattern.shape
        result, width = input.new_empty(*input.shape[:-1], rows), input.numel() // cols
        operands = ((input.data_ptr(), 1, cols), (result.data_ptr(), 1, rows))
        handle_of(pattern).call("sl_multiply", pattern, values, bias, width, *operands)
        return result

    def convolve(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        input: Tensor,
        bias: Tensor | None,
        convolution: Convolution,
    ) -> Tensor:
        return direct.multiply(pattern, False, values, input, bias, convolution)

    def convolve_t(
        self, pattern: SparsityPattern, values: Tensor, output: Tensor, convolution: Convolution
    ) -> Tensor:
        return direct.multiply(pattern, True, values, output, None, convolution)

    def sample_convolution(
        self, pattern: SparsityPattern, output: Tensor, input: Tensor, convolution: Convolution
    ) -> Tensor:
        return direct.sample(pattern, output, input, convolution)


def result_shape(features: int, width: int, batch_first: bool) -> tuple[int, int]:
    return (width, features) if batch_first else (features, width)


def _strided(dense: Tensor, batch_first: bool) -> Dense:
    first, second = dense.stride()
    return (dense.data_ptr(), second, first) if batch_first else (dense.data_ptr(), first, second)
