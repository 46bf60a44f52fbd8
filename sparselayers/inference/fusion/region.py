"""A run of a graph's nodes, as the steps of one native call."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch.fx import Node

from sparselayers.inference.fusion.activations import IDENTITY, Key, in_c
from sparselayers.inference.fusion.layouts import Layout, feature_count
from sparselayers.inference.fusion.products import Product
from sparselayers.ops.backends.native.fused import MAX_TERMS, Kind, Operand, Step, Term, TermKind

Space = tuple[sympy.Expr, sympy.Expr]


@dataclass(frozen=True)
class View:
    """What a node gives: the features from `first` on of a step's result, in some layout."""

    step: int
    layout: Layout
    first: int = 0
    is_shared: bool = False  # whether several nodes may read that result

    @property
    def operand(self) -> Operand:
        return Operand(self.step, self.first, feature_count(self.layout))


@dataclass(frozen=True)
class Boundary:
    """A tensor that the call loads or stores, or with no layout a mask, broadcast to `shape`."""

    node: Node
    shape: tuple[sympy.Expr, ...]
    layout: Layout | None
    is_result: bool = False


@dataclass
class Region:
    samples: sympy.Expr
    steps: list[Step] = field(default_factory=list)
    views: dict[Node, View] = field(default_factory=dict)
    # Each product with the rows, channels and taps of its matrix.
    products: list[tuple[Product, tuple[int, int, int]]] = field(default_factory=list)
    # These give each thing its number in the call.
    spaces: dict[Space, int] = field(default_factory=dict)
    tensors: dict[Boundary, int] = field(default_factory=dict)
    vectors: dict[Node, int] = field(default_factory=dict)
    _loaded: dict[Boundary, View] = field(default_factory=dict)

    def add_step(self, kind: Kind, space: Space, layout: Layout, **fields: Any) -> View:
        number, features = _number(self.spaces, space), feature_count(layout)
        self.steps.append(Step(kind, number, features, activation=in_c(IDENTITY), **fields))
        return View(len(self.steps) - 1, layout)

    def space_of(self, view: View) -> Space:
        return list(self.spaces)[self.steps[view.step].space]

    def vector(self, node: Node | None) -> int:
        return -1 if node is None else _number(self.vectors, node)

    def tensor(self, boundary: Boundary) -> int:
        return _number(self.tensors, boundary)

    def load(self, boundary: Boundary, space: Space) -> View:
        if boundary not in self._loaded:
            assert boundary.layout is not None
            view = self.add_step(Kind.LOAD, space, boundary.layout, tensor=self.tensor(boundary))
            self._loaded[boundary] = view
        return self._loaded[boundary]

    def store(self, boundary: Boundary, view: View) -> None:
        fields = {"input": view.operand, "tensor": self.tensor(boundary)}
        self.add_step(Kind.STORE, self.space_of(view), view.layout, **fields)

    def with_term(
        self, view: View, kind: TermKind, vector: Node | None, constant: float = 0.0
    ) -> View:
        step = self.steps[view.step]
        view = self._open(view, not step.other.features and step.term_count < MAX_TERMS)
        step = self.steps[view.step]
        step.terms[step.term_count] = Term(kind, self.vector(vector), constant)
        step.term_count += 1
        return view

    def with_other(self, view: View, other: View, multiplies: bool) -> View:
        view, other = sorted([view, other], key=lambda each: -each.step)
        view = self._open(view, not self.steps[view.step].other.features and other.step < view.step)
        step = self.steps[view.step]
        step.other, step.multiplies_other = other.operand, multiplies
        return view

    def with_activation(self, view: View, key: Key) -> View:
        view = self._open(view, True)
        self.steps[view.step].activation = in_c(key)
        return view

    def _open(self, view: View, has_room: bool) -> View:
        """The same values from a step whose epilogue can do more: its own, or else a new one."""
        step = self.steps[view.step]
        is_linear = (step.activation.low, step.activation.high) == (-math.inf, math.inf)
        has_epilogue = Kind.MAP <= step.kind <= Kind.PRODUCT
        is_own = not view.is_shared and step.features == feature_count(view.layout)
        if has_room and is_linear and has_epilogue and is_own:
            return view
        return self.add_step(Kind.MAP, self.space_of(view), view.layout, input=view.operand)


def _number(numbers: dict[Any, int], key: object) -> int:
    return numbers.setdefault(key, len(numbers))
