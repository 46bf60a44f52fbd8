"""Read a folder's weights as a checkpoint for one model, which may be of another class."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from sparselayers.checkpoint.capture import plain_path, slots_by_key
from sparselayers.checkpoint.contents import Checkpoint, key_of
from sparselayers.checkpoint.decoding import decode
from sparselayers.checkpoint.encoding import MANIFEST
from sparselayers.checkpoint.files import read_tensors
from sparselayers.checkpoint.state_dicts import StateReader
from sparselayers.core.errors import CheckpointError

_OUR_ENDINGS = (MANIFEST, "crow_indices", ".packed", "_packed_0")


def read_weights(files: Sequence[str | os.PathLike[str]]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in map(os.fsdecode, files):
        if not file.endswith(".bin"):
            tensors |= read_tensors(file, must_be_ours=False)
            continue
        seen: dict[object, Tensor] = {}  # tied keys are unpickled as views of one storage
        for key, each in load_state_dict(file).items():
            view = (each.data_ptr() or key, each.shape, each.stride())
            tensors[key] = seen.setdefault(view, each)
    return tensors


def are_ours(keys: Iterable[str]) -> bool:
    """Whether these are of a file from `sl.save`, or of a sparse or int8 model's state dict."""
    return any(key.endswith(_OUR_ENDINGS) for key in keys)


def checkpoint_for(
    model: Any, tensors: Mapping[str, Tensor], source: str, place: Callable[[str], str] = str
) -> Checkpoint:
    """`place` gives the model's name for a saved module."""
    if MANIFEST in tensors:
        return _renamed(decode(tensors, source), place)
    if not are_ours(tensors):
        raise CheckpointError(
            f"{source}: expected a file from sl.save or a sparse model's state dict, got a dense "
            "model. Load it with transformers; sl.sparsify(model) then adopts any zeros."
        )
    state = _renamed(Checkpoint(dict(tensors), {}), place).state
    return replace(StateReader(model, state).as_saved(), source=source)


def adapted_checkpoint(
    model: Any, tensors: Mapping[str, Tensor], source: str
) -> tuple[Checkpoint, set[str]]:
    """The part that a model of any class can take, and the keys that it has no place for."""
    checkpoint = checkpoint_for(model, tensors, source, _place_finder(model))
    own = model.state_dict(keep_vars=True)
    slots, unused = slots_by_key(model, own), stock_keys(checkpoint) - own.keys()
    if unused == stock_keys(checkpoint):
        raise CheckpointError(
            f"{source}: expected the weights of a {type(model).__name__}, got only others, such "
            f"as {min(unused, default='none')!r}. Load it with the class that it was saved from."
        )

    # What has another size is left to transformers, which raises or starts it afresh, as asked.
    shapes = {key: slot.layout.shape for key, slot in slots.items()}
    layers = {k: w for k, w in checkpoint.weights.items() if shapes.get(w.stock_key) == w.shape}
    parts = {key for layer in layers.values() for key in layer.keys}
    state = {
        key: tensor
        for key, tensor in checkpoint.state.items()
        if key in parts or (key in own and own[key].shape == tensor.shape)
    }
    taken = replace(checkpoint, state=state, weights=layers)

    # Add the keys that the model ties to saved ones, such as a head that the file lacks.
    present, converted = stock_keys(taken), converted_weights(taken)
    sources = {id(tensor): key for key, tensor in own.items() if key in present}
    for key, tensor in own.items():
        if key in present or (tied_to := sources.get(id(tensor))) is None:
            continue
        if (saved := converted.get(tied_to)) is None:
            state[key] = state[tied_to]
        elif key in slots:
            path, _, name = key.rpartition(".")
            twin = replace(saved, kind=slots[key].kind.name, path=path, weight=name)
            layers[twin.label] = twin
            pairs = zip(saved.keys, twin.keys, strict=True)
            state |= {new: state[old] for old, new in pairs if old in state}
    return taken, unused


def tie_as_saved(model: Any, checkpoint: Checkpoint) -> None:
    """Give the model empty parameters with the checkpoint's ties, whatever its config says."""
    converted = converted_weights(checkpoint)
    parameters: dict[int, nn.Parameter] = {}
    for key, own in list(model.named_parameters(remove_duplicate=False)):
        path, _, name = key.rpartition(".")
        empty = nn.Parameter(torch.empty_like(own, device="meta"), own.requires_grad)
        if saved := converted.get(key):
            values = checkpoint.state[saved.keys[0]] if saved.keys else saved.values
            empty = parameters.setdefault(id(values), empty)
        elif (tensor := checkpoint.state.get(key, own)) is not own and tensor.shape == own.shape:
            empty = parameters.setdefault(id(tensor), empty)
        model.get_submodule(path)._parameters[name] = empty
    named, ties = dict(model.named_parameters(remove_duplicate=False)), model.all_tied_weights_keys
    for target, source in list(ties.items()):
        if named.get(target) is not named.get(source):
            del ties[target]


def converted_weights(checkpoint: Checkpoint) -> dict[str, Any]:
    """The sparse and int8 weights, by the keys that they have in a dense model."""
    return {each.stock_key: each for each in checkpoint.weights.values()}


def stock_keys(checkpoint: Checkpoint) -> set[str]:
    """The keys of the dense model that it stands for."""
    parts = {key for layer in checkpoint.weights.values() for key in layer.keys}
    return (checkpoint.state.keys() - parts) | converted_weights(checkpoint).keys()


def _renamed(checkpoint: Checkpoint, new_path: Callable[[str], str]) -> Checkpoint:
    paths = {key.rpartition(".")[0] for key in stock_keys(checkpoint)}
    return checkpoint.renamed({path: new_path(path) for path in paths})


def _place_finder(model: Any) -> Callable[[str], str]:
    """A class with a head holds the base model under a prefix, and transformers renames modules.

    Its conversions of values are for files in a model's original form, which ours never are.
    """
    paths, prefix = {key.rpartition(".")[0] for key in model.state_dict()}, model.base_model_prefix
    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]

    def place(saved: str) -> str:
        if (saved := plain_path(saved)) in paths:
            return saved
        renamed = rename_source_key(key_of(saved, "weight"), renamings, [])[0].rpartition(".")[0]
        for path in (saved, renamed):
            without = f"{path}.".removeprefix(f"{prefix}.").rstrip(".")
            for candidate in (path, f"{prefix}.{path}".rstrip("."), without):
                if candidate in paths:
                    return candidate
        return saved

    return place
