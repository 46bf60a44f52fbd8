"""Read SciPy's sparse formats."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.interop.reading import Form, read
from sparselayers.core.pattern import SparsityPattern, derived
from sparselayers.core.torch_compat import lasting_tensors, uncompiled

_COMPRESSED = {"csr": torch.sparse_csr, "csc": torch.sparse_csc, "bsr": torch.sparse_bsr}


def is_scipy(matrix: Any) -> bool:
    # SciPy is slow to import, and whoever has such a matrix has imported it.
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(matrix))


@uncompiled
def unpack_scipy(matrix: Any, like: Tensor | None = None) -> tuple[SparsityPattern, Tensor]:
    """The pattern and a copy of the values, with the dtype and device of `like` if it is given.

    Otherwise integers and booleans become torch's default dtype.
    """
    shape = tuple(int(size) for size in matrix.shape)
    if matrix.format in _COMPRESSED:
        block = tuple(matrix.blocksize) if matrix.format == "bsr" else (1, 1)
        form = Form(_COMPRESSED[matrix.format], shape, (block[0], block[1]))
        arrays, data = [matrix.indptr, matrix.indices], matrix.data
    else:
        form = Form(torch.sparse_coo, shape)
        coordinates, data = _coordinates(matrix)
        if any(len(indices) != len(data) for indices in coordinates):
            counts = [len(indices) for indices in coordinates]
            raise ValueError(f"expected {len(data)} indices for as many values, got {counts}.")
        arrays = [np.stack(coordinates)]
    device = torch.device("cpu") if like is None else like.device
    with lasting_tensors():
        reading = read(form, tuple(_tensor(array) for array in arrays), matrix)
    if data.dtype.kind != "c" and data.dtype not in (np.float32, np.bool_):
        data = data.astype(np.float64, copy=False)
    values = reading.arrange(_tensor(data))
    if like is not None and not values.is_complex():
        values = values.to(like.dtype)
    elif matrix.dtype.kind in "biu":
        values = values.to(torch.get_default_dtype())
    pattern = reading.pattern
    if device != pattern.device:
        pattern = derived(pattern, ("on", device), lambda: reading.pattern.to(device))
    return pattern, values.to(device)


def _tensor(array: np.ndarray) -> Tensor:
    # torch cannot share an array that is reversed, read-only or of foreign byte order.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _coordinates(matrix: Any) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Indices and values with stored zeros, which `tocoo` would drop from a DIA matrix."""
    if matrix.format == "coo":
        return getattr(matrix, "coords", None) or (matrix.row, matrix.col), matrix.data
    if matrix.format == "dia":
        data = matrix.data[:, : matrix.shape[1]]
        col = np.broadcast_to(np.arange(data.shape[1]), data.shape)
        row = col - matrix.offsets[:, None]
        inside = (row >= 0) & (row < matrix.shape[0])
        return (row[inside], col[inside]), data[inside]
    if matrix.format == "lil":
        row = np.repeat(np.arange(len(matrix.rows)), [len(columns) for columns in matrix.rows])
        col = np.fromiter(itertools.chain.from_iterable(matrix.rows), np.int64)
        return (row, col), np.fromiter(itertools.chain.from_iterable(matrix.data), matrix.dtype)
    if matrix.format == "dok":
        keys = np.array(list(matrix.keys()), np.int64).reshape(-1, 2)
        return (keys[:, 0], keys[:, 1]), np.fromiter(matrix.values(), matrix.dtype)
    raise TypeError(f"expected one of SciPy's sparse formats, got {matrix.format!r}.")
