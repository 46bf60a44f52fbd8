"""Softmax, attention and extremes over each row's entries, for heads that share a pattern.

Values are (heads, nnz) and dense operands (heads, features, width), checked and in float32 or
float64. Each function is defined here by the primitives and torch's own operations, which serve
every backend, transform and derivative. Eager calls on the native backend use fused kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, pattern_of, row_indices
from sparselayers.core.torch_compat import holds_data, is_direct
from sparselayers.ops.backends import AUTO, forced_backend
from sparselayers.ops.backends.choice import choose, preferred
from sparselayers.ops.backends.native import conversion, heads
from sparselayers.ops.primitives import sddmm_heads, spmm_heads
from sparselayers.ops.products import CSR_ARGUMENTS
from sparselayers.ops.registration import define_op, map_in_turn


def _fusable(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let the kernel of the same name stand in for `plain(pattern, factor, *operands)`."""

    def call(pattern: SparsityPattern, factor: float, *operands: Tensor) -> Tensor:
        is_real = not (torch.compiler.is_compiling() or pattern._is_stand_in) and is_direct()
        if is_real and holds_data(*operands) and all(each.numel() for each in operands):
            backend = preferred(forced_backend() or AUTO, pattern.device)
            if backend.name == "native" and conversion.can_copy(pattern):
                return _Kernel.apply(plain, pattern, factor, *operands)
        return plain(pattern, factor, *operands)

    return call


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.plain, ctx.pattern, ctx.factor, *operands = inputs
        result, *kept = heads.fused(ctx.plain.__name__, *inputs[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), saved, needed = grads, ctx.saved_tensors, ctx.needs_input_grad[3:]
        name, create_graph, nones = ctx.plain.__name__, torch.is_grad_enabled(), (None,) * 3
        if grad is None:
            return nones + (None,) * len(needed)
        if not create_graph and is_direct(grad):
            return *nones, *heads.gradients(name, ctx.pattern, ctx.factor, needed, *saved, grad)
        # The definition can be differentiated again, and mapped over a batch of gradients.
        with torch.enable_grad():
            # Views, or an operand that is given twice would get the sum of its gradients twice.
            operands = [each.view_as(each) for each in saved[: len(needed)]]
            result = ctx.plain(ctx.pattern, ctx.factor, *operands)
        wanted = [each for at, each in enumerate(operands) if needed[at]]
        found = iter(torch.autograd.grad(result, wanted, grad, create_graph=create_graph))
        return *nones, *[next(found) if each else None for each in needed]


@_fusable
def softmax(pattern: SparsityPattern, factor: float, values: Tensor) -> Tensor:
    """Of `factor * values`. A row of only -inf gives zeros."""
    scores, rows = values * factor, row_indices(pattern).expand(values.shape)
    largest = values.new_full((values.shape[0], pattern.shape[0]), torch.finfo(values.dtype).min)
    largest = largest.scatter_reduce(1, rows, scores.detach(), "amax")
    powers = (scores - largest.gather(1, rows)).exp()
    sums = torch.zeros_like(largest).scatter_add(1, rows, powers)
    return powers / sums.masked_fill(sums == 0, 1).gather(1, rows)


@_fusable
def attention(pattern: SparsityPattern, scale: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return spmm_heads(pattern, softmax(pattern, scale, sddmm_heads(pattern, q, k)), v)


@_fusable
def extremes(pattern: SparsityPattern, sign: float, values: Tensor, dense: Tensor) -> Tensor:
    """In place of each of the product's sums its largest term, or for a `sign` of -1 its smallest.

    The first of equal terms gets the gradient. An empty row gives zeros.
    """
    if not (pattern.nnz and dense.numel()):
        return spmm_heads(pattern, values, dense)
    indices = pattern.crow_indices, pattern.col_indices, pattern.shape[1]
    operands = values.detach() * sign, dense.detach()
    chosen = _op(*indices, forced_backend() or AUTO, *operands)
    is_empty = (pattern.crow_indices.diff() == 0).unsqueeze(1)
    factors = values.gather(1, chosen.flatten(1)).view(chosen.shape)
    inputs = dense.gather(1, pattern.col_indices[chosen].long())
    # Both are masked, so that no infinity meets a zero in either direction.
    return factors.masked_fill(is_empty, 0) * inputs.masked_fill(is_empty, 0)


def _largest_terms(crow: Tensor, col: Tensor, cols: int, name: str, *operands: Tensor) -> Tensor:
    pattern = pattern_of(crow, col, (len(crow) - 1, cols))
    backend = choose(name, pattern, operands[1].dtype, operands[1].shape[2])
    chosen = torch.stack([backend.largest_terms(pattern, *x) for x in zip(*operands, strict=True)])
    # Where no term beats the lowest float, the entry that torch-sparse names is arbitrary.
    return chosen.clamp_(crow[:-1, None], crow[1:, None] - 1).clamp_(min=0)


def _fake(crow: Tensor, col: Tensor, cols: int, name: str, values: Tensor, dense: Tensor) -> Tensor:
    return dense.new_empty(dense.shape[0], crow.shape[0] - 1, dense.shape[2], dtype=torch.int64)


_ARGUMENTS = f"{CSR_ARGUMENTS}, str backend, Tensor values, Tensor dense"
_OP = define_op("largest_terms", _ARGUMENTS, _largest_terms, _fake)
_op = torch.ops.sparselayers.largest_terms.default
torch.library.register_vmap(_OP, lambda info, dims, *x: map_in_turn(_op, info.batch_size, dims, x))
