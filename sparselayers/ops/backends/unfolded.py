"""A convolution's unfolded input, a bounded chunk at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, verify
from sparselayers.core.positions import block_diagonal
from sparselayers.ops.backends.geometry import Geometry

# A chunk has at most this many elements, unless one position alone has more.
CHUNK_ELEMENTS = {"cpu": 2**21, "other": 2**25}
_ALL = slice(None)


class Chunk:
    """A box of the output's (image, *position), and the part of the input that it reads."""

    def __init__(self, box: Sequence[slice], geometry: Geometry, size: Sequence[int]) -> None:
        self._geometry = geometry
        self._sizes = [each.stop - each.start for each in box]
        self.in_output = (box[0], _ALL, *box[1:])
        self._in_input = [box[0], _ALL]
        self._padding: list[int] = []
        axes = zip(box[1:], size, geometry.stride, geometry.extent, geometry.padding, strict=True)
        for outputs, length, stride, extent, (before, _) in axes:
            start = outputs.start * stride - before
            stop = (outputs.stop - 1) * stride + extent - before
            first, end = (min(max(edge, 0), length) for edge in (start, stop))
            ahead = min(max(-start, 0), stop - start)
            self._in_input.append(slice(first, end))
            self._padding[:0] = ahead, stop - start - ahead - (end - first)

    def unfold(self, input: Tensor) -> Tensor:
        """A view of shape (images, channels, *positions, *kernel), of a padded copy if need be."""
        geometry, windows = self._geometry, input[tuple(self._in_input)]
        if any(self._padding):
            windows = torch.nn.functional.pad(windows, self._padding)
        for axis, extent in enumerate(geometry.extent):
            windows = windows.unfold(2 + axis, extent, geometry.stride[axis])
        places = (slice(None, None, step) for step in geometry.dilation)
        return windows[(*[_ALL] * (2 + len(geometry.kernel)), *places)]

    def columns(self, input: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Of shape (channels × kernel, images × positions)."""
        axes = len(self._geometry.kernel)
        order = (1, *range(2 + axes, 2 + 2 * axes), 0, *range(2, 2 + axes))
        return contiguous_as(self.unfold(input).permute(order), dtype).view(
            -1, math.prod(self._sizes)
        )

    def rows(self, output: Tensor) -> Tensor:
        """Of shape (channels, images × positions)."""
        return contiguous_as(output[self.in_output].transpose(0, 1)).flatten(1)

    def put_rows(self, rows: Tensor, output: Tensor) -> None:
        output[self.in_output] = rows.view(-1, *self._sizes).transpose(0, 1)

    def add_columns(self, columns: Tensor, input: Tensor) -> None:
        """The transpose of `columns`."""
        geometry, part = self._geometry, input[tuple(self._in_input)]
        padded = torch.nn.functional.pad(torch.zeros_like(part), self._padding)
        columns = columns.view(input.shape[1], -1, *self._sizes).transpose(0, 2)
        for index, place in enumerate(itertools.product(*map(range, geometry.kernel))):
            axes = zip(place, geometry.dilation, geometry.stride, self._sizes[1:], strict=True)
            read = (slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in axes)
            padded[(_ALL, _ALL, *read)].add_(columns[:, index])
        part += torch.nn.functional.pad(padded, [-amount for amount in self._padding])


def chunks(
    shape: Sequence[int], geometry: Geometry, device: torch.device, rows: int = 0
) -> Iterator[Chunk]:
    """The chunks of an input of `shape`, in (image, *position) order."""
    sizes = (shape[0], *geometry.output_size(shape[2:]))
    limit = CHUNK_ELEMENTS.get(device.type, CHUNK_ELEMENTS["other"])
    room = limit // max(shape[1] * math.prod(geometry.kernel), rows, 1)
    steps: list[int] = []
    for size in reversed(sizes):
        steps.insert(0, max(min(size, room), 1))
        room //= max(size, 1)
    cuts = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(sizes, steps, strict=True)
    )
    return (Chunk(box, geometry, shape[2:]) for box in itertools.product(*cuts))


def ungrouped(pattern: SparsityPattern, groups: int) -> SparsityPattern:
    """The matrix over all input channels, which has the groups along its diagonal."""
    if groups == 1:
        return pattern
    verify(pattern, thorough=pattern.col_indices.is_cpu)
    return block_diagonal(pattern, groups)


def contiguous_as(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, in `dtype` or by default in float32 or better, which sums need."""
    dtype = dtype or torch.promote_types(tensor.dtype, torch.float32)
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()
