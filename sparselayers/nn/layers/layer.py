"""The bases of the layers with sparse float weights, which constructors can make from nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern, trusted_pattern, verify
from sparselayers.core.positions import random_pattern
from sparselayers.core.validation import as_matrix_shape, check_value_dtype, nnz_for
from sparselayers.nn.conversion import events
from sparselayers.nn.conversion.change import change, install
from sparselayers.nn.conversion.kinds import STOCK_CLASS
from sparselayers.nn.formats.weight import Layout, SparseWeight
from sparselayers.nn.module import SparseModule
from sparselayers.nn.slot import Slot, slots_of, sparse_slots

_Layer = TypeVar("_Layer", bound="SparseLayer")
Patterns = Mapping[str, SparsityPattern] | SparsityPattern | None


def _empty_like(pattern: Any, device: Any, dtype: torch.dtype | None) -> Tensor:
    """A tensor of the device and dtype that a constructor's arguments ask for."""
    if device is None and isinstance(pattern, SparsityPattern) and pattern.device.type != "cpu":
        device = pattern.device
    like = torch.empty(0, device=device, dtype=dtype)
    check_value_dtype("dtype", like.dtype)
    return like


class _FloatLayer(SparseModule):
    _draw = staticmethod(random_pattern)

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
        col, shape = getattr(self, slot.keys[2]), slot.layout.matrix_shape
        if slot.sparse.is_unset_in(self):
            install(slot, self._draw(shape, len(col), col.device))
        events.announce(events.before_reset, slot)
        return 1 / math.sqrt(max(len(col) / max(shape[0], 1), 1))


class SparseLayer(_FloatLayer):
    """A module with one sparse matrix: the parameter `values` and two index buffers."""

    values: nn.Parameter
    crow_indices: Tensor
    col_indices: Tensor
    _sizes: ClassVar[tuple[str, ...]]  # the attributes that make up the weight's shape
    __getattr__ = nn.Module.__getattr__  # one call fewer, since `weight` is a property here

    def __init__(
        self, shape: tuple[int, ...], sparsity: float, pattern: Any, device: Any, dtype: Any
    ) -> None:
        """Take `pattern`, or else draw one. The values are left for `reset_parameters`."""
        nn.Module.__init__(self)
        layout = Slot(self).kind.layout(self, "weight", shape)
        like = _empty_like(pattern, device, dtype)
        pattern = self._first_pattern(layout.matrix_shape, sparsity, pattern, like)
        self._sparse_weights = {"weight": SparseWeight("weight", layout)}
        self.values = nn.Parameter(like.new_empty(pattern.nnz))
        install(Slot(self), pattern)

    @classmethod
    def _holding(
        cls: type[_Layer], sizes: tuple[int, ...], matrix: SparseMatrix, options: dict[str, Any]
    ) -> _Layer:
        """`cls(*sizes, **options)` with a copy of the matrix, whose device and dtype it takes."""
        for name in ("sparsity", "pattern"):
            if name in options:
                raise TypeError(f"from_sparse takes no {name}: the matrix decides it.")
        is_float = matrix.dtype.is_floating_point or matrix.dtype.is_complex
        own = {"device": matrix.device, "dtype": matrix.dtype if is_float else None}
        own = {key: value for key, value in own.items() if options.get(key) is None}
        build: Any = cls
        with torch.random.fork_rng(devices=[]):  # a copy should not use up random numbers
            layer: _Layer = build(*sizes, pattern=matrix.pattern, **{**options, **own})
        with torch.no_grad():
            layer.values.copy_(matrix.values)
        return layer

    @property
    def pattern(self) -> SparsityPattern:
        return self._sparse_weights["weight"].pattern_in(self)

    @property
    def weight(self) -> Tensor:
        """The stock module's weight, which is not built until its entries are needed."""
        return SparseModule.__getattr__(self, "weight")

    def _matrix(self) -> SparseMatrix:
        weight = self._sparse_weights["weight"]
        return SparseMatrix(weight.pattern_in(self), weight.values_in(self))

    def to_scipy(self) -> Any:
        """A copy of the weight as a SciPy CSR array."""
        return self._matrix().to_scipy()

    def reset_parameters(self) -> None:
        """Draw values as nn.Linear does, but for the mean number of inputs that a row has."""
        bound = self._reset_pattern("weight")
        for parameter in (self.values, self._parameters.get("bias")):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sparse_weights" not in state:  # pickled by release 0.1.0
            conv1d, shape = state.get("_conv1d_class"), tuple(state[key] for key in self._sizes)
            layout = Layout(shape, state["_shape"], conv1d is not None, math.prod(shape[:-2]))
            gone = ("_shape", "_pattern", "_backend", "_observer", "_conv1d_class")
            state = {key: value for key, value in state.items() if key not in gone}
            state["_sparse_weights"] = {"weight": SparseWeight("weight", layout)}
            state |= {STOCK_CLASS: conv1d} if conv1d else {}
        super().__setstate__(state)


class CompositeLayer(_FloatLayer):
    """Its weights have names, and may each be dense. A sparse `w` has the parameter `w_values`."""

    @property
    def pattern(self) -> dict[str, SparsityPattern]:
        """Those of the sparse weights, by the names that reports give them."""
        return {slot.label(path): slot.pattern for path, slot in sparse_slots(self)}

    def _slots(self) -> Iterable[tuple[str, Slot]]:
        return sparse_slots(self)

    def _stored(self, name: str) -> Tensor:
        """A sparse weight's values, or else the tensor of that name."""
        weight = self._sparse_weights.get(name)
        return getattr(self, name) if weight is None else weight.values_in(self)

    def _start_as(
        self, stock: nn.Module, sparsity: float, pattern: Patterns, device: Any, dtype: Any
    ) -> None:
        """Construct it from a stock module on the meta device, which has checked the sizes."""
        vars(self).update(vars(stock))
        Slot(self).kind.to_sparse(vars(self))
        slots = {s.label(path): s for path, m in self.named_modules() for s in slots_of(m)}
        given = pattern if isinstance(pattern, Mapping) else {}
        if given.keys() - slots.keys() or (pattern is not None and given is not pattern):
            found = list(given) if given else type(pattern).__name__
            raise TypeError(f"expected patterns in a dict with keys of {list(slots)}, got {found}.")
        like = _empty_like(next(iter(given.values()), None), device, dtype)
        for name, slot in slots.items():
            own = self._first_pattern(slot.layout.matrix_shape, sparsity, given.get(name), like)
            change(slot, own, like.new_empty(own.nnz))
        for module in self.modules():
            for key, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_meta:
                    setattr(module, key, nn.Parameter(like.new_empty(parameter.shape)))
        self.reset_parameters()
