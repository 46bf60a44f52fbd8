"""The converted weights' part of `state_dict` and `load_state_dict`."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.process import finish
from sparselayers.core.torch_compat import holds_data, lasting_tensors
from sparselayers.nn.conversion.change import Step, change, install, intact_pattern
from sparselayers.nn.formats.weight import FROZEN, SparseWeight, weights_of
from sparselayers.nn.slot import Slot


def shape_key(name: str) -> str:
    """Where a state dict's metadata holds the shape of the weight `name`."""
    return "shape" if name == "weight" else f"{name}_shape"


def empty_weight(slot: Slot) -> Tensor:
    """What a state dict holds under the stock key of a sparse or quantised weight.

    A loader that skips unknown keys would leave a dense layer random. This shape makes it raise.
    """
    like = slot.converted.values_in(slot.module)
    empty = torch.empty(0, dtype=like.dtype, device=like.device)
    if holds_data(empty):  # accelerate keeps only one of the tensors that have the same address
        empty.set_(empty.new_empty(1).untyped_storage()[:0])
    return empty


def is_empty_weight(value: object) -> bool:
    """A real weight has at least two dimensions."""
    return isinstance(value, Tensor) and value.shape == (0,)


def load_weights(
    module: nn.Module,
    state: Mapping[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    missing: list[str],
    errors: list[str],
) -> dict[str, Any] | None:
    """Check all of a module's saved state, then take its buffers. Gives what is left to load."""
    weights, patterns, steps = weights_of(module), {}, []
    assign = metadata.get("assign_to_params_buffers", False)
    try:
        for name, weight in weights.items():
            slot, shape = Slot(module, name), weight.layout.shape
            if not (saved := _saved_tensors(slot, state, prefix, missing)):
                continue
            if (found := tuple(metadata.get(shape_key(name), shape))) != shape:
                raise ValueError(f"expected a weight of shape {shape}, got one saved as {found}.")
            if weight.is_quantized:
                steps += _repacking(slot, saved, assign)
            else:
                patterns[name] = SparsityPattern(saved[1], saved[2], weight.layout.matrix_shape)
            weight.replacements += 1
        sizes = {weights[name].keys[0]: (pattern.nnz,) for name, pattern in patterns.items()}
        for key, own in module.named_parameters(recurse=False) if patterns or steps else ():
            _check(key, state.get(prefix + key, own), sizes.get(key, own.shape), assign, own)
        for name, pattern in patterns.items():
            _take(Slot(module, name), pattern, state[prefix + weights[name].keys[0]], assign)
    except (TypeError, ValueError) as error:
        errors.append(f"While loading {prefix}{weights[name].keys[0]}: {error}")
        return None
    finish(*steps)
    taken = {prefix + key for name, weight in weights.items() for key in (name, *weight.keys[1:])}
    return {key: value for key, value in state.items() if key not in taken}


def _saved_tensors(
    slot: Slot, state: Mapping[str, Any], prefix: str, missing: list[str]
) -> list[Any]:
    """Those that make up the weight, or none if the state has none."""
    name, is_quantized = slot.name, slot.is_quantized
    is_dense = prefix + name in state and not is_empty_weight(state[prefix + name])
    if is_quantized and (is_dense or prefix + SparseWeight.keys_for(name)[0] in state):
        raise ValueError(f"the state has a float weight, and {FROZEN}")
    if is_dense:
        raise ValueError(
            f"{name} is dense in the state dict and sparse in the model. Call "
            "sl.densify(model) first, or sl.load_state_dict(model, state, rewind=True). "
            "To resume a run of sparselayers 0.1, add `version: 1` to its recipe."
        )
    keys = [prefix + key for key in (slot.keys[1:] if is_quantized else slot.keys)]
    absent = [key for key in keys if key not in state]
    if 0 < len(absent) < len(keys):  # values would land on another pattern's positions
        missing += absent
        raise ValueError(f"{', '.join(keys)} load only together; {absent[0]} is missing.")
    missing += [prefix + key for key in slot.keys[1:] if absent]
    return [] if absent else [state[key] for key in keys]


def _repacking(slot: Slot, saved: list[Any], assign: bool) -> list[Step]:
    """Give a quantised weight and its other holders the buffers of a state dict."""
    weight = slot.converted
    if all(map(operator.is_, saved, weight.buffers_in(slot.module))):
        return []
    for key, each in zip(weight.keys[1:], saved, strict=True):
        if not isinstance(each, Tensor) or each.is_meta or each.layout != torch.strided:
            raise ValueError(f"expected {key} to be an ordinary tensor that holds data.")
    with lasting_tensors():
        # Packed anew, since unpacking does not check what the kernels derive from the matrix.
        matrix, device = weight.unpack(saved), (saved[0] if assign else slot.parameter).device
        buffers, nnz = [each.to(device) for each in weight.pack(matrix)], matrix.nnz

    def take() -> None:
        for holder in slot.holders():
            holder.module._buffers.update(zip(holder.keys[1:], buffers, strict=True))
            holder.converted.nnz = nnz
        weight.prepare(slot.module)

    return [take]


def _check(key: str, saved: Any, shape: tuple[int, ...], assign: bool, own: Tensor) -> None:
    if not isinstance(saved, Tensor) or saved.shape != shape:
        found = tuple(saved.shape) if isinstance(saved, Tensor) else type(saved).__name__
        raise ValueError(f"expected {key} of shape {tuple(shape)}, got {found}.")
    lacks_data = saved.is_meta and not (own.is_meta or assign)
    if lacks_data or saved.layout != torch.strided or not saved.is_floating_point():
        raise ValueError(
            f"expected {key} to be an ordinary tensor that holds floats, "
            f"got {saved.dtype} in layout {saved.layout} on {saved.device}."
        )


def _take(slot: Slot, pattern: SparsityPattern, values: Tensor, assign: bool) -> None:
    own = slot.parameter
    pattern = pattern.to(values.device if assign else own.device)
    old = intact_pattern(slot)
    if old is not None and old.device == pattern.device and old == pattern:
        return
    if (assign or slot.is_sharded) and pattern.nnz == own.numel():
        install(slot, pattern)
        return
    copied = values.detach().to(pattern.device, copy=True)
    change(slot, pattern, None if slot.is_sharded else copied, is_loading=True)
    if assign:  # the values that come may lie on another device than those that go
        install(slot, pattern)
