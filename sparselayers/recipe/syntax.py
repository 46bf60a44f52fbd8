"""Say what is wrong with text that is not the YAML it looks like, and how to mend it."""

import re
import unicodedata
from typing import Any

import yaml

from sparselayers.recipe.source import SpelledInt
from sparselayers.recipe.values import show

# By words in PyYAML's complaint. The first that matches wins.
_FIXES = {
    r"'\t'": "A tab indents this line. Indent with spaces.",
    "escape": r"In double quotes, a backslash starts an escape. Use single quotes: 're:fc\d'.",
    "quoted scalar": "Close the quote that opens on this line.",
    "flow": "Close each [ and {, separate entries with commas, and quote text with [ ] or ?.",
    "simple key": "Put a colon and a space after the key, or # before a comment.",
    "mapping values": "Line up the keys of a section, check that the key above has a colon and a "
    "space after it, and quote text that holds `: `.",
    "cannot start any token": "Quote the value, or remove the character.",
    "": "Line up the entries of a section, and quote text with special characters.",
}


def explain_syntax_error(error: Any, text: str) -> tuple[int, str]:
    """Return the line of a PyYAML error, counted from 1, and its cause and fix."""
    if isinstance(error, yaml.reader.ReaderError):
        cause = f"the control character U+{ord(text[error.position]):04X} is not allowed."
        return text.count("\n", 0, error.position) + 1, f"{cause} Remove it. Is this a text file?"
    complaint = f"{error.context}: {error.problem}"
    # These are noticed only some lines after the mistake.
    is_late = re.search("simple key|quoted scalar|flow (sequence|mapping)", complaint)
    above = text.count("\n", 0, (error.context_mark if is_late else error.problem_mark).index)
    line = text.split("\n")[above]
    fix = next(fix for words, fix in _FIXES.items() if words in complaint)
    if "alias" in complaint:
        glob = re.search(r"(?<![^\s\[,])\*[^\s,\]}]{0,80}", line)
        fix = f'YAML reads a leading * as an alias. Quote it: "{glob[0] if glob else "*.ffn.*"}".'
    return above + 1, _find_invisible(line) or f"not valid YAML. {fix} ({error.problem[:200]})"


def find_lookalike(text: str, *, quoted: bool) -> str | None:
    """Describe a character that a word processor or a wrong encoding left in a key or value."""
    if "\N{REPLACEMENT CHARACTER}" in text:
        return f"{show(text)} holds bytes that are not UTF-8. Save the file as UTF-8."
    if quoted:
        return None
    if text.startswith(tuple("“”„‘’«")):
        return f'{show(text)} is in curly quotes, which YAML keeps as text. Use straight ones: ".'
    if text.startswith(("\N{EN DASH}", "\N{EM DASH}", "\N{BULLET}")):
        return f"{show(text)} starts with a typographic dash or bullet. Type a hyphen: -."
    return _find_invisible(text)


def _find_invisible(text: str) -> str | None:
    if match := re.search("[\u00a0\u2000-\u200b\u202f\u2060\u3000\ufeff]", text):
        name = f"{unicodedata.name(match[0]).lower()} (U+{ord(match[0]):04X})"
        return f"{show(text)} holds an invisible {name}. Delete it, or type an ordinary space."
    return None


def explain_lone_key(key: str, before: object) -> str:
    """Inside braces a comma ends a value, so {lr: 0,5} would silently set lr to 0."""
    if isinstance(before, SpelledInt) and re.fullmatch(r"[0-9]{1,20} ?%?", key):
        whole = before.text
        thousands = f"{whole}{key} or " if before and len(key) == 3 and key.isdigit() else ""
        return f"the comma in {whole},{key} ends the value. Write {thousands}{whole}.{key}."
    fix = "Write `key: value` with a space after the colon, and lists in square brackets."
    return f"{show(key)} has no value. {fix}"
