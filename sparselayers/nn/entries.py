"""The weights that a slot still has."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sparselayers.core.indexing import indices_of, repeated
from sparselayers.core.pattern import SparsityPattern, trusted_pattern, verify
from sparselayers.core.positions import pattern_at, positions_of
from sparselayers.core.ranking import comparable, keep_largest
from sparselayers.core.validation import nnz_for
from sparselayers.nn.slot import Slot


@dataclass(frozen=True)
class Entries:
    """Values in row-major order of an (out, in) matrix. Without a pattern they fill it."""

    shape: tuple[int, int]
    values: Tensor
    pattern: SparsityPattern | None = None

    def positions(self) -> Tensor:
        if self.pattern is None:
            return torch.arange(len(self.values), device=self.values.device)
        return positions_of(self.pattern)

    def pattern_of(self, kept: Tensor) -> SparsityPattern:
        """The pattern of the entries with the rising numbers `kept`."""
        if self.pattern is None:
            return pattern_at(kept, self.shape)
        verify(self.pattern)
        crow = torch.searchsorted(kept, self.pattern.crow_indices.long())
        return trusted_pattern(crow, self.pattern.col_indices.index_select(0, kept), self.shape)

    def row_maxima(self) -> Tensor:
        """The number of each row's first largest entry, for the rows that have any."""
        values, (rows, cols) = comparable(self.values), self.shape
        row_numbers = torch.arange(rows, device=values.device)
        if self.pattern is None and not cols:
            return row_numbers[:0]
        if self.pattern is None:
            return values.view(rows, cols).argmax(1) + row_numbers * cols
        row_of = repeated(row_numbers, self.pattern.crow_indices.diff(), len(values))
        largest = values.new_full((rows,), -math.inf).scatter_reduce_(0, row_of, values, "amax")
        best = indices_of(values == largest[row_of])
        return best[row_of[best].diff(prepend=row_numbers[:1] - 1) > 0]


def preferring(scores: Tensor, favoured: Tensor) -> Tensor:
    """A copy of the scores in which the entries `favoured` beat all others."""
    scores = comparable(scores)
    scores = scores.clamp(max=torch.finfo(scores.dtype).max)
    scores[favoured] = math.inf
    return scores


def count_of(slot: Slot) -> int:
    """How many entries `entries_of` gives, without making them."""
    if slot.is_sparse:
        return int(slot.parameter.numel())
    marks = marks_of_pruning(slot)
    return math.prod(slot.layout.shape) if marks is None else int(marks.count_nonzero())


def entries_of(slot: Slot) -> Entries:
    layout = slot.layout
    if slot.is_sparse:
        return Entries(layout.matrix_shape, slot.parameter.detach(), slot.pattern)
    matrix, marks = layout.as_matrix(slot.stock_tensor().detach()), marks_of_pruning(slot)
    if marks is None:
        return Entries(layout.matrix_shape, matrix.reshape(-1))
    pattern, values = largest_of(matrix, None, layout.as_matrix(marks))
    return Entries(layout.matrix_shape, values, pattern)


def marks_of_pruning(slot: Slot) -> Tensor | None:
    """A tensor that is zero where a stock weight was pruned before, if it was."""
    if slot.mask is not None:  # it keeps a position even if the value there is zero
        return slot.mask
    weight: Tensor = slot.stock_tensor().detach()
    # Nothing but zeros is an initialisation, as of an adapter, and has yet to be trained.
    return weight if is_mostly_zero(weight) and weight.any() else None


def is_mostly_zero(weight: Tensor) -> bool:
    return int(weight.count_nonzero()) <= nnz_for(weight.numel(), 0.5)


def largest_in(slot: Slot, sparsity: float | None) -> tuple[SparsityPattern, Tensor]:
    """A stock weight's largest entries, or with None what its mask keeps, or its non-zeros."""
    as_matrix, mask = slot.layout.as_matrix, slot.mask
    matrix = as_matrix(slot.stock_tensor())
    marks = None if mask is None else as_matrix(mask)
    return largest_of(matrix, sparsity, marks, keeps_rows=slot.kind.is_table)


def largest_of(
    matrix: Tensor, sparsity: float | None, mask: Tensor | None = None, *, keeps_rows: bool = False
) -> tuple[SparsityPattern, Tensor]:
    if matrix.is_meta:
        raise ValueError("expected a weight that holds data, got one on device meta.")
    flat = matrix.detach().reshape(-1)
    kept = (flat if mask is None else mask.reshape(-1)) != 0
    shape = (matrix.shape[0], matrix.shape[1])
    if sparsity is not None:
        scores, nnz = flat.abs().masked_fill_(~kept, -1), nnz_for(len(flat), sparsity)
        if keeps_rows:
            best = Entries(shape, scores).row_maxima()
            best = best[kept[best]]  # a row of zeros, as for padding, has nothing to keep
            scores, nnz = preferring(scores, best), max(nnz, len(best))
        kept = keep_largest(scores, nnz)
    positions = indices_of(kept)
    return pattern_at(positions, shape), flat[positions]
