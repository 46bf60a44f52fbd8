"""Movement: Sanh et al. 2020, "Movement Pruning: Adaptive Sparsity by Fine-Tuning".

A weight scores the sum of −weight × gradient, so those that training pushes away from zero stay.
"""

import numpy as np
import torch
from torch import Tensor

from sparselayers.nn.entries import Entries
from sparselayers.nn.slot import Slot
from sparselayers.pruning.methods.base import Method, register


@register
class Movement(Method):
    name, needs_training = "movement", True

    def on_gradient(self, slot: Slot, gradient: Tensor) -> None:
        values, state = slot.parameter.detach(), slot.sparse.state
        term = values.to(torch.promote_types(values.dtype, torch.float32)) * gradient.to_dense()
        # A step whose gradient overflowed is skipped, here as by the scaler.
        term = torch.where(term.isfinite().all(), term, 0)
        state["movement"] = state.get("movement", term.new_zeros(())).to(term.device) - term

    def scores(
        self, slot: Slot, entries: Entries, generator: np.random.Generator, name: str
    ) -> Tensor:
        """Until a weight has been trained, magnitude is all there is to go by."""
        if slot.is_sparse and "movement" in slot.sparse.state:
            return slot.sparse.state["movement"].to(entries.values.device)
        return super().scores(slot, entries, generator, name)
