"""Check a product's operands and hand it to a backend."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.torch_compat import autocast_off, is_any_autocast_enabled
from sparselayers.core.validation import check_value_dtype
from sparselayers.ops.backends.base import Backend
from sparselayers.ops.backends.choice import choose

SPMM, SPMM_T, SDDMM = "spmm", "spmm_t", "sddmm"
NOT_SERVED: Any = (None, None)


def result_shape(
    product: str,
    pattern: SparsityPattern,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    batch_first: bool,
) -> tuple[int, ...]:
    """Check the operands, which are (values, dense) or for SDDMM (left, right)."""
    rows, cols = pattern.shape
    shape = second.shape
    if len(shape) != 2:
        raise ValueError(f"expected a 2-D dense operand, got shape {tuple(shape)}.")
    if batch_first:
        by_rows, by_cols = (shape[0], rows), (shape[0], cols)
    else:
        by_rows, by_cols = (rows, shape[1]), (cols, shape[1])
    dtype, device, entries = first.dtype, pattern.device, (pattern.nnz,)
    check_value_dtype("the operands", dtype)
    if product == SDDMM:
        _check("the left operand", first, by_rows, dtype, device)
        _check("the right operand", second, by_cols, dtype, device)
        return entries
    given, result = (by_cols, by_rows) if product == SPMM else (by_rows, by_cols)
    _check("the values", first, entries, dtype, device)
    _check("the dense operand", second, given, dtype, device)
    if bias is not None:
        _check("the bias", bias, (rows,), dtype, device)
    return result


def _check(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape != shape:
        raise ValueError(f"expected {name} to have shape {shape}, got {tuple(tensor.shape)}.")
    if tensor.dtype != dtype:
        raise TypeError(f"expected {name} to have dtype {dtype}, got {tensor.dtype}.")
    if tensor.device != device:
        raise ValueError(f"expected {name} on {device} like the pattern, got {tensor.device}.")


def guard_values(pattern: SparsityPattern, values: Tensor) -> None:
    """Let a layer that has given up this pattern refuse the values of its new one."""
    if pattern._check_values is not None and (check := pattern._check_values()):
        check(pattern, values)


def describe(first: Tensor, second: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """All of them that the checks and the choice read. Comparing it takes a third of their time."""
    return (
        (first.shape, first.dtype, first.device),
        (second.shape, second.dtype, second.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
    )


def _backend_for(
    product: str,
    pattern: SparsityPattern,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    batch_first: bool,
    backend_name: str,
) -> Backend | None:
    """Check the operands. None if there is nothing to multiply."""
    guard_values(pattern, first)
    request = (backend_name, batch_first), describe(first, second, bias)
    backend: Backend
    last_request, backend = pattern._last_served.get(product, NOT_SERVED)
    if request != last_request:
        result_shape(product, pattern, first, second, bias, batch_first)
        width = second.shape[0 if batch_first else 1]
        backend = choose(backend_name, pattern, first.dtype, width)
        if width == 0 or pattern.nnz == 0:
            return None
        pattern._last_served[product] = request, backend
    return backend


def run(
    product: str,
    pattern: SparsityPattern,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    batch_first: bool,
    backend_name: str,
) -> Tensor:
    """Compute a product of real tensors, none of which may need a gradient from here."""
    if is_any_autocast_enabled():
        with autocast_off():
            return run(product, pattern, first, second, bias, batch_first, backend_name)
    backend = _backend_for(product, pattern, first, second, bias, batch_first, backend_name)
    if backend is None:
        zeros = second.new_zeros(result_shape(product, pattern, first, second, bias, batch_first))
        return zeros if bias is None else zeros.add_(bias if batch_first else bias.unsqueeze(1))
    if product == SPMM:
        return backend.spmm(pattern, first, second, bias, batch_first)
    if product == SPMM_T:
        return backend.spmm_t(pattern, first, second, batch_first)
    return backend.sddmm(pattern, first, second, batch_first)


def run_gradients(
    pattern: SparsityPattern,
    values: Tensor,
    dense: Tensor,
    upstream: Tensor,
    batch_first: bool,
    backend_name: str,
) -> tuple[Tensor, Tensor]:
    """Both gradients of SPMM, which a backend may compute in one pass."""
    with autocast_off():
        _backend_for(SDDMM, pattern, upstream, dense, None, batch_first, backend_name)
        backend = _backend_for(SPMM_T, pattern, values, upstream, None, batch_first, backend_name)
        if backend is None:
            return values.new_zeros(values.shape), dense.new_zeros(dense.shape)
        return backend.spmm_gradients(pattern, values, dense, upstream, batch_first)
