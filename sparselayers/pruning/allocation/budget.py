"""Choose one option for each layer, for the least error within a budget of weights or of time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Options(NamedTuple):
    costs: np.ndarray
    errors: np.ndarray


def cheapest(layers: Sequence[Options], budget: float) -> list[int]:
    """The number of each layer's option. Below the least possible cost, those that cost least.

    Every layer starts at its least error, and the steps that save most for their error are taken
    first. Up to the last step that is the best choice for what it costs, and it takes one sort.
    """
    hulls = [_lower_hull(layer) for layer in layers]
    chosen = [hull[0] for hull in hulls]
    excess = sum(layer.costs[at] for layer, at in zip(layers, chosen, strict=True)) - budget
    steps = [
        (_slope(layer, hull[place - 1], hull[place]), place, number)
        for number, (layer, hull) in enumerate(zip(layers, hulls, strict=True))
        for place in range(1, len(hull))
    ]
    for _, place, number in sorted(steps):
        if excess <= 0:
            break
        costs, errors = layers[number]
        savings, option = costs[chosen[number]] - costs, hulls[number][place]
        if savings[option] > excess:  # an option on the way there may be enough
            option = int(np.where(savings >= excess, errors, np.inf).argmin())
        chosen[number], excess = option, excess - savings[option]
    return chosen


def _lower_hull(layer: Options) -> list[int]:
    """The lower convex hull, from the least error to the least cost."""
    hull: list[int] = []
    for option in np.lexsort((layer.costs, layer.errors)).tolist():
        if hull and layer.costs[option] >= layer.costs[hull[-1]]:
            continue
        while len(hull) > 1 and _slope(layer, *hull[-2:]) > _slope(layer, hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull


def _slope(layer: Options, start: int, end: int) -> float:
    added, saved = layer.errors[end] - layer.errors[start], layer.costs[start] - layer.costs[end]
    return float(added / saved)
