"""Read the weights of stock modules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.indexing import indices_of
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.positions import pattern_at
from sparselayers.core.ranking import keep_largest
from sparselayers.core.validation import nnz_for


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' Conv1D, a linear layer whose weight is (in, out)."""
    return any(map(is_conv1d_class, type(module).__mro__))


def is_conv1d_class(cls: type) -> bool:
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def effective_weight(module: nn.Module) -> Tensor:
    """The weight that the next forward would use. It requires grad if it is being trained."""
    stock: Any = module
    with torch.enable_grad():
        # torch.nn.utils.prune refreshes `weight` only when the module is called.
        is_masked = hasattr(stock, "weight_orig") and hasattr(stock, "weight_mask")
        weight: Tensor = stock.weight_orig * stock.weight_mask if is_masked else stock.weight
    return weight


def sparse_of_dense(weight: Tensor, sparsity: float | None) -> SparseMatrix:
    """A copy of a 2-D weight's largest entries, or with `sparsity` None of its non-zeros."""
    if weight.is_meta:
        raise ValueError("expected a weight that holds data, got one on device meta.")
    flat = weight.detach().reshape(-1)
    if sparsity is None:
        positions = flat.nonzero().squeeze(1)
    else:
        positions = indices_of(keep_largest(flat.abs(), nnz_for(flat.numel(), sparsity)))
    return SparseMatrix(pattern_at(positions, (weight.shape[0], weight.shape[1])), flat[positions])
