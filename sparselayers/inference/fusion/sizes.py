"""Turn a graph's symbolic sizes into numbers at each call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph

from sparselayers.core.torch_compat import expression_of
from sparselayers.inference.fusion.nodes import example


class Symbols:
    """The sizes that a graph takes as inputs, of which all others are expressions."""

    def __init__(self, graph: Graph) -> None:
        inputs = graph.find_nodes(op="placeholder")
        sizes = {expression_of(example(n)): n for n in inputs if type(example(n)) is torch.SymInt}
        self._symbols = [size for size in sizes if isinstance(size, sympy.Symbol)]
        self.nodes = [sizes[symbol] for symbol in self._symbols]

    def cover(self, sizes: Iterable[sympy.Expr]) -> bool:
        return all(size.free_symbols.issubset(self._symbols) for size in sizes)

    def function(self, sizes: Sequence[sympy.Expr], dim: int | None = None) -> Callable[..., Any]:
        """From the values of `nodes` to those of `sizes`, or of one of them."""
        symbols = self._symbols

        @functools.lru_cache(maxsize=1024)
        def remembered(*numbers: int) -> torch.Size:
            values = dict(zip(symbols, map(sympy.Integer, numbers), strict=True))
            return torch.Size([int(size.xreplace(values)) for size in sizes])

        def sizes_at(*numbers: int) -> Any:
            return remembered(*numbers) if dim is None else remembered(*numbers)[dim]

        return sizes_at


def are_equal(first: sympy.Expr, second: sympy.Expr) -> bool:
    return bool(first == second or sympy.expand(first - second) == 0)
