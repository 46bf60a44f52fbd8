"""Decide whether a checkpoint fits a model, without changing the model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparselayers.checkpoint.capture import slots_by_key
from sparselayers.checkpoint.contents import Checkpoint, SavedWeight, key_of
from sparselayers.core.errors import CheckpointError
from sparselayers.nn.conversion.change import check_can_change, intact_pattern
from sparselayers.nn.conversion.kinds import kinds_by_name
from sparselayers.nn.conversion.obstacles import why_not_format
from sparselayers.nn.conversion.ties import Tie, find_ties, why_not_with_ties
from sparselayers.nn.formats.weight import SparseWeight
from sparselayers.nn.slot import Slot

_OTHER_MODEL = "Build the model as it was built before it was pruned and saved."


class Fit(NamedTuple):
    """Where the saved weights go, by their names."""

    slots: dict[str, Slot]
    sources: dict[str, Slot]  # of the quantised weights that are copies
    ties: dict[Slot, Tie]


def check_fit(model: nn.Module, checkpoint: Checkpoint) -> Fit:
    """Raise CheckpointError, or say where the weights go."""
    try:
        return _match(model, checkpoint)
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.source} does not fit the model: {error}") from None


def _match(model: nn.Module, checkpoint: Checkpoint) -> Fit:
    ties, medium = find_ties(model), checkpoint.medium
    receivers = dict(model.state_dict(keep_vars=True))  # each key's tensor, or its forerunner
    by_stock_key, slots = {}, {}
    for key, slot in slots_by_key(model, receivers).items():
        path = key.rpartition(".")[0]
        by_stock_key[key_of(path, slot.name)] = slot
        is_dense = key_of(path, slot.name) in checkpoint.state
        is_float = is_dense or key_of(path, SparseWeight.keys_for(slot.name)[0]) in checkpoint.state
        if (slot.is_sparse and is_dense) or (slot.is_quantized and is_float):
            there, here = ("dense", "sparse") if slot.is_sparse else ("float", slot.format.format)
            raise CheckpointError(
                f"layer {slot.label(path)!r} is {there} in the {medium} and {here} in the "
                "model. Load into a freshly built dense model, or call sl.densify(model) first."
            )
    for name, saved in checkpoint.weights.items():
        slots[name] = slot = _checked_slot(by_stock_key.get(saved.stock_key), saved, ties, medium)
        if saved.format.is_quantized or not slot.is_sparse:
            own, *_ = (receivers.pop(key_of(saved.path, key), None) for key in slot.keys)
            receivers |= zip(saved.keys, (own, None, None), strict=False)
    sources = _match_quantized(by_stock_key, slots, checkpoint)
    _check_keys(receivers.keys(), checkpoint.state.keys(), medium)
    resizable = {key for saved in checkpoint.weights.values() for key in saved.keys}
    for key, own in receivers.items():
        if own is not None and own is not checkpoint.state[key]:
            _check_tensor(key, own, checkpoint.state[key], resizable=key in resizable)
    _check_ties(receivers, slots, checkpoint)
    return Fit(slots, sources, ties)


def _checked_slot(
    slot: Slot | None, saved: SavedWeight, ties: Mapping[Slot, Tie], medium: str
) -> Slot:
    name, format = saved.label[:200], saved.format
    if slot is None:
        raise CheckpointError(
            f"it has no layer {name!r} with a weight that can be sparse. {_OTHER_MODEL}"
        )
    if format.is_quantized:
        form, reason = format.format, why_not_format(slot, format)
    else:
        form, reason = "sparse", None if slot.is_sparse else why_not_with_ties(slot, ties)
    if reason:
        raise CheckpointError(
            f"layer {name!r} is {form} in the {medium}, and cannot be here: {reason}."
        )
    if (slot.kind.name, slot.layout.shape) != (saved.kind, saved.shape):
        raise CheckpointError(
            f"expected layer {name!r} to fit the model's {type(slot.module).__name__} of shape "
            f"{slot.layout.shape}, got a {kinds_by_name()[saved.kind].layer.__name__} of shape "
            f"{saved.shape}. {_OTHER_MODEL}"
        )
    try:
        if not format.is_quantized and (slot.is_sharded or intact_pattern(slot) != saved.pattern):
            check_can_change(slot, to=saved.pattern)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"layer {name!r}: {error}") from None
    return slot


def _match_quantized(
    by_stock_key: Mapping[str, Slot], slots: Mapping[str, Slot], checkpoint: Checkpoint
) -> dict[str, Slot]:
    """Check that a module takes one format with all its weights and names. Gives the sources."""
    quantized = [each for each in checkpoint.weights.values() if each.format.is_quantized]
    formats = {slots[each.label].module: each.format for each in quantized}
    by_key = {each.stock_key: each.format for each in quantized}
    for key, slot in by_stock_key.items():
        if (format := formats.get(slot.module)) and by_key.get(key) is not format:
            raise CheckpointError(
                f"expected all or none of the module of {key} in {format.format}, got part."
            )
    sources, identities = {}, dict[Slot, object]()
    for saved in quantized:
        name, slot = saved.label, slots[saved.label]
        if identities.setdefault(slot, saved.identity) != saved.identity:
            raise CheckpointError(f"layer {name!r} has another name, and differs under that one.")
        if saved.copy_of is None:
            continue
        source, shape = by_stock_key.get(saved.copy_of), slot.layout.stock_shape
        if source is None or source.module in formats or _stock_shape(source) != shape:
            raise CheckpointError(
                f"expected a float weight {saved.copy_of[:200]!r} of shape {shape}, of which "
                f"layer {name!r} is a copy. {_OTHER_MODEL}"
            )
        sources[name] = source
    return sources


def _stock_shape(slot: Slot) -> tuple[int, ...]:
    if slot.converted:
        return slot.layout.stock_shape
    return () if nn.parameter.is_lazy(slot.parameter) else tuple(slot.parameter.shape)


def _check_keys(expected: Iterable[str], saved: Iterable[str], medium: str) -> None:
    differences = {
        f"the {medium} lacks": sorted(set(expected) - set(saved)),
        "the model lacks": sorted(set(saved) - set(expected)),
    }
    problems = [
        f"{side} {', '.join(repr(key[:200]) for key in keys[:3])}"
        + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
        for side, keys in differences.items()
        if keys
    ]
    if problems:
        raise CheckpointError(f"{'; '.join(problems)}. {_OTHER_MODEL}")


def _check_tensor(key: str, own: object, saved: object, *, resizable: bool) -> None:
    if isinstance(own, Tensor) != isinstance(saved, Tensor):
        wanted, found = (
            "tensor" if isinstance(each, Tensor) else type(each).__name__ for each in (own, saved)
        )
        raise CheckpointError(f"expected a {wanted} for {key}, got a {found}.")
    if is_extra_state(key) or not (isinstance(own, Tensor) and isinstance(saved, Tensor)):
        return  # the module's own code decides what it takes
    if hasattr(own, "device_mesh"):
        raise CheckpointError(f"{key} is sharded. Load before sharding the model.")
    if nn.parameter.is_lazy(own):
        resizable = True
    elif own.is_inference() and not torch.is_inference_mode_enabled():
        raise CheckpointError(f"{key} was made under torch.inference_mode(). Load under it too.")
    if not resizable and own.shape != saved.shape:
        raise CheckpointError(
            f"expected {key} of shape {tuple(own.shape)}, got {tuple(saved.shape)}. {_OTHER_MODEL}"
        )
    if len({(each.is_floating_point(), each.is_complex()) for each in (own, saved)}) > 1:
        raise CheckpointError(f"expected {key} to be like {own.dtype}, got {saved.dtype}.")
    is_plain = all(
        type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided
        for each in (own, saved)
    )
    if not (resizable or own.is_meta or (is_plain and own.is_contiguous())):
        _check_writable(key, own.detach(), saved.detach())


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


def _check_writable(key: str, own: Tensor, saved: Tensor) -> None:
    """Try both halves of the copy, in ways that leave the tensor's values as they are."""
    try:
        own.clone().copy_(saved)
        if not holds_already(own, saved):
            own.copy_(own.clone())
    except Exception as error:  # a tensor subclass raises what it likes
        raise CheckpointError(f"{key} cannot take the saved values: {error}") from None


def holds_already(own: Tensor, saved: Tensor) -> bool:
    """Whether `own` is a view with nothing to load. An expanded one would take no write."""
    is_dense = own.layout == torch.strided and not (own.is_meta or nn.parameter.is_lazy(own))
    is_view = is_dense and not own.is_contiguous()
    return is_view and own.shape == saved.shape and torch.equal(own, saved.to(own))


def _check_ties(
    receivers: Mapping[str, Any], slots: Mapping[str, Slot], checkpoint: Checkpoint
) -> None:
    """One tensor can take only one value: the last would win without a word."""
    first_keys: dict[int, str] = {}
    for key, own in receivers.items():
        first = first_keys.setdefault(id(own), key)
        if isinstance(own, Tensor) and not _same(checkpoint.state[first], checkpoint.state[key]):
            raise CheckpointError(
                f"{first} and {key} are one tensor in the model, and differ in the "
                f"{checkpoint.medium}. Build the model without tying them."
            )
    first_names: dict[int, str] = {}
    for name in (name for name in slots if not checkpoint.weights[name].format.is_quantized):
        first = first_names.setdefault(id(slots[name].parameter), name)
        saved, both = [checkpoint.weights[each].pattern for each in (first, name)], (first, name)
        if saved[0] != saved[1] and saved != [intact_pattern(slots[each]) for each in both]:
            raise CheckpointError(
                f"layers {first!r} and {name!r} share their values in the model, so they cannot "
                "take the saved patterns. Build the model without tying them."
            )


def _same(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(
        *(tensor.reshape(-1).view(torch.uint8) for tensor in (first, second))
    )
