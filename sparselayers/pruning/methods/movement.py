"""Movement: Sanh et al. 2020, "Movement Pruning: Adaptive Sparsity by Fine-Tuning".

A weight scores the sum of −weight × gradient, so those that training pushes away from zero stay.

Where a model has little to learn, as in distillation from its dense self, that sum is noise, and is
largest in either direction for the weights that matter most. So three standard errors are added:
a weight that matters goes only once its movement towards zero is more than chance.
"""

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.indexing import widened
from sparselayers.nn.entries import Entries
from sparselayers.nn.slot import Slot
from sparselayers.pruning.methods.base import Method, register

_STANDARD_ERRORS = 3


@register
class Movement(Method):
    name, needs_training = "movement", True

    def on_gradient(self, slot: Slot, gradient: Tensor) -> None:
        values, state = slot.parameter.detach(), slot.sparse.state
        term = widened(values) * gradient.to_dense()
        # A step whose gradient overflowed is skipped, here as by the scaler.
        term = torch.where(term.isfinite().all(), term, 0)
        sums = {"movement": -term, "variance": term.square()}
        # A run that was saved without a variance goes on without one.
        state |= {key: each.to(term.device) + sums[key] for key, each in state.items()} or sums

    def scores(
        self, slot: Slot, entries: Entries, generator: np.random.Generator, name: str
    ) -> Tensor:
        """Until a weight has been trained, magnitude decides."""
        if not (slot.is_sparse and (state := slot.sparse.state)):
            return super().scores(slot, entries, generator, name)
        scores = state["movement"] + _STANDARD_ERRORS * state.get("variance", 0) ** 0.5
        return scores.to(entries.values.device)
