"""The packed form of an int8 matrix: one tensor of bytes, the same on every processor.

A strip is 16 rows, a group is 64 or 128 columns, and a chunk is a strip's part of a group. The
matrix is padded with zeros to whole chunks, which are stored strip by strip. Numbers are
little-endian. The sections follow each other, and csrc/int8/ reads all but the last:

    header   eight int64: the tag, the layout, the rows, the columns, and the bytes of the values
    factors  in version 2: a float32 for each column, by which its input is multiplied
    index    where the values belong: see the layouts
    sums     with a mask: for each chunk and row, the sum of its values as int16; in blocks, a
             chunk's sums are followed by those of its negative values alone
    starts   with a mask: for each strip, the int64 offset of its first value
    values   int8, then 64 spare bytes, so that a kernel may always load a whole vector
    zeros    a bit for each stored zero, row by row, set if it is kept; absent if all are
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparselayers.core.caching import reused
from sparselayers.core.torch_compat import (
    assert_async,
    holds_data,
    lasting_tensors,
    version_if_counted,
)
from sparselayers.core.validation import check_features
from sparselayers.ops.backends.geometry import Convolution, checked_shapes

# The last byte is the version.
_TAG, _TAG_WITH_FACTORS = (int.from_bytes(b"SLINT8\0" + end, "little") for end in (b"\1", b"\2"))
_HEADER_BYTES, _HEADER_NUMBERS, _SPARE_BYTES, _STRIP = 64, 5, 64, 16
# By a device's storage and a place in it: the tensor's version when it was read, and its header.
_headers = WeakIdKeyDictionary()
_CHANGED = "the packed int8 weight was changed in place. Load or quantise the model again."
DAMAGED = "the packed int8 weight is damaged: {}. Load or quantise the model again."


@dataclass(frozen=True)
class _Fixed:
    """`kept` values for each 16 columns of a row, filled up with zeros.

    A chunk is made of steps, each of four values from every row. Unless all 16 are kept, a value's
    position among them takes four bits: the low ones in an even step, the high ones in the next.
    """

    name: str
    kept: int
    group = 64

    def section_bytes(self, strips: int, groups: int) -> tuple[int, int, int]:
        return (strips * groups * 32 * self.kept if self.kept < 16 else 0), 0, 0

    def write(self, mask: Tensor, weight: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Which positions are stored, and the sections from the index to the values."""
        if self.kept == 16:
            return torch.ones_like(mask), [self._steps(weight)]
        positions = _positions_by_window(self.kept).to(mask.device).index_select(0, _windows(mask))
        places = positions.long()
        values = weight.view(-1, 16).gather(1, places).view(mask.shape[0], -1)
        even, odd = self._steps(positions.view(values.shape)).view(-1, 2, 64).unbind(1)
        stored = torch.zeros_like(mask).view(-1, 16).scatter_(1, places, True).view(mask.shape)
        return stored, [even | odd << 4, self._steps(values)]

    def read(
        self, shape: tuple[int, int], index: Tensor, values: Tensor, may_wait: bool
    ) -> tuple[Tensor, Tensor]:
        """Which positions are stored, and the weights."""
        _check_count(values, shape[0] * shape[1] // 16 * self.kept)
        values = self._rows(values, shape[0])
        if self.kept == 16:
            return torch.ones_like(values, dtype=torch.bool), values
        both = index.view(-1, 1, 64)
        places = self._rows(torch.cat([both & 15, both >> 4], 1), shape[0])
        places = places.view(-1, self.kept).long()
        weight = values.new_zeros(len(places), 16).scatter_(1, places, values.view(places.shape))
        stored = torch.zeros_like(weight, dtype=torch.bool).scatter_(1, places, True)
        return stored.view(shape), weight.view(shape)

    @staticmethod
    def _steps(rows: Tensor) -> Tensor:
        quads = rows.view(torch.int32).unflatten(0, (-1, _STRIP)).transpose(1, 2)
        return quads.flatten().view(rows.dtype)

    @staticmethod
    def _rows(steps: Tensor, rows: int) -> Tensor:
        quads = steps.view(torch.int32).view(rows // _STRIP, -1, _STRIP).transpose(1, 2)
        return quads.flatten().view(steps.dtype).view(rows, -1)


@dataclass(frozen=True)
class _Masked:
    """A bit for each `unit` of columns, and the units that are stored; in a chunk, row by row."""

    name: str
    unit: torch.dtype
    group = 128

    def section_bytes(self, strips: int, groups: int) -> tuple[int, int, int]:
        segments = strips * groups * _STRIP
        sums = segments * (4 if self.unit.itemsize > 1 else 2)
        return segments * self.group // self.unit.itemsize // 8, sums, strips * 8

    def write(self, mask: Tensor, weight: Tensor) -> tuple[Tensor, list[Tensor]]:
        is_stored, chunks = mask.view(self.unit) != 0, self._chunks(weight)
        bits = self._chunks(is_stored, self.unit.itemsize)
        sizes = bits.flatten(1).count_nonzero(1) * self.unit.itemsize
        sums, values = chunks.sum(-1, dtype=torch.int16), chunks.view(self.unit).masked_select(bits)
        if self.unit.itemsize > 1:
            sums = torch.cat([sums, chunks.clamp(max=0).sum(-1, dtype=torch.int16)], -1)
        return self._each_column(is_stored), [_to_bits(bits), sums, sizes.cumsum(0) - sizes, values]

    def read(
        self, shape: tuple[int, int], index: Tensor, values: Tensor, may_wait: bool
    ) -> tuple[Tensor, Tensor]:
        bits = _from_bits(index).view(shape[0] // _STRIP, shape[1] // self.group, _STRIP, -1)
        expected = bits.count_nonzero() * self.unit.itemsize
        if may_wait:
            _check_count(values, int(expected))
        else:
            assert_async(expected == len(values), DAMAGED.format("its mask and values disagree"))
        units = torch.zeros_like(bits, dtype=self.unit).masked_scatter_(
            bits, values.view(self.unit)
        )
        is_stored, weight = (each.transpose(1, 2).reshape(shape[0], -1) for each in (bits, units))
        return self._each_column(is_stored), weight.view(torch.int8)

    def _chunks(self, matrix: Tensor, columns_each: int = 1) -> Tensor:
        shape = (matrix.shape[0] // _STRIP, _STRIP, -1, self.group // columns_each)
        return matrix.view(shape).transpose(1, 2).contiguous()

    def _each_column(self, is_stored: Tensor) -> Tensor:
        ones = int.from_bytes(b"\1" * self.unit.itemsize, "little")
        return (is_stored.to(self.unit) * ones).view(torch.bool)


# In the order of sl_int8_layout.
_LAYOUTS = _DENSE, _8_OF_16, _4_OF_16, _BLOCKS, _BITMASK = (
    _Fixed("dense", 16),
    _Fixed("8:16", 8),
    _Fixed("4:16", 4),
    _Masked("1x4", torch.int32),
    _Masked("bitmask", torch.int8),
)


def pack(mask: Tensor | None, weight: Tensor, factors: Tensor | None = None) -> Tensor:
    """The weights that `mask` keeps, or all of them, in the layout that suits the mask.

    With `factors`, column c stands for its weights times `factors[c]`.
    """
    if weight.dtype != torch.int8 or weight.dim() != 2:
        raise TypeError(
            f"expected a matrix of int8, got {weight.dtype} of shape {tuple(weight.shape)}."
        )
    layout: _Fixed | _Masked
    if mask is None:
        mask, layout = torch.ones_like(weight, dtype=torch.bool), _DENSE
    elif mask.dtype != torch.bool or mask.shape != weight.shape:
        raise TypeError(
            f"expected a boolean mask of shape {tuple(weight.shape)}, got {mask.dtype} of shape "
            f"{tuple(mask.shape)}."
        )
    else:
        weight, layout = weight * mask, _layout_for(mask)
    (rows, cols), sections, zeros = weight.shape, [weight.new_empty(0)], []
    if weight.numel():
        stored, sections = layout.write(_padded(mask, layout.group), _padded(weight, layout.group))
        stored = stored[:rows, :cols]
        if not torch.equal(stored, mask):
            zeros = [_to_bits(mask.masked_select(stored & (weight == 0)))]
        if factors is not None:
            sections.insert(0, torch.nn.functional.pad(factors.float(), (0, -cols % layout.group)))
    tag = _TAG if factors is None else _TAG_WITH_FACTORS
    numbers = [tag, _LAYOUTS.index(layout), rows, cols, sections[-1].nbytes, 0, 0, 0]
    parts = [torch.tensor(numbers, device=weight.device), *sections, weight.new_zeros(_SPARE_BYTES)]
    return torch.cat([part.flatten().view(torch.uint8) for part in parts + zeros if part.numel()])


def unpack(packed: Tensor) -> tuple[Tensor, Tensor]:
    """The mask and the weights that were packed. Those that the mask drops are zero."""
    stored, weight, zeros = _read(packed, may_wait=True)
    if zeros.numel():
        is_zero = stored & (weight == 0)
        _check_count(zeros, -(-int(is_zero.count_nonzero()) // 8))
        stored = stored.masked_scatter(is_zero, _from_bits(zeros))
    return stored.contiguous(), weight.contiguous()


def weight_of(packed: Tensor) -> Tensor:
    return _read(packed, may_wait=packed.is_cpu)[1]


def to_dense(packed: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The float matrix that it stands for."""
    wide = torch.promote_types(dtype, torch.float32)
    matrix = weight_of(packed) * scales.to(wide).unsqueeze(1)
    if (factors := factors_of(packed)) is not None:
        matrix = matrix * factors
    return matrix.to(dtype).contiguous()


def check_fit(packed: Tensor, input: Tensor, outputs: int, conv: Convolution | None) -> int:
    """Check a product's sizes against the packed matrix, and return its number of columns."""
    rows, cols = shape_of(packed)
    if rows != outputs:
        raise ValueError(f"expected a scale for each of {rows} outputs, got {outputs}.")
    if conv is None:
        check_features(input.shape, cols)
    elif input.shape != (shape := checked_shapes(conv, (rows, cols), len(input))[0]):
        raise RuntimeError(
            f"expected the input to have {shape[1]} channels and images of size {conv.size}, "
            f"got shape {tuple(input.shape)}."
        )
    return cols


def factors_of(packed: Tensor) -> Tensor | None:
    _, _, cols, _, factor_bytes = _header(packed)
    if not factor_bytes:
        return None
    section = packed[_HEADER_BYTES : _HEADER_BYTES + factor_bytes]
    _check_count(section, factor_bytes)
    return section.clone().view(torch.float32)[:cols]


def shape_of(packed: Tensor) -> tuple[int, int]:
    return _header(packed)[1:3]


def _layout_for(mask: Tensor) -> _Fixed | _Masked:
    if not mask.numel():
        return _DENSE
    padded = _padded(mask, _Fixed.group)
    kept, size = int(mask.count_nonzero()), mask.numel()
    in_blocks = 4 * int(padded.view(torch.int32).count_nonzero())
    if 0.75 * in_blocks <= kept and in_blocks <= 0.85 * size:
        return _BLOCKS
    # Beyond this a bitmask is slower than the dense layout, and saves little.
    if kept > 0.7 * size:
        return _DENSE
    seen = torch.bincount(_windows(padded), minlength=2**16).cpu() > 0
    most = int(_from_bits(_all_windows()).view(-1, 16)[seen].sum(1).max())
    for layout in (_4_OF_16, _8_OF_16):
        # A bitmask is the smaller one where many slots would be empty, or the padding wide.
        is_full = kept >= 0.45 * layout.kept / 16 * size and padded.numel() <= 1.08 * size
        if most <= layout.kept and is_full:
            return layout
    return _BITMASK


def _header(packed: Tensor) -> tuple[_Fixed | _Masked, int, int, int, int]:
    """The layout, the rows, the columns, and the bytes of the values and of the factors."""
    if packed.dtype != torch.uint8 or packed.dim() != 1 or len(packed) < _HEADER_BYTES:
        raise ValueError(DAMAGED.format(f"it is {packed.dtype} of shape {tuple(packed.shape)}"))
    tag, layout, rows, cols, value_bytes = _header_numbers(packed)
    is_known = tag in (_TAG, _TAG_WITH_FACTORS)
    if not is_known and (tag ^ _TAG) % 2**56 == 0:
        raise ValueError(
            f"expected an int8 weight packed in version 1 or 2, got version {tag >> 56}. "
            "Open it with the release of sparselayers that made it, and move it with sl.save."
        )
    if not is_known or not 0 <= layout < len(_LAYOUTS) or min(rows, cols, value_bytes) < 0:
        raise ValueError(DAMAGED.format("its header makes no sense"))
    factor_bytes = 0 if tag == _TAG else 4 * (cols + -cols % _LAYOUTS[layout].group)
    return _LAYOUTS[layout], rows, cols, value_bytes, factor_bytes


def _header_numbers(packed: Tensor) -> list[int]:
    """A device is asked only once, and from then on asserts that they are the same."""
    if packed.is_cpu or not holds_data(packed):
        return _head(packed).tolist()
    headers = _headers.get(packed.untyped_storage(), {})
    version, numbers = headers.get(packed.storage_offset(), (None, None))
    if numbers is None or version != version_if_counted(packed):
        return remember_header(packed)

    def assert_same() -> None:  # a write through `.data` leaves the version as it was
        pairs = zip(_head(packed), numbers, strict=True)
        assert_async(torch.stack([found == number for found, number in pairs]).all(), _CHANGED)

    reused(packed, "header", assert_same)
    return numbers


def remember_header(packed: Tensor, original: Tensor | None = None) -> list[int]:
    """Read it ahead of a CUDA graph, or take it from the `original` that `packed` is a copy of."""
    numbers = _head(packed).tolist() if original is None else _header_numbers(original)
    headers = _headers.setdefault(packed.untyped_storage(), {})
    headers[packed.storage_offset()] = version_if_counted(packed), numbers
    return numbers


def _head(packed: Tensor) -> Tensor:
    return packed[: 8 * _HEADER_NUMBERS].clone().view(torch.int64)


def _read(packed: Tensor, *, may_wait: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Which positions are stored, the weights, and the section of zeros."""
    layout, rows, cols, value_bytes, factor_bytes = _header(packed)
    strips, groups = -(-rows // _STRIP), -(-cols // layout.group)
    if not strips * groups:
        weight = packed.new_zeros((rows, cols), dtype=torch.int8)
        return weight.bool(), weight, packed[:0]
    start = _HEADER_BYTES + factor_bytes
    sizes = [start, *layout.section_bytes(strips, groups), value_bytes, _SPARE_BYTES]
    if sum(sizes) > len(packed):
        raise ValueError(DAMAGED.format(f"expected {sum(sizes)} bytes, got {len(packed)}"))
    _, index, _, _, values, _, zeros = packed.split([*sizes, len(packed) - sum(sizes)])
    shape = strips * _STRIP, groups * layout.group
    # The copy is aligned, whatever storage `packed` is a view of.
    values = values.clone().view(torch.int8)
    stored, weight = layout.read(shape, index.contiguous(), values, may_wait)
    return stored[:rows, :cols], weight[:rows, :cols], zeros


def _check_count(section: Tensor, expected: int) -> None:
    if len(section) != expected:
        raise ValueError(DAMAGED.format(f"a section has {len(section)} bytes, not {expected}"))


def _padded(matrix: Tensor, group: int) -> Tensor:
    rows, cols = matrix.shape
    padded = matrix.new_zeros(rows + -rows % _STRIP, cols + -cols % group)
    padded[:rows, :cols] = matrix
    return padded


def _to_bits(mask: Tensor) -> Tensor:
    """A byte for each eight, the first in the lowest bit."""
    eights = torch.nn.functional.pad(mask.flatten(), (0, -mask.numel() % 8)).view(torch.int64)
    # The product gathers the eight bytes' lowest bits in its highest byte.
    return (eights * 0x0102_0408_1020_4080 >> 56).to(torch.uint8)


def _from_bits(bits: Tensor) -> Tensor:
    # Each byte gets a copy of all eight bits, and keeps its own.
    own = bits.long().mul_(0x0101_0101_0101_0101).bitwise_and_(0x8040_2010_0804_0201 - 2**64)
    return own.view(torch.uint8).bool()


def _windows(mask: Tensor) -> Tensor:
    """The bits of each 16 columns, as a number."""
    return _to_bits(mask).view(torch.int16).int() & 0xFFFF


def _all_windows() -> Tensor:
    return torch.arange(2**16, device="cpu").to(torch.int16).view(torch.uint8)


@functools.cache
def _positions_by_window(kept: int) -> Tensor:
    """For any 16 bits, `kept` positions: those of the set bits, and then of others."""
    with lasting_tensors():
        bits = _from_bits(_all_windows()).view(-1, 16)
        return bits.argsort(dim=1, descending=True, stable=True)[:, :kept].to(torch.uint8)
