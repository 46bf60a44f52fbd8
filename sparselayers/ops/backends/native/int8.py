"""Products with a packed int8 matrix on the compiled kernels (csrc/int8/api.h)."""

from __future__ import annotations

import ctypes
import struct

import torch
from torch import Tensor

from sparselayers.ops.backends.base import Operands
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.native.images import prepare
from sparselayers.ops.backends.native.library import BAD_INDICES, DTYPE_CODES, check, library
from sparselayers.ops.backends.packed import DAMAGED, check_fit

_pack_product = struct.Struct("7q6P").pack  # sl_int8_product
_FEW_CHANNELS = 16


def multiply(packed: Tensor, operands: Operands, conv: Convolution | None) -> Tensor:
    scales, input, bias = operands
    rows, dtype, images = scales.numel(), input.dtype, None
    # Where a group has few channels, the kernels can fill a vector only along the image's rows.
    if conv is None or input.shape[1] < _FEW_CHANNELS * conv.geometry.groups:
        input = input.contiguous()
    if conv is None:
        *leading, cols = input.shape
        result = input.new_empty(*leading, rows)
    else:
        cols = check_fit(packed, input, rows, conv)
        shape, strides, images = prepare(conv, rows, False, input.shape[0], input.stride())
        result = input.new_empty_strided(shape, strides)
    bias_dtype = dtype
    if bias is not None and bias.dtype is not dtype:
        bias, bias_dtype = bias.float(), torch.float32
    # Named, so that the copies outlive the call.
    packed, bias = packed.contiguous(), None if bias is None else bias.contiguous()
    scales = (scales if scales.dtype is torch.float32 else scales.float()).contiguous()
    product = _pack_product(
        torch.get_num_threads(),
        DTYPE_CODES[dtype],
        DTYPE_CODES[bias_dtype],
        rows,
        cols,
        input.numel() // cols,
        packed.nbytes,
        packed.data_ptr(),
        scales.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        input.data_ptr(),
        result.data_ptr(),
        0 if images is None else ctypes.addressof(images),
    )
    if status := library().c.sl_int8_multiply(product):
        # The kernels compare the header with these sizes, in far less time than Python reads it.
        check_fit(packed, input, rows, conv)
        if status == BAD_INDICES:
            raise ValueError(DAMAGED.format("its sections contradict each other"))
        check(status)
    return result
