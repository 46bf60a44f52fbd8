"""Warn when pruning leaves a model larger than the dense one."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping

from torch import nn

from sparselayers.nn.slot import Slot, sparse_slots
from sparselayers.pruning.report import memory_of

_INDEX_BYTES = 4


class LargerThanDense(UserWarning):
    """A class of its own, so that a command that goes on to quantise can leave it out."""


def warn_if_larger(model: nn.Module, final: Mapping[Slot, float] | None = None) -> None:
    """`final` has the sparsity that weights are yet to reach, so that a run is warned early."""
    slots = {id(slot.parameter): slot for _, slot in sparse_slots(model)}
    sparsities = {id(slot.parameter): sparsity for slot, sparsity in (final or {}).items()}
    size, dense_size = memory_of(model)
    file_growth, slack = 0.0, 0
    for key, slot in slots.items():
        (rows, cols), values = slot.layout.matrix_shape, slot.parameter
        left = min(values.numel(), round(rows * cols * (1 - sparsities.get(key, 0))))
        size -= (values.numel() - left) * (values.itemsize + _INDEX_BYTES)
        # float32 at 50% breaks even, but for the row offsets and a rounded count.
        slack += (rows + 1) * _INDEX_BYTES + values.itemsize + _INDEX_BYTES
        # A file has a bit for each position, unless all are kept.
        gone = rows * cols - left
        file_growth += (math.ceil(rows * cols / 8) if gone else 0) - gone * values.itemsize
    if size <= dense_size + slack:
        return
    from rich import filesize  # imported late, as in the report

    width = min(slot.parameter.itemsize for slot in slots.values())
    quantizing = ", or drop the indices for inference with sl.quantize(model) or --quantize"
    warnings.warn(
        f"pruning leaves the model {size / dense_size - 1:.1%} larger than the dense one in memory "
        f"({filesize.decimal(size)} against {filesize.decimal(dense_size)})"
        f"{', and larger on file too' if file_growth > 0 else ''}. A sparse layer holds a "
        f"{_INDEX_BYTES}-byte index for each weight, so in this dtype it is smaller only above "
        f"{_INDEX_BYTES / (width + _INDEX_BYTES):.0%} sparsity. Prune further"
        f"{quantizing if any(slot.kind.generic_layer for slot in slots.values()) else ''}.",
        LargerThanDense,
        stacklevel=3,
    )
