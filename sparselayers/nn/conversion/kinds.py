"""The registry of layer kinds. Everything above `nn` asks a kind, and names no layer class."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from sparselayers.nn.formats.weight import Layout, SparseWeight

# Where a converted module remembers the class that it had.
STOCK_CLASS = "_stock_class"
KINDS: list[Kind] = []
_KindClass = TypeVar("_KindClass", bound="type[Kind]")


class Kind:
    """A family of stock modules, and the sparse layer that takes their place."""

    name: ClassVar[str]  # in files, so it never changes
    layer: ClassVar[type[nn.Module]]
    stock: ClassVar[type[nn.Module] | None] = None
    rule_type: ClassVar[str | None] = None  # in a rule's `types`; None if it cannot be pruned
    is_table: ClassVar[bool] = False  # its rows are looked up, so it has no input to go by
    # A base of `layer` that runs with any format. Without one the kind cannot be quantised.
    generic_layer: ClassVar[Any] = None
    gains_unpruned: ClassVar[bool] = False  # whether sl.quantize(dense=True) takes it unpruned
    packs_each_part: ClassVar[bool] = False  # when quantised: each has a product of its own
    weight_rank: ClassVar[int] = 2
    # The product in torch.nn.functional. With one, a subclass may keep a forward of its own.
    function: ClassVar[Callable[..., Tensor] | None] = None
    reserved: ClassVar[Sequence[str]] = ("pattern", "nnz", "sparsity")  # by the sparse layer

    def stock_base(self, cls: type) -> type[nn.Module] | None:
        """The stock class of this kind that `cls` is or extends."""
        return self.stock if self.stock and issubclass(cls, self.stock) else None

    def takes(self, cls: type) -> bool:
        return self.stock_base(cls) is not None or issubclass(cls, self.layer)

    def layer_for(self, stock: Any, format: Any = SparseWeight) -> Any:
        """The class that a module of class `stock` takes with weights of that format."""
        layer: Any = self.layer
        if format.is_quantized:  # such as Int8Linear
            name = format.format.title() + layer.__name__.removeprefix("Sparse")
            own = {"forward": format.forwards[self.name]} if self.name in format.forwards else {}
            layer = generated_class(name, (self.generic_layer,), **own)
        if not (stock and self.has_own_forward(stock)):
            return layer
        # In its forward, `super()` leads to the stock module's, which calls `function`.
        name = re.sub("(Linear|Conv).*", stock.__name__, layer.__name__)
        return generated_class(name, (layer, stock), forward=stock.forward, _keeps_forward=True)

    def traceable_for(self, stock: Any) -> Any:
        """`stock`, or a class with the same parameters if it is missing or cannot be exported."""
        return stock

    def why_not_onnx(self, module: Any) -> str | None:
        """Which option of this module torch's exporter gets wrong."""
        return None

    def has_own_forward(self, cls: type) -> bool:
        """Whether it is a subclass whose forward is kept, before it is converted or after."""
        base = self.stock_base(cls) if self.function else None
        methods = ("forward", "_conv_forward") if base else ()
        return any(getattr(cls, name, None) is not getattr(base, name, None) for name in methods)

    def are_own(self, module: Any, *settings: Any, **named: Any) -> bool:
        """Whether `function`, with these arguments after the bias, is the module's product."""
        return True

    def why_not(self, module: Any) -> str | None:
        """Which option of this stock module the sparse layer does not offer."""
        return None

    def spared(self, model: nn.Module) -> dict[nn.Module, str]:
        """The modules that `types: all` leaves dense for this kind's sake, and why."""
        return {}

    def weight_names(self, module: Any) -> Sequence[str]:
        return ("weight",)

    def matrix_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        return math.prod(shape[:-1]), shape[-1]

    def layout(self, module: Any, name: str, stock_shape: tuple[int, ...]) -> Layout:
        return Layout(stock_shape, self.matrix_shape(stock_shape))

    def input_rows(self, module: Any, input: Tensor) -> Iterable[Tensor]:
        """What a product's input is to the matrix, in chunks of shape (parts, rows, columns).

        Where all the parts of the product get the same input, the first size is 1.
        """
        return [input.reshape(1, math.prod(input.shape[:-1]), input.shape[-1])]

    def output_rows(self, module: Any, output: Tensor) -> Tensor:
        """A product's output or its gradient, with a row for each of `input_rows`."""
        return output.reshape(math.prod(output.shape[:-1]), output.shape[-1])

    def has_sparse_grad(self, module: Any) -> bool:
        return False

    def settings(self, module: Any) -> dict[str, Any]:
        """The constructor's arguments for a sparse layer like this stock or sparse module."""
        raise NotImplementedError

    def blank(self, module: Any) -> nn.Module:
        """A plain stock module with the same settings. It is built on the meta device."""
        return self.stock(**self.settings(module))  # type: ignore[misc]

    def to_sparse(self, attributes: dict[str, Any]) -> None:
        """Edit a stock module's attributes, other than its weights, into the sparse layer's."""

    def to_stock(self, attributes: dict[str, Any]) -> None:
        """The reverse of `to_sparse`."""


def base_named(cls: type, *names: str) -> Any:
    """A base from transformers, which is known by name since importing it takes seconds."""
    own = (base for base in cls.__mro__ if base.__module__.startswith("transformers."))
    return next((base for base in own if base.__name__ in names), None)


@functools.cache
def generated_class(name: str, bases: tuple[type, ...], **members: Any) -> type:
    """A pickle cannot name it, and so names `SparseModule`."""
    return type(name, bases, {"__module__": "sparselayers", "_is_generated": True, **members})


def register_kind(kind: _KindClass, **members: Any) -> _KindClass:
    """Register it, or a subclass with `members`. A later kind is asked before an earlier one."""
    KINDS.insert(0, type(kind.__name__, (kind,), members)() if members else kind())
    return kind


def kind_of(module: nn.Module) -> Kind | None:
    find = _first_taking if torch.compiler.is_compiling() else _remembered  # it warns of a cache
    return find(vars(module).get(STOCK_CLASS, type(module)), tuple(KINDS))


def _first_taking(cls: type, kinds: tuple[Kind, ...]) -> Kind | None:
    return next((kind for kind in kinds if kind.takes(cls)), None)


_remembered = functools.lru_cache(maxsize=1024)(_first_taking)


def kinds_by_name() -> dict[str, Kind]:
    return {kind.name: kind for kind in reversed(KINDS)}


def rule_types() -> list[str]:
    return list(dict.fromkeys(kind.rule_type for kind in reversed(KINDS) if kind.rule_type))
