"""Drop a layer's smallest weights and grow as many elsewhere. SET and RigL differ in where."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.indexing import count_below, exceeds, indices_of, quotients
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern, trusted_pattern
from sparselayers.core.positions import positions_of
from sparselayers.core.ranking import comparable, keep_largest

# The new pattern, and for each of its entries the number of the old one, or -1 if it is new.
Rewiring = tuple[SparsityPattern, Tensor]


def grow_at_random(weight: SparseMatrix, count: int, generator: np.random.Generator) -> Rewiring:
    """SET (Mocanu et al. 2018): grow at positions drawn uniformly from the free ones."""
    positions = positions_of(weight.pattern)
    free = weight.shape[0] * weight.shape[1] - len(positions)
    count = min(count, free)
    drawn = np.sort(generator.choice(free, count, replace=False, shuffle=False))
    ranks = torch.from_numpy(drawn).to(positions.device)
    free_before = positions - torch.arange(len(positions), device=positions.device)
    places = count_below(free_before, ranks + 1)
    kept = keep_largest(weight.values.abs(), len(positions) - count)
    return _merge(weight.pattern, kept, ranks + places, places)


def grow_by_gradient(weight: SparseMatrix, count: int, gradient: Iterable[Tensor]) -> Rewiring:
    """RigL (Evci et al. 2020): grow where the gradient, given in chunks of rows, is largest.

    A dropped weight competes too, and stays as it was if it wins. Nothing grows where the
    gradient is zero, and nothing moves at all if it overflowed. The chunks are overwritten.
    """
    positions, magnitudes = positions_of(weight.pattern), comparable(weight.values).abs()
    kept = keep_largest(magnitudes, len(positions) - count)
    winners = _largest_outside(positions.take(indices_of(kept)), count, gradient)
    places = count_below(positions, winners)
    is_old = positions.take(places.clamp(max=len(positions) - 1)) == winners
    kept.index_fill_(0, places.take(indices_of(is_old)), True)
    new = indices_of(~is_old)
    if len(winners) < count:
        kept = keep_largest(magnitudes.masked_fill_(kept, math.inf), len(positions) - len(new))
    return _merge(weight.pattern, kept, winners.take(new), places.take(new))


def _largest_outside(taken: Tensor, count: int, chunks: Iterable[Tensor]) -> Tensor:
    """The rising positions of up to `count` largest magnitudes, other than those `taken`."""
    best, positions = torch.empty(0, device=taken.device), taken.new_empty(0)
    start, threshold, is_finite = 0, 0.0, True
    for chunk in chunks:  # to the end in any case, since other ranks take part in each
        scores = chunk.reshape(-1).abs_()
        is_finite = is_finite and bool(scores.max().isfinite())
        bounds = taken.new_tensor([start, start + len(scores)])
        first, last = torch.searchsorted(taken, bounds).tolist()
        scores.index_fill_(0, taken[first:last] - start, 0)
        contends = exceeds(scores, threshold)
        if int(contends.count_nonzero()) > 2 * count:
            contends = keep_largest(scores, count)
        contenders = indices_of(contends)
        if len(best):
            best = torch.cat([best, scores.take(contenders)])
            positions = torch.cat([positions, contenders.add_(start)])
        else:
            best, positions = scores.take(contenders), contenders.add_(start)
        if len(best) > count:
            ahead = indices_of(keep_largest(best, count))
            best, positions = best.take(ahead), positions.take(ahead)
        if len(best) == count:
            threshold = float(best.min())
        start += len(scores)
    return positions if is_finite else positions[:0]


def _merge(old: SparsityPattern, kept: Tensor, grown: Tensor, places: Tensor) -> Rewiring:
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
