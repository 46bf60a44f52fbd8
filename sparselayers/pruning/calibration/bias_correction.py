"""Correct a layer's bias, or the BatchNorm after it, for the shift that pruning causes."""

from __future__ import annotations

import functools
from collections import Counter

import torch
from torch import Tensor

from sparselayers.pruning.calibration.statistics import ErrorSums, InputStats, dense_matrix
from sparselayers.pruning.methods.moments import Moments, full_precision

_RATIOS = (0.1, 10.0)  # a channel that has lost more of its variance is not scaled back up in full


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
