"""Differentiable passage between torch sparse tensors and a pattern with values.

torch's own constructors and conversions build dense matrices in their backward pass. These two
directions are each other's gradient, and cost O(nnz).
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from sparselayers.core.interop.form import Form, parts_of
from sparselayers.core.interop.reading import Reading, read
from sparselayers.core.interop.writing import write
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import row_indices, sources_between
from sparselayers.core.torch_compat import (
    base_of,
    function_of,
    holds_data,
    lasting_tensors,
    outside_transforms,
    uncompiled,
    without_grad_wrappers,
)


@uncompiled
def unpack(tensor: Tensor) -> tuple[SparsityPattern, Tensor, Form]:
    """The pattern and a copy of the values of a 2-D tensor, or of a 3-D one's stacked matrices."""
    with lasting_tensors():
        form, indices, stored = parts_of(without_grad_wrappers(tensor))
        if not holds_data(*indices):
            raise ValueError(
                "expected a sparse tensor that holds data, got a meta, fake or mapped one. "
                "Convert it with sl.as_sparse beforehand."
            )
        reading = read(form, indices, indices[-1].untyped_storage())
    if not tensor.requires_grad:
        return reading.pattern, reading.arrange(stored), form
    source = tensor if (base := base_of(tensor)) is None else base  # a transpose follows its source
    if not reading.is_canonical and not source.is_leaf and torch.is_grad_enabled():
        raise ValueError(
            f"expected sorted indices without repeats in a {source.layout} tensor whose values are "
            "trained, got others: torch would pass each gradient to the wrong value. Sort them, or "
            "use torch.sparse_coo_tensor, which takes any order."
        )
    # torch.func.grad would wrap even a tensor that it does not follow, and cannot wrap CSR.
    with outside_transforms(tensor):
        return reading.pattern, _Unpack.apply(tensor, reading, _gradient_form(source, form)), form


def _gradient_form(source: Tensor, form: Form) -> Form:
    """torch can neither store a CSC, BSR or BSC tensor in .grad nor add two: use COO there.

    Only a leaf and a result of `pack` are sure to take it.
    """
    takes_coo = source.is_leaf or function_of(source) is _Pack
    if takes_coo and source.layout != torch.sparse_csr:
        return Form(torch.sparse_coo, form.shape)
    return form


@uncompiled
def pack(pattern: SparsityPattern, values: Tensor, form: Form) -> Tensor:
    tensor: Tensor = _Pack.apply(values, pattern, form)
    return tensor


class _Unmapped(torch.autograd.Function):
    """Under vmap a Function needs a rule even if none of its operands is mapped."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> NoReturn:
        raise NotImplementedError("vmap cannot map a torch sparse tensor. Use a SparseMatrix.")


class _Unpack(_Unmapped):
    @staticmethod
    def forward(tensor: Tensor, reading: Reading, form: Form) -> Tensor:
        return reading.arrange(parts_of(tensor)[2])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pattern, ctx.form = inputs[1].pattern, inputs[2]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None if grads[0] is None else pack(ctx.pattern, grads[0], ctx.form), None, None


class _Pack(_Unmapped):
    @staticmethod
    def forward(values: Tensor, pattern: SparsityPattern, form: Form) -> Tensor:
        return write(pattern, values, form)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pattern = inputs[1]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None if grads[0] is None else _sample(grads[0], ctx.pattern), None, None


def _sample(grad: Tensor, pattern: SparsityPattern) -> Tensor:
    """`grad` at the pattern. The next operation chooses its layout, and what it stores."""
    if grad.layout == torch.strided or grad.dense_dim():
        row, rows = row_indices(pattern), max(grad.shape[-2], 1)
        index = (row,) if grad.dim() == 2 else (row // rows, row % rows)
        return grad.to_dense()[(*index, pattern.col_indices)]
    stored, values, _ = unpack(grad)
    if stored == pattern:
        return values
    if stored.nnz == 0:
        return values.new_zeros(pattern.nnz)
    sources = sources_between(stored, pattern)
    return values[sources.clamp(min=0)].masked_fill(sources < 0, 0)
