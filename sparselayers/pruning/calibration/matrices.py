"""Prune a weight of any layout as (out, in) matrices, and correct its bias or its BatchNorm."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from sparselayers.core.indexing import widened
from sparselayers.nn.entries import entries_of
from sparselayers.pruning.calibration.statistics import ErrorSums, InputStats, dense_matrix
from sparselayers.pruning.methods import Job
from sparselayers.pruning.methods.moments import Moments, full_precision

_RATIOS = (0.1, 10.0)  # a channel that has lost more of its variance is not scaled back up in full


def prune_matrix(
    job: Job, inputs: InputStats, is_centred: bool = False, rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The mask, and the (out, in) weight in at least single precision, which is zero outside it.

    With `is_centred`, the caller makes up for any shift of the outputs' mean. A trial on the
    unchanged model may take just some `rows`, equally many of each part.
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
    return kept.contiguous(), weight.masked_fill(~kept, 0).contiguous()


def _moments_of(
    inputs: InputStats, part: int, order: Tensor | None, is_centred: bool, gains: Tensor
) -> Moments | None:
    moments, errors = inputs.moments[part], inputs.error_sums[part]
    view = moments and moments.arranged(order, is_centred)
    if view and errors:
        term = errors.cross_term
        term = term.addr(errors.total, view.mean, alpha=-1) if is_centred else term
        term = term if inputs.gains is None else term * gains
        view.cross_term = term if order is None else term[:, order]
    return view


def _prune_transposed(
    weight: Tensor, present: Tensor, moments: Moments | None, job: Job
) -> tuple[Tensor, Tensor]:
    if job.structure == "n:m":  # a group's weights share one input, so only their sizes differ
        present = job.select(weight.abs(), present)
        job = replace(job, structure="unstructured", n=1, m=1)
    job = replace(job, n=job.m, m=job.n)
    kept, weight = _prune_part(weight.t().contiguous(), present.t().contiguous(), moments, job)
    return kept.t(), weight.t()


def _prune_parts(
    weight: Tensor, present: Tensor, views: list[Moments | None], job: Job
) -> tuple[Tensor, Tensor]:
    if len(views) == 1:
        return _prune_part(weight, present, views[0], job)
    presences = present.chunk(len(views))
    jobs = (replace(job, nnz=share) for share in _shares(presences, job))
    results = map(_prune_part, weight.chunk(len(views)), presences, views, jobs)
    masks, parts = zip(*results, strict=True)
    return torch.cat(masks), torch.cat(parts)


def _prune_part(
    weight: Tensor, present: Tensor, moments: Moments | None, job: Job
) -> tuple[Tensor, Tensor]:
    """The mask and the adjusted weight of any number of rows that have one input."""
    if moments is None or job.nnz == 0:
        return job.select(weight.abs(), present), weight
    if job.nnz == int(present.count_nonzero()) and not weight.masked_fill(present, 0).any():
        return present, weight
    return job.method.prune(weight, present, moments, job)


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
    values = widened(entries.values)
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


def can_correct(inputs: InputStats, holders: Counter[int]) -> bool:
    """Whether the weight has a BatchNorm or a bias to itself, and all its inputs are known."""
    slot = inputs.slot
    bias = slot.module._parameters.get("bias") if slot.name == "weight" else None
    fits = bias is not None and bias.shape == slot.layout.matrix_shape[:1]
    has_offset = inputs.use.norm is not None or (fits and holders[id(bias)] == 1)
    return has_offset and not inputs.use.is_read and all(inputs.moments)


def corrections(inputs: InputStats, pruned: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pairs of a bias or buffer and its new values, for when the weight is `pruned`."""
    slot, norm = inputs.slot, inputs.use.norm
    weights = (each.chunk(slot.layout.parts) for each in (dense_matrix(slot), pruned))
    statistics = functools.partial(_statistics, has_norm=norm is not None)
    with full_precision(pruned.device):
        parts = list(map(statistics, *weights, inputs.moments, inputs.error_sums))
    old, new, ratio = torch.cat(parts, dim=1)
    bias = getattr(slot.module, "bias", None)
    if norm is None:
        return [(bias, bias + old - new)]  # type: ignore[list-item]
    offset = 0 if bias is None else bias
    mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
    shifted = new + offset + (mean - (old + offset)) * ratio.sqrt()
    return [(mean, shifted), (variance, variance * ratio)]


def _statistics(
    dense: Tensor, pruned: Tensor, moments: Moments, errors: ErrorSums | None, has_norm: bool
) -> Tensor:
    """Each output's mean in the dense and in the pruned model, and the ratio of its variances."""
    mean = moments.mean
    old, new, ratio = dense @ mean, pruned @ mean, torch.ones_like(dense[:, 0])
    if has_norm:
        hessian = moments.arranged(is_centred=True).hessian()
        before, after = ((each @ hessian * each).sum(1) for each in (dense, pruned))
        if errors is not None:
            before += 2 * ((errors.cross_term * dense).sum(1) - errors.total * old)
            before += errors.squares - errors.total.square() / moments.count
        ratio = torch.where((before > 0) & (after > 0), after / before, 1).clamp_(*_RATIOS)
    if errors is not None:
        old += errors.total / moments.count
    return torch.stack([old, new, ratio])
