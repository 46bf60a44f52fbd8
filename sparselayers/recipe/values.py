"""Turn values as people spell them into checked Python values."""

import difflib
import fnmatch
import numbers
import re
import reprlib
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any

from sparselayers.recipe import source
from sparselayers.recipe.source import FieldError, Spelled, under

_MAX_NUMBER_LENGTH = 100
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}|0x[0-9a-fA-F]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:[,.'’\s][0-9]{3})+")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS = _BOOLEANS | {"": None, "~": None, "null": None}


def show(value: object) -> str:
    """Describe a value for an error message, briefly however large it is."""
    if isinstance(value, Spelled):
        return value.text
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"
    if isinstance(value, str):
        return repr(value if len(value) <= 80 else value[:77] + "...")
    return "nothing" if value is None else reprlib.repr(value)


def expected(what: str, value: object, fix: str = "") -> FieldError:
    return FieldError(f"expected {what}, got {show(value)}. {fix}".rstrip())


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a sentence with the known name nearest to `word`, or with them all."""
    by_lower_case = {name.lower(): name for name in known}
    typed = word[:80].lower() if isinstance(word, str) else ""
    if close := difflib.get_close_matches(typed, by_lower_case):
        # A name that was left unfinished beats a nearer one: bfloat is not float.
        nearest = min(close, key=lambda name: not name.startswith(typed))
        return f"Did you mean {by_lower_case[nearest]!r}?"
    if names := list(by_lower_case.values()):
        return f"Choose from {', '.join(names[:16])}{', ...' if len(names) > 16 else '.'}"
    return "Remove it."


def parse_number(text: str) -> int | float | None:
    """Read a number as YAML 1.2 does: `1e-3` is one, `2:4` is not, and `010` is ten."""
    if len(text) > _MAX_NUMBER_LENGTH:
        return None
    text = text.replace("\N{MINUS SIGN}", "-")
    if _INTEGER.fullmatch(text):
        return int(text, 16 if "x" in text else 10)
    if text.lower() in (".inf", "+.inf", "-.inf"):
        return float(text.replace(".", ""))
    return float(text) if _FLOAT.fullmatch(text) else None


def parse_share(text: str) -> int | float | None:
    """Read a number or a percentage."""
    if not text.endswith("%"):
        return parse_number(text)
    digits = text[:-1].strip()
    is_number = len(digits) <= _MAX_NUMBER_LENGTH and _FLOAT.fullmatch(digits)
    return float(Decimal(digits).scaleb(-2)) if is_number else None  # 99.9 / 100 is not 0.999


def parse_plain(text: str, is_float: bool = False) -> object:
    """Read what stands in a file without quotes."""
    text = text.strip()  # YAML takes a no-break space for text
    if (number := parse_number(text)) is None:
        return _WORDS.get(text.lower(), text)
    is_float = is_float or isinstance(number, float)
    spelled = source.SpelledFloat(number) if is_float else source.SpelledInt(number)
    spelled.text = text
    return spelled


def as_fraction(value: object, *, allow_one: bool = False) -> float:
    """Read 0.9, "9e-1" or "90%" as a float in [0, 1), or in [0, 1] with `allow_one`."""
    number: Any = parse_share(value.strip()) if isinstance(value, str) else value
    is_real = isinstance(number, numbers.Real) and not isinstance(number, bool)
    fix = "Write it like 0.9 or 90%."
    if isinstance(value, str) and re.fullmatch(r"[0-9]{0,3},[0-9]{1,20} ?%?", value.strip()):
        fix = f"Write {value.strip().replace(',', '.')}, with a point."
    elif is_real and abs(number) < 100:
        number = float(number) + 0.0  # turns -0.0 into 0.0
        if 0 <= number < 1 or (allow_one and number == 1):
            return number
        if number == 1:
            fix = "That would remove every weight; write less, as in 0.99."
        elif number > 1 and "%" not in show(value):
            fix = f"Write {number / 100:g} or {number:g}%."
    raise expected(f"a fraction in [0, 1{']' if allow_one else ')'}", value, fix)


def as_share(value: object) -> float:
    return as_fraction(value, allow_one=True)


def as_integer(value: object, *, minimum: int | None = None) -> int:
    """Read 1000, "1_000" or 1e3 as an int."""
    what = "a whole number" + ("" if minimum is None else f" of at least {minimum}")
    text = getattr(value, "text", value)
    if isinstance(text, str) and _GROUPED.fullmatch(text):  # 2.000 is two thousand in German
        digits = re.sub(r"[^0-9]", "", text[:_MAX_NUMBER_LENGTH])
        raise expected(what, value, f"Write it without separators, as in {digits}.")
    number = parse_number(value.strip()) if isinstance(value, str) else value
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if not isinstance(number, numbers.Integral) or isinstance(number, bool):
        raise expected(what, value, "Write it in digits, without a unit.")
    if abs(int(number)) >= 2**63:
        raise expected(what, value, "It must fit in 64 bits.")
    if minimum is not None and int(number) < minimum:
        raise expected(what, value, "Raise it.")
    return int(number)


def as_flag(value: object) -> bool:
    flag = _BOOLEANS.get(value.lower()) if isinstance(value, str) else value
    if flag not in (True, False):
        raise expected("true or false", value)
    return bool(flag)


def as_choice(value: object, choices: Collection[str]) -> str:
    """Return the choice that `value` spells, in any case and with any hyphens or underscores."""
    for choice in choices:
        if isinstance(value, str) and _letters(value) == _letters(choice):
            return choice
    raise FieldError(f"unknown value {show(value)}. {suggest(value, choices)}")


def _letters(text: str) -> str:
    return re.sub(r"[-_\s]", "", unicodedata.normalize("NFKC", text).lower())


def as_tuple(value: object, convert: Callable[[Any, int], Any]) -> tuple[Any, ...]:
    """Call `convert(item, index)` for each item. A lone item is a list of one, and null of none."""
    if isinstance(value, set | frozenset):
        value = sorted(value, key=show)
    if not isinstance(value, list | tuple | range):
        value = [] if value is None else [value]
    source.check_limits(len(value[: source.MAX_VALUES + 1]), depth=1)
    items = []
    for index, item in enumerate(value):
        with under(index):
            items.append(convert(item, index))
    return tuple(items)


def as_name_pattern(value: object, index: int = 0) -> str:
    """Read a module's name, a glob or a "re:" pattern."""
    if isinstance(value, Spelled):
        return value.text
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return str(as_integer(value, minimum=0))
    if isinstance(value, Mapping) and "re" in value:
        raise FieldError('a space follows `re:`. Write "re:PATTERN" in quotes, with no space.')
    if not isinstance(value, str) or not (name := value.strip()):
        raise expected("a module name", value, 'Write it in quotes: "fc1".')
    if len(name) > source.MAX_NAME_LENGTH:
        raise FieldError(f"over {source.MAX_NAME_LENGTH:,} characters. Split it into a list.")
    if name.startswith("re:"):
        try:
            re.compile(name.removeprefix("re:"))
        except (re.error, ValueError, OverflowError, RecursionError, Warning) as error:
            problem = f"{show(name)} is not a valid regular expression: {error}."
            raise FieldError(f"{problem} Correct it, or drop `re:` to write a glob.") from None
    elif "," in name and "[" not in name:
        parts = [part.strip() for part in name[:200].split(",") if part.strip()]
        raise FieldError(f"{show(name)} is one name with a comma in it. Write a list: {parts}.")
    return name


def matches(pattern: str, name: str) -> bool:
    """Whether a name, a glob or a "re:" pattern takes the module of this name."""
    if pattern.startswith("re:"):
        return name == pattern or bool(re.fullmatch(pattern.removeprefix("re:"), name))
    return name == pattern or fnmatch.fnmatchcase(name, pattern)
