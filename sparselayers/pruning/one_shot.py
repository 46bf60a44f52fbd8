"""Prune a model straight to a recipe's final sparsity."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sparselayers.nn.conversion.convert import check_is_module
from sparselayers.nn.conversion.events import replica_group
from sparselayers.nn.conversion.optimizer_state import as_optimizers
from sparselayers.pruning.fidelity.held_out import Split, hold_out
from sparselayers.pruning.report import Report, summary
from sparselayers.pruning.selection.masks import read_masks
from sparselayers.pruning.selection.targets import (
    Selection,
    select_by_rules,
    select_mostly_zero,
    unwrapped,
)
from sparselayers.pruning.sizes import warn_if_larger
from sparselayers.pruning.start import batches_for, check_trains, convert, seed_for
from sparselayers.pruning.updates import Update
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
    model, optimizers = unwrapped(model), as_optimizers(optimizer)
    checked_masks, goals = read_masks(model, masks, optimizers), None
    if recipe is None:
        selection = select_mostly_zero(model, optimizers) if masks is None else Selection()
    else:
        selection = select_by_rules(model, as_recipe(recipe).prune, optimizers)
        goals = [(rule, targets, rule.sparsity) for rule, targets in selection.groups]
    check_trains(selection, has_steps=False)
    split = None if calibration is None else hold_out(model, calibration)
    batches = batches_for(selection, None if split is None else split.batches)
    seed, group = seed_for(selection), replica_group(model)
    update = Update(model, optimizers, batches, seed, 0, group, selection.targets)
    convert(update, selection, checked_masks, goals)
    warn_if_larger(model)
    return summary(model) if split is None else split.report(model)
