"""The `sparselayers` command."""

from __future__ import annotations

import argparse
import io
import linecache
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from sparselayers import __version__
from sparselayers.cli import check, compare, doctor, finetune, inspect, plan, prune
from sparselayers.cli.console import CommandError, say
from sparselayers.core.progress import logging_progress

_COMMANDS = (prune, plan, finetune, compare, inspect, check, doctor)
_EXTRAS = dict.fromkeys(["transformers", "accelerate", "PIL", "pyarrow"], "hf")
_EXTRAS |= {"sentence_transformers": "hf", "huggingface_hub": "hf", "matplotlib": "plot"}


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success and 1 for a bad input. A bad command line exits with 2."""
    # Windows gives a pipe or a file its legacy code page, in which a recipe cannot be read.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), logging_progress(say):
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            status = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would complain again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CommandError, ImportError, OSError, TypeError, ValueError) as error:
        if isinstance(error, TypeError | ValueError) and not _is_refusal(error):
            raise
        missing = str(error.name).partition(".")[0] if type(error) is ModuleNotFoundError else ""
        fix = f'. Run: pip install "sparselayers[{_EXTRAS[missing]}]"' if missing in _EXTRAS else ""
        print(f"error: {error}{fix}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return status


def _is_refusal(error: Exception) -> bool:
    """Whether a check of the input raised it. Any other is a bug, and keeps its traceback."""
    *_, (frame, number) = traceback.walk_tb(error.__traceback__)
    is_checker = str(frame.f_globals.get("__name__")).startswith(("sparselayers", "transformers"))
    statement = linecache.getline(frame.f_code.co_filename, number).strip()
    return is_checker and statement.startswith("raise ")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparselayers",
        description="Prune, fine-tune and compare models, and look at recipes and saved models.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        own = commands.add_parser(name, help=summary, description=summary)
        own.set_defaults(run=command.run)
        command.add_arguments(own)
    return parser
