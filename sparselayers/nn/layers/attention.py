"""SparseMultiheadAttention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.interop.stacking import unstacked
from sparselayers.core.pattern import SparsityPattern, stand_in
from sparselayers.core.torch_compat import is_exporting
from sparselayers.functional.multi_head import Attention
from sparselayers.nn.conversion.kinds import Kind, register_kind
from sparselayers.nn.formats.weight import Layout
from sparselayers.nn.layers.layer import CompositeLayer, Patterns

_PACKED, _SEPARATE = "in_proj_weight", ("q_proj_weight", "k_proj_weight", "v_proj_weight")


class SparseMultiheadAttention(CompositeLayer):
    """nn.MultiheadAttention with a sparse input projection, and a SparseLinear as `out_proj`.

    It takes the stock module's arguments. `pattern` may give some of the weights a pattern, in a
    dict by their names. The others are random at `sparsity`.

    >>> x = torch.randn(5, 2, 32)
    >>> sl.SparseMultiheadAttention(32, 4, sparsity=0.75)(x, x, x)[0].shape
    torch.Size([5, 2, 32])
    """

    _from_pattern: Sequence[SparsityPattern] = ()  # the packed weight's parts, for compiled code

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparsity: float = 0.9,
        pattern: Patterns = None,
    ) -> None:
        options = (dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first)
        stock = nn.MultiheadAttention(embed_dim, num_heads, *options, device="meta")
        self._start_as(stock, sparsity, pattern, device, dtype)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | SparsityPattern | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Any]:
        """As the stock module's, but `attn_mask` may also be a pattern of the pairs that attend.

        Only their scores are then computed, and the weights come as a SparseMatrix.
        """
        attention = Attention(
            (self.embed_dim, self.kdim, self.vdim),
            self._stored(AttentionKind.weight_names(self)[0]).dtype,
            self.num_heads,
            self.batch_first,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout if self.training else 0.0,
            key_padding_mask,
            need_weights,
            attn_mask,
            average_attn_weights,
            is_causal,
        )
        return attention((query, key, value), self._project, self.out_proj)

    def reset_parameters(self) -> None:
        """Draw values as torch does, but larger by as much as a row has fewer inputs."""
        for name in AttentionKind.weight_names(self):
            if name in self._sparse_weights:
                rows, cols = self._sparse_weights[name].layout.shape
                bound = self._reset_pattern(name) * math.sqrt(6 * cols / (rows + cols))
                nn.init.uniform_(self._stored(name), -bound, bound)
            else:
                nn.init.xavier_uniform_(self._stored(name))
        self.out_proj.reset_parameters()
        for bias in (self.in_proj_bias, self.out_proj.bias):
            if bias is not None:
                nn.init.zeros_(bias)
        for bias in (self.bias_k, self.bias_v):
            if bias is not None:
                nn.init.xavier_normal_(bias)

    _reset_parameters = reset_parameters  # the stock module's name for it

    def extra_repr(self) -> str:
        sizes = f"embed_dim={self.embed_dim}, num_heads={self.num_heads}"
        return f"{sizes}, {super().extra_repr()}"

    def _project(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        bias, names = self.in_proj_bias, AttentionKind.weight_names(self)
        if len(names) == 1 and inputs[0] is inputs[1] and inputs[1] is inputs[2]:
            return self._product(_PACKED, inputs[0], bias).chunk(3, -1)
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        if len(names) == 3:
            return [self._product(names[at], inputs[at], biases[at]) for at in range(3)]
        weight = self._sparse_weights.get(_PACKED)
        if weight is None or self._has_parts(weight.pattern_in(self)):
            return [self._product(_PACKED, inputs[at], biases[at], at) for at in range(3)]
        # Traced indices do not tell where a part's values lie, so each input meets the whole.
        query = self._product(_PACKED, inputs[0], bias)
        key = query if inputs[1] is inputs[0] else self._product(_PACKED, inputs[1], bias)
        value = key if inputs[2] is inputs[1] else self._product(_PACKED, inputs[2], bias)
        return [each.chunk(3, -1)[at] for at, each in enumerate((query, key, value))]

    def _has_parts(self, pattern: SparsityPattern) -> bool:
        if not torch.compiler.is_dynamo_compiling() or is_exporting():
            return not pattern._is_stand_in
        own = self._sparse_weights[_PACKED].pattern
        is_own = own is not None and own.col_indices is pattern.col_indices
        return is_own and len(self._from_pattern) > 0

    def _parts_of(self, pattern: SparsityPattern, parts: int) -> Sequence[SparsityPattern]:
        if not torch.compiler.is_dynamo_compiling():
            return super()._parts_of(pattern, parts)
        return [stand_in(p.crow_indices, p.col_indices, p.shape) for p in self._from_pattern]

    def _pattern_changed(self, name: str) -> None:
        if name == _PACKED:
            pattern = self._sparse_weights[name].pattern_in(self)
            self._from_pattern = () if pattern._is_stand_in else unstacked(pattern, 3)


@register_kind
class AttentionKind(Kind):
    name, rule_type = "attention", "Attention"
    layer, stock = SparseMultiheadAttention, nn.MultiheadAttention

    @staticmethod
    def weight_names(module: Any) -> Sequence[str]:
        is_packed = module.kdim == module.embed_dim and module.vdim == module.embed_dim
        return (_PACKED,) if is_packed else _SEPARATE

    def layout(self, module: Any, name: str, stock_shape: tuple[int, ...]) -> Layout:
        parts = 3 if name == _PACKED else 1
        return Layout(stock_shape, self.matrix_shape(stock_shape), parts=parts)

    def settings(self, module: Any) -> dict[str, Any]:
        same = ("embed_dim", "num_heads", "dropout", "add_zero_attn", "kdim", "vdim", "batch_first")
        flags = {"bias": module.in_proj_bias is not None, "add_bias_kv": module.bias_k is not None}
        return {name: getattr(module, name) for name in same} | flags

    def to_sparse(self, attributes: dict[str, Any]) -> None:
        # If it is true, a TransformerEncoderLayer may take the weights and never call the module.
        attributes["_qkv_same_embed_dim"] = False

    def to_stock(self, attributes: dict[str, Any]) -> None:
        sizes = {attributes[name] for name in ("embed_dim", "kdim", "vdim")}
        attributes["_qkv_same_embed_dim"] = len(sizes) == 1
        attributes.pop("_from_pattern", None)
