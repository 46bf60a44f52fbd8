"""A user's scoring function as a rule's `method`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.nn.entries import Entries
from sparselayers.nn.slot import Slot
from sparselayers.pruning.methods.base import METHODS, Method


@dataclass(frozen=True)
class ScoredWeight:
    """What a user's function is given. `values` and `grad` are in the order of `pattern`."""

    name: str
    _slot: Slot
    _entries: Entries

    @cached_property
    def values(self) -> Tensor:
        return self._entries.values.clone()  # the function may work in place

    @cached_property
    def pattern(self) -> SparsityPattern:
        return self._entries.pattern_of(torch.arange(len(self.values), device=self.values.device))

    @cached_property
    def grad(self) -> Tensor | None:
        if (gradient := self._slot.parameter.grad) is None:
            return None
        if self._slot.is_sparse:
            return gradient.to_dense().clone()
        return self._slot.layout.as_matrix(gradient.to_dense()).flatten()[self._entries.positions()]


class CustomScores(Method):
    """A function that a rule has in place of a method's name."""

    name, goes_by_values = "the scoring function", False

    def __init__(self, function: Callable[[ScoredWeight], Tensor]) -> None:
        self._function = function

    def scores(
        self, slot: Slot, entries: Entries, generator: np.random.Generator, name: str
    ) -> Tensor:
        scores = self._function(ScoredWeight(name, slot, entries))
        if not isinstance(scores, Tensor) or scores.shape != entries.values.shape:
            found = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(
                f"expected a score for each of weight.values of {name!r}, a tensor of shape "
                f"{tuple(entries.values.shape)}, got {found}."
            )
        if scores.isnan().any():
            raise ValueError(f"expected numbers as the scores of {name!r}, got NaN.")
        widest = torch.float32 if entries.values.is_mps else torch.float64
        dtype = scores.dtype if scores.is_floating_point() else widest
        return scores.detach().to(entries.values.device, dtype)


METHODS.for_function = CustomScores
