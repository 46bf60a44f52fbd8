"""What a recipe's methods need beside the model: training, batches or a seed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from sparselayers.core.errors import RecipeError
from sparselayers.pruning.calibration import as_batches
from sparselayers.pruning.methods import GROWTHS, METHODS
from sparselayers.pruning.selection.targets import Selection


def check_trains(selection: Selection, *, has_steps: bool) -> None:
    for rule, _ in selection.groups:
        if METHODS[rule.method].needs_training and not (has_steps and rule.schedule):
            raise RecipeError(
                f"{rule.location}: {rule.method} learns its scores in training. Give the rule a "
                "`schedule`, and follow it with sl.Pruner."
            )


def batches_for(selection: Selection, calibration: Iterable[Any] | None) -> list[Any]:
    """Empty, and `calibration` is left unread, if no rule has a use for it."""
    rules = [rule for rule, _ in selection.groups]
    if calibration is not None:
        return as_batches(calibration) if any(rule.uses_calibration for rule in rules) else []
    for rule in rules:
        if rule.needs_calibration:
            raise RecipeError(
                f"{rule.location}: {rule.calibrated_by} needs sample inputs. Pass "
                "`calibration=`, an iterable of batches for the model."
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
