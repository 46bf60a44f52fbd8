"""What a method may do, and the registry that a recipe's `method` names."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.indexing import count_below, indices_of, quotients
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern, trusted_pattern
from sparselayers.nn.entries import Entries
from sparselayers.nn.slot import Slot
from sparselayers.pruning.allocation.structures import keep, select
from sparselayers.pruning.methods.moments import Moments
from sparselayers.recipe.rules import GROWTH_NAMES, METHOD_NAMES

_Class = TypeVar("_Class", bound="type[Any]")
# The new pattern, and for each of its entries the number of the old one, or -1 if it is new.
Rewiring = tuple[SparsityPattern, Tensor]
Chunks = Iterable[Tensor]  # of a dense matrix, each with some whole rows


@dataclass(frozen=True)
class Job:
    """Leave `nnz` weights in `slot`, in the structure that `structure`, `n` and `m` describe."""

    name: str
    slot: Slot
    method: Method
    nnz: int
    structure: str = "unstructured"
    n: int = 1
    m: int = 1

    @property
    def unit(self) -> int:
        """How many weights are kept or removed together."""
        return self.n * self.m if self.structure == "block" else 1

    def keep(self, scores: Entries, nnz: int) -> Tensor:
        """The 1-D mask of the `nnz` best entries that the structure allows."""
        return keep(scores, nnz, self.structure, self.n, self.m, self.slot.layout.positions)

    def select(self, scores: Tensor, present: Tensor, nnz: int | None = None) -> Tensor:
        """The mask of the best entries `present`, by (out, in) `scores`, which are overwritten."""
        scores = scores.masked_fill_(~present, -math.inf).contiguous()
        return select(scores, self.nnz if nnz is None else nnz, self.structure, self.n, self.m)


class Method:
    """Chooses the weights that stay, by `scores`, or by `prune` if it is calibrated.

    Its state goes in `slot.sparse.state`, as tensors with a number for each weight or scalars.
    That follows the pattern, and `Pruner.state_dict` saves it.
    """

    name: ClassVar[str]
    is_random: ClassVar[bool] = False
    goes_by_values: ClassVar[bool] = True  # so that all scores tie in a weight of zeros
    needs_training: ClassVar[bool] = False
    is_calibrated: ClassVar[bool] = False
    needs_hessian: ClassVar[bool] = False  # and not just its diagonal
    # Whether `prune` aims at the layer's outputs in the dense model: see Moments.cross_term.
    fits_dense: ClassVar[bool] = False

    def with_data(self, holders: Sequence[Slot], *, is_gradual: bool) -> Method:
        """The method that prunes the weight of these slots where there is calibration data."""
        return self

    def on_gradient(self, slot: Slot, gradient: Tensor) -> None:
        """With `needs_training`, called for each training step until the schedule ends."""

    def scores(
        self, slot: Slot, entries: Entries, generator: np.random.Generator, name: str
    ) -> Tensor:
        """The higher, the longer a weight stays. `global` ranks these across layers."""
        return entries.values.abs()

    def prune(
        self, weight: Tensor, present: Tensor, moments: Moments, job: Job
    ) -> tuple[Tensor, Tensor]:
        """The mask of what stays of the entries `present`, and the matrix to take them from."""
        raise NotImplementedError


class Growth:
    """Drops a weight's smallest entries, and grows as many elsewhere."""

    name: ClassVar[str]
    is_random: ClassVar[bool] = False
    needs_gradient: ClassVar[bool] = False

    def grow(
        self, weight: SparseMatrix, count: int, generator: np.random.Generator, gradient: Chunks
    ) -> Rewiring:
        """Move up to `count` entries. `gradient` is the dense one."""
        raise NotImplementedError


class _Methods(dict[str, Method]):
    for_function: Callable[[Any], Method]  # wraps a user's scoring function

    def __getitem__(self, method: Any) -> Method:
        return self.for_function(method) if callable(method) else super().__getitem__(method)


METHODS = _Methods()
GROWTHS: dict[str, Growth] = {}


def register(cls: _Class) -> _Class:
    if issubclass(cls, Method):
        METHODS[cls.name], METHOD_NAMES[cls.name] = cls(), cls.is_calibrated
    else:
        GROWTHS[cls.name] = cls()
        GROWTH_NAMES.add(cls.name)
    return cls


def merge(old: SparsityPattern, kept: Tensor, grown: Tensor, places: Tensor) -> Rewiring:
    """Join the kept entries and the `grown` positions, which follow `places` of the old ones."""
    rows, cols = old.shape
    kept_before = old.crow_indices.new_zeros(old.nnz + 1)
    torch.cumsum(kept, 0, dtype=kept_before.dtype, out=kept_before[1:])
    slots = torch.arange(len(grown), device=old.device).add_(kept_before.gather(0, places))
    is_old = torch.ones_like(kept).index_fill_(0, slots, False)
    sources = slots.new_full((old.nnz,), -1).scatter_(0, indices_of(is_old), indices_of(kept))
    grown_columns = (grown - quotients(grown, cols) * cols).to(old.col_indices.dtype)
    col = old.col_indices.gather(0, sources.clamp(min=0)).scatter_(0, slots, grown_columns)
    row_starts = torch.arange(rows + 1, device=old.device) * cols
    crow = kept_before[old.crow_indices] + count_below(grown, row_starts)
    return trusted_pattern(crow, col, old.shape), sources
