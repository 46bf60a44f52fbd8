"""The host's side of a launch: operands as the kernels take them, and sums that are split."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import torch
from torch import Tensor

# Two for each multiprocessor of a large GPU. It is fixed, so that the order of sums is too.
ENOUGH_PROGRAMS = 256
SHORTEST_PART = 256  # terms of a sum
OPTIONS = {"enable_fp_fusion": True}  # a default only up to Triton 3.9
_ALIGNMENT = 16  # bytes, the widest load
# Triton shows a kernel to other threads before it is loaded, and its interpreter has one state.
_launching = threading.Lock()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run on the device of the first argument. Triton itself would take the current one."""
    device = arguments[0].device
    is_other = device.type == "cuda" and device.index != torch.cuda.current_device()
    with _launching, torch.cuda.device(device) if is_other else contextlib.nullcontext():
        kernel[grid](*arguments, **OPTIONS, **constants)


def blocks_of(size: int, block: int) -> int:
    return -(-size // block)


def in_rows(dense: Tensor) -> Tensor:
    """Aligned, with adjacent elements along the last dimension. Only an odd view is copied."""
    if (dense.stride(1) == 1 or dense.shape[1] == 1) and dense.data_ptr() % _ALIGNMENT == 0:
        return dense
    return dense.clone(memory_format=torch.contiguous_format)


def unit_of(*operands: Tensor) -> int:
    """How many elements one load may take from any row of operands that are `in_rows`."""
    unit = _ALIGNMENT // operands[0].element_size()
    is_even = all(each.shape[1] % unit == 0 and each.stride(0) % unit == 0 for each in operands)
    return unit if is_even else 1


def strides_of(dense: Tensor, batch_first: bool) -> tuple[int, ...]:
    """Between features, and between the members of the batch."""
    return dense.stride()[::-1] if batch_first else dense.stride()


class SplitSum:
    """A result whose sums are cut into parts if `programs` alone would leave the GPU idle.

    Each part has memory of its own, and they are added in a fixed order: there are no atomics.
    """

    def __init__(self, result: Tensor, programs: int, terms: int, step: int) -> None:
        wanted = max(min(ENOUGH_PROGRAMS // programs, terms // SHORTEST_PART), 1)
        self.span = blocks_of(terms, wanted * step) * step
        count = blocks_of(terms, self.span)
        self.grid = programs, count
        dtype = torch.promote_types(result.dtype, torch.float32)
        self.result = result
        self.parts = result.new_empty((count if count > 1 else 0, *result.shape), dtype=dtype)

    def total(self) -> Tensor:
        return self.result.copy_(self.parts.sum(0)) if len(self.parts) else self.result
