"""The `dense` backend: scatter the values into a temporary matrix, then use GEMM."""

from __future__ import annotations

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, derived, verify
from sparselayers.core.positions import positions_of
from sparselayers.ops.backends import native
from sparselayers.ops.backends.base import Backend

# It allocates the whole matrix, so it is timed only up to this many elements per entry.
_MAX_GROWTH = 100


class DenseBackend(Backend):
    name = "dense"

    def is_worth_timing(self, pattern: SparsityPattern, blocks: int) -> bool:
        return pattern.shape[0] * pattern.shape[1] * blocks <= _MAX_GROWTH * pattern.nnz

    def spmm(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        bias: Tensor | None,
        batch_first: bool,
    ) -> Tensor:
        weight = _scatter(pattern, values)
        if batch_first:
            return torch.nn.functional.linear(dense, weight, bias)
        return weight @ dense if bias is None else torch.addmm(bias.unsqueeze(1), weight, dense)

    def spmm_t(
        self, pattern: SparsityPattern, values: Tensor, dense: Tensor, batch_first: bool
    ) -> Tensor:
        weight = _scatter(pattern, values)
        return dense @ weight if batch_first else weight.t() @ dense

    def sddmm(
        self, pattern: SparsityPattern, left: Tensor, right: Tensor, batch_first: bool
    ) -> Tensor:
        product = left.t() @ right if batch_first else left @ right.t()
        if native.can_copy(pattern):
            return native.gather(pattern, product)
        return product.view(-1).index_select(0, _positions(pattern))


def _scatter(pattern: SparsityPattern, values: Tensor) -> Tensor:
    if native.can_copy(pattern):
        return native.scatter(pattern, values)
    weight = values.new_zeros(pattern.shape)
    weight.view(-1).index_copy_(0, _positions(pattern), values)
    return weight


def _positions(pattern: SparsityPattern) -> Tensor:
    verify(pattern, thorough=pattern.device.type == "cpu")
    return derived(pattern, "positions", lambda: positions_of(pattern))
