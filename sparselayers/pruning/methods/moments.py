"""Second moments of a layer's inputs."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_TILE = 384
_ROUNDING = 1e-5  # the share of a sum of squares below which its centred form is noise


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Keep the caller's autocast away from sums and factorisations."""
    if not torch.amp.is_autocast_available(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


class Moments:
    """XᵀX over all rows X that were added, or without `full` only its diagonal.

    The full sums are taken about the first rows' mean. Otherwise rounding would swamp the
    variance of an input that is nearly constant, and the centred Hessian would not be definite.
    """

    # EᵀX, where E is the output error that the layers pruned earlier cause.
    cross_term: Tensor | None = None
    _order: Tensor | None = None
    _is_centred = False

    def __init__(self, features: int, full: bool, like: Tensor) -> None:
        dtype = torch.promote_types(like.dtype, torch.float32)
        self._sums = like.new_zeros((features, features) if full else features, dtype=dtype)
        self._cache: dict[object, Any] = {}
        # The offset is the sum of the rows less the origin.
        self._origin, self._offset = like.new_zeros(2, features, dtype=dtype)
        self.count = 0

    @property
    def mean(self) -> Tensor:
        return self._origin + self._offset / self.count

    def add(self, rows: Tensor) -> None:
        rows = rows.to(self._sums)
        if self._sums.dim() == 2 and len(rows):
            self._origin = self._origin if self.count else rows.mean(0)
            rows = rows - self._origin
        self._offset += rows.sum(0)
        self.count += len(rows)
        if self._sums.dim() == 1:
            self._sums += rows.square().sum(0)
            return
        with full_precision(rows.device):
            # The matrix is symmetric, so the tiles below the diagonal are not computed.
            for start in range(0, rows.shape[1], _TILE):
                strip = slice(start, start + _TILE)
                self._sums[strip, start:].addmm_(rows[:, strip].t(), rows[:, start:])

    def arranged(self, order: Tensor | None = None, is_centred: bool = False) -> Moments:
        """The same sums, seen with the features in `order`, or about their mean."""
        view = copy.copy(self)
        view._order, view._is_centred = order, is_centred
        return view

    def squared_norms(self) -> Tensor:
        norms = self._sums if self._sums.dim() == 1 else self._sums.diagonal()
        whole = norms + self._origin * (2 * self._offset + self.count * self._origin)
        if self._is_centred:
            norms = norms - self._offset * (self._offset / self.count)
        norms = torch.maximum(norms, _ROUNDING * whole) if self._is_centred else whole
        return norms if self._order is None else norms[self._order]

    def hessian(self) -> Tensor:
        hessian = self._sums.triu().add_(self._sums.triu(1).t())
        hessian.addr_(self._offset, self._offset / self.count, alpha=-1)
        if not self._is_centred:
            hessian.addr_(self.mean, self.mean, alpha=self.count)
        if self._order is not None:
            hessian = hessian.index_select(0, self._order).index_select(1, self._order)
        hessian.diagonal().copy_(self.squared_norms())
        return hessian

    def of_hessian(self, make: Callable[..., Any], *options: Any) -> Any:
        """`make(hessian, *options)`, computed once for all the layers that have this input."""
        key = (make, options, self._is_centred, self._order is None)
        if key not in self._cache:
            self._cache[key] = make(self.hessian(), *options)
        return self._cache[key]
