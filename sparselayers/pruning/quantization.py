"""Turn a model's layers into frozen int8 ones."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from sparselayers.core.positions import mask_of
from sparselayers.core.process import finish
from sparselayers.nn.adapters import adapters, refuse_masked_adapters
from sparselayers.nn.convert import adapt_parents, check_is_module
from sparselayers.nn.int8_change import freezing, steps_to_int8, why_not_int8
from sparselayers.nn.int8_weight import Rounded, rounded
from sparselayers.nn.kinds import KINDS
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.nn.ties import find_ties
from sparselayers.nn.weight import sparse_weights
from sparselayers.pruning.targets import unwrapped

_Model = TypeVar("_Model", bound=nn.Module)
_MANY_WEIGHTS = 8


def quantize(model: _Model, *, dense: bool = False, calibration: Any = None) -> _Model:
    """Turn sparse linear layers, convolutions and experts into int8, in place, for inference.

    With `dense`, linear layers and experts that are not pruned follow, and so does a head that is
    tied to a table. All of it happens or nothing does. Returns `model`.
    """
    check_is_module(model)
    if not isinstance(dense, bool):
        raise TypeError(f"expected True or False for dense, got {dense!r}.")
    refuse_masked_adapters(model, "quantise")
    inner = unwrapped(model)
    names = {s: s.label(path) for path, module in inner.named_modules() for s in slots_of(module)}
    holders = defaultdict(list)
    for slot in names:
        holders[id(slot.parameter)].append(slot)
    taken, left = _select(inner, names, holders, dense)
    if not taken and any(slot.is_int8 for slot in names):
        return model
    if not taken:
        raise ValueError(_why_nothing(left, names, dense))
    ties, weights, deafened = find_ties(inner), [], []
    for slots in holders.values():
        source = next((slot for slot in slots if slot not in taken), None)
        # A Conv1D and a Linear see one Parameter as two matrices.
        for layout in dict.fromkeys(slot.layout for slot in slots if slot in taken):
            own = [slot for slot in slots if slot in taken and slot.layout == layout]
            for group in _by_pattern(own):
                matrix, lost = _rounded(group[0], names[group[0]])
                weights.append(freezing(group, matrix, ties, source))
                if lost:
                    deafened.append(f"{lost} of {names[group[0]]!r}")
    if deafened:
        others = f", and some of {len(deafened) - 1} more layers" if deafened[1:] else ""
        warnings.warn(
            f"in int8, all the weights of some inputs round to zero: {deafened[0]}{others}. That "
            "does harm if those inputs are far larger than the rest. Compare the outputs, and if "
            "need be normalise the inputs or quantise only the other parts of the model.",
            stacklevel=2,
        )
    if left:
        warnings.warn(f"sl.quantize leaves in float: {_listed(left, names)}.", stacklevel=2)
    finish(*steps_to_int8(weights), lambda: adapt_parents(inner))
    return model


def _select(
    model: nn.Module, names: Mapping[Slot, str], holders: Mapping[int, list[Slot]], dense: bool
) -> tuple[set[Slot], dict[Slot, str]]:
    """The weights to quantise, and why others stay in float that one would expect among them."""
    spared = {each: why for kind in KINDS for each, why in kind.spared(model).items()}
    taken, left, trained = set(), {}, adapters(model)
    for slot in names:
        is_pruned = bool(sparse_weights(slot.module))
        is_asked = dense and not slot.kind.is_table and slot.module not in trained
        if slot.is_int8 or not (is_pruned or is_asked):
            continue
        if reason := why_not_int8(slot):
            left[slot] = reason
        elif not (is_pruned or slot.kind.gains_from_dense_int8):
            left[slot] = f"{slot.kind.rule_type} layers are quantised only once they are pruned"
        elif not is_pruned and slot.module in spared:
            left[slot] = spared[slot.module].replace("`all`", "it")
        else:
            taken.add(slot)
    for slot in () if dense else list(taken):
        if other := next((each for each in holders[id(slot.parameter)] if each in left), None):
            left[slot] = f"it is tied to {names[other]!r}, and dense=True gives it an int8 copy"
    # A module turns int8 as a whole.
    kept = {slot.module for slot in left}
    return {slot for slot in taken if slot.module not in kept}, left


def _by_pattern(slots: list[Slot]) -> list[list[Slot]]:
    """Layers may share their values and have patterns of their own."""
    groups = defaultdict(list)
    for slot in slots:
        groups[slot.pattern if slot.is_sparse else id(slot.mask)].append(slot)
    return list(groups.values())


@torch.no_grad()
def _rounded(slot: Slot, name: str) -> tuple[Rounded, int]:
    """The int8 matrix, and how many inputs it no longer depends on."""
    if slot.parameter.is_meta:
        raise ValueError(
            f"expected weights to quantise, but those of {name!r} are on device meta. Load them "
            "first. sl.load needs no sl.quantize before it."
        )
    stock = slot.stock_tensor()
    exact = slot.layout.as_matrix(stock)
    matrix = rounded(exact, mask_of(slot.pattern) if slot.is_sparse else None)
    if not matrix.scales.isfinite().all():
        raise ValueError(
            f"expected finite weights to quantise, got {stock[~stock.float().isfinite()][0]} in "
            f"{name!r}. Nothing was changed."
        )
    # One or two small weights may round to zero by chance.
    is_lost = ((exact != 0).sum(0) >= _MANY_WEIGHTS) & ~matrix.integers.any(0).bool()
    return matrix, int(is_lost.sum())


def _why_nothing(left: Mapping[Slot, str], names: Mapping[Slot, str], dense: bool) -> str:
    wanted = "linear layer, experts or sparse" if dense else "sparse linear layer, experts or"
    found = f" These stay in float: {_listed(left, names)}." if left else ""
    advice = "" if dense else " Call sl.sparsify first, or pass dense=True for dense linear layers."
    return f"the model has no {wanted} convolution to quantise.{found}{advice}"


def _listed(left: Mapping[Slot, str], names: Mapping[Slot, str]) -> str:
    groups = defaultdict(list)
    for slot, reason in left.items():
        groups[reason].append(repr(names[slot]) if names[slot] else "the model")
    return "; ".join(
        f"{first}{f' and {len(rest)} more' if rest else ''} ({reason})"
        for reason, (first, *rest) in groups.items()
    )
