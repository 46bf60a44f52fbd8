"""The `native` backend: our own SIMD kernels for the CPU, from csrc/."""

from __future__ import annotations

from sparselayers.ops.backends.native import library
from sparselayers.ops.backends.native.backend import NativeBackend
from sparselayers.ops.backends.native.conversion import (
    can_compress,
    can_copy,
    compress,
    gather,
    scatter,
)
from sparselayers.ops.backends.native.rows import Rows

__all__ = [
    "NativeBackend",
    "Rows",
    "can_compress",
    "can_copy",
    "compress",
    "gather",
    "instruction_set",
    "instruction_sets",
    "scatter",
]


def instruction_set() -> str | None:
    """The one in use, or None if the compiled library is missing."""
    return None if library.why_missing() else library.library().instruction_set


def instruction_sets() -> tuple[str, ...]:
    """All that this processor runs, best first."""
    return () if library.why_missing() else library.library().instruction_sets
