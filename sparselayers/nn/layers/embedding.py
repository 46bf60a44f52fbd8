"""SparseEmbedding and SparseEmbeddingBag: tables that store only the entries of a pattern."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparselayers.core.layouts import as_sparse
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import even_pattern
from sparselayers.core.validation import as_size, nnz_for
from sparselayers.functional.embedding import as_padding_idx, check_mode, embedding, embedding_bag
from sparselayers.nn.conversion.kinds import Kind, register_kind
from sparselayers.nn.layers.layer import SparseLayer
from sparselayers.nn.slot import Slot

_Table = TypeVar("_Table", bound="SparseTable")
_LOOKUPS: dict[Any, Any] = {F.embedding: embedding, F.embedding_bag: embedding_bag}


def _why_unsupported(max_norm: float | None, scale_grad_by_freq: bool) -> str | None:
    """Which of these options of a stock embedding a sparse table does not offer."""
    if max_norm is not None:
        return f"a sparse table does not support max_norm, which is {max_norm}"
    return "a sparse table does not support scale_grad_by_freq" if scale_grad_by_freq else None


class SparseTable(SparseLayer):
    """What the two embeddings share."""

    _sizes = ("num_embeddings", "embedding_dim")
    _draw = staticmethod(even_pattern)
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
        shape = as_size("num_embeddings", num_embeddings), as_size("embedding_dim", embedding_dim)
        padding_idx = as_padding_idx(padding_idx, shape[0])
        if pattern is None and nnz_for(shape[0] * shape[1], sparsity) < shape[0] and sparsity < 1:
            sparsity = 1 - 1 / max(shape[1], 1)  # an empty row could never learn
        super().__init__(shape, sparsity, pattern, device, dtype)
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = padding_idx
        self.sparse_grad = sparse_grad
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw values from N(0, 1) as nn.Embedding does, with zeros in the padding row."""
        self._reset_pattern("weight")
        nn.init.normal_(self.values)
        if self.padding_idx is not None and not self.values.is_meta:
            start, end = self.crow_indices[self.padding_idx : self.padding_idx + 2].tolist()
            with torch.no_grad():
                self.values[start:end] = 0

    @classmethod
    def from_sparse(cls: type[_Table], matrix: Any, **options: Any) -> _Table:
        """Copy a (num_embeddings, embedding_dim) sparse matrix. `options` go to the constructor."""
        table = as_sparse(matrix)
        return cls._holding(table.shape, table, options)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self._options, "sparse_grad")}

    def extra_repr(self) -> str:
        options = self._settings()
        shown = [f"{k}={v!r}" for k, v in options.items() if v is not None and v is not False]
        sizes = f"{self.num_embeddings}, {self.embedding_dim}"
        return ", ".join([sizes, *shown, super().extra_repr()])

    def _sparse_form(self, name: str, function: Any) -> Callable[..., Tensor] | None:
        if function not in _LOOKUPS:
            return super()._sparse_form(name, function)

        def look_up(input: Tensor, *arguments: Any, **options: Any) -> Tensor:
            options = inspect.signature(function).bind(input, None, *arguments, **options).arguments
            rescaling = options.pop("max_norm", None), options.pop("scale_grad_by_freq", False)
            if reason := _why_unsupported(*rescaling):
                raise ValueError(f"{reason}.")
            sparse_grad = options.pop("sparse", False) or self.sparse_grad
            options = {
                key: options[key] for key in options.keys() - {"input", "weight", "norm_type"}
            }
            return _LOOKUPS[function](input, self._matrix(), sparse_grad=sparse_grad, **options)

        return look_up


class SparseEmbedding(SparseTable):
    """nn.Embedding whose table is itself sparse. A lookup gives dense rows.

    Args:
        num_embeddings, embedding_dim, padding_idx, device, dtype: As in nn.Embedding.
        sparsity: The share that a random pattern leaves out. Rows keep even shares, of one or more.
        sparse_grad: Make `values.grad` a sparse tensor over the rows that were looked up.
        pattern: The positions to keep instead, of shape (num_embeddings, embedding_dim).

    >>> sl.SparseEmbedding(100, 16, sparsity=0.75)(torch.tensor([3, 7])).shape
    torch.Size([2, 16])
    """

    _options = ("padding_idx",)

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self._matrix(), self.padding_idx, sparse_grad=self.sparse_grad)


class SparseEmbeddingBag(SparseTable):
    """nn.EmbeddingBag whose table is itself sparse, in the modes "sum" and "mean".

    `sparsity`, `sparse_grad` and `pattern` are as in SparseEmbedding, and the rest as in torch.

    >>> sl.SparseEmbeddingBag(100, 16, mode="sum")(torch.tensor([[3, 7, 9]])).shape
    torch.Size([1, 16])
    """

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
        options: Any = {"sparse_grad": sparse_grad, "device": device, "dtype": dtype}
        sizes = num_embeddings, embedding_dim
        super().__init__(*sizes, padding_idx, sparsity=sparsity, pattern=pattern, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        options: Any = self._settings() | {"per_sample_weights": per_sample_weights}
        return embedding_bag(input, self._matrix(), offsets, **options)


@register_kind
class EmbeddingKind(Kind):
    name, rule_type, is_table = "embedding", "Embedding", True
    layer: ClassVar[type[SparseTable]] = SparseEmbedding
    stock: ClassVar[type[nn.Module]] = nn.Embedding

    def why_not(self, module: Any) -> str | None:
        if "mode" in self.layer._options and module.mode not in ("sum", "mean"):
            return f"a sparse table supports the modes 'sum' and 'mean', not {module.mode!r}"
        return _why_unsupported(module.max_norm, module.scale_grad_by_freq)

    def settings(self, module: Any) -> dict[str, Any]:
        sizes = dict(zip(self.layer._sizes, Slot(module).layout.shape, strict=True))
        options = {name: getattr(module, name) for name in self.layer._options}
        return {**sizes, **options, "sparse_grad": self.has_sparse_grad(module)}

    def has_sparse_grad(self, module: Any) -> bool:
        return bool(module.sparse_grad if isinstance(module, SparseTable) else module.sparse)

    def blank(self, module: Any) -> nn.Module:
        settings = self.settings(module)
        return self.stock(sparse=settings.pop("sparse_grad"), **settings)

    def to_sparse(self, attributes: dict[str, Any]) -> None:
        attributes["sparse_grad"] = attributes["sparse"]

    def to_stock(self, attributes: dict[str, Any]) -> None:
        attributes["sparse"] = attributes.pop("sparse_grad")
        attributes.update(max_norm=None, scale_grad_by_freq=False)
        attributes.setdefault("norm_type", 2.0)


@register_kind
class EmbeddingBagKind(EmbeddingKind):
    name, rule_type = "embedding_bag", "EmbeddingBag"
    layer, stock = SparseEmbeddingBag, nn.EmbeddingBag
