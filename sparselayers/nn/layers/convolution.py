"""Convolutions, whose matrix is `weight.flatten(1)`, and transposed ones, with outputs first."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.validation import as_size
from sparselayers.functional.convolution import convolution_of, patches
from sparselayers.functional.operands import autocast, check_dense
from sparselayers.nn.conversion.kinds import Kind, kind_of, register_kind
from sparselayers.nn.formats.weight import Layout
from sparselayers.nn.layers.layer import SparseLayer
from sparselayers.nn.module import SparseModule
from sparselayers.nn.slot import Slot
from sparselayers.ops.backends import forced_backend
from sparselayers.ops.backends.geometry import Convolution, Geometry
from sparselayers.ops.primitives import TransposedImages
from sparselayers.ops.products import SPMM

Sizes = int | Sequence[int]


class _Conv(SparseModule):
    """What a convolution does whatever format its weight has."""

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
        return self._as_stock_function if function is Slot(self).kind.function else None

    def _as_stock_function(
        self, input: Tensor, bias: Any = None, *rest: Any, **named: Any
    ) -> Tensor:
        kind: Any = Slot(self).kind
        if input.dim() == len(self.kernel_size) + 1:
            return self._as_stock_function(input[None], bias, *rest, **named)[0]
        if not self._observers:
            return self._convolve(input, bias, **kind.arguments(*rest, **named))
        # Observers take every product for one with this layer's own stride and padding.
        if kind.are_own(self, *rest, **named):
            return self._product("weight", input, bias)
        return kind.function(input, self._stock_weight("weight"), bias, *rest, **named)

    def _convolve(self, input: Tensor, bias: Tensor | None, **given: Any) -> Tensor:
        geometry = _geometry(len(self.kernel_size), self.kernel_size, **given)
        return self._sparse_weights["weight"].convolve(self, input, bias, geometry)

    def extra_repr(self) -> str:
        stock = nn.Conv2d.extra_repr(self)  # type: ignore[arg-type]
        return f"{stock}, {super().extra_repr()}"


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
        sizes = (in_channels, out_channels, kernel_size, stride, padding, dilation)
        self._start((*sizes, groups, bias, padding_mode), sparsity, pattern, device, dtype)

    def _start(self, given: Any, sparsity: float, pattern: Any, device: Any, dtype: Any) -> None:
        channels = as_size("in_channels", given[0]), as_size("out_channels", given[1])
        kind: Any = Slot(self).kind
        # torch checks the arguments and spells them out, and allocates nothing on this device.
        stock: Any = kind.stock(*channels, *given[2:], device="meta")
        geometry = _geometry_of(stock, kind.weight_rank - 2)
        geometry.check(geometry.extent)
        vars(self).update(vars(stock))  # nn.Module's constructor then starts its own part afresh
        super().__init__(tuple(stock.weight.shape), sparsity, pattern, device, dtype)
        own_bias = None if stock.bias is None else nn.Parameter(self.values.new_empty(channels[1]))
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


class SparseConvTranspose(SparseConv):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparsity: float = 0.9,
        pattern: SparsityPattern | None = None,
    ) -> None:
        sizes = (in_channels, out_channels, kernel_size, stride, padding, output_padding, groups)
        self._start((*sizes, bias, dilation, padding_mode), sparsity, pattern, device, dtype)

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if output_size is None:
            return super().forward(input)
        sizes = self.stride, self.padding, self.kernel_size, len(self.kernel_size), self.dilation
        extra = nn.ConvTranspose2d._output_padding(self, input, output_size, *sizes)
        given = self.stride, self.padding, extra, self.groups, self.dilation
        return self._as_stock_function(input, self.bias, *given)

    def _product(self, name: str, input: Tensor, bias: Any = None, part: Any = None) -> Tensor:
        given = {key: getattr(self, key) for key in ConvTransposeKind.defaults}
        return self._observed(name, input, self._convolve(input, bias, **given))

    def _convolve(self: Any, input: Tensor, bias: Tensor | None, **given: Any) -> Tensor:
        axes, weight, size = len(self.kernel_size), self._sparse_weights["weight"], []
        extras = _spelled_out("output_padding", given.pop("output_padding"), axes)
        own, steps, is_last = convolution_of(input, _geometry(axes, self.kernel_size, **given))
        for at, (extra, stride) in enumerate(zip(extras, own.stride, strict=True)):
            size.append((steps[at] - 1) * stride + own.extent[at] + extra - sum(own.padding[at]))
            if not 0 <= extra < max(stride, own.dilation[at]) or steps[at] < 1 or size[at] < 1:
                raise RuntimeError(
                    "expected an output_padding below the stride or the dilation, and images that "
                    f"are not empty, got {extras} with {given} for an input of size {steps}."
                )
            if extra >= stride:  # the convolution of such an output has more positions
                input = F.pad(input, (0, 0) * (axes - 1 - at) + (0, extra // stride))
        images = TransposedImages(Convolution(own, tuple(size), is_last))
        operands = autocast(weight.values_in(self)), autocast(input), autocast(bias)
        backend = forced_backend() or weight.backend
        return images.multiply(SPMM, weight.pattern_in(self), operands, backend)


class SparseConvTranspose1d(SparseConvTranspose):
    """nn.ConvTranspose1d, with its arguments, at `sparsity` or in a `pattern` with outputs as rows.

    >>> sl.SparseConvTranspose1d(8, 16, 2, stride=2)(torch.randn(2, 8, 5)).shape
    torch.Size([2, 16, 10])
    """


class SparseConvTranspose2d(SparseConvTranspose):
    """nn.ConvTranspose2d, with its arguments, at `sparsity` or in a `pattern` with outputs as rows.

    >>> sl.SparseConvTranspose2d(8, 16, 2, stride=2)(torch.randn(2, 8, 5, 5)).shape
    torch.Size([2, 16, 10, 10])
    """


class SparseConvTranspose3d(SparseConvTranspose):
    """nn.ConvTranspose3d, with its arguments, at `sparsity` or in a `pattern` with outputs as rows.

    >>> sl.SparseConvTranspose3d(8, 16, 2, stride=2)(torch.randn(2, 8, 5, 5, 5)).shape
    torch.Size([2, 16, 10, 10, 10])
    """


def _spelled_out(name: str, sizes: Any, axes: int) -> tuple[int, ...]:
    given = sizes if isinstance(sizes, Iterable) else [sizes]
    if any(isinstance(size, float) for size in given):
        raise TypeError(f"expected integers for {name}, got {sizes}. Name `sparsity=`.")
    each = tuple(map(operator.index, given))
    if len(each) not in (1, axes):
        raise RuntimeError(f"expected 1 or {axes} numbers for {name}, got {sizes}.")
    return each * (axes // len(each))


def _geometry(
    axes: int, kernel: Sizes, stride: Sizes, padding: str | Sizes, dilation: Sizes, groups: int
) -> Geometry:
    named = {"kernel_size": kernel, "stride": stride, "dilation": dilation}
    kernel, stride, dilation = (_spelled_out(*each, axes) for each in named.items())
    if not isinstance(padding, str):
        totals = [2 * size for size in _spelled_out("padding", padding, axes)]
    elif padding == "valid" or (padding == "same" and max(stride) == 1):
        totals = [(k - 1) * d * (padding == "same") for k, d in zip(kernel, dilation, strict=True)]
    else:
        raise RuntimeError(f"expected padding='valid', or 'same' with stride 1, got {padding!r}.")
    sides = tuple((total // 2, total - total // 2) for total in totals)
    return Geometry(kernel, stride, dilation, sides, groups)


_remembered = functools.lru_cache(maxsize=1024)(_geometry)


def _geometry_of(module: Any, axes: int) -> Geometry:
    # Read at each call, since models change them, as to dilate a backbone.
    sizes = (module.kernel_size, module.stride, module.padding, module.dilation)
    can_remember = not torch.compiler.is_compiling() and {*map(type, sizes)} <= {tuple, int, str}
    return (_remembered if can_remember else _geometry)(axes, *sizes, module.groups)


def _padded(module: Any, input: Tensor) -> tuple[Tensor, Geometry]:
    """The kernels pad with zeros. Any other padding is done first."""
    geometry = _geometry_of(module, input.dim() - 2)
    if module.padding_mode == "zeros":
        return input, geometry
    amounts = [size for sides in reversed(geometry.padding) for size in sides]
    unpadded = Geometry(*geometry[:3], ((0, 0),) * (input.dim() - 2), geometry.groups)
    return F.pad(input, amounts, mode=module.padding_mode), unpadded


class ConvKind(Kind):
    rule_type = "Conv"
    generic_layer: ClassVar[Any] = _Conv
    defaults: ClassVar = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}  # of `function`

    def arguments(self, *settings: Any, **named: Any) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.defaults, settings, strict=False)), **named}

    def are_own(self, module: Any, *settings: Any, **named: Any) -> bool:
        def full(sizes: Any) -> Any:
            return sizes if isinstance(sizes, str) else _spelled_out("sizes", sizes, axes)

        axes, given = len(module.kernel_size), self.arguments(*settings, **named).items()
        are_same = all(full(each) == full(getattr(module, name)) for name, each in given)
        return are_same and module.padding_mode == "zeros"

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
        names = ("in_channels", "out_channels", "kernel_size", *self.defaults, "padding_mode")
        return {name: getattr(module, name) for name in names} | {"bias": module.bias is not None}


class ConvTransposeKind(ConvKind):
    generic_layer = None
    defaults: ClassVar = {
        "stride": 1,
        "padding": 0,
        "output_padding": 0,
        "groups": 1,
        "dilation": 1,
    }

    def layout(self, module: Any, name: str, stock_shape: tuple[int, ...]) -> Layout:
        inputs, outputs, *kernel = stock_shape
        shape = outputs * module.groups, inputs // module.groups, *kernel
        return replace(super().layout(module, name, shape), is_transposed=True, stock=stock_shape)

    def input_rows(self, module: Any, input: Tensor) -> Iterable[Tensor]:
        """It convolves the input, with zeros between its positions, with the mirrored kernel."""
        input = input if input.dim() == self.weight_rank else input[None]
        own, amounts = _geometry_of(module, axes := input.dim() - 2), list[int]()
        size = [(n - 1) * step + 1 for n, step in zip(input.shape[2:], own.stride, strict=True)]
        spread: Any = input.new_zeros(*input.shape[:2], *size)
        spread[(..., *(slice(None, None, step) for step in own.stride))] = input
        for at, extra in enumerate(_spelled_out("output_padding", module.output_padding, axes)):
            amounts[:0] = (border := own.extent[at] - 1 - own.padding[at][0]), border + extra
        plain = _geometry(axes, own.kernel, 1, 0, own.dilation, own.groups)
        for rows in patches(F.pad(spread, amounts), plain):
            yield rows.unflatten(2, (input.shape[1] // own.groups, -1)).flip(3).flatten(2)


def _register(kind: type[ConvKind], family: str, *layers: type) -> None:
    for axes, layer in enumerate(layers, 1):
        name, stock = f"{family}{axes}d", getattr(nn, layer.__name__.removeprefix("Sparse"))
        own = {"stock": stock, "function": getattr(F, name), "weight_rank": axes + 2}
        register_kind(kind, name=name, layer=layer, **own)


_register(ConvKind, "conv", SparseConv1d, SparseConv2d, SparseConv3d)
_register(ConvTransposeKind, "conv_transpose", *SparseConvTranspose.__subclasses__())
