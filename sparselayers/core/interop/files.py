"""Read a pattern from a Matrix Market file, a SciPy .npz file or a CSV edge list."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import torch

from sparselayers.core.interop.scipy_arrays import unpack_scipy
from sparselayers.core.pattern import SparsityPattern


def load_pattern(path: Path, shape: tuple[int, int]) -> SparsityPattern:
    """The positions that the file stores, whatever their values. Nothing is unpickled."""
    import scipy.io  # slow to import, and most programs never need it
    import scipy.sparse

    name = path.name.lower()
    if not name.endswith((".mtx", ".mtx.gz", ".npz", ".csv")):
        raise ValueError("expected a name that ends in .mtx, .mtx.gz, .npz or .csv.")
    if not path.is_file():
        raise ValueError("there is no such file.")
    with torch.device("cpu"):
        if name.endswith(".csv"):
            return SparsityPattern.from_edges(*_edges(path, shape), shape=shape)
        # Matrix Market's header is read first, since the reader allocates what it announces.
        matrix = scipy.sparse.load_npz(path) if name.endswith(".npz") else None
        if (found := scipy.io.mminfo(path)[:2] if matrix is None else matrix.shape) != shape:
            raise ValueError(f"expected a matrix of shape {shape}, got {tuple(map(int, found))}.")
        matrix = scipy.sparse.coo_array(scipy.io.mmread(path)) if matrix is None else matrix
        return unpack_scipy(matrix)[0]


def _edges(path: Path, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The first two fields of each line. The first line may be a header."""
    text = path.read_text(encoding="utf-8-sig")
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
    # pandas and R begin each line with its number, in a column that has no name.
    first = int(bool(lines and re.match(r'("")?[,;\t]', lines[0])))
    has_header = first or (lines and re.match(r' *"?[^\W\d].*[,;\t] *"?[^\W\d]', lines[0]))
    lines = lines[1:] if has_header else lines
    if not lines:
        raise ValueError("expected lines of `row,column`, got none.")
    comma = next((each for each in lines[0].strip() if each in ",;\t"), ",")
    # The first two fields of a whole matrix, or of a (2, edges) index, would pass for edges.
    if (width := lines[0].count(comma) + 1 - first) > 3 and (len(lines), width) in (
        shape,
        (2, width),
    ):
        raise ValueError(f"expected a line for each entry, got a {len(lines)} x {width} matrix.")
    edges = np.loadtxt(lines, delimiter=comma, quotechar='"', usecols=(first, first + 1), ndmin=2)
    if len(wrong := edges[~(np.abs(edges) < 2**53) | (edges != edges.round())]):
        raise ValueError(f"expected whole numbers as indices, got {wrong[0]}.")
    return edges[:, 0].astype(np.int64), edges[:, 1].astype(np.int64)
