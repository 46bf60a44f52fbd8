"""Find the weights that share their memory with another tensor."""

from __future__ import annotations

import gc
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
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
    """A caller may pass a part of a model, and a Parameter does not know who else holds it."""
    alone = _references(Slot(nn.Embedding(0, 0, _weight=torch.empty(0, 0))))
    explained = optimizer_state.references()
    # Only a Parameter with references left over is worth a search of the heap.
    holders = defaultdict(list)
    for slot in slots:
        if slot.parameter is not None:
            holders[id(slot.parameter)].append(slot)
    suspects = {
        key: own
        for key, own in holders.items()
        if _references(own[0]) >= alone + len(own) + explained[key]
    }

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


def _references(slot: Slot) -> int:
    return sys.getrefcount(slot.module._parameters[slot.key])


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
