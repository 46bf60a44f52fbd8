"""Kernels that fetch an input for each stored weight: for few rows, and for very sparse matrices.

They read the CSR arrays themselves, and bound each index.
"""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor

from sparselayers.ops.backends.base import Operands
from sparselayers.ops.backends.triton.language import extent_of, kernel, loop, store_part, widened
from sparselayers.ops.backends.triton.launching import (
    SplitSum,
    blocks_of,
    launch,
    strides_of,
    unit_of,
)

# What a program takes at a time. A warp's lanes run along the entries, which makes the loads of
# columns and values coalesce, or in a "wide" block along a batch that is adjacent in memory.
PRODUCT_BLOCKS = {
    "one row": {"BATCH": 1, "ROWS": 4, "ENTRIES": 128},
    "few rows": {"BATCH": 8, "ROWS": 2, "ENTRIES": 128},
    "few entries": {"BATCH": 4, "ROWS": 32, "ENTRIES": 16},
    "wide": {"BATCH": 64, "ROWS": 8, "ENTRIES": 4},
}
SAMPLE_BLOCKS = {
    "few rows": {"BATCH": 8, "ENTRIES": 256},
    "wide": {"BATCH": 64, "ENTRIES": 32},
}
_WIDE = 16  # the least batch that is worth a warp's lanes
_FEW_ENTRIES = 32  # in an average row


def is_wide(width: int, batch_first: bool) -> bool:
    return not batch_first and width >= _WIDE


def product_block(rows: int, nnz: int, width: int, wide: bool) -> dict[str, int]:
    if wide:
        return PRODUCT_BLOCKS["wide"]
    if nnz < _FEW_ENTRIES * rows:
        return PRODUCT_BLOCKS["few entries"]
    return PRODUCT_BLOCKS["one row" if width == 1 else "few rows"]


def sample_block(nnz: int, width: int, wide: bool) -> dict[str, int]:
    return SAMPLE_BLOCKS["wide" if wide else "few rows"]


def checks_of(crow: Tensor, col: Tensor) -> tuple[Tensor, Tensor]:
    """A checksum of each row, and a flag that `multiply` clears if it reads anything else.

    A pass of its own over the indices would take as long as the product of one row.
    """
    entry = torch.arange(col.shape[0], dtype=torch.int32, device=col.device)
    running = ((col + 1) * (2 * entry * entry + 1)).cumsum(0, dtype=torch.int32)
    checksums = torch.nn.functional.pad(running, (1, 0)).index_select(0, crow).diff()
    return checksums, col.new_ones((), dtype=torch.bool)


def multiply(
    crow: Tensor, col: Tensor, checks: tuple[Tensor, Tensor], operands: Operands, batch_first: bool
) -> Tensor:
    values, dense, bias = operands
    rows, nnz = crow.shape[0] - 1, col.shape[0]
    cols, width = dense.shape[::-1] if batch_first else dense.shape
    wide = is_wide(width, batch_first)
    block = product_block(rows, nnz, width, wide)
    result = dense.new_empty((width, rows) if batch_first else (rows, width))
    launch(
        _gather_product,
        (blocks_of(rows, block["ROWS"]) * blocks_of(width, block["BATCH"]),),
        *(crow, col, *checks, values, dense, values if bias is None else bias, result),
        *(rows, cols, nnz, width, 0 if bias is None else rows),
        *strides_of(dense, batch_first),
        *strides_of(result, batch_first),
        WIDE=wide,
        UNIT=unit_of(dense) if wide else 1,
        **block,
    )
    return result


@kernel("dense")
def _gather_product(
    crow: tl.tensor,
    col: tl.tensor,
    checksums: tl.tensor,
    is_intact: tl.tensor,
    values: tl.tensor,
    dense: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    nnz: tl.int32,
    width: tl.int32,
    biases: tl.int32,
    feature_stride: tl.int64,
    batch_stride: tl.int64,
    result_feature_stride: tl.int64,
    result_batch_stride: tl.int64,
    WIDE: tl.constexpr,
    UNIT: tl.constexpr,
    BATCH: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    if WIDE:  # nothing changes, but the compiler learns what it may load at once
        width, feature_stride = width // UNIT * UNIT, feature_stride // UNIT * UNIT
        batch_stride, result_batch_stride = 1, 1
    # Programs that run together share their inputs, which then stay in the caches.
    bands = (rows + ROWS - 1) // ROWS
    batch = (tl.program_id(0) // bands * BATCH + tl.arange(0, BATCH))[:, None, None]
    row = (tl.program_id(0) % bands * ROWS + tl.arange(0, ROWS))[None, :, None]
    start, length = extent_of(crow, row, rows, nnz)
    inputs = dense + batch.to(tl.int64) * batch_stride
    sums = widened(tl.full((BATCH, ROWS, ENTRIES), 0, tl.float32).to(values.dtype.element_ty))
    read = tl.full((1, ROWS, ENTRIES), 0, tl.int32)
    for done in loop(0, tl.max(length), ENTRIES):
        place = done + tl.arange(0, ENTRIES)[None, None, :]
        entry, is_stored = start + place, place < length
        column, value = tl.load(col + entry, is_stored, -1), tl.load(values + entry, is_stored, 0.0)
        read += (column + 1) * (2 * entry * entry + 1)
        at = inputs + tl.minimum(tl.maximum(column, 0), cols - 1).to(tl.int64) * feature_stride
        sums += widened(value) * widened(tl.load(at, is_stored & (batch < width), 0.0))
    differs = tl.sum(read, 2, keep_dims=True) != tl.load(checksums + row, row < rows, 0)
    tl.store(is_intact + row * 0, False, differs)
    total = tl.sum(sums, 2, keep_dims=True)
    total += widened(tl.load(bias + row, row < biases, 0.0))
    at = (
        result + batch.to(tl.int64) * result_batch_stride + row.to(tl.int64) * result_feature_stride
    )
    tl.store(at, total.to(result.dtype.element_ty), (row < rows) & (batch < width))


def sample(crow: Tensor, col: Tensor, left: Tensor, right: Tensor, batch_first: bool) -> Tensor:
    rows, nnz = crow.shape[0] - 1, col.shape[0]
    cols, width = right.shape[::-1] if batch_first else right.shape
    wide = is_wide(width, batch_first)
    block = sample_block(nnz, width, wide)
    sums = SplitSum(left.new_empty(nnz), blocks_of(nnz, block["ENTRIES"]), width, block["BATCH"])
    launch(
        _gather_sample,
        sums.grid,
        *(crow, col, left, right, sums.result, sums.parts),
        *(rows, cols, nnz, width, sums.span, 2 ** (rows - 1).bit_length() // 2),
        *strides_of(left, batch_first),
        *strides_of(right, batch_first),
        WIDE=wide,
        UNIT=unit_of(left, right) if wide else 1,
        **block,
    )
    return sums.total()


@kernel("left", "right")
def _gather_sample(
    crow: tl.tensor,
    col: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    result: tl.tensor,
    parts: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    nnz: tl.int32,
    width: tl.int32,
    span: tl.int32,
    leap: tl.int32,
    left_stride: tl.int64,
    left_batch_stride: tl.int64,
    right_stride: tl.int64,
    right_batch_stride: tl.int64,
    WIDE: tl.constexpr,
    UNIT: tl.constexpr,
    BATCH: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """Each program takes equally many entries, however the rows' lengths differ."""
    if WIDE:
        width, left_batch_stride, right_batch_stride = width // UNIT * UNIT, 1, 1
        left_stride, right_stride = left_stride // UNIT * UNIT, right_stride // UNIT * UNIT
    entry = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES)
    row = tl.full((ENTRIES,), 0, tl.int32)
    while leap > 0:  # a binary search, in place of a row number for each entry
        further = tl.minimum(row + leap, rows - 1)
        row = tl.where(tl.load(crow + further) <= entry, further, row)
        leap >>= 1
    column = tl.minimum(tl.maximum(tl.load(col + entry, entry < nnz, 0), 0), cols - 1)
    lefts = left + row.to(tl.int64)[None, :] * left_stride
    rights = right + column.to(tl.int64)[None, :] * right_stride
    sums = widened(tl.full((BATCH, ENTRIES), 0, tl.float32).to(left.dtype.element_ty))
    first = tl.program_id(1) * (span // BATCH)
    for step in loop(first, tl.minimum(first + span // BATCH, (width + BATCH - 1) // BATCH)):
        batch = (step * BATCH + tl.arange(0, BATCH))[:, None]
        a = tl.load(lefts + batch.to(tl.int64) * left_batch_stride, batch < width, 0.0)
        b = tl.load(rights + batch.to(tl.int64) * right_batch_stride, batch < width, 0.0)
        sums += widened(a) * widened(b)
    store_part(result, parts, nnz, entry, tl.sum(sums, 0), entry < nnz)
