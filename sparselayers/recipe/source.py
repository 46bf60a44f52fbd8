"""Parsed data that remembers where it was typed, its limits, and errors that point back there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sparselayers.core.errors import RecipeError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_NAME_LENGTH = 1_000


class Located:
    """A mapping or list from a file, with the "file:line" of itself and of each entry."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.locations: dict[Any, str] = {}


class LocatedDict(Located, dict[str, Any]): ...


class LocatedList(Located, list[Any]): ...


class Spelled:
    """A number with its text: as module names, `01` is not `1`, and `1.10` is not `1.1`."""

    text: str


class SpelledInt(Spelled, int): ...


class SpelledFloat(Spelled, float): ...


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


def locate(data: Any, *path: str | int, fallback: str) -> str:
    """Return the "file:line" furthest along `path`, or `fallback` for data from Python."""
    location = data.location if isinstance(data, Located) else fallback
    for step in path:
        if not isinstance(data, LocatedDict | LocatedList) or step not in data.locations:
            break
        location, data = data.locations[step], data[step]  # type: ignore[index]
    return location


def check_limits(count: int, depth: int) -> None:
    if count > MAX_VALUES:
        raise FieldError(f"more than {MAX_VALUES:,} values, counting all repeats. Use fewer.")
    if depth > MAX_DEPTH:
        raise FieldError(f"nested more than {MAX_DEPTH} levels deep. Flatten it.")
