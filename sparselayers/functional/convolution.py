"""The convolution of a sparse weight, whose matrix is `weight.flatten(1)`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.torch_compat import is_any_autocast_enabled
from sparselayers.functional.operands import autocast, check_dense
from sparselayers.ops.backends import AUTO, forced_backend
from sparselayers.ops.backends.geometry import Convolution, Geometry
from sparselayers.ops.backends.unfolded import chunks
from sparselayers.ops.primitives import Images
from sparselayers.ops.products import SPMM


def convolution(
    input: Tensor,
    pattern: SparsityPattern,
    values: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    backend: str = AUTO,
) -> Tensor:
    """`input` is a batch. The result is a new tensor, and channels-last if the input is."""
    whole = convolution_of(input, geometry)
    if bias is not None:
        check_dense("the bias", bias)
    if is_any_autocast_enabled():
        input, values, bias = autocast(input), autocast(values), autocast(bias)
    return Images(whole).multiply(SPMM, pattern, (values, input, bias), forced_backend() or backend)


def convolution_of(input: Tensor, geometry: Geometry) -> Convolution:
    check_dense("the input", input)
    rank = len(geometry.kernel) + 2
    if input.dim() != rank:
        raise RuntimeError(
            f"expected a {rank}-D input (batch, channels, *size), got shape {tuple(input.shape)}."
        )
    return Convolution(geometry, tuple(input.shape[2:]), _is_channels_last(input))


def patches(input: Tensor, geometry: Geometry) -> Iterator[Tensor]:
    """The unfolded batch in bounded chunks, each of shape (groups, positions, columns).

    The positions come in (image, *output position) order. A chunk may be a view of the input.
    """
    geometry.check(convolution_of(input, geometry).size)
    channels, groups, axes = input.shape[1], geometry.groups, len(geometry.kernel)
    if channels % groups:
        raise RuntimeError(f"expected channels for {groups} equal groups, got {channels}.")
    for chunk in chunks(input.shape, geometry, input.device):
        windows = chunk.unfold(input).movedim(1, 1 + axes)
        positions = math.prod(windows.shape[: 1 + axes])
        columns = channels // groups * math.prod(geometry.kernel)
        yield windows.reshape(positions, groups, columns).transpose(0, 1)


def _is_channels_last(input: Tensor) -> bool:
    """By torch's rule, since callers `view` results: the strides rise in that order."""
    if input.stride(1) != 1 or input.dim() < 4 or input.stride(-2) <= 1:
        return False
    order = (1, *range(input.dim() - 1, 1, -1), 0)
    pairs = zip(order, order[1:], strict=False)  # noqa: RUF007
    return all(
        input.stride(outer) >= input.stride(inner) * input.shape[inner] for inner, outer in pairs
    )
