"""The products on the compiled kernels."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import ClassVar

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.ops.backends.base import Backend, Operands
from sparselayers.ops.backends.geometry import Convolution, Shape
from sparselayers.ops.backends.native import break_even, conversion, heads, images, library
from sparselayers.ops.backends.native.handle import Dense, call
from sparselayers.ops.backends.native.library import DTYPE_CODES
from sparselayers.ops.backends.packed import DAMAGED, check_fit

_pack_int8_product = struct.Struct("7q6P").pack  # sl_int8_product
_FEW_CHANNELS = 16


class NativeBackend(Backend):
    name = "native"
    formats: ClassVar = Backend.formats | {"int8": (torch.float32, torch.bfloat16, torch.float16)}
    compression_density = 0.4
    ignores_autocast = True

    why_missing = staticmethod(library.why_missing_on)
    loses_to_dense = staticmethod(break_even.loses_to_dense)
    convolve = staticmethod(images.convolve)
    convolve_t = staticmethod(images.convolve_t)
    sample_convolution = staticmethod(images.sample_convolution)
    spmm_heads = staticmethod(functools.partial(heads.product, heads.SPMM))
    spmm_t_heads = staticmethod(functools.partial(heads.product, heads.SPMM_T))
    sddmm_heads = staticmethod(functools.partial(heads.product, heads.SDDMM))

    def why_unfit(self, pattern: SparsityPattern, dtype: torch.dtype, width: int) -> str | None:
        if pattern._col.dtype is torch.int64:
            return f"it takes fewer than 2**31 rows, columns and entries, got {pattern}."
        return None

    def describe(self) -> list[str]:
        runnable = ", ".join(library.instruction_sets()) or "none"
        return [f"instruction set: {library.instruction_set() or 'none'} (available: {runnable})"]

    def compress(self, matrix: Tensor, limit: int) -> tuple[SparsityPattern, Tensor] | None:
        if matrix.dtype in DTYPE_CODES and all(0 < size < 2**31 for size in matrix.shape):
            return conversion.compress(matrix, limit)
        return super().compress(matrix, limit)

    def spmm(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        values, input, bias = operands
        if not batch_first and bias is None and heads.beats_panels(pattern, input):
            return self.spmm_heads(pattern, operands, (pattern.shape[0], input.shape[1]))
        output = _empty(pattern._shape[0], input, batch_first)
        call("sl_multiply", pattern, values, bias, _matrices(input, output, batch_first))
        return output

    def spmm_t(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        values, output, _ = operands
        if not batch_first and heads.beats_panels(pattern, output):
            return self.spmm_t_heads(pattern, operands, (pattern.shape[1], output.shape[1]))
        input = _empty(pattern._shape[1], output, batch_first)
        call("sl_multiply_transposed", pattern, values, None, _matrices(input, output, batch_first))
        return input

    def sddmm(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        output, input, _ = operands
        if not batch_first and heads.beats_panels(pattern, input):
            return self.sddmm_heads(pattern, operands, (pattern.nnz,))
        values = input.new_empty(pattern.nnz)
        call("sl_sample", pattern, values, None, _matrices(input, output, batch_first))
        return values

    def spmm_gradients(
        self, pattern: SparsityPattern, operands: Operands, grad: Tensor, batch_first: bool
    ) -> tuple[Tensor, Tensor]:
        values, input, _ = operands
        if not batch_first and heads.beats_panels(pattern, input):
            return super().spmm_gradients(pattern, operands, grad, batch_first)
        of_values, of_input = values.new_empty(pattern.nnz), input.new_empty(*input.shape)
        results = of_values.data_ptr(), struct.pack("P2q", *_strided(of_input, batch_first))
        call("sl_gradients", pattern, values, None, _matrices(input, grad, batch_first), *results)
        return of_values, of_input

    def linear(self, pattern: SparsityPattern, operands: Operands, shape: Shape) -> Tensor:
        (values, input, bias), (rows, cols) = operands, pattern._shape
        if not input.is_contiguous():
            return super().linear(pattern, operands, shape)
        output = input.new_empty(*shape)
        dense = input.numel() // cols, input.data_ptr(), 1, cols, output.data_ptr(), 1, rows, 0
        call("sl_multiply", pattern, values, bias, dense)
        return output

    def multiply_int8(self, packed: Tensor, operands: Operands, conv: Convolution | None) -> Tensor:
        scales, input, bias = operands
        rows, dtype, in_c = scales.numel(), input.dtype, None
        # With few channels in a group, the kernels can fill a vector only along an image's rows.
        if conv is None or input.shape[1] < _FEW_CHANNELS * conv.geometry.groups:
            input = input.contiguous()
        if conv is None:
            *leading, cols = input.shape
            result = input.new_empty(*leading, rows)
        else:
            cols = check_fit(packed, input, rows, conv)
            shape, strides, in_c = images.prepare(conv, rows, False, input.shape[0], input.stride())
            result = input.new_empty_strided(shape, strides)
        bias_dtype = dtype
        if bias is not None and bias.dtype is not dtype:
            bias, bias_dtype = bias.float(), torch.float32
        # Named, so that the copies outlive the call.
        packed, bias = packed.contiguous(), None if bias is None else bias.contiguous()
        scales = (scales if scales.dtype is torch.float32 else scales.float()).contiguous()
        product = _pack_int8_product(
            torch.get_num_threads(),
            DTYPE_CODES[dtype],
            DTYPE_CODES[bias_dtype],
            rows,
            cols,
            input.numel() // cols,
            packed.nbytes,
            packed.data_ptr(),
            scales.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            input.data_ptr(),
            result.data_ptr(),
            0 if in_c is None else ctypes.addressof(in_c),
        )
        if status := library.library().c.sl_int8_multiply(product):
            # The kernels compare the header with these sizes far sooner than Python reads it.
            check_fit(packed, input, rows, conv)
            if status == library.BAD_INDICES:
                raise ValueError(DAMAGED.format("its sections contradict each other"))
            library.check(status)
        return result


def _empty(features: int, like: Tensor, batch_first: bool) -> Tensor:
    # torch takes 60% longer over sizes that come as a tuple.
    first, second = like.shape
    return like.new_empty(first, features) if batch_first else like.new_empty(features, second)


def _matrices(input: Tensor, output: Tensor, batch_first: bool) -> Dense:
    width = input.shape[0 if batch_first else 1]
    return width, *_strided(input, batch_first), *_strided(output, batch_first), 0


def _strided(dense: Tensor, batch_first: bool) -> tuple[int, int, int]:
    """An sl_dense: the address, the stride between features and the stride along the width."""
    first, second = dense.stride()
    return (dense.data_ptr(), second, first) if batch_first else (dense.data_ptr(), first, second)
