"""Programs of fused steps on the compiled kernels (csrc/fused/api.h)."""

from __future__ import annotations

import array
import ctypes
import enum
import itertools
import struct
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_double, c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.torch_compat import version_of
from sparselayers.ops.backends.native.library import check, library
from sparselayers.ops.backends.packed import factors_of, weight_of

MAX_TERMS, MAX_MASKS = 8, 4
_SOURCE, _CALL = struct.Struct("3q4Pq").pack, struct.Struct("2q3P").pack
_serials = itertools.count()


class Kind(enum.IntEnum):
    LOAD, STORE, MAP, LAYER_NORM, RMS_NORM, PRODUCT, MAX_POOL, ATTENTION = range(8)


class TermKind(enum.IntEnum):
    ADD, MULTIPLY, SUBTRACT, DIVIDE_BY_ROOT = range(4)


class Operand(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in ("step", "first", "features"))


class Term(ctypes.Structure):
    _fields_ = (("kind", c_int64), ("vector", c_int64), ("constant", c_double))


class Window(ctypes.Structure):
    _fields_ = tuple((name, c_int64 * 2) for name in ("kernel", "stride", "dilation", "padding"))


class Activation(ctypes.Structure):
    _fields_ = (("low", c_float), ("high", c_float), ("gate", c_float * 6))


class Step(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("kind", "space", "features")),
        *((name, Operand) for name in ("input", "keys", "values")),
        *((name, c_int64) for name in ("tensor", "vector")),
        ("matrix", c_void_p),
        ("window", Window),
        ("constant", c_double),
        *((name, c_int64) for name in ("heads", "mask_count")),
        ("masks", c_int64 * MAX_MASKS),
        ("term_count", c_int64),
        ("terms", Term * MAX_TERMS),
        ("other", Operand),
        ("multiplies_other", c_int64),
        ("activation", Activation),
    )


class Matrix:
    """A weight's bytes or its pattern, in the kernels' order. Float values are never copied."""

    def __init__(self, shape: tuple[int, int, int], *parts: Tensor | None) -> None:
        """For (rows, channels, taps), and the weights, factors, row offsets and columns."""
        copies = [None if part is None else part.contiguous() for part in parts]
        addresses = (0 if part is None else part.data_ptr() for part in copies)
        source = _SOURCE(*shape, *addresses, 0 if copies[3] is None else len(copies[3]))
        kernels, self.serial = library().c, next(_serials)
        self.address = _owned(self, kernels.sl_matrix_create, kernels.sl_matrix_destroy, source)


# By the id of the tensor that it was made from, so that a model's graphs share it.
_matrices: dict[int, tuple[object, Matrix]] = {}


def matrix_of(shape: tuple[int, int, int], source: Tensor, crow: Tensor | None) -> Matrix:
    """That of packed bytes, of column indices with `crow`, or of a dense float weight."""
    version = None if source.is_inference() else version_of(source)
    stamp = shape, source.data_ptr(), version, library().instruction_set
    known = _matrices.get(id(source))
    if known is None or known[0] != stamp:
        if known is None:
            weakref.finalize(source, _matrices.pop, id(source), None)
        known = _matrices[id(source)] = stamp, _arranged(shape, source, crow)
    return known[1]


def _arranged(shape: tuple[int, int, int], source: Tensor, crow: Tensor | None) -> Matrix:
    rows, channels, taps = shape
    if source.is_floating_point():
        columns = torch.arange(channels * taps, device="cpu")
        crow, source = torch.arange(rows + 1, device="cpu") * len(columns), columns.repeat(rows)
    if crow is not None:
        return Matrix(shape, None, None, crow.int(), source.int())
    weight, factors = weight_of(source), factors_of(source)
    if weight.shape != (rows, channels * taps):
        raise ValueError(
            f"expected an input with {weight.shape[1] // taps} features, got {channels}."
        )
    if factors is not None and not (factors.view(taps, -1) == factors[:channels]).all():
        raise ValueError("expected an int8 convolution to have one factor for each channel.")
    return Matrix(shape, weight, factors, None, None)


class Program:
    """Steps whose products multiply by `matrices`, in order. The caller keeps those alive."""

    def __init__(self, steps: Sequence[Step], matrices: Sequence[Matrix]) -> None:
        copies = (Step * len(steps))(*steps)
        products = (step for step in copies if step.kind == Kind.PRODUCT)
        for step, matrix in zip(products, matrices, strict=True):
            step.matrix = matrix.address.value
        kernels, self.serials = library().c, [matrix.serial for matrix in matrices]
        functions = kernels.sl_program_create, kernels.sl_program_destroy
        self._address = _owned(self, *functions, copies, len(copies))

    def run(
        self, samples: int, spaces: list[int], tensors: list[Tensor], vectors: list[Tensor]
    ) -> None:
        """All is float32. The tensors have four dimensions, and the vectors are contiguous."""
        strided = [number for each in tensors for number in (each.data_ptr(), *each.stride())]
        lists = spaces, strided, [each.data_ptr() for each in vectors]
        arrays = [array.array("q", numbers) for numbers in lists]
        call = _CALL(torch.get_num_threads(), samples, *(each.buffer_info()[0] for each in arrays))
        check(library().c.sl_program_run(self._address, call))


def _owned(
    owner: object, create: Callable[..., int], destroy: Callable[[Any], None], *arguments: Any
) -> c_void_p:
    address = c_void_p()
    check(create(*arguments, ctypes.byref(address)))
    weakref.finalize(owner, destroy, address).atexit = False  # a daemon thread may still run
    return address
