"""Prune a model straight to a recipe's final sparsity."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sparselayers.core.collectives import meet
from sparselayers.core.process import finish
from sparselayers.nn.convert import adapt_parents, check_is_module
from sparselayers.nn.entries import largest_in
from sparselayers.nn.events import replica_group
from sparselayers.nn.optimizer_state import as_optimizers
from sparselayers.pruning.masks import apply_masks, read_masks
from sparselayers.pruning.needs import batches_for, check_trains, seed_for
from sparselayers.pruning.recipe import RecipeLike, as_recipe
from sparselayers.pruning.report import Report, summary
from sparselayers.pruning.sizes import warn_if_larger
from sparselayers.pruning.targets import (
    Selection,
    Target,
    select_by_rules,
    select_mostly_zero,
    unwrapped,
)
from sparselayers.pruning.updates import Update


def sparsify(
    model: nn.Module,
    recipe: RecipeLike | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    optimizer: Optimizer | None = None,
    masks: Mapping[str, Tensor] | None = None,
) -> Report:
    """Prune `model` in place, straight to the recipe's final sparsity.

    Without a recipe, linear layers that are at least half zeros become sparse with just those
    zeros. `calibration` holds model inputs, for calibrated methods. `optimizer` goes on working.
    `masks` are applied first, and keep the weights where they are True.
    """
    check_is_module(model)
    model, optimizers = unwrapped(model), as_optimizers(optimizer)
    own = {} if masks is None else read_masks(model, masks, optimizers)
    if recipe is None and masks is not None:
        selection = Selection()
    elif recipe is None:
        selection = select_mostly_zero(model, optimizers)
    else:
        selection = select_by_rules(model, as_recipe(recipe).prune, optimizers)
    check_trains(selection, has_steps=False)
    batches = batches_for(recipe, selection, calibration)
    seed, group = seed_for(selection), replica_group(model)
    update = Update(model, optimizers, batches, seed, 0, group, selection.targets)
    meet(update.group)
    try:
        apply_masks(own, update, selection)
        if recipe is None:
            _adopt_zeros(selection.targets, update)
        else:
            update.prune([(rule, targets, rule.sparsity) for rule, targets in selection.groups])
    finally:
        finish(lambda: adapt_parents(model))
    selection.leave_notes(own)
    warn_if_larger(model)
    return summary(model)


def _adopt_zeros(targets: Sequence[Target], update: Update) -> None:
    def adopt() -> None:
        for target in targets:
            update.change(target.slot, *largest_in(target.slot, None))

    update.decide(targets, adopt)
