"""Keep derived tensors: for one call, or for longer as CUDA graphs and streams ask."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparselayers.core.torch_compat import are_graph_trees_loaded, lasting_tensors

_Built = TypeVar("_Built")
_QUEUED = "queued"  # a cache's key for the events that may not have happened yet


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


class _Call(threading.local):
    made: dict[Hashable, tuple[Any, object]] | None = None


_call = _Call()


@contextlib.contextmanager
def one_call() -> Iterator[None]:
    """Let the products inside share their checks and temporary indices. No user code may run."""
    outer = _call.made
    try:
        _call.made = {} if outer is None else outer
        yield
    finally:
        _call.made = outer


def reused(owner: object, key: Hashable, build: Callable[[], _Built]) -> _Built:
    """`build()`, which inside `one_call` runs once for this owner and key."""
    if (made := _call.made) is None:
        return build()
    if (id(owner), key) not in made:
        made[id(owner), key] = build(), owner  # alive, so that nothing else gets its id
    return made[id(owner), key][0]
