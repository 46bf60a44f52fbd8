"""What a checkpoint holds, whatever file it came from."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sparselayers.checkpoint.masks import StoredMask
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import pattern_at
from sparselayers.nn.formats.weight import keys_of, prefix_of


@dataclass(frozen=True)
class SavedWeight:
    """The weight `weight` of the module at `path`. `kind` is the name of its kind."""

    kind: str
    shape: tuple[int, ...]
    path: str
    weight: str

    @property
    def label(self) -> str:
        return self.path if self.weight == "weight" else key_of(self.path, self.weight)

    @property
    def keys(self) -> list[str]:
        """Those of its values, row offsets and columns, as a sparse float weight."""
        return [key_of(self.path, key) for key in keys_of(self.weight)]

    @property
    def stock_key(self) -> str:
        return key_of(self.path, self.weight)

    def key(self, part: str) -> str:
        return key_of(self.path, prefix_of(self.weight) + part)


@dataclass(frozen=True)
class SavedLayer(SavedWeight):
    """A sparse float weight. Its tensors are in the checkpoint's state."""

    pattern: SparsityPattern


@dataclass(frozen=True)
class SavedInt8(SavedWeight):
    """An int8 weight. It has no index for each entry, and nothing in the checkpoint's state."""

    mask: StoredMask
    values: Tensor
    scales: Tensor
    factors: Tensor | None  # of the inputs
    dtype: torch.dtype  # of the layer's inputs
    copy_of: str | None  # the stock key of a float weight that it was tied to

    def make_pattern(self) -> SparsityPattern:
        rows = len(self.scales)
        return pattern_at(self.mask.to_positions(), (rows, math.prod(self.shape) // rows))


@dataclass(frozen=True)
class Checkpoint:
    """A state dict, in which tied keys hold the same tensor object, and its converted weights."""

    state: dict[str, Tensor]
    layers: dict[str, SavedLayer]
    quantized: dict[str, SavedInt8] = field(default_factory=dict)
    source: str = "checkpoint"  # starts error messages
    version: int | None = None  # of the file's format
    medium: str = "file"  # what error messages call it

    def renamed(self, paths: Mapping[str, str]) -> Checkpoint:
        """The same contents, with the modules in `paths` under their new names."""

        def new_key(key: str) -> str:
            path, _, name = key.rpartition(".")
            return key if paths.get(path, path) == path else key_of(paths[path], name)

        state = {new_key(key): tensor for key, tensor in self.state.items()}
        layers = [replace(s, path=paths.get(s.path, s.path)) for s in self.layers.values()]
        moved = [
            replace(s, path=paths.get(s.path, s.path), copy_of=s.copy_of and new_key(s.copy_of))
            for s in self.quantized.values()
        ]
        quantized = {each.label: each for each in moved}
        if (len(state), len(quantized)) != (len(self.state), len(self.quantized)):
            return self  # two names became one, and a tensor would be lost
        by_label = {each.label: each for each in layers}
        return replace(self, state=state, layers=by_label, quantized=quantized)


def key_of(layer_name: str, tensor_name: str) -> str:
    return f"{layer_name}.{tensor_name}" if layer_name else tensor_name
