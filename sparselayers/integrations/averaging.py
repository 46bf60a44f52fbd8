"""Exponential moving averages of models that hold sparse layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.torch_compat import foreach_copy_, foreach_lerp_


def ema_multi_avg_fn(decay: float = 0.999) -> Callable[..., None]:
    """A `multi_avg_fn` for torch's AveragedModel that averages floats and copies integers.

    With `use_buffers=True`, torch's own would average a sparse layer's indices and spoil them.

    Args:
        decay: The share of the average that each update keeps, from 0 to 1.

    Returns:
        The function. It raises `RuntimeError` if a layer's number of weights has changed.

    Example:
        >>> from torch.optim.swa_utils import AveragedModel
        >>> layer, update = sl.SparseLinear(8, 8), sl.ema_multi_avg_fn(0.99)
        >>> average = AveragedModel(layer, multi_avg_fn=update, use_buffers=True)
        >>> average.update_parameters(layer)
    """
    if not 0 <= decay <= 1:
        raise ValueError(f"expected a decay from 0 to 1, got {decay}.")
    return _Update(_update, decay)


class _Update(partial[None]):
    def __reduce__(self) -> Any:
        return ema_multi_avg_fn, self.args  # a pickle holds only public names


@torch.no_grad()
def _update(decay: float, averages: Sequence[Tensor], sources: Sequence[Tensor], _: Any) -> None:
    for average, source in zip(averages, sources, strict=True):
        if average.shape != source.shape:
            raise RuntimeError(
                f"expected a tensor of its average's shape {tuple(average.shape)}, got "
                f"{tuple(source.shape)}. Start averaging once the patterns are final."
            )
    # AveragedModel groups its tensors by device and dtype.
    if averages[0].is_floating_point() or averages[0].is_complex():
        foreach_lerp_(list(averages), list(sources), 1 - decay)
    else:
        foreach_copy_(list(averages), list(sources))
