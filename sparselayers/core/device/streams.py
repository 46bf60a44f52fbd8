"""What one CUDA stream has queued for a cache, and another must not read before it is written."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

_QUEUED = "queued"  # a cache's key for the events that may not have happened yet


def note_queued(cache: dict[Hashable, Any], like: Tensor) -> None:
    """Call it once an entry's work is queued, and before another thread can find the entry."""
    if like.is_cuda:
        cache.setdefault(_QUEUED, set()).add(torch.cuda.current_stream(like.device).record_event())


def follow_queued(cache: dict[Hashable, Any], like: Tensor) -> None:
    """Have the current stream wait for the cache's entries. The host does not."""
    for event in tuple(events := cache.get(_QUEUED, ())):
        if event.query():
            events.discard(event)
        elif like.is_cuda:
            torch.cuda.current_stream(like.device).wait_event(event)
