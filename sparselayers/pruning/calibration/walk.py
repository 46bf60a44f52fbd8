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
from sparselayers.nn.linear import SparseLinear
from sparselayers.pruning.calibration.batches import as_batches
from sparselayers.pruning.calibration.gather import Gatherer
from sparselayers.pruning.calibration.job import Job, check_job, stored_weight, weight_and_presence
from sparselayers.pruning.calibration.moments import Moments, full_precision
from sparselayers.pruning.calibration.sparsegpt import factorise, sparsegpt
from sparselayers.pruning.calibration.survey import survey
from sparselayers.pruning.calibration.wanda import wanda

Apply = Callable[[Job, SparsityPattern, Tensor], object]


def prune_calibrated(model: nn.Module, jobs: Sequence[Job], batches: Any, apply: Apply) -> None:
    """Call `apply(job, pattern, values)` for each job, in the order in which the layers run.

    `apply` makes the change. Bad jobs and bad batches raise before its first call.
    """
    if not jobs:
        return
    for job in jobs:
        check_job(job)
    batches = as_batches(batches)
    plan = survey(model, jobs, batches)
    gatherer = Gatherer(model, batches, plan.calls)
    for block in track(plan.blocks, "Pruning blocks"):
        groups: dict[tuple[int, ...], list[Job]] = {}  # layers with one input share its moments
        for job in block.jobs:
            groups.setdefault(plan.inputs[job.module], []).append(job)
        with lasting_tensors():
            moments = {group[0].module: _empty_moments(group) for group in groups.values()}
        gatherer.gather(moments, block.stack)
        for group in groups.values():
            _prune_group(group, moments.pop(group[0].module), apply)


def _empty_moments(group: list[Job]) -> Moments:
    layer = group[0].module
    weight = stored_weight(layer)
    features = layer.in_features if isinstance(layer, SparseLinear) else weight.shape[1]
    return Moments(features, any(job.method == "sparsegpt" for job in group), weight)


def _prune_group(group: list[Job], moments: Moments, apply: Apply) -> None:
    if not moments.squared_norms().isfinite().all():
        raise ValueError(
            f"the inputs of {group[0].name!r} overflowed during calibration. The layers before it "
            "have been pruned; reload the model and calibrate it in a wider dtype."
        )
    factor = None
    for job in group:
        with lasting_tensors(), torch.no_grad(), full_precision(moments.squared_norms().device):
            weight, present = weight_and_presence(job)
            if job.nnz in (0, int(present.sum())):
                kept = present if job.nnz else torch.zeros_like(present)
            elif job.method == "wanda":
                kept = wanda(weight, present, moments.squared_norms(), job)
            else:
                factor = factorise(moments.hessian()) if factor is None else factor
                kept, weight = sparsegpt(weight, present, factor, job)
            dtype = stored_weight(job.module).dtype
            # An adjusted weight can outgrow half precision.
            values = weight[kept].clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
            pattern = pattern_of_mask(kept)
        apply(job, pattern, values)
