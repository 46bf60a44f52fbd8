"""SparseEmbedding and SparseEmbeddingBag: tables that store only the entries of a pattern."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from sparselayers.core.layouts import as_sparse
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.validation import as_matrix_shape, as_size, nnz_for
from sparselayers.functional.embedding import as_padding_idx, check_mode, embedding, embedding_bag
from sparselayers.functional.linear import linear_of
from sparselayers.nn.base import SparseLayer
from sparselayers.nn.copying import layer_of
from sparselayers.nn.embedding_pattern import even_pattern
from sparselayers.nn.stock import effective_weight, sparse_of_dense

_Table = TypeVar("_Table", bound="SparseTable")


def why_unsupported(
    max_norm: float | None = None, scale_grad_by_freq: bool = False, mode: str = "sum"
) -> str | None:
    """Which of these options of a stock embedding a sparse table does not offer."""
    if max_norm is not None:
        return f"a sparse table does not support max_norm, which is {max_norm}"
    if scale_grad_by_freq:
        return "a sparse table does not support scale_grad_by_freq"
    if mode not in ("sum", "mean"):
        return f"a sparse table supports the modes 'sum' and 'mean', not {mode!r}"
    return None


def _require_supported(*options: Any) -> None:
    if reason := why_unsupported(*options):
        raise ValueError(f"{reason}.")


class SparseTable(SparseLayer):
    """What the two embeddings share."""

    _stock: ClassVar[type[nn.Module]]
    _options: ClassVar[tuple[str, ...]]  # the attributes that the stock module has too
    sparse_grad: bool = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparsity: float = 0.9,
        sparse_grad: bool = False,
        pattern: SparsityPattern | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = as_matrix_shape(
            (as_size("num_embeddings", num_embeddings), as_size("embedding_dim", embedding_dim))
        )
        padding_idx = as_padding_idx(padding_idx, shape[0])
        if pattern is None and not torch.empty(0, device=device).is_meta:
            pattern = even_pattern(shape, nnz_for(shape[0] * shape[1], sparsity))
        super().__init__(shape, sparsity, pattern, device, dtype)
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = padding_idx
        self.sparse_grad = sparse_grad
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw values from N(0, 1) as nn.Embedding does, with zeros in the padding row."""
        if self._indices_are_unset():
            self._install(even_pattern(self._shape, self.nnz).to(self.col_indices.device))
        super().reset_parameters()
        nn.init.normal_(self.values)
        if self.padding_idx is not None and not self.values.is_meta:
            start, end = self.crow_indices[self.padding_idx : self.padding_idx + 2].tolist()
            with torch.no_grad():
                self.values[start:end] = 0

    @classmethod
    def from_dense(cls: type[_Table], source: nn.Module, sparsity: float | None = None) -> _Table:
        """Copy the stock module's largest weights, or with None its non-zeros, and its options."""
        if not isinstance(source, cls._stock):
            raise TypeError(f"expected an nn.{cls._stock.__name__}, got {type(source).__name__}.")
        stock: Any = source
        _require_supported(stock.max_norm, stock.scale_grad_by_freq, getattr(stock, "mode", "sum"))
        weight = effective_weight(source)
        options = {name: getattr(stock, name) for name in cls._options}
        matrix = sparse_of_dense(weight, sparsity)
        layer = cls.from_sparse(matrix, sparse_grad=stock.sparse, **options)
        layer.values.requires_grad_(weight.requires_grad)
        return layer.train(source.training)

    @classmethod
    def from_sparse(cls: type[_Table], matrix: Any, **options: Any) -> _Table:
        """Copy a (num_embeddings, embedding_dim) sparse matrix. `options` go to the constructor."""
        table = as_sparse(matrix)
        return layer_of(cls, table.shape, table, options)

    def to_module(self) -> nn.Module:
        """A copy as the stock module, which has `sparse=True` if this has `sparse_grad`."""
        options = {name: getattr(self, name) for name in self._options}
        module = self._stock(*self._shape, sparse=self.sparse_grad, device="meta", **options)
        module.weight = nn.Parameter(self.to_dense().detach(), self.values.requires_grad)
        return module.train(self.training)

    def extra_repr(self) -> str:
        names = (*self._options, "sparse_grad")
        options = {name: getattr(self, name) for name in names}
        shown = [f"{k}={v!r}" for k, v in options.items() if v is not None and v is not False]
        sizes = f"{self.num_embeddings}, {self.embedding_dim}"
        return ", ".join([sizes, *shown, f"nnz={self.nnz}", f"sparsity={self.sparsity:.4g}"])

    def _stand_in_for(self, function: Callable[..., Any]) -> Callable[..., Tensor] | None:
        products: dict[Any, Callable[..., Tensor]] = {
            nn.functional.embedding: self._as_stock_embedding,
            nn.functional.embedding_bag: self._as_stock_bag,
            nn.functional.linear: self._as_tied_head,
        }
        return products.get(function)

    def _as_stock_embedding(
        self,
        input: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        _require_supported(max_norm, scale_grad_by_freq)
        return embedding(input, self._matrix(), padding_idx, sparse_grad=sparse or self.sparse_grad)

    def _as_stock_bag(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        **options: Any,
    ) -> Tensor:
        _require_supported(max_norm, scale_grad_by_freq)
        sparse_grad = sparse or self.sparse_grad
        return embedding_bag(input, self._matrix(), offsets, sparse_grad=sparse_grad, **options)

    def _as_tied_head(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_of(input, self.pattern, self.values, bias, None, self._backend)


class SparseEmbedding(SparseTable):
    """nn.Embedding whose table is itself sparse. A lookup gives dense rows.

    The pattern is `pattern`, or else random at `sparsity` with an even share for every row.
    With `sparse_grad`, `values.grad` is a sparse tensor over the rows that were looked up.
    """

    _stock = nn.Embedding
    _options = ("padding_idx",)

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self._matrix(), self.padding_idx, sparse_grad=self.sparse_grad)


class SparseEmbeddingBag(SparseTable):
    """nn.EmbeddingBag whose table is itself sparse, in the modes "sum" and "mean"."""

    _stock = nn.EmbeddingBag
    _options = ("mode", "padding_idx", "include_last_offset")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        sparsity: float = 0.9,
        sparse_grad: bool = False,
        pattern: SparsityPattern | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_mode(mode)
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            sparsity=sparsity,
            sparse_grad=sparse_grad,
            pattern=pattern,
            device=device,
            dtype=dtype,
        )
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        return embedding_bag(
            input,
            self._matrix(),
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
            sparse_grad=self.sparse_grad,
        )
