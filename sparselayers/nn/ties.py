"""Find the weights that share their memory with another tensor."""

from __future__ import annotations

import gc
import sys
from collections import defaultdict

import torch
from torch import Tensor, nn

from sparselayers.core.process import live_instances
from sparselayers.nn import optimizer_state
from sparselayers.nn.slot import Slot, slots_of

Place = tuple[nn.Module, str]


def find_ties(model: nn.Module) -> dict[Slot, str]:
    """For each weight that overlaps another tensor, inside the model or not, that tensor's name."""
    slots = {(slot.module, slot.key): slot for m in model.modules() for slot in slots_of(m)}
    ties = _outside(model, [slot for slot in slots.values() if not slot.is_sparse])
    spans: dict[object, list[tuple[int, int, str, Place]]] = defaultdict(list)
    for path, module in model.named_modules():
        for key, tensor in _tensors_of(module):
            memory, start, end = _span_of(tensor)
            spans[memory].append((start, end, f"{path}.{key}".lstrip("."), (module, key)))
    # Sharing a storage is not enough: a checkpoint may lay all weights out in one.
    for group in spans.values():
        furthest, *rest = sorted(group, key=lambda span: span[0])
        for span in rest:
            for one, other in ((span, furthest), (furthest, span)) * (span[0] < furthest[1]):
                if one[3] in slots:
                    ties.setdefault(slots[one[3]], other[2])
            furthest = span if span[1] > furthest[1] else furthest
    return ties


def _outside(model: nn.Module, slots: list[Slot]) -> dict[Slot, str]:
    """A caller may pass a part of a model, and a Parameter does not know who else holds it."""
    alone = _references(Slot(nn.Embedding(0, 0, _weight=torch.empty(0, 0))))
    explained = optimizer_state.references()
    # Only a Parameter with references left over is worth a search of the heap.
    suspects = {id(s.parameter): s for s in slots if s.parameter is not None}
    suspects = {key: s for key, s in suspects.items() if _references(s) > alone + explained[key]}

    def search() -> dict[Slot, str]:
        inside = set(map(id, model.modules()))
        return {
            suspects[id(tensor)]: f"the {key} of a {type(module).__name__} outside this model"
            for module in live_instances(nn.Module)
            if id(module) not in inside
            for key, tensor in _tensors_of(module)
            if id(tensor) in suspects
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
