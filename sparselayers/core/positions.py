"""Make patterns from positions and read positions from patterns, in O(nnz).

A position is `row * columns + column` as int64, so a pattern's positions rise.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.indexing import spread
from sparselayers.core.pattern import (
    SparsityPattern,
    borrowed_pattern,
    derived,
    derived_for_call,
    index_dtype,
    pattern_at,
    row_indices,
    stand_in,
    trusted_pattern,
    verify,
)
from sparselayers.core.torch_compat import holds_data
from sparselayers.core.validation import as_matrix_shape, check_range

_ENTRIES_PER_CHUNK = 2**20


def positions_of(pattern: SparsityPattern) -> Tensor:
    return row_indices(pattern).mul_(pattern.shape[1]).add_(pattern.col_indices)


def scattered(pattern: SparsityPattern, values: Tensor) -> Tensor:
    """The dense matrix, on the device of `values`. Unlike the rest, it costs O(rows × columns)."""
    matrix = values.new_zeros(pattern.shape)
    if not values.is_meta:
        matrix.view(-1).index_copy_(0, positions_of(pattern).to(values.device), values)
    return matrix


def gathered(pattern: SparsityPattern, matrix: Tensor) -> Tensor:
    """A dense matrix's elements at the pattern, on its own device. MPS has no `take`."""
    return matrix.reshape(-1).gather(0, positions_of(pattern).to(matrix.device))


def mask_of(pattern: SparsityPattern) -> Tensor:
    return scattered(pattern, pattern.col_indices.new_ones(pattern.nnz, dtype=torch.bool))


def sources_between(old: SparsityPattern, new: SparsityPattern) -> Tensor:
    """For each entry of `new`, the entry of `old` at the same position, or -1."""
    before, after = positions_of(old), positions_of(new)
    if old.nnz == 0:
        return torch.full_like(after, -1)
    sources = torch.searchsorted(before, after).clamp_(max=old.nnz - 1)
    return sources.masked_fill_(before[sources] != after, -1)


def transposed(pattern: SparsityPattern) -> tuple[SparsityPattern, Tensor]:
    """The transpose's pattern, and the `order` that makes `values[order]` its values.

    On a device they are all that a pattern keeps for each entry beside its own columns, so the
    order has the indices' dtype there. On the CPU it is int64.
    """

    def build() -> tuple[SparsityPattern, Tensor]:
        rows, cols = pattern.shape
        columns, order = torch.sort(pattern.col_indices, stable=True)
        boundaries = torch.arange(cols + 1, device=pattern.device, dtype=columns.dtype)
        crow = torch.searchsorted(columns, boundaries)
        transpose = trusted_pattern(crow, row_indices(pattern)[order], (cols, rows))
        return transpose, order if order.is_cpu else order.to(columns.dtype)

    return derived(pattern, "transposed", build)


def block_diagonal(pattern: SparsityPattern, count: int) -> SparsityPattern:
    """Its `count` equal runs of rows, each with columns of its own. Entries keep their order."""
    rows, cols = pattern.shape
    key = "block diagonal", count

    def build() -> SparsityPattern:
        shape = as_matrix_shape((rows, count * cols))
        col = row_indices(pattern) // max(rows // max(count, 1), 1) * cols + pattern.col_indices
        blocks = borrowed_pattern(pattern.crow_indices, col, shape, is_private=True)
        if blocks._is_private and not pattern._is_stand_in:
            # Its columns go with the call, but its transpose may stay.
            blocks._derived = pattern._derived.setdefault(key, {})
        return blocks

    verify(pattern, thorough=False)
    return derived_for_call(pattern, key, build)


def entries_of_rows(pattern: SparsityPattern, rows: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Row offsets and entry numbers, both int64, of `rows`, which may repeat.

    The cost follows the rows asked for, not the pattern. A device is waited for once. `name` is
    what an error calls the rows. Traced ones are the caller's to check.
    """
    starts, lengths = spans_of_rows(pattern, rows, name)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    count = None
    if not (rows.is_cpu or torch.compiler.is_compiling()):
        (count,) = check_range(name, rows, pattern.shape[0], offsets[-1])
    return offsets, spread(starts, lengths, offsets[:-1], count)


def spans_of_rows(pattern: SparsityPattern, rows: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Each row's first entry and length. On a device, the caller must check the rows."""
    verify(pattern, thorough=False)
    if not torch.compiler.is_compiling():
        if rows.is_cpu or pattern.shape[0] == 0:
            check_range(name, rows, pattern.shape[0])
        else:
            rows = rows.clamp(0, pattern.shape[0] - 1)
    starts = pattern.crow_indices[rows].long()
    return starts, pattern.crow_indices[rows + 1] - starts


def random_pattern(
    shape: tuple[int, int], nnz: int, device: torch.device | str = "cpu"
) -> SparsityPattern:
    """Draw `nnz` positions uniformly. torch's CPU generator decides which."""
    if not holds_data(torch.empty(0, device=device)):
        dtype = index_dtype(shape, nnz)
        crow, col = (torch.empty(size, dtype=dtype, device=device) for size in (shape[0] + 1, nnz))
        return stand_in(crow, col, shape)
    return pattern_at(random_positions(shape[0] * shape[1], nnz), shape).to(device)


def random_positions(limit: int, count: int) -> Tensor:
    """`count` distinct integers below `limit`, rising, on the CPU."""
    generator = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
    if 2 * count <= limit:
        return torch.from_numpy(_draw_distinct(generator, limit, count))
    kept = np.ones(limit, dtype=bool)
    kept[_draw_distinct(generator, limit, limit - count)] = False
    return torch.from_numpy(np.flatnonzero(kept))


def _draw_distinct(generator: np.random.Generator, limit: int, count: int) -> np.ndarray:
    drawn = np.empty(0, dtype=np.int64)
    while len(drawn) < count:
        fresh = generator.integers(limit, size=count - len(drawn))
        fresh.sort()
        drawn = np.concatenate([drawn, fresh]) if len(drawn) else fresh
        drawn.sort(kind="stable")  # merges the two sorted runs in linear time
        drawn = drawn[np.concatenate([[True], drawn[1:] != drawn[:-1]])]
    return drawn


def even_pattern(
    shape: tuple[int, int], nnz: int, device: torch.device | str = "cpu"
) -> SparsityPattern:
    """`nnz` random positions, in rows whose lengths differ by one at most.

    Drawn over a whole table they would leave some rows empty, whose ids could never be learned.
    """
    if torch.device(device).type == "meta":
        return random_pattern(shape, nnz, device)
    rows, cols = shape
    short, extra = divmod(nnz, max(rows, 1))
    lengths = np.full(rows, short, np.int64)
    lengths[random_positions(rows, extra).numpy()] += 1
    crow = np.concatenate([[0], lengths.cumsum()])
    col = np.empty(nnz, np.int32 if cols < 2**31 else np.int64)
    generator = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
    step = max(_ENTRIES_PER_CHUNK // (short + 1), 1)
    for first in range(0, rows, step):
        for length in (short, short + 1):
            chosen = first + np.flatnonzero(lengths[first : first + step] == length)
            if length and len(chosen):
                entries = crow[chosen, None] + np.arange(length)
                col[entries] = _distinct_columns(generator, len(chosen), cols, length)
    return trusted_pattern(torch.from_numpy(crow), torch.from_numpy(col), shape).to(device)


def _distinct_columns(
    generator: np.random.Generator, rows: int, cols: int, length: int
) -> np.ndarray:
    """`length` rising columns for each of `rows` rows."""
    if 4 * length > cols:
        keys = generator.random((rows, cols))
        return np.sort(np.argpartition(keys, length - 1, axis=1)[:, :length], axis=1)
    columns = generator.integers(cols, size=(rows, length))
    pending = np.arange(rows)
    while len(pending):
        drawn = np.sort(columns[pending], axis=1)
        repeats = drawn[:, 1:] == drawn[:, :-1]
        drawn[:, 1:][repeats] = generator.integers(cols, size=int(repeats.sum()))
        columns[pending] = drawn
        pending = pending[repeats.any(axis=1)]
    return columns
