"""Choose each layer's sparsity, after SPDY (Frantar and Alistarh 2022)."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from sparselayers.core.errors import warn
from sparselayers.core.progress import track
from sparselayers.core.validation import nnz_for
from sparselayers.nn.entries import Entries, count_of, entries_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.allocation.budget import Options, cheapest
from sparselayers.pruning.allocation.curves import Curve, check_batches, measure_curves
from sparselayers.pruning.allocation.sensitivity import LEAST_SHARE
from sparselayers.pruning.allocation.speedups import falling, model_speedup, module_savings
from sparselayers.pruning.batches import as_arguments, as_batches, tensors_in
from sparselayers.pruning.methods import Job
from sparselayers.pruning.selection.matching import prunable_kind
from sparselayers.pruning.selection.targets import Target, select_by_rules, unwrapped
from sparselayers.pruning.updates import job_for
from sparselayers.recipe import Recipe, Rule
from sparselayers.recipe.source import under
from sparselayers.recipe.values import as_fraction

DEFAULT_METHOD = "admm"
_LOWEST = 0.2  # a layer that would lose less than this stays dense
_HIGHEST_FOR_SPEED = 0.98
_OPTIONS = 120
_MOST_TRIALS = 5
_IF_BUSY = "If the machine was busy, plan again when it is idle."
_AIM, _LEEWAY = 1.025, 0.025  # a trial is good if it measures up to 5% more than was asked


@dataclass(frozen=True, eq=False)
class Layer:
    """What one rule can name, with all its weights at one sparsity."""

    modules: Mapping[str, nn.Module]  # several only where they share a weight
    targets: Sequence[Target]

    @property
    def name(self) -> str:
        return " = ".join(name or "(the model)" for name in self.modules)

    @property
    def numel(self) -> int:
        return sum(math.prod(target.slot.layout.shape) for target in self.targets)

    def counts_at(self, sparsities: Any) -> list[Any]:
        """Each weight's nnz. A weight that is already sparser stays as it is."""
        shares = 1 - np.asarray(sparsities)
        slots = (target.slot for target in self.targets)
        return [np.round(math.prod(s.layout.shape) * shares).clip(max=count_of(s)) for s in slots]

    def nnz_at(self, sparsities: Any) -> Any:
        return sum(self.counts_at(sparsities))

    def error_at(self, sparsities: Any, curves: Mapping[Slot, Curve]) -> Any:
        pairs = zip(self.targets, self.counts_at(sparsities), strict=True)
        errors = [curves[each.slot].error_at(nnz) for each, nnz in pairs if each.slot in curves]
        return sum(errors, np.zeros_like(sparsities, float))

    def options(self, grid: np.ndarray, costs: np.ndarray, curves: Mapping[Slot, Curve]) -> Options:
        """A layer whose error is unknown can only stay as it is, which is the first option."""
        count = len(grid) if any(target.slot in curves for target in self.targets) else 1
        return Options(costs[:count], self.error_at(grid[:count], curves))


@dataclass(frozen=True)
class Plan:
    """`sparsities` has every layer, with 0 for one that stays as it is."""

    sparsities: Mapping[Layer, float]
    curves: Mapping[Slot, Curve]
    highest: float  # the sparsity up to which the curves reach
    method: str
    speedup: float | None = None  # as measured

    @property
    def recipe(self) -> Recipe:
        return Recipe(prune=_rules(self.sparsities, self.method))

    @property
    def sparsity(self) -> float:
        nnz = sum(layer.nnz_at(each) for layer, each in self.sparsities.items())
        return float(1 - nnz / sum(layer.numel for layer in self.sparsities))


def plan(
    model: nn.Module,
    calibration: Iterable[Any],
    *,
    sparsity: float | None = None,
    speedup: float | None = None,
) -> Recipe:
    """Choose a sparsity for each layer, to reach a goal with the least error in the outputs.

    The model stays as it is: apply the result with `sl.sparsify(model, recipe, calibration=...)`.

    Args:
        model: Any module.
        calibration: Batches of model inputs, as for `sl.sparsify`.
        sparsity: The goal, as the share of weights to remove from all prunable layers together.
        speedup: Or the goal as a speed-up of inference on this machine, on one of the batches.

    Returns:
        A `Recipe` with a rule for each layer, unless the layer is better left dense.

    Raises:
        ValueError: There is not exactly one goal, it is out of reach, or a batch fails.

    Example:
        >>> model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
        >>> batches = torch.randn(4, 32, 16).unbind()
        >>> recipe = sl.plan(model, batches, sparsity=0.7)
        >>> round(sl.sparsify(model, recipe, calibration=batches).sparsity, 2)
        0.7
    """
    return make_plan(model, calibration, sparsity=sparsity, speedup=speedup).recipe


def make_plan(
    model: nn.Module,
    calibration: Iterable[Any],
    *,
    sparsity: float | None = None,
    speedup: float | None = None,
    method: str = DEFAULT_METHOD,
    ignore: Sequence[str] = (),
) -> Plan:
    sparsity = check_goal(sparsity, speedup)
    model, batches = unwrapped(model), as_batches(calibration, model)
    highest = _HIGHEST_FOR_SPEED if sparsity is None else 1 - LEAST_SHARE * (1 - sparsity)
    rule = Rule(ignore=tuple(ignore), sparsity=highest, method=method, location="plan")
    selection = select_by_rules(model, [rule], ())
    if not selection.targets:
        reason = next(iter(selection.skipped.values()), "all are ignored")
        raise ValueError(f"expected layers to plan for, but none can be pruned: {reason}.")
    layers = _layers_of(model, selection.targets)
    if speedup is not None:
        return _for_speedup(model, layers, batches, rule, speedup)
    assert sparsity is not None
    return _for_sparsity(model, layers, batches, rule, sparsity)


def check_goal(sparsity: Any, speedup: Any) -> float | None:
    """The sparsity as a float, if that is the goal."""
    if (sparsity is None) == (speedup is None):
        given = "neither" if speedup is None else "both"
        raise ValueError(
            f"expected a sparsity or a speedup, got {given}. Write sparsity=0.7 or speedup=2."
        )
    if speedup is not None:
        if isinstance(speedup, bool) or not isinstance(speedup, numbers.Real):
            raise TypeError(f"expected a number for speedup, got {speedup!r}. Write speedup=2.")
        if not 1 < float(speedup) < math.inf:
            raise ValueError(f"expected a speedup above 1, got {speedup}. 2 is twice as fast.")
        return None
    with under("sparsity"):
        share = as_fraction(sparsity)
    if share == 0:
        raise ValueError("expected a sparsity above 0, got 0. Write it like 0.7.")
    return share


def _layers_of(model: nn.Module, targets: Sequence[Target]) -> list[Layer]:
    names = {module: name for name, module in model.named_modules()}
    # A rule for attention takes its projection too. Outer modules come last, and so they win.
    layers = filter(prunable_kind, reversed(names))
    outer = {inner: module for module in layers for inner in module.modules()}
    layer_of: dict[nn.Module, Layer] = {}
    for target in targets:
        holders = [outer[slot.module] for slot in (target.slot, *target.tied)]
        known = dict.fromkeys(layer_of[module] for module in holders if module in layer_of)
        holders = [*(module for layer in known for module in layer.modules.values()), *holders]
        own = [*(each for layer in known for each in layer.targets), target]
        layer_of |= dict.fromkeys(holders, Layer({names[each]: each for each in holders}, own))
    return list(dict.fromkeys(layer_of.values()))


def _rules(sparsities: Mapping[Layer, float], method: str) -> tuple[Rule, ...]:
    def pattern(name: str) -> str:  # that matches this name alone; the model's own is empty
        return name if re.fullmatch(r"[\w.-]+", name) else f"re:^{re.escape(name)}$"

    pruned = ((tuple(map(pattern, layer.modules)), s) for layer, s in sparsities.items() if s)
    return tuple(Rule(targets=names, sparsity=each, method=method) for names, each in pruned)


def _for_sparsity(
    model: nn.Module, layers: Sequence[Layer], batches: Sequence[Any], rule: Rule, sparsity: float
) -> Plan:
    numel, present = sum(each.numel for each in layers), sum(each.nnz_at(0) for each in layers)
    budget, grid = nnz_for(numel, sparsity), _grid(min(_LOWEST, sparsity / 2), rule.sparsity)
    if budget >= present:
        raise ValueError(
            f"expected a sparsity above the {1 - present / numel:.1%} that the layers already "
            f"have, got {sparsity:.1%}."
        )
    curves = _curves(model, layers, batches, rule)
    options = [layer.options(grid, layer.nnz_at(grid), curves) for layer in layers]
    if (least := sum(each.costs.min() for each in options)) > budget + len(layers):
        raise ValueError(
            f"a sparsity of {sparsity:.1%} cannot be reached, since some layers' errors are "
            f"unknown. The best is {1 - least / numel:.1%}."
        )
    chosen = dict(zip(layers, grid[cheapest(options, budget)].tolist(), strict=True))
    # The options are steps, so a few weights are left over. The largest layer gets them back.
    over = budget - sum(layer.nnz_at(each) for layer, each in chosen.items())
    largest = max(layers, key=lambda each: each.nnz_at(0) - each.nnz_at(chosen[each]))
    exact = 1 - min(largest.nnz_at(chosen[largest]) + over, largest.nnz_at(0)) / largest.numel
    chosen[largest] = min(round(float(exact), _digits(rule.sparsity) + 1), rule.sparsity)
    return Plan(chosen, curves, rule.sparsity, rule.method)


def _for_speedup(
    model: nn.Module, layers: Sequence[Layer], batches: Sequence[Any], rule: Rule, speedup: float
) -> Plan:
    check_batches(model, dict(enumerate(batches)))
    sizes = [sum(t.numel() for t in tensors_in(as_arguments(model, each))) for each in batches]
    batch = batches[np.argsort(sizes, kind="stable")[len(batches) // 2]]
    grid = _grid(_LOWEST, rule.sparsity)
    by_module = module_savings(model, batch, [m for x in layers for m in x.modules.values()], grid)
    savings = {x: np.sum([by_module[m] for m in x.modules.values()], axis=0) for x in layers}
    for layer, saved in savings.items():  # what a layer seems to gain while unchanged is noise
        saved[layer.nnz_at(grid) == layer.nnz_at(0)] = 0
    fastest = {layer: float(grid[saved.argmax()]) for layer, saved in savings.items()}
    best = model_speedup(model, batch, _rules(fastest, rule.method))
    if best < speedup:
        raise ValueError(
            f"a speedup of {speedup:g} cannot be reached on this machine with batches of this "
            f"size. The best is {math.floor(best * 100) / 100:.2f}, with every layer that gains at "
            f"up to {rule.sparsity:.0%} sparsity. {_IF_BUSY}"
        )
    curves = _curves(model, layers, batches, rule)
    options = [layer.options(grid, -savings[layer], curves) for layer in layers]
    # Layers take other times in the model than alone, so whole copies are timed to steer by.
    aim, trials = _AIM * speedup, list[Plan]()
    shares = {0.0: 1.0, sum(saved.max() for saved in savings.values()): 1 / best}  # of the time
    for _ in track(range(_MOST_TRIALS), "Timing the model"):
        known = sorted(shares)
        wanted = np.interp(-1 / aim, -falling([shares[each] for each in known]), known)
        chosen = dict(zip(layers, grid[cheapest(options, -wanted)].tolist(), strict=True))
        measured = model_speedup(model, batch, _rules(chosen, rule.method))
        trials.append(Plan(chosen, curves, rule.sparsity, rule.method, measured))
        if abs(measured / aim - 1) <= _LEEWAY:
            break
        shares[wanted] = 1 / measured

    def miss(trial: Plan) -> float:
        ratio = math.log((trial.speedup or 1) / speedup)
        return ratio if ratio >= 0 else 2 * _LEEWAY - 3 * ratio  # too slow is worse than too fast

    closest = min(trials, key=miss)
    if (closest.speedup or 1) < speedup * (1 - 2 * _LEEWAY):
        warn(
            f"the plan measures a speedup of {closest.speedup:.2f}, short of {speedup:g}. "
            f"{_IF_BUSY}"
        )
    return closest


def _curves(
    model: nn.Module, layers: Sequence[Layer], batches: Sequence[Any], rule: Rule
) -> dict[Slot, Curve]:
    jobs = [
        job_for(rule, target, max(int(nnz), 1))
        for layer in layers
        for target, nnz in zip(layer.targets, layer.counts_at(rule.sparsity), strict=True)
    ]
    jobs = [job for job in jobs if job.nnz < count_of(job.slot)]
    generator = np.random.default_rng(0)

    def scores(job: Job) -> Entries:
        entries = entries_of(job.slot)
        return replace(entries, values=job.method.scores(job.slot, entries, generator, job.name))

    return measure_curves(model, jobs, batches, scores, "get no rule")


def _grid(lowest: float, highest: float) -> np.ndarray:
    """No pruning, and then round sparsities that each keep about the same share of the last."""
    spread = 1 - np.geomspace(1 - lowest, 1 - highest, _OPTIONS)
    return np.union1d([0.0], spread.round(_digits(highest)))


def _digits(highest: float) -> int:
    return max(3, 1 - math.floor(math.log10(1 - highest)))
