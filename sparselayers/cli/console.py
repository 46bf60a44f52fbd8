"""How the commands report progress and errors."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator


class CommandError(Exception):
    """A mistake of the user's, which is reported without a traceback."""


@contextlib.contextmanager
def failing_with(problem: str, fix: str = "") -> Iterator[None]:
    """Report any exception of another library, with its message between `problem` and `fix`."""
    try:
        yield
    except Exception as error:
        raise CommandError(f"{problem}: {first_line(error)}. {fix}".rstrip()) from None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def printable(text: str) -> str:
    """Escape a name from a file, so that no control code reaches the terminal."""
    return text if text.isprintable() else ascii(text)


def say(message: str) -> None:
    """Print a line of progress to stderr. Under torchrun only the first process does."""
    if os.environ.get("RANK", "0") == "0":
        # Ctrl-C ends a `tee` first, and may come in the middle of a line. The run must still save.
        # Windows reports a closed pipe as an invalid argument.
        with contextlib.suppress(OSError, RuntimeError):
            print(message, file=sys.stderr, flush=True)
