"""Format 2's two ways to say which weights are kept: a bit for each block, or the gaps between."""

from __future__ import annotations

import math
import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

BITMASK, GAPS = "bitmask", "gaps"
_DTYPES = {BITMASK: (torch.uint8,), GAPS: (torch.uint8, torch.uint16)}
ENCODINGS = tuple(_DTYPES)
_BIT_COUNTS = np.array([number.bit_count() for number in range(256)], np.uint8)


@dataclass(frozen=True)
class StoredMask:
    """The weight of `shape` is cut into equal blocks, each of which is wholly kept or gone."""

    encoding: str
    data: Tensor
    shape: tuple[int, ...]
    block: tuple[int, ...]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(size // length for size, length in zip(self.shape, self.block, strict=True))

    def to_mask(self) -> Tensor:
        """This takes a byte for each position, so the shape must have been checked."""
        kept = self._bits() if self.encoding == BITMASK else np.zeros(math.prod(self.grid), bool)
        if self.encoding == GAPS:
            kept[self._kept_blocks()] = True
        mask = kept.reshape(self.grid)
        for axis, length in reversed(list(enumerate(self.block))):
            mask = mask.repeat(length, axis) if length > 1 else mask
        return torch.from_numpy(mask)

    def to_positions(self) -> Tensor:
        """The rising row-major numbers of the kept weights. Memory follows their count."""
        blocks = self._kept_blocks()
        if math.prod(self.block) == 1 or not len(blocks):
            return torch.from_numpy(blocks)
        places = zip(np.unravel_index(blocks, self.grid), self.block, strict=True)
        corners = np.ravel_multi_index([at * length for at, length in places], self.shape)
        inside = np.ravel_multi_index(tuple(np.indices(self.block)), self.shape)
        return torch.from_numpy(np.sort(np.add.outer(corners, inside), None, kind="stable"))

    def count(self) -> int:
        """How many weights are kept. Raises ValueError unless the data fits the blocks."""
        blocks, data = math.prod(self.grid), self.data.numpy()
        if self.encoding == GAPS:
            kept = int(np.count_nonzero(data != np.iinfo(data.dtype).max))
            if (passed := int(data.sum(dtype=np.int64)) + kept) > blocks:
                raise ValueError(f"expected gaps within {blocks} blocks, got {passed}.")
        elif len(data) != -(-blocks // 8):
            raise ValueError(f"expected a bitmask of {-(-blocks // 8)} bytes, got {len(data)}.")
        elif blocks % 8 and data[-1] >> blocks % 8:
            raise ValueError(f"expected no bit after the first {blocks} to be set, got one.")
        else:
            kept = int(_BIT_COUNTS[data].sum(dtype=np.int64))
        return kept * math.prod(self.block)

    def _bits(self) -> np.ndarray:
        count = math.prod(self.grid)
        return np.unpackbits(self.data.numpy(), count=count, bitorder="little").view(bool)

    def _kept_blocks(self) -> np.ndarray:
        if self.encoding == BITMASK:
            return np.flatnonzero(self._bits())
        gaps = self.data.numpy()
        keeps = gaps != np.iinfo(gaps.dtype).max
        return np.cumsum(gaps + keeps, dtype=np.int64)[keeps] - 1


def smallest_form(mask: Tensor) -> StoredMask:
    """Of a boolean mask in the weight's shape, which must not be empty."""
    kept, block = mask.cpu().numpy(), []
    for axis in range(kept.ndim):
        block.append(_block_length(kept, axis))
        kept = kept[(slice(None),) * axis + (slice(None, None, block[-1]),)]
    forms = [(BITMASK, np.packbits(kept, bitorder="little"))]
    if 8 * np.count_nonzero(kept) < kept.size:
        skipped = np.diff(np.flatnonzero(kept), prepend=-1) - 1
        forms += [(GAPS, _gaps(skipped, dtype)) for dtype in (np.uint8, np.uint16)]
    encoding, data = min(forms, key=lambda form: form[1].nbytes)
    return StoredMask(encoding, torch.from_numpy(data), tuple(mask.shape), tuple(block))


def read_form(encoding: str, data: Tensor, shape: tuple[int, ...], block: Any) -> StoredMask:
    """Raises ValueError for a description that makes no sense. `count` checks the data itself."""
    if not 0 < math.prod(shape) < 2**63:
        raise ValueError(f"expected from 1 to 2**63 - 1 positions, got shape {shape}.")
    if not (
        isinstance(block, list)
        and len(block) == len(shape)
        and all(type(length) is int and length > 0 for length in block)
        and not any(size % length for size, length in zip(shape, block, strict=True))
    ):
        raise ValueError(f"expected a block that divides {shape}, got {reprlib.repr(block)}.")
    if data.dtype not in _DTYPES[encoding] or data.dim() != 1:
        raise ValueError(
            f"expected its {encoding} as a vector of {' or '.join(map(str, _DTYPES[encoding]))}, "
            f"got {data.dtype} of shape {tuple(data.shape)}."
        )
    return StoredMask(encoding, data.cpu(), shape, tuple(block))


def _block_length(kept: np.ndarray, axis: int) -> int:
    """The largest length at whose multiples alone the mask changes along this axis."""
    slices = np.moveaxis(kept, axis, 0)
    changes = (slices[1:] != slices[:-1]).any(tuple(range(1, kept.ndim)))
    return int(np.gcd.reduce(np.flatnonzero(changes) + 1, initial=len(slices)))


def _gaps(skipped: np.ndarray, dtype: Any) -> np.ndarray:
    """The dtype's largest number skips that many blocks, and keeps none."""
    largest = np.iinfo(dtype).max
    lengths = skipped // largest + 1
    gaps = np.full(lengths.sum(), largest, dtype)
    gaps[lengths.cumsum() - 1] = skipped % largest
    return gaps
