"""A progress bar for long jobs."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")


def track(iterable: Iterable[_Item], description: str, total: int | None = None) -> Iterator[_Item]:
    """Yield `iterable` under a bar on stderr, which is left out when that is no terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield from iterable
        return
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
