"""SET: Mocanu et al. 2018. Grow at positions drawn uniformly from the free ones."""

from __future__ import annotations

import numpy as np
import torch

from sparselayers.core.indexing import count_below
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.positions import positions_of
from sparselayers.core.ranking import keep_largest
from sparselayers.pruning.methods.base import Chunks, Growth, Rewiring, merge, register


@register
class Set(Growth):
    name, is_random = "set", True

    def grow(
        self, weight: SparseMatrix, count: int, generator: np.random.Generator, gradient: Chunks
    ) -> Rewiring:
        positions = positions_of(weight.pattern)
        free = weight.shape[0] * weight.shape[1] - len(positions)
        count = min(count, free)
        drawn = np.sort(generator.choice(free, count, replace=False, shuffle=False))
        ranks = torch.from_numpy(drawn).to(positions.device)
        free_before = positions - torch.arange(len(positions), device=positions.device)
        places = count_below(free_before, ranks + 1)
        kept = keep_largest(weight.values.abs(), len(positions) - count)
        return merge(weight.pattern, kept, ranks + places, places)
