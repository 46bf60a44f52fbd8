"""Three products with a CSR matrix that are each other's gradients, on matrices or on images."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from sparselayers.core.pattern import SparsityPattern, guard_values, pattern_of, stand_in
from sparselayers.core.torch_compat import autocast_off, is_any_autocast_enabled, is_direct
from sparselayers.core.validation import VALUE_DTYPES, check_value_dtype
from sparselayers.ops.backends.base import Operands
from sparselayers.ops.backends.choice import choose
from sparselayers.ops.backends.geometry import Convolution, Shape
from sparselayers.ops.registration import Call, Five, bias_gradient, register

PRODUCTS = SPMM, SPMM_T, SDDMM = "spmm", "spmm_t", "sddmm"
CSR_ARGUMENTS = "Tensor crow_indices, Tensor col_indices, SymInt cols"


def gradient_rules(product: str, first: Tensor, second: Tensor, grad: Tensor) -> Any:
    """For each of the two factors, the product and the factors that make its gradient."""
    return {
        SPMM: ((SDDMM, grad, second), (SPMM_T, first, grad)),
        SPMM_T: ((SDDMM, second, grad), (SPMM, first, grad)),
        SDDMM: ((SPMM, grad, second), (SPMM_T, grad, first)),
    }[product]


class Arrangement(ABC):
    """How the products' dense operands and results are laid out."""

    schema: ClassVar[str]  # of the settings, among an op's arguments
    methods: ClassVar[dict[str, str]] = {product: product for product in PRODUCTS}  # of Backend
    op_prefix: ClassVar[str] = ""  # ahead of the method's name
    error: ClassVar[type[Exception] | None] = None  # in place of ValueError and TypeError
    convolution: Convolution | None = None
    argument: Any = None  # that the methods take after the operands; None for the result's shape
    leading: tuple[int, ...] = ()  # the values' dimensions ahead of the entries'
    feature_dim: int
    width_dim: int  # along which a dense operand holds independent inputs

    def settings(self) -> tuple[Any, ...]:
        return (self.argument,)

    @abstractmethod
    def shapes(self, matrix_shape: tuple[int, int], given: Shape) -> tuple[Shape, Shape, int]:
        """The input's and the output's shape, and the width, if either shape is `given`."""

    def empty(self, shape: Shape, like: Tensor) -> Tensor:
        return like.new_empty(shape)

    def multiply(
        self, product: str, pattern: SparsityPattern, operands: Operands, backend: str
    ) -> Tensor:
        if pattern._is_stand_in:
            indices: Five = pattern.crow_indices, pattern.col_indices
        elif is_direct(*operands):
            return self.run(product, pattern, operands, backend)
        else:  # a real pattern guards its own, and saving them would let hooks offload them
            indices = None, None
        return _Call(product, pattern, self, backend).apply(*indices, *operands)

    def run(
        self, product: str, pattern: SparsityPattern, operands: Operands, backend: str
    ) -> Tensor:
        """Compute a product of real tensors, none of which may need a gradient from here."""
        first, second, bias = operands
        shape, width = self.check(product, pattern, operands)
        chosen = choose(backend, pattern, first.dtype, width, self.convolution)
        if width and pattern._col.numel():
            method = getattr(chosen, self.methods[product])
            argument = shape if self.argument is None else self.argument
            if chosen.ignores_autocast or not is_any_autocast_enabled():
                return method(pattern, operands, argument)
            with autocast_off():
                return method(pattern, operands, argument)
        result = self.empty(shape, second).zero_()
        if bias is not None:
            result.movedim(self.feature_dim, -1).add_(bias)
        return result

    def run_gradients(
        self, pattern: SparsityPattern, operands: Operands, grad: Tensor, backend: str
    ) -> tuple[Tensor, Tensor] | None:
        """Both gradients of SPMM on real matrices, if they can be computed in one pass."""
        (shape, width), dtype = self.check(SPMM, pattern, operands), operands[0].dtype
        fits = grad.shape == shape and grad.dtype == dtype and grad.device == pattern.device
        if not (fits and width and pattern.nnz):
            return None
        chosen = choose(backend, pattern, dtype, width)
        if not chosen.ignores_autocast and is_any_autocast_enabled():
            return None
        return chosen.spmm_gradients(pattern, operands, grad, self.argument)

    def check(
        self, product: str, pattern: SparsityPattern, operands: Operands
    ) -> tuple[Shape, int]:
        """Check the operands, and give the result's shape and the width."""
        first, second, bias = operands
        guard_values(pattern, first)
        matrix_shape, dtype, device = pattern._shape, first.dtype, pattern._col.device
        input, output, width = self.shapes(matrix_shape, shape := second.shape)
        entries: Shape = (*self.leading, pattern.nnz) if self.leading else pattern._col.shape
        if product == SPMM:
            of_first, of_second, result = entries, input, output
        elif product == SPMM_T:
            of_first, of_second, result = entries, output, input
        else:
            of_first, of_second, result = output, input, entries
        if dtype not in VALUE_DTYPES:
            check_value_dtype("the operands", dtype)
        if first.shape != of_first or first.device != device:
            name = "the left operand" if product == SDDMM else "the values"
            self._refuse(name, first, of_first, dtype, device)
        if shape != of_second or second.dtype != dtype or second.device != device:
            self._refuse("the input", second, of_second, dtype, device)
        if bias is not None and (
            bias.shape != matrix_shape[:1] or bias.dtype != dtype or bias.device != device
        ):
            self._refuse("the bias", bias, matrix_shape[:1], dtype, device)
        return result, width

    def _refuse(
        self, name: str, tensor: Tensor, shape: Shape, dtype: torch.dtype, device: torch.device
    ) -> NoReturn:
        if tensor.shape != shape:
            wanted = f"{shape[1]} channels, as in shape" if len(shape) > 2 else "shape"
            raise (self.error or ValueError)(
                f"expected {name} to have {wanted} {tuple(shape)}, got {tuple(tensor.shape)}."
            )
        if tensor.dtype != dtype:
            raise (self.error or TypeError)(
                f"expected {name} to have the weight's dtype {dtype}, got {tensor.dtype}. "
                "Cast one with .to()."
            )
        raise (self.error or ValueError)(
            f"expected {name} on {device} like the weight, got {tensor.device}."
        )


@dataclass
class _Call(Call):
    product: str
    pattern: SparsityPattern
    arrangement: Arrangement
    backend: str

    def run(self, *tensors: Any) -> Tensor:
        if (pattern := self.pattern)._is_stand_in:
            pattern = pattern_of(tensors[0], tensors[1], (len(tensors[0]) - 1, pattern.shape[1]))
        return self.arrangement.run(self.product, pattern, tensors[2:], self.backend)

    def empty_result(self, *tensors: Any) -> Tensor:
        shape, _ = self.arrangement.check(self.product, self.pattern, tensors[2:])
        return self.arrangement.empty(shape, tensors[3])

    def dispatch(self, *tensors: Any) -> Any:
        arrangement, pattern = self.arrangement, self.pattern
        if self.product == SPMM and not arrangement.op_prefix and torch.onnx.is_in_onnx_export():
            return self._densely(*tensors[2:])
        name = arrangement.op_prefix + arrangement.methods[self.product]
        indices = tensors[:2] if pattern._is_stand_in else (pattern._crow, pattern._col)
        operands = tensors[2:] if self.product == SPMM else tensors[2:4]
        op = getattr(torch.ops.sparselayers, name).default
        return op(*indices, pattern.shape[1], *arrangement.settings(), self.backend, *operands)

    def _densely(self, values: Tensor, input: Tensor, bias: Tensor | None) -> Tensor:
        """The product in stock operators, since ONNX has no sparse ones."""
        (rows, cols), at = self.pattern.shape, self.arrangement.feature_dim
        ends, col = self.pattern._crow[1:].long(), self.pattern._col.long()
        # The exporters cannot translate repeat_interleave.
        steps = col.new_zeros(col.shape[0] + 1).scatter_add(0, ends, torch.full_like(ends, cols))
        flat = values.new_zeros(rows * cols).scatter(0, steps.cumsum(0)[:-1] + col, values)
        if self.arrangement.convolution is None:
            return F.linear(input.transpose(at, 1), flat.view(rows, cols), bias).transpose(at, 1)
        kernel, stride, dilation, padding, groups = self.arrangement.convolution.geometry
        convolve, padded = getattr(F, f"conv{len(kernel)}d"), F.pad(input, sum(padding[::-1], ()))
        return convolve(padded, flat.view(rows, -1, *kernel), bias, stride, 0, dilation, groups)

    def gradients(self, saved: Five, grad: Tensor, needed: Five) -> Five:
        (crow, col, first, second, _), pattern, arrangement = saved, self.pattern, self.arrangement
        of_bias = bias_gradient(grad, arrangement.feature_dim) if needed[4] else None
        may_fuse = self.product == SPMM and not (arrangement.convolution or arrangement.leading)
        if pattern._is_stand_in:  # a transform may have put other indices in place of its own
            pattern = stand_in(crow, col, (crow.shape[0] - 1, pattern.shape[1]))
        elif may_fuse and needed[2] and needed[3] and is_direct(first, second, grad):
            both = arrangement.run_gradients(pattern, (first, second, None), grad, self.backend)
            if both:
                return None, None, *both, of_bias
        rules = zip(gradient_rules(self.product, first, second, grad), needed[2:4], strict=True)
        of_factors = [
            arrangement.multiply(product, pattern, (a, b, None), self.backend) if wanted else None
            for (product, a, b), wanted in rules
        ]
        return None, None, *of_factors, of_bias

    def tangent(self, tensors: Five, tangents: Five) -> Tensor:
        crow, col, first, second, _ = tensors
        of_first, of_second = (
            torch.zeros_like(tensors[at]) if tangents[at] is None else tangents[at] for at in (2, 3)
        )
        through_first = self(crow, col, of_first, second, tangents[4])
        return through_first + self(crow, col, first, of_second, None)

    def batched(self, tensors: Five, dim: int) -> tuple[Tensor, int] | None:
        if self.product == SDDMM:
            return None
        at = self.arrangement.width_dim  # which the mapped dimension joins
        dense = tensors[3].movedim(dim, at)
        result = self(*tensors[:3], dense.flatten(at, at + 1), tensors[4])
        return result.unflatten(at, dense.shape[at : at + 2]), at


def register_products(kind: type[Arrangement], of_settings: Any, *factors: str) -> None:
    """Define three ops of (crow_indices, col_indices, cols, *settings, backend, *operands)."""
    head = f"{CSR_ARGUMENTS}, {kind.schema}, str backend"
    start = head.count(",") + 1  # of the operands

    def call_of(product: str, *inputs: Any) -> Call:
        crow, col, cols, *settings, backend = inputs[:start]
        pattern = stand_in(crow, col, (crow.shape[-1] - 1, cols))
        return _Call(product, pattern, of_settings(*settings), backend)

    for product, names in zip(PRODUCTS, factors, strict=True):
        operands = "Tensor {}, Tensor {}".format(*names.split())
        operands += ", Tensor? bias" if product == SPMM else ""
        places = (0, 1, start, start + 1, start + 2 if product == SPMM else None)
        name = kind.op_prefix + kind.methods[product]
        register(name, f"{head}, {operands}", places, functools.partial(call_of, product))
