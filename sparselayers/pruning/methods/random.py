"""Random pruning, as a baseline."""

import numpy as np
import torch
from torch import Tensor

from sparselayers.nn.entries import Entries
from sparselayers.nn.slot import Slot
from sparselayers.pruning.methods.base import Method, register


@register
class Random(Method):
    name, is_random, goes_by_values = "random", True, False

    def scores(
        self, slot: Slot, entries: Entries, generator: np.random.Generator, name: str
    ) -> Tensor:
        scores = torch.from_numpy(generator.random(len(entries.values))).to(entries.values.device)
        # Zeros go first, so that what was pruned before stays pruned.
        return torch.where(entries.values == 0, scores - 1, scores)
