"""Which backend runs a product."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch

from sparselayers.core.pattern import SparsityPattern
from sparselayers.ops.backends.base import Backend
from sparselayers.ops.backends.dense import DenseBackend
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.native.backend import NativeBackend
from sparselayers.ops.backends.torch_csr import TorchBackend
from sparselayers.ops.backends.torch_sparse import TorchSparseBackend
from sparselayers.ops.backends.triton.backend import TritonBackend

AUTO = "auto"
_CLASSES = (NativeBackend, TorchSparseBackend, TritonBackend, TorchBackend, DenseBackend)
BACKENDS: dict[str, Backend] = {each.name: each() for each in _CLASSES}
_DEFAULTS = {"cpu": "native", "cuda": "torch_sparse"}  # other devices have no sparse kernels
_CPU = torch.device("cpu")
_reported_missing: set[str] = set()


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_forced = _Forced()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's products, and later their gradients, on the backend `name` or raise.

    It is "native", "torch_sparse", "triton", "torch" or "dense".

    >>> with sl.use_backend("dense"):
    ...     output = sl.SparseLinear(8, 4)(torch.randn(2, 8))
    """
    _named(name)
    previous, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = previous


def forced_backend() -> str | None:
    return _forced.name


def default_backend(device: torch.device) -> str:
    return _wanted(AUTO, device).name


def choose(
    name: str,
    pattern: SparsityPattern,
    dtype: torch.dtype,
    width: int,
    convolution: Convolution | None = None,
) -> Backend:
    """The backend `name` for a CSR matrix, or the best one for AUTO.

    The answer depends only on the arguments, which a product shares with its gradients.
    """
    device = pattern.device
    backend = wanted = _wanted(name, device)
    missing = wanted.why_missing(device)
    if reason := missing or wanted.why_unfit(pattern, dtype, width if convolution is None else 1):
        _refuse_if_named(name, reason)
        backend = BACKENDS["torch"]
    if name == AUTO and backend.loses_to_dense(pattern, dtype, width, convolution):
        return BACKENDS["dense"]
    if missing:  # worth a warning only where it would have served
        _report_missing(wanted.name, missing)
    return backend


def serving(format: str, name: str, dtype: torch.dtype, device: torch.device) -> Backend:
    """The backend `name` if it takes this format and input, or else `dense`, which takes all."""
    backend = _wanted(name, device)
    if dtype in backend.formats.get(format, ()):
        if not (reason := backend.why_missing(device)):
            return backend
        _refuse_if_named(name, reason)
        _report_missing(backend.name, reason)
    return BACKENDS["dense"]


def preferred(name: str, device: torch.device) -> Backend:
    """The backend whose faster forms serve `name`, whatever the operands' sizes."""
    backend = _wanted(name, device)
    return BACKENDS["torch"] if backend.why_missing(device) else backend


def worth_timing(pattern: SparsityPattern, dtype: torch.dtype, blocks: int = 1) -> list[str]:
    """The backends that can take this pattern here, and might be the fastest."""
    return [
        name
        for name, backend in BACKENDS.items()
        if backend.is_worth_timing(pattern, blocks)
        and not (backend.why_missing(pattern.device) or backend.why_unfit(pattern, dtype, 1))
    ]


def _wanted(name: str, device: torch.device) -> Backend:
    if name != AUTO:
        return _named(name)
    # torch formats a device's `type` anew each time, which takes ten times as long as comparing.
    return BACKENDS[_DEFAULTS.get("cpu" if device == _CPU else device.type, "dense")]


def _named(name: str) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"expected one of the backends {', '.join(BACKENDS)}, got {name!r}.")
    return BACKENDS[name]


def _refuse_if_named(name: str, reason: str) -> None:
    if name != AUTO:
        raise RuntimeError(f"the {name} backend was asked for, but {reason}")


def _report_missing(name: str, reason: str) -> None:
    if name not in _reported_missing:
        _reported_missing.add(name)
        warnings.warn(
            f"sparselayers is on its slow path, torch's own sparse kernels, in place of the "
            f"{name} backend: {reason}",
            stacklevel=2,
        )
