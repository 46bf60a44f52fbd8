"""Prune a model step by step while it trains."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparselayers.core.errors import CheckpointError, RecipeError, warn
from sparselayers.core.torch_compat import uncompiled
from sparselayers.nn.conversion.change import check_can_change
from sparselayers.nn.conversion.events import replica_group
from sparselayers.nn.conversion.optimizer_state import as_optimizers, gradient_watchers, references
from sparselayers.nn.entries import count_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.allocation.curves import check_batches
from sparselayers.pruning.allocation.depth import blocks_removed
from sparselayers.pruning.batches import as_batches
from sparselayers.pruning.calibration.analysis import analysed
from sparselayers.pruning.methods import GROWTHS, METHODS
from sparselayers.pruning.one_shot import batches_for, check_trains, convert, seed_for
from sparselayers.pruning.report import warn_if_larger
from sparselayers.pruning.selection.masks import read_masks
from sparselayers.pruning.selection.targets import Selection, Target, select_by_rules, unwrapped
from sparselayers.pruning.training.gradients import GradientProbe, ScoreUpdater
from sparselayers.pruning.training.resuming import ResumeGuard
from sparselayers.pruning.updates import Update, job_for, keeps_rows
from sparselayers.recipe import RecipeLike, Rule, as_recipe
from sparselayers.recipe.rules import AUTO, SENSITIVITY, shares_in

_STATE_VERSION = 2
# The tensors whose size is the nnz, by the names that torch.compile gives its inputs.
_NNZ_SOURCES = r",.*(\._col|_(parameters|buffers)\W+(\w+_)?(values|col_indices)'\])$"
_OLD_RUN = "It is from sparselayers 0.1, whose defaults differ: add `version: 1` to the recipe."


class Pruner:
    """Follows a recipe's schedules while a model trains. Call `step` after each optimizer step.

    Blocks are removed and layers converted at once. To resume, make the Pruner, then load the
    model's, the optimizer's and the pruner's state.

    Args:
        model: Any module. Under DistributedDataParallel all ranks take the first one's decisions.
        recipe: As for `sparsify`, with a `schedule` or `regrow` in steps. None with `masks` alone.
        optimizer: The model's, a list of several, or None. It and its schedulers stay valid.
        calibration: Batches of model inputs, for the methods that use them at each update.
        process_group: Ranks that are to take the first one's decisions without that wrapper.
        masks: By name, a pattern, a sparse matrix or True where a weight stays. Applied first.

    Raises:
        RecipeError: The recipe is invalid, matches nothing, or needs calibration data.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 32))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> pruner = sl.Pruner(model, {"sparsity": 0.75, "schedule": {"end": 4}}, optimizer)
        >>> for _ in range(4):
        ...     model(torch.randn(8, 64)).square().mean().backward()
        ...     optimizer.step()
        ...     pruner.step()
        ...     optimizer.zero_grad()
        >>> sl.summary(model).sparsity
        0.75
    """

    # The methods' state that was loaded. It waits for the model's, which may be loaded later.
    _loaded_states: Mapping[str, Any] | None = None

    def __init__(
        self,
        model: nn.Module,
        recipe: RecipeLike | None,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        *,
        calibration: Iterable[Any] | None = None,
        process_group: Any = None,
        masks: Mapping[str, Any] | None = None,
    ) -> None:
        self._model, self._optimizers = unwrapped(model), as_optimizers(optimizer)
        written: Any = {} if recipe is None and masks is not None else recipe
        _check_has_no_shares((given := as_recipe(written)).prune)
        has_depth, batches = given.depth is not None, None
        if has_depth and calibration is not None:
            calibration = batches = as_batches(calibration, self._model)
        self._process_group, self._step = process_group, 0
        self._loaded_nnz: dict[str, int] | None = None
        with blocks_removed(self._model, given, batches):
            checked_masks = read_masks(self._model, masks, self._optimizers)
            self._selection = select_by_rules(self._model, given.prune, self._optimizers)
            check_trains(self._selection, has_steps=True)
            self._batches = batches_for(self._model, self._selection, calibration)
            self._warn_if_unused(has_data=calibration is not None and not has_depth)
            self._seed = seed_for(self._selection)
            self._check_calibration()
            groups = self._selection.groups
            goals = [(rule, targets, rule.sparsity_at(0) or 0.0) for rule, targets in groups]
            convert(self._update(), self._selection, checked_masks, goals)
        self._set_method_states({})
        self._start_watching()
        warn_if_larger(self._model, {t.slot: rule.sparsity for rule, t in self._selection.pairs})

    @uncompiled  # a compiled training step would leave traced patterns in the layers
    def step(self) -> None:
        """Count a training step, and prune or regrow if it is time to."""
        self._check_model_was_loaded()
        self._guard.check_untouched()
        step, goals, moves = self._step + 1, [], []
        for rule, targets in self._selection.groups:
            if (sparsity := rule.sparsity_at(step)) is not None:
                goals.append((rule, targets, sparsity))
            if fraction := rule.regrowth_at(step):  # what grew in a frozen layer would stay zero
                moves += [(t, rule, fraction) for t in targets if t.slot.parameter.requires_grad]
        for target in [t for _, targets, _ in goals for t in targets] + [t for t, *_ in moves]:
            self._check_can_update(target)
        for target in self._selection.targets:
            _check_copies(target.name, target.slot, is_updating=bool(goals or moves))
        self._scores.finish()
        probes = [self._probes[target] for target, *_ in moves if target in self._probes]
        if probes and not any(probe.saw_backward for probe in probes):
            warn(
                f"RigL saw no backward pass before step {step} and has no gradient to grow "
                "by. Call pruner.step() once after each optimizer step. Under torch.func and vmap "
                "it cannot see one: use `method: set` there."
            )
        if goals or moves:
            update = self._update(step)
            update.prune(goals)
            for target, rule, fraction in moves:
                update.regrow(rule, target, fraction, self._probes.get(target))
        self._step = step
        self._guard.note_step(step)
        for rule, targets, _ in goals:
            for target in targets if rule.schedule and step == rule.schedule.end else ():
                target.slot.sparse.state = {}  # no longer needed, and as large as the values
        self._prepare_next_step()

    def state_dict(self) -> dict[str, Any]:
        """The position in the schedule, and the methods' state. The model has the patterns."""
        nnz = self._nnz()
        state = {"version": _STATE_VERSION, "step": self._step, "seed": self._seed, "nnz": nnz}
        sparse = (target for target in self._selection.targets if target.slot.is_sparse)
        own = {t.name: dict(t.slot.sparse.state) for t in sparse if t.slot.sparse.state}
        methods = own if self._loaded_states is None else self._loaded_states
        return {**state, "methods": methods} if methods else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where `state_dict` was taken. Another run's raises `CheckpointError`."""
        _check_state(state, self._nnz())
        pairs = self._selection.pairs if state["version"] == 1 else ()
        if any((rule.method == AUTO and self._batches) or keeps_rows(rule, t) for rule, t in pairs):
            raise CheckpointError(f"this run would go on otherwise than it began. {_OLD_RUN}")
        self._step, self._seed, self._loaded_nnz = state["step"], state["seed"], dict(state["nnz"])
        self._loaded_states = copy.deepcopy(state.get("methods", {}))
        self._guard.is_at_start = False
        self._prepare_next_step()

    def __repr__(self) -> str:
        return f"Pruner(layers={len(self._selection.targets)}, step={self._step})"

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("_probes", "_scores", "_guard", "_until_next_step")
        state = {key: value for key, value in vars(self).items() if key not in rebuilt}
        groups = self._selection.groups
        plain = [(rule.as_data(), [each.as_data() for each in targets]) for rule, targets in groups]
        return state | {"_selection": plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(plain := state["_selection"], list):  # older pickles hold the object
            groups = [(Rule(**rule), [*map(Target.from_data, targets)]) for rule, targets in plain]
            self._selection = Selection(groups)
        self._start_watching()
        self._guard.is_at_start = False

    def _update(self, step: int = 0) -> Update:
        # The model may be wrapped after the Pruner is made.
        group = self._process_group or replica_group(self._model)
        return Update(self._model, self._optimizers, self._batches, self._seed, step, group)

    def _nnz(self) -> dict[str, int]:
        return {target.name: count_of(target.slot) for target in self._selection.targets}

    def _check_calibration(self) -> None:
        """Batches that do not fit should fail now, and not hours later at their first use."""
        later = [(rule, target) for rule, target in self._selection.pairs if rule.schedule]
        jobs = [job_for(rule, t, 0) for rule, t in later if self._batches and rule.uses_calibration]
        if jobs := [job for job in jobs if not job.slot.kind.is_table]:
            with analysed(self._model, jobs, self._batches):
                pass
        if any(rule.distribution == SENSITIVITY for rule, _ in later):
            check_batches(self._model, dict(enumerate(self._batches)))

    def _start_watching(self) -> None:
        self._guard = ResumeGuard(self._selection, self._optimizers)
        self._until_next_step = contextlib.ExitStack()
        # A probe that outlived its Pruner would gather gradients for ever.
        weakref.finalize(self, self._until_next_step.close).atexit = False
        self._prepare_next_step()

    def _prepare_next_step(self) -> None:
        self._until_next_step.close()
        self._probes: dict[Target, GradientProbe] = {}
        learning, is_shrinking = [], False
        for rule, targets in self._selection.groups:
            method, slots = METHODS[rule.method], (target.slot for target in targets)
            if rule.schedule and self._step < rule.schedule.end:
                is_shrinking = True
                if method.needs_training:
                    learning += [(method, slot) for slot in slots if slot.parameter.requires_grad]
            growth = rule.regrow and GROWTHS[rule.regrow.method]
            if growth and growth.needs_gradient and rule.regrowth_at(self._step + 1):
                for target in (each for each in targets if each.slot.is_sparse):
                    self._probes[target] = GradientProbe(target.slot)
                    self._until_next_step.callback(self._probes[target].close)
        self._scores = ScoreUpdater(learning)
        (gradient_watchers.add if learning else gradient_watchers.discard)(self)
        if is_shrinking and self._step:
            self._until_next_step.enter_context(_compiling_for_any_nnz())

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._loaded_states is not None and self._nnz() == self._loaded_nnz:
            self._check_model_was_loaded()
        self._scores.before_step(optimizer)

    def _warn_if_unused(self, *, has_data: bool) -> None:
        """Warn of no targets, or of unused data. A Pruner returns no report that would show it."""
        if self._selection.skipped and not self._selection.targets:
            reason = next(iter(self._selection.skipped.values()))
            warn(
                f"the Pruner has nothing to prune: every module that the recipe asks for is "
                f"skipped, the first because {reason}. sl.summary(model) lists them."
            )
        elif has_data and not self._batches:
            warn(
                "the Pruner has no use for `calibration`, since its rules name methods that need "
                "no data. Remove it, or leave `method` out of a recipe of version 2."
            )

    def _check_can_update(self, target: Target) -> None:
        if not target.slot.converted:
            raise RuntimeError(
                f"expected {target.name!r} to be a sparse layer still, got a "
                f"{type(target.module).__name__}. After sl.densify, make a new Pruner."
            )
        check_can_change(target.slot, self._optimizers)

    def _check_model_was_loaded(self) -> None:
        if self._loaded_nnz is None:
            return
        for name, nnz in self._nnz().items():
            if nnz != self._loaded_nnz[name]:
                raise CheckpointError(
                    f"expected {name!r} to have {self._loaded_nnz[name]} weights, as when the "
                    f"pruner's state was saved, got {nnz}. Load the model's state too."
                )
        self._set_method_states(self._loaded_states or {})
        self._loaded_nnz = self._loaded_states = None

    def _set_method_states(self, states: Mapping[str, Any]) -> None:
        for target in self._selection.targets:
            device, saved = target.slot.parameter.device, states.get(target.name, {})
            if target.slot.is_sparse:
                target.slot.sparse.state = {key: each.to(device) for key, each in saved.items()}


@contextlib.contextmanager
def _compiling_for_any_nnz() -> Iterator[None]:
    """torch.compile fixes the sizes of parameters, and stays eager after eight compilations."""
    config = torch.compiler.config
    config.dynamic_sources += _NNZ_SOURCES
    try:
        yield
    finally:  # not the earlier value, since several Pruners may end in any order
        config.dynamic_sources = config.dynamic_sources.replace(_NNZ_SOURCES, "", 1)


def _check_copies(label: str, slot: Slot, *, is_updating: bool) -> None:
    """Raise if a `deepcopy` that the user's own loop averages into misses, or will miss, a pattern.

    It is known by values that changed since the last call, with no training or load to explain it.
    That is too little to change its pattern on, since it might be a snapshot that is worked on.
    """
    for module in slot.sparse.copies or () if slot.is_sparse else ():
        own = Slot(module, slot.name)
        if not own.is_sparse or own.sparse.followed or (values := own.parameter).is_meta:
            continue
        sample = values.detach()[:: len(values) // 256 + 1].nan_to_num()
        form = own.sparse.replacements, values.shape, values.dtype, values.device
        before, own.sparse.last_seen = own.sparse.last_seen, (form, sample)
        is_written = before and before[0] == form and not torch.equal(before[1], sample)
        is_averaged = is_written and values.grad is None and id(values) not in references()
        if is_averaged and (is_updating or own.pattern != slot.pattern):
            raise RuntimeError(
                f"a deepcopy of {label!r} is being written to, as a moving average is, and would "
                "mix unrelated weights, since it does not follow new patterns. Use "
                "sl.MovingAverage or torch's AveragedModel, or copy once the patterns are final."
            )


def _check_has_no_shares(rules: Iterable[Rule]) -> None:
    for rule in rules:
        for key, share in (shares_in(rule.schedule) | shares_in(rule.regrow)).items():
            raise RecipeError(
                f"{rule.location}: `{key}: {share}` is a share of the run, whose length a Pruner "
                "does not know. Give it recipe.for_run(steps) of a sl.Recipe, or write a step."
            )


def _check_state(state: Any, nnz: Mapping[str, int]) -> None:
    own = ["version", "step", "seed", "nnz"]
    if not isinstance(state, Mapping) or state.keys() - {"methods"} != set(own):
        got = f"the keys {list(state)[:6]}" if isinstance(state, Mapping) else type(state).__name__
        raise CheckpointError(f"expected a Pruner's state with the keys {own}, got {got}.")
    if state["version"] not in (1, _STATE_VERSION):
        raise CheckpointError(
            f"expected a Pruner's state of version 1 or 2, got {state['version']!r}."
        )
    for key in ("step", "seed"):
        if type(state[key]) is not int or state[key] < 0:
            raise CheckpointError(f"expected {key} to be an integer from 0, got {state[key]!r}.")
    saved = state["nnz"] if isinstance(state["nnz"], Mapping) else {}
    if differing := sorted(map(repr, saved.keys() ^ nnz.keys())):
        fix = _OLD_RUN if state["version"] == 1 else "Resume with the recipe that it began with."
        raise CheckpointError(
            f"expected the state of a Pruner of the same layers, but only one of the two has "
            f"{', '.join(differing[:5])}. {fix}"
        )
    for name, tensors in state.get("methods", {}).items():
        shapes = [(), (saved.get(name),)]
        if not all(isinstance(each, Tensor) and each.shape in shapes for each in tensors.values()):
            raise CheckpointError(f"expected the method's state of {name!r} to fit its weights.")
