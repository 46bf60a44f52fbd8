"""RigL: Evci et al. 2020. Grow where the dense gradient is largest.

A dropped weight competes too, and stays as it was if it wins. Nothing grows where the gradient
is zero, and nothing moves at all if it overflowed.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.indexing import count_below, exceeds, indices_of
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.positions import positions_of
from sparselayers.core.ranking import comparable, keep_largest
from sparselayers.pruning.methods.base import Chunks, Growth, Rewiring, merge, register


@register
class RigL(Growth):
    name, needs_gradient = "rigl", True

    def grow(
        self, weight: SparseMatrix, count: int, generator: np.random.Generator, gradient: Chunks
    ) -> Rewiring:
        positions, magnitudes = positions_of(weight.pattern), comparable(weight.values).abs()
        kept = keep_largest(magnitudes, len(positions) - count)
        search = _largest_outside if positions.is_cpu else _largest_outside_on_device
        winners = search(positions.gather(0, indices_of(kept)), count, gradient)
        places = count_below(positions, winners)
        is_old = positions.gather(0, places.clamp(max=len(positions) - 1)) == winners
        kept.index_fill_(0, places.gather(0, indices_of(is_old)), True)
        new = indices_of(~is_old)
        if len(winners) < count:
            kept = keep_largest(magnitudes.masked_fill_(kept, math.inf), len(positions) - len(new))
        return merge(weight.pattern, kept, winners.gather(0, new), places.gather(0, new))


def _largest_outside(taken: Tensor, count: int, chunks: Chunks) -> Tensor:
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
        best = torch.cat([best, scores.gather(0, contenders)])
        positions = torch.cat([positions, contenders.add_(start)])
        if len(best) > count:
            ahead = indices_of(keep_largest(best, count))
            best, positions = best.gather(0, ahead), positions.gather(0, ahead)
        if len(best) == count:
            threshold = float(best.min())
        start += len(scores)
    return positions if is_finite else positions[:0]


def _largest_outside_on_device(taken: Tensor, count: int, chunks: Chunks) -> Tensor:
    """The same with sizes that the host knows, so that no chunk is waited for."""
    best, positions = torch.empty(0, device=taken.device), taken.new_empty(0)
    start, is_finite = 0, taken.new_ones((), dtype=torch.bool)
    for chunk in chunks:
        size = chunk.numel()
        # A spare score at each end is zeroed for the positions in other chunks.
        scores = torch.nn.functional.pad(chunk.reshape(-1).abs_(), (1, 1))
        is_finite &= scores.max().isfinite()
        scores.index_fill_(0, (taken - (start - 1)).clamp_(0, size + 1), 0)
        best = torch.cat([best, scores[1:-1]])
        positions = torch.cat([positions, torch.arange(start, start + size, device=taken.device)])
        if len(best) > count:
            ahead = indices_of(keep_largest(best, count), count)
            best, positions = best.gather(0, ahead), positions.gather(0, ahead)
        start += size
    return positions[(best > 0) & is_finite]
