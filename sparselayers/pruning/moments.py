"""Second moments of a layer's inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_TILE = 384


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Keep the caller's autocast away from sums and factorisations."""
    if not torch.amp.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


class Moments:
    """XᵀX over all rows X that were added, or without `full` only its diagonal."""

    def __init__(self, features: int, full: bool, like: Tensor) -> None:
        dtype = torch.promote_types(like.dtype, torch.float32)
        self._sums = like.new_zeros((features, features) if full else features, dtype=dtype)
        self._made: dict[object, Tensor] = {}

    def add(self, rows: Tensor) -> None:
        rows = rows.to(self._sums)
        if self._sums.dim() == 1:
            self._sums += rows.square().sum(0)
            return
        with full_precision(rows.device):
            # The matrix is symmetric, so the tiles below the diagonal are not computed.
            for start in range(0, rows.shape[1], _TILE):
                strip = slice(start, start + _TILE)
                self._sums[strip, start:].addmm_(rows[:, strip].t(), rows[:, start:])

    def squared_norms(self) -> Tensor:
        return self._sums if self._sums.dim() == 1 else self._sums.diagonal()

    def hessian(self) -> Tensor:
        return self._sums.triu().add_(self._sums.triu(1).t())

    def of_hessian(self, make: Callable[[Tensor], Tensor]) -> Tensor:
        """`make(hessian)`, computed once for all the layers that have this input."""
        if make not in self._made:
            self._made[make] = make(self.hessian())
        return self._made[make]
