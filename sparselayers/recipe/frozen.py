"""Read-only copies of free-form data. They equal, print and serialise as dicts and lists do."""

import itertools
import math
import numbers
import os
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from sparselayers.recipe.source import FieldError, check_limits, under
from sparselayers.recipe.values import expected


def _refuse_change(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError("a recipe is read-only. Change a copy made by recipe.to_dict() instead.")


class FrozenDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a pickle or a copy is plain data


class FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def freeze(mapping: object) -> FrozenDict:
    """Copy a mapping, or null, into read-only containers of the values that JSON can hold."""
    if not isinstance(mapping, Mapping | None):
        raise expected("`key: value` pairs", mapping)
    count = itertools.count(1)

    def visit(value: object, depth: int) -> Any:
        check_limits(next(count), depth)
        if not isinstance(value, Mapping | list | tuple):
            return _plain_scalar(value)
        copies: dict[Any, Any] = {}
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(value, Mapping) and not isinstance(key, str):
                raise expected("text as a key", key, "Put it in quotes.")
            with under(key):
                copies[key] = visit(item, depth + isinstance(item, Mapping | list | tuple))
        return FrozenDict(copies) if isinstance(value, Mapping) else FrozenList(copies.values())

    return visit(mapping or {}, 1)


def _plain_scalar(value: object) -> object:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Rational) and abs(int(value.numerator)) > sys.float_info.max:
        raise expected("a number that fits a float", value, "Quote it.")
    if isinstance(value, numbers.Real):
        if math.isnan(value):
            raise FieldError("expected a number, got NaN. Write null for a missing value.")
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fsdecode(value))  # str() of an enum member gives its name
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    if value is not None:
        fix = "A recipe holds data only; keep other objects in your script."
        raise expected("text, a number, true, false, null, a list or a mapping", value, fix)
    return None
