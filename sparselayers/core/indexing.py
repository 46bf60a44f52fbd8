"""Index arithmetic. On the CPU it goes through NumPy, which is several times faster than torch."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def indices_of(mask: Tensor, count: int | None = None) -> Tensor:
    """Where a 1-D mask is true. A device that is told the `count` is not waited for, except MPS."""
    if mask.is_cpu:
        return torch.from_numpy(np.flatnonzero(mask.numpy()))
    is_static = count is not None and not mask.is_mps
    return (mask.nonzero_static(size=count or 0) if is_static else mask.nonzero()).squeeze(1)


def quotients(indices: Tensor, divisor: int) -> Tensor:
    return torch.from_numpy(indices.numpy() // divisor) if indices.is_cpu else indices // divisor


def repeated(values: Tensor, counts: Tensor, total: int) -> Tensor:
    if values.is_cpu:
        return torch.from_numpy(values.numpy().repeat(counts.numpy()))
    return values.repeat_interleave(counts, output_size=total)


def count_below(rising: Tensor, bounds: Tensor) -> Tensor:
    """For each bound, how many of `rising` are smaller."""
    if rising.is_cpu:
        return torch.from_numpy(rising.numpy().searchsorted(bounds.numpy()))
    return torch.searchsorted(rising, bounds)


def distinct(indices: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The numbers that occur among `indices` below `limit`, rising, and each index's place."""
    if not indices.is_cpu or limit > 100 * len(indices):  # sorting then beats a table of marks
        return torch.unique(indices.long(), return_inverse=True)
    wide, marks = indices.numpy().astype(np.intp), np.zeros(limit, bool)
    marks[wide] = True
    marked, places = np.flatnonzero(marks), np.empty(limit, indices.numpy().dtype)
    places[marked] = np.arange(len(marked))
    return torch.from_numpy(marked), torch.from_numpy(places.take(wide))


def exceeds(scores: Tensor, threshold: float) -> Tensor:
    return torch.from_numpy(scores.numpy() > threshold) if scores.is_cpu else scores > threshold


def widened(tensor: Tensor) -> Tensor:
    """In at least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def spread(starts: Tensor, lengths: Tensor, places: Tensor, count: int | None) -> Tensor:
    """The ranges one after another, each at its place. `count` is their whole length, if known."""
    shifts = (starts - places).repeat_interleave(lengths, output_size=count)
    return shifts + torch.arange(shifts.shape[0], device=shifts.device)
