"""Kernels for tensor cores, which see the matrix a dense tile at a time and skip empty tiles.

A tile is expanded from the bitmap and the values, and never leaves the multiprocessor.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparselayers.ops.backends.base import Operands
from sparselayers.ops.backends.triton.bitmap import entry_at, shape_of
from sparselayers.ops.backends.triton.gathering import is_wide
from sparselayers.ops.backends.triton.language import (
    add_product,
    count_bits,
    kernel,
    loop,
    store_part,
)
from sparselayers.ops.backends.triton.launching import SplitSum, blocks_of, launch, unit_of

# By the bytes of an element. STEP is how many terms of each sum are taken at a time.
PRODUCT_BLOCKS = {
    2: {"OUTPUTS": 64, "BATCH": 128, "STEP": 32, "num_warps": 8, "num_stages": 3},
    4: {"OUTPUTS": 128, "BATCH": 64, "STEP": 32, "num_warps": 8, "num_stages": 3},
}
SAMPLE_BLOCKS = {
    2: {"ROWS": 128, "COLUMNS": 64, "STEP": 32, "num_warps": 8, "num_stages": 3},
    4: {"ROWS": 128, "COLUMNS": 64, "STEP": 32, "num_warps": 8, "num_stages": 3},
}
# How many of a tile's products take as long as one that is gathered, by the bytes of an element and
# whether the gathers coalesce. Estimated from instruction counts: no GPU has measured them.
_ADVANTAGE = {(2, False): 100, (2, True): 30, (4, False): 50, (4, True): 8}
_FEW_ROWS = 8
_MAX_CELLS = 2**30  # the kernels count them in 32 bits


def can_take(shape: tuple[int, int], dtype: torch.dtype) -> bool:
    return dtype.itemsize in PRODUCT_BLOCKS and math.prod(shape_of(*shape)) <= _MAX_CELLS


def beat_gathering(
    shape: tuple[int, int], nnz: int, dtype: torch.dtype, width: int, batch_first: bool
) -> bool:
    if width <= _FEW_ROWS or not can_take(shape, dtype):
        return False
    batch = PRODUCT_BLOCKS[dtype.itemsize]["BATCH"]
    products = 32 * math.prod(shape_of(*shape)) * blocks_of(width, batch) * batch
    return products <= nnz * width * _ADVANTAGE[dtype.itemsize, is_wide(width, batch_first)]


def precision_of(dtype: torch.dtype) -> str:
    """Unless torch allows TF32, float32 is cut into three bfloat16, which hold all its 24 bits."""
    if dtype != torch.float32:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "bf16x6"


def _constants(batch_first: bool, *operands: Tensor) -> dict[str, Any]:
    precision = precision_of(operands[0].dtype)
    return {"BATCH_FIRST": batch_first, "UNIT": unit_of(*operands), "PRECISION": precision}


def multiply(
    bitmap: Tensor, operands: Operands, outputs: int, batch_first: bool, transposed: bool
) -> Tensor:
    """The product with the matrix or its transpose, either of which has `outputs` rows."""
    values, dense, bias = operands
    inputs, width = dense.shape[::-1] if batch_first else dense.shape
    block = PRODUCT_BLOCKS[dense.element_size()]
    result = dense.new_empty((width, outputs) if batch_first else (outputs, width))
    programs = blocks_of(outputs, block["OUTPUTS"]) * blocks_of(width, block["BATCH"])
    sums = SplitSum(result, programs, inputs, block["STEP"])
    launch(
        _tile_product,
        sums.grid,
        *(bitmap, values, dense, values if bias is None else bias, result, sums.parts),
        *(bitmap.shape[1], outputs, inputs, width, sums.span, 0 if bias is None else outputs),
        dense.stride(0),
        TRANSPOSED=transposed,
        **_constants(batch_first, dense),
        **block,
    )
    return sums.total()


@kernel("dense")
def _tile_product(
    bitmap: tl.tensor,
    values: tl.tensor,
    dense: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    parts: tl.tensor,
    pitch: tl.int32,
    outputs: tl.int32,
    inputs: tl.int32,
    width: tl.int32,
    span: tl.int32,
    biases: tl.int32,
    stride: tl.int64,
    TRANSPOSED: tl.constexpr,
    BATCH_FIRST: tl.constexpr,
    UNIT: tl.constexpr,
    PRECISION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BATCH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    bands = (outputs + OUTPUTS - 1) // OUTPUTS
    band = tl.program_id(0) % bands
    batch = tl.program_id(0) // bands * BATCH + tl.arange(0, BATCH)[None, :]
    first = tl.program_id(1) * (span // STEP)
    end = tl.minimum(first + span // STEP, (inputs + STEP - 1) // STEP)

    ROWS: tl.constexpr = STEP if TRANSPOSED else OUTPUTS
    PITCH: tl.constexpr = (OUTPUTS if TRANSPOSED else STEP) // 32
    cell = tl.arange(0, ROWS * PITCH)
    cells = cell // PITCH * pitch + cell % PITCH
    if TRANSPOSED:
        corner, advance = bitmap + band * PITCH, ROWS * pitch
    else:
        corner, advance = bitmap + band * ROWS * pitch, PITCH

    sums = tl.full((OUTPUTS, BATCH), 0, tl.float32)
    bit = tl.arange(0, 32)
    # The tiles that hold anything are found 32 at a time, so that the inner loop has no branch
    # and its loads can be pipelined.
    for start in loop(first, end, 32, disable_licm=True):
        ahead = (start + bit)[:, None]
        bits = tl.load(corner + ahead * advance + cells[None, :], ahead < end, 0).to(tl.int32)
        pending = tl.sum(tl.max((bits != 0).to(tl.int32), 1) << bit)
        for _ in loop(0, count_bits(pending), num_stages=3):
            step = start + count_bits(~pending & (pending - 1))
            pending &= pending - 1
            entry, is_stored = entry_at(
                tl.load(corner + step * advance + cells)[:, None], bit[None, :]
            )
            tile = tl.reshape(tl.load(values + entry, is_stored, 0.0), (ROWS, PITCH * 32))
            if TRANSPOSED:
                tile = tl.trans(tile)
            feature = step * STEP + tl.arange(0, STEP)[:, None]
            block = _load(dense, stride, feature, inputs, batch, width, BATCH_FIRST, UNIT)
            sums = add_product(sums, tile, block, PRECISION)

    # An absent weight was multiplied as a zero, and 0 × inf is NaN. So the rare program that has
    # met such a number starts again with the stored weights alone, in strips that need few
    # registers.
    if _has_non_finite(sums):
        for strip in loop(band * OUTPUTS, tl.minimum((band + 1) * OUTPUTS, outputs), 16):
            own = strip + tl.arange(0, 16)
            exact = tl.full((16, BATCH), 0, tl.float32)
            for term in loop(first * STEP, tl.minimum(end * STEP, inputs)):
                if TRANSPOSED:
                    at, is_term = entry_at(tl.load(bitmap + term * pitch + strip // 32), own % 32)
                else:
                    at, is_term = entry_at(tl.load(bitmap + own * pitch + term // 32), term % 32)
                weight = tl.load(values + at, is_term, 0.0).to(tl.float32)
                input = _load(
                    dense, stride, term + tl.arange(0, 1), inputs, batch, width, BATCH_FIRST, 1
                )
                exact += tl.where(is_term[:, None], weight[:, None] * input.to(tl.float32), 0.0)
            _store(exact, bias, biases, result, parts, own, outputs, batch, width, BATCH_FIRST)
    else:
        output = band * OUTPUTS + tl.arange(0, OUTPUTS)
        _store(sums, bias, biases, result, parts, output, outputs, batch, width, BATCH_FIRST)


@triton.jit
def _store(
    sums: tl.tensor,
    bias: tl.tensor,
    biases: tl.tensor,
    result: tl.tensor,
    parts: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    BATCH_FIRST: tl.constexpr,
) -> None:
    adds_bias = output < tl.where(tl.program_id(1) == 0, biases, 0)
    sums += tl.load(bias + output, adds_bias, 0.0).to(tl.float32)[:, None]
    if BATCH_FIRST:
        at = batch.to(tl.int64) * outputs + output[:, None]
    else:
        at = output[:, None].to(tl.int64) * width + batch
    is_inside = (output[:, None] < outputs) & (batch < width)
    store_part(result, parts, outputs.to(tl.int64) * width, at, sums, is_inside)


def sample(bitmap: Tensor, nnz: int, left: Tensor, right: Tensor, batch_first: bool) -> Tensor:
    features = 1 if batch_first else 0
    rows, cols, width = left.shape[features], right.shape[features], left.shape[1 - features]
    block = SAMPLE_BLOCKS[left.element_size()]
    programs = blocks_of(rows, block["ROWS"]) * blocks_of(cols, block["COLUMNS"])
    sums = SplitSum(left.new_empty(nnz), programs, width, block["STEP"])
    launch(
        _tile_sample,
        sums.grid,
        *(bitmap, left, right, sums.result, sums.parts),
        *(bitmap.shape[1], rows, cols, nnz, width, sums.span, left.stride(0), right.stride(0)),
        **_constants(batch_first, left, right),
        **block,
    )
    return sums.total()


@kernel("left", "right")
def _tile_sample(
    bitmap: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    result: tl.tensor,
    parts: tl.tensor,
    pitch: tl.int32,
    rows: tl.int32,
    cols: tl.int32,
    nnz: tl.int32,
    width: tl.int32,
    span: tl.int32,
    left_stride: tl.int64,
    right_stride: tl.int64,
    BATCH_FIRST: tl.constexpr,
    UNIT: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    bands = (rows + ROWS - 1) // ROWS
    top, edge = tl.program_id(0) % bands * ROWS, tl.program_id(0) // bands * COLUMNS
    PITCH: tl.constexpr = COLUMNS // 32
    cell = tl.arange(0, ROWS * PITCH)
    cells = tl.load(bitmap + (top + cell // PITCH) * pitch + edge // 32 + cell % PITCH)
    if tl.max((cells.to(tl.int32) != 0).to(tl.int32)) == 0:
        return

    row, column = top + tl.arange(0, ROWS), edge + tl.arange(0, COLUMNS)
    first = tl.program_id(1) * (span // STEP)
    end = tl.minimum(first + span // STEP, (width + STEP - 1) // STEP)
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for step in loop(first, end):
        batch = step * STEP + tl.arange(0, STEP)
        a = _load(left, left_stride, row[:, None], rows, batch[None, :], width, BATCH_FIRST, UNIT)
        b = _load(
            right, right_stride, column[None, :], cols, batch[:, None], width, BATCH_FIRST, UNIT
        )
        sums = add_product(sums, a, b, PRECISION)

    # An infinity cannot be cut into pieces, nor a number that rounds to one in bfloat16.
    if PRECISION == "bf16x6" and _has_non_finite(sums):
        sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for term in loop(first * STEP, tl.minimum(end * STEP, width)):
            one = term + tl.arange(0, 1)
            by_row = _load(left, left_stride, row, rows, one, width, BATCH_FIRST, 1)
            by_column = _load(right, right_stride, column, cols, one, width, BATCH_FIRST, 1)
            sums += by_row[:, None] * by_column[None, :]

    entry, is_stored = entry_at(cells[:, None], tl.arange(0, 32)[None, :])
    store_part(result, parts, nnz, entry, tl.reshape(sums, (ROWS * PITCH, 32)), is_stored)


@triton.jit
def _load(
    dense: tl.tensor,
    stride: tl.tensor,
    feature: tl.tensor,
    features: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    BATCH_FIRST: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """Zero beyond the edges. Rounding to UNIT changes nothing, but allows loads that wide."""
    if BATCH_FIRST:
        line, lines, place, length = batch, width, feature, features
    else:
        line, lines, place, length = feature, features, batch, width
    at = dense + line.to(tl.int64) * (stride // UNIT * UNIT) + place
    return tl.load(at, (line < lines) & (place < length // UNIT * UNIT), 0.0)


@triton.jit
def _has_non_finite(sums: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tl.where(tl.abs(sums) < float("inf"), 0, 1), 1), 0) != 0
