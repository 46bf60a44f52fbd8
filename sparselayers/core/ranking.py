"""Pick the largest scores in linear time. Ties keep the earlier, and NaN counts as largest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.indexing import indices_of

# Scores, and how much each stands for if that is not 1.
Contenders = tuple[Tensor, Tensor | None]
_Test = Callable[[Tensor, Tensor], Tensor]


def comparable(scores: Tensor) -> Tensor:
    """The scores in at least float32, with NaN made infinite so that any two compare."""
    scores = scores.detach().to(torch.promote_types(scores.dtype, torch.float32))
    # A device would rather copy them than be asked.
    return without_nan(scores) if not scores.is_cpu or scores.sum().isnan() else scores


def without_nan(scores: Tensor) -> Tensor:
    return scores.nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf)


def keep_largest(scores: Tensor, count: int) -> Tensor:
    """A mask of the `count` largest of 1-D `scores`."""
    if not 0 < count < len(scores):
        return torch.full_like(scores, count > 0, dtype=torch.bool)
    scores = comparable(scores)
    if not scores.is_cpu:
        return _keep_largest_on_device(scores, count)
    # NumPy selects and compares several times faster than torch.
    array, rank = scores.numpy(), len(scores) - count
    threshold = np.partition(array, rank)[rank]
    kept, tied = torch.from_numpy(array > threshold), torch.from_numpy(array == threshold)
    kept[indices_of(tied)[: count - int(kept.count_nonzero())]] = True
    return kept


def share_out(scores: Tensor, sizes: Tensor, total: int) -> Tensor:
    """How much each group gets of `total` when the best are served first, up to their size."""
    if not scores.is_cpu:
        return _share_out_sorted(comparable(scores), sizes, total)
    occupied = indices_of(sizes > 0)
    scores, wanted = comparable(scores[occupied]), sizes[occupied]
    shares = torch.zeros_like(sizes)
    if len(wanted) and total % int(wanted[0]) == 0 and bool((wanted == wanted[0]).all()):
        shares[occupied] = wanted * keep_largest(scores, total // int(wanted[0]))
    else:
        shares[occupied] = _share_out_sorted(scores, wanted, total)
    return shares


# What follows never makes the host wait for a device. Its scores hold no NaN.


def _keep_largest_on_device(scores: Tensor, count: int) -> Tensor:
    """On CUDA `topk` spreads a vector over the whole GPU, and `kthvalue` gives it one block."""
    if 2 * count <= len(scores):
        threshold = scores.topk(count, sorted=False).values.min()
    else:
        threshold = scores.topk(len(scores) - count + 1, largest=False, sorted=False).values.max()
    kept, tied = scores > threshold, scores == threshold
    places = tied.cumsum(0, dtype=torch.int32 if len(scores) < 2**31 else torch.int64)
    return kept.logical_or_(tied.logical_and_(places <= count - kept.count_nonzero()))


def _share_out_sorted(scores: Tensor, sizes: Tensor, total: int) -> Tensor:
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
