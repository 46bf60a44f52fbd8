"""torch's own convolution and its gradients, with any padding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparselayers.ops.backends.geometry import Convolution


def multiply(
    matrix: Tensor, input: Tensor, bias: Tensor | None, convolution: Convolution | None
) -> Tensor:
    """The linear map, or the convolution with a matrix whose columns are channels-last."""
    bias = None if bias is None else bias.to(input.dtype)
    if convolution is None:
        return torch.nn.functional.linear(input, matrix, bias).contiguous()
    return convolve(as_kernels(matrix, convolution), input, bias, convolution)


def as_kernels(matrix: Tensor, convolution: Convolution) -> Tensor:
    return matrix.unflatten(1, (*convolution.geometry.kernel, -1)).movedim(-1, 1)


def convolve(
    weight: Tensor, input: Tensor, bias: Tensor | None, convolution: Convolution
) -> Tensor:
    output = torch.convolution(_evened(input, convolution), weight, bias, *_settings(convolution))
    return output.contiguous(memory_format=convolution.memory_format)


def convolve_t(weight: Tensor, output: Tensor, convolution: Convolution) -> Tensor:
    shape = convolution.input_shape(output.shape[0], weight[0].numel())
    surplus = _surplus(convolution)
    size = (n + sum(pair) for n, pair in zip(convolution.size, surplus, strict=True))
    # Only its shape and memory format are read, and untouched pages cost nothing.
    input = convolution.empty((*shape[:2], *size), output)
    gradient = _backward(output, input, weight, convolution, 0)
    for axis, (length, (before, _)) in enumerate(zip(convolution.size, surplus, strict=True)):
        gradient = gradient.narrow(2 + axis, before, length)
    return gradient.contiguous(memory_format=convolution.memory_format)


def weight_gradient(
    shape: tuple[int, ...], output: Tensor, input: Tensor, convolution: Convolution
) -> Tensor:
    weight = convolution.empty(shape, input)
    return _backward(output, _evened(input, convolution), weight, convolution, 1)


def _backward(
    output: Tensor, input: Tensor, weight: Tensor, convolution: Convolution, wanted: int
) -> Tensor:
    mask = [index == wanted for index in range(3)]
    gradients: tuple[Tensor, ...] = torch.ops.aten.convolution_backward.default(
        output, input, weight, None, *_settings(convolution), mask
    )
    return gradients[wanted]


def _settings(convolution: Convolution) -> tuple[Any, ...]:
    geometry = convolution.geometry
    padding = [min(pair) for pair in geometry.padding]
    return geometry.stride, padding, geometry.dilation, False, [0] * len(padding), geometry.groups


def _surplus(convolution: Convolution) -> list[tuple[int, int]]:
    """The padding that torch cannot add by itself, since it pads both ends alike."""
    return [(a - min(a, b), b - min(a, b)) for a, b in convolution.geometry.padding]


def _evened(input: Tensor, convolution: Convolution) -> Tensor:
    amounts = [amount for pair in reversed(_surplus(convolution)) for amount in pair]
    return torch.nn.functional.pad(input, amounts) if any(amounts) else input
