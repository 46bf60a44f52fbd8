"""A lookup by torch's own operations, with a term for each stored entry of each id.

A device is waited for once, for the sizes and for all that can be wrong with the ids.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern, raise_changed
from sparselayers.core.positions import entries_of_rows, spans_of_rows, spread
from sparselayers.core.torch_compat import assert_async
from sparselayers.core.validation import check_offsets, check_range, read_with_range
from sparselayers.ops.backends.base import Lookup


class _Rows(NamedTuple):
    """The rows asked for, each once and in rising order, but for the padding row, which is last.

    Reading a row once keeps a sparse gradient short, and sums its repeats in float32.
    """

    entries: Tensor
    trained: int  # how many of them come before the padding row's
    firsts: Tensor  # for each id, where its row starts among them
    lengths: Tensor  # for each id, its number of terms
    term_count: int | None


def sum_terms(table: SparseMatrix, lookup: Lookup, sparse_grad: bool) -> Tensor:
    width, values = table.shape[1], table.values
    find = _rows_on_cpu if lookup.ids.is_cpu else _rows_on_device
    entries, trained, firsts, lengths, term_count = find(table.pattern, lookup)
    columns = checked_columns(table.pattern, entries)
    picked = torch.gather(values, 0, entries[:trained], sparse_grad=sparse_grad)
    if trained < len(entries):
        picked = torch.cat([picked, values.detach()[entries[trained:]]])
    id_of_term = torch.repeat_interleave(lengths, output_size=term_count)
    sources = (firsts - (lengths.cumsum(0) - lengths)).index_select(0, id_of_term)
    sources += torch.arange(len(sources), device=sources.device)
    terms = widened(picked).index_select(0, sources)
    if lookup.weights is not None:
        terms = terms * lookup.weights.index_select(0, id_of_term)
    places = (lookup.targets * width).index_select(0, id_of_term) + columns.index_select(0, sources)
    sums = terms.new_zeros(lookup.count * width).scatter_add_(0, places, terms)
    return sums.view(lookup.count, width)


def _rows_on_cpu(pattern: SparsityPattern, lookup: Lookup) -> _Rows:
    keys, rows, padding = lookup.ids, pattern.shape[0], lookup.padding_id
    if padding is not None:
        check_range("ids", keys, rows)
        keys = keys.masked_fill(keys == padding, rows)
    distinct, row_of_id = torch.unique(keys, return_inverse=True)
    has_padding = padding is not None and rows in distinct[-1:]
    if padding is not None and has_padding:
        distinct[-1] = padding
    offsets, entries = entries_of_rows(pattern, distinct, "ids")
    lengths, trained = offsets.diff(), int(offsets[-2]) if has_padding else len(entries)
    if has_padding and lookup.skips_padding:
        lengths[-1] = 0
    return _Rows(entries, trained, offsets[row_of_id], lengths[row_of_id], None)


def _rows_on_device(pattern: SparsityPattern, lookup: Lookup) -> _Rows:
    """A repeat stays in the sorted ids, as a row of no length, so that no size needs the host."""
    (rows, width), ids = pattern.shape, lookup.ids
    starts, lengths = spans_of_rows(pattern, ids, "ids")
    is_padding = ids == (-1 if lookup.padding_id is None else lookup.padding_id)
    if lookup.skips_padding:
        lengths = lengths.masked_fill(is_padding, 0)
    keys, order = ids.masked_fill(is_padding, rows).sort()
    sorted_lengths = lengths[order]
    read = sorted_lengths.masked_fill(keys.diff(prepend=keys[:1] - 1) == 0, 0)
    ends = read.cumsum(0)
    firsts = torch.empty_like(order).scatter(0, order, ends - sorted_lengths)
    sizes = lengths.sum(), read.sum(), read.masked_fill(keys == rows, 0).sum()
    is_sound = ((lengths >= 0) & (lengths <= width)).all()
    if lookup.offsets is not None:
        is_sound = is_sound & fit(lookup.offsets, len(ids))
    term_count, read_count, trained, is_valid = read_with_range("ids", ids, rows, *sizes, is_sound)
    if not is_valid:
        if lookup.offsets is not None:
            check_fit(lookup.offsets, len(ids))
        raise_changed(pattern)
    entries = spread(starts[order], read, ends - read, read_count)
    return _Rows(entries, trained, firsts, lengths, term_count)


def checked_columns(pattern: SparsityPattern, entries: Tensor) -> Tensor:
    """A lookup does not read the whole table, so it bounds the indices that it does read."""
    columns, width = pattern.col_indices.index_select(0, entries), pattern.shape[1]
    if columns.is_cpu:
        check_range("the table's col_indices", columns, width)
    else:
        in_range = ((columns >= 0) & (columns < width)).all()
        assert_async(in_range, "the indices of a sparse table were changed in place.")
    return columns


def check_fit(offsets: Tensor, length: int) -> None:
    """Raise ValueError unless `offsets` say where bags start among `length` ids."""
    check_offsets("offsets", offsets)
    if offsets.shape[0] and offsets[-1] > length:
        raise ValueError(f"expected offsets up to {length}, the id count, got {offsets[-1]}.")


def fit(offsets: Tensor, length: int) -> Tensor:
    """Whether `check_fit` would pass, as a scalar on their device."""
    return (offsets[:1] == 0).all() & (offsets.diff() >= 0).all() & (offsets[-1:] <= length).all()


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
