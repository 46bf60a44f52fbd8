"""Differentiable passage between torch sparse tensors and a pattern with values.

torch's own constructors and conversions build dense matrices in their backward pass. These two
directions are each other's gradient, and cost O(nnz).
"""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparselayers.core.interop.reading import BLOCKED, BY_COLUMNS, Form, Reading, parts_of, read
from sparselayers.core.pattern import SparsityPattern, derived, verify_for_kernel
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
    return _Pack.apply(values, pattern, form)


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
        return _write(pattern, values, form)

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
    return torch.cat([values, values.new_zeros(1)])[sources_between(stored, pattern)]  # -1 takes 0


def _write(pattern: SparsityPattern, values: Tensor, form: Form) -> Tensor:
    """A sorted tensor that shares no memory. Blocks that the pattern only touches get zeros."""
    verify_for_kernel(pattern)
    if form.layout == torch.sparse_coo:
        coordinates = derived(pattern, form, lambda: _coordinates(pattern, form))
        return torch.sparse_coo_tensor(
            coordinates.clone(),
            values.clone(),
            form.shape,
            device=values.device,
            is_coalesced=True,
            check_invariants=False,
        )
    if form.layout == torch.sparse_csr and len(form.shape) == 2:
        offsets, inner, stored = pattern.crow_indices, pattern.col_indices, values.clone()
    else:
        offsets, inner, slots = derived(pattern, form, lambda: _compressed(pattern, form))
        stored = values.new_zeros(inner.shape + (form.block if form.layout in BLOCKED else ()))
        stored.view(-1).index_copy_(0, slots, values)
    index_dtype = torch.promote_types(form.index_dtype, pattern.col_indices.dtype)
    return torch.sparse_compressed_tensor(
        offsets.to(index_dtype, copy=True),
        inner.to(index_dtype, copy=True),
        stored,
        form.shape,
        layout=form.layout,
        device=values.device,
        check_invariants=False,
    )


def _coordinates(pattern: SparsityPattern, form: Form) -> Tensor:
    row, col = row_indices(pattern), pattern.col_indices.long()
    if len(form.shape) == 2:
        return torch.stack([row, col])
    rows = max(form.shape[1], 1)
    return torch.stack([row // rows, row % rows, col])


def _compressed(pattern: SparsityPattern, form: Form) -> tuple[Tensor, Tensor, Tensor]:
    """The two index tensors, and each entry's place among the flattened values."""
    stacked_row, col = row_indices(pattern), pattern.col_indices.long()
    rows, (block_rows, block_cols) = max(form.shape[-2], 1), form.block
    matrix, row = stacked_row // rows, stacked_row % rows
    outer, inner = row // block_rows, col // block_cols
    if form.layout in BY_COLUMNS:
        outer, inner = inner, outer
    outer_size, inner_size = form.grid
    keys = (matrix * outer_size + outer) * inner_size + inner
    blocks, block_of_entry = torch.unique(keys, return_inverse=True)
    within = row % block_rows * block_cols + col % block_cols
    first_lines = torch.arange(form.count, device=pattern.device)[:, None] * outer_size
    lines = first_lines + torch.arange(outer_size + 1, device=pattern.device)
    offsets = torch.searchsorted(blocks, lines * inner_size)
    offsets = offsets - offsets[:, :1]
    counts = offsets[:, -1].unique().tolist() or [0]
    if len(counts) > 1:
        raise ValueError(
            f"expected as many entries in each matrix of a {form.layout} batch, got from "
            f"{counts[0]} to {counts[-1]} once repeats are summed. Use COO or a list."
        )
    batch = form.shape[:-2]
    return (
        offsets.view(*batch, outer_size + 1),
        (blocks % max(inner_size, 1)).view(*batch, counts[0]),
        block_of_entry * math.prod(form.block) + within,
    )
