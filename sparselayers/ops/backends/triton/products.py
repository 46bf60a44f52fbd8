"""The three products, each on the kernels that suit its sizes."""

from __future__ import annotations

import torch
from torch import Tensor

from sparselayers.core.device.reuse import reused
from sparselayers.core.pattern import (
    SparsityPattern,
    assert_unchanged,
    derived,
    verify,
    verify_for_kernel,
)
from sparselayers.core.positions import transposed
from sparselayers.ops.backends.triton import gathering, tiles
from sparselayers.ops.backends.triton.bitmap import bitmap_of
from sparselayers.ops.backends.triton.launching import in_rows


def spmm(
    pattern: SparsityPattern, values: Tensor, dense: Tensor, bias: Tensor | None, batch_first: bool
) -> Tensor:
    values, dense = values.contiguous(), in_rows(dense)
    bias = None if bias is None else bias.contiguous()
    if not takes_tiles(pattern, dense, batch_first):
        return _gathered(pattern, values, dense, bias, batch_first)
    rows = pattern.shape[0]
    return tiles.multiply(_bitmap(pattern), values, dense, bias, rows, batch_first, False)


def spmm_t(pattern: SparsityPattern, values: Tensor, dense: Tensor, batch_first: bool) -> Tensor:
    dense = in_rows(dense)
    if takes_tiles(pattern, dense, batch_first):  # they read either way, and keep nothing
        bitmap, cols = _bitmap(pattern), pattern.shape[1]
        return tiles.multiply(bitmap, values.contiguous(), dense, None, cols, batch_first, True)
    verify(pattern, thorough=dense.is_cpu)
    transpose, order = transposed(pattern)
    values = reused(values, ("transposed", id(pattern)), lambda: values.index_select(0, order))
    return _gathered(transpose, values, dense, None, batch_first)


def sddmm(pattern: SparsityPattern, left: Tensor, right: Tensor, batch_first: bool) -> Tensor:
    left, right = in_rows(left), in_rows(right)
    if takes_tiles(pattern, left, batch_first):
        return tiles.sample(_bitmap(pattern), pattern.nnz, left, right, batch_first)
    verify_for_kernel(pattern)
    return gathering.sample(pattern.crow_indices, pattern.col_indices, left, right, batch_first)


def takes_tiles(pattern: SparsityPattern, dense: Tensor, batch_first: bool) -> bool:
    width = dense.shape[0 if batch_first else 1]
    return tiles.beat_gathering(pattern.shape, pattern.nnz, dense.dtype, width, batch_first)


def try_out(device: torch.device) -> None:
    """Triton compiles its launcher at the first launch, and may lack the means."""
    crow, col = (torch.arange(size, dtype=torch.int32, device=device) for size in (2, 1))
    bitmap_of(crow, col, 1)


def _gathered(
    pattern: SparsityPattern, values: Tensor, dense: Tensor, bias: Tensor | None, batch_first: bool
) -> Tensor:
    verify(pattern, thorough=dense.is_cpu)
    indices = pattern.crow_indices, pattern.col_indices
    checks = derived(pattern, "row checksums", lambda: gathering.checks_of(*indices))
    result = gathering.multiply(*indices, checks, values, dense, bias, batch_first)
    assert_unchanged(pattern, checks[1])
    return result


def _bitmap(pattern: SparsityPattern) -> Tensor:
    def build() -> Tensor:
        verify_for_kernel(pattern)
        return bitmap_of(pattern.crow_indices, pattern.col_indices, pattern.shape[1])

    return reused(pattern, "bitmap", build)
