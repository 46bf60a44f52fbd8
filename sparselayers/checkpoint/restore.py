"""Put a checkpoint into a model: all of it, or nothing."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.checkpoint.capture import inner_model, plain_path
from sparselayers.checkpoint.contents import Checkpoint, key_of
from sparselayers.checkpoint.fit import check_fit
from sparselayers.core.errors import CheckpointError
from sparselayers.core.pattern import SparsityPattern, trusted_pattern
from sparselayers.nn.base import INDEX_KEYS, SparseLayer
from sparselayers.pruning.convert import adapt_parents, convert_in_place


def restore(model: nn.Module, checkpoint: Checkpoint) -> None:
    model = inner_model(model)
    checkpoint = checkpoint.renamed(_compiled_paths(model))
    modules = check_fit(model, checkpoint)
    if any(_has_own_loading_code(module) for module in model.modules()):
        _rehearse(model, checkpoint)
    _apply(model, modules, checkpoint)


def _compiled_paths(model: nn.Module) -> dict[str, str]:
    """From a module's name in a file to its name in this model's state dict."""
    paths = (key.rpartition(".")[0] for key in model.state_dict(keep_vars=True))
    return {plain_path(path): path for path in paths}


def _has_own_loading_code(module: nn.Module) -> bool:
    methods = (type(module)._load_from_state_dict, type(module).set_extra_state)
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks) or any(
        not method.__module__.startswith(("torch.", "sparselayers.")) for method in methods
    )


def _rehearse(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Whether a module's own code takes the state can be learnt only by running it, on a copy."""
    try:
        understudy = copy.deepcopy(model)
    except (TypeError, RuntimeError):
        return  # such a model has no way back, and refusing it would help nobody
    try:
        _apply(understudy, check_fit(understudy, checkpoint), checkpoint)
    except Exception as error:
        raise CheckpointError(f"{checkpoint.source} does not fit the model: {error}") from error


def _apply(model: nn.Module, modules: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    taken: set[int] = set()
    for name, module in modules.items():
        if isinstance(module, SparseLayer):
            continue
        values = checkpoint.state[key_of(name, "values")]
        like = values if module.weight.is_meta else module.weight
        pattern = _take(checkpoint.layers[name].pattern, like.device, taken)
        convert_in_place(module, pattern, values.to(like.device, like.dtype, copy=True))
    _materialize(model, modules, checkpoint)
    for name, layer in modules.items():
        if layer.col_indices.is_meta:
            layer._install(_take(checkpoint.layers[name].pattern, layer.values.device, taken))
    state = model.state_dict()  # for the modules' versions, which it carries
    for key, saved in checkpoint.state.items():
        # A module keeps its extra state as given, and `saved` may be a view of the file.
        state[key] = saved.clone() if key.endswith("_extra_state") else saved
    nn.Module.load_state_dict(model, state)
    adapt_parents(model)


def _materialize(model: nn.Module, layers: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """Give memory to the tensors on the meta device. Unlike `to_empty`, this keeps ties."""
    indices = {key_of(name, key) for name in layers for key in INDEX_KEYS}
    live = model.state_dict(keep_vars=True)
    real: dict[int, Tensor] = {}
    for key, own in live.items():
        if own.is_meta and key not in indices and id(own) not in real:
            empty = torch.empty_like(checkpoint.state[key])
            is_parameter = isinstance(own, nn.Parameter)
            real[id(own)] = nn.Parameter(empty, own.requires_grad) if is_parameter else empty
    for module in model.modules():
        stores: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
        for store in stores:
            store.update({key: real[id(own)] for key, own in store.items() if id(own) in real})


def _take(pattern: SparsityPattern, device: torch.device, taken: set[int]) -> SparsityPattern:
    """The first layer gets the checkpoint's own pattern; no two may share index buffers."""
    if id(pattern) not in taken:
        taken.add(id(pattern))
        return pattern.to(device)
    crow, col = pattern.crow_indices.to(device), pattern.col_indices.to(device)
    return trusted_pattern(crow, col, pattern.shape)
