"""Gather rows of a sparse table, at a cost that follows the ids and not the table."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparselayers.core.indexing import widened
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern, pattern_of, raise_changed, verify
from sparselayers.core.positions import entries_of_rows, spans_of_rows, spread
from sparselayers.core.torch_compat import (
    assert_async,
    holds_data,
    is_direct,
    is_fx_tracing,
    uncompiled,
)
from sparselayers.core.validation import check_offsets, check_range
from sparselayers.ops.backends import AUTO, forced_backend
from sparselayers.ops.backends.choice import preferred
from sparselayers.ops.backends.native import conversion
from sparselayers.ops.backends.native import rows as kernels
from sparselayers.ops.backends.native.rows import Lookup
from sparselayers.ops.registration import define_op, map_in_turn


def sum_rows(table: SparseMatrix, lookup: Lookup, sparse_grad: bool) -> Tensor:
    """The dense result, in float32 or wider."""
    if sparse_grad and table.values.requires_grad and torch.is_grad_enabled():
        return _sum_with_sparse_grad(table, lookup)
    return _sum_entries(table, lookup, sparse_grad=False)


@uncompiled  # no compiled graph can return a sparse gradient
def _sum_with_sparse_grad(table: SparseMatrix, lookup: Lookup) -> Tensor:
    if (pattern := table.pattern)._is_stand_in:  # left by the graph that ended here
        pattern = pattern_of(pattern.crow_indices, pattern.col_indices, pattern.shape)
        table = SparseMatrix(pattern, table.values)
    # Few operations can take a sparse gradient, so computed values get a dense one.
    return _sum_entries(table, lookup, sparse_grad=table.values.is_leaf)


def _sum_entries(table: SparseMatrix, lookup: Lookup, sparse_grad: bool) -> Tensor:
    if is_traced(table.pattern, lookup.ids):
        return _sum_full_rows(table, lookup)
    if _suits_kernels(table, lookup):
        check_range("ids", lookup.ids, table.shape[0])
        verify(table.pattern, thorough=False)
        if not (table.values.requires_grad and torch.is_grad_enabled()):
            lookup.ids, lookup.targets = lookup.ids.contiguous(), lookup.targets.contiguous()
            lookup.weights = None if lookup.weights is None else lookup.weights.contiguous()
            return kernels.sum_rows(table.pattern, table.values, lookup)
        return _KernelSum.apply(table.values, table.pattern, lookup, sparse_grad)
    return _sum_terms(table, lookup, sparse_grad)


def _suits_kernels(table: SparseMatrix, lookup: Lookup) -> bool:
    return (
        is_direct(lookup.targets, lookup.weights)
        and holds_data(table.values)
        and lookup.ids.shape[0] > 0
        and preferred(forced_backend() or AUTO, table.device).name == "native"
        and conversion.can_copy(table.pattern)
    )


class _KernelSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        values, ctx.pattern, lookup, ctx.sparse_grad = inputs
        ctx.set_materialize_grads(False)
        ctx.count, ctx.padding_id = lookup.count, lookup.padding_id
        # Copies of the caller's tensors, which it may reuse before the backward pass.
        ids, targets = lookup.ids.clone(), lookup.targets.contiguous()
        weights = None if lookup.weights is None else lookup.weights.clone()
        # The values' version tells backward if the pattern has changed meanwhile.
        ctx.save_for_backward(values, ids, targets, weights)
        copied = Lookup(ids, targets, ctx.count, weights, ctx.padding_id, lookup.skips_padding)
        return kernels.sum_rows(ctx.pattern, values, copied)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return (None,) * 4
        (upstream,), (values, ids, targets, weights) = grads, ctx.saved_tensors
        lookup = Lookup(ids, targets, ctx.count, weights, ctx.padding_id)
        create_graph = torch.is_grad_enabled()
        if not create_graph and is_direct(upstream, ids, weights):
            gradient = kernels.gradient(ctx.pattern, upstream, lookup, ctx.sparse_grad)
            return gradient.to(values.dtype), None, None, None
        # torch's own operations can be differentiated again, and mapped over a batch.
        with torch.enable_grad():
            table = SparseMatrix(ctx.pattern, values.detach().requires_grad_())
            sums = _sum_terms(table, lookup, ctx.sparse_grad)
        (gradient,) = torch.autograd.grad(sums, table.values, upstream, create_graph=create_graph)
        return gradient, None, None, None


def _sum_terms(table: SparseMatrix, lookup: Lookup, sparse_grad: bool) -> Tensor:
    """By torch's own operations, with a term for each entry of each id, and one wait for a device.

    Each row is read once, which keeps a sparse gradient short and sums repeats in float32.
    """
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
    columns = _checked_columns(pattern, entries)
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


def _checked_columns(pattern: SparsityPattern, entries: Tensor) -> Tensor:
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


def is_traced(pattern: SparsityPattern, ids: Tensor) -> bool:
    """Whether no size may depend on what the ids hold."""
    if torch.compiler.is_compiling() or pattern._is_stand_in or not holds_data(ids):
        return True
    return torch.jit.is_tracing() or is_fx_tracing()


def _sum_full_rows(table: SparseMatrix, lookup: Lookup) -> Tensor:
    """Through each id's dense row, by operations whose sizes a compiler can know."""
    pattern, width = table.pattern, table.shape[1]
    entries = torch.ops.sparselayers.entry_table.default(
        pattern.crow_indices, pattern.col_indices, width, lookup.ids
    )
    if table.nnz == 0:
        rows = widened(table.values).sum().expand(entries.shape)
    else:
        rows = widened(table.values)[entries.clamp(min=0)].masked_fill(entries < 0, 0)
    if lookup.padding_id is not None:
        is_padding = (lookup.ids == lookup.padding_id).unsqueeze(1)
        rows = torch.where(is_padding, 0 if lookup.skips_padding else rows.detach(), rows)
    if lookup.weights is not None:
        rows = rows * lookup.weights.unsqueeze(1)
    return rows.new_zeros(lookup.count, width).index_add(0, lookup.targets, rows)


def _entry_table(crow: Tensor, col: Tensor, cols: int, ids: Tensor) -> Tensor:
    """For each id and column the entry's number, or -1 where nothing is stored."""
    pattern = pattern_of(crow, col, (crow.shape[0] - 1, cols))
    offsets, entries = entries_of_rows(pattern, ids, "ids")
    id_of_entry = torch.repeat_interleave(offsets.diff(), output_size=len(entries))
    table = entries.new_full((ids.shape[0], cols), -1)
    table[id_of_entry, _checked_columns(pattern, entries)] = entries
    return table


def _mapped_entry_table(
    info: Any, in_dims: tuple[int | None, ...], *inputs: Any
) -> tuple[Tensor, int]:
    op = torch.ops.sparselayers.entry_table.default
    if in_dims[0] is None and in_dims[1] is None:
        ids = inputs[3].movedim(in_dims[3], 0)
        return op(*inputs[:3], ids.flatten()).unflatten(0, ids.shape), 0
    return map_in_turn(op, info.batch_size, in_dims, inputs)


_OP = define_op(
    "entry_table",
    "Tensor crow_indices, Tensor col_indices, SymInt cols, Tensor ids",
    _entry_table,
    lambda crow, col, cols, ids: ids.new_empty(ids.shape[0], cols),
    needs_host=True,
)
torch.library.register_vmap(_OP, _mapped_entry_table)
