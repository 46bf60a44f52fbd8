"""What in a model is sparse, and what pruning had to leave alone."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from sparselayers.nn.convert import SKIP_NOTE, check_is_module
from sparselayers.nn.slot import sparse_slots
from sparselayers.pruning.targets import unwrapped


@dataclass(frozen=True)
class LayerReport:
    """One sparse layer. `shape` is the weight's, (out, in) for a linear layer."""

    type: str
    shape: tuple[int, ...]
    nnz: int
    numel: int

    @property
    def sparsity(self) -> float:
        return 1 - self.nnz / self.numel if self.numel else 0.0


@dataclass(frozen=True, repr=False)
class Report:
    """The sparse layers, and why others were skipped, by module name. It prints as a table.

    `nnz`, `numel` and `sparsity` are over the sparse layers. `parameters` counts every parameter
    that the model stores, and `dense_parameters` those of its dense form.
    """

    layers: Mapping[str, LayerReport]
    skipped: Mapping[str, str]
    parameters: int

    @property
    def nnz(self) -> int:
        return sum(layer.nnz for layer in self.layers.values())

    @property
    def numel(self) -> int:
        return sum(layer.numel for layer in self.layers.values())

    @property
    def sparsity(self) -> float:
        return 1 - self.nnz / self.numel if self.numel else 0.0

    @property
    def dense_parameters(self) -> int:
        return self.parameters - self.nnz + self.numel

    def __repr__(self) -> str:
        lines = [self._table() if self.layers else "No sparse layers."]
        lines.append(f"{self.parameters:,} parameters of {self.dense_parameters:,} when dense.")
        lines += [f"Skipped {_shown(name)}: {reason}." for name, reason in self.skipped.items()]
        return "\n".join(lines)

    def _table(self) -> str:
        # ASCII, so that it prints in any locale and any log.
        # Imported late, since rich would add a quarter to the package's own import time.
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        table = Table("layer", "type", box=box.MARKDOWN, show_edge=False, pad_edge=False)
        for heading in ("shape", "nnz", "sparsity"):
            table.add_column(heading, justify="right")
        for name, layer in self.layers.items():
            shape = " x ".join(map(str, layer.shape))
            cells = (layer.type, shape, f"{layer.nnz:,}", f"{layer.sparsity:.1%}")
            table.add_row(Text(_shown(name)), *cells)
        table.add_row("total", "", "", f"{self.nnz:,}", f"{self.sparsity:.1%}")
        text = io.StringIO()
        Console(file=text, width=1000, color_system=None, force_jupyter=False).print(table)
        return text.getvalue().rstrip()


def summary(model: nn.Module) -> Report:
    """Describe the model's sparse layers, and the modules that pruning has skipped."""
    check_is_module(model)
    model, layers = unwrapped(model), {}
    for path, slot in sparse_slots(model):
        shape, nnz = slot.layout.shape, len(getattr(slot.module, slot.sparse.keys[2]))
        row = LayerReport(type(slot.module).__name__, shape, nnz, math.prod(shape))
        layers[slot.label(path)] = row
    notes = {name: vars(module).get(SKIP_NOTE) for name, module in model.named_modules()}
    skipped = {name: note for name, note in notes.items() if note}
    stored = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
    return Report(layers, skipped, sum(parameter.numel() for parameter in stored))


def _shown(name: str) -> str:
    return name or "(the model)"
