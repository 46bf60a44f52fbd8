"""The pattern of a new table.

Positions drawn over the whole table would leave some rows empty (a fifth of them with 16 columns
at 90%), and those ids could never be learned. So every row gets its share.
"""

from __future__ import annotations

import numpy as np
import torch

from sparselayers.core.pattern import SparsityPattern, trusted_pattern
from sparselayers.core.positions import random_pattern, random_positions

_ENTRIES_PER_CHUNK = 2**20


def even_pattern(
    shape: tuple[int, int], nnz: int, device: torch.device | str = "cpu"
) -> SparsityPattern:
    """`nnz` random positions, in rows whose lengths differ by one at most."""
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
