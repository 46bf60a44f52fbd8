"""`distribution: sensitivity`: share a rule's weights so that the output changes least."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from sparselayers.core.indexing import indices_of
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import gathered
from sparselayers.core.validation import nnz_for
from sparselayers.nn.entries import count_of, entries_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.allocation import curves as measuring
from sparselayers.pruning.allocation.budget import Options, cheapest
from sparselayers.pruning.allocation.curves import Curve, Scorer
from sparselayers.pruning.batches import evaluating, random_subset
from sparselayers.pruning.calibration.replay import Snapshot
from sparselayers.pruning.calibration.sequential import prune_sequentially
from sparselayers.pruning.methods import Job

# A layer keeps at least this much of its uniform share, since the estimates are for small errors.
LEAST_SHARE = 0.1
_OPTIONS, _VALIDATION_BATCHES = 200, 8


def share_by_error(
    model: nn.Module,
    rules: Sequence[tuple[Sequence[Job], float]],
    batches: Sequence[Any],
    scores: Scorer,
) -> dict[Slot, int]:
    """The nnz of each rule's weights at the rule's sparsity. One measurement serves all rules."""
    counts = {job.slot: count_of(job.slot) for jobs, _ in rules for job in jobs}
    even, due = dict(counts), []
    for jobs, sparsity in rules:
        if (total := _budget(jobs, sparsity)) < sum(counts[job.slot] for job in jobs):
            due.append(([_at_its_least(job, sparsity) for job in jobs], total, sparsity))
    everyone = [job for jobs, *_ in due for job in jobs if job.nnz < counts[job.slot]]
    otherwise = "get the rule's own sparsity"
    curves = measuring.measure_curves(model, everyone, batches, scores, otherwise)
    for jobs, total, sparsity in due:
        for job in jobs:
            if job.slot not in curves:
                counts[job.slot] = even[job.slot] = min(counts[job.slot], _budget([job], sparsity))
                total -= counts[job.slot]
        measured = [job for job in jobs if job.slot in curves]
        shares = _shares(measured, [curves[job.slot] for job in measured], total)
        counts.update(zip((job.slot for job in measured), shares, strict=True))
        even.update(_even_shares(measured, total))
    error_with = functools.partial(_error_after, model, everyone, batches, scores)
    # A curve holds for small errors of one layer, and knows nothing of what the next one repairs.
    return counts if counts == even else min(counts, even, key=error_with)


def _shares(jobs: Sequence[Job], curves: Sequence[Curve], total: int) -> list[int]:
    options = []
    for job, curve in zip(jobs, curves, strict=True):
        spread = np.geomspace(job.nnz, curve.present, _OPTIONS) / job.unit
        nnz = np.union1d(spread.round() * job.unit, [curve.present])
        nnz = nnz[nnz <= curve.present]
        options.append(Options(nnz, curve.error_at(nnz)))
    shares = [int(own.costs[at]) for own, at in zip(options, cheapest(options, total), strict=True)]
    # The options are steps, so a few weights are left over. They go where they help most.
    gains = [c.error_at(nnz + 1) - c.error_at(nnz) for c, nnz in zip(curves, shares, strict=True)]
    over = max(total - sum(shares), 0)
    for number in np.argsort(gains, kind="stable"):
        added = min(over, curves[number].present - shares[number])
        shares[number], over = shares[number] + added, over - added
    return shares


def _even_shares(jobs: Sequence[Job], total: int) -> dict[Slot, int]:
    """One sparsity for all, except that a layer which is already sparser leaves more to others."""
    sizes = {job.slot: math.prod(job.slot.layout.shape) for job in jobs}
    shares, left = {}, sum(sizes.values())
    for job in sorted(jobs, key=lambda each: count_of(each.slot) / sizes[each.slot]):
        share = round(total * sizes[job.slot] / left / job.unit) * job.unit
        shares[job.slot] = min(max(share, 0), count_of(job.slot))
        total, left = total - shares[job.slot], left - sizes[job.slot]
    return shares


def _budget(jobs: Sequence[Job], sparsity: float) -> int:
    unit, numel = jobs[0].unit, sum(math.prod(job.slot.layout.shape) for job in jobs)
    return nnz_for(numel // unit, sparsity) * unit


def _at_its_least(job: Job, sparsity: float) -> Job:
    units = int(LEAST_SHARE * _budget([job], sparsity) / job.unit)
    return replace(job, nnz=job.unit * max(1, units))


def _error_after(
    model: nn.Module, jobs: list[Job], batches: Sequence[Any], scores: Scorer, nnz: dict[Slot, int]
) -> float:
    """The true output error at these counts: prune a snapshot on some batches, and run others."""
    jobs = [replace(job, nnz=nnz[job.slot]) for job in jobs if nnz[job.slot] < count_of(job.slot)]
    numbers = random_subset(range(len(batches)), measuring.MOST_BATCHES)
    fitting = [batches[number] for number in numbers[::2]]
    validation = numbers[1::2][:_VALIDATION_BATCHES] or numbers
    calibrated = [job for job in jobs if job.method.is_calibrated]

    def prune_others() -> None:
        for job in (job for job in jobs if not job.method.is_calibrated):
            entries, kept = entries_of(job.slot), indices_of(job.keep(scores(job), job.nnz))
            _zero_the_rest(job, entries.pattern_of(kept), entries.values[kept])

    with evaluating(model), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they come again when the model itself is pruned
        unpruned = Snapshot(model)
        with Snapshot(model).swapped_in([model]):
            prune_sequentially(model, calibrated, fitting, _zero_the_rest, {}, prune_others)
            return sum(measuring.output_error(model, unpruned, n, batches[n]) for n in validation)


def _zero_the_rest(job: Job, pattern: SparsityPattern, values: Tensor) -> None:
    """A snapshot's Parameter is its own, but its memory and the layer's pattern are the model's."""
    slot, matrix = job.slot, SparseMatrix(pattern, values).to_dense()
    if slot.is_sparse:
        slot.parameter.data = gathered(slot.pattern, matrix)
    else:
        slot.parameter.data = slot.layout.as_stock(matrix).contiguous()
