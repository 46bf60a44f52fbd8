"""What every module with sparse weights shares: their products and their life cycle."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparselayers.core.interop.stacking import unstacked
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import (
    SparsityPattern,
    derived,
    is_stand_in,
    trusted_pattern,
    verify,
    verify_for_kernel,
)
from sparselayers.core.positions import random_pattern
from sparselayers.core.validation import as_matrix_shape, check_value_dtype, nnz_for
from sparselayers.functional.linear import linear_of
from sparselayers.nn.conversion import convert, events
from sparselayers.nn.conversion.change import install
from sparselayers.nn.formats.weight import UNSET, SparseWeight, sparse_weights
from sparselayers.nn.lazy_weight import LazyWeight
from sparselayers.nn.loading import empty_weight, is_empty_weight, load_weights, shape_key
from sparselayers.nn.slot import Slot
from sparselayers.ops.backends import AUTO

_Module = TypeVar("_Module", bound="SparseModule")
# Called with the input, the output and the part of each product, or with None and the dense matrix
# where a parent reads that instead. The part is None for the whole matrix. It returns the output.
Observer = Callable[[Tensor | None, Tensor, int | None], Tensor]


class SparseModule(nn.Module):
    """A kind's layer. Any of its weights may be sparse, and `_product` multiplies by either."""

    _sparse_weights: Mapping[str, SparseWeight] = {}
    _draw = staticmethod(random_pattern)
    _observers: Mapping[str, tuple[Observer, ...]] = {}

    @classmethod
    def from_dense(cls: type[_Module], source: nn.Module, sparsity: float | None = None) -> _Module:
        """Copy a stock module's largest weights, or with None what its mask or its zeros leave."""
        return convert.sparse_copy(cls, source, sparsity)

    def to_module(self) -> nn.Module:
        """A copy as the stock module."""
        return convert.stock_copy(self)

    def _product(
        self, name: str, input: Tensor, bias: Tensor | None = None, part: int | None = None
    ) -> Tensor:
        """`F.linear` with the weight `name`, or with one of its layout's parts.

        A layer with another product overrides this.
        """
        weight, observe = self._sparse_weights.get(name), None
        if self._observers:
            observe = functools.partial(self._observed, name, input, part=part)
        if weight is None:
            layout, stock = Slot(self, name).layout, getattr(self, name)
            output = nn.functional.linear(input, layout.as_matrix(stock, part), bias)
            return output if observe is None else observe(output)
        pattern, values = weight.pattern_in(self), weight.values_in(self)
        if part is not None:
            pattern, values = part_of(self._parts_of(name, pattern), values, part)
        return linear_of(input, pattern, values, bias, None, weight.backend, observe)

    def _parts_of(self, name: str, pattern: SparsityPattern) -> Sequence[SparsityPattern]:
        """The equal runs of rows of a real pattern."""
        return unstacked(pattern, self._sparse_weights[name].layout.parts)

    def _sparse_form(self, name: str, function: Any) -> Callable[..., Tensor] | None:
        """What computes `function(input, weight, ...)` sparsely, given all but the weight."""
        layout = self._sparse_weights[name].layout
        is_own = function is nn.functional.linear and not layout.is_transposed
        is_own = is_own and layout.shape == layout.matrix_shape
        return functools.partial(self._product, name) if is_own else None

    def _observed(
        self, name: str, input: Tensor | None, output: Tensor, part: int | None = None
    ) -> Tensor:
        for observer in self._observers.get(name, ()):
            output = observer(input, output, part)
        return output

    def _matrix(self, name: str = "weight") -> SparseMatrix:
        weight = self._sparse_weights[name]
        return SparseMatrix(weight.pattern_in(self), weight.values_in(self))

    def _dense(self, name: str) -> Tensor:
        matrix = self._observed(name, None, self._matrix(name).to_dense())
        return matrix.view(self._sparse_weights[name].layout.shape)

    def _stock_weight(self, name: str) -> Tensor:
        return self._sparse_weights[name].layout.as_stock(self._dense(name))

    @staticmethod
    def _empty_like(pattern: Any, device: Any, dtype: torch.dtype | None) -> Tensor:
        """A tensor of the device and dtype that a constructor's arguments ask for."""
        if device is None and isinstance(pattern, SparsityPattern) and pattern.device.type != "cpu":
            device = pattern.device
        like = torch.empty(0, device=device, dtype=dtype)
        check_value_dtype("dtype", like.dtype)
        return like

    def _first_pattern(
        self, shape: tuple[int, int], sparsity: float, pattern: Any, like: Tensor
    ) -> SparsityPattern:
        shape = as_matrix_shape(shape)
        if pattern is None:
            return self._draw(shape, nnz_for(math.prod(shape), sparsity), like.device)
        if not isinstance(pattern, SparsityPattern):
            raise TypeError(f"expected a SparsityPattern, got {type(pattern).__name__}.")
        if pattern.shape != shape:
            raise ValueError(f"expected a pattern of shape {shape}, got {pattern.shape}.")
        # Buffers get written to, by DDP for one, so each weight has its own.
        verify(pattern := pattern.to(like.device))
        return trusted_pattern(pattern.crow_indices, pattern.col_indices, shape)

    def _reset_pattern(self, name: str) -> float:
        """Draw a pattern if the weight has none. Gives 1 / √(a row's mean number of inputs)."""
        slot = Slot(self, name)
        col, shape = getattr(self, slot.sparse.keys[2]), slot.layout.matrix_shape
        if slot.sparse.is_unset_in(self):
            install(slot, self._draw(shape, len(col), col.device))
        events.announce(events.before_reset, slot)
        return 1 / math.sqrt(max(len(col) / max(shape[0], 1), 1))

    def _pattern_changed(self, name: str) -> None:
        """For a layer that keeps something made from a pattern."""

    def __setattr__(self, name: str, value: Any) -> None:
        weights = sparse_weights(self)
        if name in vars(self).get("_awaited_copies", ()):
            value = self._in_place_of_copy(name, value.device)
        if name in weights:
            if isinstance(value, LazyWeight) and value._slot in Slot(self, name).holders():
                return  # they are tied already
            if is_empty_weight(value):
                return  # torch.func.functional_call was given a state dict
            raise AttributeError(
                f"a {type(self).__name__} has no {name} to assign or tie. Set its "
                f".{weights[name].keys[0]}, or make a new layer with from_dense."
            )
        super().__setattr__(name, value)
        for weight in weights.values():
            if name == weight.keys[0]:
                weight.note_holder(self)

    def _replicate_for_data_parallel(self) -> Any:
        """nn.DataParallel makes replicas at every step, and then assigns them copied buffers."""
        replica = super()._replicate_for_data_parallel()
        weights: dict[str, SparseWeight] = {}
        awaited: dict[str, tuple[SparseWeight, SparsityPattern]] = {}
        for name, weight in self._sparse_weights.items():
            weights[name] = copy.copy(weight)
            weights[name].backend, pattern = weight.backend, weight.pattern_in(self)
            verify_for_kernel(pattern)
            awaited |= dict.fromkeys(weight.keys[1:], (weights[name], pattern))
        vars(replica).update(_sparse_weights=weights, _awaited_copies=awaited)
        return replica

    def _in_place_of_copy(self, key: str, device: torch.device) -> Tensor:
        """A replica's indices, which are checked and transposed once for each device."""
        weight: SparseWeight
        weight, original = vars(self)["_awaited_copies"].pop(key)
        pattern: SparsityPattern = original
        if device != original.device:
            pattern = derived(original, ("on", device), lambda: original.to(device))
        weight.pattern = None if is_stand_in(pattern) else pattern
        return pattern.crow_indices if key == weight.keys[1] else pattern.col_indices

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Indices follow a change of device, and nothing else: .type() would cast them."""
        slots = [Slot(self, name) for name in self._sparse_weights]
        before = [(slot.parameter.device, slot.parameter.dtype) for slot in slots]
        self._without_indices(functools.partial(nn.Module._apply, self, fn, recurse))
        for slot, earlier in zip(slots, before, strict=True):
            weight, col = slot.sparse, getattr(self, slot.sparse.keys[2])
            weight.note_holder(self)
            if earlier != (slot.parameter.device, slot.parameter.dtype):
                weight.backend = AUTO
            if (device := fn(col.new_empty(0)).device) == col.device:
                continue
            if not (col.is_meta or weight.is_unset_in(self)):
                install(slot, slot.pattern.to(device))
                continue
            weight.pattern = None
            for key in weight.keys[1:]:
                self._buffers[key] = torch.full_like(getattr(self, key), UNSET, device=device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._verify()
        weights = {name: copy.copy(weight) for name, weight in self._sparse_weights.items()}
        return {**super().__getstate__(), "_sparse_weights": weights, "_observers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._buffers = dict(self._buffers)  # a shallow copy shares the original's
        for name, weight in self._sparse_weights.items():
            crow, col = (getattr(self, key) for key in weight.keys[1:])
            weight.note_holder(self)
            if not (col.is_meta or weight.is_unset_in(self)):
                install(Slot(self, name), SparsityPattern(crow, col, weight.layout.matrix_shape))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._verify()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        for name, weight in self._sparse_weights.items():
            metadata[shape_key(name)] = weight.layout.shape  # the indices tell only the rows
            if not keep_vars:
                destination[prefix + name] = empty_weight(Slot(self, name))

    def _load_from_state_dict(self, *arguments: Any) -> None:
        state, prefix, metadata, _, missing, _, errors = arguments
        if (rest := load_weights(self, state, prefix, metadata, missing, errors)) is not None:
            load = functools.partial(super()._load_from_state_dict, rest, *arguments[1:])
            self._without_indices(load)

    def _verify(self) -> None:
        for weight in self._sparse_weights.values():
            if weight.pattern is not None:
                verify(weight.pattern)

    def _without_indices(self, action: Callable[[], object]) -> None:
        """Keep nn.Module from casting or overwriting the index buffers."""
        buffers = self._buffers
        indices = {key: buffers[key] for w in self._sparse_weights.values() for key in w.keys[1:]}
        try:
            buffers |= dict.fromkeys(indices)
            action()
        finally:
            buffers |= indices  # no call, which Ctrl-C could keep from starting


def part_of(
    patterns: Sequence[SparsityPattern], values: Tensor, part: int
) -> tuple[SparsityPattern, Tensor]:
    """One of the patterns that a weight's is stacked from, and its share of the values."""
    start = sum([each.nnz for each in patterns[:part]])
    return patterns[part], values[start : start + patterns[part].nnz]


def observe(slot: Slot, observer: Observer) -> Callable[[], None]:
    """Let `observer` see a weight's products, beside any others, until the result is called."""

    def edit(added: tuple[Observer, ...]) -> None:
        observers = dict(vars(slot.module).pop("_observers", {}))
        others = (each for each in observers.pop(slot.name, ()) if each is not observer)
        observers |= {slot.name: own} if (own := (*others, *added)) else {}
        vars(slot.module).update({"_observers": observers} if observers else {})

    edit((observer,))
    return functools.partial(edit, ())
