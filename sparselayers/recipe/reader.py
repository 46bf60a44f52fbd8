"""Read a YAML file into plain data that knows its lines.

PyYAML parses and composes, but does not make the values: it would read `2:4` as 124 and `1e-3` as
text, keep the last of two equal keys, and set no limits.
"""

import copy
import json
import os
import re
from typing import Any

import yaml

from sparselayers.core.errors import RecipeError
from sparselayers.recipe import source, syntax
from sparselayers.recipe.source import FieldError, LocatedDict, LocatedList
from sparselayers.recipe.values import parse_plain, show

_CORE = "tag:yaml.org,2002:"
_DATA_TAGS = {_CORE + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}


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
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    text = re.sub(r"\r\n?", "\n", text).lstrip("\ufeff").removesuffix("\x1a")
    try:
        return _Loader(text, file).read()
    except yaml.YAMLError as error:
        line, explanation = syntax.explain_syntax_error(error, text)
        raise RecipeError(f"{file}:{line}: {explanation}") from None


class _Loader(yaml.BaseLoader):
    DEFAULT_SCALAR_TAG = ""  # type: ignore[misc]  # tells no tag from `!!str`

    def __init__(self, text: str, file: str) -> None:
        super().__init__(text)
        self._file = file
        self._depth = self._count = self._last_line = 0

    def read(self) -> LocatedDict:
        root = None
        while not self.check_event(yaml.StreamEndEvent):
            if not isinstance(self.get_event(), yaml.DocumentStartEvent):
                continue
            node = self.compose_node(None, None)
            if (value := self._value(node, depth=1)) is None:
                continue
            if root is not None:
                raise self._error(node, "a second document starts here. Remove the `---` above.")
            if not isinstance(value, LocatedDict):
                fix = "Put a colon and a space after each key, and rules under `prune:`."
                raise self._error(node, f"expected `key: value` pairs, got {show(value)}. {fix}")
            root = value
        if root is None:
            raise RecipeError(f"{self._file}:1: the recipe is empty. Try `sparsity: 0.9`.")
        return root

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

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Refuse what a finished node no longer shows. `index` is the key's node for a value."""
        if isinstance(index, yaml.Node):
            if not isinstance(index, yaml.ScalarNode):
                raise self._error(index, "expected a name as the key. Write `key: value`.")
            if parent.flow_style and not self.check_token(yaml.ValueToken):
                raise self._error(index, syntax.explain_lone_key(index.value, parent))
        event: Any = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._error(event, syntax.explain_alias(event.anchor))
            node: Any = copy.copy(super().compose_node(parent, index))
            node.start_mark = event.start_mark  # errors name the alias's line
            return node
        if event.tag is not None and event.tag not in _DATA_TAGS:
            raise self._error(event, syntax.explain_tag(event.tag.replace(_CORE, "!!")))
        if isinstance(event, yaml.ScalarEvent):
            # JSON writes an emoji as two escapes, which PyYAML leaves apart.
            event.value = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            if problem := syntax.find_lookalike(event.value, quoted=event.style is not None):
                raise self._error(event, problem)
        # PyYAML would let a node hold its own alias, and refuse a name that is used again.
        anchor, event.anchor = event.anchor, None
        self._depth += 1
        self._check_limits(event.start_mark.line, self._depth)
        node = self.anchors[anchor] = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _value(self, node: Any, depth: int) -> Any:
        """Make a node's value. Aliases are expanded, so they count as all that they stand for."""
        is_scalar = isinstance(node, yaml.ScalarNode)
        # Long text counts for more, or aliases could repeat it into gigabytes.
        self._count += 1 + (len(node.value) // 100 if is_scalar else 0)
        # Inside an alias, the last line reached is the alias's own.
        self._last_line = max(self._last_line, node.start_mark.line)
        self._check_limits(self._last_line, depth)
        if is_scalar:
            is_text = node.tag == _CORE + "str" if node.tag else node.style is not None
            return node.value if is_text else parse_plain(node.value, node.tag == _CORE + "float")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        items = LocatedList(self._locate(node))
        items.extend(self._value(item, depth + 1) for item in node.value)
        items.locations.update(enumerate(map(self._locate, node.value)))
        return items

    def _mapping(self, node: Any, depth: int) -> LocatedDict:
        mapping, merged = LocatedDict(self._locate(node)), []
        for key, item in node.value:
            self._value(key, depth + 1)  # keys count too
            if key.value in mapping:
                raise self._error(key, syntax.explain_repeat(key.value, mapping))
            value = self._value(item, depth + 1)
            if key.value == "<<" and key.style is None:
                others = value if isinstance(value, list) else [value]
                if not all(isinstance(other, LocatedDict) for other in others):
                    raise self._error(key, "`<<` merges mappings only. Write `<<: *anchor`.")
                merged += others
            else:
                mapping[key.value], mapping.locations[key.value] = value, self._locate(key)
        for other in merged:
            for name in other:
                mapping.setdefault(name, other[name])
                mapping.locations.setdefault(name, other.locations[name])
        return mapping

    def _check_limits(self, line: int, depth: int) -> None:
        try:
            source.check_limits(self._count, depth)
        except FieldError as error:
            raise RecipeError(f"{self._file}:{line + 1}: {error}") from None

    def _locate(self, node: Any) -> str:
        return f"{self._file}:{node.start_mark.line + 1}"

    def _error(self, node: Any, problem: str) -> RecipeError:
        return RecipeError(f"{self._locate(node)}: {problem}")
