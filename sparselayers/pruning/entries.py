"""The weights that a layer still has, seen alike whether it is dense, masked or sparse."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sparselayers.core.indexing import indices_of
from sparselayers.core.pattern import SparsityPattern, trusted_pattern, verify
from sparselayers.core.positions import pattern_at, positions_of
from sparselayers.nn.base import SparseLayer
from sparselayers.nn.stock import effective_weight, is_conv1d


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


def weight_parameter(module: nn.Module) -> nn.Parameter | None:
    """The Parameter behind the module's weight, if it is stored plainly or under a mask."""
    if isinstance(module, SparseLayer):
        return module.values
    name = "weight_orig" if is_masked(module) else "weight"
    return dict(module._parameters.items()).get(name)  # TorchScript's mapping has no `get`


def is_masked(module: nn.Module) -> bool:
    """Whether torch.nn.utils.prune has pruned the module's weight."""
    return "weight_orig" in module._parameters and "weight_mask" in module._buffers


def shape_of(module: nn.Module) -> tuple[int, int]:
    if isinstance(module, SparseLayer):
        return module._shape
    rows, cols = module.get_parameter("weight_orig" if is_masked(module) else "weight").shape
    return (cols, rows) if is_conv1d(module) else (rows, cols)


def count_of(module: nn.Module) -> int:
    """How many entries `entries_of` gives, without making them."""
    if isinstance(module, SparseLayer):
        return module.nnz
    marks = _marks_of_earlier_pruning(module)
    rows, cols = shape_of(module)
    return rows * cols if marks is None else int(marks.count_nonzero())


def entries_of(module: nn.Module) -> Entries:
    if isinstance(module, SparseLayer):
        return Entries(module._shape, module.values.detach(), module.pattern)
    shape, values = shape_of(module), _flat(module, effective_weight(module).detach())
    marks = _marks_of_earlier_pruning(module)
    if marks is None:
        return Entries(shape, values)
    positions = indices_of(_flat(module, marks != 0))
    return Entries(shape, values[positions], pattern_at(positions, shape))


def nonzero_entries(module: nn.Module) -> tuple[SparsityPattern, Tensor]:
    """The pattern and values of a stock module's non-zero weights."""
    values = _flat(module, effective_weight(module).detach())
    positions = indices_of(values != 0)
    return pattern_at(positions, shape_of(module)), values[positions]


def is_mostly_zero(weight: Tensor) -> bool:
    return 2 * int(weight.count_nonzero()) <= weight.numel()


def _marks_of_earlier_pruning(module: nn.Module) -> Tensor | None:
    """A tensor that is zero where a stock module was pruned before, if it was."""
    weight = effective_weight(module).detach()
    # Nothing but zeros is an initialisation, as of an adapter, and has yet to be trained.
    if is_mostly_zero(weight) and weight.any():
        return weight
    return module.get_buffer("weight_mask") if is_masked(module) else None


def _flat(module: nn.Module, matrix: Tensor) -> Tensor:
    return (matrix.t() if is_conv1d(module) else matrix).reshape(-1)
