"""Read-only copies of free-form data. They equal, print and serialise as dicts and lists do."""

from __future__ import annotations

import math
import numbers
import os
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from sparselayers.pruning.recipe.source import MAX_DEPTH, MAX_VALUES, FieldError, under
from sparselayers.pruning.recipe.values import show


def _refuse_change(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError("a recipe is read-only. Change a copy made by recipe.to_dict() instead.")


class FrozenDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


def freeze(mapping: object) -> FrozenDict:
    """Copy a mapping into read-only containers of the values that JSON can hold."""
    if not isinstance(mapping, Mapping):
        raise FieldError(f"expected `key: value` pairs, got {show(mapping)}.")
    count = 0

    def visit(value: object, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES:
            raise FieldError(f"more than {MAX_VALUES:,} values. Keep bulk data in its own file.")
        if not isinstance(value, Mapping | list | tuple):
            return _plain_scalar(value)
        if depth > MAX_DEPTH:
            raise FieldError(f"nested more than {MAX_DEPTH} levels deep. Flatten it.")
        copies: dict[Any, Any] = {}
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(value, Mapping) and not isinstance(key, str):
                raise FieldError(f"expected text as a key, got {show(key)}. Put it in quotes.")
            with under(key):
                copies[key] = visit(item, depth + 1)
        return FrozenDict(copies) if isinstance(value, Mapping) else FrozenList(copies.values())

    return visit(mapping, 1)


def thaw(value: Any) -> Any:
    """Copy frozen data into ordinary dicts and lists."""
    if isinstance(value, Mapping):
        return {key: thaw(item) for key, item in value.items()}
    if isinstance(value, list):
        return [thaw(item) for item in value]
    return value


def _plain_scalar(value: object) -> object:
    if value is None or type(value) is str:
        return value
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Rational) and abs(int(value.numerator)) > sys.float_info.max:
        raise FieldError(f"expected a number that fits a float, got {show(value)}. Quote it.")
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        if math.isnan(value):
            raise FieldError("expected a number, got NaN. Write null for a missing value.")
        return float(value)
    if isinstance(value, str):
        return str.__str__(value)  # str() of an enum member gives its name, not its text
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    raise FieldError(
        f"expected text, a number, true, false, null, a list or a mapping, got {show(value)}. "
        "A recipe holds data only; keep other objects in your script."
    )
