"""A convolution and its two gradients on the compiled kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from ctypes import c_int64

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.native.handle import handle_of
from sparselayers.ops.backends.native.library import CConvolution, CImages, library

# Costs, in multiplications of torch's dense convolution. For each position: unfolding one column.
_UNFOLDING = 3
# For each weight and call: reading it here, reordering it in torch, and scattering it for torch.
_READING, _REORDERING, _SCATTERING = 40, 60, 70
_DENSE_CALL = 1_000_000
_LINE = 16  # positions
# Unlike MKL's products, oneDNN's convolutions use the whole width of any processor.
_HIGHEST_BREAK_EVEN = 0.7


def loses_to_dense(
    pattern: SparsityPattern, dtype: torch.dtype, convolution: Convolution, batch: int
) -> bool:
    loaded = library()
    # For other types torch may unfold the whole input, which is slow and large.
    if dtype != torch.float32 and not (dtype == torch.bfloat16 and loaded.has_avx512):
        return False
    geometry, (rows, cols) = convolution.geometry, pattern.shape
    positions = batch * math.prod(geometry.output_size(convolution.size))
    entries = pattern.nnz / min(loaded.break_even_density, _HIGHEST_BREAK_EVEN)
    each_position = entries + _UNFOLDING * cols * geometry.groups
    direct = each_position * math.ceil(positions / _LINE) * _LINE + entries * _READING
    is_moved = convolution.channels_last and math.prod(geometry.kernel) > 1
    is_scattered = is_moved or pattern.nnz < rows * cols
    each_weight = positions + _REORDERING + _SCATTERING * is_scattered
    return direct > rows * cols * each_weight + _DENSE_CALL


def multiply(
    pattern: SparsityPattern,
    transpose: bool,
    values: Tensor,
    dense: Tensor,
    bias: Tensor | None,
    convolution: Convolution,
) -> Tensor:
    shape, strides, described = _prepare(
        convolution, pattern.shape, transpose, dense.shape[0], dense.stride()
    )
    result = dense.new_empty_strided(shape, strides)
    name = "sl_multiply_transposed" if transpose else "sl_multiply"
    input, output = (result, dense) if transpose else (dense, result)
    operands = ((input.data_ptr(), 0, 0), (output.data_ptr(), 0, 0))
    handle_of(pattern).call(name, pattern, values, bias, 0, *operands, described)
    return result


def sample(
    pattern: SparsityPattern, output: Tensor, input: Tensor, convolution: Convolution
) -> Tensor:
    values = input.new_empty(pattern.nnz)
    described = in_c(convolution, input.shape[0], input.stride(), output.stride())
    operands = ((input.data_ptr(), 0, 0), (output.data_ptr(), 0, 0))
    handle_of(pattern).call("sl_sample", pattern, values, None, 0, *operands, described)
    return values


# Working these out takes as long as a small convolution.
@functools.lru_cache(maxsize=1024)
def _prepare(
    convolution: Convolution,
    matrix_shape: tuple[int, int],
    transpose: bool,
    batch: int,
    given: tuple[int, ...],
) -> tuple[tuple[int, ...], tuple[int, ...], CConvolution]:
    """The result's shape and strides, and the kernels' view of it all."""
    shape_of = convolution.input_shape if transpose else convolution.output_shape
    shape = shape_of(batch, matrix_shape[transpose])
    strides = torch.empty(shape, device="meta", memory_format=convolution.memory_format).stride()
    both = (strides, given) if transpose else (given, strides)
    return shape, strides, in_c(convolution, batch, *both)


@functools.lru_cache(maxsize=1024)
def in_c(
    convolution: Convolution,
    batch: int,
    input_strides: tuple[int, ...],
    output_strides: tuple[int, ...],
) -> CConvolution:
    geometry, missing = convolution.geometry, 3 - len(convolution.size)

    def axes(numbers: Sequence[int], filler: int = 1) -> object:
        return (c_int64 * 3)(*[filler] * missing, *numbers)

    def images(size: Sequence[int], strides: Sequence[int]) -> CImages:
        return CImages(axes(size), (c_int64 * 5)(*strides[:2], *[0] * missing, *strides[2:]))

    return CConvolution(
        batch,
        geometry.groups,
        *map(axes, (geometry.kernel, geometry.stride, geometry.dilation)),
        axes([before for before, _ in geometry.padding], 0),
        images(convolution.size, input_strides),
        images(geometry.output_size(convolution.size), output_strides),
    )
