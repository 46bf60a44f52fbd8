"""Make up, in a layer's bias or its BatchNorm, for what pruning does to its outputs' mean."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.gather import Inputs, Shortfall
from sparselayers.pruning.calibration.norms import moved_statistics
from sparselayers.pruning.methods.moments import Moments, full_precision

_RATIOS = (0.1, 10.0)  # a channel that has lost more of its variance is not blown up again


class Offsets:
    def __init__(self, holders: Counter[int]) -> None:
        self._holders = holders  # how many modules hold each parameter, by its id

    def can_shift(self, slot: Slot, inputs: Inputs) -> bool:
        has_home = inputs.use.norm is not None or self._bias_of(slot) is not None
        return has_home and not inputs.use.is_read and all(inputs.moments)

    def repairs(self, slot: Slot, inputs: Inputs, pruned: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Tensors, each with what it must hold once the slot's weight is `pruned`."""
        dense, norm = slot.layout.as_matrix(slot.stock_tensor().detach()), inputs.use.norm
        weights = (each.to(pruned).chunk(slot.layout.parts) for each in (dense, pruned))
        with full_precision(pruned.device):
            parts = [
                _statistics(*operands, norm is not None)  # type: ignore[call-arg]
                for operands in zip(*weights, inputs.moments, inputs.shortfalls, strict=True)
            ]
        old, new, ratio = torch.cat(parts, dim=1)
        bias = getattr(slot.module, "bias", None)
        if norm is None:
            return [(bias, bias + old - new)]  # type: ignore[list-item]
        offset = 0 if bias is None else bias
        return moved_statistics(norm, old + offset, new + offset, ratio)

    def _bias_of(self, slot: Slot) -> Tensor | None:
        bias = slot.module._parameters.get("bias") if slot.name == "weight" else None
        fits = bias is not None and bias.shape == slot.layout.matrix_shape[:1]
        return bias if fits and self._holders[id(bias)] == 1 else None


def _statistics(
    dense: Tensor, pruned: Tensor, moments: Moments, shortfall: Shortfall | None, spread: bool
) -> Tensor:
    """Each output's mean in the dense and in the pruned model, and the ratio of its variances."""
    mean = moments.mean
    old, new, ratio = dense @ mean, pruned @ mean, torch.ones_like(dense[:, 0])
    if spread:
        hessian = moments.arranged(is_centred=True).hessian()
        before, after = ((each @ hessian * each).sum(1) for each in (dense, pruned))
        if shortfall is not None:
            before += 2 * ((shortfall.pull * dense).sum(1) - shortfall.total * old)
            before += shortfall.squares - shortfall.total.square() / moments.count
        ratio = torch.where((before > 0) & (after > 0), after / before, 1).clamp_(*_RATIOS)
    if shortfall is not None:
        old += shortfall.total / moments.count
    return torch.stack([old, new, ratio])
