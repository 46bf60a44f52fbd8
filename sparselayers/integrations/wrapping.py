"""Wrap another library's method, where it offers no hook. docs/compatibility.md lists them all."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Stock = Callable[..., Any]


def wrap(owner: Any, name: str) -> Callable[[Stock], Stock]:
    """A decorator that makes `owner.name(...)` call `wrapper(stock, ...)`.

    An inherited method is looked up at each call, so that the other bases of a subclass keep their
    place in the method resolution order.
    """

    def inherited(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, self), name)(*args, **kwargs)

    def install(wrapper: Stock) -> Stock:
        own: Any = vars(owner).get(name) or functools.wraps(getattr(owner, name))(inherited)
        stock = getattr(own, "__func__", own)  # of a class method or a static one

        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        setattr(owner, name, method if own is stock else type(own)(method))
        return wrapper

    return install
