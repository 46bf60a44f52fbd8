"""Fill the frozen dataclasses of a recipe from mappings."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from sparselayers.pruning.recipe.source import FieldError, under
from sparselayers.pruning.recipe.values import show, suggest

T = TypeVar("T")
# Left blank, these were forgotten: their defaults are choices that would change the result unseen.
_NEVER_BLANK = {"method", "distribution", "type", "start", "every", "initial", "fraction"}


def keys_of(section: Any) -> list[str]:
    """The keys that a file may give for a dataclass. Locations come from the reader."""
    return [field.name for field in dataclasses.fields(section) if field.compare]


def convert_field(owner: object, name: str, convert: Callable[..., Any], **options: Any) -> None:
    """Replace a field of a frozen dataclass, while it is being built, with its checked value."""
    with under(name):
        object.__setattr__(owner, name, convert(getattr(owner, name), **options))


def from_mapping(
    section: type[T], data: object, *, children: Mapping[str, type] | None = None, **extra: Any
) -> T:
    """Build `section` from `data`. `children` are its subsections, whose keys may have strayed."""
    keys = keys_of(section)
    if not isinstance(data, Mapping):
        problem = f"expected `key: value` pairs out of {', '.join(keys)}; got {show(data)}."
        if isinstance(data, str) and (":" in data or "=" in data):
            problem += " Put a colon and a space after each key."
        raise FieldError(problem)
    for key in data:
        if key in keys:
            continue
        parents = [name for name, child in (children or {}).items() if key in keys_of(child)]
        parents = [name for name in parents if name in data] or parents
        if parents and (key != "type" or parents[0] in data):
            raise FieldError(f"this key belongs under `{parents[0]}:`. Indent it there.", key)
        path = [key] if isinstance(key, str) else []
        raise FieldError(f"unknown key {show(key)}. {suggest(key, keys)}", *path)
    for key, value in data.items():
        if value is None and key in _NEVER_BLANK:
            raise FieldError("has no value. Give one, or remove the key for its default.", key)
    # Elsewhere null means "none", but targets left blank must not select every layer.
    given = {key: value for key, value in data.items() if value is not None or key == "targets"}
    return section(**given, **extra)


def optional_section(data: object, section: type[T]) -> T | None:
    if data is False or (isinstance(data, str) and data.lower() == "none") or data is None:
        return None
    if data is True or (isinstance(data, str) and data.isalpha()):
        example = f"{keys_of(section)[0]}: {data[:20]}, " if isinstance(data, str) else ""
        raise FieldError(
            f"expected `key: value` pairs, got {show(data)}. Write it like {{{example}end: 4000}}."
        )
    return data if isinstance(data, section) else from_mapping(section, data)
