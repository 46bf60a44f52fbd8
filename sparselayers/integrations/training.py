"""What the integrations with Trainer, Lightning and sentence-transformers share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from sparselayers.checkpoint import convert_as_saved
from sparselayers.core.errors import RecipeError, warn
from sparselayers.recipe import Recipe


def convert_before_loading(model: nn.Module) -> RemovableHandle:
    """Let `load_state_dict` first convert the layers that the state has sparse or int8."""
    return model.register_load_state_dict_pre_hook(_convert)


def _convert(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    convert_as_saved(model, {key.removeprefix(prefix): each for key, each in state.items()})


def last_pruning_step(recipe: Recipe) -> int:
    return max((int(rule.schedule.end) for rule in recipe.prune if rule.schedule), default=0)


def check_ends_in_time(recipe: Recipe, steps: float) -> None:
    """For a run that is planned to end after this many of the recipe's steps."""
    for rule in recipe.prune:
        if rule.schedule is not None and int(rule.schedule.end) > steps:
            raise RecipeError(
                f"{rule.location}: the schedule ends at step {rule.schedule.end}, but training at "
                f"step {steps}, so the sparsity would stay below {rule.sparsity:g}. Train for "
                "longer, or give a share of the run, such as `end: 60%`."
            )


def warn_if_late(step: int, cause: str) -> None:
    if step:
        warn(f"{cause} without pruning, so the recipe's steps count from its step {step}.")


def warn_if_interrupted(step: int, end: int) -> None:
    """A time limit or a callback may stop a run, which is then resumed."""
    if step < end:
        warn(
            f"training was stopped at step {step} of a schedule that ends at step {end}, so the "
            "model is not fully pruned. Resume the run to finish it."
        )
