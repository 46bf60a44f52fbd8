"""What every module with int8 weights shares. Only `int8_change.py` makes one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.process import finish
from sparselayers.core.torch_compat import is_any_autocast_enabled
from sparselayers.functional.operands import autocast, check_dense
from sparselayers.nn.conversion import convert
from sparselayers.nn.formats.int8_change import FROZEN, note_live, steps_to_load
from sparselayers.nn.formats.int8_weight import Int8Weight, int8_weights
from sparselayers.nn.formats.weight import keys_of
from sparselayers.nn.lazy_weight import LazyWeight
from sparselayers.nn.loading import empty_weight, is_empty_weight, shape_key
from sparselayers.nn.slot import Slot
from sparselayers.ops import int8


class Int8Module(nn.Module):
    """A kind's frozen layer. Each of its weights can be read under its stock name."""

    _int8_weights: Mapping[str, Int8Weight]

    @property
    def nnz(self) -> int:
        return sum(weight.nnz for weight in self._int8_weights.values())

    @property
    def sparsity(self) -> float:
        return 1 - self.nnz / sum(math.prod(w.layout.shape) for w in self._int8_weights.values())

    def to_dense(self) -> Any:
        """The weight in float, outputs first. If there are several, a dict of them by name."""
        dense = {name: weight.dequantized_in(self) for name, weight in self._int8_weights.items()}
        return dense.get("weight", dense)

    def to_module(self) -> nn.Module:
        """A copy as the stock module."""
        return convert.stock_copy(self)

    def extra_repr(self) -> str:
        return f"nnz={self.nnz}, sparsity={self.sparsity:.4g}"

    def _operands(self, name: str, input: Tensor, bias: Tensor | None) -> tuple[Tensor, Any]:
        """The input and the bias of a product, checked and cast as for a float weight."""
        check_dense("the input", input)
        like = self._int8_weights[name].values_in(self)
        if is_any_autocast_enabled():
            input, like = autocast(input), autocast(like)
            bias = None if bias is None else autocast(bias)
        if input.dtype != like.dtype:
            raise TypeError(
                f"expected an input of the weight's dtype {like.dtype}, got {input.dtype}."
            )
        return input, bias

    def _sparse_form(self, name: str, function: Any) -> Callable[..., Tensor] | None:
        """What computes `function(input, weight, ...)` in int8, given all but the weight."""
        return None

    def _stock_weight(self, name: str) -> Tensor:
        weight = self._int8_weights[name]
        return weight.layout.as_stock(weight.dequantized_in(self))

    def __getattr__(self, name: str) -> Any:
        weights = int8_weights(self)
        if name in weights:
            is_traced = torch.compiler.is_compiling()
            return self._stock_weight(name) if is_traced else LazyWeight(Slot(self, name))
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            if any(name == keys_of(weight)[0] for weight in weights):
                raise AttributeError(f"{error}: {FROZEN}") from None
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        if (original := vars(self).get("_awaited_copies", {}).pop(name, None)) is not None:
            int8.remember_header(value, original)
        if (weight := int8_weights(self).get(name)) is None:
            return super().__setattr__(name, value)
        given = value._slot.parameter if isinstance(value, LazyWeight) else value
        tied = (Slot(self, name), weight.source)
        # transformers ties a head to its table again at any occasion.
        is_tied = any(slot is not None and slot.parameter is given for slot in tied)
        if not (is_tied or is_empty_weight(value)):
            raise AttributeError(f"cannot assign or tie the {name} here: {FROZEN}")
        return None

    def _replicate_for_data_parallel(self) -> Any:
        """nn.DataParallel makes replicas at every step, and then assigns them copied buffers."""
        replica = super()._replicate_for_data_parallel()
        keys = (key for weight in self._int8_weights.values() for key in weight.keys[2:])
        vars(replica)["_awaited_copies"] = {key: self._buffers[key] for key in keys}
        return replica

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The buffers follow a change of device, and nothing else: a cast would spoil them."""
        self._without_buffers(functools.partial(nn.Module._apply, self, fn, recurse))
        for key, own in self._own_buffers().items():
            if (device := fn(own.new_empty(0)).device) != own.device:
                # Zeros are no packed matrix, so the products refuse them until a state is loaded.
                moved = torch.zeros_like(own, device=device) if own.is_meta else own.to(device)
                self._buffers[key] = moved
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A shallow copy shares the original's.
        self._buffers, self._int8_weights = dict(self._buffers), dict(self._int8_weights)
        note_live(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        for name, weight in self._int8_weights.items():
            metadata[shape_key(name)] = weight.layout.shape  # the bytes tell only the matrix's
            if not keep_vars:
                destination[prefix + name] = empty_weight(Slot(self, name))

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """Check the module's whole state before any of it is taken."""
        state, prefix, metadata, _, missing, _, errors = arguments
        assigns, steps = metadata.get("assign_to_params_buffers", False), []
        try:
            for name, weight in self._int8_weights.items():
                shape = weight.layout.shape
                if (found := tuple(metadata.get(shape_key(name), shape))) != shape:
                    raise ValueError(f"expected shape {shape}, got a weight saved as {found}.")
                if saved := self._saved_buffers(name, state, prefix, missing):
                    device = (saved[0] if assigns else weight.values_in(self)).device
                    steps += steps_to_load(Slot(self, name), saved, device)
            for key, own in self.named_parameters(recurse=False):
                if (size := getattr(state.get(prefix + key, own), "shape", None)) != own.shape:
                    raise ValueError(f"expected {key} of shape {tuple(own.shape)}, got {size}.")
        except ValueError as error:
            errors.append(f"While loading {prefix}{name}: {error}")
            return
        finish(*steps)
        taken = {prefix + key for key in (*self._own_buffers(), *self._int8_weights)}
        rest = {key: value for key, value in state.items() if key not in taken}
        load = functools.partial(super()._load_from_state_dict, rest, *arguments[1:])
        self._without_buffers(load)

    def _saved_buffers(
        self, name: str, state: Mapping[str, Any], prefix: str, missing: list[str]
    ) -> list[Tensor] | None:
        """None if the state has nothing new for this weight."""
        is_dense = prefix + name in state and not is_empty_weight(state[prefix + name])
        if is_dense or prefix + keys_of(name)[0] in state:
            raise ValueError(f"the state has a float weight, and {FROZEN}")
        own = self._int8_weights[name].keys[1:]
        keys = [prefix + key for key in own]
        absent = [key for key in keys if key not in state]
        missing += absent
        if absent == keys or all(state.get(prefix + key) is self._buffers[key] for key in own):
            return None
        if absent:
            raise ValueError(f"its scales and bytes load only together; {absent[0]} is missing.")
        for key in keys:
            saved = state[key]
            if not isinstance(saved, Tensor) or saved.is_meta or saved.layout != torch.strided:
                raise ValueError(f"expected {key} to be an ordinary tensor that holds data.")
        return [state[key] for key in keys]

    def _own_buffers(self) -> dict[str, Any]:
        return {key: self._buffers[key] for w in self._int8_weights.values() for key in w.keys[1:]}

    def _without_buffers(self, action: Callable[[], object]) -> None:
        buffers, own = self._buffers, self._own_buffers()
        try:
            buffers |= dict.fromkeys(own)
            action()
        finally:
            buffers |= own  # no call, which Ctrl-C could keep from starting
