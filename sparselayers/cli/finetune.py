"""Prune a Hugging Face model while it trains, then score it against the dense one."""

from __future__ import annotations

import argparse
import itertools

from sparselayers.checkpoint.files import as_path
from sparselayers.cli import options
from sparselayers.cli.console import CommandError, require
from sparselayers.cli.data.folders import find_splits
from sparselayers.cli.training.settings import settings_of
from sparselayers.pruning.recipe import as_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument(
        "--data",
        required=True,
        type=as_path,
        metavar="PATH",
        help="text, a table of texts and labels, a folder of images for each class, or a folder "
        "with parts named train and validation",
    )
    parser.add_argument(
        "--eval",
        type=as_path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="what to score on (default: the validation part of --data, or a held-out sample)",
    )
    parser.add_argument("--teacher", metavar="MODEL", help="what to distil from (default: MODEL)")
    parser.add_argument(
        "--dtype",
        choices=options.DTYPES,
        default="float32",
        help="what to save and score in (default: float32)",
    )
    parser.add_argument("--cpu", action="store_true", help="train on the CPU even with a GPU")
    parser.add_argument(
        "--restart", action="store_true", help="discard an unfinished run in DIR, not resume it"
    )


def run(arguments: argparse.Namespace) -> int:
    # Everything that can be checked without the model comes before its download.
    recipe = as_recipe(arguments.recipe)
    options.check_has_rules(recipe)
    options.prepare_quantizing(arguments)
    settings = settings_of(recipe)
    if arguments.teacher is not None and settings.distill is None:
        raise CommandError("--teacher is given, but the recipe has `distill: false`. Remove one.")
    for path in (arguments.data, *arguments.eval):
        if not path.exists():
            raise CommandError(f"expected data at {path}, got no such file or folder.")
    for source in filter(None, (arguments.model, arguments.teacher)):
        options.check_out(arguments.out, as_path(source))
    for path in itertools.chain(*find_splits(arguments.data), arguments.eval):
        if arguments.out.resolve().is_relative_to(path.resolve()):
            raise CommandError(
                f"--out {arguments.out} is inside {path}, where it could be taken for data. "
                "Give another folder."
            )
    for module in ("transformers", "accelerate", "datasets", "PIL"):
        require(module, extra="finetune")
    from sparselayers.cli.training import session  # takes seconds, which other commands need not

    session.finetune(arguments, recipe, settings)
    return 0
