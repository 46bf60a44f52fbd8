"""Prune a Hugging Face model while it trains, then score it against the dense one."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from sparselayers.checkpoint.files import as_path
from sparselayers.cli import options
from sparselayers.cli.console import CommandError
from sparselayers.cli.data.folders import entries_of, splits_named_by
from sparselayers.cli.training.settings import settings_of

_DATA_HELP = "text, a table, or a folder of these or of images; labels and splits are optional"
_SPEEDUP_HELP = "choose the depth and sparsity that run N times as fast, in the same precision"
_EVAL_HELP = "what to score on (default: the validation part of --data, or a held-out sample)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, needs_recipe=False)
    options.add_path(parser, "--out", "where to save", metavar="DIR", required=True)
    options.add_path(parser, "--data", _DATA_HELP, required=True)
    options.add_path(parser, "--eval", _EVAL_HELP, nargs="+", action="extend", default=[])
    parser.add_argument("--speedup", type=float, metavar="N", help=_SPEEDUP_HELP)
    parser.add_argument("--minutes", type=float, help="how long --speedup may train (default: 25)")
    parser.add_argument("--max-length", type=options.count, metavar="N", help="tokens in a text")
    parser.add_argument("--teacher", metavar="MODEL", help="what to distil from (default: MODEL)")
    parser.add_argument(
        "--dtype", choices=options.DTYPES, help="what to save and score in (default: the model's)"
    )
    parser.add_argument("--cpu", action="store_true", help="train on the CPU even with a GPU")
    parser.add_argument(
        "--restart", action="store_true", help="discard an unfinished run in DIR, not resume it"
    )


def run(arguments: argparse.Namespace) -> None:
    # Everything that can be checked without the model comes before its download.
    _check_goal(arguments)
    recipe = options.read_recipe(arguments)
    settings = settings_of(recipe, max_length=arguments.max_length)
    if arguments.speedup and settings.distill is None:
        raise CommandError("--speedup trains by distillation. Remove `distill: false`.")
    if arguments.teacher is not None and settings.distill is None:
        raise CommandError("--teacher is given, but the recipe has `distill: false`. Remove one.")
    for source in filter(None, (arguments.model, arguments.teacher)):
        options.check_out(arguments.out, as_path(source))
    for path in (arguments.data, *arguments.eval):
        options.check_exists(path)
        _check_apart(arguments.out, path, has_splits=path is arguments.data)
    from sparselayers.cli.training import session  # takes seconds, which other commands need not

    session.finetune(arguments, recipe, settings)


def _check_goal(arguments: argparse.Namespace) -> None:
    if arguments.speedup is None:
        if arguments.recipe is None:
            raise CommandError("give a --recipe, or a goal such as --speedup 2.5.")
        if arguments.minutes is not None:
            raise CommandError("--minutes goes with --speedup. A recipe has `train: epochs`.")
        return
    arguments.minutes = 25.0 if arguments.minutes is None else arguments.minutes
    for name, least in (("speedup", 1), ("minutes", 0)):
        if not least < (value := getattr(arguments, name)) < math.inf:
            raise CommandError(f"expected --{name} to be a number above {least}, got {value:g}.")
    arguments.quantize_dense |= arguments.quantize  # like the dense model that it is timed against


def _check_apart(out: Path, data: Path, *, has_splits: bool) -> None:
    """Refuse an `out` inside the data. Beside the splits of a folder it is not read."""
    entries = entries_of(data) if has_splits and data.is_dir() else []
    names = {entry: splits_named_by(Path(entry.name))[0] for entry in entries}
    is_split = any(splits and splits != ["train"] for splits in names.values())
    for path in [entry for entry in entries if names[entry]] if is_split else [data]:
        if out.resolve().is_relative_to(path.resolve()):
            raise CommandError(
                f"--out {out} is inside {path}, where it could be taken for data. "
                "Give another folder."
            )
