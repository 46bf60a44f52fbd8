"""The `torch` backend: torch's own CSR kernels (MKL, cuSPARSE)."""

from __future__ import annotations

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, derived
from sparselayers.core.torch_compat import spend_sparse_notices
from sparselayers.ops.backends.base import Operands
from sparselayers.ops.backends.feature_major import FeatureMajorBackend
from sparselayers.ops.backends.unfolded import contiguous_as


class TorchBackend(FeatureMajorBackend):
    name = "torch"

    def why_missing(self, device: torch.device) -> str | None:
        return "torch has no CSR product on MPS." if device.type == "mps" else None

    def multiply(self, pattern: SparsityPattern, values: Tensor, dense: Tensor) -> Tensor:
        return torch.mm(_csr(pattern, values), dense)

    def sample(self, pattern: SparsityPattern, left: Tensor, right: Tensor) -> Tensor:
        mask = _csr(pattern, left.new_zeros(pattern.nnz))
        return torch.sparse.sampled_addmm(mask, left, right.t(), beta=0).values().clone()

    def product_dtype(self, operand: Tensor) -> torch.dtype:
        """cuSPARSE's SpMM sums 16 bits in float32, but has no bfloat16 before Ampere."""
        if operand.is_cuda and torch.cuda.get_device_capability(operand.device) >= (8, 0):
            return operand.dtype
        return super().product_dtype(operand)

    def _spmm(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        values, dense, bias = operands
        if dense.is_cpu:
            return super()._spmm(pattern, operands, batch_first)
        dtype, rows = self.product_dtype(values), pattern.shape[0]
        # cuSPARSE's fast algorithm takes only row-major operands, which repays copying them.
        operand = contiguous_as(dense.t() if batch_first else dense, dtype).detach()
        sums = operand.new_empty(rows, operand.shape[1])
        # The sums start from the bias, so that they are rounded once.
        sums.zero_() if bias is None else sums.copy_(bias.detach().unsqueeze(1))
        sums.addmm_(_csr(pattern, contiguous_as(values.detach(), dtype)), operand)
        return contiguous_as(sums.t() if batch_first else sums, values.dtype)


def _csr(pattern: SparsityPattern, values: Tensor) -> Tensor:
    spend_sparse_notices()
    crow, col = own = pattern.crow_indices, pattern.col_indices
    if col.is_cpu:  # MKL gets a copy that no user can write to. A GPU has no room for one.
        crow, col = derived(pattern, "torch", lambda: (own[0].clone(), own[1].clone()))
    return torch.sparse_csr_tensor(
        crow, col, values, pattern.shape, device=values.device, check_invariants=False
    )
