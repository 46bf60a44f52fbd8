"""What is derived for one call, and shared by the products within it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

_Made = TypeVar("_Made")


class _Call(threading.local):
    def __init__(self) -> None:
        self.made: dict[Hashable, tuple[Any, object]] | None = None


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


def reused(owner: object, key: Hashable, build: Callable[[], _Made]) -> _Made:
    """`build()`, which inside `one_call` runs once for this owner and key."""
    if (made := _call.made) is None:
        return build()
    if (id(owner), key) not in made:
        made[id(owner), key] = build(), owner  # alive, so that nothing else gets its id
    result: _Made = made[id(owner), key][0]
    return result
