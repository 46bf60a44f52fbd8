"""What `sparsify` and `Pruner` both begin with: the checks, the seed and the first update."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from sparselayers.core.collectives import meet
from sparselayers.core.errors import RecipeError
from sparselayers.core.positions import pattern_of_mask
from sparselayers.core.process import finish
from sparselayers.nn.conversion.convert import adapt_parents
from sparselayers.nn.entries import largest_in
from sparselayers.pruning.calibration import as_batches
from sparselayers.pruning.methods import GROWTHS, METHODS
from sparselayers.pruning.selection.masks import Masks
from sparselayers.pruning.selection.targets import Selection
from sparselayers.pruning.updates import Goal, Update


def check_trains(selection: Selection, *, has_steps: bool) -> None:
    for rule in selection.rules:
        if METHODS[rule.method].needs_training and not (has_steps and rule.schedule):
            raise RecipeError(
                f"{rule.location}: {rule.method} learns its scores in training. Give the rule a "
                "`schedule`, and follow it with sl.Pruner."
            )


def batches_for(selection: Selection, calibration: Iterable[Any] | None) -> list[Any]:
    """Empty, and `calibration` is left unread, if no rule has a use for it."""
    rules = selection.rules
    if calibration is not None:
        return as_batches(calibration) if any(rule.uses_calibration for rule in rules) else []
    for rule in rules:
        if rule.calibrated_by:
            raise RecipeError(
                f"{rule.location}: {rule.calibrated_by} needs sample inputs. Pass "
                "`calibration=`, an iterable of batches for the model."
            )
    return []


def seed_for(selection: Selection) -> int:
    """From torch's generator, which is left alone if the recipe leaves nothing to chance."""
    for rule in selection.rules:
        grows_at_random = rule.regrow and GROWTHS[rule.regrow.method].is_random
        if grows_at_random or METHODS[rule.method].is_random:
            return int(torch.randint(2**53, (), device="cpu"))
    return 0


def convert(
    update: Update, selection: Selection, masks: Masks, goals: Sequence[Goal] | None
) -> None:
    """Apply the masks, then prune to the goals. Without any, drop just the targets' zeros."""
    if masks and any(r.reconstruct or METHODS[r.method].fits_dense for r in selection.rules):
        warnings.warn(
            "masks are applied first, so `admm` and `reconstruct` aim at the masked model and do "
            "not make up for them. For that, give a function as `method` that scores by the mask.",
            stacklevel=3,
        )
    meet(update.group)
    try:
        masking = replace(update, targets=list(masks))
        masking.on_first_rank(masking.targets, lambda: _apply_masks(masking, masks))
        if goals is None:
            update.on_first_rank(update.targets, lambda: _drop_zeros(update))
        else:
            update.prune(goals)
    finally:
        finish(lambda: adapt_parents(update.model))
    selection.record_skipped(masks)


def _apply_masks(update: Update, masks: Masks) -> None:
    for target, mask in masks.items():
        slot = target.slot
        kept = slot.layout.as_matrix(mask.to(slot.parameter.device))
        values = None if slot.is_sparse else slot.layout.as_matrix(slot.stock_tensor())[kept]
        update.change(slot, pattern_of_mask(kept), values)


def _drop_zeros(update: Update) -> None:
    for target in update.targets:
        update.change(target.slot, *largest_in(target.slot, None))
