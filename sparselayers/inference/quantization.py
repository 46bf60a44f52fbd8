"""Turn a model's layers into frozen int8 ones."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from sparselayers.core.positions import mask_of
from sparselayers.core.process import finish
from sparselayers.inference.input_factors import input_factors, sample_inputs
from sparselayers.inference.int8_harm import (
    OutputError,
    input_layers,
    is_larger,
    may_be_raw,
    why_slower,
)
from sparselayers.nn.conversion.adapters import adapters, refuse_masked_adapters
from sparselayers.nn.conversion.change import Holding, Holdings, packed, steps_to_quantize
from sparselayers.nn.conversion.convert import adapt_parents, check_is_module
from sparselayers.nn.conversion.kinds import KINDS
from sparselayers.nn.conversion.obstacles import why_not_format
from sparselayers.nn.conversion.ties import find_ties, tied_to
from sparselayers.nn.formats.int8 import Int8Weight, rounded
from sparselayers.nn.formats.weight import sparse_weights
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.pruning.calibration import as_batches
from sparselayers.pruning.selection.targets import unwrapped

_Model = TypeVar("_Model", bound=nn.Module)
_RAW = "it may read raw features, so it is quantised only with `calibration`"


def quantize(model: _Model, *, dense: bool = False, calibration: Any = None) -> _Model:
    """Turn sparse linear layers, convolutions and experts into int8, in place, for inference.

    Inputs of unlike size are evened out by a factor each. A layer that int8 would harm, slow down
    or enlarge stays in float, and one warning names them all. After an error nothing has changed.

    Args:
        model: The model, or a part of one.
        dense: Also take the linear layers and experts that are not pruned, and a tied head.
        calibration: Batches of the model's inputs, as for `sparsify`. With them, the inputs' sizes
            and the harm to the outputs are measured. Without, they are judged from the weights.

    Returns:
        `model`.

    Raises:
        ValueError: The model has no layer to quantise, a weight is not finite, or a batch fails.

    >>> model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    >>> type(sl.quantize(model, dense=True, calibration=torch.randn(32, 64))[0]).__name__
    'Int8Linear'
    """
    check_is_module(model)
    if not isinstance(dense, bool):
        raise TypeError(f"expected True or False for dense, got {dense!r}.")
    batches = None if calibration is None else as_batches(calibration)
    refuse_masked_adapters(model, "quantise")
    inner = unwrapped(model)
    names = {s: s.label(path) for path, module in inner.named_modules() for s in slots_of(module)}
    holders = defaultdict(list)
    for slot in names:
        holders[id(slot.parameter)].append(slot)
    taken, left = _select(inner, names, holders, dense, bool(batches))
    if not taken and any(slot.is_quantized for slot in names):
        return model
    if not taken:
        raise ValueError(_why_nothing(left, names, dense))
    for slot in taken:
        _check_weight(slot, names[slot])
    weights = _packed_weights(inner, taken, holders, batches, left)
    if left:
        warnings.warn(f"sl.quantize leaves in float: {_listed(left, names)}.", stacklevel=2)
    finish(*steps_to_quantize(weights), lambda: adapt_parents(inner))
    return model


def _packed_weights(
    model: nn.Module,
    taken: list[Slot],
    holders: Mapping[int, list[Slot]],
    batches: list[Any] | None,
    left: dict[Slot, str],
) -> Holdings:
    """Those of `taken` that gain from int8. The others are added to `left`."""
    left |= {slot: reason for slot in taken if (reason := why_slower(slot))}
    groups = _same_matrix([slot for slot in taken if slot not in left])
    samples = sample_inputs(model, groups, batches) if batches else {}
    ties, chosen, first_layers = find_ties(model), set(taken), set(input_layers(model))
    holdings: dict[Slot, Holding] = {}
    for group in groups:
        first = group[0]
        if first not in samples and first_layers.intersection(group) and may_be_raw(first):
            left[first] = _RAW
        source = next((s for s in holders[id(first.parameter)] if s not in chosen), None)
        matrix = first.layout.as_matrix(first.stock_tensor().detach())
        factors = input_factors(first, matrix, samples.get(first, {}))
        integers = rounded(matrix, mask_of(first.pattern) if first.is_sparse else None, factors)
        holdings |= packed(group, Int8Weight, integers, tied_to(first, ties), source)
        if is_larger(first, holdings[first]):
            left[first] = "it would be larger in int8"
    if batches:
        for slot in OutputError(model, batches).harmful(_units(holdings, left)):
            left[slot] = "int8 would change the model's outputs by over 5%"
    return {slot: each for unit in _units(holdings, left) for slot, each in unit.items()}


def _select(
    model: nn.Module,
    names: Mapping[Slot, str],
    holders: Mapping[int, list[Slot]],
    dense: bool,
    is_measured: bool,
) -> tuple[list[Slot], dict[Slot, str]]:
    """The weights to quantise, and why others stay in float that one would expect among them."""
    spared = {each: why for kind in KINDS for each, why in kind.spared(model).items()}
    taken, left, trained = [], {}, adapters(model)
    pruned_kinds = {slot.kind for slot in names if slot.is_sparse}
    for slot in names:
        # Pruning spares a network's first convolution, which then takes much of its time.
        is_stem = slot.module in spared and slot.layout.positions > 1 and not why_slower(slot)
        is_stem = is_stem and is_measured and slot.kind in pruned_kinds
        is_pruned = is_stem or bool(sparse_weights(slot.module))
        is_asked = dense and not slot.kind.is_table and slot.module not in trained
        if slot.is_quantized or not (is_pruned or is_asked):
            continue
        if reason := why_not_format(slot, Int8Weight):
            left[slot] = reason
        elif not (is_pruned or slot.kind.gains_unpruned):
            left[slot] = f"{slot.kind.rule_type} layers are quantised only once they are pruned"
        elif not is_pruned and slot.module in spared:
            left[slot] = spared[slot.module].replace("`all`", "it")
        else:
            taken.append(slot)
    for slot in () if dense else taken:
        if other := next((each for each in holders[id(slot.parameter)] if each in left), None):
            left[slot] = f"it is tied to {names[other]!r}, and dense=True gives it an int8 copy"
    # A module turns int8 as a whole.
    kept = {slot.module for slot in left}
    return [slot for slot in taken if slot.module not in kept], left


def _same_matrix(slots: list[Slot]) -> list[list[Slot]]:
    """Layers may share their values, and differ in pattern or, as a Conv1D does, in layout."""
    groups = defaultdict(list)
    for slot in slots:
        pattern = slot.pattern if slot.is_sparse else id(slot.mask)
        groups[id(slot.parameter), slot.layout, pattern].append(slot)
    return list(groups.values())


def _units(holdings: Holdings, left: Mapping[Slot, str]) -> list[Holdings]:
    """Slots with a module or a weight in common turn int8 together, unless one of them is left."""
    units: dict[object, Holdings] = {}  # by each module and placeholder in them
    for slot, holding in holdings.items():
        unit = {**units.get(slot.module, {}), **units.get(id(holding.parameter), {}), slot: holding}
        for each, own in unit.items():
            units[each.module] = units[id(own.parameter)] = unit
    distinct = {id(unit): unit for unit in units.values()}.values()
    return [unit for unit in distinct if left.keys().isdisjoint(unit)]


def _check_weight(slot: Slot, name: str) -> None:
    if slot.parameter.is_meta:
        raise ValueError(
            f"expected weights to quantise, but those of {name!r} are on device meta. Load them "
            "first. sl.load needs no sl.quantize before it."
        )
    values = (slot.parameter if slot.is_sparse else slot.stock_tensor()).detach()
    if not (is_finite := values.float().isfinite()).all():
        raise ValueError(
            f"expected finite weights to quantise, got {values[~is_finite][0]} in {name!r}. "
            "Nothing was changed."
        )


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
