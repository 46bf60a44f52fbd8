"""Softmax and attention over the entries of a pattern."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sparselayers.core.indexing import widened
from sparselayers.core.layouts import read_matrix, read_pattern, write_matrix
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.validation import check_value_dtype
from sparselayers.functional.operands import as_heads, check_matrices, matched
from sparselayers.ops import rowwise, sddmm_heads, spmm_heads


def softmax(a: Any) -> Any:
    """The softmax over the stored entries of each row of `a`, as a sparse matrix of its kind.

    A SparseMatrix may have values of shape (..., nnz). A row that stores only -inf gives zeros.

    >>> SF.softmax(torch.tensor([[2.0, 0.0, 2.0]]).to_sparse()).to_dense()
    tensor([[0.5000, 0.0000, 0.5000]])
    """
    matrix, form = read_matrix(a, leading=True)
    check_value_dtype("the values", matrix.dtype)
    values = widened(torch.atleast_2d(matrix.values).flatten(0, -2))
    weights = rowwise.softmax(matrix.pattern, 1.0, values).view_as(matrix.values).to(matrix.dtype)
    return write_matrix(SparseMatrix(matrix.pattern, weights), form)


def attention(
    q: Tensor, k: Tensor, v: Tensor, pattern: Any, *, scale: Any = None, dropout_p: float = 0.0
) -> Tensor:
    """Attention in which a query sees only the keys in its row of `pattern`, or else gets zeros.

    `q`, `k`, `v`, `scale` and `dropout_p` are as in F.scaled_dot_product_attention, and leading
    dimensions broadcast. `pattern` may also be a sparse matrix, whose values are ignored.

    >>> x = torch.randn(2, 4, 100, 16)
    >>> SF.attention(x, x, x, sl.SparsityPattern.window(100, 8)).shape
    torch.Size([2, 4, 100, 16])
    """
    return attend(q, k, v, read_pattern(pattern), scale, dropout_p)[0]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: SparsityPattern,
    scale: float | None,
    dropout: float,
    key_bias: Tensor | None = None,
    needs_weights: bool = False,
) -> tuple[Tensor, Any]:
    """The result and maybe the (..., nnz) weights. A (..., keys) `key_bias` adds to the scores."""
    check_matrices(pattern.device, q=q, k=k, v=v)
    (queries, keys), depth = pattern.shape, q.shape[-1]
    if (q.shape[-2], *k.shape[-2:], v.shape[-2]) != (queries, keys, depth, keys):
        raise ValueError(
            f"expected shapes (..., {queries}, depth), (..., {keys}, depth) and (..., {keys}, "
            f"width) for the pattern, got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
        )
    if isinstance(scale, Tensor):
        raise TypeError("expected a number for scale, got a tensor. Multiply q by it instead.")
    scale = 1 / math.sqrt(max(depth, 1)) if scale is None else scale
    (q, k), v = matched(q, k), matched(q, v)[1]
    leading, heads = as_heads(q, k, v)
    # Rows that lie far apart would compete for a few sets of the cache.
    wide_q, wide_k, wide_v = (widened(each).contiguous() for each in heads)
    shape, weights = (*leading, queries, v.shape[-1]), None
    if dropout or needs_weights or key_bias is not None:
        scores = sddmm_heads(pattern, wide_q * scale, wide_k)
        if key_bias is not None:
            added = key_bias.index_select(-1, pattern.col_indices).to(scores.dtype)
            scores = (scores.view(*leading, pattern.nnz) + added).view(scores.shape)
        weights = F.dropout(rowwise.softmax(pattern, 1.0, scores), dropout)
        result = spmm_heads(pattern, weights, wide_v)
        weights = weights.view(*leading, pattern.nnz).to(v.dtype) if needs_weights else None
    else:
        result = rowwise.attention(pattern, scale, wide_q, wide_k, wide_v)
    return result.view(shape).to(v.dtype), weights
