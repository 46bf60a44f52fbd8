"""A sparse weight: an immutable pattern and a 1-D Parameter of values, seen as a matrix."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.pattern import SparsityPattern, pattern_of, stand_in
from sparselayers.core.torch_compat import holds_data
from sparselayers.nn.conversion.optimizer_state import was_moved
from sparselayers.ops.backends import AUTO

UNSET = -1  # fills the index buffers of a layer that has left the meta device with no pattern
# By the id of a Parameter of values, the modules that have held it.
_holders: weakref.WeakValueDictionary[int, weakref.WeakSet[nn.Module]]
_holders = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Layout:
    """How a weight looks as a matrix, whose rows are outputs and whose columns are inputs."""

    shape: tuple[int, ...]  # of `to_dense()`, and in files and reports
    matrix_shape: tuple[int, int]
    is_transposed: bool = False  # the stock module swaps the last two dimensions
    parts: int = 1  # the rows are this many equal runs, each with an input of its own
    positions: int = 1  # of a kernel: a column is channel × positions + position

    @property
    def stock_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.is_transposed else self.shape

    def as_matrix(self, stock: Tensor, part: int | None = None) -> Tensor:
        stock, (rows, cols) = stock.mT if self.is_transposed else stock, self.matrix_shape
        if part is None:
            return stock.reshape(rows, cols)
        return stock.unflatten(0, (self.parts, -1))[part].reshape(rows // self.parts, cols)

    def as_stock(self, matrix: Tensor) -> Tensor:
        return matrix.view(self.shape).mT if self.is_transposed else matrix.view(self.shape)


def prefix_of(name: str) -> str:
    """What starts the keys of the tensors that make up the weight `name`."""
    return "" if name == "weight" else f"{name}_"


def keys_of(name: str) -> tuple[str, str, str]:
    """What a module calls the values, row offsets and columns of its sparse weight `name`."""
    prefix = prefix_of(name)
    return f"{prefix}values", f"{prefix}crow_indices", f"{prefix}col_indices"


class SparseWeight:
    """What goes with one sparse weight's tensors. Only `change.py` gives it another pattern.

    The tensors themselves are a parameter and two buffers of the module, where torch's tools find
    and swap them. Modules that hold the same Parameter hold the same weight.
    """

    pattern: SparsityPattern | None = None  # None while the buffers hold no checked indices
    holders: weakref.WeakSet[nn.Module] | None = None

    def __init__(self, name: str, layout: Layout) -> None:
        self.keys, self.layout = keys_of(name), layout
        self.backend = AUTO  # sl.tune's choice
        self.state: dict[str, Tensor] = {}  # a pruning method's, which moves with the values

    def __getstate__(self) -> dict[str, Any]:
        return {"keys": self.keys, "layout": self.layout, "backend": AUTO, "state": {**self.state}}

    def values_in(self, module: nn.Module) -> Any:
        # Without the failed lookup that precedes each call of nn.Module's __getattr__.
        parameters, key = module._parameters, self.keys[0]
        return parameters[key] if key in parameters else getattr(module, key)

    def pattern_in(self, module: nn.Module) -> SparsityPattern:
        _, crow_key, col_key = self.keys
        shape = self.layout.matrix_shape
        if torch.compiler.is_compiling():
            return stand_in(getattr(module, crow_key), getattr(module, col_key), shape)
        buffers: dict[str, Any] = module._buffers
        crow, col, own = buffers[crow_key], buffers[col_key], self.pattern
        if own is not None and own._crow is crow and own._col is col:
            return own
        # Something else stands in the buffers, as under torch.func.functional_call.
        if self.is_unset_in(module):
            raise ValueError(
                f"this {type(module).__name__} was built on the meta device and has no pattern "
                "yet. Load a state dict, or call reset_parameters()."
            )
        return pattern_of(crow, col, shape)

    def is_unset_in(self, module: nn.Module) -> bool:
        crow = getattr(module, self.keys[1])
        return self.pattern is None and holds_data(crow) and bool((crow == UNSET).all())

    def note_holder(self, module: nn.Module) -> None:
        self.holders = _holders.setdefault(id(self.values_in(module)), weakref.WeakSet())
        self.holders.add(module)

    def refuse_former(self, pattern: SparsityPattern, values: Tensor) -> None:
        """Raise if this weight's values are multiplied with indices that it has given up."""
        is_own = _holders.get(id(values)) is self.holders and was_moved(values)
        if is_own and pattern != self.pattern:
            raise RuntimeError(
                "these indices were taken from a sparse layer, as by torch.export, whose pattern "
                "has changed since, so its values no longer belong to them. Take them again, or "
                "from a copy.deepcopy of the layer."
            )


def sparse_weights(module: nn.Module) -> dict[str, SparseWeight]:
    weights: dict[str, SparseWeight] = vars(module).get("_sparse_weights", {})
    return weights


def modules_holding(parameter: Tensor) -> list[nn.Module]:
    """The modules that have this Parameter as a sparse weight's values."""
    return [
        module
        for module in _holders.get(id(parameter), ())
        if any(each.values_in(module) is parameter for each in sparse_weights(module).values())
    ]
