"""The one place where a module's weights turn int8, take other bytes, or turn float again.

As in `change.py`, all is computed first. What comes back are steps for `finish`.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparselayers.core.process import finish
from sparselayers.core.torch_compat import holds_data, lasting_tensors
from sparselayers.nn.conversion import device_hooks, events, optimizer_state
from sparselayers.nn.conversion.change import Step, become, has_stock_class, mask_hooks
from sparselayers.nn.conversion.kinds import STOCK_CLASS
from sparselayers.nn.conversion.obstacles import obstacle
from sparselayers.nn.conversion.ties import Tie
from sparselayers.nn.formats.int8_weight import Int8Weight, Rounded, int8_keys, int8_weights, packed
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.ops import int8

FROZEN = (
    "an int8 weight cannot be trained or changed. Do that before sl.quantize, or make the "
    "weights float again with sl.densify, on the model or on that layer alone."
)


class _LiveModules(weakref.WeakSet[nn.Module]):
    """Every module that has had int8 weights."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def holders(self) -> dict[int, list[Slot]]:
        """By the id of each placeholder."""
        holders = defaultdict(list)
        for module in list(self):
            for name, weight in int8_weights(module).items():
                holders[id(weight.values_in(module))].append(Slot(module, name))
        return holders

    def _before_optimizer_step(self, optimizer: Optimizer) -> None:
        """It would train the biases and norms, and pass over the weights without a word."""
        held = (each for group in optimizer.param_groups for each in group["params"] if self)
        empty = {id(each) for each in held if each.requires_grad and not each.numel()}
        if empty and empty & self.holders().keys():
            raise RuntimeError(
                f"{type(optimizer).__name__} holds a quantised layer's weight, and {FROZEN} To "
                "train other parameters alone, call requires_grad_(False) on the int8 layers."
            )


_live = _LiveModules()


def note_live(module: nn.Module) -> None:
    events.install_hooks()
    _live.add(module)
    optimizer_state.step_watchers.add(_live)


@dataclass(frozen=True)
class Freezing:
    """One weight, packed, and the slots that are to hold it."""

    slots: Sequence[Slot]
    buffers: Sequence[Tensor]
    nnz: int
    placeholder: nn.Parameter
    source: Slot | None


def why_not_int8(slot: Slot) -> str | None:
    module, kind = slot.module, slot.kind
    if kind.int8_layer is None:
        return f"{kind.rule_type or type(module).__name__} layers have no int8 form"
    if slot.is_sharded:
        return "it is sharded by FSDP2 or tensor parallelism"
    if (reason := obstacle(slot)) or slot.is_int8:
        return reason
    if isinstance(module, kind.layer) and not has_stock_class(slot):
        return f"what {type(module).__name__} adds to {kind.layer.__name__} would be lost"
    if not math.prod(slot.layout.shape):
        return "its weight is empty"
    if taken := [key for key in _keys_of(slot) if hasattr(module, key)]:
        return f"it has an attribute {taken[0]!r}, which an int8 layer needs for itself"
    return None


def freezing(
    slots: Sequence[Slot],
    matrix: Rounded,
    ties: Mapping[Slot, Tie],
    source: Slot | None = None,
    dtype: torch.dtype | None = None,
) -> Freezing:
    """For slots that hold one Parameter. On the meta device they take the matrix's, and `dtype`."""
    first, parameter = slots[0], slots[0].parameter
    events.announce(events.before_move, parameter)
    tied = (ties[first].slots or [None]) if first in ties else ()
    is_kept_by_others = not {*first.holders(), *tied} <= set(slots)
    with lasting_tensors():
        buffers = packed(matrix, first.layout, first.pieces)
        if parameter.is_meta:
            parameter = nn.Parameter(buffers[0].new_empty(0, dtype=dtype), parameter.requires_grad)
        elif is_kept_by_others:
            parameter = nn.Parameter(parameter.new_empty(0), parameter.requires_grad)
        buffers = [each.to(parameter.device) for each in buffers]
    return Freezing(slots, buffers, matrix.nnz, parameter, source)


def steps_to_int8(weights: Sequence[Freezing]) -> list[Step]:
    """`weights` must cover all the weights of each module that they touch."""
    steps: list[Step] = []
    for module, given in _by_module(weights).items():
        hooks = module._forward_pre_hooks
        steps += [_reclassing_to_int8(module, given), functools.partial(note_live, module)]
        steps += [functools.partial(hooks.pop, number, None) for number in _mask_hooks(module)]
    return steps + [_refilling(each.placeholder, each.placeholder.new_empty(0)) for each in weights]


def run_in_int8(weights: Sequence[Freezing], action: Callable[[], Any]) -> Any:
    """Call `action` while the modules compute in int8. Their float weights then come back."""
    modules = _by_module(weights)
    undo = [functools.partial(become, each, type(each), vars(each)) for each in modules]
    try:
        for module, given in modules.items():
            masks, hooks = _mask_hooks(module), module._forward_pre_hooks
            _reclassing_to_int8(module, given)()
            module._forward_pre_hooks = {key: hooks[key] for key in hooks if key not in masks}
        return action()
    finally:
        finish(*undo)


def _by_module(weights: Sequence[Freezing]) -> dict[nn.Module, dict[str, Freezing]]:
    modules: dict[nn.Module, dict[str, Freezing]] = defaultdict(dict)
    for weight in weights:
        for slot in weight.slots:
            modules[slot.module][slot.name] = weight
    return modules


def _mask_hooks(module: nn.Module) -> list[int]:
    return [number for slot in slots_of(module) for number in mask_hooks(slot)]


def steps_to_load(slot: Slot, saved: Sequence[Tensor], device: torch.device) -> list[Step]:
    """Give a weight and its other holders the buffers of a state dict, or raise ValueError."""
    with lasting_tensors():
        # Packed anew, since unpacking does not check what the kernels derive from the matrix.
        matrix = slot.int8.unpacked(*saved)
        buffers = [each.to(device) for each in packed(matrix, slot.layout, len(saved) - 1)]
        for piece in buffers[1:]:
            if holds_data(piece) and not piece.is_cpu:
                int8.remember_header(piece)
    steps: list[Step] = []
    for module, name in _live.holders()[id(slot.parameter)] if slot.int8.is_shared else [slot]:
        weight = replace(int8_weights(module)[name], nnz=matrix.nnz)
        own = dict(zip(weight.keys[1:], buffers, strict=True))
        steps += [functools.partial(module._buffers.update, own)]
        steps += [functools.partial(int8_weights(module).update, {name: weight})]
    return steps


def steps_to_stock(modules: Iterable[nn.Module]) -> list[Step]:
    """Other holders of their weights follow. A copy is tied again if its source is unchanged."""
    holders, waiting, steps = _live.holders(), list(modules), []
    parameters: dict[int, nn.Parameter] = {}
    for module in waiting:
        for name, weight in int8_weights(module).items():
            slot = Slot(module, name)
            if id(own := slot.parameter) in parameters:
                continue
            waiting += [other.module for other in holders[id(own)]]
            parameters[id(own)] = weight.source.parameter if _can_tie_again(slot) else own
            if parameters[id(own)] is own:
                with lasting_tensors():
                    steps.append(_refilling(own, slot.stock_tensor().contiguous()))
    return [*steps, *(_reclassing_to_stock(each, parameters) for each in dict.fromkeys(waiting))]


def _can_tie_again(slot: Slot) -> bool:
    own, source = slot.parameter, slot.int8.source
    if source is None or source.key != source.name or (other := source.parameter) is None:
        return False
    like = (slot.layout.stock_shape, own.dtype, own.device)
    if (other.shape, other.dtype, other.device) != like:
        return False
    if other.is_meta:
        return True
    scales, *pieces = (getattr(slot.module, key) for key in slot.keys[1:])
    matrix = slot.int8.unpacked(scales, *pieces)
    return matrix.is_rounding_of(slot.layout.as_matrix(other.detach()))


def _keys_of(slot: Slot) -> tuple[str, ...]:
    return int8_keys(slot.name, slot.pieces)


def _refilling(parameter: nn.Parameter, data: Tensor) -> Step:
    def refill() -> None:
        parameter.grad = None
        with lasting_tensors(), torch.inference_mode(parameter.is_inference()), torch.no_grad():
            parameter.set_(data)  # type: ignore[call-overload]
        optimizer_state.forget(parameter)
        events.announce(events.after_move, parameter)

    return refill


def _reclassing_to_int8(module: nn.Module, given: Mapping[str, Freezing]) -> Step:
    kind, attributes = Slot(module).kind, dict(vars(module))
    weights, parameters, buffers = {}, {}, dict(module._buffers)
    for name in kind.weight_names(module):
        slot, own = Slot(module, name), given[name]
        weight = Int8Weight(slot.layout, _keys_of(slot), own.nnz, own.source, len(own.slots) > 1)
        weights[name] = weight
        parameters[slot.key] = (weight.keys[0], own.placeholder)
        for key in slot.keys:
            buffers.pop(key, None)
        buffers.update(zip(weight.keys[1:], own.buffers, strict=True))
        attributes.pop(name, None)  # where torch.nn.utils.prune keeps the masked weight
    if not (isinstance(module, kind.layer) or int8_weights(module)):
        attributes.update({STOCK_CLASS: type(module), "_sparse_weights": weights})
        kind.to_sparse(attributes)
    for key in ("_sparse_weights", "_observers"):
        attributes.pop(key, None)
    attributes.update(_int8_weights=weights, _buffers=buffers)
    cls = kind.int8_layer_for(attributes.setdefault(STOCK_CLASS, kind.stock))
    return _reclassing(module, cls, attributes, parameters)


def _reclassing_to_stock(module: nn.Module, by_placeholder: Mapping[int, nn.Parameter]) -> Step:
    attributes, parameters = dict(vars(module)), {}
    buffers = attributes["_buffers"] = dict(module._buffers)
    for name, weight in attributes.pop("_int8_weights").items():
        parameters[weight.keys[0]] = (name, by_placeholder[id(weight.values_in(module))])
        for key in weight.keys[1:]:
            del buffers[key]
    Slot(module).kind.to_stock(attributes)
    return _reclassing(module, attributes.pop(STOCK_CLASS), attributes, parameters)


def _reclassing(
    module: nn.Module, cls: type, attributes: dict[str, Any], replaced: Mapping[str, Any]
) -> Step:
    """`replaced` gives a new key and Parameter for an old key. Their order stays."""
    pairs = (replaced.get(key, (key, each)) for key, each in module._parameters.items())
    attributes["_parameters"] = dict(pairs)
    device_hooks.rebind(module, cls, attributes)
    return functools.partial(become, module, cls, attributes)
