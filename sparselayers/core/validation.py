"""Checks of shapes, sparsities and indices, with errors that name the offending value."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.torch_compat import assert_async, without_grad_wrappers

VALUE_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def as_size(name: str, value: Any) -> int:
    try:
        size = None if isinstance(value, bool) else operator.index(value)
    except (TypeError, RuntimeError):  # a tensor of several numbers, or of none
        size = None
    if size is None:
        raise TypeError(f"expected an integer for {name}, got {value!r}.")
    if size < 0:
        raise ValueError(f"expected {name} to be 0 or more, got {size}.")
    return size


def as_matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"expected a shape of two sizes, (rows, columns), got {shape!r}.")
    rows, cols = as_size("the row count", shape[0]), as_size("the column count", shape[1])
    if max(rows, 1) * max(cols, 1) >= 2**63:
        raise ValueError(f"expected a shape of fewer than 2**63 positions, got {(rows, cols)}.")
    return rows, cols


def nnz_for(numel: int, sparsity: float) -> int:
    """How many of `numel` weights remain at `sparsity`."""
    if isinstance(sparsity, bool) or not isinstance(sparsity, numbers.Real):
        raise TypeError(f"expected a number from 0 to 1 for sparsity, got {sparsity!r}.")
    if not 0 <= sparsity <= 1:
        advice = f" For {sparsity:g}% write {sparsity / 100:g}." if 1 < sparsity <= 100 else ""
        raise ValueError(f"expected a sparsity from 0 to 1, got {sparsity}.{advice}")
    return round(numel * (1 - float(sparsity)))


def check_value_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in VALUE_DTYPES:
        raise TypeError(
            f"expected {name} to be float32, float64, bfloat16 or float16, got {dtype}. "
            "Cast it with .float()."
        )


def check_features(shape: Sequence[int], features: int) -> None:
    if not shape or shape[-1] != features:
        raise ValueError(
            f"expected an input with {features} features in its last dimension, "
            f"got shape {tuple(shape)}."
        )


def as_index_vector(name: str, indices: Any) -> Tensor:
    """Read a tensor, array or list as a 1-D int32 or int64 tensor, which may share its memory."""
    if not isinstance(indices, Tensor):
        indices = _tensor_of(name, indices)
    if indices.layout != torch.strided or indices.is_nested:
        raise TypeError(f"expected {name} to be an ordinary tensor, got layout {indices.layout}.")
    if indices.dtype not in _INDEX_DTYPES:
        raise TypeError(f"expected {name} to hold int32 or int64, got {indices.dtype}.")
    if indices.dim() != 1:
        raise ValueError(f"expected {name} to be 1-D, got shape {tuple(indices.shape)}.")
    return indices if indices.element_size() >= 4 else indices.int()


def _tensor_of(name: str, indices: Any) -> Tensor:
    try:
        # torch cannot share an array that is reversed or read-only.
        is_array = hasattr(indices, "__array_interface__")
        tensor = torch.as_tensor(indices.copy() if is_array else indices, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(
            f"expected {name} to be a tensor, array or list of integers, "
            f"got {type(indices).__name__} ({error})."
        ) from None
    return tensor.long() if tensor.numel() == 0 else tensor


def check_range(name: str, indices: Tensor, limit: int, *scalars: Tensor) -> list[int]:
    """Raise IndexError unless every index is at least 0 and below `limit`.

    It returns the integer `scalars`, which are read in the same wait on their device.
    """
    wanted = [*scalars, *(torch.aminmax(indices) if indices.numel() else ())]
    if indices.is_cpu or not wanted:
        read = [int(each) for each in wanted]
    else:
        read = without_grad_wrappers(torch.stack(wanted)).tolist()
    if indices.numel() and (read[-2] < 0 or read[-1] >= limit):
        found = read[-2] if read[-2] < 0 else read[-1]
        raise IndexError(f"expected {name} of at least 0 and below {limit}, got {found}.")
    return read[: len(scalars)]


def check_csr(crow_indices: Tensor, col_indices: Tensor, shape: tuple[int, int]) -> None:
    """Raise ValueError unless these are the indices of a matrix, sorted and without repeats."""
    if crow_indices.numel() != shape[0] + 1:
        raise ValueError(
            f"expected {shape[0] + 1} crow_indices for {shape[0]} rows, got {crow_indices.numel()}."
        )
    check_offsets("crow_indices", crow_indices, col_indices.numel())
    if crow_indices.device != col_indices.device:
        raise ValueError(
            f"expected col_indices on {crow_indices.device} like crow_indices, "
            f"got {col_indices.device}."
        )
    try:
        check_range("col_indices", col_indices, shape[1])
    except IndexError as error:
        raise ValueError(str(error)) from None
    in_order = col_indices.new_ones(col_indices.numel() + 1, dtype=torch.bool)
    torch.gt(col_indices[1:], col_indices[:-1], out=in_order[1:-1])
    in_order[crow_indices] = True
    if not in_order.all():
        at = int(in_order.to(torch.uint8).argmin())
        row = int((crow_indices <= at).sum()) - 1
        raise ValueError(
            f"expected rising col_indices within each row, got {int(col_indices[at - 1])} then "
            f"{int(col_indices[at])} in row {row}. sl.as_sparse sorts a matrix and sums repeats."
        )


def assert_csr(crow_indices: Tensor, col_indices: Tensor, shape: tuple[int, int]) -> None:
    """`check_csr` as assertions on the device, which is not waited for."""
    crow, col = (as_index_vector("indices", each) for each in (crow_indices, col_indices))
    message = "expected the CSR indices of a matrix, with rising columns within each row."
    if len(crow) != shape[0] + 1:
        raise ValueError(message)
    assert_async((crow[0] == 0) & (crow[-1] == len(col)) & (crow[1:] >= crow[:-1]).all(), message)
    in_order = torch.nn.functional.pad(col[1:] > col[:-1], (1, 1), value=True)
    in_order.index_fill_(0, crow.long(), True)
    assert_async(in_order.all() & ((col >= 0) & (col < shape[1])).all(), message)


def check_offsets(name: str, offsets: Tensor, end: int | None = None) -> None:
    """Raise ValueError unless offsets, along the last dimension, rise from 0 (to `end`)."""
    for which, found, expected in (("start", offsets[..., :1], 0), ("end", offsets[..., -1:], end)):
        if expected is not None and (wrong := found[found != expected]).numel():
            raise ValueError(f"expected {name} to {which} at {expected}, got {wrong[0]}.")
    before, after = offsets[..., :-1], offsets[..., 1:]
    if (falls := after < before).any():
        raise ValueError(
            f"expected {name} never to fall, got {before[falls][0]} then {after[falls][0]} "
            f"after position {falls.nonzero()[0, -1]}."
        )
