"""Take a model's state as a Checkpoint. Only quantised weights are copied, as they are unpacked."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.checkpoint.contents import Checkpoint, SavedWeight, key_of
from sparselayers.checkpoint.encoding import check_format
from sparselayers.nn.slot import Slot, quantized_slots, slots_of
from sparselayers.pruning.allocation.depth import shortened_stacks
from sparselayers.pruning.selection.targets import unwrapped

_OTHER_QUANTIZER = (
    "If another library has quantised the model, use sl.quantize(model, dense=True) in its place, "
    "or save the model before that step."
)


def capture(
    model: nn.Module, state_dict: Mapping[str, Any] | None = None, *, format: int | None = None
) -> Checkpoint:
    """`state_dict`, if given, stands for the model's own, as when it was gathered from shards."""
    model = inner_model(model)
    check_format(format, is_quantized=any(quantized_slots(model)))
    live = model.state_dict(keep_vars=True)
    state: dict[str, Tensor] = {}
    seen: dict[Hashable, Tensor] = {}
    for key, tensor in (live if state_dict is None else state_dict).items():
        _check_savable(key, tensor)
        state[key] = seen.setdefault(_identity(tensor), tensor.detach())
    paths = {path: plain_path(path) for path in (key.rpartition(".")[0] for key in state)}
    weights = _saved_weights(slots_by_key(model, live), state)
    depth = {plain_path(name): kept for name, kept in shortened_stacks(model).items()}
    return Checkpoint(state, weights, depth=depth).renamed(paths)


def plain_path(path: str) -> str:
    """A module's name without the marks that torch.compile of a block leaves in it."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def inner_model(model: nn.Module) -> nn.Module:
    """The model without its wrappers, so that a file does not depend on them."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"expected an nn.Module and then a path, got {type(model).__name__} for the model."
        )
    return unwrapped(model)


def slots_by_key(model: nn.Module, live: Mapping[str, Any]) -> dict[str, Slot]:
    """The weights by their Parameter's key in the state dict `live`, which wrappers may shorten."""
    # The holders of a tied Parameter come in the same order here and there.
    waiting: dict[tuple[int, str], deque[Slot | None]] = defaultdict(deque)
    for _, module in model.named_modules(remove_duplicate=False):
        slots = {slot.key: slot for slot in slots_of(module)}
        for key, parameter in module._parameters.items():
            waiting[id(parameter), key].append(slots.get(key))
    queues = ((key, waiting[id(tensor), key.rpartition(".")[2]]) for key, tensor in live.items())
    return {key: slot for key, queue in queues if queue and (slot := queue.popleft())}


def _saved_weights(slots: Mapping[str, Slot], state: dict[str, Tensor]) -> dict[str, SavedWeight]:
    """Quantised weights leave `state`. What `load` would refuse must not replace a good file."""
    paths = {slot: key.rpartition(".")[0] for key, slot in slots.items()}
    weights, made = {}, dict[Hashable, SavedWeight]()
    held = dict(state)  # keeps the tensors, and so their ids, alive
    for key, slot in slots.items():
        if (weight := slot.converted) is None:
            continue
        path, source = key.rpartition(".")[0], weight.source
        keys = [key_of(path, each) for each in slot.keys]
        if missing := [each for each in keys if each not in state]:
            raise ValueError(f"expected {missing[0]} in the state dict, got none.")
        tensors = [state.pop(each) if weight.is_quantized else held[each] for each in keys]
        own = tensors[1:] if weight.is_quantized else tensors
        if (identity := (slot.kind, slot.layout, *map(id, own))) not in made:
            try:
                saved = SavedWeight.of(slot, path, slot.format, tensors)
            except (TypeError, ValueError) as error:
                label = slot.label(path)
                raise ValueError(f"cannot save the inconsistent layer {label!r}: {error}") from None
            made[identity] = replace(saved, positions=slot.pattern) if slot.is_sparse else saved
        copy_of = key_of(paths[source], source.name) if source in paths else None
        saved = replace(made[identity], path=path, weight=slot.name, copy_of=copy_of)
        weights[saved.label] = saved
    return weights


def _identity(tensor: Tensor) -> Hashable:
    if tensor.numel() == 0:
        return id(tensor)
    layout = (tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), tensor.dtype, layout


def _check_savable(key: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"expected only tensors in the model's state, got {type(tensor).__name__} for {key}. "
            "A checkpoint pickles nothing: keep that state in a tensor."
            + (f" {_OTHER_QUANTIZER}" if isinstance(tensor, torch.dtype) else "")
        )
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{key} holds no data yet. Load or initialise the model before saving.")
    if hasattr(tensor, "device_mesh"):
        raise TypeError(
            f"{key} is sharded over several processes. Save with torch.distributed.checkpoint, or "
            "gather the full state dict, load it into an unsharded model and save that."
        )
    # A subclass that computes for itself may have no bytes, or bytes that are not its values.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not tensor.is_nested:
        library = type(tensor).__module__.partition(".")[0]
        raise TypeError(
            f"expected {key} to be an ordinary tensor, got {library}'s tensor subclass "
            f"{type(tensor).__name__}, which a file cannot hold. {_OTHER_QUANTIZER}"
        )
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(
            f"expected {key} to be an ordinary tensor, got {tensor.dtype} in {tensor.layout}. "
            "Register it with persistent=False, or keep it in a sparse layer."
        )
