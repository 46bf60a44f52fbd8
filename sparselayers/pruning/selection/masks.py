"""Match the user's own masks to a model's weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparselayers.core.interop.torch_tensors import unpack
from sparselayers.core.layouts import is_sparse, read_pattern
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern, trusted_pattern, verify
from sparselayers.nn.conversion.change import check_can_change
from sparselayers.nn.conversion.ties import find_ties, why_not_with_ties
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.pruning.selection.matching import closest, prunable_kind
from sparselayers.pruning.selection.targets import Target

Masks = dict[Target, SparsityPattern]


def read_masks(model: nn.Module, masks: Any, optimizers: Sequence[Optimizer]) -> Masks:
    """Check every mask against its weight, and change nothing."""
    if masks is None:
        return {}
    if not isinstance(masks, Mapping):
        raise TypeError(f"expected masks in a dict by layer name, got {type(masks).__name__}.")
    modules = model.named_modules(remove_duplicate=False)
    slots = {s.label(path): s for path, m in modules if prunable_kind(m) for s in slots_of(m)}
    ties, firsts = find_ties(model), dict[int, tuple[Target, SparsityPattern]]()
    for name, mask in masks.items():
        if name not in slots:
            raise ValueError(f"the mask {name!r} names no weight. {closest(str(name), slots)}")
        slot, tie = slots[name], ties.get(slots[name])
        if reason := why_not_with_ties(slot, ties):
            raise ValueError(f"{name!r} cannot take a mask: {reason}.")
        pattern = _pattern_of(name, mask, slot)
        check_can_change(slot, optimizers)
        target = Target(name, slot.module, 0, slot.name, tie.slots if tie else ())
        first, other = firsts.setdefault(id(slot.parameter), (target, pattern))
        if other != pattern:
            raise ValueError(f"{first.name!r} and {name!r} are one weight, but their masks differ.")
    return dict(firsts.values())


def _pattern_of(name: str, mask: Any, slot: Slot) -> SparsityPattern:
    """A torch tensor has the stock weight's shape, and anything else that of a layer's pattern."""
    is_tensor, layout = isinstance(mask, Tensor), slot.layout
    is_dense = is_tensor and mask.dtype == torch.bool and mask.layout == torch.strided
    if not (is_dense or is_sparse(mask) or isinstance(mask, SparsityPattern)):
        got = mask.dtype if is_tensor else type(mask).__name__
        raise TypeError(
            f"expected the mask of {name!r} to be a boolean tensor that is True where a weight "
            f"stays, a pattern or a sparse matrix, got {got}. Write torch.as_tensor(mask) != 0."
        )
    if mask.shape != (shape := layout.stock_shape if is_tensor else layout.matrix_shape):
        raise ValueError(
            f"expected the mask of {name!r} to have its {'weight' if is_tensor else 'matrix'}'s "
            f"shape {shape}, got {tuple(mask.shape)}."
        )
    if slot.parameter.is_meta or str(getattr(mask, "device", "")) == "meta":
        raise ValueError(f"expected {name!r} and its mask to hold data, got device meta.")
    if not is_tensor:
        # A copy, since the layer's buffers get written to.
        verify(given := read_pattern(mask).to(slot.parameter.device))
        return trusted_pattern(given.crow_indices, given.col_indices, given.shape)
    if not is_dense:
        stored, values, _ = unpack(mask.detach())
        stays = values if values.dtype == torch.bool else torch.ones_like(values, dtype=torch.bool)
        mask = SparseMatrix(stored, stays).to_dense().view(shape)
    return SparsityPattern.from_mask(layout.as_matrix(mask.to(slot.parameter.device)))
