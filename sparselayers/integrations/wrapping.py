"""Wrap another library's method, where it offers no hook. docs/compatibility.md lists them all."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def wrap_method(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Replace `owner.name` with `wrapper(stock)`, where `stock` is a plain function.

    An inherited method is looked up at each call, so that the other bases of a subclass keep their
    place in the method resolution order.
    """

    def inherited(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, self), name)(*args, **kwargs)

    stock = vars(owner).get(name)
    if isinstance(stock, classmethod | staticmethod):
        setattr(owner, name, type(stock)(wrapper(stock.__func__)))
    else:
        setattr(owner, name, wrapper(stock or functools.wraps(getattr(owner, name))(inherited)))
