"""Read a foreign layout as a pattern, and remember the result while its indices stay the same.

Neither torch nor SciPy checks indices by default, and their routines read out of bounds on bad
ones. So nothing here hands them a sparse object: it works on the bare index arrays.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparselayers.core.pattern import SparsityPattern, verify
from sparselayers.core.positions import pattern_at
from sparselayers.core.torch_compat import stored_indices, stored_values
from sparselayers.core.validation import (
    as_index_vector,
    as_matrix_shape,
    check_offsets,
    check_range,
)

BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
SPARSE_LAYOUTS = (torch.sparse_coo, *BY_ROWS, *BY_COLUMNS)


@dataclass(frozen=True)
class Form:
    """The form of a matrix, or of a 3-D batch whose pattern is its matrices stacked by rows."""

    layout: torch.layout
    shape: tuple[int, ...]
    block: tuple[int, int] = (1, 1)
    index_dtype: torch.dtype = torch.int64

    @property
    def count(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def grid(self) -> tuple[int, int]:
        """The number of blocks along the compressed dimension, and along the other."""
        rows, cols = self.shape[-2] // self.block[0], self.shape[-1] // self.block[1]
        return (cols, rows) if self.layout in BY_COLUMNS else (rows, cols)


def parts_of(tensor: Tensor) -> tuple[Form, tuple[Tensor, ...], Tensor]:
    """A sparse tensor's form, indices and values as they are stored: unchecked and detached."""
    if tensor.dense_dim():
        raise ValueError(
            f"expected a tensor that is sparse in every dimension, got a hybrid one with "
            f"{tensor.dense_dim()} dense of {tensor.dim()}. Make it with x.to_dense().to_sparse()."
        )
    tensor, shape = tensor.detach(), tuple(tensor.shape)
    if tensor.layout == torch.sparse_coo:
        return Form(tensor.layout, shape), (stored_indices(tensor),), stored_values(tensor)
    if tensor.layout in BY_ROWS:
        indices = (tensor.crow_indices(), tensor.col_indices())
    else:
        indices = (tensor.ccol_indices(), tensor.row_indices())
    values = tensor.values()
    block = (values.shape[-2], values.shape[-1]) if tensor.layout in BLOCKED else (1, 1)
    return Form(tensor.layout, shape, block, indices[0].dtype), indices, values


@dataclass(frozen=True)
class Reading:
    """A pattern, and for each stored value its entry there. None if they are in that order."""

    pattern: SparsityPattern
    slots: Tensor | None
    is_canonical: bool = True  # False for compressed indices that are unsorted or repeat

    def arrange(self, stored: Tensor) -> Tensor:
        """A copy of the stored values in the pattern's order, with repeats summed."""
        stored = stored.reshape(-1)
        expected = self.pattern.nnz if self.slots is None else self.slots.shape[0]
        if stored.shape[0] != expected:
            raise ValueError(f"expected {expected} values for these indices, got {len(stored)}.")
        if self.slots is None:
            return stored.clone()
        wide = stored.float() if stored.dtype in (torch.float16, torch.bfloat16) else stored
        return wide.new_zeros(self.pattern.nnz).index_add_(0, self.slots, wide).to(stored.dtype)


# For each owner of indices, its last reading in each layout: a transpose shares its indices.
_readings = WeakIdKeyDictionary()


def read(form: Form, indices: tuple[Tensor, ...], owner: object) -> Reading:
    """Check and sort `indices`, unless they equal those last read from `owner`."""
    known = _readings.setdefault(owner, {})
    if form.layout in known:
        last_form, last_indices, reading = known[form.layout]
        # Comparing them is the only way to notice a write through NumPy or `.data`.
        if last_form == form and all(map(_equal, last_indices, indices)):
            with contextlib.suppress(RuntimeError):  # an earlier caller may have written to it
                verify(reading.pattern, thorough=False)
                return reading
    indices = tuple(tensor.clone() for tensor in indices)
    reading = _read(form, indices)
    known[form.layout] = (form, indices, reading)
    return reading


def _equal(first: Tensor, second: Tensor) -> bool:
    if first.device != second.device or first.dtype != second.dtype:
        return False
    if first.is_cpu:  # NumPy's comparison is vectorised, torch.equal is not
        return np.array_equal(first.numpy(), second.numpy())
    return torch.equal(first, second)


def _read(form: Form, indices: tuple[Tensor, ...]) -> Reading:
    shape = as_matrix_shape((form.count * form.shape[-2], form.shape[-1]))
    if form.layout == torch.sparse_csr and len(form.shape) == 2:
        with contextlib.suppress(ValueError):  # unsorted, or else rejected below
            return Reading(SparsityPattern(indices[0], indices[1], shape), None)
    is_canonical = True
    try:
        if form.layout == torch.sparse_coo:
            positions = _positions_of_coordinates(form, indices[0])
        else:
            positions, is_canonical = _positions_of_compressed(form, *indices)
    except IndexError as error:
        raise ValueError(f"in a sparse matrix of shape {form.shape}: {error}") from None
    if _rises(positions):
        return Reading(pattern_at(positions, shape), None, is_canonical)
    positions, slots = torch.unique(positions, return_inverse=True)
    return Reading(pattern_at(positions, shape), slots, is_canonical)


def _rises(numbers: Tensor) -> bool:
    return bool((numbers[1:] > numbers[:-1]).all())


def _positions_of_coordinates(form: Form, coordinates: Tensor) -> Tensor:
    names = (*["batch indices"] * (len(form.shape) - 2), "row indices", "column indices")
    positions = coordinates.new_zeros(coordinates.shape[1], dtype=torch.int64)
    for name, indices, size in zip(names, coordinates, form.shape, strict=True):
        check_range(name, as_index_vector(name, indices), size)
        positions.mul_(size).add_(indices)
    return positions


def _positions_of_compressed(form: Form, offsets: Tensor, inner: Tensor) -> tuple[Tensor, bool]:
    """Each stored value's position, and whether the indices rise as the layout demands."""
    outer_name, inner_name = ("column", "row") if form.layout in BY_COLUMNS else ("row", "column")
    (rows, cols), (block_rows, block_cols) = form.shape[-2:], form.block
    if min(form.block) < 1 or rows % block_rows or cols % block_cols:
        raise ValueError(f"expected blocks that divide the shape {form.shape}, got {form.block}.")
    outer_size, inner_size = form.grid
    lengths = _checked_lengths(outer_name, offsets, inner, (*form.shape[:-2], outer_size + 1))
    inner = as_index_vector(f"{inner_name} indices", inner.reshape(-1)).long()
    check_range(f"{inner_name} indices", inner, inner_size)
    lines = torch.repeat_interleave(lengths, output_size=inner.shape[0])
    matrix, outer = lines // max(outer_size, 1), lines % max(outer_size, 1)
    row, col = (inner, outer) if form.layout in BY_COLUMNS else (outer, inner)
    corners = (matrix * rows + row * block_rows) * cols + col * block_cols
    within = torch.arange(math.prod(form.block), device=corners.device)
    positions = corners[:, None] + (within // block_cols * cols + within % block_cols)
    return positions.reshape(-1), _rises(lines * inner_size + inner)


def _checked_lengths(name: str, offsets: Tensor, inner: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The number of entries in each row, or column, of each matrix."""
    if offsets.shape != shape or inner.dim() != len(shape) or inner.shape[:-1] != shape[:-1]:
        raise ValueError(
            f"expected {name} offsets of shape {shape} and indices to match, "
            f"got shapes {tuple(offsets.shape)} and {tuple(inner.shape)}."
        )
    offsets = as_index_vector(f"{name} offsets", offsets.reshape(-1)).long().view(-1, shape[-1])
    check_offsets(f"{name} offsets", offsets, inner.shape[-1])
    return offsets.diff().reshape(-1)
