"""Show how far a long job is: rich's bar on a terminal, and for the commands lines in a log."""

from __future__ import annotations

import datetime
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import TypeVar

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_LINES = 15


class _Log:
    def __init__(self, write: Callable[[str], None]) -> None:
        self.write, self.last_line = write, time.monotonic()
        self.depth = 0  # of the jobs that run inside each other

    def track(self, items: Iterable[_Item], description: str, total: int | None) -> Iterator[_Item]:
        """A line now and then, and one at the end of a job that is not part of another."""
        began, done, of_total = time.monotonic(), 0, "" if total is None else f" of {total}"
        self.depth += 1
        try:
            for done, item in enumerate(items, start=1):
                yield item
                now = time.monotonic()
                if done != total and now - self.last_line >= _SECONDS_BETWEEN_LINES:
                    left = total and f", {clock_time((now - began) / done * (total - done))} left"
                    self.write(f"{description}: {done}{of_total}{left or ''}")
                    self.last_line = now
        finally:
            self.depth -= 1
        if not self.depth:
            self.last_line = time.monotonic()
            self.write(f"{description}: {done}{of_total} in {clock_time(self.last_line - began)}")


_logs: list[_Log] = []


@contextmanager
def logging_progress(write: Callable[[str], None]) -> Iterator[None]:
    """Meanwhile, jobs that have no terminal for a bar hand lines to `write`."""
    _logs.append(_Log(write))
    try:
        yield
    finally:
        _logs.pop()


def track(iterable: Iterable[_Item], description: str, total: int | None = None) -> Iterator[_Item]:
    """Yield `iterable` under a bar on stderr, which is left out when that is no terminal."""
    if total is None and isinstance(iterable, Sized):
        total = len(iterable)
    if sys.stderr is None or not sys.stderr.isatty():
        return _logs[-1].track(iterable, description, total) if _logs else iter(iterable)
    return _under_bar(iterable, description, total)


def _under_bar(iterable: Iterable[_Item], description: str, total: int | None) -> Iterator[_Item]:
    # Importing rich takes time that a process without a terminal need not spend.
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        # Redirection sends what is printed to the bar's stream, and so out of `> file`.
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    ) as bar:
        yield from bar.track(iterable, total=total, description=description)


def clock_time(seconds: float) -> str:
    """A duration as h:mm:ss."""
    return str(datetime.timedelta(seconds=round(seconds)))
