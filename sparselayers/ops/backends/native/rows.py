"""Embedding lookups on the compiled kernels."""

from __future__ import annotations

import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.torch_compat import spend_sparse_notices
from sparselayers.ops.backends.native.handle import check_indices, handle_of
from sparselayers.ops.backends.native.library import DTYPE_CODES, library


@dataclass
class Lookup:
    """Add row `ids[i]` of a table, times `weights[i]`, to row `targets[i]` of `count` rows."""

    ids: Tensor
    targets: Tensor
    count: int
    weights: Tensor | None = None
    padding_id: int | None = None  # its row gets no gradient
    skips_padding: bool = False  # nor is it added
    offsets: Tensor | None = None  # that the targets stem from, if they have yet to be checked


def sum_rows(pattern: SparsityPattern, values: Tensor, lookup: Lookup) -> Tensor:
    """In float32, or the values' dtype if that is wider."""
    values, dtype = values.contiguous(), torch.promote_types(values.dtype, torch.float32)
    _require(values, (pattern.nnz,), values.dtype)
    sums = values.new_empty(lookup.count, pattern.shape[1], dtype=dtype)
    addresses = (values.data_ptr(), sums.data_ptr())
    in_c = _in_c(pattern, lookup, lookup.padding_id if lookup.skips_padding else None, dtype)
    threads = torch.get_num_threads()
    status = library().c.sl_sum_rows(in_c, threads, DTYPE_CODES[values.dtype], *addresses)
    check_indices(pattern, status)
    return sums


def gradient(pattern: SparsityPattern, upstream: Tensor, lookup: Lookup, sparse: bool) -> Tensor:
    """The values' gradient, given that of the sums."""
    upstream, room = upstream.contiguous(), pattern.nnz
    dtype = torch.promote_types(upstream.dtype, torch.float32)
    _require(upstream, (lookup.count, pattern.shape[1]), dtype)
    slots = entries = None
    if sparse:
        # Each row has one place in it, however often it was looked up.
        distinct, row_of_id = torch.unique(lookup.ids, return_inverse=True)
        crow = pattern.crow_indices
        lengths = crow.index_select(0, distinct + 1) - crow.index_select(0, distinct)
        if lookup.padding_id is not None:
            lengths.masked_fill_(distinct == lookup.padding_id, 0)
        ends = lengths.cumsum(0)
        slots, room = (ends - lengths).index_select(0, row_of_id), int(ends[-1])
        entries = slots.new_zeros(1, room)
    sums = upstream.new_zeros(room)
    in_c, threads = _in_c(pattern, lookup, lookup.padding_id, dtype), torch.get_num_threads()
    arguments = upstream.data_ptr(), _address(slots), room, sums.data_ptr(), _address(entries)
    check_indices(
        pattern, library().c.sl_sample_rows(in_c, threads, DTYPE_CODES[dtype], *arguments)
    )
    if entries is None:
        return sums
    spend_sparse_notices()
    return torch.sparse_coo_tensor(entries, sums, (pattern.nnz,), check_invariants=False)


def _in_c(
    pattern: SparsityPattern, lookup: Lookup, skipped: int | None, dtype: torch.dtype
) -> bytes:
    """An sl_lookup."""
    count, tensors = lookup.ids.numel(), (lookup.ids, lookup.targets, lookup.weights)
    for tensor, wanted in zip(tensors, (torch.int64, torch.int64, dtype), strict=True):
        if tensor is not None:
            _require(tensor, (count,), wanted)
    table = *handle_of(pattern).addresses(pattern), *pattern.shape, pattern.nnz
    sizes = count, lookup.count, -1 if skipped is None else skipped
    return struct.pack("2P 3q 3P 3q", *table, *map(_address, tensors), *sizes)


def _require(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    is_plain = tensor.is_cpu and tensor.is_contiguous()
    if not is_plain or tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(
            f"expected a contiguous CPU tensor of shape {shape} and dtype {dtype} in a lookup, "
            f"got {tuple(tensor.shape)} and {tensor.dtype} on {tensor.device}."
        )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
