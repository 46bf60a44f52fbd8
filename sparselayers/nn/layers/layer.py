"""The base of the layers that have one weight, which is always sparse."""

from __future__ import annotations

import math
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern
from sparselayers.nn.conversion.change import install
from sparselayers.nn.conversion.kinds import STOCK_CLASS
from sparselayers.nn.formats.weight import Layout, SparseWeight
from sparselayers.nn.lazy_weight import LazyWeight
from sparselayers.nn.module import SparseModule
from sparselayers.nn.slot import Slot

_Layer = TypeVar("_Layer", bound="SparseLayer")


class SparseLayer(SparseModule):
    """A module with one sparse matrix: the parameter `values` and two index buffers."""

    values: nn.Parameter
    crow_indices: Tensor
    col_indices: Tensor
    _sizes: ClassVar[tuple[str, ...]]  # the attributes that make up the weight's shape
    __getattr__ = nn.Module.__getattr__  # one call fewer, since `weight` is a property here

    def __init__(
        self,
        shape: tuple[int, ...],
        sparsity: float,
        pattern: SparsityPattern | None,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        """Take `pattern`, or else draw one. The values are left for `reset_parameters`."""
        nn.Module.__init__(self)
        layout = Slot(self).kind.layout(self, "weight", shape)
        like = self._empty_like(pattern, device, dtype)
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
        """The stock module's weight, read-only and not built until its entries are needed."""
        if torch.compiler.is_compiling():
            return self._stock_weight("weight")
        return LazyWeight(Slot(self))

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
