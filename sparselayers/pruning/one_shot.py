"""Prune a model straight to a sparsity: all of `sparsify`, and the first update of a `Pruner`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparselayers.core.collectives import meet
from sparselayers.core.errors import RecipeError
from sparselayers.core.positions import pattern_of_mask
from sparselayers.core.process import finish
from sparselayers.nn.conversion.convert import adapt_parents, check_is_module
from sparselayers.nn.conversion.events import replica_group
from sparselayers.nn.conversion.optimizer_state import as_optimizers
from sparselayers.nn.entries import largest_in
from sparselayers.pruning.calibration import as_batches
from sparselayers.pruning.fidelity.held_out import Split, hold_out
from sparselayers.pruning.methods import GROWTHS, METHODS
from sparselayers.pruning.report import Report, summary, warn_if_larger
from sparselayers.pruning.selection import targets
from sparselayers.pruning.selection.masks import Masks, read_masks
from sparselayers.pruning.selection.targets import Selection
from sparselayers.pruning.updates import Goal, Update
from sparselayers.recipe import RecipeLike, as_recipe


def sparsify(
    model: nn.Module,
    recipe: RecipeLike | None = None,
    *,
    calibration: Iterable[Any] | Split | None = None,
    optimizer: Optimizer | None = None,
    masks: Mapping[str, Tensor] | None = None,
) -> Report:
    """Prune `model` in place, straight to the recipe's final sparsity.

    Args:
        model: Any module.
        recipe: A sparsity such as 0.8, a rule or a recipe as a mapping, a YAML file or a `Recipe`.
            Without one, layers that are at least half zeros become sparse with just those zeros.
        calibration: Batches of model inputs: tensors, tuples of arguments or mappings of keyword
            arguments. A tenth of the samples is held out, to measure the fidelity.
        optimizer: One that already holds the model's parameters. It goes on working.
        masks: By name, True where a weight is to stay. They are applied before the recipe.

    Returns:
        A `Report` of what is sparse and what was left dense, with the `fidelity` if there was
        calibration data.

    Raises:
        RecipeError: The recipe is invalid, matches nothing, or needs calibration data or training.
        ValueError: The model fails on a calibration batch. Nothing is pruned then.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 32))
        >>> report = sl.sparsify(model, 0.5, calibration=torch.randn(500, 64))
        >>> report.sparsity, report.metric, report.fidelity > 0.7
        (0.5, 'R2', True)
    """
    check_is_module(model)
    model, optimizers = targets.unwrapped(model), as_optimizers(optimizer)
    checked_masks, goals = read_masks(model, masks, optimizers), None
    if recipe is None:
        selection = targets.select_mostly_zero(model, optimizers) if masks is None else Selection()
    else:
        selection = targets.select_by_rules(model, as_recipe(recipe).prune, optimizers)
        goals = [(rule, own, rule.sparsity) for rule, own in selection.groups]
    check_trains(selection, has_steps=False)
    split = None if calibration is None else hold_out(model, calibration)
    batches = batches_for(selection, None if split is None else split.batches)
    seed, group = seed_for(selection), replica_group(model)
    update = Update(model, optimizers, batches, seed, 0, group, selection.targets)
    convert(update, selection, checked_masks, goals)
    warn_if_larger(model)
    return summary(model) if split is None else split.report(model)


def check_trains(selection: Selection, *, has_steps: bool) -> None:
    for rule in selection.rules:
        if METHODS[rule.method].needs_training and not (has_steps and rule.schedule):
            raise RecipeError(
                f"{rule.location}: {rule.method} learns its scores in training. Give the rule a "
                "`schedule`, and follow it with sl.Pruner."
            )


def batches_for(selection: Selection, calibration: Iterable[Any] | None) -> list[Any]:
    """The calibration batches. If no rule uses any, none are read."""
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
    """A seed from torch's generator, which is not advanced unless a method is random."""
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
