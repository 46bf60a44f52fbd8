"""The `dense` backend: scatter the values into a temporary matrix, then use GEMM or the like."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparselayers.core.caching import one_call, reused
from sparselayers.core.pattern import SparsityPattern, derived_for_call, verify
from sparselayers.core.positions import positions_of
from sparselayers.core.torch_compat import autocast_off
from sparselayers.core.validation import VALUE_DTYPES
from sparselayers.ops.backends.base import Backend, Operands
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.native import conversion
from sparselayers.ops.backends.packed import check_fit, to_dense

# It allocates the whole matrix, so it is timed only up to this many elements per entry.
_MAX_GROWTH = 100


class DenseBackend(Backend):
    name = "dense"
    formats: ClassVar = Backend.formats | {"int8": VALUE_DTYPES}

    def is_worth_timing(self, pattern: SparsityPattern, blocks: int) -> bool:
        return pattern.shape[0] * pattern.shape[1] * blocks <= _MAX_GROWTH * pattern.nnz

    def spmm(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        values, input, bias = operands
        weight = _scatter(pattern, values)
        if batch_first:
            return torch.nn.functional.linear(input, weight, bias)
        return weight @ input if bias is None else torch.addmm(bias.unsqueeze(1), weight, input)

    def spmm_t(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        weight, output = _scatter(pattern, operands[0]), operands[1]
        return output @ weight if batch_first else weight.t() @ output

    def sddmm(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        output, input, _ = operands
        return _gather(pattern, output.t() @ input if batch_first else output @ input.t())

    def convolve(self, pattern: SparsityPattern, operands: Operands, conv: Convolution) -> Tensor:
        return _convolve(_weight(pattern, operands[0], conv), *operands[1:], conv)

    def convolve_t(self, pattern: SparsityPattern, operands: Operands, conv: Convolution) -> Tensor:
        return convolve_t(_weight(pattern, operands[0], conv), operands[1], conv)

    def sample_convolution(
        self, pattern: SparsityPattern, operands: Operands, conv: Convolution
    ) -> Tensor:
        output, input, _ = operands
        weight = conv.empty(_weight_shape(pattern, conv), input)
        gradient = _backward(output, _evened(input, conv), weight, conv, 1)
        if (places := _places_first(pattern, conv)) > 1:
            return conversion.gather(pattern, gradient.movedim(1, -1), places)
        return _gather(pattern, gradient)

    def multiply_int8(self, packed: Tensor, operands: Operands, conv: Convolution | None) -> Tensor:
        scales, input, bias = operands
        with one_call(), autocast_off():
            check_fit(packed, input, len(scales), conv)
            matrix = to_dense(packed, scales, input.dtype)
            return multiply(matrix, input, bias, conv)


def multiply(
    matrix: Tensor, input: Tensor, bias: Tensor | None, conv: Convolution | None
) -> Tensor:
    """The linear map, or the convolution with a matrix whose columns are channels-last."""
    bias = None if bias is None else bias.to(input.dtype)
    if conv is None:
        return torch.nn.functional.linear(input, matrix, bias).contiguous()
    return _convolve(as_kernels(matrix, conv), input, bias, conv)


def as_kernels(matrix: Tensor, conv: Convolution) -> Tensor:
    return matrix.unflatten(1, (*conv.geometry.kernel, -1)).movedim(-1, 1)


def _convolve(weight: Tensor, input: Tensor, bias: Tensor | None, conv: Convolution) -> Tensor:
    output = torch.convolution(_evened(input, conv), weight, bias, *_settings(conv))
    return output.contiguous(memory_format=conv.memory_format)


def convolve_t(weight: Tensor, output: Tensor, conv: Convolution) -> Tensor:
    shape = conv.input_shape(output.shape[0], weight[0].numel())
    surplus = _surplus(conv)
    size = (n + sum(pair) for n, pair in zip(conv.size, surplus, strict=True))
    # Only its shape and memory format are read, and untouched pages cost nothing.
    input = conv.empty((*shape[:2], *size), output)
    gradient = _backward(output, input, weight, conv, 0)
    for axis, (length, (before, _)) in enumerate(zip(conv.size, surplus, strict=True)):
        gradient = gradient.narrow(2 + axis, before, length)
    return gradient.contiguous(memory_format=conv.memory_format)


def _backward(
    output: Tensor, input: Tensor, weight: Tensor, conv: Convolution, wanted: int
) -> Tensor:
    mask = [index == wanted for index in range(3)]
    gradients: tuple[Tensor, ...] = torch.ops.aten.convolution_backward.default(
        output, input, weight, None, *_settings(conv), mask
    )
    return gradients[wanted]


def _settings(conv: Convolution) -> tuple[Any, ...]:
    geometry = conv.geometry
    padding = [min(pair) for pair in geometry.padding]
    return geometry.stride, padding, geometry.dilation, False, [0] * len(padding), geometry.groups


def _surplus(conv: Convolution) -> list[tuple[int, int]]:
    """The padding that torch cannot add by itself, since it pads both ends alike."""
    return [(a - min(a, b), b - min(a, b)) for a, b in conv.geometry.padding]


def _evened(input: Tensor, conv: Convolution) -> Tensor:
    amounts = [amount for pair in reversed(_surplus(conv)) for amount in pair]
    return torch.nn.functional.pad(input, amounts) if any(amounts) else input


def _weight(pattern: SparsityPattern, values: Tensor, conv: Convolution) -> Tensor:
    """In the input's memory format, which saves torch a copy."""
    if (places := _places_first(pattern, conv)) > 1:
        return as_kernels(conversion.scatter(pattern, values, places), conv)
    return _scatter(pattern, values).reshape(_weight_shape(pattern, conv))


def _weight_shape(pattern: SparsityPattern, conv: Convolution) -> tuple[int, ...]:
    kernel = conv.geometry.kernel
    return pattern.shape[0], pattern.shape[1] // math.prod(kernel), *kernel


def _places_first(pattern: SparsityPattern, conv: Convolution) -> int:
    """The kernel's size, if the weight is to be copied to or from channels-last. Otherwise 1."""
    wanted = conv.channels_last and conversion.can_copy(pattern)
    return math.prod(conv.geometry.kernel) if wanted else 1


def _is_full(pattern: SparsityPattern) -> bool:
    """Whether the values are the matrix, whatever has been done to the indices since."""
    verify(pattern, thorough=False)
    return pattern.nnz == pattern.shape[0] * pattern.shape[1]


def _gather(pattern: SparsityPattern, matrix: Tensor) -> Tensor:
    if _is_full(pattern):
        return matrix.flatten()
    if conversion.can_copy(pattern):
        return conversion.gather(pattern, matrix)
    return matrix.reshape(-1).index_select(0, _positions(pattern))


def _scatter(pattern: SparsityPattern, values: Tensor) -> Tensor:
    if _is_full(pattern):
        return values.reshape(pattern.shape)
    if conversion.can_copy(pattern):
        return conversion.scatter(pattern, values)

    def build() -> Tensor:
        weight = values.new_zeros(pattern.shape)
        weight.view(-1).index_copy_(0, _positions(pattern), values)
        return weight

    return reused(values, ("scattered", id(pattern)), build)


def _positions(pattern: SparsityPattern) -> Tensor:
    if pattern.col_indices.is_cpu:  # elsewhere they are made anew, which checks the indices
        verify(pattern)
    return derived_for_call(pattern, "positions", lambda: positions_of(pattern))
