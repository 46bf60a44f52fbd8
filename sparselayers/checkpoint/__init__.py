"""Save a model with sparse layers to one safetensors file, and load it again."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from sparselayers.checkpoint.capture import capture, inner_model
from sparselayers.checkpoint.decoding import decode
from sparselayers.checkpoint.encoding import MANIFEST
from sparselayers.checkpoint.files import read, write
from sparselayers.checkpoint.restore import convert, restore
from sparselayers.checkpoint.state_dicts import SOURCE, StateReader, may_convert
from sparselayers.core.errors import CheckpointError
from sparselayers.nn.conversion.convert import check_is_module

__all__ = ["convert_as_saved", "load", "load_state_dict", "save"]

_Model = TypeVar("_Model", bound=nn.Module)


def save(model: nn.Module, path: str | os.PathLike[str], *, format: int | None = None) -> None:
    """Write the state of `model` to the safetensors file `path`.

    If that fails or is killed, a file that is already there stays whole. A float model at 80%
    sparsity or more is written in format 1, which every release reads, and any other in the
    smaller format 2. Int8 layers with input factors need format 3. `format` asks for one of them.

    >>> sl.save(sl.SparseLinear(64, 32), "model.safetensors")
    """
    write(capture(model, format=format), path, format)


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Load the file `path` into `model`, make its layers sparse or int8 as saved, and return it.

    The model keeps its devices and dtypes; tensors on the meta device take the file's. A file that
    is damaged or does not fit raises `CheckpointError`, and the model stays as it was.

    >>> sl.save(sl.SparseLinear(64, 32, sparsity=0.75), "model.safetensors")
    >>> sl.load(nn.Linear(64, 32), "model.safetensors").nnz
    512
    """
    restore(inner_model(model), read(path))
    return model


def load_state_dict(model: _Model, state: Mapping[str, Any], *, rewind: bool = False) -> _Model:
    """Load the dict `state` into `model`, make its layers sparse or int8 as saved, and return it.

    With `rewind` the model keeps its patterns instead, and takes the state's values at those
    positions, as for a lottery ticket. A position that a sparse state lacks takes zero.
    A state that does not fit raises `CheckpointError`, and the model stays as it was.

    >>> state = sl.SparseLinear(64, 32, sparsity=0.75).state_dict()
    >>> sl.load_state_dict(nn.Linear(64, 32), state).nnz
    512
    """
    check_is_module(model)
    if not isinstance(state, Mapping):
        is_path = isinstance(state, str | os.PathLike)
        advice = " Read it with torch.load, or use sl.load." if is_path else ""
        raise TypeError(f"expected a state dict, got {type(state).__name__}.{advice}")
    inner = inner_model(model)
    if MANIFEST in state:  # the raw tensors of a file from `save`
        checkpoint = decode(state, SOURCE)
        if not rewind:
            restore(inner, checkpoint)
            return model
        if checkpoint.is_quantized:
            raise CheckpointError("expected float weights to rewind to, got int8 ones.")
        state = checkpoint.state
    reader = StateReader(inner, state)
    restore(inner, reader.rewound() if rewind else reader.as_saved())
    return model


def convert_as_saved(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Convert layers so that torch's own `load_state_dict` finds a place for each of the keys."""
    if may_convert(state) and (checkpoint := StateReader(model, state).conversions()):
        convert(model, checkpoint)
