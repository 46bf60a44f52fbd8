"""Each weight's error against its sparsity, from trial prunings and the output's gradients.

SPDY (Frantar and Alistarh 2022) searches for each layer's coefficient in the total error, with many
runs of the whole model. Here one backward pass of a random direction gives them all, in one unit.
For its gradient G and a small change D of a weight, the mean of (G · D)² is the error that D
causes: the KL divergence of the predictions if the output has `logits`, and otherwise its squared
error over its mean square. It is summed row by row. The rows' errors hardly correlate, so each row
is a sample of its own, and few batches suffice.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparselayers.core.errors import listed, warn
from sparselayers.core.indexing import widened
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.positions import gathered, row_indices
from sparselayers.core.progress import track
from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.nn.entries import Entries, count_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.batches import allowing_backward, evaluating, random_subset
from sparselayers.pruning.calibration.analysis import check_finite
from sparselayers.pruning.calibration.gains import random_signs
from sparselayers.pruning.calibration.matrices import prune_matrix
from sparselayers.pruning.calibration.replay import Snapshot
from sparselayers.pruning.calibration.sequential import measure
from sparselayers.pruning.calibration.statistics import InputStats, dense_matrix
from sparselayers.pruning.fidelity.losses import class_divergence, relative_error
from sparselayers.pruning.fidelity.outputs import UnreadableOutput, outputs_of
from sparselayers.pruning.methods import Job

Scorer = Callable[[Job], Entries]
_TRIALS, MOST_BATCHES = 5, 64
_FIRST_TRIAL = 0.3  # the share of its present weights that a layer loses in it
_TINY = 1e-300
_SAMPLED_ROWS, _FEWEST_OF_A_PART = 32, 4
_SAMPLED_WEIGHTS = 2**16  # so short rows, which cost little, are more
# Gets a gradient like the slot's Parameter, and the factor that its squares are to be taken with.
Receiver = Callable[[Tensor, float], None]
_FEWEST_DIRECTIONS = 4
_MASKED_LOGIT = 6e4  # stands for the infinite logit of a class that is ruled out, and fits float16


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
    trials: dict[Slot, _ScoredTrials | _FittedTrials] = {}
    numbers = random_subset(range(len(batches)), MOST_BATCHES)

    def fit(job: Job, inputs: InputStats) -> None:
        trials[job.slot] = _FittedTrials(job, inputs)

    with lasting_tensors(), torch.no_grad():
        if calibrated := [job for job in jobs if job.method.is_calibrated]:
            check_batches(model, {number: batches[number] for number in numbers})
            # Fit and evaluate on different batches: a head gets one row from each example, and
            # would seem to need hardly any weights for the examples that it was fitted to.
            measure(model, calibrated, [batches[number] for number in numbers[::2]], fit)
            numbers = numbers[1::2]
        for job in track([job for job in jobs if job.slot not in trials], "Trying sparsities"):
            trials[job.slot] = _ScoredTrials(job, scores(job))
    for own in (numbers, sorted({*range(len(batches))} - {*numbers})):
        waiting = {slot: each.add for slot, each in trials.items() if not each.errors.any()}
        if waiting and own:
            _probe(model, waiting, {number: batches[number] for number in own})
    curves = {}
    for job in (job for job in jobs if trials[job.slot].errors.any()):
        errors = np.maximum.accumulate(trials[job.slot].errors.numpy(force=True))
        if not np.isfinite(errors).all():
            raise ValueError(
                f"the gradient of {job.name!r} overflowed or is NaN, so its sensitivity is "
                "unknown. Measure it in float32."
            )
        curves[job.slot] = Curve(count_of(job.slot), np.array(_counts_to_try(job)), errors)
    if not curves:
        raise ValueError(
            f"the model's output has no gradient for {jobs[0].name!r} or any other layer to prune, "
            "so their sensitivity is unknown. Give batches that reach them, and a forward that "
            "does not detach them or run them under torch.no_grad()."
        )
    if missed := [repr(job.name) for job in jobs if job.slot not in curves]:
        warn(
            "the model's output for the calibration batches does not change with "
            f"{listed(missed)}, so such layers {otherwise}. Give batches that reach them."
        )
    return curves


def _counts_to_try(job: Job) -> list[int]:
    present, unit = count_of(job.slot), job.unit
    most = 1 - job.nnz / present
    odds = np.exp(np.linspace(_log_odds(min(_FIRST_TRIAL, most / 2)), _log_odds(most), _TRIALS))
    counts = {max(round(present / (1 + each) / unit) * unit, job.nnz) for each in odds}
    return sorted((count for count in counts | {job.nnz} if count < present), reverse=True)


def _log_odds(share: Any) -> Any:
    share = np.clip(share, 1e-12, 1 - 1e-12)
    return np.log(share / (1 - share))


class _ScoredTrials:
    """For a method that only removes weights. All that one trial removes, the next does too."""

    def __init__(self, job: Job, scores: Entries) -> None:
        counts = _counts_to_try(job)
        self._slot, self._pattern = job.slot, scores.pattern
        self._survived = torch.zeros_like(scores.values, dtype=torch.uint8)
        for count in counts:
            self._survived += job.keep(scores, count)
        self.errors = torch.zeros(len(counts), dtype=torch.float64, device="cpu")

    def add(self, gradient: Tensor, factor: float) -> None:
        slot, width = self._slot, len(self.errors) + 1
        products, rows = gradient * slot.parameter.detach(), slot.layout.matrix_shape[0]
        sums = products.new_zeros(rows, width)
        if self._pattern is None:
            matrix = slot.layout.as_matrix(products)
            sums.scatter_add_(1, self._survived.view(matrix.shape).long(), matrix)
        else:
            if not slot.is_sparse:
                products = gathered(self._pattern, slot.layout.as_matrix(products))
            places = row_indices(self._pattern).long() * width + self._survived
            sums.view(-1).index_add_(0, places, products)
        self.errors += factor * sums[:, :-1].cpu().double().cumsum(1).square().sum(0)


class _FittedTrials:
    """For a calibrated method, which runs on a sample of the rows: each is fitted by itself."""

    def __init__(self, job: Job, inputs: InputStats) -> None:
        slot, unit, counts = job.slot, job.unit, _counts_to_try(job)
        self._slot, self._sums = slot, torch.zeros(len(counts), dtype=torch.float64, device="cpu")
        # Where the weight is applied transposed, its rows are inputs and must be fitted together.
        self._rows = _sample(job, is_whole=inputs.use.is_transposed).to(slot.parameter.device)
        weight = dense_matrix(slot)[self._rows]
        present = count_of(slot)
        is_full = present == math.prod(slot.layout.shape)
        sampled = weight.numel() if is_full else int(weight.count_nonzero())
        shares = [min(round(count * sampled / present / unit) * unit, sampled) for count in counts]
        results = (prune_matrix(replace(job, nnz=nnz), inputs, rows=self._rows) for nnz in shares)
        self._changes = torch.stack([pruned - weight for _, pruned in results])
        # Each row's expected saliency, up to a factor.
        gains = 1 if inputs.gains is None else inputs.gains[self._rows].to(weight)
        self._expected = (gains * torch.linalg.vector_norm(weight, dim=1)).cpu().double()
        self._total_saliency = self._sampled_saliency = 0.0

    def add(self, gradient: Tensor, factor: float) -> None:
        """The sample gives the error per saliency (the norm of G × W), which all rows measure."""
        slot, root = self._slot, math.sqrt(factor)
        if slot.is_sparse:
            gradient = SparseMatrix(slot.pattern, gradient).to_dense()
        else:
            gradient = slot.layout.as_matrix(gradient)
        saliency = torch.linalg.vector_norm(gradient * dense_matrix(slot), dim=1)
        saliency = saliency.cpu().double() * root
        effects = (self._changes * gradient[self._rows]).sum(2).cpu().double() * root
        own = saliency[self._rows.cpu()]
        # Else one rare unit, in one batch that the model is unsure of, would outweigh the sample.
        weights = (self._expected / own).masked_fill_(own == 0, 0)
        self._sums += effects.square() @ weights
        self._sampled_saliency += float(own.square() @ weights)
        self._total_saliency += float(saliency.square().sum())

    @property
    def errors(self) -> Tensor:
        if self._sampled_saliency == 0:  # then each trial loses at most what all the weights do
            return torch.full_like(self._sums, self._total_saliency)
        return self._sums * (self._total_saliency / self._sampled_saliency)


def _sample(job: Job, *, is_whole: bool) -> Tensor:
    """Rising rows, equally many of each part, in whole blocks."""
    layout = job.slot.layout
    runs = torch.arange(layout.matrix_shape[0], device="cpu").view(layout.parts, -1, job.n)
    if is_whole:
        return runs.view(-1)
    rows = max(_SAMPLED_ROWS, _SAMPLED_WEIGHTS / layout.matrix_shape[1])
    wanted = math.ceil(max(rows / layout.parts, _FEWEST_OF_A_PART) / job.n)
    order = torch.randperm(runs.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    return runs[:, order[:wanted].sort().values].reshape(-1)


def _probe(
    model: nn.Module, receivers: Mapping[Slot, Receiver], batches: Mapping[int, Any]
) -> None:
    """Give each slot's gradients for the batches to its receiver. The model stays as it is."""
    repeats = math.ceil(_FEWEST_DIRECTIONS / len(batches))

    def take(receive: Receiver, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None  # so that only one is held at a time
        if gradient is not None:
            receive(widened(gradient.to_dense()), 1 / (rows * repeats * len(batches)))

    backward = allowing_backward(model)
    with evaluating(model), Snapshot(model).swapped_in([model]), torch.enable_grad(), backward:
        leaves = [slot.parameter.requires_grad_() for slot in receivers]
        for receive, leaf in zip(receivers.values(), leaves, strict=True):
            leaf.register_post_accumulate_grad_hook(functools.partial(take, receive))
        for number, batch in track(batches.items(), "Measuring sensitivities"):
            outputs, is_logits = _outputs(model, number, batch)
            outputs = [output for output in outputs if output.requires_grad and len(output)]
            rows, generator = sum(map(len, outputs)), torch.Generator().manual_seed(number)
            draw = _along_logits if is_logits else _along_features
            for left in reversed(range(repeats if outputs else 0)):
                directions = [draw(widened(each.detach()), generator).to(each) for each in outputs]
                torch.autograd.backward(outputs, directions, retain_graph=left > 0, inputs=leaves)


def check_batches(model: nn.Module, batches: Mapping[int, Any]) -> None:
    with evaluating(model):
        for number, batch in batches.items():
            _outputs(model, number, batch)


def output_error(model: nn.Module, unpruned: Snapshot, number: int, batch: Any) -> float:
    """The error that the gradients estimate, measured for one batch."""
    with unpruned.swapped_in([model]):
        wanted, is_logits = _outputs(model, number, batch)
    loss = class_divergence if is_logits else relative_error
    pairs = zip(_outputs(model, number, batch)[0], wanted, strict=True)
    return sum(float(loss(a.float(), b.float(), 1)) for a, b in pairs if a.shape == b.shape)


def _outputs(model: nn.Module, number: int, batch: Any) -> tuple[list[Tensor], bool]:
    """The output as matrices with a row for each prediction, and whether they are logits."""
    try:
        outputs = outputs_of(model, number, batch).values()
    except UnreadableOutput as error:
        advice = "Pass the part of the model that computes its scores, as floating-point tensors."
        raise ValueError(f"{error} {advice}") from None
    logits = [rows.clamp_min(-_MASKED_LOGIT) for rows, kind in outputs if kind == "softmax"]
    matrices = logits or [rows for rows, _ in outputs]
    if not all(each.isfinite().all() for each in matrices):
        raise ValueError(f"expected a finite output, but batch {number} gives NaN or infinity.")
    return matrices, bool(logits)


def _along_logits(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Its covariance is half the softmax's Fisher information."""
    probabilities = logits.softmax(1)
    scaled = random_signs(probabilities, generator).mul_((probabilities / 2).sqrt_())
    return scaled.addcmul_(probabilities, scaled.sum(1, keepdim=True), value=-1)


def _along_features(output: Tensor, generator: torch.Generator) -> Tensor:
    return random_signs(output, generator).div_(float(output.square().sum(1).mean().sqrt()) or 1.0)
