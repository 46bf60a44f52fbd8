"""Prune a model straight to a sparsity: all of `sparsify`, and the first update of a `Pruner`."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparselayers.core.collectives import meet
from sparselayers.core.errors import RecipeError, warn
from sparselayers.core.positions import gathered
from sparselayers.core.process import finish
from sparselayers.core.torch_compat import tree_leaves, tree_map_only
from sparselayers.nn.conversion.convert import adapt_parents
from sparselayers.nn.conversion.events import replica_group
from sparselayers.nn.conversion.optimizer_state import as_optimizers
from sparselayers.nn.entries import largest_in
from sparselayers.pruning.allocation.depth import blocks_removed
from sparselayers.pruning.batches import as_arguments, as_batches, evaluating, samples_in, try_batch
from sparselayers.pruning.fidelity.outputs import UnreadableOutput, outputs_of
from sparselayers.pruning.fidelity.scores import Reference
from sparselayers.pruning.methods import GROWTHS, METHODS
from sparselayers.pruning.report import Report, summary, warn_if_larger
from sparselayers.pruning.selection import targets
from sparselayers.pruning.selection.masks import Masks, read_masks
from sparselayers.pruning.selection.targets import Selection
from sparselayers.pruning.updates import Goal, Update
from sparselayers.recipe import RecipeLike, as_recipe

_ONE_IN = 10
_ROUNDING = 0.03  # of a result, between two batch sizes in 16 bits
_TOO_FEW = (
    f"it takes {_ONE_IN} samples, or {_ONE_IN} batches where the samples do not lie along the "
    "first dimension of every input."
)


def sparsify(
    model: nn.Module,
    recipe: RecipeLike | None = None,
    *,
    calibration: Iterable[Any] | Split | None = None,
    optimizer: Optimizer | None = None,
    masks: Mapping[str, Any] | None = None,
) -> Report:
    """Prune `model` in place, straight to the recipe's depth and final sparsity.

    Args:
        model: Any module.
        recipe: A sparsity such as 0.8, a rule or a recipe as a mapping, a YAML file or a `Recipe`.
            Without one, layers that are at least half zeros become sparse with just those zeros.
        calibration: Batches of model inputs: tensors, tuples of arguments or mappings of keyword
            arguments, or texts for a model of sentence-transformers. A tenth of the samples is
            held out, to measure the fidelity.
        optimizer: One that already holds the model's parameters. It goes on working.
        masks: By name, a pattern, a sparse matrix or True where a weight stays. Applied first.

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
    model, optimizers = targets.unwrapped(model), as_optimizers(optimizer)
    checked, split = as_recipe({} if recipe is None else recipe), None
    if checked.depth is not None and calibration is not None:
        calibration = split = hold_out(model, calibration)
    with blocks_removed(model, checked, split.batches if split else None):
        checked_masks, goals = read_masks(model, masks, optimizers), None
        if recipe is not None:
            selection = targets.select_by_rules(model, checked.prune, optimizers)
            goals = [(rule, own, rule.sparsity) for rule, own in selection.groups]
        elif masks is None:
            selection = targets.select_mostly_zero(model, optimizers)
        else:
            selection = Selection()
        check_trains(selection, has_steps=False)
        split = None if calibration is None else hold_out(model, calibration)
        batches = batches_for(model, selection, None if split is None else split.batches)
        seed, group = seed_for(selection), replica_group(model)
        convert(Update(model, optimizers, batches, seed, 0, group), selection, checked_masks, goals)
    warn_if_larger(model)
    return summary(model) if split is None else split.report(model)


def check_trains(selection: Selection, *, has_steps: bool) -> None:
    for rule in selection.rules:
        if METHODS[rule.method].needs_training and not (has_steps and rule.schedule):
            raise RecipeError(
                f"{rule.location}: {rule.method} learns its scores in training. Give the rule a "
                "`schedule`, and follow it with sl.Pruner."
            )


def batches_for(
    model: nn.Module, selection: Selection, calibration: Iterable[Any] | None
) -> list[Any]:
    """The calibration batches. If no rule uses any, none are read."""
    rules = selection.rules
    if calibration is not None:
        return (
            as_batches(calibration, model) if any(rule.uses_calibration for rule in rules) else []
        )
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
        warn(
            "masks are applied first, so `admm` and `reconstruct` aim at the masked model and do "
            "not make up for them. For that, give a function as `method` that scores by the mask."
        )

    def apply_masks() -> None:
        for target, pattern in masks.items():
            slot, values = target.slot, None
            if not slot.is_sparse:
                values = gathered(pattern, slot.layout.as_matrix(slot.stock_tensor()))
            update.change(target, pattern, values)

    def drop_zeros() -> None:
        for target in selection.targets:
            update.change(target, *largest_in(target.slot, None))

    meet(update.group)
    try:
        update.on_first_rank(list(masks), apply_masks)
        if goals is None:
            update.on_first_rank(selection.targets, drop_zeros)
        else:
            update.prune(goals)
    finally:
        finish(lambda: adapt_parents(update.model))
    selection.record_skipped(masks)


@dataclass(frozen=True)
class Split:
    """The batches to calibrate on, and the dense outputs for the rest or why there are none."""

    batches: list[Any]
    reference: Reference | str = ""

    def report(self, model: nn.Module) -> Report:
        """The model's summary, with the fidelity that it has by now."""
        found: Any = self.reference
        try:
            found = found if isinstance(found, str) else found.score(model)
        except UnreadableOutput as error:  # such as a detector's, which finds other objects
            found = str(error)
        return replace(summary(model), held_out=found)


def hold_out(model: nn.Module, calibration: Iterable[Any] | Split) -> Split:
    """Set a random tenth of the samples aside, and record the model's outputs for them."""
    if isinstance(calibration, Split):
        return calibration
    batches = as_batches(calibration, model)
    try:
        with evaluating(model):
            kept, held = _split(model, batches)
        return Split(kept, Reference(model, held) if held else _TOO_FEW)
    except UnreadableOutput as error:
        return Split(batches, str(error))


def _split(model: nn.Module, batches: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
    samples = [samples_in(model, batch) for batch in batches]
    several = [n for n, own in enumerate(samples) if len(own) > 1 and _is_stack(model, batches[n])]
    can_cut = all(_are_independent(model, n, batches[n], samples[n]) for n in several[:1])
    divisible, units = set(several if can_cut else ()), []
    for number, own in enumerate(samples):
        units += [(number, [each]) for each in own] if number in divisible else [(number, own)]
    random.Random(0).shuffle(units)
    left, chosen = sum(map(len, samples)) // _ONE_IN, dict[int, set[int]]()
    for number, unit in units:
        if 0 < len(unit) <= left:
            left -= len(unit)
            chosen.setdefault(number, set()).update(unit)
    kept, held = dict(enumerate(batches)), {}
    for number, drawn in sorted(chosen.items()):
        if rest := [each for each in samples[number] if each not in drawn]:
            kept[number] = _take(model, batches[number], rest)
            held[number] = _take(model, batches[number], sorted(drawn))
        else:
            held[number] = kept.pop(number)
    return list(kept.values()), held


def _is_stack(model: nn.Module, batch: Any) -> bool:
    """Whether all the batch's data is in ordinary tensors of one length."""
    leaves = tree_leaves(as_arguments(model, batch))
    tensors = [each for each in leaves if isinstance(each, Tensor) and each.dim()]
    is_plain = all(isinstance(leaf, Tensor | bool | int | float | str | None) for leaf in leaves)
    is_plain = is_plain and not any(x.is_nested or x.layout != torch.strided for x in tensors)
    return is_plain and len({len(each) for each in tensors}) == 1


def _are_independent(model: nn.Module, number: int, batch: Any, samples: list[int]) -> bool:
    """Whether a sample's output is the same without its neighbour, unlike a time step's."""

    def rows_for(positions: list[int]) -> Tensor:
        rows = outputs_of(model, number, _take(model, batch, positions))["main"].rows
        return rows.float().nan_to_num(0, 0, 0)

    try:
        both, alone = rows_for(samples[:2]), rows_for(samples[1:2])
    except ValueError:
        try_batch(model, number, batch)  # raises if the batch is at fault
        return False
    is_like = len(both) > len(alone) > 0 and both.shape[1] == alone.shape[1]
    return is_like and bool((both[-len(alone) :] - alone).norm() <= _ROUNDING * alone.norm())


def _take(model: nn.Module, batch: Any, positions: list[int]) -> Any:
    arguments = as_arguments(model, batch)
    return tree_map_only(Tensor, lambda each: each[positions] if each.dim() else each, arguments)
