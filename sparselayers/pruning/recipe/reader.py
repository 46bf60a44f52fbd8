"""Read a YAML file into plain data that knows its lines.

Only PyYAML's parser is used. Its loaders read `2:4` as 124 and `1e-3` as text, keep the last of
two equal keys, and set no limits.
"""

from __future__ import annotations

import json
import os
import re
from typing import Any, NamedTuple

import yaml

from sparselayers.core.errors import RecipeError
from sparselayers.pruning.recipe.source import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_VALUES,
    Items,
    Section,
    SpelledFloat,
    SpelledInt,
)
from sparselayers.pruning.recipe.syntax import explain_syntax_error, find_lookalike
from sparselayers.pruning.recipe.values import BOOLEANS, parse_number, show

_CORE_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_CORE_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}


def read_yaml(path: str | os.PathLike[str]) -> Section:
    file = os.fsdecode(path)
    try:
        with open(os.path.expanduser(file), "rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RecipeError(
            f"{file}: cannot read the recipe: {cause}. Give the path of a YAML file."
        ) from None
    if len(raw) > MAX_BYTES:
        raise RecipeError(
            f"{file}: larger than a recipe may be ({MAX_BYTES // 1024} KiB). "
            "Check that it is the right file."
        )
    text = _decode(raw)
    try:
        return _Composer(text, file).document()
    except yaml.YAMLError as error:
        line, explanation = explain_syntax_error(error, text)
        raise RecipeError(f"{file}:{line}: {explanation}") from None


def _decode(raw: bytes) -> str:
    # YAML tells its encodings apart as JSON does.
    # Undecodable bytes are harmless in a comment; in a value, `find_lookalike` reports them.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    return re.sub(r"\r\n?", "\n", text).lstrip("\ufeff").removesuffix("\x1a")


class _Parser(yaml.SafeLoader):
    def scan_to_next_token(self) -> None:
        # YAML forbids tabs as indentation only, but PyYAML rejects them between tokens too.
        super().scan_to_next_token()
        while self.peek() == "\t":
            width = 1
            while self.peek(width) in " \t":
                width += 1
            blank = self.peek(width) in "\0\n#"
            if not blank and not self.flow_level and self._in_indentation():
                return
            self.forward(width)
            super().scan_to_next_token()

    def _in_indentation(self) -> bool:
        return not self.buffer[self.pointer - self.column : self.pointer].strip()

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError) as error:
            # PyYAML lets these escape, as for "\UFFFFFFFF".
            raise yaml.MarkedYAMLError(problem=str(error), problem_mark=self.get_mark()) from None


class _Anchored(NamedTuple):
    value: Any
    size: int
    height: int


class _Composer:
    """Turns parser events into values, counting an alias as all that it stands for."""

    def __init__(self, text: str, file: str) -> None:
        self._parser: Any = _Parser(text)
        self._file = file
        self._anchors: dict[str, _Anchored] = {}
        self._count = 0
        self._deepest = 0

    def document(self) -> Section:
        root = None
        while not self._parser.check_event(yaml.StreamEndEvent):
            if not isinstance(self._parser.get_event(), yaml.DocumentStartEvent):
                continue
            event = self._parser.peek_event()
            value = self._value(depth=1)
            if value is None:
                continue
            if root is not None:
                raise self._error(event, "a second document starts here. Remove the `---` above.")
            if not isinstance(value, Section):
                raise self._error(
                    event,
                    f"expected sections such as `prune:` and `model:`, got {show(value)}. "
                    "Put a colon and a space after each key, and rules under `prune:`.",
                )
            root = value
        if root is None:
            raise RecipeError(f"{self._file}:1: the recipe is empty. Try `sparsity: 0.9`.")
        return root

    def _locate(self, event: Any) -> str:
        return f"{self._file}:{event.start_mark.line + 1}"

    def _error(self, event: Any, problem: str) -> RecipeError:
        return RecipeError(f"{self._locate(event)}: {problem}")

    def _spend(self, event: Any, count: int, depth: int) -> None:
        self._count += count
        self._deepest = max(self._deepest, depth)
        if self._count > MAX_VALUES:
            raise self._error(
                event, f"more than {MAX_VALUES:,} values once aliases are expanded. Use fewer."
            )
        if depth > MAX_DEPTH:
            raise self._error(event, f"nested more than {MAX_DEPTH} levels deep. Flatten it.")

    def _value(self, depth: int) -> Any:
        event = self._parser.get_event()
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.tag is not None and event.tag not in _PLAIN_TAGS:
            tag = show(event.tag.replace(_CORE_TAG, "!!"))
            raise self._error(
                event,
                f"the tag {tag} is not allowed: a recipe holds data only. "
                "Remove it, or quote text that starts with `!`.",
            )
        count_before, deepest_outside, self._deepest = self._count, self._deepest, 0
        # Long text counts for more, or aliases could repeat it into gigabytes.
        self._spend(event, 1 + len(getattr(event, "value", "")) // 100, depth)
        if isinstance(event, yaml.SequenceStartEvent):
            value: Any = self._items(event, depth)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._section(event, depth)
        else:
            value = self._scalar(event)
        if event.anchor is not None:
            count, height = self._count - count_before, self._deepest - depth
            self._anchors[event.anchor] = _Anchored(value, count, height)
        self._deepest = max(self._deepest, deepest_outside)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            name = event.anchor[:80]
            raise self._error(
                event,
                f"YAML reads *{name} as an alias, and no complete &{name} comes before it. "
                f'If it is a glob, quote it: "*{name}".',
            )
        value, count, height = self._anchors[event.anchor]
        self._spend(event, count, depth + height)
        return value

    def _scalar(self, event: Any) -> Any:
        text = _text_of(event)
        if problem := find_lookalike(text, quoted=event.style is not None):
            raise self._error(event, problem)
        if event.tag == _CORE_TAG + "str" or (event.tag is None and event.style is not None):
            return text
        if text.lower() in ("", "~", "null"):
            return None
        if text.lower() in BOOLEANS:
            return BOOLEANS[text.lower()]
        number = parse_number(text)
        if number is None:
            return text
        is_float = isinstance(number, float) or event.tag == _CORE_TAG + "float"
        spelled = SpelledFloat(number) if is_float else SpelledInt(number)
        spelled.text = text
        return spelled

    def _items(self, start: Any, depth: int) -> Items:
        items = Items(self._locate(start))
        while not self._parser.check_event(yaml.SequenceEndEvent):
            items.locations[len(items)] = self._locate(self._parser.peek_event())
            items.append(self._value(depth + 1))
        self._parser.get_event()
        return items

    def _section(self, start: Any, depth: int) -> Section:
        section = Section(self._locate(start))
        merged: list[Section] = []
        while not self._parser.check_event(yaml.MappingEndEvent):
            event = self._parser.peek_event()
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "expected a name as the key. Write `key: value`.")
            self._value(depth + 1)
            key = _text_of(event)
            if start.flow_style and not self._parser.check_token(yaml.ValueToken):
                raise self._error(event, _explain_lone_key(key, section))
            if key in section:
                first = section.locations[key].rpartition(":")[2]
                raise self._error(
                    event,
                    f"the key {show(key)} was already given on line {first}. "
                    "Remove one, or start a new list entry with `- `.",
                )
            value = self._value(depth + 1)
            if key == "<<" and event.style is None:
                sources = value if isinstance(value, Items) else [value]
                if not all(isinstance(source, Section) for source in sources):
                    raise self._error(event, "`<<` merges mappings only. Write `<<: *anchor`.")
                merged.extend(sources)
            else:
                section[key], section.locations[key] = value, self._locate(event)
        self._parser.get_event()
        for source in merged:
            for key in source:
                if key not in section:
                    section[key], section.locations[key] = source[key], source.locations[key]
        return section


def _text_of(event: Any) -> str:
    # JSON writes an emoji as two escapes, which PyYAML leaves apart.
    return event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _explain_lone_key(key: str, section: Section) -> str:
    """Inside braces a comma ends a value, so {lr: 0,5} would silently set lr to 0."""
    previous = next(reversed(section.values()), None)
    if isinstance(previous, SpelledInt) and re.fullmatch(r"[0-9]{1,20} ?%?", key):
        fix = f"{previous.text}.{key}"
        if previous != 0 and len(key) == 3 and key.isdigit():
            fix = f"{previous.text}{key} or {fix}"
        return f"the comma in {previous.text},{key} ends the value. Write {fix}."
    return (
        f"{show(key)} has no value. Write `key: value` with a space after the colon, "
        "and lists in square brackets."
    )
