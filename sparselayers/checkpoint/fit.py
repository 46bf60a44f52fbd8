"""Decide whether a checkpoint fits a model, without changing the model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.checkpoint.capture import sparse_layers
from sparselayers.checkpoint.contents import KINDS, Checkpoint, SavedLayer, key_of, kind_of
from sparselayers.core.errors import CheckpointError
from sparselayers.nn.base import INDEX_KEYS, SparseLayer
from sparselayers.pruning.convert import check_can_change
from sparselayers.pruning.convertible import find_ties, obstacle
from sparselayers.pruning.entries import shape_of

_OTHER_MODEL = "Build the model as it was built before it was pruned and saved."


def check_fit(model: nn.Module, checkpoint: Checkpoint) -> dict[str, nn.Module]:
    """Raise CheckpointError, or return the module that each saved sparse layer goes into."""
    try:
        return _match(model, checkpoint)
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.source} does not fit the model: {error}") from None


def _match(model: nn.Module, checkpoint: Checkpoint) -> dict[str, nn.Module]:
    live = model.state_dict(keep_vars=True)
    sparse = sparse_layers(model, live)
    for name in sparse.keys() - checkpoint.layers.keys():
        if key_of(name, "weight") in checkpoint.state:
            raise CheckpointError(
                f"layer {name!r} is dense in the file and sparse in the model. "
                "Load into a freshly built dense model, or call sl.densify(model) first."
            )
    receivers = dict(live)  # the tensor that each key will be loaded into, or its forerunner
    modules: dict[str, nn.Module] = {}
    paths, ties = _paths_by_weight(model), find_ties(model)
    for name, saved in checkpoint.layers.items():
        if name in sparse:
            modules[name] = sparse[name]
        else:
            weight = receivers.pop(key_of(name, "weight"), None)
            modules[name] = _stock_module(model, name, paths.get(id(weight), []), ties)
            receivers[key_of(name, "values")] = weight
            receivers.update(dict.fromkeys(key_of(name, key) for key in INDEX_KEYS))
        _check_layer(name, modules[name], saved)
    _check_keys(receivers.keys(), checkpoint.state.keys())
    resizable = {key_of(name, part) for name in modules for part in ("values", *INDEX_KEYS)}
    for key, own in receivers.items():
        if own is not None:
            _check_tensor(key, own, checkpoint.state[key], resizable=key in resizable)
    _check_ties(receivers, modules, checkpoint)
    return modules


def _paths_by_weight(model: nn.Module) -> dict[int, list[str]]:
    paths: dict[int, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if (weight := module._parameters.get("weight")) is not None:
            paths.setdefault(id(weight), []).append(path)
    return paths


def _stock_module(
    model: nn.Module, name: str, paths: list[str], ties: Mapping[nn.Module, str]
) -> nn.Module:
    if not paths:
        raise CheckpointError(f"it has no layer {name[:200]!r} with a weight. {_OTHER_MODEL}")
    module = model.get_submodule(name if name in paths else paths[0])
    if reason := obstacle(module, ties):
        raise CheckpointError(
            f"layer {name!r} is sparse in the file, and cannot be here: {reason}."
        )
    return module


def _check_layer(name: str, module: Any, saved: SavedLayer) -> None:
    shape = module._logical_shape() if isinstance(module, SparseLayer) else shape_of(module)
    if (kind_of(module), shape) != (saved.kind, saved.shape):
        raise CheckpointError(
            f"expected layer {name!r} to fit the model's {type(module).__name__} of shape {shape}, "
            f"got a {KINDS[saved.kind]} of shape {saved.shape}. {_OTHER_MODEL}"
        )
    try:
        check_can_change(module, ())
    except (TypeError, RuntimeError) as error:
        raise CheckpointError(f"layer {name!r}: {error}") from None


def _check_keys(expected: Iterable[str], saved: Iterable[str]) -> None:
    differences = {
        "the file lacks": sorted(set(expected) - set(saved)),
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


def _check_tensor(key: str, own: object, saved: Tensor, *, resizable: bool) -> None:
    if not isinstance(own, Tensor):
        raise CheckpointError(f"expected a {type(own).__name__} for {key}, got a tensor.")
    if key.rpartition(".")[2] == "_extra_state":
        return  # the module's own set_extra_state decides what it takes
    if hasattr(own, "device_mesh"):
        raise CheckpointError(f"{key} is sharded. Load the file before sharding the model.")
    if nn.parameter.is_lazy(own):
        resizable = True
    elif own.is_inference() and not torch.is_inference_mode_enabled():
        raise CheckpointError(f"{key} was made under torch.inference_mode(). Load under it too.")
    if not resizable and own.shape != saved.shape:
        raise CheckpointError(
            f"expected {key} of shape {tuple(own.shape)}, got {tuple(saved.shape)}. {_OTHER_MODEL}"
        )
    if _family(own.dtype) != _family(saved.dtype):
        raise CheckpointError(f"expected {key} to be like {own.dtype}, got {saved.dtype}.")


def _family(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def _check_ties(
    receivers: Mapping[str, Any], modules: Mapping[str, nn.Module], checkpoint: Checkpoint
) -> None:
    """One tensor can take only one value: the last would win without a word."""
    first_keys: dict[int, str] = {}
    for key, own in receivers.items():
        first = first_keys.setdefault(id(own), key)
        if own is not None and not _same(checkpoint.state[first], checkpoint.state[key]):
            raise CheckpointError(
                f"{first} and {key} are one tensor in the model, and differ in the file. "
                "Build the model without tying them."
            )
    first_names: dict[int, str] = {}
    for name, module in modules.items():
        first = first_names.setdefault(id(receivers[key_of(name, "values")]), name)
        pattern = checkpoint.layers[name].pattern
        if modules[first] is module:
            fits = checkpoint.layers[first].pattern == pattern
        else:  # two layers with one `values` cannot each move it to a new pattern
            fits = all(
                getattr(modules[user], "pattern", None) == checkpoint.layers[user].pattern
                for user in (first, name)
            )
        if not fits:
            raise CheckpointError(
                f"layers {first!r} and {name!r} share their values in the model, so they cannot "
                "take the file's patterns. Build the model without tying them."
            )


def _same(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(
        *(tensor.reshape(-1).view(torch.uint8) for tensor in (first, second))
    )
