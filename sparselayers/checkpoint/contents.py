"""What a checkpoint holds, whatever file it came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.nn.weight import keys_of


@dataclass(frozen=True)
class SavedLayer:
    """The sparse weight `weight` of the module at `path`. `kind` is the name of its kind."""

    kind: str
    shape: tuple[int, ...]
    pattern: SparsityPattern
    path: str
    weight: str = "weight"

    @property
    def label(self) -> str:
        return self.path if self.weight == "weight" else key_of(self.path, self.weight)

    @property
    def keys(self) -> list[str]:
        """Those of its values, row offsets and columns."""
        return [key_of(self.path, key) for key in keys_of(self.weight)]

    @property
    def stock_key(self) -> str:
        return key_of(self.path, self.weight)


@dataclass(frozen=True)
class Checkpoint:
    """A state dict, in which tied keys hold the same tensor object, and its sparse layers."""

    state: dict[str, Tensor]
    layers: dict[str, SavedLayer]
    source: str = "checkpoint"  # starts error messages

    def renamed(self, paths: Mapping[str, str]) -> Checkpoint:
        """The same contents, with the modules in `paths` under their new names."""
        state = {}
        for key, tensor in self.state.items():
            path, _, name = key.rpartition(".")
            state[key if paths.get(path, path) == path else key_of(paths[path], name)] = tensor
        if len(state) != len(self.state):
            return self  # two names became one, and a tensor would be lost
        moved = [
            replace(each, path=paths.get(each.path, each.path)) for each in self.layers.values()
        ]
        return Checkpoint(state, {layer.label: layer for layer in moved}, self.source)


def key_of(layer_name: str, tensor_name: str) -> str:
    return f"{layer_name}.{tensor_name}" if layer_name else tensor_name
