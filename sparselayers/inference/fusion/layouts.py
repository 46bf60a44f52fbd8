"""Follow reshapes and transposes of a fused result, which never move its data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import sympy

from sparselayers.inference.fusion.sizes import are_equal


@dataclass(frozen=True)
class Axis:
    """Of the samples (rank 0), a sample's height (1) or width (2), or the features (3).

    Features may be split into several axes, such as heads, which differ in stride.
    """

    rank: int
    size: sympy.Expr
    stride: int = 1

    @property
    def is_features(self) -> bool:
        return self.rank == 3


# For each dimension of a tensor, the axes that it runs over, outermost first. None has size 1.
Layout = tuple[tuple[Axis, ...], ...]


def layout_of(sizes: Sequence[sympy.Expr], ranks: Iterable[int]) -> Layout:
    pairs = zip(ranks, map(sympy.sympify, sizes), strict=True)
    return tuple(() if size == 1 else (Axis(rank, size),) for rank, size in pairs)


def axes_of(layout: Layout) -> list[Axis]:
    return [axis for dimension in layout for axis in dimension]


def feature_count(layout: Layout) -> int:
    return math.prod(int(axis.size) for axis in axes_of(layout) if axis.is_features)


def feature_dim(layout: Layout) -> int | None:
    """The dimension that runs over all the features and nothing else, if there is one."""
    whole = (Axis(3, sympy.Integer(feature_count(layout))),)
    return layout.index(whole) if whole in layout else None


def reshaped(layout: Layout, shape: Sequence[sympy.Expr]) -> Layout | None:
    """None if that would split an axis of positions."""
    axes: list[Axis] = []
    for axis in axes_of(layout):
        outer = axes[-1] if axes else None
        if outer and outer.rank == axis.rank and outer.stride == axis.stride * axis.size:
            axis = replace(axis, size=axes.pop().size * axis.size)
        axes.append(axis)
    dimensions = []
    for size in shape:
        taken, product = [], sympy.Integer(1)
        while not are_equal(product, size):
            if not axes:
                return None
            axis, missing = axes.pop(0), size / product
            if axis.is_features and missing.is_Integer and 0 < missing < axis.size:
                rest, is_uneven = divmod(int(axis.size), int(missing))
                if is_uneven:
                    return None
                axes.insert(0, replace(axis, size=sympy.Integer(rest)))
                axis = Axis(3, missing, axis.stride * rest)
            taken.append(axis)
            product *= axis.size
        dimensions.append(tuple(taken))
    return None if axes else tuple(dimensions)


def narrowed(layout: Layout, dim: int, size: int) -> tuple[Layout, int] | None:
    """With the features that one index skips; None unless those that stay lie side by side."""
    if len(layout[dim]) != 1 or not (axis := layout[dim][0]).is_features:
        return None
    if axis.stride * axis.size != feature_count(layout):
        return None
    dimensions = list(layout)
    dimensions[dim] = () if size == 1 else (replace(axis, size=sympy.Integer(size)),)
    return tuple(dimensions), axis.stride
