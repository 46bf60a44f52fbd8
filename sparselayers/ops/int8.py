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

from sparselayers.core.torch_compat import (
    are_transforms_active,
    holds_data,
    is_forward_mode,
    is_jit_tracing,
    is_observed,
    is_view,
)
from sparselayers.ops.backends import AUTO, dense_convolution, forced_backend, run_int8
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.native.int8 import usual_linear
from sparselayers.ops.backends.packed import factors_of, layout_of, pack, shape_of, unpack
from sparselayers.ops.backends.packed_header import remember_header
from sparselayers.ops.convolution import Images
from sparselayers.ops.registration import define_op

__all__ = [
    "convolve",
    "dequantize",
    "factors_of",
    "layout_of",
    "linear",
    "pack",
    "remember_header",
    "shape_of",
    "unpack",
]


def linear(
    input: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None = None, backend: str = AUTO
) -> Tensor:
    """`input @ weight.T + bias` for any leading dimensions, in the input's dtype."""
    return _multiply(input, packed, scales, bias, None, forced_backend() or backend)


def convolve(
    input: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    convolution: Convolution,
    backend: str = AUTO,
) -> Tensor:
    """The convolution of a batch with the weight whose `movedim(1, -1).flatten(1)` is packed."""
    return _multiply(input, packed, scales, bias, convolution, forced_backend() or backend)


def dequantize(packed: Tensor, scales: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    """The dense matrix. Unlike `unpack`, this can be traced and compiled."""
    matrix: Tensor = torch.ops.sparselayers.int8_dequantize(packed, scales, cols, dtype)
    return matrix


def _multiply(
    input: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    convolution: Convolution | None,
    backend: str,
) -> Tensor:
    """Take the shortest way that is right: the dispatcher costs as much as a small product."""
    if torch.compiler.is_compiling() or is_jit_tracing():
        return _Call(convolution, backend).dispatch(input, packed, scales, bias)
    needs_graph = is_forward_mode() or (
        torch.is_grad_enabled()
        and (input.requires_grad or (bias is not None and bias.requires_grad))
    )
    if not (needs_graph or is_observed()):
        if convolution is None and backend in run_int8.NATIVE_NAMES:
            result = usual_linear(input, packed, scales, bias)
            if result is not None:
                return result
        if all(each is None or holds_data(each) for each in (input, packed, scales, bias)):
            return run_int8.run(input, packed, scales, bias, convolution, backend)
    call = _Call(convolution, backend)
    if needs_graph or are_transforms_active():
        return _Product.apply(call, input, packed, scales, bias)
    return call.dispatch(input, packed, scales, bias)


@dataclass
class _Call:
    """A product without its operands."""

    convolution: Convolution | None
    backend: str

    def dispatch(self, *operands: Tensor | None) -> Tensor:
        ops = torch.ops.sparselayers
        op = ops.int8_linear if self.convolution is None else ops.int8_convolve
        settings = () if self.convolution is None else Images(self.convolution).settings()
        result: Tensor = op.default(*operands, self.backend, *settings)
        return result

    def weight(self, packed: Tensor, scales: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
        """The dense weight, for an input of this shape."""
        if self.convolution is None:
            return dequantize(packed, scales, shape[-1], dtype)
        geometry = self.convolution.geometry
        cols = shape[1] // geometry.groups * math.prod(geometry.kernel)
        return run_int8.as_kernels(dequantize(packed, scales, cols, dtype), self.convolution)


def _remember(ctx: Any, call: _Call, operands: tuple[Any, ...]) -> None:
    input, packed, scales, _ = operands
    ctx.call, ctx.shape = call, input.shape
    ctx.save_for_backward(packed, scales)


def _gradients(ctx: Any, grad: Tensor, needed: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
    """Those of (input, packed, scales, bias)."""
    convolution, of_input, of_bias = ctx.call.convolution, None, None
    if needed[0]:
        weight = ctx.call.weight(*ctx.saved_tensors, ctx.shape, grad.dtype)
        if convolution is None:
            of_input = grad @ weight
        else:
            of_input = dense_convolution.convolve_t(weight, grad, convolution)
    if len(needed) > 3 and needed[3]:
        by_output = grad.movedim(-1 if convolution is None else 1, 0)
        of_bias = by_output.unsqueeze(-1).flatten(1).sum(1)
    return of_input, None, None, of_bias


def _mapped(
    call: _Call, batch_size: int, in_dims: tuple[int | None, ...], operands: tuple[Any, ...]
) -> tuple[Tensor, int]:
    """The vmap rule, over (input, packed, scales, bias)."""
    settings = call.convolution, call.backend
    if all(dim is None for dim in in_dims[1:4]):
        input, packed, scales, bias = operands
        input = input.movedim(in_dims[0], 0)
        if call.convolution is None:
            return _multiply(input, packed, scales, bias, *settings), 0
        result = _multiply(input.flatten(0, 1), packed, scales, bias, *settings)
        return result.unflatten(0, input.shape[:2]), 0
    results = []
    for index in range(batch_size):
        input, packed, scales, bias = (
            tensor if dim is None else tensor.select(dim, index)
            for tensor, dim in zip(operands, in_dims, strict=False)
        )
        results.append(_multiply(input, packed, scales, bias, *settings))
    return torch.stack(results), 0


class _Product(torch.autograd.Function):
    """For eager code, since a registered op has no forward mode and no torch.func.grad."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        result: Tensor = inputs[0].dispatch(*inputs[1:])
        # Autograd would forbid an in-place activation on a view of a backend's temporary.
        return result.detach() if is_view(result) else result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _remember(ctx, inputs[0], inputs[1:])
        ctx.save_for_forward(*inputs[2:4])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grads[0], ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        _, input, _, _, bias = tangents
        weight = ctx.call.weight(*ctx.saved_tensors, ctx.shape, input.dtype)
        bias = None if bias is None else bias.to(input.dtype)
        if ctx.call.convolution is None:
            return torch.nn.functional.linear(input, weight, bias)
        return dense_convolution.convolve(weight, input, bias, ctx.call.convolution)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _mapped(inputs[0], info.batch_size, in_dims[1:], inputs[1:])


def _register(name: str, settings_schema: str) -> None:
    """Define an op of (input, packed, scales, bias, backend, *settings)."""

    def call_of(inputs: tuple[Any, ...]) -> _Call:
        return _Call(Images.of(*inputs[5:]).convolution if inputs[5:] else None, inputs[4])

    def compute(*inputs: Any) -> Tensor:
        input, packed, scales, bias, backend = inputs[:5]
        return run_int8.run(input, packed, scales, bias, call_of(inputs).convolution, backend)

    def fake(*inputs: Any) -> Tensor:
        input, packed, scales, bias = inputs[:4]
        return run_int8.empty_result(input, packed, scales, bias, call_of(inputs).convolution)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _remember(ctx, call_of(inputs), inputs[:4])

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        return _gradients(ctx, grad, needed) + (None,) * (len(needed) - 4)

    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _mapped(call_of(inputs), info.batch_size, in_dims, inputs[:4])

    operands = "Tensor input, Tensor packed, Tensor scales, Tensor? bias, str backend"
    qualified = define_op(name, operands + settings_schema, compute, fake)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context)
    torch.library.register_vmap(qualified, vmap)


def _dequantize(packed: Tensor, scales: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    if (shape := shape_of(packed)) != (*scales.shape, cols):
        raise ValueError(f"expected a packed matrix of shape {(*scales.shape, cols)}, got {shape}.")
    return run_int8.dequantize(packed, scales, dtype)


_register("int8_linear", "")
_register("int8_convolve", f", {Images.schema}")
define_op(
    "int8_dequantize",
    "Tensor packed, Tensor scales, SymInt cols, ScalarType dtype",
    _dequantize,
    lambda packed, scales, cols, dtype: scales.new_empty((scales.shape[0], cols), dtype=dtype),
)
