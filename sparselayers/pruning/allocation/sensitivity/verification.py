"""The true output error of pruning all layers at once, which their curves only estimate."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from sparselayers.core.indexing import indices_of
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import positions_of
from sparselayers.nn.entries import entries_of
from sparselayers.pruning.allocation import structures
from sparselayers.pruning.allocation.sensitivity.curves import MOST_BATCHES, Scorer
from sparselayers.pruning.allocation.sensitivity.probing import output_error
from sparselayers.pruning.calibration import prune_calibrated
from sparselayers.pruning.calibration.batches import evaluating
from sparselayers.pruning.calibration.sampling import drawn
from sparselayers.pruning.calibration.snapshot import Snapshot
from sparselayers.pruning.methods import Job

_JUDGING_BATCHES = 8


def error_after(
    model: nn.Module, jobs: Sequence[Job], batches: Sequence[Any], scores: Scorer
) -> float:
    """Prune a snapshot of the model on half of the batches, and judge it on others."""
    numbers = drawn(range(len(batches)), MOST_BATCHES)
    fitting, judges = numbers[::2], numbers[1::2][:_JUDGING_BATCHES] or numbers

    def prune_by_scores() -> None:
        for job in (job for job in jobs if not job.method.is_calibrated):
            entries = entries_of(job.slot)
            structure = (job.structure, job.n, job.m, job.slot.layout.positions)
            kept = indices_of(structures.keep(scores(job), job.nnz, *structure))
            _zero_the_rest(job, entries.pattern_of(kept), entries.values[kept])

    calibrated = [job for job in jobs if job.method.is_calibrated]
    with evaluating(model), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they come again when the model itself is pruned
        unpruned, samples = Snapshot(model), [batches[number] for number in fitting]
        with Snapshot(model).swapped_in([model]):
            prune_calibrated(model, calibrated, samples, _zero_the_rest, None, prune_by_scores)
            return sum(output_error(model, unpruned, n, batches[n]) for n in judges)


def _zero_the_rest(job: Job, pattern: SparsityPattern, values: Tensor) -> None:
    """A snapshot's Parameter is its own, but its memory and the layer's pattern are the model's."""
    slot, matrix = job.slot, SparseMatrix(pattern, values).to_dense()
    if slot.is_sparse:
        slot.parameter.data = matrix.take(positions_of(slot.pattern))
    else:
        slot.parameter.data = slot.layout.as_stock(matrix).contiguous()
