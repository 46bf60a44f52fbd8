"""Load the compiled kernels, and declare their C ABI (csrc/api.h)."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import warnings
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from sparselayers.core.torch_compat import LIBRARY_FILE

_SUFFIX = {"win32": "dll", "darwin": "dylib"}.get(sys.platform, "so")
FILE_NAME = f"libsparselayers_kernels.{_SUFFIX}"
_ABI_VERSION = 5
_REINSTALL = {
    "win32": "Install sparselayers again with `pip install -v`, which shows its compiler's errors.",
    "darwin": "Get a compiler with `xcode-select --install`, then install sparselayers again.",
}.get(sys.platform, "Install a C++17 compiler (g++ or clang++), then install sparselayers again.")
_ON_MATRIX = [c_int32, c_int32, c_void_p, c_int64, c_int64]
_STRUCT = c_char_p  # packed by `struct`, which takes a fraction of the time of a ctypes.Structure
_ON_LOOKUP = [_STRUCT, c_int32, c_int32]
# The other functions take a struct or an int32 and give an int32, as ctypes assumes if not told.
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "sl_use_parallel_for": (None, [c_void_p]),
    "sl_instruction_set": (c_char_p, [c_int32]),
    "sl_pattern_create": (c_int32, [c_void_p, c_void_p, *[c_int64] * 3, POINTER(c_void_p)]),
    "sl_pattern_plan_cheaply": (None, [c_void_p]),
    "sl_pattern_destroy": (None, [c_void_p]),
    "sl_pattern_bytes": (c_int64, [c_void_p]),
    "sl_gradients": (c_int32, [_STRUCT, c_void_p, _STRUCT]),
    "sl_scatter": (c_int32, [_STRUCT, c_int64]),
    "sl_gather": (c_int32, [_STRUCT, c_int64]),
    "sl_count_nonzeros": (c_int32, [*_ON_MATRIX, c_int64, c_void_p, POINTER(c_int64)]),
    "sl_copy_nonzeros": (c_int32, [*_ON_MATRIX, c_void_p, c_void_p, c_void_p]),
    "sl_sum_rows": (c_int32, [*_ON_LOOKUP, c_void_p, c_void_p]),
    "sl_sample_rows": (c_int32, [*_ON_LOOKUP, c_void_p, c_void_p, c_int64, c_void_p, c_void_p]),
    "sl_matrix_create": (c_int32, [_STRUCT, POINTER(c_void_p)]),
    "sl_matrix_destroy": (None, [c_void_p]),
    "sl_program_create": (c_int32, [c_void_p, c_int64, POINTER(c_void_p)]),
    "sl_program_destroy": (None, [c_void_p]),
    "sl_program_run": (c_int32, [c_void_p, _STRUCT]),
}
DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
BAD_INDICES, _OUT_OF_MEMORY = 2, 3


class Library:
    def __init__(self, path: Path) -> None:
        self.c = ctypes.CDLL(str(path))
        if (version := self.c.sl_abi_version()) != _ABI_VERSION:
            raise OSError(f"expected ABI version {_ABI_VERSION}, got {version}")
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self.c, name)
            function.restype, function.argtypes = result, arguments
        self.c.sl_use_parallel_for(_torch_thread_pool())
        self.instruction_sets: tuple[str, ...] = ()
        while found := self.c.sl_instruction_set(len(self.instruction_sets)):
            self.instruction_sets += (found.decode(),)
        self.use(os.environ.get("SPARSELAYERS_ISA", "").lower() or self.instruction_sets[0])

    def use(self, instruction_set: str) -> None:
        """Switch the whole process to an instruction set."""
        if instruction_set not in self.instruction_sets:
            raise ValueError(
                "expected SPARSELAYERS_ISA to be an instruction set of this processor "
                f"({', '.join(self.instruction_sets)}), got {instruction_set!r}."
            )
        check(self.c.sl_use_instruction_set(self.instruction_sets.index(instruction_set)))
        self.instruction_set = instruction_set


@functools.cache
def _load() -> Library | str:
    # An editable install keeps the compiled file in another of the package's folders.
    folders = sys.modules[__name__.rpartition(".")[0]].__path__
    for path in (Path(folder, FILE_NAME) for folder in folders):
        if path.is_file():
            try:
                return Library(path)
            except (OSError, AttributeError) as error:
                return f"its compiled library does not load ({error}). {_REINSTALL}"
    return f"its compiled library was not built. {_REINSTALL}"


def why_missing() -> str | None:
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


@functools.cache
def why_missing_on(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"it runs on the CPU only, and the operands are on {device}."
    return why_missing()


@functools.cache
def library() -> Library:
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(f"the native backend is missing: {loaded}")
    return loaded


def instruction_set() -> str | None:
    """The one in use, or None if the compiled library is missing."""
    return None if why_missing() else library().instruction_set


def instruction_sets() -> tuple[str, ...]:
    """All that this processor runs, best first."""
    return () if why_missing() else library().instruction_sets


def check(status: int) -> None:
    if status == _OUT_OF_MEMORY:
        raise MemoryError("the native kernels could not allocate their working memory.")
    if status:
        raise RuntimeError(f"the native kernels refused their operands (status {status}).")


def _torch_thread_pool() -> c_void_p | None:
    """torch's own pool obeys torch.set_num_threads, and a second OpenMP runtime would clash."""
    try:
        return ctypes.cast(ctypes.CDLL(LIBRARY_FILE).torch_parallel_for, c_void_p)
    except (OSError, AttributeError) as error:
        warnings.warn(
            f"sparselayers' kernels run on one thread: torch's pool was not found ({error}).",
            stacklevel=2,
        )
        return None
