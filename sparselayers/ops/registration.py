"""Make a product known to torch: as an op, to autograd and to vmap.

Compilers and tracers see an op of `torch.ops.sparselayers`. Eager code that needs gradients goes
through an autograd.Function, since a registered op has no forward mode and no torch.func.grad.
Other eager code goes straight to a backend, since the dispatcher costs as much as a small product.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.torch_compat import (
    are_transforms_active,
    holds_data,
    is_direct,
    is_forward_mode,
    is_jit_tracing,
    is_observed,
    is_view,
)

_Kernel = Callable[..., Tensor | tuple[Tensor, ...]]
Five = Sequence[Any]  # something for each of a Call's tensors


def define_op(
    name: str,
    arguments: str,
    compute: _Kernel,
    fake: _Kernel,
    results: int = 1,
    *,
    needs_host: bool = False,
) -> str:
    """Define `torch.ops.sparselayers.<name>` for every device, and give its qualified name.

    An op `needs_host` if Python reads a tensor at each call, which no CUDA graph can replay.
    """

    def traced(*inputs: Any) -> Any:
        if torch.onnx.is_in_onnx_export():
            raise RuntimeError(
                "ONNX has no sparse operators. Export the model with sl.export_onnx."
            )
        return fake(*inputs)

    qualified = f"sparselayers::{name}"
    schema = f"({arguments}) -> ({', '.join(['Tensor'] * results)})"
    tags = [torch.Tag.pt2_compliant_tag, *([torch.Tag.cudagraph_unsafe] if needs_host else [])]
    torch.library.define(qualified, schema, tags=tags)
    torch.library.impl(qualified, "default", compute)
    torch.library.register_fake(qualified, traced)
    return qualified


def bias_gradient(grad: Tensor, feature_dim: int) -> Tensor:
    others = list(range(grad.dim()))
    del others[feature_dim]
    return grad.sum(dim=others) if others else grad


class Call(ABC):
    """A product with a matrix of some format, apart from its five tensors.

    The first two have no gradient: a stand-in's indices, or a packed int8 matrix and its scales.
    Two factors and a bias follow. Only the second factor is always present.
    """

    def __call__(self, *tensors: Any) -> Tensor:
        return self.run(*tensors) if is_direct(*tensors) else self.apply(*tensors)

    @abstractmethod
    def run(self, *tensors: Any) -> Tensor:
        """Check real tensors, and hand them to a backend."""

    @abstractmethod
    def empty_result(self, *tensors: Any) -> Tensor:
        """Check tensors that hold no data, and allocate what `run` would return."""

    @abstractmethod
    def dispatch(self, *tensors: Any) -> Any:
        """Call the registered op."""

    @abstractmethod
    def gradients(self, saved: Five, grad: Tensor, needed: Five) -> Five: ...

    @abstractmethod
    def tangent(self, tensors: Five, tangents: Five) -> Tensor: ...

    @abstractmethod
    def batched(self, tensors: Five, dim: int) -> tuple[Tensor, int] | None:
        """One product for a second factor that is mapped along `dim`, and the result's such dim."""

    def saved(self, tensors: Five, needed: Five) -> Five:
        """The tensors, with None for those that the `needed` gradients do not read."""
        first, second = tensors[2] if needed[3] else None, tensors[3] if needed[2] else None
        return *tensors[:2], first, second, None

    def apply(self, *tensors: Any) -> Tensor:
        """Compute the product where autograd, a transform or a tracer must see it."""
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and is_forward_mode():
            raise NotImplementedError("sparse products have no forward mode under compile.")
        if not (is_compiling or is_jit_tracing()):
            if are_transforms_active():
                return _Function.apply(self, *tensors)
            trains = True in [each.requires_grad for each in tensors if each is not None]
            if is_forward_mode() or (trains and torch.is_grad_enabled()):
                return _PlainFunction.apply(self, *tensors)
        return self.dispatch(*tensors)

    def mapped(self, batch_size: int, in_dims: Five, tensors: Five) -> tuple[Tensor, int]:
        """The vmap rule."""
        is_one_matrix = all(dim is None for dim in (*in_dims[:3], in_dims[4]))
        if is_one_matrix and (together := self.batched(tensors, in_dims[3])):
            return together
        return map_in_turn(self, batch_size, in_dims, tensors)


def map_in_turn(
    function: Callable[..., Tensor], batch_size: int, in_dims: Sequence[Any], inputs: Sequence[Any]
) -> tuple[Tensor, int]:
    """The vmap rule that calls `function` for each member of the batch."""
    pairs = list(zip(inputs, in_dims, strict=True))
    members = ([x if d is None else x.select(d, at) for x, d in pairs] for at in range(batch_size))
    return torch.stack([function(*member) for member in members]), 0


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        call, *tensors = inputs
        is_real = not is_observed() and holds_data(*tensors)
        result: Tensor = (call.run if is_real else call.dispatch)(*tensors)
        # Autograd would forbid an in-place activation on a view of a backend's temporary.
        return result.detach() if is_view(result) else result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call, *tensors = inputs
        # No gradient must stay none: as zeros it would reach a sparse tensor as stored entries.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*ctx.call.saved(tensors, ctx.needs_input_grad[1:]))
        if is_forward_mode() or are_transforms_active():
            ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return (None,) * 6
        return None, *ctx.call.gradients(ctx.saved_tensors, grads[0], ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return ctx.call.tangent(ctx.saved_tensors, tangents[1:])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> Any:
        return inputs[0].mapped(info.batch_size, in_dims[1:], inputs[1:])


class _PlainFunction(torch.autograd.Function):
    """_Function outside torch.func. With a setup_context, each call would inspect a signature."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        result = _Function.forward(*inputs)
        _Function.setup_context(ctx, inputs, result)
        return result

    backward = staticmethod(_Function.backward)
    jvp = staticmethod(_Function.jvp)


def register(name: str, arguments: str, places: Five, call_of: Callable[..., Call]) -> None:
    """Define a differentiable op. A Call's tensors are its arguments at `places`, or None."""

    def five(inputs: Sequence[Any]) -> Five:
        return [None if at is None else inputs[at] for at in places]

    def compute(*inputs: Any) -> Tensor:
        return call_of(*inputs).run(*five(inputs))

    def fake(*inputs: Any) -> Tensor:
        return call_of(*inputs).empty_result(*five(inputs))

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call = call_of(*inputs)
        ctx.save_for_backward(*ctx.call.saved(five(inputs), five(ctx.needs_input_grad)))

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.call.gradients(ctx.saved_tensors, grad, five(ctx.needs_input_grad))
        by_place = dict(zip(places, grads, strict=True))
        return tuple(map(by_place.get, range(len(ctx.needs_input_grad))))

    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        return call_of(*inputs).mapped(info.batch_size, five(in_dims), five(inputs))

    qualified = define_op(name, arguments, compute, fake)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context)
    torch.library.register_vmap(qualified, vmap)
