"""The linear map of a sparse weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.layouts import read_matrix
from sparselayers.core.pattern import (
    SparsityPattern,
    borrowed_pattern,
    pattern_of,
    short_lived,
    stand_in,
    verify_for_kernel,
)
from sparselayers.core.positions import entries_of_rows
from sparselayers.core.torch_compat import assert_async, is_any_autocast_enabled, is_direct
from sparselayers.core.validation import as_index_vector, check_features
from sparselayers.functional.operands import autocast, check_dense
from sparselayers.ops.backends import AUTO, forced_backend
from sparselayers.ops.primitives import FEATURES_LAST, spmm
from sparselayers.ops.products import SPMM


def linear(
    input: Tensor, weight: Any, bias: Tensor | None = None, *, outputs: Any = None
) -> Tensor:
    """`input @ weight.T + bias` for a sparse (out, in) `weight` and any leading dimensions.

    `outputs` lists the output features to compute, in order; it may repeat some.

    >>> SF.linear(torch.tensor([3.0, 4.0]), torch.eye(2).to_sparse(), outputs=[1])
    tensor([4.])
    """
    check_dense("the input", input)
    matrix, _ = read_matrix(weight, input)
    return linear_of(input, matrix.pattern, matrix.values, bias, outputs, AUTO)


def linear_of(
    input: Tensor,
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
    if pattern._is_stand_in:
        selected = stand_in(*parts)
    elif rows.is_cpu:
        # Checked again, since a write through .data may have spoilt the indices that were copied.
        selected = short_lived(pattern_of(*parts))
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
