"""Products with a packed int8 matrix on the compiled kernels (csrc/int8/api.h)."""

from __future__ import annotations

import ctypes
import struct

import torch
from torch import Tensor

from sparselayers.core.torch_compat import holds_data
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.native.convolution import in_c
from sparselayers.ops.backends.native.library import (
    BAD_INDICES,
    DTYPE_CODES,
    check,
    library,
    why_missing,
)

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PRODUCT = struct.Struct("7q6P").pack  # sl_int8_product


def usual_linear(
    input: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor | None:
    """The product, or None unless the operands are real, right and as a layer holds them.

    This is spelt out, since checks that can name a fault take longer than a small product.
    """
    dtype = input.dtype
    if not (
        dtype in DTYPES
        and input.is_cpu
        and holds_data(input)
        and type(packed) is type(scales) is Tensor
        and packed.is_cpu
        and scales.is_cpu
        and packed.dtype is torch.uint8
        and scales.dtype is torch.float32
        and packed.stride() == scales.stride() == (1,)
        and not why_missing()
    ):
        return None
    shape, rows = input.shape, scales.numel()
    if not (shape and rows and input.numel() and packed.numel()):
        return None
    if bias is not None and not (
        bias.dtype is dtype
        and bias.is_cpu
        and holds_data(bias)
        and bias.stride() == (1,)
        and bias.numel() == rows
    ):
        return None
    result = input.new_empty(*shape[:-1], rows)
    is_sound = multiply(input.contiguous(), packed, scales, bias, result, shape[-1], None)
    return result if is_sound else None


def multiply(
    input: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    result: Tensor,
    cols: int,
    convolution: Convolution | None,
) -> bool:
    """Fill `result`, or return False if `packed` is no sound matrix of these sizes.

    Nothing is empty, and all is contiguous but images. The scales are float32, and the bias is too
    unless it has the input's dtype.
    """
    kernels, dtype = library(), DTYPE_CODES[input.dtype]
    images = None
    if convolution is not None:
        images = in_c(convolution, input.shape[0], input.stride(), result.stride())
    product = _PRODUCT(
        torch.get_num_threads(),
        dtype,
        dtype if bias is None else DTYPE_CODES[bias.dtype],
        scales.numel(),
        cols,
        input.numel() // cols,
        packed.numel(),
        packed.data_ptr(),
        scales.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        input.data_ptr(),
        result.data_ptr(),
        0 if images is None else ctypes.addressof(images),
    )
    if status := kernels.c.sl_int8_multiply(product):
        if status == BAD_INDICES:
            return False
        check(status)
    return True
