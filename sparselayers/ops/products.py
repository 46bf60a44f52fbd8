"""Autograd, vmap and op registration for three products that are each other's gradients.

They are registered as `torch.ops.sparselayers.*` for compilers and tracers. Eager code goes
through an autograd.Function, since a registered op has no forward mode and no torch.func.grad.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, is_stand_in, pattern_of, stand_in
from sparselayers.core.torch_compat import (
    are_transforms_active,
    is_forward_mode,
    is_jit_tracing,
    is_plain_call,
    is_view,
)
from sparselayers.ops.backends.run import SDDMM, SPMM, SPMM_T
from sparselayers.ops.registration import define_op


class Arrangement(ABC):
    """How the products' dense operands and results are laid out: as matrices, or as images."""

    schema: ClassVar[str]  # of the settings, among an op's arguments

    @classmethod
    @abstractmethod
    def of(cls, *settings: Any) -> Arrangement: ...

    @abstractmethod
    def settings(self) -> tuple[Any, ...]: ...

    @staticmethod
    @abstractmethod
    def op_name(product: str) -> str: ...

    @property
    @abstractmethod
    def width_dim(self) -> int:
        """The dimension along which a dense operand holds independent inputs."""

    @abstractmethod
    def run(self, product: str, pattern: SparsityPattern, operands: Any, backend: str) -> Tensor:
        """Compute the product of (first, second, bias), which are real tensors."""

    def run_gradients(
        self, pattern: SparsityPattern, values: Tensor, dense: Tensor, grad: Tensor, backend: str
    ) -> tuple[Tensor, Tensor]:
        """Compute both gradients of SPMM from real tensors."""
        return (
            self.run(SDDMM, pattern, (grad, dense, None), backend),
            self.run(SPMM_T, pattern, (values, grad, None), backend),
        )

    @abstractmethod
    def empty_result(self, product: str, pattern: SparsityPattern, operands: Any) -> Tensor:
        """Check the operands, and allocate what `run` would return."""

    @abstractmethod
    def bias_gradient(self, grad: Tensor) -> Tensor: ...


def _needs_graph(first: Tensor, second: Tensor, third: Tensor | None) -> bool:
    return is_forward_mode() or (
        torch.is_grad_enabled()
        and (
            first.requires_grad
            or second.requires_grad
            or (third is not None and third.requires_grad)
        )
    )


def is_direct(
    pattern: SparsityPattern, first: Tensor, second: Tensor, third: Tensor | None
) -> bool:
    """Whether a backend may have these operands without torch's knowledge."""
    return not (
        torch.compiler.is_compiling() or is_stand_in(pattern) or _needs_graph(first, second, third)
    ) and is_plain_call(first, second, third)


def multiply(
    product: str,
    pattern: SparsityPattern,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    arrangement: Arrangement,
    backend: str,
) -> Tensor:
    """Take the shortest way that is right: the dispatcher costs as much as a small product."""
    if is_direct(pattern, first, second, bias):
        return arrangement.run(product, pattern, (first, second, bias), backend)
    is_compiling = torch.compiler.is_compiling()
    call = _Call(product, pattern, arrangement, backend)
    tensors = pattern.crow_indices, pattern.col_indices, first, second, bias
    if is_compiling and is_forward_mode():
        raise NotImplementedError("sparse products have no forward mode under compile.")
    if is_compiling or is_jit_tracing():
        return call.dispatch(*tensors)
    if are_transforms_active():
        return _Product.apply(call, *tensors)
    if _needs_graph(first, second, bias):
        return _PlainProduct.apply(call, *tensors)
    return call.dispatch(*tensors)


@dataclass
class _Call:
    """A product without its operands, which are (values, dense) or for SDDMM (left, right)."""

    product: str
    pattern: SparsityPattern
    arrangement: Arrangement
    backend: str

    def __call__(self, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(
            self.product, self.pattern, first, second, bias, self.arrangement, self.backend
        )

    def compute(
        self, crow: Tensor, col: Tensor, first: Tensor, second: Tensor, bias: Tensor | None
    ) -> Tensor:
        if is_plain_call(first, second, bias) and not is_stand_in(self.pattern):
            return self.arrangement.run(
                self.product, self.pattern, (first, second, bias), self.backend
            )
        return self.dispatch(crow, col, first, second, bias)

    def dispatch(
        self, crow: Tensor, col: Tensor, first: Tensor, second: Tensor, bias: Tensor | None
    ) -> Tensor:
        op = getattr(torch.ops.sparselayers, self.arrangement.op_name(self.product)).default
        operands = (first, second, bias) if self.product == SPMM else (first, second)
        result: Tensor = op(
            crow, col, self.pattern.shape[1], *self.arrangement.settings(), self.backend, *operands
        )
        return result

    def on(self, crow: Tensor, col: Tensor) -> _Call:
        """This call on the index tensors that a transform has put in place of the pattern's."""
        if not is_stand_in(self.pattern):
            return self
        pattern = stand_in(crow, col, self.pattern.shape)
        return _Call(self.product, pattern, self.arrangement, self.backend)

    def gradients(
        self, first: Tensor, second: Tensor, grad: Tensor, needed: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        """The gradients of (first, second, bias), None for those not `needed`."""
        has_bias = len(needed) > 2 and needed[2]
        of_bias = self.arrangement.bias_gradient(grad) if has_bias else None
        pattern, needs_both = self.pattern, needed[0] and needed[1]
        if self.product == SPMM and needs_both and is_direct(pattern, first, second, grad):
            both = self.arrangement.run_gradients(pattern, first, second, grad, self.backend)
            return *both, of_bias
        rules = {
            SPMM: ((SDDMM, grad, second), (SPMM_T, first, grad)),
            SPMM_T: ((SDDMM, second, grad), (SPMM, first, grad)),
            SDDMM: ((SPMM, grad, second), (SPMM_T, grad, first)),
        }[self.product]
        grads = [
            multiply(product, pattern, a, b, None, self.arrangement, self.backend)
            if wanted
            else None
            for (product, a, b), wanted in zip(rules, needed, strict=False)
        ]
        return *grads, of_bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        call: _Call = inputs[0]
        result = call.compute(*inputs[1:])
        # Autograd would forbid an in-place activation on a view of a backend's temporary.
        return result.detach() if is_view(result) else result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        call, crow, col, first, second, _ = inputs
        ctx.call = call
        # No gradient must stay none: as zeros it would reach a sparse tensor as stored entries.
        ctx.set_materialize_grads(False)
        # A real pattern guards its own indices, and saving them would let hooks offload them.
        indices = (crow, col) if is_stand_in(call.pattern) else (None, None)
        # Each operand is needed only for the other's gradient.
        needs_first, needs_second = ctx.needs_input_grad[3:5]
        ctx.save_for_backward(
            *indices, first if needs_second else None, second if needs_first else None
        )
        ctx.save_for_forward(*indices, first, second)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return (None,) * 6
        crow, col, first, second = ctx.saved_tensors
        needed = ctx.needs_input_grad[3:]
        return None, None, None, *ctx.call.on(crow, col).gradients(first, second, grads[0], needed)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        crow, col, first, second = ctx.saved_tensors
        call = ctx.call.on(crow, col)
        first_tangent, second_tangent = (
            torch.zeros_like(operand) if tangent is None else tangent
            for operand, tangent in zip((first, second), tangents[3:5], strict=True)
        )
        result: Tensor = call(first_tangent, second, tangents[5]) + call(first, second_tangent)
        return result

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _mapped(inputs[0], info.batch_size, in_dims[1:], inputs[1:])


class _PlainProduct(torch.autograd.Function):
    """_Product outside torch.func. With a setup_context, each call would inspect a signature."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        result = _Product.forward(*inputs)
        _Product.setup_context(ctx, inputs, result)
        return result

    backward = staticmethod(_Product.backward)
    jvp = staticmethod(_Product.jvp)


def _mapped(
    call: _Call, batch_size: int, in_dims: tuple[int | None, ...], tensors: tuple[Any, ...]
) -> tuple[Tensor, int]:
    """The vmap rule, over (crow, col, first, second, bias)."""
    crow, col, first, second, bias = tensors
    if call.product != SDDMM and all(dim is None for dim in (*in_dims[:3], in_dims[4])):
        # One matrix for the whole batch: the mapped dimension joins the width.
        at = call.arrangement.width_dim
        second = second.movedim(in_dims[3], at)
        result = call.on(crow, col)(first, second.flatten(at, at + 1), bias)
        return result.unflatten(at, second.shape[at : at + 2]), at
    results = []
    for index in range(batch_size):
        crow, col, first, second, bias = (
            tensor if dim is None else tensor.select(dim, index)
            for tensor, dim in zip(tensors, in_dims, strict=True)
        )
        results.append(call.on(crow, col)(first, second, bias))
    return torch.stack(results), 0


def register(kind: type[Arrangement], product: str, operand_schema: str) -> None:
    """Define an op of (crow_indices, col_indices, cols, *settings, backend, *operands)."""
    indices = "Tensor crow_indices, Tensor col_indices, SymInt cols"
    head = f"{indices}, {kind.schema}, str backend"
    start = head.count(",") + 1  # of the operands

    def call_of(inputs: tuple[Any, ...]) -> _Call:
        crow, col, cols, *settings, backend = inputs[:start]
        pattern = stand_in(crow, col, (crow.shape[-1] - 1, cols))
        return _Call(product, pattern, kind.of(*settings), backend)

    def operands_of(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*inputs[start:], None)[:3]

    def compute(*inputs: Any) -> Tensor:
        call = call_of(inputs)
        pattern = pattern_of(inputs[0], inputs[1], call.pattern.shape)
        return call.arrangement.run(product, pattern, operands_of(inputs), call.backend)

    def fake(*inputs: Any) -> Tensor:
        call = call_of(inputs)
        return call.arrangement.empty_result(product, call.pattern, operands_of(inputs))

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.settings = inputs[2:start]
        ctx.save_for_backward(*inputs[:2], *operands_of(inputs)[:2])

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        crow, col, first, second = ctx.saved_tensors
        call, needed = call_of((crow, col, *ctx.settings)), ctx.needs_input_grad[start:]
        return (None,) * start + call.gradients(first, second, grad, needed)[: len(needed)]

    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        pairs = zip(inputs[:2], in_dims, strict=False)
        call = call_of((*(t if d is None else t.select(d, 0) for t, d in pairs), *inputs[2:]))
        dims, tensors = ((*each[:2], *operands_of(each)) for each in (in_dims, inputs))
        return _mapped(call, info.batch_size, dims, tensors)

    name = define_op(kind.op_name(product), f"{head}, {operand_schema}", compute, fake)
    torch.library.register_autograd(name, backward, setup_context=setup_context)
    torch.library.register_vmap(name, vmap)
