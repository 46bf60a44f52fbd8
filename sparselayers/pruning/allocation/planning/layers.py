"""The layers of a plan. Each is what one rule can name, with all its weights at one sparsity."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from sparselayers.nn.entries import count_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.allocation.sensitivity import Curve
from sparselayers.pruning.selection.matching import prunable_kind
from sparselayers.pruning.selection.targets import Target
from sparselayers.recipe import Rule


@dataclass(frozen=True, eq=False)
class Layer:
    modules: Mapping[str, nn.Module]  # several only where they share a weight
    targets: Sequence[Target]

    @property
    def name(self) -> str:
        return " = ".join(name or "(the model)" for name in self.modules)

    @property
    def numel(self) -> int:
        return sum(math.prod(target.slot.layout.shape) for target in self.targets)

    def counts_at(self, sparsities: Any) -> list[Any]:
        """Each weight's nnz. A weight that is already sparser stays as it is."""
        shares = 1 - np.asarray(sparsities)
        return [
            np.minimum(np.round(math.prod(slot.layout.shape) * shares), count_of(slot))
            for slot in (target.slot for target in self.targets)
        ]

    def nnz_at(self, sparsities: Any) -> Any:
        return sum(self.counts_at(sparsities))

    def error_at(self, sparsities: Any, curves: Mapping[Slot, Curve]) -> Any:
        pairs = zip(self.targets, self.counts_at(sparsities), strict=True)
        errors = [curves[each.slot].error_at(nnz) for each, nnz in pairs if each.slot in curves]
        return sum(errors, np.zeros_like(sparsities, float))

    def rule(self, sparsity: float, method: str) -> Rule:
        names = tuple(map(_pattern_for, self.modules))
        return Rule(targets=names, sparsity=sparsity, method=method)


def layers_of(model: nn.Module, targets: Sequence[Target]) -> list[Layer]:
    names = {module: name for name, module in model.named_modules()}
    # A rule for attention takes its projection too. Outer modules come last, and so they win.
    outer = {
        inner: module
        for module in reversed(names)
        if prunable_kind(module)
        for inner in module.modules()
    }
    layer_of: dict[nn.Module, Layer] = {}
    for target in targets:
        holders = [outer[slot.module] for slot in (target.slot, *target.tied)]
        known = dict.fromkeys(layer_of[module] for module in holders if module in layer_of)
        holders = [*(module for layer in known for module in layer.modules.values()), *holders]
        own = [*(each for layer in known for each in layer.targets), target]
        layer_of |= dict.fromkeys(holders, Layer({names[each]: each for each in holders}, own))
    return list(dict.fromkeys(layer_of.values()))


def _pattern_for(name: str) -> str:
    """A pattern that matches this name alone. The model's own is empty."""
    return name if re.fullmatch(r"[\w.-]+", name) else f"re:^{re.escape(name)}$"
