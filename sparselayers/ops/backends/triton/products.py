"""The three products, each on the kernels that suit its sizes."""

from __future__ import annotations

import torch
from torch import Tensor

from sparselayers.core.caching import reused
from sparselayers.core.pattern import (
    SparsityPattern,
    assert_unchanged,
    derived,
    verify,
    verify_for_kernel,
)
from sparselayers.ops.backends.base import Operands
from sparselayers.ops.backends.feature_major import transposed_with
from sparselayers.ops.backends.triton import gathering, tiles
from sparselayers.ops.backends.triton.bitmap import bitmap_of
from sparselayers.ops.backends.triton.launching import in_rows


def spmm(pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
    values, dense, bias = operands
    operands = values.contiguous(), in_rows(dense), None if bias is None else bias.contiguous()
    if not takes_tiles(pattern, dense, batch_first):
        return _gathered(pattern, operands, batch_first)
    return tiles.multiply(_bitmap(pattern), operands, pattern.shape[0], batch_first, False)


def spmm_t(pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
    values, dense = operands[0], in_rows(operands[1])
    if takes_tiles(pattern, dense, batch_first):  # they read either way, and keep nothing
        operands = values.contiguous(), dense, None
        return tiles.multiply(_bitmap(pattern), operands, pattern.shape[1], batch_first, True)
    transpose, values = transposed_with(pattern, values)
    return _gathered(transpose, (values, dense, None), batch_first)


def sddmm(pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
    left, right = map(in_rows, operands[:2])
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


def _gathered(pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
    verify(pattern, thorough=operands[1].is_cpu)
    indices = pattern.crow_indices, pattern.col_indices
    checks = derived(pattern, "row checksums", lambda: gathering.checks_of(*indices))
    result = gathering.multiply(*indices, checks, operands, batch_first)
    assert_unchanged(pattern, checks[1])
    return result


def _bitmap(pattern: SparsityPattern) -> Tensor:
    def build() -> Tensor:
        verify_for_kernel(pattern)
        return bitmap_of(pattern.crow_indices, pattern.col_indices, pattern.shape[1])

    return reused(pattern, "bitmap", build)
