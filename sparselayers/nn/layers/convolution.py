"""SparseConv1d, SparseConv2d and SparseConv3d, whose matrix is `weight.flatten(1)`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.validation import as_size
from sparselayers.functional.convolution import patches
from sparselayers.functional.operands import check_dense
from sparselayers.nn.conversion.kinds import Kind, kind_of, register_kind
from sparselayers.nn.formats.weight import Layout
from sparselayers.nn.layers.layer import SparseLayer
from sparselayers.nn.module import SparseModule
from sparselayers.nn.slot import Slot
from sparselayers.ops.backends.geometry import Geometry

Sizes = int | Sequence[int]
_SETTINGS = ["in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"]
_SETTINGS += ["groups", "padding_mode"]
_FUNCTIONS = (F.conv1d, F.conv2d, F.conv3d)


class _Conv(SparseModule):
    """What a convolution does whatever format its weight has."""

    bias: nn.Parameter | None
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: str | tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str

    def forward(self, input: Tensor) -> Tensor:
        check_dense("the input", input)
        axes, rank = len(self.kernel_size), input.dim()
        if rank == axes + 1:
            return self._product("weight", input.unsqueeze(0), self.bias).squeeze(0)
        if rank != axes + 2:
            raise RuntimeError(
                f"expected a {axes + 1}-D (unbatched) or {axes + 2}-D (batched) input "
                f"to {type(self).__name__}, got shape {tuple(input.shape)}."
            )
        return self._product("weight", input, self.bias)

    def _product(
        self, name: str, input: Tensor, bias: Tensor | None = None, part: int | None = None
    ) -> Tensor:
        padded, geometry = _padded(self, input)
        output = self._sparse_weights[name].convolve(self, padded, bias, geometry)
        return self._observed(name, input, output) if self._observers else output

    def _sparse_form(self, name: str, function: Any) -> Callable[..., Tensor] | None:
        is_own = function is _FUNCTIONS[len(self.kernel_size) - 1]
        # Observers take every product for one with this layer's own stride and padding.
        return self._as_stock_function if is_own and not self._observers else None

    def _as_stock_function(
        self,
        input: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: str | Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        if input.dim() == (axes := len(self.kernel_size)) + 1:
            return self._as_stock_function(input[None], bias, stride, padding, dilation, groups)[0]
        geometry = _geometry(axes, self.kernel_size, stride, padding, dilation, groups)
        return self._sparse_weights["weight"].convolve(self, input, bias, geometry)

    def extra_repr(self) -> str:
        axes = len(self.kernel_size)
        defaults = (None, (1,) * axes, (0,) * axes, (1,) * axes, 1, "zeros")
        settings = [(name, getattr(self, name)) for name in _SETTINGS[2:]]
        shown = [
            f"{k}={v!r}" for (k, v), usual in zip(settings, defaults, strict=True) if v != usual
        ]
        shown += ["bias=False"] * (self.bias is None)
        return ", ".join([f"{self.in_channels}, {self.out_channels}", *shown, super().extra_repr()])


class SparseConv(_Conv, SparseLayer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: str | Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparsity: float = 0.9,
        pattern: SparsityPattern | None = None,
    ) -> None:
        channels = as_size("in_channels", in_channels), as_size("out_channels", out_channels)
        sizes = (kernel_size, stride, padding, dilation)
        kind: Any = Slot(self).kind
        # torch checks the arguments and spells them out, and allocates nothing on this device.
        stock: Any = kind.stock(*channels, *sizes, groups, bias, padding_mode, device="meta")
        geometry = _geometry(kind.weight_rank - 2, *sizes, groups)
        geometry.check(geometry.extent)
        vars(self).update(vars(stock))  # nn.Module's constructor then starts its own part afresh
        super().__init__(tuple(stock.weight.shape), sparsity, pattern, device, dtype)
        own_bias = nn.Parameter(self.values.new_empty(out_channels)) if bias else None
        self.register_parameter("bias", own_bias)
        self.reset_parameters()


class SparseConv1d(SparseConv):
    """nn.Conv1d, with its arguments, that stores and trains only the weights in its pattern.

    That is `pattern`, with the shape of `weight.flatten(1)`, or else random at `sparsity`.

    >>> sl.SparseConv1d(8, 16, 3, sparsity=0.75)(torch.randn(2, 8, 10)).shape
    torch.Size([2, 16, 8])
    """


class SparseConv2d(SparseConv):
    """nn.Conv2d, with its arguments, that stores and trains only the weights in its pattern.

    That is `pattern`, with the shape of `weight.flatten(1)`, or else random at `sparsity`.

    >>> sl.SparseConv2d(8, 16, 3, sparsity=0.75)(torch.randn(2, 8, 10, 10)).shape
    torch.Size([2, 16, 8, 8])
    """


class SparseConv3d(SparseConv):
    """nn.Conv3d, with its arguments, that stores and trains only the weights in its pattern.

    That is `pattern`, with the shape of `weight.flatten(1)`, or else random at `sparsity`.

    >>> sl.SparseConv3d(8, 16, 3, sparsity=0.75)(torch.randn(2, 8, 10, 10, 10)).shape
    torch.Size([2, 16, 8, 8, 8])
    """


def _geometry(
    axes: int, kernel: Sizes, stride: Sizes, padding: str | Sizes, dilation: Sizes, groups: int
) -> Geometry:
    def spelled_out(name: str, sizes: Any) -> tuple[int, ...]:
        given = sizes if isinstance(sizes, Iterable) else [sizes]
        if any(isinstance(size, float) for size in given):
            raise TypeError(f"expected integers for {name}, got {sizes}. Name `sparsity=`.")
        each = tuple(map(operator.index, given))
        if len(each) not in (1, axes):
            raise RuntimeError(f"expected 1 or {axes} numbers for {name}, got {sizes}.")
        return each * (axes // len(each))

    kernel, dilation = spelled_out("kernel_size", kernel), spelled_out("dilation", dilation)
    stride = spelled_out("stride", stride)
    if not isinstance(padding, str):
        totals = [2 * size for size in spelled_out("padding", padding)]
    elif padding == "valid" or (padding == "same" and max(stride) == 1):
        totals = [(k - 1) * d * (padding == "same") for k, d in zip(kernel, dilation, strict=True)]
    else:
        raise RuntimeError(f"expected padding='valid', or 'same' with stride 1, got {padding!r}.")
    sides = tuple((total // 2, total - total // 2) for total in totals)
    return Geometry(kernel, stride, dilation, sides, groups)


_remembered = functools.lru_cache(maxsize=1024)(_geometry)


def _padded(module: Any, input: Tensor) -> tuple[Tensor, Geometry]:
    """The kernels pad with zeros. Any other padding is done first."""
    # Read at each call, since models change them, as to dilate a backbone.
    sizes = (module.kernel_size, module.stride, module.padding, module.dilation)
    can_remember = not torch.compiler.is_compiling() and {*map(type, sizes)} <= {tuple, int, str}
    geometry = (_remembered if can_remember else _geometry)(input.dim() - 2, *sizes, module.groups)
    if module.padding_mode == "zeros":
        return input, geometry
    amounts = [size for sides in reversed(geometry.padding) for size in sides]
    sizes = (geometry.kernel, geometry.stride, 0, geometry.dilation)
    unpadded = _geometry(input.dim() - 2, *sizes, geometry.groups)
    return F.pad(input, amounts, mode=module.padding_mode), unpadded


class ConvKind(Kind):
    rule_type, generic_layer = "Conv", _Conv

    def matrix_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        return shape[0], math.prod(shape[1:])

    def layout(self, module: Any, name: str, stock_shape: tuple[int, ...]) -> Layout:
        shape, positions = self.matrix_shape(stock_shape), math.prod(stock_shape[2:])
        return Layout(stock_shape, shape, parts=module.groups, positions=max(positions, 1))

    def spared(self, model: nn.Module) -> dict[nn.Module, str]:
        own: list[Any] = [module for module in model.modules() if kind_of(module) is self]
        reason = "`all` spares convolutions with at most four inputs to a group"
        return {module: reason for module in own if module.in_channels <= 4 * module.groups}

    def input_rows(self, module: Any, input: Tensor) -> Iterable[Tensor]:
        return patches(*_padded(module, input if input.dim() == self.weight_rank else input[None]))

    def output_rows(self, module: Any, output: Tensor) -> Tensor:
        return output.movedim(1, -1).reshape(-1, output.shape[1])

    def settings(self, module: Any) -> dict[str, Any]:
        settings = {name: getattr(module, name) for name in _SETTINGS}
        return settings | {"bias": module.bias is not None}


@register_kind
class Conv1dKind(ConvKind):
    name, layer, stock, weight_rank = "conv1d", SparseConv1d, nn.Conv1d, 3


@register_kind
class Conv2dKind(ConvKind):
    name, layer, stock, weight_rank = "conv2d", SparseConv2d, nn.Conv2d, 4


@register_kind
class Conv3dKind(ConvKind):
    name, layer, stock, weight_rank = "conv3d", SparseConv3d, nn.Conv3d, 5
