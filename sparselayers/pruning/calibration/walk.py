"""Prune a model block by block, each on the inputs that the pruned blocks before it give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import pattern_of_mask
from sparselayers.core.progress import track
from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.nn.entries import entries_of
from sparselayers.pruning.calibration.batches import as_batches
from sparselayers.pruning.calibration.gather import Gatherer
from sparselayers.pruning.calibration.survey import survey
from sparselayers.pruning.methods import Job
from sparselayers.pruning.moments import Moments, full_precision

Apply = Callable[[Job, SparsityPattern, Tensor], object]


def prune_calibrated(model: nn.Module, jobs: Sequence[Job], batches: Any, apply: Apply) -> None:
    """Call `apply(job, pattern, values)` for each job, in the order in which the layers run.

    `apply` makes the change. Bad jobs and bad batches raise before its first call.
    """
    if not jobs:
        return
    batches = as_batches(batches)
    plan = survey(model, jobs, batches)
    gatherer = Gatherer(model, batches, plan.calls)
    for block in track(plan.blocks, "Pruning blocks"):
        groups: dict[tuple[int, ...], list[Job]] = {}  # layers with one input share its moments
        for job in block.jobs:
            groups.setdefault(plan.inputs[job.slot], []).append(job)
        with lasting_tensors():
            moments = {group[0].slot: _empty_moments(group) for group in groups.values()}
        gatherer.gather(moments, block.stack)
        for group in groups.values():
            _prune_group(group, moments.pop(group[0].slot), apply)


def _empty_moments(group: list[Job]) -> Moments:
    slot, is_full = group[0].slot, any(job.method.needs_hessian for job in group)
    return Moments(slot.layout.matrix_shape[1], is_full, slot.parameter)


def _prune_group(group: list[Job], moments: Moments, apply: Apply) -> None:
    if not moments.squared_norms().isfinite().all():
        raise ValueError(
            f"the inputs of {group[0].name!r} overflowed during calibration. The layers before it "
            "have been pruned; reload the model and calibrate it in a wider dtype."
        )
    for job in group:
        with lasting_tensors(), torch.no_grad(), full_precision(moments.squared_norms().device):
            weight, present = _weight_and_presence(job)
            if job.nnz in (0, int(present.sum())):
                kept = present if job.nnz else torch.zeros_like(present)
            else:
                kept, weight = job.method.prune(weight, present, moments, job)
            dtype = job.slot.parameter.dtype
            # An adjusted weight can outgrow half precision.
            values = weight[kept].clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
            pattern = pattern_of_mask(kept)
        apply(job, pattern, values)


def _weight_and_presence(job: Job) -> tuple[Tensor, Tensor]:
    """The (out, in) weight in at least single precision, and which entries may be kept."""
    entries = entries_of(job.slot)
    values = entries.values.to(torch.promote_types(entries.values.dtype, torch.float32))
    if entries.pattern is None:
        # Zeros stay zeros, unless the count or a structure may need their positions.
        weight = values.view(entries.shape)
        present = weight != 0
        is_enough = job.structure == "unstructured" and present.sum() >= job.nnz
        return weight, present if is_enough else torch.ones_like(present)
    weight, positions = values.new_zeros(entries.shape), entries.positions()
    present = torch.zeros_like(weight, dtype=torch.bool)
    weight.view(-1)[positions] = values
    present.view(-1)[positions] = True
    return weight, present
