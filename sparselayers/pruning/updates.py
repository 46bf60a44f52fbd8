"""Carry out one round of pruning or regrowth, alike on every rank."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparselayers.core.collectives import agree, average_, on_first_rank
from sparselayers.core.errors import warn
from sparselayers.core.indexing import indices_of
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import positions_of
from sparselayers.core.validation import nnz_for
from sparselayers.nn.conversion.change import change
from sparselayers.nn.entries import Entries, count_of, entries_of, preferring
from sparselayers.nn.slot import Slot, slots_of, sparse_slots
from sparselayers.pruning.allocation import distributions, structures
from sparselayers.pruning.allocation.sensitivity import share_by_error
from sparselayers.pruning.calibration.reconstruct import write
from sparselayers.pruning.calibration.sequential import prune_sequentially
from sparselayers.pruning.methods import GROWTHS, METHODS, Job, Method
from sparselayers.pruning.methods.random import Random
from sparselayers.pruning.selection.targets import Target
from sparselayers.pruning.training.gradients import GradientProbe
from sparselayers.recipe import Rule
from sparselayers.recipe.rules import SENSITIVITY

_PRUNING, _REGROWTH = range(2)  # separate streams of random numbers
Goal = tuple[Rule, Sequence[Target], float]  # a rule, its targets, and the sparsity to reach


@dataclass(frozen=True)
class Update:
    """The changes of one step. With a process `group`, its first rank decides for all."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    batches: Sequence[Any]
    seed: int
    step: int
    group: Any

    def prune(self, goals: Sequence[Goal]) -> None:
        """Bring each rule's targets to a sparsity. All are sparse layers afterwards."""
        everyone = [target for _, targets, _ in goals for target in targets]
        self.on_first_rank(everyone, lambda: self._prune(goals))
        if self.group is not None and any(rule.uses_calibration for rule, _, _ in goals):
            self._broadcast_vectors(everyone[0].slot.parameter.device)

    def regrow(
        self, rule: Rule, target: Target, fraction: float, probe: GradientProbe | None
    ) -> None:
        assert rule.regrow is not None
        growth, entries = GROWTHS[rule.regrow.method], entries_of(target.slot)
        values, count = entries.values, round(fraction * len(entries.values))
        if keeps_rows(rule, target):
            best = replace(entries, values=values.abs()).row_maxima()
            values, count = preferring(values.abs(), best), min(count, len(values) - len(best))
        weight = SparseMatrix(target.slot.pattern, values)
        gradient: Iterable[Tensor] = () if probe is None else probe.chunks()
        if self.group is not None:
            gradient = (average_(chunk, self.group) for chunk in gradient)

        def move() -> None:
            if count:
                generator = self._generator(target, _REGROWTH)
                pattern, sources = growth.grow(weight, count, generator, gradient)
                self.change(target, pattern, None, sources)

        self.on_first_rank([target], move, gradient)

    def on_first_rank(
        self, targets: Sequence[Target], work: Callable[[], None], shared: Iterable[Any] = ()
    ) -> None:
        """Let the first rank make its changes, and give the others the result."""
        if self.group is None or not targets:
            work()
            return
        on_first_rank(work, shared, targets[0].slot.parameter.device, self.group)
        for target in targets:
            self._copy_from_first_rank(target)

    def change(
        self,
        target: Target,
        pattern: SparsityPattern,
        values: Tensor | None,
        sources: Tensor | None = None,
    ) -> None:
        slot, tied = target.slot, () if target.slot.is_sparse else target.tied
        change(slot, pattern, values, sources=sources, optimizers=self.optimizers, tied=tied)

    def _prune(self, goals: Sequence[Goal]) -> None:
        jobs, others, trainings = [], [], {}
        owners = {each.slot: (rule, each) for rule, targets, _ in goals for each in targets}
        sensitive = [
            ([job_for(rule, target, 0) for target in targets], sparsity)
            for rule, targets, sparsity in goals
            if rule.distribution == SENSITIVITY
        ]

        def scores(job: Job) -> Entries:
            return self._scores(job.method, owners[job.slot][1], entries_of(job.slot))

        measured = share_by_error(self.model, sensitive, self.batches, scores)
        for goal in goals:
            rule, targets, _ = goal
            for target, nnz in zip(targets, self._counts(goal, measured), strict=True):
                shrinks = nnz < count_of(target.slot)
                if shrinks and rule.reconstruct and not target.slot.kind.is_table:
                    trainings[target.slot] = rule.reconstruct
                job = job_for(rule, target, nnz) if shrinks and self.batches else None
                if job and job.method.is_calibrated:
                    jobs.append(job)
                elif shrinks or not target.slot.is_sparse:
                    others.append((rule, target, nnz))

        def apply(job: Job, pattern: SparsityPattern, values: Tensor) -> None:
            rule, target = owners[job.slot]
            if keeps_rows(rule, target):
                pattern, values = _with_every_row(job, pattern, values)
            self.change(target, pattern, values)

        def prune_others() -> None:
            for each in others:
                self._keep_best(*each)

        prune_sequentially(self.model, jobs, self.batches, apply, trainings, prune_others)

    def _counts(self, goal: Goal, measured: dict[Slot, int]) -> list[int]:
        rule, targets, sparsity = goal
        present = [count_of(target.slot) for target in targets]
        least = [_minimum_nnz(rule, target) for target in targets]
        if rule.distribution == SENSITIVITY:
            return distributions.within(least, [measured[each.slot] for each in targets], present)
        structure, shapes = rule.structure, [target.slot.layout.matrix_shape for target in targets]
        block = (structure.n, structure.m) if structure.kind == "block" else (1, 1)
        if structure.kind == "n:m" and sparsity == rule.sparsity:
            return [_count_at_n_of_m(rule, target) for target in targets]
        if rule.distribution == "global":
            method = METHODS[rule.method]
            scores = (self._scores(method, each, entries_of(each.slot)) for each in targets)
            if structure.kind == "block":
                pairs = zip(scores, targets, strict=True)
                scores = (structures.by_position(s, t.slot.layout.positions)[0] for s, t in pairs)
            return distributions.ranked_together(shapes, present, least, sparsity, scores, block)
        share = distributions.erk if rule.distribution == "erk" else distributions.uniform
        return share(shapes, present, least, sparsity, block[0] * block[1])

    def _keep_best(self, rule: Rule, target: Target, nnz: int) -> None:
        entries, method = entries_of(target.slot), METHODS[rule.method]
        if nnz == len(entries.values):
            kept = torch.arange(nnz, device=entries.values.device)
        else:
            if method.goes_by_values and not (entries.values[0] or entries.values.any()):
                # All would tie, and only the first few outputs would keep any weight.
                warn(
                    f"{target.name!r} holds only zeros, so the {nnz} weights that it keeps are "
                    "chosen at random. Train it before it is pruned, or list it under `ignore`."
                )
                method = Random()
            scores = self._scores(method, target, entries)
            structure = rule.structure.kind, rule.structure.n, rule.structure.m
            if keeps_rows(rule, target):
                mask = structures.keep_in_every_row(scores, nnz, *structure)
            else:
                mask = structures.keep(scores, nnz, *structure, target.slot.layout.positions)
            kept = indices_of(mask)
        values = None if target.slot.is_sparse else entries.values.index_select(0, kept)
        self.change(target, entries.pattern_of(kept), values, kept)

    def _scores(self, method: Method, target: Target, entries: Entries) -> Entries:
        scores = method.scores(target.slot, entries, self._generator(target, _PRUNING), target.name)
        return replace(entries, values=scores)

    def _generator(self, target: Target, purpose: int) -> np.random.Generator:
        """Random numbers that depend on no history, so that a resumed run draws the same."""
        stream = purpose + 2 * slots_of(target.module).index(target.slot)
        return np.random.default_rng([self.seed, self.step, target.number, stream])

    def _broadcast_vectors(self, device: torch.device) -> None:
        """Give every rank the first one's biases and norms, which it may have fitted too."""
        if not agree(torch.tensor([bool(self.batches)]), device, self.group).item():
            return
        values = {id(slot.parameter) for _, slot in sparse_slots(self.model)}
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            if tensor.dim() == 1 and tensor.is_floating_point() and id(tensor) not in values:
                write(tensor, agree(tensor, tensor.device, self.group))

    def _copy_from_first_rank(self, target: Target) -> None:
        slot, is_first = target.slot, torch.distributed.get_rank(self.group) == 0
        own = [getattr(slot.module, key) for key in slot.sparse.keys] if is_first else [None] * 3
        values, crow, col = (agree(tensor, slot.parameter.device, self.group) for tensor in own)
        if not is_first:
            self.change(target, SparsityPattern(crow, col, slot.layout.matrix_shape), values)


def job_for(rule: Rule, target: Target, nnz: int) -> Job:
    """How to prune a target to `nnz` weights, given that there is calibration data."""
    holders, is_gradual = (target.slot, *target.tied), rule.schedule is not None
    method = METHODS[rule.method].with_data(holders, is_gradual=is_gradual)
    return Job(target.name, target.slot, method, nnz, *astuple(rule.structure))


def keeps_rows(rule: Rule, target: Target) -> bool:
    """Whether each row must keep a weight: an id whose row is empty could never be learned."""
    return rule.keep_rows and target.holds_table


def _minimum_nnz(rule: Rule, target: Target) -> int:
    """How many weights it takes to leave one, or a block, in each row that has any."""
    if not keeps_rows(rule, target):
        return 0
    rows, width = target.slot.layout.matrix_shape[0], rule.structure.m
    if (pattern := entries_of(target.slot).pattern) is not None:
        rows = int(pattern.crow_indices.diff().count_nonzero())
    return rows * (width if rule.structure.kind == "block" else 1)


def _with_every_row(
    job: Job, pattern: SparsityPattern, values: Tensor
) -> tuple[SparsityPattern, Tensor]:
    """Give each row that a method emptied its largest weight back, in place of the smallest."""
    old = entries_of(job.slot)
    chosen = torch.searchsorted(old.positions(), positions_of(pattern))
    sizes = old.values.abs().float()
    scores = (sizes - 2 * sizes.max()).index_copy_(0, chosen, values.abs().float())
    ranked = replace(old, values=scores)
    kept = indices_of(structures.keep_in_every_row(ranked, job.nnz, job.structure, job.n, job.m))
    return old.pattern_of(kept), old.values.index_copy(0, chosen, values)[kept]


def _count_at_n_of_m(rule: Rule, target: Target) -> int:
    entries, _ = structures.by_position(entries_of(target.slot), target.slot.layout.positions)
    present = len(entries.values)
    count = structures.count_within_n_of_m(entries, rule.structure.n, rule.structure.m)
    if present >= nnz_for(entries.shape[0] * entries.shape[1], rule.sparsity):
        return count
    if count < present:
        warn(
            f"{target.name!r} is already sparser than {rule.structure} and is left as it is, "
            "though it does not have that structure."
        )
    return present
