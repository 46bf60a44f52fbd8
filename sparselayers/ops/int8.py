"""Products with a frozen int8 matrix, whose row r stands for `weight[r] * scales[r]`.

The matrix is held as one tensor of bytes, made by `pack`, which may include a factor for each
column. The native kernels multiply the input by the factors and round it as they go, and other
backends dequantise the weight. Gradients reach the input and the bias, as if the input had not been
rounded.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.torch_compat import is_direct
from sparselayers.core.validation import VALUE_DTYPES, check_value_dtype
from sparselayers.ops.backends import AUTO, BACKENDS, dense, forced_backend
from sparselayers.ops.backends.base import Operands
from sparselayers.ops.backends.choice import serving
from sparselayers.ops.backends.geometry import Convolution, Shape
from sparselayers.ops.backends.packed import shape_of, to_dense
from sparselayers.ops.primitives import Images
from sparselayers.ops.registration import Call, Five, bias_gradient, define_op, register


def multiply(
    input: Tensor, packed: Tensor, scales: Tensor, bias: Any = None, conv: Convolution | None = None
) -> Tensor:
    """`input @ weight.T + bias` for any leading dimensions, in the input's dtype.

    With `conv` it convolves a batch with the weight whose `movedim(1, -1).flatten(1)` is packed.
    """
    backend = forced_backend() or AUTO
    if is_direct(input, bias) and type(packed) is type(scales) is Tensor:
        return run(packed, (scales, input, bias), conv, backend)
    return _Call(conv, backend, input.shape).apply(packed, scales, None, input, bias)


def dequantize(packed: Tensor, scales: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    """The dense matrix. Unlike `unpack`, this can be traced and compiled."""
    return torch.ops.sparselayers.int8_dequantize(packed, scales, cols, dtype)


def run(packed: Tensor, operands: Operands, conv: Convolution | None, backend: str) -> Tensor:
    """Check real (scales, input, bias), which need no gradient, and hand them to a backend."""
    dtype, device, outputs = _check(packed, operands)
    chosen = serving("int8", backend, dtype, device)
    if not (outputs and operands[1].nbytes):
        chosen = BACKENDS["dense"]
    return chosen.multiply_int8(packed, operands, conv)


def _check(packed: Tensor, operands: Operands) -> tuple[torch.dtype, torch.device, int]:
    """Check all but what `packed` holds. Give the dtype, the device and the number of outputs."""
    scales, input, bias = operands
    dtype, device, shape = input.dtype, packed.device, scales.shape
    if dtype not in VALUE_DTYPES:
        check_value_dtype("the input", dtype)
    if packed.dtype is not torch.uint8 or packed.ndim != 1:
        found = f"{packed.dtype} of shape {tuple(packed.shape)}"
        raise TypeError(f"expected a packed weight of bytes, got {found}.")
    if len(shape) != 1 or not scales.dtype.is_floating_point:
        found = f"{scales.dtype} of shape {tuple(shape)}"
        raise TypeError(f"expected a float scale for each output, got {found}.")
    if bias is not None and bias.shape != shape:
        raise ValueError(f"expected a bias of shape ({len(scales)},), got {tuple(bias.shape)}.")
    for other in operands:
        if other is not None and other.device != device:
            raise ValueError(f"expected operands on {device} like the weight, got {other.device}.")
    if not input.ndim:
        raise ValueError("expected an input with features in its last dimension, got shape ().")
    return dtype, device, shape[0]


@dataclass
class _Call(Call):
    """Its tensors are (packed, scales, None, input, bias)."""

    convolution: Convolution | None
    backend: str
    input_shape: Shape  # for the gradients, which cannot read the sizes in a fake `packed`

    def run(self, *tensors: Any) -> Tensor:
        packed, scales, _, input, bias = tensors
        return run(packed, (scales, input, bias), self.convolution, self.backend)

    def empty_result(self, *tensors: Any) -> Any:
        (packed, scales, _, input, bias), conv = tensors, self.convolution
        _check(packed, (scales, input, bias))
        if conv is None:
            return input.new_empty(*input.shape[:-1], scales.shape[0])
        _, shape, _ = conv.shapes((scales.shape[0], 0), input.shape[0])
        return conv.empty(shape, input)

    def dispatch(self, *tensors: Any) -> Any:
        packed, scales, _, input, bias = tensors
        ops, operands = torch.ops.sparselayers, (input, packed, scales, bias, self.backend)
        if self.convolution is None:
            return ops.int8_linear.default(*operands)
        return ops.int8_convolve.default(*operands, *Images(self.convolution).settings())

    def _matrix(self, tensors: Five, dtype: torch.dtype) -> Tensor:
        cols = self.input_shape[-1]
        if self.convolution is not None:
            geometry = self.convolution.geometry
            cols = self.input_shape[1] // geometry.groups * math.prod(geometry.kernel)
        return dequantize(tensors[0], tensors[1], cols, dtype)

    def gradients(self, saved: Five, grad: Tensor, needed: Five) -> Five:
        convolution, of_input = self.convolution, None
        if needed[3] and convolution is None:
            of_input = grad @ self._matrix(saved, grad.dtype)
        elif needed[3] and convolution is not None:
            weight = dense.as_kernels(self._matrix(saved, grad.dtype), convolution)
            of_input = dense.convolve_t(weight, grad, convolution)
        of_bias = bias_gradient(grad, -1 if convolution is None else 1) if needed[4] else None
        return None, None, None, of_input, of_bias

    def tangent(self, tensors: Five, tangents: Five) -> Tensor:
        input = torch.zeros_like(tensors[3]) if tangents[3] is None else tangents[3]
        matrix = self._matrix(tensors, input.dtype)
        return dense.multiply(matrix, input, tangents[4], self.convolution)

    def batched(self, tensors: Five, dim: int) -> tuple[Tensor, int]:
        input = tensors[3].movedim(dim, 0)
        if self.convolution is None:
            return self(*tensors[:3], input, tensors[4]), 0
        return self(*tensors[:3], input.flatten(0, 1), tensors[4]).unflatten(0, input.shape[:2]), 0


def _call_of(*inputs: Any) -> Call:
    input, _, _, _, backend, *settings = inputs
    return _Call(Images.of(*settings).convolution if settings else None, backend, input.shape)


def _dequantize(packed: Tensor, scales: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    if (shape := shape_of(packed)) != (*scales.shape, cols):
        raise ValueError(f"expected a packed matrix of shape {(*scales.shape, cols)}, got {shape}.")
    return to_dense(packed, scales, dtype)


_ARGUMENTS = "Tensor input, Tensor packed, Tensor scales, Tensor? bias, str backend"
register("int8_linear", _ARGUMENTS, (1, 2, None, 0, 3), _call_of)
register("int8_convolve", f"{_ARGUMENTS}, {Images.schema}", (1, 2, None, 0, 3), _call_of)
define_op(
    "int8_dequantize",
    "Tensor packed, Tensor scales, SymInt cols, ScalarType dtype",
    _dequantize,
    lambda packed, scales, cols, dtype: scales.new_empty((scales.shape[0], cols), dtype=dtype),
)
