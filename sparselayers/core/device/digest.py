"""A checksum of indices that their device computes and compares without the host."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def digest_of(crow: Tensor, col: Tensor, dtype: torch.dtype) -> Tensor:
    """About 2√n numbers: each tensor is folded into a square, whose columns are summed.

    It takes one pass and no large temporary. Only changes that cancel within a column escape it.
    """
    parts = []
    for indices in (crow.to(dtype), col.to(dtype)):
        # Odd, so that the rows of an N:M or block pattern do not line up with the square's.
        width = math.isqrt(indices.numel()) | 1
        whole = indices.numel() // width * width
        parts += [indices[:whole].reshape(-1, width).sum(0, dtype=dtype), indices[whole:]]
    return torch.cat(parts)
