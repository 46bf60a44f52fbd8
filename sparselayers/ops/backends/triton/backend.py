"""The `triton` backend: this project's GPU kernels, which Triton compiles when they are first used.

It is never a default, since it has not been timed on a GPU.
"""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

import torch

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.ops.backends.base import Backend

MAX_SIZE = 2**31 - 2**20  # counted in 32 bits, and a program steps past the end
MAX_ELEMENTS = 2**34  # of a dense operand, so that a grid has fewer than 2³¹ programs
_OLDEST_TRITON, _OLDEST_GPU = (3, 6), (8, 0)


class TritonBackend(Backend):
    name, is_for_cuda = "triton", True

    def why_missing(self, device: torch.device) -> str | None:
        if device.type == "cuda" or (device.type == "cpu" and _is_interpreted()):
            return _why_missing(device)
        return f"it runs on cuda, not on {device.type}. Move the model to an NVIDIA GPU."

    def why_unfit(self, pattern: SparsityPattern, dtype: torch.dtype, width: int) -> str | None:
        if max(*pattern.shape, pattern.nnz, width) > MAX_SIZE:
            return (
                f"it takes at most {MAX_SIZE} rows, columns, entries and inputs, got {pattern} "
                f"and {width} inputs."
            )
        if (elements := max(pattern.shape) * width) > MAX_ELEMENTS:
            return f"it takes dense operands of at most {MAX_ELEMENTS} elements, got {elements}."
        return None

    def spmm(self, *operands: Any) -> Any:
        return _products().spmm(*operands)

    def spmm_t(self, *operands: Any) -> Any:
        return _products().spmm_t(*operands)

    def sddmm(self, *operands: Any) -> Any:
        return _products().sddmm(*operands)


def _is_interpreted() -> bool:
    """As Triton reads the variable, but without importing it."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")


@functools.cache
def _products() -> Any:
    """Triton is optional, and slow to import."""
    return importlib.import_module("sparselayers.ops.backends.triton.products")


@functools.cache
def _why_missing(device: torch.device) -> str | None:
    if device.type == "cuda":
        if torch.version.cuda is None or not torch.cuda.is_available():
            return "it needs an NVIDIA GPU and a CUDA build of torch."
        if (capability := torch.cuda.get_device_capability(device)) < _OLDEST_GPU:
            return "it needs compute capability 8.0 or later, got {}.{}.".format(*capability)
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        return f"Triton cannot be imported ({error}). It comes with torch's CUDA build for Linux."
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        return f"it needs Triton 3.6 or later, got {version}."
    try:
        with lasting_tensors():
            _products().try_out(device)
    except torch.OutOfMemoryError:  # says nothing about the set-up, and must not be cached
        raise
    except Exception as error:
        return (
            f"Triton does not run on {device} ({type(error).__name__}: {error}). It needs a C "
            "compiler and Python's headers."
        )
    return None
