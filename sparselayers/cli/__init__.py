"""The `sparselayers` command."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from sparselayers import __version__
from sparselayers.cli import check, compare, doctor, finetune, inspect, plan, prune
from sparselayers.cli.console import CommandError, print_utf8, say
from sparselayers.core.errors import CheckpointError, RecipeError
from sparselayers.core.progress import logging_progress

_COMMANDS = {
    "prune": prune,
    "plan": plan,
    "finetune": finetune,
    "compare": compare,
    "inspect": inspect,
    "check": check,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success and 1 for a bad input. A bad command line exits with 2."""
    print_utf8()
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), logging_progress(say):
            warnings.showwarning = _show_warning
            status: int = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would complain again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CommandError, RecipeError, CheckpointError, OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparselayers",
        description="Prune, fine-tune and compare models, and look at recipes and saved models.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = command.__doc__
        command.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    say(f"warning: {message}")
