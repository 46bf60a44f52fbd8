"""Take a model's state as a Checkpoint, without copying it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.checkpoint.contents import Checkpoint, SavedLayer, key_of, kind_of
from sparselayers.nn.base import SparseLayer
from sparselayers.pruning.targets import unwrapped


def capture(model: nn.Module, state_dict: Mapping[str, Any] | None = None) -> Checkpoint:
    """`state_dict`, if given, stands for the model's own, as when it was gathered from shards."""
    model = inner_model(model)
    live = model.state_dict(keep_vars=True)
    state: dict[str, Tensor] = {}
    seen: dict[Hashable, Tensor] = {}
    for key, tensor in (live if state_dict is None else state_dict).items():
        _check_savable(key, tensor)
        state[key] = seen.setdefault(_identity(tensor), tensor.detach())
    layers = {}
    for name, layer in sparse_layers(model, live).items():
        kind = kind_of(layer)
        if kind is None:
            raise TypeError(f"expected one of the library's layers, got {type(layer).__name__}.")
        layers[name] = SavedLayer(kind, layer._logical_shape(), layer.pattern)
        for part in ("values", "crow_indices", "col_indices"):
            if key_of(name, part) not in state:
                raise ValueError(f"expected {key_of(name, part)} in the state dict, got none.")
    paths = (key.rpartition(".")[0] for key in state)
    return Checkpoint(state, layers).renamed({path: plain_path(path) for path in paths})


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


def sparse_layers(model: nn.Module, live: Mapping[str, Any]) -> dict[str, SparseLayer]:
    """The sparse layers by their name in the state dict `live`, which wrappers may shorten."""
    owners = {
        id(module.col_indices): module
        for module in model.modules()
        if isinstance(module, SparseLayer)
    }
    return {
        key.rpartition(".")[0]: owners[id(tensor)]
        for key, tensor in live.items()
        if id(tensor) in owners and key.rpartition(".")[2] == "col_indices"
    }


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
        )
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{key} holds no data yet. Load or initialise the model before saving.")
    if hasattr(tensor, "device_mesh"):
        raise TypeError(
            f"{key} is sharded over several processes. Save with torch.distributed.checkpoint, or "
            "gather the full state dict, load it into an unsharded model and save that."
        )
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(
            f"expected {key} to be an ordinary tensor, got {tensor.dtype} in {tensor.layout}. "
            "Register it with persistent=False, or keep it in a sparse layer."
        )
