"""When to prune and regrow, and how much. Step 0 is the moment before training."""

from __future__ import annotations

import math

_EXPONENTS = {"linear": 1, "cubic": 3}  # cubic: Zhu and Gupta 2017


def is_pruning_step(step: int, start: int, end: int, every: int) -> bool:
    return step == end or (start <= step < end and (step - start) % every == 0)


def sparsity_at(step: int, kind: str, start: int, end: int, initial: float, final: float) -> float:
    """The sparsity at a step from `start` on."""
    if step >= end:
        return final
    remaining = 1 - (step - start) / (end - start)
    return final + (initial - final) * remaining ** _EXPONENTS[kind]


def regrowth_at(step: int, fraction: float, every: int, end: int) -> float:
    """The share of weights to move: `fraction` at first, then less along a cosine."""
    if step % every or not 0 < step <= end:
        return 0.0
    return fraction * (1 + math.cos(math.pi * (step - every) / end)) / 2
