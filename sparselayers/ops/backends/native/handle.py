"""A pattern as the compiled kernels know it."""

from __future__ import annotations

import ctypes
import struct
import weakref
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, derived, raise_changed
from sparselayers.ops.backends.native.library import BAD_INDICES, DTYPE_CODES, check, library

_KEY = ("native", torch.device("cpu"))
_pack_product = struct.Struct("3P 2q 2P q P2q P2q P").pack  # sl_product
# An sl_product from its width on: that, the input's and the output's sl_dense, and the convolution.
Dense = tuple[int, ...]


class Handle:
    """Owns the plans of one pattern, which the kernels make as they first need them."""

    def __init__(self, pattern: SparsityPattern) -> None:
        self.c = library().c
        self._sizes = 4 * (pattern.shape[0] + 1), 4 * pattern.nnz
        created = ctypes.c_void_p()
        indices = self.addresses(pattern)
        status = self.c.sl_pattern_create(*indices, *pattern.shape, pattern.nnz, created)
        check_indices(pattern, status)
        self.address = created.value
        if pattern._is_short_lived:
            self.c.sl_pattern_plan_cheaply(created)
        # At exit another thread may still be inside a kernel.
        weakref.finalize(self, self.c.sl_pattern_destroy, created).atexit = False

    def addresses(self, pattern: SparsityPattern) -> tuple[int, int]:
        # The kernels notice new contents, but not a tensor that was resized or swapped in place.
        crow, col = pattern._crow, pattern._col
        if not (
            (crow.nbytes, col.nbytes) == self._sizes
            and (crow.is_cpu and col.is_cpu)
            and (crow.is_contiguous() and col.is_contiguous())
        ):
            raise_changed(pattern)
        return crow.data_ptr(), col.data_ptr()


def call(
    name: str, pattern: SparsityPattern, values: Tensor, bias: Any, dense: Dense, *rest: Any
) -> None:
    """Call a function that takes an sl_product, and then the `rest`."""
    # Named, so that a copy outlives the call.
    values, bias = values.contiguous(), None if bias is None else bias.contiguous()
    handle = handle_of(pattern)
    product = _pack_product(
        handle.address,
        *handle.addresses(pattern),
        torch.get_num_threads(),
        DTYPE_CODES[values.dtype],
        values.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        *dense,
    )
    if status := getattr(handle.c, name)(product, *rest):
        check_indices(pattern, status)


def check_indices(pattern: SparsityPattern, status: int) -> None:
    if status == BAD_INDICES:
        raise_changed(pattern)
    check(status)


def handle_of(pattern: SparsityPattern) -> Handle:
    # Looked up directly first, since `derived` would take a twentieth of a small product's time.
    return pattern._derived.get(_KEY) or derived(pattern, _KEY[0], lambda: Handle(pattern))
