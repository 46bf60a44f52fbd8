"""Show how far a long job is: a bar on a terminal, and for the commands lines in a log."""

from __future__ import annotations

import datetime
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_LINES = 15


@dataclass
class _Log:
    write: Callable[[str], None]
    last_line: float
    depth: int = 0  # of the jobs that run inside each other


_logs: list[_Log] = []


@contextmanager
def logging_progress(write: Callable[[str], None]) -> Iterator[None]:
    """Meanwhile, jobs that have no terminal for a bar hand lines to `write`."""
    _logs.append(_Log(write, time.monotonic()))
    try:
        yield
    finally:
        _logs.pop()


def track(iterable: Iterable[_Item], description: str, total: int | None = None) -> Iterator[_Item]:
    """Yield `iterable` under a bar on stderr, which is left out when that is no terminal."""
    if total is None and isinstance(iterable, Sized):
        total = len(iterable)
    if sys.stderr is not None and sys.stderr.isatty():
        return _under_bar(iterable, description, total)
    return _in_lines(iterable, description, total, _logs[-1]) if _logs else iter(iterable)


def clock_time(seconds: float) -> str:
    """A duration as h:mm:ss."""
    return str(datetime.timedelta(seconds=round(seconds)))


def _in_lines(
    iterable: Iterable[_Item], description: str, total: int | None, log: _Log
) -> Iterator[_Item]:
    """A line now and then, and one at the end of a job that is not part of another."""
    began, done = time.monotonic(), 0

    def write(ending: str) -> None:
        log.write(f"{description}: {done}{'' if total is None else f' of {total}'}{ending}")
        log.last_line = time.monotonic()

    log.depth += 1
    try:
        for done, item in enumerate(iterable, start=1):
            yield item
            now = time.monotonic()
            if done != total and now - log.last_line >= _SECONDS_BETWEEN_LINES:
                left = clock_time((now - began) / done * (total - done)) if total else None
                write(f", {left} left" if left else "")
    finally:
        log.depth -= 1
    if not log.depth:
        write(f" in {clock_time(time.monotonic() - began)}")


def _under_bar(iterable: Iterable[_Item], description: str, total: int | None) -> Iterator[_Item]:
    # Importing rich takes time that a process without a terminal need not spend.
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        # Redirection sends what is printed to the bar's stream, and so out of `> file`.
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    ) as bar:
        yield from bar.track(iterable, total=total, description=description)
