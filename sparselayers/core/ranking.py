"""Pick the largest scores in linear time. Ties keep the earlier, and NaN counts as largest."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.device import ranking as device_ranking
from sparselayers.core.indexing import indices_of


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
        return device_ranking.keep_largest(scores, count)
    # NumPy selects and compares several times faster than torch.
    array, rank = scores.numpy(), len(scores) - count
    threshold = np.partition(array, rank)[rank]
    kept, tied = torch.from_numpy(array > threshold), torch.from_numpy(array == threshold)
    kept[indices_of(tied)[: count - int(kept.count_nonzero())]] = True
    return kept


def share_out(scores: Tensor, sizes: Tensor, total: int) -> Tensor:
    """How much each group gets of `total` when the best are served first, up to their size."""
    if not scores.is_cpu:
        return device_ranking.share_out(comparable(scores), sizes, total)
    occupied = indices_of(sizes > 0)
    scores, wanted = comparable(scores[occupied]), sizes[occupied]
    shares = torch.zeros_like(sizes)
    if len(wanted) and total % int(wanted[0]) == 0 and bool((wanted == wanted[0]).all()):
        shares[occupied] = wanted * keep_largest(scores, total // int(wanted[0]))
    else:
        shares[occupied] = device_ranking.share_out(scores, wanted, total)
    return shares
