"""The `dense` backend: scatter the values into a temporary matrix, then use GEMM or the like."""

from __future__ import annotations

import math
from typing import ClassVar

import torch
from torch import Tensor

from sparselayers.core.device.reuse import one_call, reused
from sparselayers.core.pattern import SparsityPattern, derived_for_call, verify
from sparselayers.core.positions import positions_of
from sparselayers.core.torch_compat import autocast_off
from sparselayers.core.validation import VALUE_DTYPES
from sparselayers.ops.backends import dense_convolution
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
        return dense_convolution.convolve(_weight(pattern, operands[0], conv), *operands[1:], conv)

    def convolve_t(self, pattern: SparsityPattern, operands: Operands, conv: Convolution) -> Tensor:
        return dense_convolution.convolve_t(_weight(pattern, operands[0], conv), operands[1], conv)

    def sample_convolution(
        self, pattern: SparsityPattern, operands: Operands, conv: Convolution
    ) -> Tensor:
        shape = _weight_shape(pattern, conv)
        gradient = dense_convolution.weight_gradient(shape, *operands[:2], conv)
        if (places := _places_first(pattern, conv)) > 1:
            return conversion.gather(pattern, gradient.movedim(1, -1), places)
        return gradient.flatten() if _is_full(pattern) else _gather(pattern, gradient)

    def multiply_int8(self, packed: Tensor, operands: Operands, conv: Convolution | None) -> Tensor:
        scales, input, bias = operands
        with one_call(), autocast_off():
            check_fit(packed, input, len(scales), conv)
            matrix = to_dense(packed, scales, input.dtype)
            return dense_convolution.multiply(matrix, input, bias, conv)


def _weight(pattern: SparsityPattern, values: Tensor, conv: Convolution) -> Tensor:
    """In the input's memory format, which saves torch a copy."""
    if (places := _places_first(pattern, conv)) > 1:
        return dense_convolution.as_kernels(conversion.scatter(pattern, values, places), conv)
    matrix = values if _is_full(pattern) else _scatter(pattern, values)
    return matrix.reshape(_weight_shape(pattern, conv))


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
    if conversion.can_copy(pattern):
        return conversion.gather(pattern, matrix)
    return matrix.reshape(-1).index_select(0, _positions(pattern))


def _scatter(pattern: SparsityPattern, values: Tensor) -> Tensor:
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
