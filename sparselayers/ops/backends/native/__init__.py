"""The `native` backend: our own SIMD kernels for the CPU, from csrc/."""

from sparselayers.ops.backends.native.backend import NativeBackend
from sparselayers.ops.backends.native.conversion import can_copy, gather, scatter
from sparselayers.ops.backends.native.library import instruction_set, instruction_sets

__all__ = ["NativeBackend", "can_copy", "gather", "instruction_set", "instruction_sets", "scatter"]
