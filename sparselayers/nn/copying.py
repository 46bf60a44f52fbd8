"""Make a layer that holds a copy of a sparse matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from sparselayers.core.matrix import SparseMatrix
from sparselayers.nn.base import SparseLayer

_Layer = TypeVar("_Layer", bound=SparseLayer)


def layer_of(
    build: Callable[..., _Layer],
    sizes: tuple[int, ...],
    matrix: SparseMatrix,
    options: dict[str, Any],
) -> _Layer:
    """`build(*sizes, **options)`, on the matrix's device and of its dtype unless they say else."""
    for name in ("sparsity", "pattern"):
        if name in options:
            raise TypeError(f"from_sparse takes no {name}: the matrix decides it.")
    options = dict(options)
    if options.get("device") is None:
        options["device"] = matrix.device
    if options.get("dtype") is None and (matrix.dtype.is_floating_point or matrix.dtype.is_complex):
        options["dtype"] = matrix.dtype
    with torch.random.fork_rng(devices=[]):  # a copy should not use up random numbers
        layer = build(*sizes, pattern=matrix.pattern, **options)
    with torch.no_grad():
        layer.values.copy_(matrix.values)
    return layer
