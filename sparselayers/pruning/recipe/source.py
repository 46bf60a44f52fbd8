"""Parsed data that remembers where it was typed, and errors that point back there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sparselayers.core.errors import RecipeError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_NAME_LENGTH = 1_000


class Section(dict[str, Any]):
    """A mapping read from a file, with the "file:line" of itself and of each key."""

    def __init__(self, location: str) -> None:
        super().__init__()
        self.location = location
        self.locations: dict[str, str] = {}

    def wrap_in_list(self, key: str) -> None:
        """Turn a lone value into a list of one that keeps its line."""
        if self.get(key) is not None and not isinstance(self[key], Items):
            items = Items(self.locations[key])
            items.append(self[key])
            items.locations[0] = self.locations[key]
            self[key] = items


class Items(list[Any]):
    """A list read from a file, with the "file:line" of itself and of each item."""

    def __init__(self, location: str) -> None:
        super().__init__()
        self.location = location
        self.locations: dict[int, str] = {}


class SpelledInt(int):
    """An integer with its text: as a module name, `01` is not `1`."""

    text: str


class SpelledFloat(float):
    """A float with its text: as a module name, `1.10` is not `1.1`."""

    text: str


class FieldError(RecipeError):
    """A bad value, and the keys and indices that lead to it."""

    def __init__(self, problem: str, *path: str | int) -> None:
        super().__init__(problem, *path)
        self.problem = problem
        self.path = path

    def __str__(self) -> str:
        where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        return f"{where.removeprefix('.')}: {self.problem}" if where else self.problem


@contextmanager
def under(step: str | int) -> Iterator[None]:
    """Put `step` in front of the path of any `FieldError` raised inside."""
    try:
        yield
    except FieldError as error:
        raise FieldError(error.problem, step, *error.path) from None


def locate(data: object, path: Sequence[str | int], fallback: str) -> str:
    """Return the "file:line" furthest along `path`, or `fallback` for data from Python."""
    node: Any = data
    location = node.location if isinstance(node, Section | Items) else fallback
    for step in path:
        if not isinstance(node, Section | Items) or step not in node.locations:
            break
        container: Any = node
        location, node = container.locations[step], container[step]
    return location
