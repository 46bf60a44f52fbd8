"""Each weight's error against its sparsity, from trial prunings and the output's gradients.

SPDY (Frantar and Alistarh 2022) searches for each layer's coefficient in the total error, with many
runs of the whole model. Here a backward pass gives them all.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparselayers.core.progress import track
from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.nn.entries import Entries, count_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.allocation.sensitivity.probing import check_batches, probe
from sparselayers.pruning.allocation.sensitivity.trials import FittedTrials, ScoredTrials, Trials
from sparselayers.pruning.calibration.analysis import check_finite
from sparselayers.pruning.calibration.batches import random_subset
from sparselayers.pruning.calibration.sequential import measure
from sparselayers.pruning.methods import Job

Scorer = Callable[[Job], Entries]
_TRIALS, MOST_BATCHES = 5, 64
_FIRST_TRIAL = 0.3  # the share of its present weights that a layer loses in it
_TINY = 1e-300


@dataclass(frozen=True)
class Curve:
    """The errors of a weight that has `present` entries, if only the falling `counts` stay."""

    present: int
    counts: np.ndarray
    errors: np.ndarray

    def error_at(self, nnz: Any) -> Any:
        removed = np.clip(1 - np.asarray(nnz) / self.present, 0, 1)
        tried = 1 - self.counts / self.present
        logs = np.interp(_log_odds(removed), _log_odds(tried), np.log(self.errors + _TINY))
        # The first weights to go are as small as their rank, so their squares sum to a cube.
        return np.exp(logs) * np.minimum(removed / tried[0], 1) ** 3


def measure_curves(
    model: nn.Module, jobs: Sequence[Job], batches: Sequence[Any], scores: Scorer, otherwise: str
) -> dict[Slot, Curve]:
    """The curves down to each job's `nnz`.

    A weight that the output does not depend on has none, and a warning says `otherwise` of it.
    """
    if not jobs:
        return {}
    check_finite(jobs)
    counts = {job.slot: _counts_to_try(job) for job in jobs}
    numbered = dict(enumerate(batches))
    chosen = {number: numbered[number] for number in random_subset(numbered, MOST_BATCHES)}
    with lasting_tensors(), torch.no_grad():
        trials, validation = _fitted(model, jobs, counts, chosen)
        for job in track([job for job in jobs if job.slot not in trials], "Trying sparsities"):
            trials[job.slot] = ScoredTrials(job, counts[job.slot], scores(job))

    def receive(slot: Slot, gradient: Tensor, factor: float) -> None:
        trials[slot].add(gradient, factor)

    for numbers in (validation, sorted(numbered.keys() - validation)):
        waiting = [slot for slot, own in trials.items() if not own.is_reached]
        if waiting and numbers:
            probe(model, waiting, {number: numbered[number] for number in numbers}, receive)
    curves = {}
    for job in (job for job in jobs if trials[job.slot].is_reached):
        errors = np.maximum.accumulate(trials[job.slot].errors().numpy(force=True))
        if not np.isfinite(errors).all():
            raise ValueError(
                f"the gradient of {job.name!r} overflowed or is NaN, so its sensitivity is "
                "unknown. Measure it in float32."
            )
        curves[job.slot] = Curve(count_of(job.slot), np.array(counts[job.slot]), errors)
    if not curves:
        raise ValueError(
            f"the model's output has no gradient for {jobs[0].name!r} or any other layer to prune, "
            "so their sensitivity is unknown. Give batches that reach them, and a forward that "
            "does not detach them or run them under torch.no_grad()."
        )
    if missed := [job.name for job in jobs if job.slot not in curves]:
        others = f" and {len(missed) - 1} more" if len(missed) > 1 else ""
        warnings.warn(
            f"the model's output for the calibration batches does not change with {missed[0]!r}"
            f"{others}, so such layers {otherwise}. Give batches that reach them.",
            stacklevel=2,
        )
    return curves


def _fitted(
    model: nn.Module, jobs: Sequence[Job], counts: dict[Slot, list[int]], batches: dict[int, Any]
) -> tuple[dict[Slot, Trials], list[int]]:
    """The calibrated methods' trials, and the numbers of the batches to evaluate them on."""
    jobs = [job for job in jobs if job.method.is_calibrated]
    if not jobs:
        return {}, list(batches)
    check_batches(model, batches)
    # Fit and evaluate on different batches: a head gets one row from each example, and would seem
    # to need hardly any weights for the examples that it was fitted to.
    with contextlib.closing(measure(model, jobs, list(batches.values())[::2])) as pairs:
        trials: dict[Slot, Trials] = {
            job.slot: FittedTrials(job, counts[job.slot], inputs) for job, inputs in pairs
        }
    return trials, list(batches)[1::2]


def _counts_to_try(job: Job) -> list[int]:
    present, unit = count_of(job.slot), job.unit
    most = 1 - job.nnz / present
    odds = np.exp(np.linspace(_log_odds(min(_FIRST_TRIAL, most / 2)), _log_odds(most), _TRIALS))
    counts = {max(round(present / (1 + each) / unit) * unit, job.nnz) for each in odds}
    return sorted((count for count in counts | {job.nnz} if count < present), reverse=True)


def _log_odds(share: Any) -> Any:
    share = np.clip(share, 1e-12, 1 - 1e-12)
    return np.log(share / (1 - share))
