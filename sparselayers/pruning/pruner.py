"""Prune a model as a recipe says: at once, or step by step while it trains."""

from __future__ import annotations

import numbers
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sparselayers.core.errors import CheckpointError, RecipeError
from sparselayers.integrations.distributed import replica_group
from sparselayers.nn.base import SparseLayer
from sparselayers.nn.linear import SparseLinear
from sparselayers.pruning import schedules
from sparselayers.pruning.calibration import as_batches
from sparselayers.pruning.calibration.job import check_job
from sparselayers.pruning.calibration.survey import survey
from sparselayers.pruning.convert import (
    adapt_parents,
    as_optimizers,
    check_can_change,
    check_is_module,
)
from sparselayers.pruning.entries import count_of, nonzero_entries
from sparselayers.pruning.gradients import GradientProbe
from sparselayers.pruning.recipe import RecipeLike, Rule, as_recipe
from sparselayers.pruning.report import Report, summary
from sparselayers.pruning.targets import (
    CALIBRATED_METHODS,
    Selection,
    Target,
    select_by_rules,
    select_mostly_zero,
    unwrapped,
)
from sparselayers.pruning.updates import Update, job_for

_STATE_VERSION = 1


def sparsify(
    model: nn.Module,
    recipe: RecipeLike | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    optimizer: Optimizer | None = None,
) -> Report:
    """Prune `model` in place, straight to the recipe's final sparsity.

    Without a recipe, linear layers that are at least half zeros become sparse with just those
    zeros. `calibration` holds model inputs, for Wanda and SparseGPT. `optimizer` goes on working.
    """
    check_is_module(model)
    model, optimizers = unwrapped(model), as_optimizers(optimizer)
    if recipe is None:
        selection = select_mostly_zero(model, optimizers)
    else:
        selection = select_by_rules(model, as_recipe(recipe).prune, optimizers)
    batches = _batches_for(recipe, selection, calibration)
    update = Update(model, optimizers, batches, _seed_for(selection), 0, replica_group(model))
    try:
        if recipe is None:
            _adopt_zeros(selection.targets, update)
        else:
            update.prune([(rule, targets, rule.sparsity) for rule, targets in selection.groups])
    finally:
        adapt_parents(model)
    selection.leave_notes()
    return summary(model)


class Pruner:
    """Follows a recipe's schedules while a model trains. Call `step` after each optimizer step.

    The layers are converted now, and `optimizer` and its schedulers stay valid. Under
    DistributedDataParallel all ranks take the first one's decisions; `process_group` asks for
    the same without that wrapper. To resume, make the Pruner, then load the model's, the
    optimizer's and the pruner's state.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: RecipeLike,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        *,
        calibration: Iterable[Any] | None = None,
        process_group: Any = None,
    ) -> None:
        check_is_module(model)
        self._model, self._optimizers = unwrapped(model), as_optimizers(optimizer)
        self._selection = select_by_rules(self._model, as_recipe(recipe).prune, self._optimizers)
        self._batches = _batches_for(recipe, self._selection, calibration)
        self._warn_if_idle()
        self._process_group = process_group
        self._seed, self._step = _seed_for(self._selection), 0
        self._loaded_nnz: dict[str, int] | None = None
        self._try_calibration()
        goals = [
            (rule, targets, _sparsity_at(0, rule) or 0.0)
            for rule, targets in self._selection.groups
        ]
        try:
            self._update().prune(goals)
        finally:
            adapt_parents(self._model)
        self._selection.leave_notes()
        self._start_watching()

    @torch._disable_dynamo  # a compiled training step would leave traced patterns in the layers
    def step(self) -> None:
        """Count a training step, and prune or regrow if it is time to."""
        self._check_model_was_loaded()
        step, groups = self._step + 1, self._selection.groups
        goals = [
            (rule, targets, sparsity)
            for rule, targets in groups
            if (sparsity := _sparsity_at(step, rule)) is not None
        ]
        moves = [
            (target, fraction)
            for rule, targets in groups
            if (fraction := _regrowth_at(step, rule))
            for target in targets
            if _is_trained(target)
        ]
        for target in [t for _, targets, _ in goals for t in targets] + [t for t, _ in moves]:
            self._check_can_update(target)
        if goals or moves:
            update = self._update(step)
            self._warn_if_blind(moves, update)
            update.prune(goals)
            for target, fraction in moves:
                update.regrow(target, fraction, self._probes.get(target))
        self._step = step
        self._watch_next_backward()

    def state_dict(self) -> dict[str, Any]:
        """The position in the schedule, as plain data. The patterns are in the model's state."""
        nnz = self._nnz()
        return {"version": _STATE_VERSION, "step": self._step, "seed": self._seed, "nnz": nnz}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where `state_dict` was taken."""
        _check_state(state, self.state_dict())
        self._step, self._seed, self._loaded_nnz = state["step"], state["seed"], dict(state["nnz"])
        self._watch_next_backward()

    def __repr__(self) -> str:
        return f"Pruner(layers={len(self._selection.targets)}, step={self._step})"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_probes"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_watching()

    def _update(self, step: int = 0) -> Update:
        # The model may be wrapped after the Pruner is made.
        group = self._process_group or replica_group(self._model)
        return Update(self._model, self._optimizers, self._batches, self._seed, step, group)

    def _nnz(self) -> dict[str, int]:
        return {target.name: count_of(target.module) for target in self._selection.targets}

    def _try_calibration(self) -> None:
        """Batches that do not fit should fail now, and not hours later at their first use."""
        jobs = [
            job_for(rule, target, 0)
            for rule, targets in self._selection.groups
            if rule.method in CALIBRATED_METHODS and rule.schedule is not None
            for target in targets
        ]
        for job in jobs:
            check_job(job)
        if jobs:
            survey(self._model, jobs, self._batches)

    def _start_watching(self) -> None:
        self._probes: dict[Target, GradientProbe] = {}
        # A probe that outlived its Pruner would gather gradients for ever.
        weakref.finalize(self, _close, self._probes).atexit = False
        self._watch_next_backward()

    def _watch_next_backward(self) -> None:
        _close(self._probes)
        self._probes |= {
            target: GradientProbe(target.module)
            for rule, targets in self._selection.groups
            if rule.regrow and rule.regrow.method == "rigl" and _regrowth_at(self._step + 1, rule)
            for target in targets
            if isinstance(target.module, SparseLinear)
        }

    def _warn_if_idle(self) -> None:
        """Unlike sparsify, a Pruner returns no report that would show this."""
        if self._selection.skipped and not self._selection.targets:
            reason = next(iter(self._selection.skipped.values()))
            warnings.warn(
                f"the Pruner has nothing to prune: every module that the recipe asks for is "
                f"skipped, the first because {reason}. sl.summary(model) lists them.",
                stacklevel=3,
            )

    def _warn_if_blind(self, moves: Sequence[tuple[Target, float]], update: Update) -> None:
        probes = [self._probes[target] for target, _ in moves if target in self._probes]
        if probes and not any(probe.saw_backward for probe in probes):
            warnings.warn(
                f"RigL saw no backward pass before step {update.step} and has no gradient to grow "
                "by. Call pruner.step() once after each optimizer step. Under torch.func and vmap "
                "it cannot see one: use `method: set` there.",
                stacklevel=3,
            )

    def _check_can_update(self, target: Target) -> None:
        if not isinstance(target.module, SparseLayer):
            raise RuntimeError(
                f"expected {target.name!r} to be a sparse layer still, got a "
                f"{type(target.module).__name__}. After sl.densify, make a new Pruner."
            )
        check_can_change(target.module, self._optimizers)

    def _check_model_was_loaded(self) -> None:
        if self._loaded_nnz is None:
            return
        for name, nnz in self._nnz().items():
            if nnz != self._loaded_nnz[name]:
                raise CheckpointError(
                    f"expected {name!r} to have {self._loaded_nnz[name]} weights, as when the "
                    f"pruner's state was saved, got {nnz}. Load the model's state too."
                )
        self._loaded_nnz = None


def _close(probes: dict[Target, GradientProbe]) -> None:
    while probes:
        probes.popitem()[1].close()


def _sparsity_at(step: int, rule: Rule) -> float | None:
    """The sparsity to prune to, if this is one of the rule's pruning steps."""
    plan = rule.schedule
    if plan is None:
        return rule.sparsity if step == 0 else None
    if not schedules.is_pruning_step(step, plan.start, plan.end, plan.every):
        return None
    return schedules.sparsity_at(step, plan.type, plan.start, plan.end, plan.initial, rule.sparsity)


def _regrowth_at(step: int, rule: Rule) -> float:
    plan = rule.regrow
    return 0.0 if plan is None else schedules.regrowth_at(step, plan.fraction, plan.every, plan.end)


def _is_trained(target: Target) -> bool:
    """What grew in a frozen layer would stay zero."""
    return not isinstance(target.module, SparseLayer) or target.module.values.requires_grad


def _adopt_zeros(targets: Sequence[Target], update: Update) -> None:
    def adopt() -> None:
        for target in targets:
            pattern, values = nonzero_entries(target.module)
            update.change(target.module, pattern, values)

    update.decide(targets, adopt)


def _batches_for(
    recipe: RecipeLike | None, selection: Selection, calibration: Iterable[Any] | None
) -> list[Any]:
    for rule, _ in selection.groups:
        if rule.method in CALIBRATED_METHODS:
            if calibration is None:
                raise RecipeError(
                    f"{rule.location}: {rule.method} needs sample inputs. Pass `calibration=`, "
                    "an iterable of batches for the model."
                )
            return as_batches(calibration)
    if calibration is not None and (recipe is None or isinstance(recipe, numbers.Real)):
        warnings.warn(
            "the calibration batches are not used, since the recipe names no method. Write "
            '{"sparsity": ..., "method": "sparsegpt"}, or "wanda".',
            stacklevel=3,
        )
    return []


def _seed_for(selection: Selection) -> int:
    """From torch's generator, which is left alone if the recipe leaves nothing to chance."""
    for rule, _ in selection.groups:
        if rule.method == "random" or (rule.regrow is not None and rule.regrow.method == "set"):
            return int(torch.randint(2**53, (), device="cpu"))
    return 0


def _check_state(state: Any, own: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or state.keys() != own.keys():
        found = (
            f"the keys {list(state)[:6]}" if isinstance(state, Mapping) else type(state).__name__
        )
        raise CheckpointError(f"expected a Pruner's state with the keys {list(own)}, got {found}.")
    if state["version"] != _STATE_VERSION:
        raise CheckpointError(
            f"expected a Pruner's state of version {_STATE_VERSION}, got {state['version']!r}."
        )
    for key in ("step", "seed"):
        if type(state[key]) is not int or state[key] < 0:
            raise CheckpointError(f"expected {key} to be an integer from 0, got {state[key]!r}.")
    saved = state["nnz"] if isinstance(state["nnz"], Mapping) else {}
    if differing := sorted(map(repr, saved.keys() ^ own["nnz"].keys())):
        raise CheckpointError(
            f"expected the state of a Pruner of the same layers, but only one of the two has "
            f"{', '.join(differing[:5])}. Resume with the recipe that the run began with."
        )
