"""Hand each training step's gradients to the methods that learn from them, once."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from sparselayers.nn.slot import Slot
from sparselayers.pruning.methods import Method
from sparselayers.pruning.training.resuming import parameter_ids


class ScoreUpdater:
    """Calls `on_gradient` for one training step, if possible just before the optimizer steps.

    The gradient is then averaged and clipped, not yet cleared, and belongs to the present weights.
    """

    def __init__(self, due: Sequence[tuple[Method, Slot]]) -> None:
        self._due, self._saw_gradient = list(due), not due

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._due:
            return
        held = parameter_ids(optimizer)
        # A fused optimizer is left to undo GradScaler's factor itself.
        scale = getattr(optimizer, "grad_scale", None)
        self._update([each for each in self._due if id(each[1].parameter) in held], scale)
        self._due = [each for each in self._due if id(each[1].parameter) not in held]

    def finish(self) -> None:
        """For an update by hand, or by a compiled step, which runs no hook."""
        self._update(self._due, None)
        if not self._saw_gradient:
            warnings.warn(
                f"{self._due[0][0].name if self._due else 'the method'} saw no gradient in this "
                "step. Call pruner.step() once after each optimizer step, and before zero_grad().",
                stacklevel=2,
            )
        self._due, self._saw_gradient = [], True

    @torch.no_grad()
    def _update(self, due: Sequence[tuple[Method, Slot]], scale: torch.Tensor | None) -> None:
        for method, slot in due:
            if slot.is_sparse and (gradient := slot.parameter.grad) is not None:
                method.on_gradient(slot, gradient if scale is None else gradient / scale)
                self._saw_gradient = True
