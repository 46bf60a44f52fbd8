"""Check an int8 product's operands, and run it natively or on a dequantised weight."""

from __future__ import annotations

import contextlib
import math

import torch
from torch import Tensor

from sparselayers.core.device.reuse import one_call
from sparselayers.core.torch_compat import autocast_off
from sparselayers.core.validation import check_value_dtype
from sparselayers.ops.backends import AUTO, BACKENDS, choice, dense_convolution
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.native import int8 as native
from sparselayers.ops.backends.packed import DAMAGED, factors_of, shape_of, weight_of

_NATIVE = BACKENDS["native"]
NATIVE_NAMES = (AUTO, _NATIVE.name)
_FEW_CHANNELS = 16


def dequantize(packed: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    matrix = weight_of(packed) * scales.to(wide).unsqueeze(1)
    if (factors := factors_of(packed)) is not None:
        matrix = matrix * factors
    return matrix.to(dtype).contiguous()


def as_kernels(matrix: Tensor, convolution: Convolution) -> Tensor:
    """A convolution's weight, from its matrix with channels-last columns."""
    return matrix.unflatten(1, (*convolution.geometry.kernel, -1)).movedim(-1, 1)


def empty_result(
    input: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    convolution: Convolution | None,
) -> Tensor:
    """Check all that can be checked without reading `packed`, and allocate the result."""
    check_value_dtype("the input", input.dtype)
    if packed.dtype != torch.uint8 or packed.dim() != 1:
        raise TypeError(
            f"expected a packed weight of bytes, got {packed.dtype} of shape {tuple(packed.shape)}."
        )
    if scales.dim() != 1 or not scales.is_floating_point():
        raise TypeError(
            f"expected a float scale for each output, got {scales.dtype} of shape "
            f"{tuple(scales.shape)}."
        )
    rows = scales.shape[0]
    if bias is not None and bias.shape != (rows,):
        raise ValueError(f"expected a bias of shape ({rows},), got {tuple(bias.shape)}.")
    for name, tensor in (("input", input), ("scales", scales), ("bias", bias)):
        if tensor is not None and tensor.device != packed.device:
            raise ValueError(
                f"expected the {name} on {packed.device} like the weight, got {tensor.device}."
            )
    if convolution is None:
        if not input.dim():
            raise ValueError("expected an input with features in its last dimension, got shape ().")
        return input.new_empty(*input.shape[:-1], rows)
    geometry = convolution.geometry
    geometry.check(convolution.size)
    if input.shape[2:] != convolution.size:
        raise RuntimeError(
            f"expected images of size {convolution.size}, got shape {tuple(input.shape)}."
        )
    if rows % geometry.groups != 0:
        raise RuntimeError(f"expected outputs for {geometry.groups} equal groups, got {rows}.")
    if any(length == 0 for length in convolution.size) and input.shape[0] != 0:
        raise RuntimeError(f"expected images that are not empty, got size {convolution.size}.")
    return convolution.empty(convolution.output_shape(input.shape[0], rows), input)


def _check_matrix(
    input: Tensor, packed: Tensor, scales: Tensor, convolution: Convolution | None
) -> int:
    """Check the operands against the packed matrix, and return its number of columns."""
    rows, cols = shape_of(packed)
    if rows != scales.shape[0]:
        raise ValueError(f"expected a scale for each of {rows} outputs, got {scales.shape[0]}.")
    if convolution is None:
        if input.shape[-1] != cols:
            raise ValueError(
                f"expected an input with {cols} features in its last dimension, "
                f"got shape {tuple(input.shape)}."
            )
    elif cols % math.prod(convolution.geometry.kernel):
        raise RuntimeError(
            f"expected columns for whole kernels of size {convolution.geometry.kernel}, got {cols}."
        )
    elif input.shape[1] != (channels := convolution.geometry.in_channels(cols)):
        raise RuntimeError(
            f"expected the input to have {channels} channels, got shape {tuple(input.shape)}."
        )
    return cols


def _is_native(backend: str, input: Tensor) -> bool:
    if backend not in NATIVE_NAMES:
        choice.named(backend)
        return False
    reason = _NATIVE.why_missing(input.device)
    if reason and backend != AUTO:
        raise RuntimeError(f"the {backend} backend was asked for, but {reason}")
    if reason and input.is_cpu:
        choice.report_missing(_NATIVE.name, reason)
    return not reason and input.dtype in native.DTYPES


def run(
    input: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    convolution: Convolution | None,
    backend: str,
) -> Tensor:
    """Compute a product of real tensors, none of which may need a gradient from here."""
    if convolution is None and backend in NATIVE_NAMES:
        usual = native.usual_linear(input, packed, scales, bias)
        if usual is not None:
            return usual
    result = empty_result(input, packed, scales, bias, convolution)
    with contextlib.nullcontext() if packed.is_cpu else one_call():
        cols = _check_matrix(input, packed, scales, convolution)
        if not (_is_native(backend, input) and input.numel() and result.numel()):
            return _dequantized(input, packed, scales, bias, convolution)
    # Where a group has few channels, the kernels can fill a vector only along the image's rows.
    if convolution is None or input.shape[1] < _FEW_CHANNELS * convolution.geometry.groups:
        input = input.contiguous()
    if bias is not None:
        bias = (bias if bias.dtype == input.dtype else bias.float()).contiguous()
    packed, scales = packed.contiguous(), scales.float().contiguous()
    if not native.multiply(input, packed, scales, bias, result, cols, convolution):
        raise ValueError(DAMAGED.format("its sections contradict each other"))
    return result


def _dequantized(
    input: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    convolution: Convolution | None,
) -> Tensor:
    with autocast_off():
        matrix = dequantize(packed, scales, input.dtype)
        bias = None if bias is None else bias.to(input.dtype)
        if convolution is None:
            return torch.nn.functional.linear(input, matrix, bias).contiguous()
        return dense_convolution.convolve(as_kernels(matrix, convolution), input, bias, convolution)
