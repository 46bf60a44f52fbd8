"""What a checkpoint holds, whatever file it came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from sparselayers.core.pattern import SparsityPattern
from sparselayers.nn import SparseBmm
from sparselayers.pruning import convertible

# The names on the left are part of the file format.
KINDS = {
    "linear": "SparseLinear",
    "embedding": "SparseEmbedding",
    "embedding_bag": "SparseEmbeddingBag",
    "bmm": "SparseBmm",
}


@dataclass(frozen=True)
class SavedLayer:
    """A sparse layer. `shape` is (rows, columns), or (batch, rows, columns) for the kind "bmm"."""

    kind: str
    shape: tuple[int, ...]
    pattern: SparsityPattern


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
        layers = {paths.get(name, name): layer for name, layer in self.layers.items()}
        return Checkpoint(state, layers, self.source)


def key_of(layer_name: str, tensor_name: str) -> str:
    return f"{layer_name}.{tensor_name}" if layer_name else tensor_name


def kind_of(module: nn.Module) -> str | None:
    """The kind of sparse layer that a module is, or could become."""
    if isinstance(module, SparseBmm):
        return "bmm"
    names = {"Linear": "linear", "Embedding": "embedding", "EmbeddingBag": "embedding_bag"}
    return names.get(convertible.kind_of(module) or "")
