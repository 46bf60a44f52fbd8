"""The `torch` backend: torch's own CSR kernels (MKL, cuSPARSE)."""

from __future__ import annotations

import torch
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, derived
from sparselayers.core.torch_compat import spend_sparse_notices
from sparselayers.ops.backends.base import Operands
from sparselayers.ops.backends.feature_major import FeatureMajorBackend


class TorchBackend(FeatureMajorBackend):
    name = "torch"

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

    def _operand(self, dense: Tensor, batch_first: bool) -> Tensor:
        if dense.is_cpu:
            return super()._operand(dense, batch_first)
        return _either_major(dense, torch.promote_types(dense.dtype, torch.float32), batch_first)

    def _spmm(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        values, dense, bias = operands
        if dense.is_cpu:
            return super()._spmm(pattern, operands, batch_first)
        dtype, rows = self.product_dtype(values), pattern.shape[0]
        operand = _either_major(dense, dtype, batch_first)
        width = operand.shape[1]
        result = operand.new_empty((width, rows) if batch_first else (rows, width))
        sums = result.t() if batch_first else result
        # The sums start from the bias, so that they are rounded once.
        sums.zero_() if bias is None else sums.copy_(bias.detach().unsqueeze(1))
        sums.addmm_(_csr(pattern, values.detach().to(dtype).contiguous()), operand)
        return result.to(values.dtype)


def _either_major(dense: Tensor, dtype: torch.dtype, batch_first: bool) -> Tensor:
    """Of shape (features, width). cuSPARSE reads rows or columns, so no transpose is copied."""
    dense = dense.detach().to(dtype)
    dense = dense if dense.t().is_contiguous() else dense.contiguous()
    return dense.t() if batch_first else dense


def _csr(pattern: SparsityPattern, values: Tensor) -> Tensor:
    spend_sparse_notices()
    crow, col = own = pattern.crow_indices, pattern.col_indices
    if col.is_cpu:  # MKL gets a copy that no user can write to. A GPU has no room for one.
        crow, col = derived(pattern, "torch", lambda: (own[0].clone(), own[1].clone()))
    return torch.sparse_csr_tensor(
        crow, col, values, pattern.shape, device=values.device, check_invariants=False
    )
