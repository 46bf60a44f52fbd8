"""Join the entries that stay and those that grow into one pattern."""

from __future__ import annotations

import torch
from torch import Tensor

from sparselayers.core.indexing import count_below, indices_of, quotients
from sparselayers.core.pattern import SparsityPattern, trusted_pattern

# The new pattern, and for each of its entries the number of the old one, or -1 if it is new.
Rewiring = tuple[SparsityPattern, Tensor]


def merge(old: SparsityPattern, kept: Tensor, grown: Tensor, places: Tensor) -> Rewiring:
    """Join the kept entries and the `grown` positions, which follow `places` of the old ones."""
    rows, cols = old.shape
    kept_before = old.crow_indices.new_zeros(old.nnz + 1)
    torch.cumsum(kept, 0, dtype=kept_before.dtype, out=kept_before[1:])
    slots = torch.arange(len(grown), device=old.device).add_(kept_before.take(places))
    is_old = torch.ones_like(kept).index_fill_(0, slots, False)
    sources = slots.new_full((old.nnz,), -1).scatter_(0, indices_of(is_old), indices_of(kept))
    grown_columns = (grown - quotients(grown, cols) * cols).to(old.col_indices.dtype)
    col = old.col_indices.take(sources).scatter_(0, slots, grown_columns)
    row_starts = torch.arange(rows + 1, device=old.device) * cols
    crow = kept_before[old.crow_indices] + count_below(grown, row_starts)
    return trusted_pattern(crow, col, old.shape), sources
