"""A convolution and its two gradients on the compiled kernels."""

from __future__ import annotations

import functools
from ctypes import Array, addressof, c_int64

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.ops.backends.base import Operands
from sparselayers.ops.backends.geometry import Convolution, Shape
from sparselayers.ops.backends.native.handle import Dense, call


def convolve(pattern: SparsityPattern, operands: Operands, conv: Convolution) -> Tensor:
    values, input, bias = operands
    shape, strides, images = prepare(conv, pattern.shape[0], False, input.shape[0], input.stride())
    output = input.new_empty_strided(shape, strides)
    call("sl_multiply", pattern, values, bias, _dense(input, output, images))
    return output


def convolve_t(pattern: SparsityPattern, operands: Operands, conv: Convolution) -> Tensor:
    values, output, _ = operands
    shape, strides, images = prepare(conv, pattern.shape[1], True, output.shape[0], output.stride())
    input = output.new_empty_strided(shape, strides)
    call("sl_multiply_transposed", pattern, values, None, _dense(input, output, images))
    return input


def sample_convolution(pattern: SparsityPattern, operands: Operands, conv: Convolution) -> Tensor:
    output, input, _ = operands
    values = input.new_empty(pattern.nnz)
    images = in_c(conv, input.shape[0], input.stride(), output.stride())
    call("sl_sample", pattern, values, None, _dense(input, output, images))
    return values


def _dense(input: Tensor, output: Tensor, images: Array) -> Dense:
    return 0, input.data_ptr(), 0, 0, output.data_ptr(), 0, 0, addressof(images)


# Working these out takes as long as a small convolution.
@functools.lru_cache(maxsize=1024)
def prepare(
    conv: Convolution, features: int, transpose: bool, batch: int, given: Shape
) -> tuple[Shape, Shape, Array]:
    """The result's shape and strides and the kernels' struct, for an operand of `given` strides."""
    shape = (conv.input_shape if transpose else conv.output_shape)(batch, features)
    strides = torch.empty(shape, device="meta", memory_format=conv.memory_format).stride()
    return shape, strides, in_c(conv, batch, *((strides, given) if transpose else (given, strides)))


@functools.lru_cache(maxsize=1024)
def in_c(conv: Convolution, batch: int, input_strides: Shape, output_strides: Shape) -> Array:
    """An sl_convolution, which is all int64 and always has three axes."""
    geometry, ones, zeros = conv.geometry, [1] * (3 - len(conv.size)), [0] * (3 - len(conv.size))
    numbers = [batch, geometry.groups]
    for sizes in (geometry.kernel, geometry.stride, geometry.dilation):
        numbers += *ones, *sizes
    numbers += *zeros, *(before for before, _ in geometry.padding)
    images = (conv.size, input_strides), (geometry.output_size(conv.size), output_strides)
    for sizes, strides in images:
        numbers += *ones, *sizes, *strides[:2], *zeros, *strides[2:]
    return (c_int64 * len(numbers))(*numbers)
