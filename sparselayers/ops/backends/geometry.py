"""The shape of a convolution, and the checks of its operands against it.

They are tuples, which a cache hashes and compares several times faster than dataclasses.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST = 2**31 - 1
Shape = tuple[int, ...]


class Geometry(NamedTuple):
    """`padding` counts the zeros before and after the input, for each spatial dimension."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    groups: int

    @property
    def extent(self) -> tuple[int, ...]:
        """The kernel's size with the gaps of its dilation."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def padded_size(self, size: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            n + before + after for n, (before, after) in zip(size, self.padding, strict=True)
        )

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        axes = zip(self.padded_size(size), self.extent, self.stride, strict=True)
        return tuple((n - extent) // stride + 1 for n, extent, stride in axes)

    def check(self, size: Sequence[int]) -> None:
        """Raise as torch does, unless this convolution can take images of `size`."""
        lengths = {len(each) for each in (self.kernel, self.stride, self.dilation, self.padding)}
        if lengths != {len(size)} or not 1 <= len(size) <= 3:
            raise RuntimeError(
                f"expected a kernel, stride, dilation and padding for each of 1 to 3 spatial "
                f"dimensions, got {self} for images of size {tuple(size)}."
            )
        settings = {"kernel size": self.kernel, "stride": self.stride, "dilation": self.dilation}
        settings |= {"groups": (self.groups,), "padding": sum(self.padding, ())}
        for name, numbers in settings.items():
            least = 0 if name == "padding" else 1
            if not all(least <= number <= _LARGEST for number in numbers):
                raise RuntimeError(
                    f"expected the {name} to be from {least} to {_LARGEST}, got {numbers}."
                )
        padded = self.padded_size(size)
        if any(n < extent for n, extent in zip(padded, self.extent, strict=True)):
            raise RuntimeError(
                f"Kernel size can't be greater than actual input size: the kernel spans "
                f"{self.extent}, and the padded input only {padded}. Pad it or make it larger."
            )


class Convolution(NamedTuple):
    """What a convolution shares with its gradients, beside the matrix.

    `size` is that of the input's images, and `channels_last` the memory format of every result.
    """

    geometry: Geometry
    size: tuple[int, ...]
    channels_last: bool

    @property
    def memory_format(self) -> torch.memory_format:
        if not self.channels_last or len(self.size) == 1:
            return torch.contiguous_format
        return torch.channels_last if len(self.size) == 2 else torch.channels_last_3d

    def shapes(self, matrix_shape: tuple[int, int], batch: int) -> tuple[Shape, Shape, int]:
        """Check a matrix against it. Give the input's and output's shapes, and the positions."""
        geometry, (rows, cols) = self.geometry, matrix_shape
        geometry.check(self.size)
        if rows % geometry.groups != 0 or cols % math.prod(geometry.kernel) != 0:
            raise RuntimeError(
                f"expected a matrix with rows for {geometry.groups} equal groups and columns for "
                f"whole kernels of size {geometry.kernel}, got one of shape {matrix_shape}."
            )
        if any(length == 0 for length in self.size) and batch != 0:
            raise RuntimeError(f"expected images that are not empty, got size {self.size}.")
        output = self.output_shape(batch, rows)
        return self.input_shape(batch, cols), output, batch * math.prod(output[2:])

    def input_shape(self, batch: int, cols: int) -> tuple[int, ...]:
        return batch, cols // math.prod(self.geometry.kernel) * self.geometry.groups, *self.size

    def output_shape(self, batch: int, rows: int) -> tuple[int, ...]:
        return batch, rows, *self.geometry.output_size(self.size)

    def empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return torch.empty(
            shape, dtype=like.dtype, device=like.device, memory_format=self.memory_format
        )


# Working them out takes as long as a small convolution. The sizes must not be symbols.
checked_shapes = functools.lru_cache(maxsize=1024)(Convolution.shapes)
