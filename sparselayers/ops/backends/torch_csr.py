"""The `torch` backend: torch's own CSR kernels (MKL, cuSPARSE)."""

from __future__ import annotations

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, derived
from sparselayers.ops.backends.feature_major import FeatureMajorBackend
from sparselayers.ops.backends.notices import spend_sparse_notices


class TorchBackend(FeatureMajorBackend):
    name = "torch"

    def multiply(self, pattern: SparsityPattern, values: Tensor, dense: Tensor) -> Tensor:
        return torch.mm(_csr(pattern, values), dense)

    def sample(self, pattern: SparsityPattern, left: Tensor, right: Tensor) -> Tensor:
        mask = _csr(pattern, left.new_zeros(pattern.nnz))
        return torch.sparse.sampled_addmm(mask, left, right.t(), beta=0).values().clone()


def _csr(pattern: SparsityPattern, values: Tensor) -> Tensor:
    spend_sparse_notices()
    # These kernels trust their indices, so they get a copy that no user can write to.
    crow, col = derived(
        pattern, "torch", lambda: (pattern.crow_indices.clone(), pattern.col_indices.clone())
    )
    return torch.sparse_csr_tensor(
        crow, col, values, pattern.shape, device=values.device, check_invariants=False
    )
