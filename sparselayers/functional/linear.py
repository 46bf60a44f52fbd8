"""The linear map of a sparse weight, or of a sparse input."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.layouts import is_sparse, read_batch, read_matrix
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import (
    SparsityPattern,
    borrowed_pattern,
    checked_pattern,
    short_lived,
    verify_for_kernel,
)
from sparselayers.core.positions import entries_of_rows
from sparselayers.core.torch_compat import assert_async, is_any_autocast_enabled, is_direct
from sparselayers.core.validation import as_index_vector, check_features
from sparselayers.functional.mm import mm, sparse_product, takes_sparse_grad, used_part
from sparselayers.functional.operands import add_scaled, autocast, check_dense, check_rank
from sparselayers.ops.backends import AUTO, forced_backend
from sparselayers.ops.primitives import FEATURES_LAST, spmm
from sparselayers.ops.products import SPMM

_TERMS_PER_LOOKUP = 64  # that a dense input's product adds up while a sparse one's finds one


def linear(
    input: Any, weight: Any, bias: Any = None, *, outputs: Any = None, sparse_grad: bool = False
) -> Tensor:
    """`input @ weight.T + bias`, where the input, the (out, in) `weight` or both are sparse.

    `outputs` lists the output features to compute, in order; it may repeat some. With
    `sparse_grad`, a dense `weight` that is a leaf gets a sparse gradient, of the features in use.

    >>> SF.linear(torch.tensor([3.0, 4.0]), torch.eye(2).to_sparse(), outputs=[1])
    tensor([4.])
    """
    if is_sparse(weight) or not is_sparse(input):
        if sparse_grad:
            raise ValueError("expected a sparse input and a dense weight for sparse_grad.")
        matrix, _ = read_matrix(weight, input)
        return linear_of(input, matrix.pattern, matrix.values, bias, outputs, AUTO)
    check_rank("the weight", weight, 2)
    matrix = read_input(input, weight, weight.shape[1])
    if sparse_grad and takes_sparse_grad(weight):
        matrix, weight = used_part(matrix, weight, 1)
    return _finish(mm(matrix, weight.t()), input, bias, outputs)


def linear_of(
    input: Any,
    pattern: SparsityPattern,
    values: Tensor,
    bias: Tensor | None,
    outputs: Any,
    backend: str,
    observer: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`observer` sees the 2-D product: hooks on a view of it are lost to ReLU(inplace=True)."""
    is_plain = outputs is None and observer is None and input is not None
    is_plain = is_plain and not (pattern._is_stand_in or is_any_autocast_enabled())
    if is_plain and is_direct(values, input, bias):
        return FEATURES_LAST.run(SPMM, pattern, (values, input, bias), forced_backend() or backend)
    if is_sparse(input):
        matrix = read_input(input, values, pattern.shape[1])
        if observer is None and matrix.nnz * _TERMS_PER_LOOKUP < math.prod(matrix.pattern.shape):
            product = sparse_product(matrix, SparseMatrix(pattern, values).t(), is_dense=True)
            return _finish(product, input, bias, outputs)
        input = matrix.to_dense().view(input.shape)
    check_dense("the input", input)
    if bias is not None:
        check_dense("the bias", bias)
    if outputs is not None:
        if torch.compiler.is_compiling() and not values.is_cpu:
            # A pattern that is made inside the graph would be read back and checked at each call.
            whole = linear_of(input, pattern, values, bias, None, backend)
            return whole.index_select(-1, _rows_of(outputs, pattern))
        pattern, values, bias = _select_rows(pattern, values, bias, outputs)
    if is_any_autocast_enabled():
        input, values, bias = autocast(input), autocast(values), autocast(bias)
    check_features(shape := input.shape, pattern.shape[1])  # the op takes only matrices
    is_flat = len(shape) == 2
    if not is_flat:
        input = input.flatten(0, -2) if len(shape) > 2 else input.unsqueeze(0)
    result = spmm(pattern, values, input, bias, batch_first=True, backend=backend)
    if observer is not None:
        result = observer(result)
    return result if is_flat else result.view(*shape[:-1], pattern.shape[0])


def read_input(input: Any, like: Tensor, features: int) -> SparseMatrix:
    """A sparse input as a matrix. Those of a 3-D tensor are stacked by rows."""
    check_features(input.shape, features)
    is_stacked = isinstance(input, Tensor) and input.dim() == 3
    return read_batch(input).stack if is_stacked else read_matrix(input, like, leading=True)[0]


def _finish(product: Tensor, input: Any, bias: Tensor | None, outputs: Any) -> Tensor:
    product = product if bias is None else add_scaled(bias, product, 1, 1)
    product = product if outputs is None else product[..., as_index_vector("outputs", outputs)]
    return product.view(*input.shape[:-1], product.shape[-1])


def _select_rows(
    pattern: SparsityPattern, values: Tensor, bias: Tensor | None, outputs: Any
) -> tuple[SparsityPattern, Tensor, Tensor | None]:
    if bias is not None and bias.shape != (shape := pattern.shape[:1]):
        raise ValueError(f"expected the bias to have shape {shape}, got {tuple(bias.shape)}.")
    rows = _rows_of(outputs, pattern)
    if not rows.is_cpu:
        verify_for_kernel(pattern)
    crow, entries = entries_of_rows(pattern, rows, "outputs")
    parts = crow, pattern.col_indices[entries], (rows.shape[0], pattern.shape[1])
    if pattern._is_stand_in or rows.is_cpu:
        # Checked again, since a write through .data may have spoilt the indices that were copied.
        selected = short_lived(checked_pattern(*parts))
    else:
        selected = short_lived(borrowed_pattern(*parts, is_private=True))
    return selected, values.index_select(0, entries), None if bias is None else bias[rows]


def _rows_of(outputs: Any, pattern: SparsityPattern) -> Tensor:
    rows = as_index_vector("outputs", outputs)
    # What was made from a list or an array is a copy, which nobody can change on its way.
    rows = rows.to(pattern.device, non_blocking=not isinstance(outputs, Tensor)).long()
    if torch.compiler.is_compiling():
        in_range = ((rows >= 0) & (rows < pattern.shape[0])).all()
        assert_async(in_range, "expected outputs of at least 0 and below out_features.")
    return rows
