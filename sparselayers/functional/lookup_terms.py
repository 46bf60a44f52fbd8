"""A lookup by torch's own operations, with a term for each stored entry of each id.

A device is waited for once, for the sizes and for all that can be wrong with the ids.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern, raise_changed
from sparselayers.core.positions import spans_of_rows, spread
from sparselayers.core.torch_compat import assert_async
from sparselayers.core.validation import check_offsets, check_range
from sparselayers.ops.backends.native.rows import Lookup


def sum_terms(table: SparseMatrix, lookup: Lookup, sparse_grad: bool) -> Tensor:
    """Each row is read once, which keeps a sparse gradient short and sums repeats in float32."""
    pattern, values, (rows, width), ids = table.pattern, table.values, table.shape, lookup.ids
    starts, lengths = spans_of_rows(pattern, ids, "ids")
    is_padding = ids == (-1 if lookup.padding_id is None else lookup.padding_id)
    if lookup.skips_padding:
        lengths = lengths.masked_fill(is_padding, 0)
    # The padding row goes last. A repeat stays as a row of no length, so no size needs the host.
    keys, order = ids.masked_fill(is_padding, rows).sort()
    read = lengths[order].masked_fill(keys.diff(prepend=keys[:1] - 1) == 0, 0)
    ends = read.cumsum(0)
    sizes = lengths.sum(), read.sum(), read.masked_fill(keys == rows, 0).sum()
    is_sound = ((lengths >= 0) & (lengths <= width)).all()
    if lookup.offsets is not None:
        is_sound = is_sound & fit(lookup.offsets, len(ids))
    term_count, read_count, trained, is_valid = check_range("ids", ids, rows, *sizes, is_sound)
    if not is_valid:
        if lookup.offsets is not None:
            check_fit(lookup.offsets, len(ids))
        raise_changed(pattern)

    entries = spread(starts[order], read, ends - read, read_count)
    columns = checked_columns(pattern, entries)
    picked = torch.gather(values, 0, entries[:trained], sparse_grad=sparse_grad)
    if trained < len(entries):
        picked = torch.cat([picked, values.detach()[entries[trained:]]])

    id_of_term = torch.repeat_interleave(lengths, output_size=term_count)
    row_ends = torch.empty_like(order).scatter(0, order, ends)  # of each id, among the entries
    sources = (row_ends - lengths.cumsum(0)).index_select(0, id_of_term)
    sources += torch.arange(len(sources), device=sources.device)
    terms = widened(picked).index_select(0, sources)
    if lookup.weights is not None:
        terms = terms * lookup.weights.index_select(0, id_of_term)
    places = (lookup.targets * width).index_select(0, id_of_term) + columns.index_select(0, sources)
    sums = terms.new_zeros(lookup.count * width).scatter_add_(0, places, terms)
    return sums.view(lookup.count, width)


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
