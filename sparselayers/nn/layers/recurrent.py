"""SparseLSTM, SparseGRU and SparseRNN."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from sparselayers.core.torch_compat import (
    are_transforms_active,
    is_any_autocast_enabled,
    is_forward_mode,
    uncompiled,
)
from sparselayers.functional.operands import check_dense
from sparselayers.nn.conversion.kinds import Kind, register_kind
from sparselayers.nn.layers.layer import CompositeLayer, Patterns
from sparselayers.ops.cells import CELLS
from sparselayers.ops.recurrence import Loop, Weight, recur, unrolled

_SETTINGS = "input_size hidden_size num_layers bias batch_first dropout bidirectional"


class RecurrentLayer(CompositeLayer):
    """What the three layers share. A state is a list here, whatever its length."""

    _all_weights: list[list[str]]  # the parameters' names, for each layer and direction

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        is_pair = self.mode == "LSTM"
        output, state = self._run(input, hx if is_pair or hx is None else [hx])
        return output, tuple(state) if is_pair else state[0]

    def flatten_parameters(self) -> None:
        """For code that calls it on the stock module. There is nothing to lay out for cuDNN."""

    def reset_parameters(self) -> None:
        """Draw values as torch does, but larger by as much as a row has fewer inputs."""
        for name in (name for names in self._all_weights for name in names):
            bound, weight = 1 / math.sqrt(self.hidden_size), self._sparse_weights.get(name)
            if weight is not None:
                bound *= self._reset_pattern(name) * math.sqrt(weight.layout.shape[1])
            nn.init.uniform_(self._stored(name), -bound, bound)

    def extra_repr(self) -> str:
        stock = nn.RNNBase.extra_repr(self)  # type: ignore[arg-type]
        return f"{stock}, {super().extra_repr()}"

    def _run(self, input: Any, state: Sequence[Tensor] | None) -> tuple[Any, Sequence[Tensor]]:
        if isinstance(input, PackedSequence):
            rows, sizes, order, places = input
            self._check_input(rows, packed=True)
            if int(sizes.sum()) != rows.shape[0] or bool((sizes.diff() > 0).any()):
                raise RuntimeError(
                    f"expected batch sizes that fall and add up to the {rows.shape[0]} rows of "
                    "the packed data. Pack it with pack_padded_sequence."
                )
            state = _reordered(self._first_state(state, (int(sizes[0]),), rows), order)
            # A CUDA graph would replay the steps that it recorded, whatever the new batch sizes.
            layers = self._layers if rows.is_cpu else self._uncompiled_layers
            rows, state = layers(rows, sizes, state)
            return PackedSequence(rows, sizes, order, places), _reordered(state, places)
        self._check_input(input, packed=False)
        is_batched = input.dim() == 3
        steps = input.transpose(0, 1) if is_batched and self.batch_first else input
        if steps.shape[0] == 0:
            raise RuntimeError(f"expected at least one time step, got shape {tuple(input.shape)}.")
        state = self._first_state(state, steps.shape[1:-1], input)
        if not is_batched:
            rows, state = self._layers(steps, None, [each.unsqueeze(1) for each in state])
            return rows, [each.squeeze(1) for each in state]
        rows, state = self._layers(steps.flatten(0, 1), None, state)
        output = rows.view(*steps.shape[:2], rows.shape[1])
        return output.transpose(0, 1) if self.batch_first else output, state

    def _check_input(self, input: Tensor, *, packed: bool) -> None:
        check_dense("the input", input)
        if input.dim() not in ((2,) if packed else (2, 3)):
            error, wanted = (RuntimeError, "2") if packed else (ValueError, "2 or 3")
            raise error(f"expected an input of {wanted} dimensions, got {tuple(input.shape)}.")
        dtype = self._stored("weight_ih_l0").dtype
        if input.dtype != dtype and not is_any_autocast_enabled():
            raise ValueError(f"expected an input of the weights' dtype {dtype}, got {input.dtype}.")
        if input.shape[-1] != self.input_size:
            raise RuntimeError(
                f"expected an input with input_size={self.input_size} features in its last "
                f"dimension, got shape {tuple(input.shape)}."
            )

    def _first_state(
        self, state: Sequence[Tensor] | None, batch: Sequence[int], input: Tensor
    ) -> Sequence[Tensor]:
        widths = (self.proj_size or self.hidden_size, self.hidden_size)[: 1 + (self.mode == "LSTM")]
        shapes = [(len(self._all_weights), *batch, width) for width in widths]
        if state is None:
            return [input.new_zeros(shape) for shape in shapes]
        if len(state) != len(shapes):
            raise RuntimeError(f"expected {len(shapes)} tensors as the state, got {len(state)}.")
        for given, shape in zip(state, shapes, strict=True):
            check_dense("the state", given)
            fits = given.dtype == input.dtype or is_any_autocast_enabled()
            if given.shape != shape or given.device != input.device or not fits:
                raise RuntimeError(
                    f"expected a state of shape {shape} in {input.dtype} on {input.device}, got "
                    f"{tuple(given.shape)} in {given.dtype} on {given.device}."
                )
        return state

    def _layers(
        self, rows: Tensor, batch_sizes: Tensor | None, state: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """`rows` holds the steps one below another, as a packed sequence does."""
        lasts: list[Sequence[Tensor]] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                rows = nn.functional.dropout(rows, self.dropout, self.training)
            outputs = []
            for reverse in (False, True) if self.bidirectional else (False,):
                suffix = f"l{layer}_reverse" if reverse else f"l{layer}"
                first = state[0][len(lasts)], state[-1][len(lasts)]
                output, *last = self._direction(suffix, reverse, batch_sizes, rows, *first)
                outputs.append(output)
                lasts.append(last)
            rows = torch.cat(outputs, 1) if self.bidirectional else outputs[0]
        return rows, [torch.stack([last[at] for last in lasts]) for at in range(len(state))]

    _uncompiled_layers = uncompiled(_layers)

    def _direction(
        self,
        suffix: str,
        reverse: bool,
        batch_sizes: Tensor | None,
        rows: Tensor,
        hidden: Tensor,
        memory: Tensor,
    ) -> list[Tensor]:
        input_bias = bias = None
        if self.bias:
            input_bias, bias = (getattr(self, f"bias_{each}_{suffix}") for each in ("ih", "hh"))
            if CELLS[self.mode].is_additive:
                input_bias, bias = input_bias + bias, None
        if self._observers and batch_sizes is None and len(hidden):
            # Calibration tells padding by its place in (batch, length).
            sequences = rows.unflatten(0, (-1, len(hidden))).transpose(0, 1)
            driven = self._product(f"weight_ih_{suffix}", sequences, input_bias)
            driven = driven.transpose(0, 1).flatten(0, 1)
        else:
            driven = self._product(f"weight_ih_{suffix}", rows, input_bias)
        # In 16 bits, rounding errors would pile up in the state.
        dtype, wide = driven.dtype, torch.promote_types(driven.dtype, torch.float32)
        widened = [each.to(wide) for each in (driven, hidden, memory)]
        loop = Loop(self.mode, reverse, batch_sizes, *widened)
        recurrent, projection = f"weight_hh_{suffix}", f"weight_hr_{suffix}"
        names = [recurrent, projection] if self.proj_size else [recurrent]
        is_plain = all(n in self._sparse_weights and n not in self._observers for n in names)
        if is_plain and not (are_transforms_active() or is_forward_mode()):
            last = self._operand(projection, wide) if self.proj_size else None
            bias = None if bias is None else bias.to(wide)
            results = recur(loop, self._operand(recurrent, wide), bias, last)
        else:

            def product(name: str, bias: Tensor | None, input: Tensor) -> Tensor:
                return self._product(name, input.to(dtype), bias).to(wide)

            project = functools.partial(product, projection, None) if self.proj_size else None
            results = unrolled(loop, functools.partial(product, recurrent, bias), project)
        return [each.to(dtype) for each in results]

    def _operand(self, name: str, dtype: torch.dtype) -> Weight:
        weight = self._sparse_weights[name]
        return Weight(weight.pattern_in(self), weight.values_in(self).to(dtype), weight.backend)


def _reordered(state: Sequence[Tensor], order: Tensor | None) -> Sequence[Tensor]:
    return state if order is None else [each.index_select(1, order) for each in state]


class SparseLSTM(RecurrentLayer):
    """nn.LSTM whose weights are each sparse. It takes the same arguments, `device` and `dtype` too.

    `pattern` may give some weights a pattern, in a dict by name. Others are random at `sparsity`.

    >>> sl.SparseLSTM(16, 32, sparsity=0.75)(torch.randn(5, 2, 16))[0].shape
    torch.Size([5, 2, 32])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparsity: float = 0.9,
        pattern: Patterns = None,
    ) -> None:
        options = (num_layers, bias, batch_first, dropout, bidirectional, proj_size)
        stock = nn.LSTM(input_size, hidden_size, *options, device="meta")
        self._start_as(stock, sparsity, pattern, device, dtype)


class SparseGRU(RecurrentLayer):
    """nn.GRU whose weights are each sparse. It takes the same arguments, `device` and `dtype` too.

    `pattern` may give some weights a pattern, in a dict by name. Others are random at `sparsity`.

    >>> sl.SparseGRU(16, 32, sparsity=0.75)(torch.randn(5, 2, 16))[0].shape
    torch.Size([5, 2, 32])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparsity: float = 0.9,
        pattern: Patterns = None,
    ) -> None:
        options = (num_layers, bias, batch_first, dropout, bidirectional)
        stock = nn.GRU(input_size, hidden_size, *options, device="meta")
        self._start_as(stock, sparsity, pattern, device, dtype)


class SparseRNN(RecurrentLayer):
    """nn.RNN whose weights are each sparse. It takes the same arguments, `device` and `dtype` too.

    `pattern` may give some weights a pattern, in a dict by name. Others are random at `sparsity`.

    >>> sl.SparseRNN(16, 32, nonlinearity="relu")(torch.randn(5, 2, 16))[0].shape
    torch.Size([5, 2, 32])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        sparsity: float = 0.9,
        pattern: Patterns = None,
    ) -> None:
        options = (num_layers, nonlinearity, bias, batch_first, dropout, bidirectional)
        stock = nn.RNN(input_size, hidden_size, *options, device="meta")
        self._start_as(stock, sparsity, pattern, device, dtype)


class RecurrentKind(Kind):
    rule_type = "Recurrent"

    def weight_names(self, module: Any) -> Sequence[str]:
        return [name for name in module._flat_weights_names if name.startswith("weight")]

    def settings(self, module: Any) -> dict[str, Any]:
        names = _SETTINGS.split() + ["nonlinearity"] * (self.stock is nn.RNN)
        settings = {name: getattr(module, name) for name in names}
        return settings | ({"proj_size": module.proj_size} if module.proj_size else {})

    def why_not_onnx(self, module: Any) -> str | None:
        if module.proj_size:
            return "ONNX's LSTM has no proj_size. Use torch.export, or AOTInductor"
        return None

    def to_sparse(self, attributes: dict[str, Any]) -> None:
        del attributes["_flat_weights"], attributes["_flat_weight_refs"]

    def to_stock(self, attributes: dict[str, Any]) -> None:
        held = attributes | attributes["_parameters"]
        weights = [held.get(name) for name in attributes["_flat_weights_names"]]
        references = [None if weight is None else weakref.ref(weight) for weight in weights]
        attributes.update(_flat_weights=weights, _flat_weight_refs=references)


register_kind(RecurrentKind, name="lstm", layer=SparseLSTM, stock=nn.LSTM)
register_kind(RecurrentKind, name="gru", layer=SparseGRU, stock=nn.GRU)
register_kind(RecurrentKind, name="rnn", layer=SparseRNN, stock=nn.RNN)
