"""Find the weights that share their memory with another tensor."""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sparselayers.core.process import live_instances
from sparselayers.nn.conversion import optimizer_state
from sparselayers.nn.conversion.obstacles import obstacle
from sparselayers.nn.slot import Slot, slots_of


@dataclass(frozen=True)
class Tie:
    other: str  # the name of a tensor that shares the weight's memory
    # All its holders, if they can be one sparse weight: the same Parameter, as the same matrix.
    slots: tuple[Slot, ...] = ()

    @property
    def reason(self) -> str:
        return f"its weight is tied to {self.other}"


def find_ties(model: nn.Module) -> dict[Slot, Tie]:
    """The weights that overlap another tensor, inside the model or not."""
    slots = {(slot.module, slot.key): slot for m in model.modules() for slot in slots_of(m)}
    outside = _outside(model, [slot for slot in slots.values() if not slot.is_sparse])
    ties = {}
    for places in _overlapping(model):
        held = [slots.get(place) for place in places.values()]
        own = tuple(slot for slot in held if slot is not None)
        is_one = len(own) == len(held) and not outside.keys() & own and _can_be_one(own)
        first, second = list(places)[:2]
        for name, slot in zip(places, held, strict=True):
            if slot is not None:
                ties[slot] = Tie(second if name == first else first, own if is_one else ())
    return {slot: Tie(other) for slot, other in outside.items()} | ties


def tied_to(slot: Slot, ties: Mapping[Slot, Tie]) -> Sequence[Slot | None]:
    """All the holders of its memory. None stands for those that cannot be one weight with it."""
    return (ties[slot].slots or [None]) if slot in ties else ()


def why_not_with_ties(slot: Slot, ties: Mapping[Slot, Tie]) -> str | None:
    """Why the weight cannot turn sparse, even together with all that is tied to it."""
    tie = ties.get(slot)
    return obstacle(slot) or (tie.reason if tie and not tie.slots else None)


def _overlapping(model: nn.Module) -> Iterator[dict[str, tuple[nn.Module, str]]]:
    """Sharing a storage is not enough: a checkpoint may lay all weights out in one."""
    spans = defaultdict(list)
    for path, module in model.named_modules():
        for key, tensor in _tensors_of(module):
            memory, start, end = _span_of(tensor)
            spans[memory].append((start, end, f"{path}.{key}".lstrip("."), (module, key)))
    for group in spans.values():
        runs: list[dict[str, tuple[nn.Module, str]]] = []
        reach = -1
        for start, end, name, place in sorted(group, key=lambda span: span[0]):
            runs += [{}] if start >= reach else []
            runs[-1][name], reach = place, max(reach, end)
        yield from (run for run in runs if len(run) > 1)


def _can_be_one(slots: tuple[Slot, ...]) -> bool:
    first = slots[0]
    return all(
        slot.parameter is first.parameter
        and (slot.mask is None and slot.is_sparse == first.is_sparse)
        and (slot.kind.rule_type and not obstacle(slot))
        and slot.layout == first.layout
        for slot in slots
    ) and len({slot.module for slot in slots}) == len(slots)


def _outside(model: nn.Module, slots: list[Slot]) -> dict[Slot, str]:
    """A caller may pass a part of a model, and a Parameter does not know who else holds it.

    Searching the heap is slow, so it is done only for a weight that has more references than its
    peers. An optimizer, a list or a graph holds all that are trained alike.
    """
    extra, fewest = _extra_references(model), defaultdict(list)
    for parameter in sorted(model.parameters(), key=lambda each: extra[id(each)]):
        fewest[parameter.requires_grad, parameter.grad is None].append(id(parameter))
    suspects = defaultdict(list)
    for slot in (slot for slot in slots if slot.parameter is not None):
        key, peers = id(slot.parameter), (slot.parameter.requires_grad, slot.parameter.grad is None)
        others = [extra[each] for each in fewest[peers][:2] if each != key and len(slots) > 1]
        if extra.get(key, 0) > min(others, default=0):
            suspects[key].append(slot)

    def search() -> dict[Slot, str]:
        inside = set(map(id, model.modules()))
        return {
            slot: f"the {key} of some {type(module).__name__} outside this model"
            for module in live_instances(nn.Module)
            if id(module) not in inside
            for key, tensor in _tensors_of(module)
            for slot in suspects.get(id(tensor), ())
        }

    if not (suspects and search()):
        return {}
    gc.collect()  # the holder may be garbage
    return search()


def _extra_references(model: nn.Module) -> dict[int, int]:
    """By a Parameter's id, how many references neither the model nor a known optimizer holds."""
    alone = {"": nn.Parameter(torch.empty(0))}
    base, explained = sys.getrefcount(alone[""]) - 1, optimizer_state.references()
    stores = [module._parameters for module in model.modules()]
    places = [(own, key) for own in stores for key in own.keys() if own[key] is not None]  # noqa: SIM118
    explained.update(id(own[key]) for own, key in places)
    counts = {id(own[key]): sys.getrefcount(own[key]) - base for own, key in places}
    return {key: count - explained[key] for key, count in counts.items()}


def _tensors_of(module: nn.Module) -> list[tuple[str, Tensor]]:
    stores = (vars(module).get(key, {}) for key in ("_parameters", "_buffers"))
    return [(key, each) for store in stores for key, each in store.items() if each is not None]


def _span_of(tensor: Tensor) -> tuple[object, int, int]:
    """Which memory the tensor lies in, and from where to where."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_meta or not tensor.numel():
        return id(tensor), 0, 1
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.device, tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
