"""What CUDA graphs ask of tensors that outlive a call."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from sparselayers.core.torch_compat import are_graph_trees_loaded, lasting_tensors

_Built = TypeVar("_Built")
_kept: list[Tensor] = []


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded, and not done."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def built_to_last(build: Callable[[], _Built], like: Tensor) -> _Built:
    """`build()`, whose tensors are ordinary ones and lie in no graph's memory.

    While torch.compile warms a graph up, all that the calling thread allocates comes from the
    graph's pool, where only the graph's results may stay. Another thread allocates as usual.
    """
    if like.is_cpu or not are_graph_trees_loaded():
        with lasting_tensors():
            return build()
    stream = torch.cuda.current_stream(like.device) if like.is_cuda else None

    def on_the_callers_stream() -> _Built:
        # It is not set back: a new thread starts on GPU 0, where that would open a context.
        if stream is not None:
            torch.cuda.set_stream(stream)
        return build()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_the_callers_stream).result()


def keep_for_replays(*tensors: Tensor) -> None:
    """Never free these small tensors, since nothing tells when the last graph is gone."""
    _kept.extend(tensors)
