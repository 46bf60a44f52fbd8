"""What a recipe's methods need beside the model: training, batches or a seed."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from sparselayers.core.errors import RecipeError
from sparselayers.pruning.calibration import as_batches
from sparselayers.pruning.methods import GROWTHS, METHODS
from sparselayers.pruning.recipe import RecipeLike
from sparselayers.pruning.targets import (
    Selection,
)


def check_trains(selection: Selection, *, has_steps: bool) -> None:
    for rule, _ in selection.groups:
        if METHODS[rule.method].needs_training and not (has_steps and rule.schedule):
            raise RecipeError(
                f"{rule.location}: {rule.method} learns its scores in training. Give the rule a "
                "`schedule`, and follow it with sl.Pruner."
            )


def batches_for(
    recipe: RecipeLike | None, selection: Selection, calibration: Iterable[Any] | None
) -> list[Any]:
    for rule, _ in selection.groups:
        if rule.needs_calibration:
            if calibration is None:
                raise RecipeError(
                    f"{rule.location}: {rule.calibrated_by} needs sample inputs. Pass "
                    "`calibration=`, an iterable of batches for the model."
                )
            return as_batches(calibration)
    if calibration is not None and (recipe is None or isinstance(recipe, numbers.Real)):
        warnings.warn(
            "the calibration batches are not used, since the recipe names no method. Write "
            '{"sparsity": ..., "method": "sparsegpt"}, or "wanda".',
            stacklevel=3,
        )
    return []


def seed_for(selection: Selection) -> int:
    """From torch's generator, which is left alone if the recipe leaves nothing to chance."""
    for rule, _ in selection.groups:
        if METHODS[rule.method].is_random or (
            rule.regrow and GROWTHS[rule.regrow.method].is_random
        ):
            return int(torch.randint(2**53, (), device="cpu"))
    return 0
