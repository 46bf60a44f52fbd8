"""torch's multi-head attention, around projections that the caller takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sparselayers.core.layouts import is_sparse
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern
from sparselayers.functional.attention import attend
from sparselayers.functional.operands import autocast


@dataclass
class Attention:
    """One call's settings, named as in torch. Faults raise the kind of error that torch's do."""

    features: Sequence[int]  # of the query, the key and the value
    dtype: torch.dtype
    num_heads: int
    batch_first: bool
    bias_k: Tensor | None
    bias_v: Tensor | None
    add_zero_attn: bool
    dropout: float
    key_padding_mask: Tensor | None
    need_weights: bool
    attn_mask: Tensor | SparsityPattern | None
    average_attn_weights: bool
    is_causal: bool
    static_k: Tensor | None = None
    static_v: Tensor | None = None

    def __call__(
        self,
        inputs: Sequence[Tensor],
        project_in: Callable[[Sequence[Tensor]], Sequence[Tensor]],
        project_out: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Any]:
        """The projections get (batch, length, features), and inputs that were one stay one."""
        self._check(inputs)
        is_batched = inputs[0].dim() == 3
        is_ready = is_batched and self.batch_first
        query, key, value = inputs if is_ready else self._batch_first(inputs)
        if query.shape[0] != key.shape[0]:
            raise RuntimeError(
                f"expected a query and a key of one batch size, got {query.shape[0]} and "
                f"{key.shape[0]}. Is batch_first={self.batch_first} right?"
            )
        mask = self._mask(query, key, is_batched)
        query, key, value = map(self._heads, project_in((query, key, value)))
        key = self._extended(key, self.static_k, self.bias_k)
        value = self._extended(value, self.static_v, self.bias_v)
        heads, weights = self._attend(query, key, value, mask)
        output = project_out(heads.transpose(1, 2).flatten(2))
        if not is_batched:
            output, weights = output.squeeze(0), None if weights is None else weights.squeeze(0)
        elif not self.batch_first:
            output = output.transpose(0, 1).contiguous()
        if weights is not None and isinstance(self.attn_mask, SparsityPattern):
            return output, SparseMatrix(self.attn_mask, weights)
        return output, weights

    def _check(self, inputs: Sequence[Tensor]) -> None:
        if any(each.is_nested for each in inputs):
            raise AssertionError("expected ordinary tensors, got a nested one. Pad it.")
        shapes = [tuple(each.shape) for each in inputs]
        query, key, value = shapes
        if len(query) not in (2, 3) or len(key) != len(query) or key[:-1] != value[:-1]:
            raise AssertionError(
                "expected a query, a key and a value that are all 2-D or all 3-D, with a value "
                f"for each key, got shapes {query}, {key} and {value}."
            )
        if [shape[-1] for shape in shapes] != list(self.features):
            # Where one matrix takes both the key and the value, only torch's product objects.
            is_late = (
                len(set(self.features)) == 1 and query[-1] == self.features[0] and key == value
            )
            raise (RuntimeError if is_late else AssertionError)(
                f"expected a query, a key and a value of {tuple(self.features)} features, got "
                f"shapes {query}, {key} and {value}."
            )
        for each in inputs:
            if each.dtype == self.dtype:
                continue
            if autocast(each).dtype != autocast(each.new_empty(0, dtype=self.dtype)).dtype:
                raise RuntimeError(
                    f"expected inputs of the weights' dtype {self.dtype}, got {each.dtype}."
                )
        if self.is_causal and self.attn_mask is None:
            raise RuntimeError(
                "expected an attn_mask, since is_causal is only a hint about it. Make one with "
                "nn.Transformer.generate_square_subsequent_mask."
            )
        if (self.bias_k is None) != (self.bias_v is None):
            raise AssertionError("expected both bias_k and bias_v or neither, got one.")
        if self.bias_k is not None and not (self.static_k is None and self.static_v is None):
            raise AssertionError("expected no bias_k or bias_v beside static_k or static_v.")

    def _batch_first(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        results: list[Tensor] = []
        for at, each in enumerate(inputs):
            if at and each is inputs[at - 1]:
                results.append(results[-1])
            else:
                results.append(each.transpose(0, 1) if each.dim() == 3 else each.unsqueeze(0))
        return results

    def _mask(self, query: Tensor, key: Tensor, is_batched: bool) -> Tensor | None:
        """What is added to the scores, which are (batch, heads, queries, keys)."""
        batch, queries = query.shape[:2]
        keys = key.shape[1] if self.static_k is None else self.static_k.shape[1]
        given = None if isinstance(self.attn_mask, SparsityPattern) else self.attn_mask
        mask = _additive("attn_mask", given, query.dtype)
        padding = _additive("key_padding_mask", self.key_padding_mask, query.dtype)
        if mask is not None:
            shared, own = (queries, keys), (batch * self.num_heads, queries, keys)
            is_late = mask.dim() == 2 or (mask.dim() == 3 and is_batched)
            if self._is_only_causal() and is_late:
                return None
            if mask.shape != (shared if mask.dim() == 2 else own):
                raise (RuntimeError if is_late else AssertionError)(
                    f"expected an attn_mask of shape {shared} or {own}, got {tuple(mask.shape)}."
                )
            mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, self.num_heads))
        if padding is not None:
            if padding.shape != (shape := (batch, keys) if is_batched else (keys,)):
                raise AssertionError(
                    f"expected a key_padding_mask of shape {shape}, got {tuple(padding.shape)}."
                )
            padding = padding.reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        added = int(self.bias_k is not None) + int(self.add_zero_attn)
        return F.pad(mask, (0, added)) if mask is not None and added else mask

    def _is_only_causal(self) -> bool:
        return bool(self.is_causal) and self.key_padding_mask is None and not self.need_weights

    def _heads(self, projected: Tensor) -> Tensor:
        return torch.unflatten(projected, 2, (self.num_heads, -1)).transpose(1, 2)

    def _extended(self, heads: Tensor, static: Tensor | None, bias: Tensor | None) -> Tensor:
        """The keys or the values, with those that stem from no input."""
        batch, count, _, width = heads.shape
        if static is not None:
            if static.dim() != 3 or static.shape[::2] != (batch * count, width):
                raise AssertionError(
                    f"expected static keys and values of shape ({batch * count}, length, {width}), "
                    f"got {tuple(static.shape)}."
                )
            heads = static.unflatten(0, (batch, count))
        if bias is not None:
            heads = torch.cat([heads, self._heads(bias).expand(batch, -1, -1, -1).to(heads)], 2)
        return F.pad(heads, (0, 0, 0, 1)) if self.add_zero_attn else heads

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Any]:
        if isinstance(self.attn_mask, SparsityPattern):
            settings = None, self.dropout, None if mask is None else mask[:, 0], self.need_weights
            heads, weights = attend(query, key, value, self.attn_mask, *settings)
            is_averaged = self.need_weights and self.average_attn_weights
            return heads, weights.mean(1) if is_averaged else weights
        if not self.need_weights:
            options = (mask, self.dropout, self._is_only_causal())
            return F.scaled_dot_product_attention(query, key, value, *options), None
        scores = (query / math.sqrt(query.shape[-1])) @ key.mT
        weights = (scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1)
        weights = F.dropout(weights, self.dropout) if self.dropout else weights
        return weights @ value, weights.mean(1) if self.average_attn_weights else weights


def _additive(name: str, mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if is_sparse(mask):  # its entries could be read as allowed, as forbidden or as added
        raise TypeError(f"expected a dense {name}, or a SparsityPattern as attn_mask.")
    if mask is None or mask.is_floating_point():
        return mask
    if mask.dtype != torch.bool:
        raise AssertionError(f"expected {name} to hold booleans or floats, got {mask.dtype}.")
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    *,
    training: bool,
    use_separate_proj_weight: bool,
    **settings: Any,
) -> tuple[Tensor, Tensor | None]:
    """torch's function, as torch hands it to a tensor subclass. Each weight meets F.linear."""
    separate = [settings.pop(f"{each}_proj_weight") for each in "qkv"]
    weights = separate if use_separate_proj_weight else [in_proj_weight] * 3

    def project(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not use_separate_proj_weight and inputs[0] is inputs[1] is inputs[2]:
            return F.linear(inputs[0], in_proj_weight, in_proj_bias).chunk(3, -1)
        parts = separate if use_separate_proj_weight else in_proj_weight.chunk(3)
        biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        return list(map(F.linear, inputs, parts, biases))

    attention = Attention(
        [embed_dim_to_check, weights[1].shape[1], weights[2].shape[1]],
        out_proj_weight.dtype,
        num_heads,
        False,
        bias_k,
        bias_v,
        add_zero_attn,
        dropout_p if training else 0.0,
        **settings,
    )
    return attention(
        (query, key, value), project, lambda heads: F.linear(heads, out_proj_weight, out_proj_bias)
    )
