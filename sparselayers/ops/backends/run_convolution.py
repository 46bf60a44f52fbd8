"""Check a convolution's operands and hand it to a backend."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.torch_compat import autocast_off, is_any_autocast_enabled
from sparselayers.core.validation import check_value_dtype
from sparselayers.ops.backends.base import Backend
from sparselayers.ops.backends.choice import choose_for_convolution
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.run import NOT_SERVED, SDDMM, SPMM, SPMM_T, describe, guard_values


def empty_result(
    product: str,
    pattern: SparsityPattern,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    convolution: Convolution,
) -> Tensor:
    shape = _result_shape(product, pattern, first, second, bias, convolution)
    return second.new_empty(shape) if product == SDDMM else convolution.empty(shape, second)


def _result_shape(
    product: str,
    pattern: SparsityPattern,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    convolution: Convolution,
) -> tuple[int, ...]:
    """Check (values, input), (values, output) or (output, input). torch raises RuntimeError too."""
    geometry, (rows, cols) = convolution.geometry, pattern.shape
    geometry.check(convolution.size)
    if rows % geometry.groups != 0 or cols % math.prod(geometry.kernel) != 0:
        raise RuntimeError(
            f"expected a matrix with rows for {geometry.groups} equal groups and columns for "
            f"whole kernels of size {geometry.kernel}, got one of shape {pattern.shape}."
        )
    batch = second.shape[0] if second.dim() else 0
    if any(length == 0 for length in convolution.size) and batch != 0:
        raise RuntimeError(f"expected images that are not empty, got size {convolution.size}.")
    values = "the values", (pattern.nnz,)
    input = "the input", convolution.input_shape(batch, cols)
    output = "the output's gradient", convolution.output_shape(batch, rows)
    *operands, (_, shape) = {
        SPMM: (values, input, output),
        SPMM_T: (values, output, input),
        SDDMM: (output, input, values),
    }[product]
    check_value_dtype("the operands", first.dtype)
    for (name, expected), tensor in zip(
        (*operands, ("the bias", (rows,))), (first, second, bias), strict=True
    ):
        if tensor is not None:
            _check(name, tensor, expected, first.dtype, pattern.device)
    return shape


def _check(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape != shape:
        wanted = f"{shape[1]} channels, as in shape" if len(shape) > 1 else "shape"
        raise RuntimeError(
            f"expected {name} to have {wanted} {shape}, got shape {tuple(tensor.shape)}."
        )
    if tensor.dtype != dtype:
        raise RuntimeError(
            f"expected {name} to have the weight's dtype {dtype}, got {tensor.dtype}. "
            "Cast one with .to()."
        )
    if tensor.device != device:
        raise RuntimeError(f"expected {name} on {device} like the weight, got {tensor.device}.")


def run(
    product: str,
    pattern: SparsityPattern,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    convolution: Convolution,
    backend_name: str,
) -> Tensor:
    """Compute a product of real tensors, none of which may need a gradient from here."""
    if is_any_autocast_enabled():
        with autocast_off():
            return run(product, pattern, first, second, bias, convolution, backend_name)
    guard_values(pattern, first)
    request = (backend_name, convolution), describe(first, second, bias)
    backend: Backend
    last_request, backend = pattern._last_served.get(product, NOT_SERVED)
    if request != last_request:
        _result_shape(product, pattern, first, second, bias, convolution)
        batch = second.shape[0]
        backend = choose_for_convolution(backend_name, pattern, first.dtype, convolution, batch)
        if batch == 0 or pattern.nnz == 0:
            zeros = empty_result(product, pattern, first, second, bias, convolution).zero_()
            return zeros if bias is None else zeros.add_(bias.view(-1, *[1] * (zeros.dim() - 2)))
        pattern._last_served[product] = request, backend
    if product == SPMM:
        return backend.convolve(pattern, first, second, bias, convolution)
    if product == SPMM_T:
        return backend.convolve_t(pattern, first, second, convolution)
    return backend.sample_convolution(pattern, first, second, convolution)
