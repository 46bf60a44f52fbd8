"""Embedding lookups on the compiled kernels."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.ops.backends.native.handle import check_indices, handle_of
from sparselayers.ops.backends.native.library import DTYPE_CODES, CLookup, library
from sparselayers.ops.backends.notices import spend_sparse_notices


@dataclass
class Rows:
    """Row `ids[i]` of a table, times `weights[i]`, belongs to row `targets[i]` of `count` rows."""

    pattern: SparsityPattern
    ids: Tensor
    targets: Tensor
    weights: Tensor | None
    count: int

    def sum(self, values: Tensor, skipped_id: int | None) -> Tensor:
        """In float32, or the values' dtype if that is wider."""
        values, dtype = values.contiguous(), torch.promote_types(values.dtype, torch.float32)
        _require(values, (self.pattern.nnz,), values.dtype)
        sums = values.new_zeros(self.count, self.pattern.shape[1], dtype=dtype)
        addresses = (values.data_ptr(), sums.data_ptr())
        lookup = self._c(skipped_id, dtype)
        status = library().c.sl_add_rows(lookup, DTYPE_CODES[values.dtype], *addresses)
        check_indices(self.pattern, status)
        return sums

    def gradient(self, upstream: Tensor, skipped_id: int | None, sparse: bool) -> Tensor:
        """The values' gradient, given that of the sums."""
        upstream, room = upstream.contiguous(), self.pattern.nnz
        dtype = torch.promote_types(upstream.dtype, torch.float32)
        _require(upstream, (self.count, self.pattern.shape[1]), dtype)
        slots = entries = None
        if sparse:
            # Each row has one place in it, however often it was looked up.
            distinct, row_of_id = torch.unique(self.ids, return_inverse=True)
            crow = self.pattern.crow_indices
            lengths = crow.index_select(0, distinct + 1) - crow.index_select(0, distinct)
            if skipped_id is not None:
                lengths.masked_fill_(distinct == skipped_id, 0)
            ends = lengths.cumsum(0)
            slots, room = (ends - lengths).index_select(0, row_of_id), int(ends[-1])
            entries = slots.new_zeros(1, room)
        sums = upstream.new_zeros(room)
        status = library().c.sl_sample_rows(
            self._c(skipped_id, upstream.dtype),
            DTYPE_CODES[upstream.dtype],
            upstream.data_ptr(),
            _address(slots),
            room,
            sums.data_ptr(),
            _address(entries),
        )
        check_indices(self.pattern, status)
        if entries is None:
            return sums
        spend_sparse_notices()
        shape = (self.pattern.nnz,)
        return torch.sparse_coo_tensor(entries, sums, shape, check_invariants=False)

    def _c(self, skipped_id: int | None, dtype: torch.dtype) -> CLookup:
        shape = (self.ids.numel(),)
        _require(self.ids, shape, torch.int64)
        _require(self.targets, shape, torch.int64)
        if self.weights is not None:
            _require(self.weights, shape, dtype)
        return CLookup(
            *handle_of(self.pattern).addresses(self.pattern),
            *self.pattern.shape,
            self.pattern.nnz,
            self.ids.data_ptr(),
            self.targets.data_ptr(),
            _address(self.weights),
            self.ids.shape[0],
            self.count,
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
