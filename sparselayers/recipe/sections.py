"""Fill frozen dataclasses whose keys are declared as `name: Annotated[type, converter] = default`.

pydantic is not used: it reads `2.000` as 2 and refuses `90%`, so every converter would stay, and
rewording its errors takes as many lines as this file.
"""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from sparselayers.recipe import values
from sparselayers.recipe.source import FieldError, under
from sparselayers.recipe.values import expected, show, suggest

# The default of a key that is required, or derived from the others. No instance keeps it.
OMITTED: Any = ...
Count = Annotated[int, partial(values.as_integer, minimum=1)]
Patterns = Annotated[tuple[str, ...], partial(values.as_tuple, convert=values.as_name_pattern)]


def one_of(*choices: str) -> Any:
    return partial(values.as_choice, choices=choices)


def keys_of(section: Any) -> dict[str, Any]:
    """The keys that a recipe may give for a dataclass, each with its converter."""
    fields: Any = dataclasses.fields(section)
    return {field.name: field.type.__metadata__[0] for field in fields if field.compare}


def convert_keys(section: object) -> None:
    """Replace each key of a dataclass that is being built with its checked value."""
    for key, convert in keys_of(section).items():
        value = getattr(section, key)
        if value is vars(type(section)).get(key, dataclasses.MISSING):  # the default itself
            continue
        try:
            with under(key):
                object.__setattr__(section, key, convert(value))
        except FieldError:
            if value is not None:
                raise
            raise FieldError("has no value. Give one, or omit an optional key.", key) from None


def from_mapping(section: type, data: object, lists: Any = None, **extra: Any) -> Any:
    """Build `section` from `data`. `lists` has the dataclass of each key that lists some."""
    keys = keys_of(section)
    children = {key: kind.section for key, kind in keys.items() if isinstance(kind, Subsection)}
    children |= lists or {}
    if not isinstance(data, Mapping):
        is_run_together = isinstance(data, str) and (":" in data or "=" in data)
        fix = "Put a colon and a space after each key." if is_run_together else ""
        raise expected(f"`key: value` pairs out of {', '.join(keys)}", data, fix)
    for key in data:
        if key in keys:
            continue
        parents = [name for name, child in children.items() if key in keys_of(child)]
        parents = [name for name in parents if name in data] or parents
        if parents and (key != "type" or parents[0] in data):  # else `type` is a slip for `types`
            raise FieldError(f"this key belongs under `{parents[0]}:`. Indent it there.", key)
        path = [key] if isinstance(key, str) else []
        raise FieldError(f"unknown key {show(key)}. {suggest(key, keys)}", *path)
    return section(**data, **extra)


@dataclasses.dataclass(frozen=True)
class Subsection:
    """The converter of a key that holds a dataclass or nothing."""

    section: type
    example: str

    def __call__(self, data: object) -> Any:
        if data is None or data is False or (isinstance(data, str) and data.lower() == "none"):
            return None
        if data is True or (isinstance(data, str) and data.isalpha()):
            first = "" if data is True else f"{next(iter(keys_of(self.section)))}: {data[:20]}, "
            raise expected("`key: value` pairs", data, f"Write it like {{{first}{self.example}}}.")
        return data if isinstance(data, self.section) else from_mapping(self.section, data)
