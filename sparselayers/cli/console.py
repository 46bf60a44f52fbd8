"""What the commands share."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import io
import os
import sys
from collections.abc import Iterator


class CommandError(Exception):
    """A mistake of the user's, which is reported without a traceback."""


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """The library raises TypeError or ValueError for a bad input."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise CommandError(str(error)) from None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise CommandError(
            f'this needs {module}. Install it with: pip install "sparselayers[{extra}]"'
        )


def package_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def print_utf8() -> None:
    """Windows gives a pipe or a file its legacy code page, in which a recipe cannot be read."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)


def printable(text: str) -> str:
    """Names come from files, and must not reach the terminal as control codes."""
    return text if text.isprintable() else ascii(text)


def say(message: str) -> None:
    """Tell of progress. Under torchrun only the first process does."""
    if os.environ.get("RANK", "0") == "0":
        # Ctrl-C ends a `tee` first, and may come in the middle of a line. The run must still save.
        # Windows reports a closed pipe as an invalid argument.
        with contextlib.suppress(OSError, RuntimeError):
            print(message, file=sys.stderr, flush=True)
