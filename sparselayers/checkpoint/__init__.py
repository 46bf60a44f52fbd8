"""Save a model with sparse layers to one safetensors file, and load it again."""

from __future__ import annotations

import os

from torch import nn

from sparselayers.checkpoint.capture import capture, inner_model
from sparselayers.checkpoint.files import read, write
from sparselayers.checkpoint.restore import restore

__all__ = ["load", "save"]


def save(model: nn.Module, path: str | os.PathLike[str], *, format: int | None = None) -> None:
    """Write the model's state. If that fails or is killed, a file already at `path` stays whole.

    A float model at 80% sparsity or more is written in format 1, which every release reads, and
    any other in the smaller format 2. `format` asks for one of them.
    """
    write(capture(model, format=format), path, format)


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Load a file from `save` into `model`, making its layers sparse or int8 as the file's are.

    The model keeps its devices and dtypes; tensors on the meta device take the file's. A file that
    is damaged or does not fit raises `CheckpointError`, and the model stays as it was.
    """
    restore(inner_model(model), read(path))
    return model
