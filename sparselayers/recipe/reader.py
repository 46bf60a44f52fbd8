"""Read a YAML file into plain data that knows its lines.

PyYAML parses, but does not make the values: it would read `2:4` as 124 and `1e-3` as text, keep
the last of two equal keys, and set no limits.
"""

import io
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import yaml

from sparselayers.core.errors import RecipeError
from sparselayers.recipe import source
from sparselayers.recipe.source import FieldError, LocatedDict, LocatedList
from sparselayers.recipe.values import parse_plain, show

_CORE = "tag:yaml.org,2002:"
_DATA_TAGS = {_CORE + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}
# By words in PyYAML's complaint. The first that matches wins.
_FIXES = {
    r"'\t'": "A tab indents this line. Indent with spaces.",
    "alias": 'YAML reads a leading * as an alias. Quote a glob, as in "*.ffn.*".',
    "escape": r"In double quotes, a backslash starts an escape. Use single quotes: 're:fc\d'.",
    "quoted scalar": "Close the quote that opens on this line.",
    "flow": "Close each [ and {, separate entries with commas, and quote text with [ ] or ?.",
    "simple key": "Put a colon and a space after the key, or # before a comment.",
    "mapping values": "Line up the keys of a section, check that the key above has a colon and a "
    "space after it, and quote text that holds `: `.",
    "cannot start any token": "Quote the value, or remove the character.",
    "": "Line up the entries of a section, and quote text with special characters.",
}


def read_yaml(file: str) -> LocatedDict:
    try:
        with open(os.path.expanduser(file), "rb") as stream:
            raw = stream.read(source.MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RecipeError(f"{file}: cannot read the recipe: {cause}. Name a YAML file.") from None
    if len(raw) > source.MAX_BYTES:
        raise RecipeError(f"{file}: over {source.MAX_BYTES // 1024} KiB. Is it really a recipe?")
    # YAML tells its encodings apart as JSON does. A bad byte is harmless in a comment.
    text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors="replace").read()
    try:
        return _Reader(text, file).read()
    except yaml.reader.ReaderError as error:
        position = error.position
        problem = f"Remove the control character U+{ord(text[position]):04X}. Is this a text file?"
    except yaml.MarkedYAMLError as error:
        complaint = f"{error.context}: {error.problem}"
        # These are noticed only some lines after the mistake.
        is_late = re.search("simple key|quoted scalar|flow (sequence|mapping)", complaint)
        position = getattr(error.context_mark if is_late else error.problem_mark, "index", 0)
        fix = next(fix for words, fix in _FIXES.items() if words in complaint)
        problem = f"not valid YAML. {fix} ({error.problem!s:.200})"
    line = text.count("\n", 0, position) + 1
    raise RecipeError(f"{file}:{line}: {problem}")


class _Parser(yaml.BaseLoader):
    def scan_to_next_token(self) -> None:
        # YAML forbids tabs as indentation only, but PyYAML rejects them between tokens too.
        super().scan_to_next_token()
        while gap := re.compile(r"\t[ \t]*([\0\n#]?)").match(self.buffer, self.pointer):
            is_first = not self.buffer[self.pointer - self.column : self.pointer].strip()
            if is_first and not gap[1] and not self.flow_level:
                return
            self.forward(gap.start(1) - self.pointer)
            super().scan_to_next_token()

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError) as error:  # PyYAML lets these escape: "\UFFFFFFFF"
            raise yaml.MarkedYAMLError(problem=str(error), problem_mark=self.get_mark()) from None


class _Reader:
    """Makes values of the parser's events."""

    def __init__(self, text: str, file: str) -> None:
        self._text, self._file, self._events = text, file, yaml.parse(text, _Parser)
        self._depths: list[int] = []  # one for each value so far, with aliases expanded
        self._anchors: dict[str, tuple[Any, list[int]]] = {}  # a value and its relative depths

    def read(self) -> LocatedDict:
        root = None
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent) or (value := self._value(event, 1)) is None:
                continue
            if root is not None:
                raise self._error(event, "a second document starts here. Remove the `---` above.")
            if not isinstance(value, LocatedDict):
                fix = "Put a colon and a space after each key, and rules under `prune:`."
                raise self._error(event, f"expected `key: value` pairs, got {show(value)}. {fix}")
            root = value
        if root is None:
            raise RecipeError(f"{self._file}:1: the recipe is empty. Try `sparsity: 0.9`.")
        return root

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if (name := str(event.anchor)) not in self._anchors:
                cause = f"YAML reads *{name} as an alias, and no complete &{name} comes before it."
                raise self._error(event, f'{cause} If it is a glob, quote it: "*{name}".')
            value, depths = self._anchors[name]
            self._count(event, [depth + each for each in depths])
            return value
        if event.tag is not None and event.tag not in _DATA_TAGS:
            tag = show(event.tag.replace(_CORE, "!!"))
            fix = "Remove it, or quote text that starts with `!`."
            raise self._error(event, f"{tag} is a tag, and a recipe holds data only. {fix}")
        start = len(self._depths)
        # Long text counts for more, or aliases could repeat it into gigabytes.
        self._count(event, [depth] * (1 + len(getattr(event, "value", "")) // 100))
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(event, depth)
        else:
            value = LocatedList(self._locate(event))
            for index, item in enumerate(self._children()):
                value.append(self._value(item, depth + 1))
                value.locations[index] = self._locate(item)
        if event.anchor:
            self._anchors[event.anchor] = value, [each - depth for each in self._depths[start:]]
        return value

    def _scalar(self, event: Any) -> object:
        # JSON writes an emoji as two escapes, which PyYAML leaves apart.
        event.value = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if "\N{REPLACEMENT CHARACTER}" in event.value:
            problem = f"{show(event.value)} holds bytes that are not UTF-8."
            raise self._error(event, f"{problem} Save the file as UTF-8.")
        is_text = event.tag == _CORE + "str" if event.tag else event.style is not None
        return event.value if is_text else parse_plain(event.value, event.tag == _CORE + "float")

    def _mapping(self, start: Any, depth: int) -> LocatedDict:
        mapping, merged = LocatedDict(self._locate(start)), []
        for key in self._children():
            name = self._value(key, depth + 1)
            if not isinstance(name := getattr(key, "value", name), str):
                raise self._error(key, "expected a name as the key. Write `key: value`.")
            if name in mapping:
                line = mapping.locations[name].rpartition(":")[2]
                problem = f"the key {show(name)} was already given on line {line}."
                raise self._error(key, f"{problem} Remove one, or start a list entry with `- `.")
            item: Any = next(self._events)
            between = self._text[key.end_mark.index : item.start_mark.index]
            if start.flow_style and ":" not in between:  # {lr: 0,5} would silently set lr to 0
                fix = "Put a space after the colon, a list in [ ], and no comma in a number."
                raise self._error(key, f"{show(name)} has no value. {fix}")
            value = self._value(item, depth + 1)
            if name == "<<" and getattr(key, "style", None) is None:
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, LocatedDict) for other in merged):
                    raise self._error(key, "`<<` merges mappings only. Write `<<: *anchor`.")
            else:
                mapping[name], mapping.locations[name] = value, self._locate(key)
        for other in merged:
            for name in other:
                mapping.setdefault(name, other[name])
                mapping.locations.setdefault(name, other.locations[name])
        return mapping

    def _children(self) -> Iterator[Any]:
        """The first event of each item, up to the end of the present list or mapping."""
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, event: Any, depths: list[int]) -> None:
        self._depths += depths
        try:
            source.check_limits(len(self._depths), max(depths))
        except FieldError as error:
            raise self._error(event, str(error)) from None

    def _locate(self, event: Any) -> str:
        return f"{self._file}:{event.start_mark.line + 1}"

    def _error(self, event: Any, problem: str) -> RecipeError:
        return RecipeError(f"{self._locate(event)}: {problem}")
