"""A pattern as the compiled kernels know it."""

from __future__ import annotations

import ctypes
import struct
import weakref
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, derived, raise_changed
from sparselayers.ops.backends.native.library import (
    BAD_INDICES,
    DTYPE_CODES,
    CConvolution,
    check,
    library,
)

_KEY = ("native", torch.device("cpu"))
_pack_product = struct.Struct("3P 2q 2P q P2q P2q P").pack  # sl_product
# sl_dense: the address, the stride between features and the stride along the width.
Dense = tuple[int, int, int]


class Handle:
    """Owns the plans of one pattern, which the kernels make as they first need them."""

    def __init__(self, pattern: SparsityPattern) -> None:
        self._c = library().c
        self._sizes = ((pattern.shape[0] + 1,), (pattern.nnz,))
        created = ctypes.c_void_p()
        indices = self.addresses(pattern)
        status = self._c.sl_pattern_create(*indices, *pattern.shape, pattern.nnz, created)
        check_indices(pattern, status)
        self._address = created.value
        if pattern._is_short_lived:
            self._c.sl_pattern_plan_cheaply(created)
        # At exit another thread may still be inside a kernel.
        weakref.finalize(self, self._c.sl_pattern_destroy, created).atexit = False

    def call(
        self,
        name: str,
        pattern: SparsityPattern,
        values: Tensor,
        bias: Tensor | None,
        width: int,
        input: Dense,
        output: Dense,
        images: CConvolution | None = None,
        further: tuple[Any, ...] = (),
    ) -> None:
        """Call a function that takes an sl_product, and then the `further` arguments."""
        # Named, so that a copy outlives the call.
        values, bias = values.contiguous(), None if bias is None else bias.contiguous()
        product = _pack_product(
            self._address,
            *self.addresses(pattern),
            torch.get_num_threads(),
            DTYPE_CODES[values.dtype],
            values.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            width,
            *input,
            *output,
            0 if images is None else ctypes.addressof(images),
        )
        if status := getattr(self._c, name)(product, *further):
            check_indices(pattern, status)

    def plan_bytes(self) -> int:
        return int(self._c.sl_pattern_bytes(self._address))

    def addresses(self, pattern: SparsityPattern) -> tuple[int, int]:
        # The kernels notice new contents, but not a tensor that was resized or swapped in place.
        crow, col = pattern._crow, pattern._col
        if (crow.shape, col.shape) != self._sizes or not (_is_plain(crow) and _is_plain(col)):
            raise_changed(pattern)
        return crow.data_ptr(), col.data_ptr()


def check_indices(pattern: SparsityPattern, status: int) -> None:
    if status == BAD_INDICES:
        raise_changed(pattern)
    check(status)


def _is_plain(indices: Tensor) -> bool:
    return indices.dtype is torch.int32 and indices.is_cpu and indices.is_contiguous()


def handle_of(pattern: SparsityPattern) -> Handle:
    # Looked up directly first, since `derived` would take a twentieth of a small product's time.
    known: Handle | None = pattern._derived.get(_KEY)
    return known or derived(pattern, _KEY[0], lambda: Handle(pattern))
