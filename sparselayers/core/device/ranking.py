"""What `ranking.py` does, by operations that never make the host wait for a device.

Scores hold no NaN. Ties keep the earlier.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Scores, and how much each stands for if that is not 1.
Contenders = tuple[Tensor, Tensor | None]
_Test = Callable[[Tensor, Tensor], Tensor]


def keep_largest(scores: Tensor, count: int) -> Tensor:
    """On CUDA `topk` spreads a vector over the whole GPU, and `kthvalue` gives it one block."""
    if 2 * count <= len(scores):
        threshold = scores.topk(count, sorted=False).values.min()
    else:
        threshold = scores.topk(len(scores) - count + 1, largest=False, sorted=False).values.max()
    kept, tied = scores > threshold, scores == threshold
    places = tied.cumsum(0, dtype=torch.int32 if len(scores) < 2**31 else torch.int64)
    return kept.logical_or_(tied.logical_and_(places <= count - kept.count_nonzero()))


def share_out(scores: Tensor, sizes: Tensor, total: int) -> Tensor:
    order = scores.argsort(descending=True, stable=True)
    return torch.empty_like(sizes).scatter_(0, order, _served(sizes[order], total))


def compete(layers: Sequence[Contenders], total: int) -> Tensor:
    """How much of `total` each layer wins. The layers may be on several devices, and stay there."""
    threshold = _threshold(layers, total)
    above, reaching = (_tallies(layers, threshold, test) for test in (torch.gt, torch.ge))
    return above + _served(reaching - above, total - above.sum())


def _served(wanted: Tensor, total: Tensor | int) -> Tensor:
    """What each gets if they are served in turn."""
    left = total - (wanted.cumsum(0) - wanted)
    return torch.minimum(wanted, left.clamp_(min=0))


def _threshold(layers: Sequence[Contenders], total: int) -> Tensor:
    """The largest number that `total` of the scores reach, found a bit at a time."""
    is_double = any(scores.dtype == torch.float64 for scores, _ in layers)
    real, whole = (torch.float64, torch.int64) if is_double else (torch.float32, torch.int32)
    like = max((scores for scores, _ in layers), key=lambda scores: not scores.is_cpu)
    # One element and not a scalar, so that 16-bit scores are compared in its precision.
    infinity = like.new_full((1,), math.inf, dtype=real).view(whole)

    def number(key: Tensor) -> Tensor:
        """Keys, which are a magnitude's bits with its sign, rise as the numbers do."""
        magnitude = key.abs().view(real)
        return torch.where(key < 0, -magnitude, magnitude)

    def better(candidate: Tensor, key: Tensor) -> Tensor:
        is_reached = _tallies(layers, number(candidate), torch.ge).sum() >= total
        return torch.where(is_reached, candidate, key)

    key = better(torch.zeros_like(infinity), -infinity)
    for bit in reversed(range(torch.iinfo(whole).bits - 1)):
        key = better(key + 2**bit, key)
    return number(key)


def _tallies(layers: Sequence[Contenders], threshold: Tensor, test: _Test) -> Tensor:
    tallies = []
    for scores, sizes in layers:
        passes = test(scores, threshold.to(scores.device))
        tally = passes.count_nonzero() if sizes is None else (sizes * passes).sum()
        tallies.append(tally.to(threshold.device))
    return torch.stack(tallies)
