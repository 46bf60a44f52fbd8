"""How far a model's outputs are from its teacher's. Rows are tokens or samples."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

_LARGE_LOGIT = 15  # as a root mean square


def class_divergence(own: Tensor, wanted: Tensor, temperature: float) -> Tensor:
    """The mean KL divergence of the rows (Hinton et al. 2015)."""
    lowest = torch.finfo(own.dtype).min  # a class that is barred by -inf would give NaN
    own, wanted = (
        F.log_softmax(side / temperature, -1).clamp_min(lowest) for side in (own, wanted)
    )
    divergence = F.kl_div(own, wanted, reduction="sum", log_target=True) / max(len(own), 1)
    return divergence * temperature**2


def label_divergence(own: Tensor, wanted: Tensor, temperature: float) -> Tensor:
    """Likewise, where each logit is a yes or no of its own."""
    own, wanted = (F.pad(side.reshape(-1, 1), (0, 1)) for side in (own, wanted))
    return class_divergence(own, wanted, temperature)


def relative_error(own: Tensor, wanted: Tensor, temperature: float = 1.0) -> Tensor:
    """The squared error over the teacher's mean square (SquareHead, Kurtic et al. 2023)."""
    scale = wanted.square().sum()
    error = F.mse_loss(own, wanted, reduction="sum")
    return error / torch.where(scale > 0, scale, max(wanted.numel(), 1))


def logits_or_values(own: Tensor, wanted: Tensor, temperature: float) -> Tensor:
    """Both losses, for outputs that may be either: the divergence is blind to a row's shift."""
    values, targets = (side.masked_fill(wanted.isneginf(), 0) for side in (own, wanted))
    # The divergence grows with the outputs, and would swamp the other term. So it fades where
    # they are too large to be logits.
    scale = (targets.square().sum() / max(wanted.numel(), 1) / _LARGE_LOGIT**2).clamp_min(1)
    divergence = class_divergence(own / scale, wanted / scale, temperature)
    return divergence + relative_error(values, targets)


OUTPUT_LOSSES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "softmax": class_divergence,
    "sigmoid": label_divergence,
    "unknown": logits_or_values,
    **dict.fromkeys(("embedding", "score", "values"), relative_error),
}
