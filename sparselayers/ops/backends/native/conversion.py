"""Fast copies between a dense matrix and a sparse one."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, trusted_pattern
from sparselayers.ops.backends.native.handle import call
from sparselayers.ops.backends.native.library import DTYPE_CODES, check, library, why_missing


def can_copy(pattern: SparsityPattern) -> bool:
    """Whether `scatter`, `gather` and lookups take this pattern."""
    col = pattern.col_indices
    return col.is_cpu and col.dtype is torch.int32 and col.numel() > 0 and why_missing() is None


def scatter(pattern: SparsityPattern, values: Tensor, places: int = 1) -> Tensor:
    """The dense matrix, with each row transposed from (channels, places) to (places, channels)."""
    matrix = values.new_empty(pattern.shape)
    call("sl_scatter", pattern, values, None, _as_output(matrix), places)
    return matrix


def gather(pattern: SparsityPattern, matrix: Tensor, places: int = 1) -> Tensor:
    """The entries of a contiguous matrix as `scatter` makes it."""
    matrix, values = matrix.contiguous(), matrix.new_empty(pattern.nnz)
    call("sl_gather", pattern, values, None, _as_output(matrix), places)
    return values


def _as_output(matrix: Tensor) -> tuple[int, ...]:
    return 0, 0, 0, 0, matrix.data_ptr(), 0, 0, 0


def compress(dense: Tensor, limit: int) -> tuple[SparsityPattern, Tensor] | None:
    """The scan stops as soon as it has found more than `limit` non-zeros."""
    c, dense = library().c, dense.contiguous()
    matrix = (torch.get_num_threads(), DTYPE_CODES[dense.dtype], dense.data_ptr(), *dense.shape)
    crow, nnz = dense.new_empty(dense.shape[0] + 1, dtype=torch.int32), ctypes.c_int64()
    check(c.sl_count_nonzeros(*matrix, min(int(limit), 2**31 - 1), crow.data_ptr(), nnz))
    if nnz.value < 0:
        return None
    col, values = crow.new_empty(nnz.value), dense.new_empty(nnz.value)
    if nnz.value:
        check(c.sl_copy_nonzeros(*matrix, crow.data_ptr(), col.data_ptr(), values.data_ptr()))
    return trusted_pattern(crow, col, (dense.shape[0], dense.shape[1])), values
