"""Present a weight of any layout to a calibrated method as plain (out, in) matrices."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sparselayers.nn.entries import entries_of
from sparselayers.pruning.allocation.structures import select
from sparselayers.pruning.calibration.statistics import InputStats
from sparselayers.pruning.methods import Job
from sparselayers.pruning.methods.moments import Moments, full_precision


class Pruned(NamedTuple):
    kept: Tensor
    weight: Tensor  # an (out, in) matrix in at least single precision, zero outside `kept`
    no_data: list[int]  # the parts that went by magnitude, since no data reached them


def prune_matrix(
    job: Job, inputs: InputStats, is_centred: bool = False, rows: Tensor | None = None
) -> Pruned:
    """With `is_centred`, the caller makes up for any shift of the outputs' mean.

    A trial on the unchanged model may take just some `rows`, equally many of each part.
    """
    if not all(each.squared_norms().isfinite().all() for each in inputs.moments if each):
        raise ValueError(
            f"the inputs of {job.name!r} overflowed during calibration. The layers before it "
            "have been pruned; reload the model and calibrate it in a wider dtype."
        )
    (weight, present), layout = _weight_and_presence(job, rows), job.slot.layout
    order = None
    if layout.positions > 1 and job.structure != "unstructured":
        order = torch.arange(weight.shape[1], device=weight.device)
        order = order.view(-1, layout.positions).t().reshape(-1)
        weight, present = weight[:, order], present[:, order]
    is_transposed = inputs.use.is_transposed and bool(inputs.use.calls)
    with torch.no_grad(), full_precision(weight.device):
        gains = weight.new_ones(layout.matrix_shape[0]) if inputs.gains is None else inputs.gains
        gains = gains.to(weight)[slice(None) if rows is None else rows, None]
        weight = weight * gains
        views = [
            _moments_of(inputs, part, None if is_transposed else order, is_centred, own)
            for part, own in enumerate(gains.chunk(layout.parts))
        ]
        if is_transposed:
            kept, weight = _prune_transposed(weight, present, views[0], job)
        else:
            kept, weight = _prune_parts(weight, present, views, job)
        weight = weight / gains
    if order is not None:
        kept, weight = kept[:, order.argsort()], weight[:, order.argsort()]
    no_data = [part for part, view in enumerate(views) if view is None]
    return Pruned(kept.contiguous(), weight.masked_fill(~kept, 0).contiguous(), no_data)


def _moments_of(
    inputs: InputStats, part: int, order: Tensor | None, is_centred: bool, gains: Tensor
) -> Moments | None:
    moments, errors = inputs.moments[part], inputs.error_sums[part]
    if moments is None:
        return None
    cross_term = None if errors is None else errors.cross_term
    if errors is not None and is_centred:
        cross_term = errors.cross_term.addr(errors.total, moments.mean, alpha=-1)
    return moments.arranged(
        order,
        is_centred,
        cross_term if inputs.gains is None or cross_term is None else cross_term * gains,
    )


def _prune_transposed(
    weight: Tensor, present: Tensor, moments: Moments | None, job: Job
) -> tuple[Tensor, Tensor]:
    if job.structure == "n:m":  # a group's weights share one input, so only their sizes differ
        present, job = _by_magnitude(weight, present, job), _unstructured(job)
    job = replace(job, n=job.m, m=job.n)
    kept, weight = _prune_part(weight.t().contiguous(), present.t().contiguous(), moments, job)
    return kept.t(), weight.t()


def _prune_parts(
    weight: Tensor, present: Tensor, views: list[Moments | None], job: Job
) -> tuple[Tensor, Tensor]:
    if len(views) == 1:
        return _prune_part(weight, present, views[0], job)
    weights, presences = weight.chunk(len(views)), present.chunk(len(views))
    shares = _shares(presences, job)
    results = [
        _prune_part(part, presence, view, replace(job, nnz=share))
        for part, presence, view, share in zip(weights, presences, views, shares, strict=True)
    ]
    return torch.cat([kept for kept, _ in results]), torch.cat([values for _, values in results])


def _prune_part(
    weight: Tensor, present: Tensor, moments: Moments | None, job: Job
) -> tuple[Tensor, Tensor]:
    """The mask and the adjusted weight of any number of rows that have one input."""
    if moments is None or job.nnz == 0:
        return _by_magnitude(weight, present, job), weight
    if job.nnz == int(present.count_nonzero()) and not weight.masked_fill(present, 0).any():
        return present, weight
    return job.method.prune(weight, present, moments, job)


def _by_magnitude(weight: Tensor, present: Tensor, job: Job) -> Tensor:
    scores = weight.abs().masked_fill_(~present, -math.inf)
    return select(scores, job.nnz, job.structure, job.n, job.m)


def _unstructured(job: Job) -> Job:
    return replace(job, structure="unstructured", n=1, m=1)


def _shares(presences: tuple[Tensor, ...], job: Job) -> list[int]:
    """Each part's nnz: as even as the structure and the parts' present entries allow."""
    limits = [int(present.count_nonzero()) for present in presences]
    shares = [0] * len(limits)
    if job.structure == "n:m":
        safe = [int(each.reshape(-1, job.m).sum(1).clamp(max=job.n).sum()) for each in presences]
        shares = safe if sum(safe) <= job.nnz else shares
    left = job.nnz - sum(shares)
    for unit in (job.unit, 1):
        by_room = sorted(range(len(limits)), key=lambda part: limits[part] - shares[part])
        for served, part in enumerate(by_room):
            extra = min(limits[part] - shares[part], left // (len(limits) - served)) // unit * unit
            shares[part], left = shares[part] + extra, left - extra
    return shares


def _weight_and_presence(job: Job, rows: Tensor | None) -> tuple[Tensor, Tensor]:
    """The (out, in) weight in at least single precision, and which entries may be kept."""
    entries, taken = entries_of(job.slot), slice(None) if rows is None else rows
    values = entries.values.to(torch.promote_types(entries.values.dtype, torch.float32))
    if entries.pattern is None:
        # Zeros stay zeros, unless the count or a structure may need their positions.
        weight = values.view(entries.shape)[taken]
        present = weight != 0
        is_enough = job.structure == "unstructured" and present.sum() >= job.nnz
        return weight, present if is_enough else torch.ones_like(present)
    weight, positions = values.new_zeros(entries.shape), entries.positions()
    present = torch.zeros_like(weight, dtype=torch.bool)
    weight.view(-1)[positions] = values
    present.view(-1)[positions] = True
    return weight[taken], present[taken]
