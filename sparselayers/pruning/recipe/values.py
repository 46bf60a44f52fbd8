"""Turn values as people spell them into checked Python values."""

from __future__ import annotations

import difflib
import numbers
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from sparselayers.pruning.recipe.source import (
    MAX_NAME_LENGTH,
    MAX_VALUES,
    FieldError,
    SpelledFloat,
    SpelledInt,
    under,
)

_MAX_NUMBER_LENGTH = 100
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?")
_INFINITY = re.compile(r"[-+]?\.inf", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[,.'’\s][0-9]{3})+")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def show(value: object) -> str:
    """Describe a value for an error message, briefly however large it is."""
    if isinstance(value, SpelledInt | SpelledFloat):
        return value.text
    if value is None:
        return "nothing"
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple | set | frozenset):
        return "a list"
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"
    if isinstance(value, str):
        return repr(value if len(value) <= 80 else value[:77] + "...")
    return reprlib.repr(value)


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a sentence with the known name nearest to `word`, or with them all."""
    by_lower_case = {name.lower(): name for name in known}
    if isinstance(word, str):
        typed = word[:80].lower()
        if close := difflib.get_close_matches(typed, by_lower_case):
            # A name that was left unfinished beats a nearer one: bfloat is not float.
            nearest = min(close, key=lambda name: not name.startswith(typed))
            return f"Did you mean {by_lower_case[nearest]!r}?"
    if not by_lower_case:
        return "Remove it."
    names = list(by_lower_case.values())
    return f"Choose from {', '.join(names[:16])}{', ...' if len(names) > 16 else '.'}"


def parse_number(text: str) -> int | float | None:
    """Read a number as YAML 1.2 does: `1e-3` is one, `2:4` is not, and `010` is ten."""
    if len(text) > _MAX_NUMBER_LENGTH:
        return None
    text = text.replace("\N{MINUS SIGN}", "-")
    if _INTEGER.fullmatch(text):
        return int(text)
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _INFINITY.fullmatch(text):
        return float(text.replace(".", ""))
    return None


def parse_percentage(text: str) -> float | None:
    digits = text.removesuffix("%").strip()
    if not text.endswith("%") or len(digits) > _MAX_NUMBER_LENGTH or not _FLOAT.fullmatch(digits):
        return None
    # In binary, 99.9 / 100 is not 0.999.
    return float(Decimal(digits).scaleb(-2))


def as_fraction(value: object, *, allow_one: bool = False) -> float:
    """Read 0.9, "9e-1" or "90%" as a float in [0, 1), or in [0, 1] with `allow_one`."""
    expected = f"expected a fraction in [0, 1{']' if allow_one else ')'}, got {show(value)}."
    number: Any = value
    if isinstance(value, str):
        text = value.strip()
        number = parse_percentage(text) if text.endswith("%") else parse_number(text)
        if number is None and re.fullmatch(r"[0-9]{0,3},[0-9]{1,20} ?%?", text):
            raise FieldError(f"{expected} Write {text.replace(',', '.')}, with a point.")
    is_real = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if is_real and abs(number) < 100:
        number = float(number)
        if 0 <= number < 1 or (allow_one and number == 1):
            return number + 0.0  # turns -0.0 into 0.0
        if number == 1:
            raise FieldError(f"{expected} That would remove every weight; write less, as in 0.99.")
        if number > 1 and "%" not in show(value):
            raise FieldError(f"{expected} Write {number / 100:g} or {number:g}%.")
    raise FieldError(f"{expected} Write it like 0.9 or 90%.")


def as_integer(value: object, *, minimum: int | None) -> int:
    """Read 1000, "1_000" or 1e3 as an int."""
    bound = "" if minimum is None else f" of at least {minimum}"
    expected = f"expected a whole number{bound}, got {show(value)}."
    text = getattr(value, "text", value)
    if isinstance(text, str) and _GROUPED.fullmatch(text):
        # 2.000 is two in English and two thousand in German.
        digits = re.sub(r"[^0-9]", "", text[:_MAX_NUMBER_LENGTH])
        raise FieldError(f"{expected} Write it without separators, as in {digits}.")
    number = parse_number(value.strip()) if isinstance(value, str) else value
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if isinstance(number, numbers.Integral) and not isinstance(number, bool):
        if abs(int(number)) >= 2**63:
            raise FieldError(f"{expected} It must fit in 64 bits.")
        if minimum is not None and int(number) < minimum:
            raise FieldError(f"{expected} Raise it.")
        return int(number)
    raise FieldError(f"{expected} Write it in digits, without a unit.")


def as_choice(value: object, choices: Iterable[str]) -> str:
    """Return the choice that `value` spells, in any case and with any hyphens or underscores."""
    by_letters = {choice.lower(): choice for choice in choices}
    text = unicodedata.normalize("NFKC", value) if isinstance(value, str) else ""
    letters = re.sub(r"[-_\s]", "", text.lower())
    if letters not in by_letters:
        raise FieldError(f"unknown value {show(value)}. {suggest(value, by_letters.values())}")
    return by_letters[letters]


def as_list(value: object) -> list[Any]:
    """Let a single item stand for a list of one, and null for an empty list."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=show)
    if isinstance(value, list | tuple | range):
        if value[MAX_VALUES:]:
            raise FieldError(f"more than {MAX_VALUES:,} entries. Use fewer, or a glob.")
        return list(value)
    return [] if value is None else [value]


def as_name_patterns(value: object) -> tuple[str, ...]:
    """Read module names, globs and "re:" patterns."""
    patterns = []
    for index, item in enumerate(as_list(value)):
        with under(index):
            patterns.append(_as_name_pattern(item))
    return tuple(patterns)


def _as_name_pattern(value: object) -> str:
    if isinstance(value, SpelledInt | SpelledFloat):
        return value.text
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return str(as_integer(value, minimum=0))
    if isinstance(value, Mapping) and "re" in value:
        raise FieldError('a space follows `re:`. Write "re:PATTERN" in quotes, with no space.')
    if not isinstance(value, str) or not value.strip():
        raise FieldError(f'expected a module name, got {show(value)}. Write it in quotes: "fc1".')
    name = value.strip()
    if len(name) > MAX_NAME_LENGTH:
        raise FieldError(f"longer than {MAX_NAME_LENGTH:,} characters. Split it into a list.")
    if name.startswith("re:"):
        try:
            re.compile(name.removeprefix("re:"))
        except (re.error, ValueError, OverflowError, RecursionError, Warning) as error:
            raise FieldError(
                f"{show(name)} is not a valid regular expression: {error}. "
                "Correct it, or drop `re:` to write a glob such as '*.ffn.*'."
            ) from None
    elif "," in name and "[" not in name:
        parts = [part.strip() for part in name[:200].split(",") if part.strip()]
        raise FieldError(f"{show(name)} is one name with a comma in it. Write a list: {parts}.")
    return name
