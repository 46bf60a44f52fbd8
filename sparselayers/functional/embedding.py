"""Lookups in a sparse table."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.layouts import as_sparse
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.torch_compat import assert_async, is_any_autocast_enabled
from sparselayers.core.validation import check_value_dtype
from sparselayers.functional.lookup import check_fit, fit, is_traced, sum_rows
from sparselayers.functional.operands import check_dense
from sparselayers.ops.backends.native.rows import Lookup
from sparselayers.ops.registration import define_op


def embedding(
    input: Tensor, weight: Any, padding_idx: int | None = None, *, sparse_grad: bool = False
) -> Tensor:
    """The rows `input` of the sparse `weight`, as a dense tensor. Row `padding_idx` is not trained.

    With `sparse_grad` the gradient of a SparseMatrix's values is sparse over those rows.

    >>> SF.embedding(torch.tensor([1]), torch.eye(2).to_sparse())
    tensor([[0., 1.]])
    """
    table = as_sparse(weight)
    ids = _as_ids("ids", input, table).flatten()
    targets = torch.arange(ids.shape[0], device=ids.device)
    lookup = Lookup(ids, targets, ids.shape[0], None, as_padding_idx(padding_idx, table.shape[0]))
    return sum_rows(table, lookup, sparse_grad).to(table.dtype).view(*input.shape, table.shape[1])


def embedding_bag(
    input: Tensor,
    weight: Any,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """The sum or mean of each bag of rows. `padding_idx` counts for nothing; an empty bag is 0.

    A bag is a row of a 2-D `input`, or the part of a 1-D one that starts at each of `offsets`.
    `mode`, `per_sample_weights` and `include_last_offset` are as in F.embedding_bag, and `weight`
    and `sparse_grad` as in `embedding`.

    >>> SF.embedding_bag(torch.tensor([[0, 1, 1]]), torch.eye(2).to_sparse(), mode="sum")
    tensor([[1., 2.]])
    """
    check_mode(mode)
    table = as_sparse(weight)
    ids = _as_ids("ids", input, table).flatten()
    padding_idx = as_padding_idx(padding_idx, table.shape[0])
    bags, count, unchecked = _bags(input, offsets, include_last_offset, table)
    weights = _sample_weights(per_sample_weights, input, mode, table)
    # Ids past the last offset belong to one more bag, which is dropped.
    lookup = Lookup(
        ids, bags, count + 1, weights, padding_idx, skips_padding=True, offsets=unchecked
    )
    sums = sum_rows(table, lookup, sparse_grad)[:count]
    if mode == "mean":
        counted = torch.ones_like(ids) if padding_idx is None else (ids != padding_idx).long()
        sizes = ids.new_zeros(count + 1).scatter_add(0, bags, counted)[:count]
        sums = sums / sizes.clamp(min=1).unsqueeze(1)
    return sums.to(table.dtype)


def check_mode(mode: str) -> None:
    if mode not in ("sum", "mean"):
        raise ValueError(f"expected the mode 'sum' or 'mean' for a sparse table, got {mode!r}.")


def as_padding_idx(padding_idx: Any, rows: int) -> int | None:
    """A row number, which may count from the end."""
    if padding_idx is None:
        return None
    if isinstance(padding_idx, bool) or not hasattr(padding_idx, "__index__"):
        raise TypeError(f"expected an integer or None for padding_idx, got {padding_idx!r}.")
    if not -rows <= padding_idx < rows:
        raise ValueError(f"expected a padding_idx from {-rows} to {rows - 1}, got {padding_idx}.")
    return operator.index(padding_idx) % rows


def _as_ids(name: str, ids: Any, table: SparseMatrix) -> Tensor:
    check_value_dtype("the table", table.dtype)
    check_dense(f"the {name}", ids)
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"expected {name} of dtype int64 or int32, got {ids.dtype}.")
    if ids.device != table.device:
        raise ValueError(f"expected {name} on {table.device} like the table, got {ids.device}.")
    return ids.long()


def _sample_weights(weights: Any, input: Tensor, mode: str, table: SparseMatrix) -> Tensor | None:
    if weights is None:
        return None
    check_dense("per_sample_weights", weights)
    if mode != "sum":
        raise ValueError(f"expected the mode 'sum' with per_sample_weights, got {mode!r}.")
    if weights.shape != input.shape or weights.device != input.device:
        raise ValueError(
            f"expected per_sample_weights of shape {tuple(input.shape)} on {input.device} like "
            f"the ids, got {tuple(weights.shape)} on {weights.device}."
        )
    is_autocast = is_any_autocast_enabled() and weights.is_floating_point()
    if weights.dtype != table.dtype and not is_autocast:
        raise TypeError(
            f"expected per_sample_weights of the table's dtype {table.dtype}, got {weights.dtype}."
        )
    return weights.reshape(-1).to(torch.promote_types(table.dtype, torch.float32))


def _bags(
    input: Tensor, offsets: Any, include_last_offset: bool, table: SparseMatrix
) -> tuple[Tensor, int, Tensor | None]:
    """Each id's bag, the number of bags, and the offsets if the lookup is to check them."""
    if input.dim() == 2:
        if offsets is not None:
            raise ValueError("expected no offsets with 2-D ids, whose rows are the bags, got some.")
        bags = torch.arange(input.shape[0], device=input.device)
        return bags.unsqueeze(1).expand(input.shape).reshape(-1), input.shape[0], None
    if input.dim() != 1:
        raise ValueError(f"expected 1-D or 2-D ids, got shape {tuple(input.shape)}.")
    if offsets is None:
        raise ValueError("expected offsets with 1-D ids, to say where each bag starts, got None.")
    offsets = _as_ids("offsets", offsets, table)
    if offsets.dim() != 1 or (include_last_offset and offsets.shape[0] == 0):
        least = " with at least the last offset" if include_last_offset else ""
        raise ValueError(f"expected 1-D offsets{least}, got shape {tuple(offsets.shape)}.")
    length, count = input.shape[0], offsets.shape[0] - int(include_last_offset)
    if offsets.is_cpu or is_traced(table.pattern, input):
        return torch.ops.sparselayers.bag_numbers.default(offsets, length), count, None
    return _numbered(offsets, length), count, offsets


def _bag_numbers(offsets: Tensor, length: int) -> Tensor:
    """An op, so that a compiled model checks its offsets too."""
    if offsets.is_cpu:
        check_fit(offsets, length)
    else:
        assert_async(fit(offsets, length), "expected offsets that rise from 0 up to the id count.")
    return _numbered(offsets, length)


def _numbered(offsets: Tensor, length: int) -> Tensor:
    places = torch.arange(length, device=offsets.device)
    return torch.searchsorted(offsets[1:].contiguous(), places, right=True)


define_op("bag_numbers", "Tensor offsets, SymInt length", _bag_numbers, Tensor.new_empty)
