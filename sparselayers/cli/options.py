"""The arguments and checks that the commands for Hugging Face models share."""

from __future__ import annotations

import argparse
from pathlib import Path

from sparselayers.checkpoint.files import as_path, staging_folder
from sparselayers.cli.console import CommandError
from sparselayers.pruning.recipe import Recipe

DTYPES = ("float32", "bfloat16", "float16")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a local folder")
    parser.add_argument(
        "--recipe", required=True, help="a YAML file, or just a sparsity such as 0.5 or 2:4"
    )
    parser.add_argument("--out", required=True, type=as_path, metavar="DIR", help="where to save")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def check_has_rules(recipe: Recipe) -> None:
    if not recipe.prune:
        raise CommandError(f"{recipe.location}: there is no `prune:` section. Add a rule.")


def check_out(out: Path, source: Path) -> None:
    if out.is_dir() and source.is_dir() and out.samefile(source):
        raise CommandError(f"--out {out} would overwrite the model itself. Give another folder.")
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise CommandError(f"expected a folder for --out, but {existing} is a file.")
    with staging_folder(existing):  # raises now, and not after the work, if it cannot be written
        pass
