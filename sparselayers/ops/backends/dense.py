"""The `dense` backend: scatter the values into a temporary matrix, then use GEMM or the like."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sparselayers.core.device.reuse import reused
from sparselayers.core.pattern import SparsityPattern, derived_for_call, verify
from sparselayers.core.positions import positions_of
from sparselayers.ops.backends import dense_convolution, native
from sparselayers.ops.backends.base import Backend
from sparselayers.ops.backends.geometry import Convolution

# It allocates the whole matrix, so it is timed only up to this many elements per entry.
_MAX_GROWTH = 100
# The best published scalar kernels pass float32 cuBLAS near 70%, and tensor cores near 90%.
_GPU_BREAK_EVEN = 0.8


def wins_on_gpu(pattern: SparsityPattern) -> bool:
    """Whether it serves in a sparse kernel's place. A pattern pruned to 80% may be at 79.9%."""
    return not pattern.col_indices.is_cpu and round(pattern.sparsity, 2) < _GPU_BREAK_EVEN


class DenseBackend(Backend):
    name = "dense"

    def is_worth_timing(self, pattern: SparsityPattern, blocks: int) -> bool:
        return pattern.shape[0] * pattern.shape[1] * blocks <= _MAX_GROWTH * pattern.nnz

    def spmm(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        bias: Tensor | None,
        batch_first: bool,
    ) -> Tensor:
        weight = _scatter(pattern, values)
        if batch_first:
            return torch.nn.functional.linear(dense, weight, bias)
        return weight @ dense if bias is None else torch.addmm(bias.unsqueeze(1), weight, dense)

    def spmm_t(
        self, pattern: SparsityPattern, values: Tensor, dense: Tensor, batch_first: bool
    ) -> Tensor:
        weight = _scatter(pattern, values)
        return dense @ weight if batch_first else weight.t() @ dense

    def sddmm(
        self, pattern: SparsityPattern, left: Tensor, right: Tensor, batch_first: bool
    ) -> Tensor:
        return _gather(pattern, left.t() @ right if batch_first else left @ right.t())

    def convolve(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        input: Tensor,
        bias: Tensor | None,
        convolution: Convolution,
    ) -> Tensor:
        return dense_convolution.convolve(
            _weight(pattern, values, convolution), input, bias, convolution
        )

    def convolve_t(
        self, pattern: SparsityPattern, values: Tensor, output: Tensor, convolution: Convolution
    ) -> Tensor:
        return dense_convolution.convolve_t(
            _weight(pattern, values, convolution), output, convolution
        )

    def sample_convolution(
        self, pattern: SparsityPattern, output: Tensor, input: Tensor, convolution: Convolution
    ) -> Tensor:
        shape = _weight_shape(pattern, convolution)
        gradient = dense_convolution.weight_gradient(shape, output, input, convolution)
        if (places := _places_first(pattern, convolution)) > 1:
            return native.gather(pattern, gradient.movedim(1, -1), places)
        return gradient.flatten() if _is_full(pattern) else _gather(pattern, gradient)


def _weight(pattern: SparsityPattern, values: Tensor, convolution: Convolution) -> Tensor:
    """In the input's memory format, which saves torch a copy."""
    rows, channels, *kernel = shape = _weight_shape(pattern, convolution)
    if (places := _places_first(pattern, convolution)) > 1:
        return native.scatter(pattern, values, places).view(rows, *kernel, channels).movedim(-1, 1)
    return (values if _is_full(pattern) else _scatter(pattern, values)).reshape(shape)


def _weight_shape(pattern: SparsityPattern, convolution: Convolution) -> tuple[int, ...]:
    kernel = convolution.geometry.kernel
    return pattern.shape[0], pattern.shape[1] // math.prod(kernel), *kernel


def _places_first(pattern: SparsityPattern, convolution: Convolution) -> int:
    """The kernel's size, if the weight is to be copied to or from channels-last. Otherwise 1."""
    wanted = convolution.channels_last and native.can_copy(pattern)
    return math.prod(convolution.geometry.kernel) if wanted else 1


def _is_full(pattern: SparsityPattern) -> bool:
    """Whether the values are the matrix, whatever has been done to the indices since."""
    verify(pattern, thorough=False)
    return pattern.nnz == pattern.shape[0] * pattern.shape[1]


def _gather(pattern: SparsityPattern, matrix: Tensor) -> Tensor:
    if native.can_copy(pattern):
        return native.gather(pattern, matrix)
    return matrix.reshape(-1).index_select(0, _positions(pattern))


def _scatter(pattern: SparsityPattern, values: Tensor) -> Tensor:
    if native.can_copy(pattern):
        return native.scatter(pattern, values)

    def build() -> Tensor:
        weight = values.new_zeros(pattern.shape)
        weight.view(-1).index_copy_(0, _positions(pattern), values)
        return weight

    return reused(values, ("scattered", id(pattern)), build)


def _positions(pattern: SparsityPattern) -> Tensor:
    if pattern.col_indices.is_cpu:  # elsewhere they are made anew, which checks the indices
        verify(pattern)
    return derived_for_call(pattern, "positions", lambda: positions_of(pattern))
