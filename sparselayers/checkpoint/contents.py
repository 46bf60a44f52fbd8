"""What a checkpoint holds, whatever file it came from."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sparselayers.checkpoint.masks import StoredMask, smallest_form
from sparselayers.core.matrix import check_values
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import pattern_at
from sparselayers.core.validation import check_value_dtype
from sparselayers.nn.conversion.kinds import kinds_by_name
from sparselayers.nn.formats.weight import Quantized, SparseWeight, prefix_of
from sparselayers.nn.slot import Slot


@dataclass(frozen=True)
class SavedWeight:
    """The weight `weight` of the module at `path`, in any format. `kind` names its kind.

    A float weight has a pattern, and its tensors are in the checkpoint's state too. A quantised
    one has a mask, which takes no index for each entry.
    """

    kind: str
    shape: tuple[int, ...]
    path: str
    weight: str
    format: Any = SparseWeight
    positions: Any = None
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # "values", and the format's extras
    dtype: torch.dtype = torch.float32  # of a quantised layer's inputs
    copy_of: str | None = None  # the stock key of a float weight that it was tied to

    @classmethod
    def of(cls, slot: Slot, path: str, format: Any, tensors: Sequence[Tensor]) -> SavedWeight:
        """From what a state dict holds for that format. Raises TypeError or ValueError."""
        (values, *buffers), layout = tensors, slot.layout
        place = slot.kind.name, layout.shape, path, slot.name, format
        if not format.is_quantized:
            check_value_dtype("values", values.dtype)
            pattern = SparsityPattern(buffers[0], buffers[1], layout.matrix_shape)
            check_values(pattern, values)
            return cls(*place, pattern, {"values": values})
        mask, matrix, extras = format(slot.name, layout, slot.pieces).unpack(buffers)
        mask = torch.ones_like(matrix, dtype=torch.bool) if mask is None else mask
        # NumPy needs no index for each entry to do this.
        kept = torch.from_numpy(matrix.cpu().numpy()[mask.cpu().numpy()])
        positions = smallest_form(mask.view(layout.shape))
        return cls(*place, positions, {"values": kept, **extras}, values.dtype)

    @property
    def label(self) -> str:
        return self.path if self.weight == "weight" else self.stock_key

    @property
    def stock_key(self) -> str:
        return key_of(self.path, self.weight)

    @property
    def keys(self) -> list[str]:
        """Those that it has in the checkpoint's state: values, row offsets and columns, or none."""
        return [] if self.format.is_quantized else list(map(self.key, self.format.tensor_names(1)))

    @property
    def values(self) -> Tensor:
        return self.tensors["values"]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return kinds_by_name()[self.kind].matrix_shape(self.shape)

    @property
    def pattern(self) -> SparsityPattern:
        """A quantised weight's is made anew each time."""
        if isinstance(self.positions, StoredMask):
            return pattern_at(self.positions.to_positions(), self.matrix_shape)
        return self.positions

    @property
    def identity(self) -> tuple[int, ...]:
        """Equal for the names of one weight."""
        return id(self.positions), *map(id, self.tensors.values())

    def key(self, part: str) -> str:
        return key_of(self.path, prefix_of(self.weight) + part)

    def state(self) -> dict[str, Tensor]:
        """What a float weight has under its `keys`."""
        tensors = self.values, self.pattern.crow_indices, self.pattern.col_indices
        return dict(zip(self.keys, tensors, strict=True))

    def quantized(self) -> Quantized:
        extras, shape = {name: each.cpu() for name, each in self.tensors.items()}, self.matrix_shape
        if len(values := extras.pop("values")) == math.prod(shape):
            return Quantized(None, values.view(shape), extras)
        mask = self.positions.to_mask().reshape(shape)
        return Quantized(mask, values.new_zeros(shape).masked_scatter_(mask, values), extras)


@dataclass(frozen=True)
class Checkpoint:
    """A state dict, in which tied keys hold the same tensor object, and its converted weights."""

    state: dict[str, Tensor]
    weights: dict[str, SavedWeight]  # by label
    source: str = "checkpoint"  # starts error messages
    version: int | None = None  # of the file's format
    medium: str = "file"  # what error messages call it
    # By the name of a stack that has lost blocks: those that it kept, and how many it had.
    depth: Mapping[str, tuple[Sequence[int], int]] = field(default_factory=dict)

    @property
    def is_quantized(self) -> bool:
        return any(saved.format.is_quantized for saved in self.weights.values())

    def renamed(self, paths: Mapping[str, str]) -> Checkpoint:
        """The same contents, with the modules in `paths` under their new names."""

        def new_key(key: str) -> str:
            path, _, name = key.rpartition(".")
            return key if paths.get(path, path) == path else key_of(paths[path], name)

        state = {new_key(key): tensor for key, tensor in self.state.items()}
        moved = [
            replace(s, path=paths.get(s.path, s.path), copy_of=s.copy_of and new_key(s.copy_of))
            for s in self.weights.values()
        ]
        weights = {each.label: each for each in moved}
        if (len(state), len(weights)) != (len(self.state), len(self.weights)):
            return self  # two names became one, and a tensor would be lost
        return replace(self, state=state, weights=weights)


def key_of(layer_name: str, tensor_name: str) -> str:
    return f"{layer_name}.{tensor_name}" if layer_name else tensor_name
