"""Carry out one round of pruning or regrowth, alike on every rank."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparselayers.core.indexing import indices_of
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.validation import nnz_for
from sparselayers.integrations.distributed import agree, average_
from sparselayers.nn.base import SparseLayer
from sparselayers.pruning import criteria, distributions, regrowth, structures
from sparselayers.pruning.calibration import Job, prune_calibrated
from sparselayers.pruning.convert import convert_in_place
from sparselayers.pruning.entries import Entries, count_of, entries_of, shape_of
from sparselayers.pruning.gradients import GradientProbe
from sparselayers.pruning.recipe import Rule
from sparselayers.pruning.targets import CALIBRATED_METHODS, Target

_PRUNING, _REGROWTH = range(2)  # separate streams of random numbers


@dataclass(frozen=True)
class Update:
    """The changes of one step. With a process `group`, its first rank decides for all."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    batches: Sequence[Any]
    seed: int
    step: int
    group: Any

    def prune(self, goals: Sequence[tuple[Rule, Sequence[Target], float]]) -> None:
        """Bring each rule's targets to a sparsity. All are sparse layers afterwards."""
        everyone = [target for _, targets, _ in goals for target in targets]
        self.decide(everyone, lambda: self._prune(goals))

    def regrow(self, target: Target, fraction: float, probe: GradientProbe | None) -> None:
        """Move a share of the weights: by the gradient if there is a probe, else at random."""
        layer: Any = target.module
        weight = SparseMatrix(layer.pattern, layer.values.detach())
        count = round(fraction * weight.nnz)
        gradient: Iterable[Tensor] = () if probe is None else probe.chunks()
        if self.group is not None:
            gradient = (average_(chunk, self.group) for chunk in gradient)

        def move() -> None:
            if count == 0:
                return
            if probe is None:
                generator = self._generator(target, _REGROWTH)
                pattern, sources = regrowth.grow_at_random(weight, count, generator)
            else:
                pattern, sources = regrowth.grow_by_gradient(weight, count, gradient)
            self.change(layer, pattern, None, sources)

        if self.group is not None and (count == 0 or not self._decides()):
            for _ in gradient:  # every rank takes part in each average
                pass
        self.decide([target], move)

    def decide(self, targets: Sequence[Target], make_changes: Callable[[], None]) -> None:
        """Let the first rank make its changes, and give the others the result."""
        if self.group is None or not targets:
            make_changes()
            return
        device = next(targets[0].module.parameters()).device
        if self._decides():
            succeeded = False
            try:
                make_changes()
                succeeded = True
            finally:  # the others would wait for ever
                agree(torch.tensor([succeeded]), device, self.group)
        elif not agree(None, device, self.group).item():
            raise RuntimeError("pruning failed on the first rank, whose error says why.")
        for target in targets:
            self._follow_first_rank(target.module)

    def change(
        self,
        module: nn.Module,
        pattern: SparsityPattern,
        values: Tensor | None,
        sources: Tensor | None = None,
    ) -> None:
        if isinstance(module, SparseLayer):
            module._rewire(pattern, values, sources=sources, optimizers=self.optimizers)
        elif values is not None:
            convert_in_place(module, pattern, values, self.optimizers)

    def _prune(self, goals: Sequence[tuple[Rule, Sequence[Target], float]]) -> None:
        jobs, others = [], []
        for rule, targets, sparsity in goals:
            present = [count_of(target.module) for target in targets]
            counts = self._counts(rule, targets, present, sparsity)
            for target, before, nnz in zip(targets, present, counts, strict=True):
                if nnz < before and rule.method in CALIBRATED_METHODS:
                    jobs.append(job_for(rule, target, nnz))
                elif nnz < before or not isinstance(target.module, SparseLayer):
                    others.append((rule, target, nnz))
        # These come first because only running the model shows whether the batches fit it.
        prune_calibrated(
            self.model, jobs, self.batches, lambda job, *result: self.change(job.module, *result)
        )
        for rule, target, nnz in others:
            self._keep_best(rule, target, nnz)

    def _counts(
        self, rule: Rule, targets: Sequence[Target], present: list[int], sparsity: float
    ) -> list[int]:
        structure, shapes = rule.structure, [shape_of(target.module) for target in targets]
        block = (structure.n, structure.m) if structure.kind == "block" else (1, 1)
        if structure.kind == "n:m" and sparsity == rule.sparsity:
            return [_count_at_n_of_m(rule, target) for target in targets]
        if rule.distribution == "global":
            scores = (self._scores(rule, target, entries_of(target.module)) for target in targets)
            return distributions.ranked_together(shapes, present, sparsity, scores, block)
        share = distributions.erk if rule.distribution == "erk" else distributions.uniform
        return share(shapes, present, sparsity, block[0] * block[1])

    def _keep_best(self, rule: Rule, target: Target, nnz: int) -> None:
        entries, structure = entries_of(target.module), rule.structure
        if nnz == len(entries.values):
            kept = torch.arange(nnz, device=entries.values.device)
        else:
            if rule.method != "random" and not (entries.values[0] or entries.values.any()):
                # All would tie, and only the first few outputs would keep any weight.
                warnings.warn(
                    f"{target.name!r} holds only zeros, so the {nnz} weights that it keeps are "
                    "chosen at random. Train it before it is pruned, or list it under `ignore`.",
                    stacklevel=2,
                )
                rule = replace(rule, method="random")
            scores = self._scores(rule, target, entries)
            kept = indices_of(
                structures.keep(scores, nnz, structure.kind, structure.n, structure.m)
            )
        is_sparse = isinstance(target.module, SparseLayer)
        values = None if is_sparse else entries.values.index_select(0, kept)
        self.change(target.module, entries.pattern_of(kept), values, kept)

    def _scores(self, rule: Rule, target: Target, entries: Entries) -> Entries:
        """Calibrated scores do not compare across layers, so `global` shares out by magnitude."""
        if rule.method == "random":
            return criteria.random(entries, self._generator(target, _PRUNING))
        return criteria.magnitude(entries)

    def _generator(self, target: Target, purpose: int) -> np.random.Generator:
        """Random numbers that depend on no history, so that a resumed run draws the same."""
        return np.random.default_rng([self.seed, self.step, target.number, purpose])

    def _decides(self) -> bool:
        return torch.distributed.get_rank(self.group) == 0

    def _follow_first_rank(self, module: nn.Module) -> None:
        device = next(module.parameters()).device
        crow, col, values = (
            agree(getattr(module, key) if self._decides() else None, device, self.group)
            for key in ("crow_indices", "col_indices", "values")
        )
        if not self._decides():
            self.change(module, SparsityPattern(crow, col, shape_of(module)), values)


def job_for(rule: Rule, target: Target, nnz: int) -> Job:
    structure = rule.structure
    return Job(
        target.name, target.module, rule.method, nnz, structure.kind, structure.n, structure.m
    )


def _count_at_n_of_m(rule: Rule, target: Target) -> int:
    entries = entries_of(target.module)
    present = len(entries.values)
    count = structures.count_within_n_of_m(entries, rule.structure.n, rule.structure.m)
    if present >= nnz_for(entries.shape[0] * entries.shape[1], rule.sparsity):
        return count
    if count < present:
        warnings.warn(
            f"{target.name!r} is already sparser than {rule.structure} and is left as it is, "
            "though it does not have that structure.",
            stacklevel=2,
        )
    return present
