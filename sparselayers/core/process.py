"""Two things that Python leaves to us: finishing despite Ctrl-C, and finding live objects."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable
from typing import Any


def finish(*steps: Callable[[], object], attempts: int = 3) -> None:
    """Take all the steps, even if one is interrupted, and only then let the exception through.

    The steps start over after an interruption, so each must be harmless to repeat. An ordinary
    error would only come again, and is raised at once.
    """
    try:
        for step in steps:
            step()
    except BaseException as error:
        if attempts > 1 and not isinstance(error, Exception):
            finish(*steps, attempts=attempts - 1)
        raise


def live_instances(base: type) -> list[Any]:
    """Every object of this class or its subclasses. This reads the whole heap, so use it rarely."""
    classes = [base]
    for cls in classes:
        classes += type.__subclasses__(cls)
    # By id, since a metaclass may define its own hash.
    wanted, objects = set(map(id, classes)), gc.get_objects()
    return list(itertools.compress(objects, map(wanted.__contains__, map(id, map(type, objects)))))
