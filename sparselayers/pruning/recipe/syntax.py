"""Say what is wrong with text that is not the YAML it looks like, and how to mend it."""

from __future__ import annotations

import re
import unicodedata

import yaml

from sparselayers.pruning.recipe.values import show

_INVISIBLE = re.compile("[\u00a0\u2000-\u200b\u202f\u2060\u3000\ufeff]")
_CURLY_QUOTES = tuple("“”„‘’«")
_UNQUOTED_GLOB = re.compile(r"(?:^|[\s\[,])(\*[^\s,\]}]*)")


def find_lookalike(text: str, *, quoted: bool) -> str | None:
    """Describe a character that a word processor or a wrong encoding left in a key or value."""
    if "\N{REPLACEMENT CHARACTER}" in text:
        return f"{show(text)} holds bytes that are not UTF-8. Save the file as UTF-8."
    if quoted:
        return None
    if text.startswith(_CURLY_QUOTES):
        return f'{show(text)} is in curly quotes, which YAML keeps as text. Use straight ones: ".'
    if text.startswith(("\N{EN DASH}", "\N{EM DASH}", "\N{BULLET}")):
        return f"{show(text)} starts with a typographic dash or bullet. Type a hyphen: -."
    return _find_invisible(text)


def explain_syntax_error(error: yaml.YAMLError, text: str) -> tuple[int, str]:
    """Return the line of a PyYAML error, counted from 1, and its cause and fix."""
    if isinstance(error, yaml.reader.ReaderError):
        return text.count("\n", 0, error.position) + 1, (
            f"the control character U+{ord(text[error.position]):04X} is not allowed. "
            "Remove it, and check that this is a text file."
        )
    problem = getattr(error, "problem", None) or "unreadable text"
    context = getattr(error, "context", None) or ""
    mark = getattr(error, "problem_mark", None)
    # These are noticed only some lines after the mistake.
    if re.search("simple key|quoted scalar|flow (sequence|mapping)", context):
        mark = getattr(error, "context_mark", None) or mark
    index = mark.index if mark else 0
    number = text.count("\n", 0, index) + 1
    line = text.split("\n")[number - 1]
    return number, _find_invisible(line) or _explain(problem, context, line)


def _find_invisible(text: str) -> str | None:
    if match := _INVISIBLE.search(text):
        return (
            f"{show(text)} holds an invisible {unicodedata.name(match[0]).lower()} "
            f"(U+{ord(match[0]):04X}). Delete it, or type an ordinary space."
        )
    return None


def _explain(problem: str, context: str, line: str) -> str:
    if line.lstrip().startswith("```"):
        return "a Markdown code fence was copied with the recipe. Delete the ``` lines."
    if "alias" in context:
        glob = _UNQUOTED_GLOB.search(line)
        example = glob[1][:80] if glob else "*.ffn.*"
        return f'YAML reads a leading * as an alias. Quote it: "{example}".'
    if "'\\t'" in problem:
        return "a tab indents this line, which YAML forbids. Indent with spaces."
    if "escape" in problem:
        return "a backslash inside double quotes starts an escape. Use single quotes: 're:fc\\d'."
    if "quoted scalar" in context:
        fix = "Close the quote that opens on this line."
    elif "flow" in context:
        fix = "Close each [ and {, separate entries with commas, and quote text with [ ] or ?."
    elif "simple key" in context:
        fix = "Put a colon and a space after the key, or # before a comment."
    elif "mapping values" in problem:
        fix = (
            "Line up the keys of a section, check that the key above has a colon and a space "
            "after it, and quote text that holds `: `."
        )
    elif "cannot start any token" in problem:
        fix = "Quote the value, or remove the character."
    else:
        fix = "Line up the entries of a section, and quote text with special characters."
    return f"not valid YAML: {problem[:200]}. {fix}"
