"""The three primitives for a stack of matrices, each with its own run of the dense rows.

Matrix i takes the rows `bounds[i]:bounds[i + 1]`, and rows after the last bound give zeros. The
runs' lengths depend on the data, so a compiled graph calls these ops whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.interop.stacking import unstacked
from sparselayers.core.pattern import SparsityPattern, derived, guard_values, pattern_of, verify
from sparselayers.ops.backends import forced_backend
from sparselayers.ops.primitives import BATCH_FIRST
from sparselayers.ops.products import CSR_ARGUMENTS, SDDMM, SPMM, SPMM_T, gradient_rules
from sparselayers.ops.registration import define_op

Span = tuple[int, int]


def grouped_spmm(
    stack: SparsityPattern, values: Tensor, dense: Tensor, bounds: Tensor, backend: str
) -> Tensor:
    """Each run of the rows of `dense` times the transpose of its matrix."""
    indices = stack.crow_indices, stack.col_indices, stack.shape[1]
    return _call(SPMM, *indices, forced_backend() or backend, bounds, values, dense)


def runs_of(bounds: Sequence[int]) -> dict[int, Span]:
    """The rows of each matrix that has any."""
    if bounds[0] != 0:
        raise IndexError(f"expected indices of experts from 0 up, got {bounds[0]} negative ones.")
    return {part: span for part, span in enumerate(itertools.pairwise(bounds)) if span[0] < span[1]}


def parts_of(
    stack: SparsityPattern, values: Tensor, count: int
) -> Sequence[tuple[SparsityPattern, Span]]:
    """Each matrix's pattern, and where its entries lie among `values`."""

    def build() -> list[tuple[SparsityPattern, Span]]:
        patterns = unstacked(stack, count)
        ends = itertools.accumulate((pattern.nnz for pattern in patterns), initial=0)
        return list(zip(patterns, itertools.pairwise(ends), strict=True))

    verify(stack, thorough=False)
    guard_values(stack, values)
    if values.shape != (stack.nnz,):
        raise ValueError(f"expected values of shape ({stack.nnz},), got {tuple(values.shape)}.")
    return derived(stack, ("parts", count), build)


def _call(product: str, *arguments: Any) -> Tensor:
    return getattr(torch.ops.sparselayers, f"grouped_{product}").default(*arguments)


def _register(product: str) -> None:
    """The operands are (values, dense), or for SDDMM (left, right)."""

    def fake(*inputs: Any) -> Tensor:
        crow, col, cols, _, bounds, _, second = inputs
        width = cols if product == SPMM_T else (crow.shape[0] - 1) // (bounds.shape[0] - 1)
        result: Tensor = second.new_empty(
            col.shape if product == SDDMM else (second.shape[0], width)
        )
        return result

    def compute(*inputs: Any) -> Tensor:
        crow, col, cols, backend, bounds, first, second = inputs
        stack, result = pattern_of(crow, col, (len(crow) - 1, cols)), fake(*inputs).zero_()
        parts = parts_of(stack, col if product == SDDMM else first, len(bounds) - 1)
        for part, span in runs_of(bounds.tolist()).items():
            pattern, entries, rows = parts[part][0], slice(*parts[part][1]), slice(*span)
            taken, given = (rows, entries) if product == SDDMM else (entries, rows)
            operands = first[taken], second[rows], None
            result[given] = BATCH_FIRST.run(product, pattern, operands, backend)
        return result

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.settings = inputs[2:4]
        ctx.save_for_backward(*inputs[:2], *inputs[4:])

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        crow, col, bounds, first, second = ctx.saved_tensors
        rules = gradient_rules(product, first, second, grad)
        return (None,) * 5 + tuple(
            _call(rule, crow, col, *ctx.settings, bounds, left, right) if needed else None
            for (rule, left, right), needed in zip(rules, ctx.needs_input_grad[5:], strict=True)
        )

    arguments = f"{CSR_ARGUMENTS}, str backend, Tensor bounds, Tensor first, Tensor second"
    name = define_op(f"grouped_{product}", arguments, compute, fake, needs_host=True)
    torch.library.register_autograd(name, backward, setup_context=setup_context)


_register(SPMM)
_register(SPMM_T)
_register(SDDMM)
