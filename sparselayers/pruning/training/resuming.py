"""Refuse to resume a run without its Pruner's state, which would not follow its schedule.

Every framework saves and restores the optimizer, so a Pruner leaves a mark in its `param_groups`,
as learning-rate schedulers do. An optimizer that loads the mark must meet a Pruner that resumes.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from sparselayers.core.errors import CheckpointError
from sparselayers.nn.entries import count_of
from sparselayers.pruning.selection.targets import Selection

# Holds the recipe's last step, and whether that has passed. It does not count the steps, since a
# compiled optimizer would be compiled again for each.
MARK = "sparselayers_pruning"
_HOW_TO_RESUME = (
    "Save and load pruner.state_dict() with the model's and the optimizer's state. Under "
    "accelerate, call accelerator.register_for_checkpointing(pruner); under Trainer or Lightning, "
    "pass the PruningCallback again."
)
_guards: weakref.WeakSet[ResumeGuard] = weakref.WeakSet()


class ResumeGuard:
    """Knows whether its Pruner is at the start, and marks the optimizers once it is not."""

    def __init__(self, selection: Selection, optimizers: Sequence[Optimizer]) -> None:
        self._targets, self._optimizers = selection.targets, optimizers
        rules = selection.rules
        plans = [plan for rule in rules for plan in (rule.schedule, rule.regrow) if plan]
        self.end = max((int(plan.end) for plan in plans), default=0)
        self.regrows = any(rule.regrow for rule in rules)
        self.is_at_start = True  # until the Pruner steps or resumes
        self._first_counts = self._counts()
        _guards.add(self)

    def note_step(self, step: int) -> None:
        self.is_at_start = False
        for optimizer in self._optimizers if self.end else ():
            optimizer.param_groups[0][MARK] = (self.end, step >= self.end)

    def check_untouched(self) -> None:
        """Refuse a run that has loaded the model's state and not even the optimizer's."""
        if self.is_at_start and self.end and self._counts() != self._first_counts:
            raise CheckpointError(
                "the model's patterns were replaced after its Pruner was made, but the Pruner is "
                f"at step 0, so its schedule would start over. {_HOW_TO_RESUME} To begin a new "
                "schedule, make the Pruner after loading the model."
            )

    def follows(self, optimizer: Optimizer) -> bool:
        """Whether it holds this Pruner's parameters, as accelerate's and ZeRO's wrappers do."""
        own = {target.slot.parameter for target in self._targets}
        own.update(*map(parameters_of, self._optimizers))
        return not own.isdisjoint(parameters_of(optimizer))

    def _counts(self) -> list[int]:
        return [count_of(target.slot) for target in self._targets]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def check_has_pruner(optimizer: Optimizer) -> None:
    """Call before an optimizer's first step with the state that it has loaded."""
    first = next(iter(optimizer.param_groups), {})
    if MARK not in first:
        return
    guards = [guard for guard in _guards if guard.follows(optimizer)]
    if not all(guard.is_at_start for guard in guards):
        return
    end, is_over = first[MARK]
    # Pruning again to the same sparsity does nothing, but regrowth would move the weights.
    if not is_over or any(guard.regrows and guard.end == end for guard in guards):
        outcome = "start over" if guards else "stop short of that"
        raise CheckpointError(
            f"this run resumes without its Pruner's state. The optimizer was saved under a recipe "
            f"that runs until step {end}, and the schedule would {outcome}. {_HOW_TO_RESUME} If "
            f"that is what you want, first delete optimizer.param_groups[0][{MARK!r}]."
        )
