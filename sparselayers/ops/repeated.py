"""A linear map like the last one, which goes straight to its backend.

For one input row, the checks and reshapes on the usual way take longer than a small product.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.torch_compat import is_any_autocast_enabled
from sparselayers.ops.backends import forced_backend
from sparselayers.ops.backends.base import Backend
from sparselayers.ops.backends.choice import choose
from sparselayers.ops.backends.run import NOT_SERVED, guard_values
from sparselayers.ops.products import is_direct

_LINEAR = "linear"


def describe_linear(
    pattern: SparsityPattern, values: Tensor, input: Tensor, bias: Tensor | None, backend: str
) -> tuple[Any, ...] | None:
    """All that the checks and the choice read, or None if torch must see this product."""
    # Whatever is not a plain dense tensor goes the usual way, which says what is wrong with it.
    if not (isinstance(input, Tensor) and (bias is None or isinstance(bias, Tensor))):
        return None
    if not is_direct(pattern, values, input, bias) or is_any_autocast_enabled():
        return None
    if input.is_nested or (bias is not None and bias.is_nested):
        return None
    return (
        forced_backend() or backend,
        (input.shape, input.dtype, input.device),
        (values.shape, values.dtype, values.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
    )


def repeat_linear(
    request: tuple[Any, ...],
    pattern: SparsityPattern,
    values: Tensor,
    input: Tensor,
    bias: Tensor | None,
) -> Tensor | None:
    """The result, if `request` is the one that was last remembered."""
    backend: Backend
    last_request, backend = pattern._last_served.get(_LINEAR, NOT_SERVED)
    if request != last_request:
        return None
    guard_values(pattern, values)
    return backend.linear(pattern, values, input, bias)


def remember_linear(request: tuple[Any, ...], pattern: SparsityPattern, rows: Tensor) -> None:
    """Note a request that has passed every check, and whose input made the matrix `rows`."""
    if rows.numel() and pattern.nnz:
        backend = choose(request[0], pattern, rows.dtype, rows.shape[0])
        pattern._last_served[_LINEAR] = request, backend
