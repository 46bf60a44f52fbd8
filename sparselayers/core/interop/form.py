"""How a sparse tensor is laid out, apart from where its entries are."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sparselayers.core.torch_compat import stored_indices, stored_values
from sparselayers.core.validation import as_matrix_shape

BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
BY_COLUMNS = (torch.sparse_csc, torch.sparse_bsc)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
SPARSE_LAYOUTS = (torch.sparse_coo, *BY_ROWS, *BY_COLUMNS)


@dataclass(frozen=True)
class Form:
    """The form of a matrix, or of a 3-D batch whose pattern is its matrices stacked by rows."""

    layout: torch.layout
    shape: tuple[int, ...]
    block: tuple[int, int] = (1, 1)
    index_dtype: torch.dtype = torch.int64

    @property
    def count(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    @property
    def stacked_shape(self) -> tuple[int, int]:
        return as_matrix_shape((self.count * self.shape[-2], self.shape[-1]))

    @property
    def grid(self) -> tuple[int, int]:
        """The number of blocks along the compressed dimension, and along the other."""
        rows, cols = self.shape[-2] // self.block[0], self.shape[-1] // self.block[1]
        return (cols, rows) if self.layout in BY_COLUMNS else (rows, cols)


def parts_of(tensor: Tensor) -> tuple[Form, tuple[Tensor, ...], Tensor]:
    """A sparse tensor's form, indices and values as they are stored: unchecked and detached."""
    if tensor.dense_dim():
        raise ValueError(
            f"expected a tensor that is sparse in every dimension, got a hybrid one with "
            f"{tensor.dense_dim()} dense of {tensor.dim()}. Make it with x.to_dense().to_sparse()."
        )
    tensor, shape = tensor.detach(), tuple(tensor.shape)
    if tensor.layout == torch.sparse_coo:
        return Form(tensor.layout, shape), (stored_indices(tensor),), stored_values(tensor)
    if tensor.layout in BY_ROWS:
        indices = (tensor.crow_indices(), tensor.col_indices())
    else:
        indices = (tensor.ccol_indices(), tensor.row_indices())
    values = tensor.values()
    block = (values.shape[-2], values.shape[-1]) if tensor.layout in BLOCKED else (1, 1)
    return Form(tensor.layout, shape, block, indices[0].dtype), indices, values
