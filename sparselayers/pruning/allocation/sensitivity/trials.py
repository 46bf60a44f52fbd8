"""Trial prunings of one weight, and the output error that gradients predict for each.

The error of a change D is the mean of (G · D)² over the gradients G. It is summed row by row: the
rows' errors hardly correlate, and each row is then a sample of its own, so few batches suffice.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.positions import positions_of, row_indices
from sparselayers.nn.entries import Entries, count_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.allocation import structures
from sparselayers.pruning.calibration.matrices import prune_matrix
from sparselayers.pruning.calibration.statistics import InputStats
from sparselayers.pruning.methods import Job

_SAMPLED_ROWS, _FEWEST_OF_A_PART = 32, 4
_SAMPLED_WEIGHTS = 2**16  # so short rows, which cost little, are more


class Trials:
    def __init__(self, job: Job, counts: Sequence[int]) -> None:
        self._slot = job.slot
        self._dtype = torch.promote_types(job.slot.parameter.dtype, torch.float32)
        self._sums = torch.zeros(len(counts), dtype=torch.float64, device="cpu")

    def add(self, gradient: Tensor, factor: float) -> None:
        """Count a gradient that is laid out like the slot's Parameter."""
        raise NotImplementedError

    def errors(self) -> Tensor:
        return self._sums

    @property
    def is_reached(self) -> bool:
        return bool(self.errors().any())


class ScoredTrials(Trials):
    """For a method that only removes weights. All that one trial removes, the next does too."""

    def __init__(self, job: Job, counts: Sequence[int], scores: Entries) -> None:
        super().__init__(job, counts)
        shape = (job.structure, job.n, job.m, job.slot.layout.positions)
        self._pattern = scores.pattern
        self._survived = torch.zeros_like(scores.values, dtype=torch.uint8)
        for count in counts:
            self._survived += structures.keep(scores, count, *shape)

    def add(self, gradient: Tensor, factor: float) -> None:
        slot, width, gradient = self._slot, len(self._sums) + 1, gradient.to(self._dtype)
        products, rows = gradient * slot.parameter.detach(), slot.layout.matrix_shape[0]
        sums = products.new_zeros(rows, width)
        if self._pattern is None:
            matrix = slot.layout.as_matrix(products)
            sums.scatter_add_(1, self._survived.view(matrix.shape).long(), matrix)
        else:
            if not slot.is_sparse:
                products = slot.layout.as_matrix(products).take(positions_of(self._pattern))
            places = row_indices(self._pattern).long() * width + self._survived
            sums.view(-1).index_add_(0, places, products)
        self._sums += factor * sums[:, :-1].cumsum(1).cpu().double().square().sum(0)


class FittedTrials(Trials):
    """For a calibrated method, which runs on a sample of the rows: each is fitted by itself."""

    def __init__(self, job: Job, counts: Sequence[int], inputs: InputStats) -> None:
        super().__init__(job, counts)
        slot, unit = job.slot, job.unit
        # Where the weight is applied transposed, its rows are inputs and must be fitted together.
        self._rows = _sample(job, is_whole=inputs.use.is_transposed).to(slot.parameter.device)
        weight = _as_matrix(slot, _stored(slot))[self._rows].to(self._dtype)
        present = count_of(slot)
        is_full = present == math.prod(slot.layout.shape)
        sampled = weight.numel() if is_full else int(weight.count_nonzero())
        shares = [min(round(count * sampled / present / unit) * unit, sampled) for count in counts]
        results = (prune_matrix(replace(job, nnz=nnz), inputs, rows=self._rows) for nnz in shares)
        self._changes = torch.stack([result.weight - weight for result in results])
        # Each row's expected saliency, up to a factor.
        gains = 1 if inputs.gains is None else inputs.gains[self._rows].to(weight)
        self._expected = (gains * torch.linalg.vector_norm(weight, dim=1)).cpu().double()
        self._total_saliency = self._sampled_saliency = 0.0

    def add(self, gradient: Tensor, factor: float) -> None:
        """The sample gives the error per saliency (the norm of G × W), which all rows measure."""
        slot, gradient = self._slot, gradient.to(self._dtype)
        saliency = torch.linalg.vector_norm(_as_matrix(slot, gradient * _stored(slot)), dim=1)
        effects = (self._changes * _as_matrix(slot, gradient)[self._rows]).sum(2)
        saliency, effects = (
            each.cpu().double() * math.sqrt(factor) for each in (saliency, effects)
        )
        own = saliency[self._rows.cpu()]
        # Else one rare unit, in one batch that the model is unsure of, would outweigh the sample.
        weights = (self._expected / own).masked_fill_(own == 0, 0)
        self._sums += effects.square() @ weights
        self._sampled_saliency += float(own.square() @ weights)
        self._total_saliency += float(saliency.square().sum())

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


def _stored(slot: Slot) -> Tensor:
    stored: Tensor = slot.parameter if slot.is_sparse else slot.stock_tensor()
    return stored.detach()


def _as_matrix(slot: Slot, tensor: Tensor) -> Tensor:
    if slot.is_sparse:
        return SparseMatrix(slot.pattern, tensor).to_dense()
    return slot.layout.as_matrix(tensor)
