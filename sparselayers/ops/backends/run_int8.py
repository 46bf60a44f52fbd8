"""Check an int8 product's operands, and run it natively or on a dequantised weight."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sparselayers.core.torch_compat import autocast_off
from sparselayers.core.validation import check_value_dtype
from sparselayers.ops.backends import dense_convolution
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.packed import shape_of, unpack


def dequantize(packed: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    return unpack(packed)[1].to(wide).mul_(scales.to(wide).unsqueeze(1)).to(dtype)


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
        return input.new_empty((*input.shape[:-1], rows))
    geometry = convolution.geometry
    geometry.check(convolution.size)
    if rows % geometry.groups != 0:
        raise RuntimeError(f"expected outputs for {geometry.groups} equal groups, got {rows}.")
    if any(length == 0 for length in convolution.size) and input.shape[0] != 0:
        raise RuntimeError(f"expected images that are not empty, got size {convolution.size}.")
    return convolution.empty(convolution.output_shape(input.shape[0], rows), input)


def _check_matrix(
    input: Tensor, packed: Tensor, scales: Tensor, convolution: Convolution | None
) -> None:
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


def run(
    input: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    convolution: Convolution | None,
    backend: str,
) -> Tensor:
    """Compute a product of real tensors, none of which may need a gradient from here."""
    empty_result(input, packed, scales, bias, convolution)
    _check_matrix(input, packed, scales, convolution)
    with autocast_off():
        matrix = dequantize(packed, scales, input.dtype)
        bias = None if bias is None else bias.to(input.dtype)
        if convolution is None:
            return torch.nn.functional.linear(input, matrix, bias).contiguous()
        return dense_convolution.convolve(as_kernels(matrix, convolution), input, bias, convolution)
