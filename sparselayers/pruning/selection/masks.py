"""Match the user's own masks to a model's weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparselayers.nn.conversion.change import check_can_change
from sparselayers.nn.conversion.ties import find_ties, why_not_with_ties
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.pruning.selection.matching import closest, prunable_kind
from sparselayers.pruning.selection.targets import Target

Masks = dict[Target, Tensor]


def read_masks(model: nn.Module, masks: Any, optimizers: Sequence[Optimizer]) -> Masks:
    """Check every mask against its weight, and change nothing."""
    if masks is None:
        return {}
    if not isinstance(masks, Mapping):
        raise TypeError(f"expected masks in a dict by layer name, got {type(masks).__name__}.")
    modules = model.named_modules(remove_duplicate=False)
    slots = {s.label(path): s for path, m in modules if prunable_kind(m) for s in slots_of(m)}
    ties, firsts = find_ties(model), dict[int, tuple[Target, Tensor]]()
    for name, mask in masks.items():
        if name not in slots:
            raise ValueError(f"the mask {name!r} names no weight. {closest(str(name), slots)}")
        slot, tie = slots[name], ties.get(slots[name])
        if reason := why_not_with_ties(slot, ties):
            raise ValueError(f"{name!r} cannot take a mask: {reason}.")
        _check_mask(name, mask, slot)
        check_can_change(slot, optimizers)
        target = Target(name, slot.module, 0, slot.name, tie.slots if tie else ())
        first, other = firsts.setdefault(id(slot.parameter), (target, mask))
        if not torch.equal(other.cpu(), mask.cpu()):
            raise ValueError(f"{first.name!r} and {name!r} are one weight, but their masks differ.")
    return dict(firsts.values())


def _check_mask(name: str, mask: Any, slot: Slot) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.layout != torch.strided:
        got = f"{mask.dtype} in {mask.layout}" if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(
            f"expected the mask of {name!r} to be a boolean tensor that is True where a weight "
            f"stays, got {got}. Write torch.as_tensor(mask).to_dense() != 0."
        )
    if mask.shape != slot.layout.stock_shape:
        raise ValueError(
            f"expected the mask of {name!r} to have its weight's shape "
            f"{slot.layout.stock_shape}, got {tuple(mask.shape)}."
        )
    if mask.is_meta or slot.parameter.is_meta:
        raise ValueError(f"expected {name!r} and its mask to hold data, got device meta.")
