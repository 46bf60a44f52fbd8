"""The kernels of csrc/heads/api.h, for (heads, nnz) values and (heads, features, width) tensors."""

from __future__ import annotations

import struct
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.indexing import widened
from sparselayers.core.pattern import SparsityPattern
from sparselayers.ops.backends.native.handle import check_indices, handle_of
from sparselayers.ops.backends.native.library import DTYPE_CODES

SPMM, SPMM_T, SDDMM = range(3)
_FUSED = {"softmax": 3, "extremes": 5, "attention": 7}  # each is followed by its gradient
_STACKS = 7
_pack = struct.Struct("3P 4q d" + " P3q" * _STACKS).pack  # sl_heads


def product(operation: int, pattern: SparsityPattern, operands: Any, shape: Any) -> Tensor:
    """For several heads, or for a single matrix, whose operands lack that dimension."""
    first, second = widened(operands[0]), widened(operands[1])
    tensors = first, second, first.new_empty(shape)
    _run(operation, pattern, 1, *(tensors if second.dim() == 3 else [x[None] for x in tensors]))
    return tensors[2].to(operands[0].dtype)


def beats_panels(pattern: SparsityPattern, dense: Tensor) -> bool:
    """Whether columns have too few entries to repay a plan, and panels of this operand."""
    (rows, cols), most = pattern.shape, 16 if pattern._is_short_lived else 4
    is_by_rows = dense.stride(0) != 1 and dense.shape[1] >= 16 and dense.itemsize >= 4
    return is_by_rows and pattern.nnz < cols * min(most, rows / 32)


def fused(name: str, pattern: SparsityPattern, factor: float, *operands: Tensor) -> list[Tensor]:
    """The result of that function of ops/rowwise.py, and then what its gradient needs."""
    heads, *rest = (last := operands[-1]).shape
    result = last.new_empty(last.shape if name == "softmax" else (heads, pattern.shape[0], rest[1]))
    chosen = [torch.empty_like(result)] if name == "extremes" else []  # integers of that size
    _run(_FUSED[name], pattern, factor, *operands, result, *chosen)
    return [result, result] if name == "softmax" else [result, *chosen]


def gradients(name: str, pattern: SparsityPattern, factor: float, needed: Any, *saved: Any) -> Any:
    """Given the operands, what `fused` added to its result, and the result's gradient."""
    needed = needed if name == "extremes" else [True] * len(needed)
    grads = [x.new_empty(x.shape) if own else None for x, own in zip(saved, needed, strict=False)]
    _run(_FUSED[name] + 1, pattern, factor, *(saved[1:] if name == "softmax" else saved), *grads)
    return grads


def _run(operation: int, pattern: SparsityPattern, factor: float, *tensors: Any) -> None:
    # Named, so that a copy outlives the call.
    stacks = [x if x is None or x.stride(-1) == 1 else x.contiguous() for x in tensors]
    fields: list[int] = []
    for x in stacks + [None] * (_STACKS - len(stacks)):
        fields += (0,) * 4 if x is None else (x.data_ptr(), *x.stride()[:2], (*x.shape, 1)[2])
    handle, first = handle_of(pattern), stacks[0]
    call = torch.get_num_threads(), DTYPE_CODES[first.dtype], operation, len(first), factor
    packed = _pack(handle.address, *handle.addresses(pattern), *call, *fields)
    check_indices(pattern, handle.c.sl_run_heads(packed))
