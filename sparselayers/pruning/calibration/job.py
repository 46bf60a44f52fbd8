"""One layer to prune, and its weight as the methods need it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.nn.linear import SparseLinear
from sparselayers.nn.stock import effective_weight, is_conv1d
from sparselayers.pruning.entries import count_of, entries_of


@dataclass(frozen=True)
class Job:
    """Leave `nnz` weights in `module`, in the structure that `kind`, `n` and `m` describe."""

    name: str
    module: nn.Module
    method: str
    nnz: int
    kind: str = "unstructured"
    n: int = 1
    m: int = 1


def stored_weight(module: nn.Module) -> Tensor:
    """A sparse layer's values, or a stock layer's weight as (out, in)."""
    if isinstance(module, SparseLinear):
        return module.values.detach()
    weight = effective_weight(module).detach()
    return weight.t() if is_conv1d(module) else weight


def weight_and_presence(job: Job) -> tuple[Tensor, Tensor]:
    """The (out, in) weight in at least single precision, and which entries may be kept."""
    entries = entries_of(job.module)
    values = entries.values.to(torch.promote_types(entries.values.dtype, torch.float32))
    if entries.pattern is None:
        # Zeros stay zeros, unless the count or a structure may need their positions.
        weight = values.view(entries.shape)
        present = weight != 0
        is_enough = job.kind == "unstructured" and present.sum() >= job.nnz
        return weight, present if is_enough else torch.ones_like(present)
    weight, positions = values.new_zeros(entries.shape), entries.positions()
    present = torch.zeros_like(weight, dtype=torch.bool)
    weight.view(-1)[positions] = values
    present.view(-1)[positions] = True
    return weight, present


def check_job(job: Job) -> None:
    if job.method not in ("wanda", "sparsegpt"):
        raise ValueError(f"expected the method 'wanda' or 'sparsegpt', got {job.method!r}.")
    module: Any = job.module
    if not isinstance(module, nn.Linear | SparseLinear) and not is_conv1d(module):
        raise TypeError(
            f"{job.method} prunes linear layers, but {job.name!r} is a {type(module).__name__}. "
            "Use `method: magnitude` for it."
        )
    weight = stored_weight(module)
    if weight.is_meta or not weight.is_floating_point():
        raise ValueError(
            f"{job.method} needs real floating-point weights, but {job.name!r} has "
            f"{weight.dtype} on device {weight.device}."
        )
    if not weight.isfinite().all():
        raise ValueError(f"expected finite weights, but {job.name!r} holds NaN or infinity.")
    if not 0 <= job.nnz <= (count := count_of(module)):
        raise ValueError(f"expected to keep 0 to {count} weights of {job.name!r}, got {job.nnz}.")
