"""How the layers of one rule share a sparsity. Each function gives every layer's nnz.

`present` is what each layer has now, and no layer gets more. `unit` is the size of a block.
`least` is what a layer keeps whatever the sparsity.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from sparselayers.core.ranking import (
    Contenders,
    comparable,
    compete,
    keep_largest,
    share_out,
    without_nan,
)
from sparselayers.core.validation import nnz_for
from sparselayers.nn.entries import Entries
from sparselayers.pruning.allocation.structures import blocks_of

Shapes = Sequence[tuple[int, int]]
# However badly a layer ranks, it keeps this much of its uniform share, and at least one unit.
_GUARANTEED_SHARE = 0.01


def uniform(
    shapes: Shapes, present: Sequence[int], least: Sequence[int], sparsity: float, unit: int
) -> list[int]:
    return within(least, [_budget([shape], sparsity, unit) for shape in shapes], present)


def erk(
    shapes: Shapes, present: Sequence[int], least: Sequence[int], sparsity: float, unit: int
) -> list[int]:
    """Erdős–Rényi (Mocanu et al. 2018, Evci et al. 2020): nnz follows inputs plus outputs."""
    floors = [math.ceil(floor / unit) for floor in _floors(shapes, present, least, sparsity, unit)]
    caps = [math.ceil(count / unit) for count in present]
    total = max(sum(floors), min(sum(caps), _budget(shapes, sparsity, unit) // unit))

    def shares(scale: float) -> list[float]:
        return within(floors, [scale * sum(shape) for shape in shapes], caps)

    low, high = 0.0, float(max(caps))
    for _ in range(100):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(shares(middle)) < total else (low, middle)
    exact = shares(high)
    counts = [math.floor(share) for share in exact]
    by_remainder = sorted(range(len(counts)), key=lambda index: counts[index] - exact[index])
    for index in by_remainder[: total - sum(counts)]:
        counts[index] += 1
    return [min(count * unit, limit) for count, limit in zip(counts, present, strict=True)]


def ranked_together(
    shapes: Shapes,
    present: Sequence[int],
    least: Sequence[int],
    sparsity: float,
    scores: Iterable[Entries],
    block: tuple[int, int],
) -> list[int]:
    """Global pruning: the best entries, or blocks, stay in whichever layer they are."""
    unit = block[0] * block[1]
    total = _budget(shapes, sparsity, unit)
    if total >= sum(present):
        return list(present)
    ranked = [_ranked_units(layer, block) for layer in scores]
    floors = _floors(shapes, present, least, sparsity, unit)
    counts, competing = list(floors), list(range(len(shapes)))
    while competing:
        won = _kept_in_each([ranked[index] for index in competing], max(total, 0))
        too_few = [index for index, nnz in zip(competing, won, strict=True) if nnz < floors[index]]
        if not too_few:
            for index, nnz in zip(competing, won, strict=True):
                counts[index] = nnz
            break
        total -= sum(floors[index] for index in too_few)
        competing = [index for index in competing if index not in too_few]
    return counts


def _ranked_units(scores: Entries, block: tuple[int, int]) -> Contenders:
    """Scores and, for blocks, sizes. A device holds those of all layers, so none is widened."""
    if block == (1, 1):
        values = scores.values.detach()
        return comparable(values) if values.is_cpu else without_nan(values), None
    _, sums, sizes = blocks_of(scores, *block)
    return sums if sums.is_cpu else without_nan(sums), sizes


def _kept_in_each(layers: Sequence[Contenders], total: int) -> list[int]:
    if not all(layer_scores.is_cpu for layer_scores, _ in layers):
        return compete(layers, total).tolist()
    scores = torch.cat([layer_scores for layer_scores, _ in layers])
    lengths = [len(layer_scores) for layer_scores, _ in layers]
    sizes = [layer_sizes for _, layer_sizes in layers if layer_sizes is not None]
    if not sizes:
        return [int(kept.count_nonzero()) for kept in keep_largest(scores, total).split(lengths)]
    return [int(won.sum()) for won in share_out(scores, torch.cat(sizes), total).split(lengths)]


def _budget(shapes: Shapes, sparsity: float, unit: int) -> int:
    return nnz_for(sum(rows * cols for rows, cols in shapes) // unit, sparsity) * unit


def _floors(
    shapes: Shapes, present: Sequence[int], least: Sequence[int], sparsity: float, unit: int
) -> list[int]:
    shares = (int(_GUARANTEED_SHARE * _budget([shape], sparsity, unit) / unit) for shape in shapes)
    return within(least, [unit * max(1, share) for share in shares], present)


def within(lows: Sequence[int], wanted: Sequence[Any], highs: Sequence[int]) -> list[Any]:
    return [min(high, max(low, each)) for low, each, high in zip(lows, wanted, highs, strict=True)]
