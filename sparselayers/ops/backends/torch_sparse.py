"""The `torch_sparse` backend: the kernels of torch-sparse 0.6.18, the default on CUDA.

Those kernels check almost nothing. Sizes arrive compared and non-zero, and this file keeps each
call within their 32-bit arithmetic. Half precision arrives as float32: on CUDA they have no
bfloat16, and would sum float16 in float16.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import warnings
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.pattern import (
    SparsityPattern,
    derived_for_call,
    row_indices,
    verify_for_kernel,
)
from sparselayers.core.torch_compat import has_saved_tensors_hooks, lasting_tensors
from sparselayers.ops.backends.feature_major import FeatureMajorBackend

MAX_ELEMENTS = 2**31 - 64  # entries, and elements of a dense operand; a warp steps past the end
MAX_WARPS = 2**26  # a product takes 32 threads for each row, and its SDDMM for each entry
MAX_WIDTH = 65_535 * 32  # the grid's second dimension
_INSTALL = (
    "pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall "
    "torch-scatter==2.1.2 torch-sparse==0.6.18"
)


class TorchSparseBackend(FeatureMajorBackend):
    name, is_for_cuda = "torch_sparse", True

    def why_missing(self, device: torch.device) -> str | None:
        return _why_missing(device)

    def why_unfit(self, pattern: SparsityPattern, dtype: torch.dtype, width: int) -> str | None:
        if max(pattern.shape) > MAX_WARPS:
            return f"it takes at most {MAX_WARPS} rows and columns, got shape {pattern.shape}."
        if pattern.nnz > MAX_ELEMENTS:
            return f"it takes at most {MAX_ELEMENTS} entries, got {pattern.nnz}."
        return None

    def multiply(self, pattern: SparsityPattern, values: Tensor, dense: Tensor) -> Tensor:
        crow, col = _csr_indices(pattern)
        with _current_device_kept(dense.device):
            parts = [
                _spmm(None, crow, col, values, part)
                for part in dense.split(_widest_call(pattern), dim=1)
            ]
        return _joined(parts, dim=1)

    def sample(self, pattern: SparsityPattern, left: Tensor, right: Tensor) -> Tensor:
        widest = _widest_call(pattern)
        lefts, rights = left.split(widest, dim=1), right.split(widest, dim=1)
        row = derived_for_call(pattern, "torch_sparse rows", lambda: row_indices(pattern))
        rows, cols = row.split(MAX_WARPS), _csr_indices(pattern)[1].split(MAX_WARPS)
        with _current_device_kept(left.device):
            parts = [
                functools.reduce(Tensor.add_, map(functools.partial(_sddmm, *at), lefts, rights))
                for at in zip(rows, cols, strict=True)
            ]
        return _joined(parts, dim=0)

    def largest_terms(self, pattern: SparsityPattern, values: Tensor, dense: Tensor) -> Tensor:
        verify_for_kernel(pattern)
        (crow, col), maximum = _csr_indices(pattern), torch.ops.torch_sparse.spmm_max
        with _current_device_kept(dense.device):
            parts = [
                maximum(crow, col, values.contiguous(), part.contiguous())[1]
                for part in dense.split(_widest_call(pattern), dim=1)
            ]
        return _joined(parts, dim=1)


def _spmm(row: Tensor | None, crow: Tensor, col: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    return torch.ops.torch_sparse.spmm_sum(row, crow, col, values, None, None, dense)


def _sddmm(row: Tensor, col: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """torch-sparse's SDDMM is reachable only as the values' gradient in its product.

    That gradient reads `row` and the product reads the row offsets, so offsets of one empty row
    make the product free. Calling the graph node directly then spares the autograd engine.
    """
    with lasting_tensors(), torch.enable_grad(), _saved_tensors_left_alone():
        right = right.clone() if right.is_inference() else right
        unread_values = right.new_empty(col.shape).requires_grad_()
        node: Any = _spmm(row, col.new_zeros(2), col, unread_values, right).grad_fn
    with torch.no_grad():
        return next(gradient for gradient in node(left) if gradient is not None)


def _saved_tensors_left_alone() -> contextlib.AbstractContextManager[Any]:
    """Activation checkpointing would take the inner graph for part of the model's."""
    if has_saved_tensors_hooks():
        return torch.autograd.graph.saved_tensors_hooks(lambda same: same, lambda same: same)
    return contextlib.nullcontext()


def _current_device_kept(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """torch-sparse switches the current device for good, after which this switches it back."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _widest_call(pattern: SparsityPattern) -> int:
    return min(MAX_WIDTH, MAX_ELEMENTS // max(pattern.shape))


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _csr_indices(pattern: SparsityPattern) -> tuple[Tensor, Tensor]:
    """The kernels read int64, which would treble the indices' memory if a GPU kept it."""

    def build() -> tuple[Tensor, Tensor]:
        crow, col = pattern.crow_indices, pattern.col_indices
        return crow.to(torch.int64, copy=True), col.to(torch.int64, copy=True)

    return derived_for_call(pattern, "torch_sparse", build)


@functools.cache
def _why_missing(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"torch-sparse runs on cpu and cuda, not on {device.type}."
    with lasting_tensors():
        cause = _import_failure() or _device_failure(device)
    for_cuda = "FORCE_CUDA=1 " if device.type == "cuda" else ""
    return cause and f"{cause}. Build it for this torch with: {for_cuda}{_INSTALL}"


def _import_failure() -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it uses torch.jit.script, which is deprecated
            importlib.import_module("torch_sparse")
    except Exception as error:  # a build for another torch raises OSError or RuntimeError
        return f"torch-sparse cannot be imported ({type(error).__name__}: {error})"
    if not hasattr(torch.ops.torch_sparse, "spmm_sum"):
        return "the installed torch-sparse has no kernels"
    return None


def _device_failure(device: torch.device) -> str | None:
    """A build for another GPU returns unwritten memory without an error, so try it once."""
    if device.type == "cuda" and torch.ops.torch_sparse.cuda_version() == -1:
        return "the installed torch-sparse was built without CUDA"
    try:
        with _current_device_kept(device):
            crow, col = torch.arange(2, device=device), torch.arange(1, device=device)
            three = torch.full((1, 1), 3.0, dtype=torch.float32, device=device)
            results = [_spmm(None, crow, col, three[0], three), _sddmm(col, col, three, three)]
            found = [float(result) for result in results]
    except torch.OutOfMemoryError:  # says nothing about the build, and must not be cached
        raise
    except RuntimeError as error:
        return f"torch-sparse does not run on {device} ({error})"
    return None if found == [9, 9] else f"torch-sparse computes 3 × 3 as {found} on {device}"
