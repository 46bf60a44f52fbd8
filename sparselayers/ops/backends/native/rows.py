"""Embedding lookups on the compiled kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.torch_compat import spend_sparse_notices
from sparselayers.ops.backends.base import Lookup
from sparselayers.ops.backends.native.handle import check_indices, handle_of
from sparselayers.ops.backends.native.library import DTYPE_CODES, CLookup, library


def sum_rows(pattern: SparsityPattern, values: Tensor, lookup: Lookup) -> Tensor:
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
    status = library().c.sl_sample_rows(
        _in_c(pattern, lookup, lookup.padding_id, upstream.dtype),
        torch.get_num_threads(),
        DTYPE_CODES[upstream.dtype],
        upstream.data_ptr(),
        _address(slots),
        room,
        sums.data_ptr(),
        _address(entries),
    )
    check_indices(pattern, status)
    if entries is None:
        return sums
    spend_sparse_notices()
    shape = (pattern.nnz,)
    return torch.sparse_coo_tensor(entries, sums, shape, check_invariants=False)


def _in_c(
    pattern: SparsityPattern, lookup: Lookup, skipped_id: int | None, dtype: torch.dtype
) -> CLookup:
    shape = (lookup.ids.numel(),)
    _require(lookup.ids, shape, torch.int64)
    _require(lookup.targets, shape, torch.int64)
    if lookup.weights is not None:
        _require(lookup.weights, shape, dtype)
    return CLookup(
        *handle_of(pattern).addresses(pattern),
        *pattern.shape,
        pattern.nnz,
        lookup.ids.data_ptr(),
        lookup.targets.data_ptr(),
        _address(lookup.weights),
        lookup.ids.shape[0],
        lookup.count,
        -1 if skipped_id is None else skipped_id,
    )


def _require(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if not (tensor.is_cpu and tensor.is_contiguous()) or (tensor.shape, tensor.dtype) != (
        shape,
        dtype,
    ):
        raise ValueError(
            f"expected a contiguous CPU tensor of shape {shape} and dtype {dtype} in a lookup, "
            f"got {tuple(tensor.shape)} and {tensor.dtype} on {tensor.device}."
        )


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
