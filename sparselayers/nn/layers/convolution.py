"""SparseConv1d, SparseConv2d and SparseConv3d, whose matrix is `weight.flatten(1)`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.validation import as_size
from sparselayers.functional.convolution import Geometry, convolution, convolution_of, patches
from sparselayers.functional.operands import check_dense
from sparselayers.nn.conversion.kinds import Kind, kind_of, register_kind
from sparselayers.nn.formats.int8_module import Int8Module
from sparselayers.nn.formats.weight import Layout
from sparselayers.nn.layers.layer import SparseLayer
from sparselayers.ops import int8

Sizes = int | Sequence[int]
_SETTINGS = ["in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"]
_SETTINGS += ["groups", "padding_mode"]
_FUNCTIONS = (F.conv1d, F.conv2d, F.conv3d)


class _Conv(nn.Module):
    """What a convolution does whatever form its weight has."""

    bias: nn.Parameter | None
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: str | tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str
    _axes: ClassVar[int]
    _product: Callable[..., Tensor]  # of the weight's name, a batch and the bias
    _convolve: Callable[..., Tensor]  # of a batch, a bias and any geometry

    def forward(self, input: Tensor) -> Tensor:
        check_dense("the input", input)
        if input.dim() == self._axes + 1:
            return self._product("weight", input.unsqueeze(0), self.bias).squeeze(0)
        if input.dim() != self._axes + 2:
            raise RuntimeError(
                f"expected a {self._axes + 1}-D (unbatched) or {self._axes + 2}-D (batched) input "
                f"to {type(self).__name__}, got shape {tuple(input.shape)}."
            )
        return self._product("weight", input, self.bias)

    def _as_stock_function(
        self,
        input: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: str | Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        if input.dim() == self._axes + 1:
            return self._as_stock_function(input[None], bias, stride, padding, dilation, groups)[0]
        geometry = _geometry(self._axes, self.kernel_size, stride, padding, dilation, groups)
        return self._convolve(input, bias, geometry)

    def extra_repr(self) -> str:
        defaults = (None, (1,) * self._axes, (0,) * self._axes, (1,) * self._axes, 1, "zeros")
        settings = [(name, getattr(self, name)) for name in _SETTINGS[2:]]
        shown = [
            f"{k}={v!r}" for (k, v), usual in zip(settings, defaults, strict=True) if v != usual
        ]
        shown += ["bias=False"] * (self.bias is None)
        return ", ".join([f"{self.in_channels}, {self.out_channels}", *shown, super().extra_repr()])


class SparseConv(_Conv, SparseLayer):
    """What the three convolutions share.

    The pattern is `pattern`, of shape (out_channels, in_channels / groups × the kernel's
    positions), or else random at `sparsity`.
    """

    _stock: ClassVar[type[nn.Module]]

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
        # torch checks the arguments and spells them out, and allocates nothing on this device.
        stock: Any = self._stock(*channels, *sizes, groups, bias, padding_mode, device="meta")
        geometry = _geometry_of(stock, self._axes)
        geometry.check(geometry.extent)
        vars(self).update(vars(stock))  # nn.Module's constructor then starts its own part afresh
        super().__init__(tuple(stock.weight.shape), sparsity, pattern, device, dtype)
        own_bias = nn.Parameter(self.values.new_empty(out_channels)) if bias else None
        self.register_parameter("bias", own_bias)
        self.reset_parameters()

    def _product(
        self, name: str, input: Tensor, bias: Tensor | None = None, part: int | None = None
    ) -> Tensor:
        weight = self._sparse_weights[name]
        padded, geometry = _padded(self, input)
        pattern, values = weight.pattern_in(self), weight.values_in(self)
        output = convolution(padded, pattern, values, bias, geometry, weight.backend)
        return self._observed(name, input, output)

    def _convolve(self, input: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        return convolution(input, self.pattern, self.values, bias, geometry)

    def _sparse_form(self, name: str, function: Any) -> Callable[..., Tensor] | None:
        is_own = function is _FUNCTIONS[self._axes - 1]
        # Observers take every product for one with this layer's own stride and padding.
        return self._as_stock_function if is_own and not self._observers else None


class SparseConv1d(SparseConv):
    """nn.Conv1d that stores, multiplies and trains only the weights in its pattern."""

    _stock, _axes = nn.Conv1d, 1


class SparseConv2d(SparseConv):
    """nn.Conv2d that stores, multiplies and trains only the weights in its pattern."""

    _stock, _axes = nn.Conv2d, 2


class SparseConv3d(SparseConv):
    """nn.Conv3d that stores, multiplies and trains only the weights in its pattern."""

    _stock, _axes = nn.Conv3d, 3


class Int8Conv(_Conv, Int8Module):
    """What sl.quantize makes of a sparse convolution."""

    def _product(self, name: str, input: Tensor, bias: Tensor | None) -> Tensor:
        padded, geometry = _padded(self, input)
        return self._convolve(padded, bias, geometry)

    def _convolve(self, input: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        input, bias = self._operands("weight", input, bias)
        buffers: dict[str, Any] = self._buffers
        whole = convolution_of(input, geometry)
        return int8.convolve(input, buffers["packed"], buffers["scales"], bias, whole)

    def _sparse_form(self, name: str, function: Any) -> Callable[..., Tensor] | None:
        return self._as_stock_function if function is _FUNCTIONS[self._axes - 1] else None


class Int8Conv1d(Int8Conv):
    _axes = 1


class Int8Conv2d(Int8Conv):
    _axes = 2


class Int8Conv3d(Int8Conv):
    _axes = 3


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
    return Geometry(kernel=kernel, stride=stride, dilation=dilation, padding=sides, groups=groups)


def _geometry_of(module: Any, axes: int) -> Geometry:
    """From the attributes at each call, since models change them, as to dilate a backbone."""
    sizes = (module.kernel_size, module.stride, module.padding, module.dilation)
    return _geometry(axes, *sizes, module.groups)


def _padded(module: Any, input: Tensor) -> tuple[Tensor, Geometry]:
    """The kernels pad with zeros. Any other padding is done first."""
    geometry = _geometry_of(module, input.dim() - 2)
    if module.padding_mode == "zeros":
        return input, geometry
    amounts = [size for sides in reversed(geometry.padding) for size in sides]
    sizes = (geometry.kernel, geometry.stride, 0, geometry.dilation)
    unpadded = _geometry(input.dim() - 2, *sizes, geometry.groups)
    return F.pad(input, amounts, mode=module.padding_mode), unpadded


class ConvKind(Kind):
    rule_type = "Conv"

    def matrix_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        return shape[0], math.prod(shape[1:])

    def layout(self, module: Any, name: str, stock_shape: tuple[int, ...]) -> Layout:
        shape, positions = self.matrix_shape(stock_shape), math.prod(stock_shape[2:])
        return Layout(stock_shape, shape, parts=module.groups, positions=max(positions, 1))

    def spared(self, model: nn.Module) -> dict[nn.Module, str]:
        own: list[Any] = [module for module in model.modules() if kind_of(module) is self]
        narrow = (module for module in own if module.in_channels <= 4 * module.groups)
        return dict.fromkeys(
            narrow, "`all` spares convolutions with at most four inputs to a group"
        )

    def input_rows(self, module: Any, input: Tensor) -> Iterable[Tensor]:
        return patches(*_padded(module, input if input.dim() == self.weight_rank else input[None]))

    def output_rows(self, module: Any, output: Tensor) -> Tensor:
        return output.movedim(1, -1).reshape(-1, output.shape[1])

    def settings(self, module: Any) -> dict[str, Any]:
        return {name: getattr(module, name) for name in _SETTINGS} | {
            "bias": module.bias is not None
        }


@register_kind
class Conv1dKind(ConvKind):
    name, layer, stock, weight_rank = "conv1d", SparseConv1d, nn.Conv1d, 3
    int8_layer = Int8Conv1d


@register_kind
class Conv2dKind(ConvKind):
    name, layer, stock, weight_rank = "conv2d", SparseConv2d, nn.Conv2d, 4
    int8_layer = Int8Conv2d


@register_kind
class Conv3dKind(ConvKind):
    name, layer, stock, weight_rank = "conv3d", SparseConv3d, nn.Conv3d, 5
    int8_layer = Int8Conv3d
