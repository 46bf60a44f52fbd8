"""The `native` backend: our own SIMD kernels for the CPU, from csrc/."""

from sparselayers.ops.backends.native.library import instruction_set, instruction_sets

__all__ = ["instruction_set", "instruction_sets"]
