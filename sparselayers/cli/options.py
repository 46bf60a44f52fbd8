"""The arguments and checks that the commands for Hugging Face models share."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from sparselayers.checkpoint.encoding import VERSIONS
from sparselayers.checkpoint.files import as_path, staging_folder
from sparselayers.cli.console import CommandError, say
from sparselayers.inference.quantization import quantize
from sparselayers.nn.slot import sparse_slots
from sparselayers.pruning.report import LargerThanDense
from sparselayers.recipe import Recipe, as_recipe

DTYPES = ("float32", "bfloat16", "float16")
MODEL_HELP = "a name on the Hugging Face Hub, or a local folder"


def add_path(parser: argparse.ArgumentParser, name: str, help: str, **options: Any) -> None:
    parser.add_argument(name, type=as_path, help=help, **{"metavar": "PATH", **options})


def add_count(parser: argparse.ArgumentParser, name: str, default: int, help: str) -> None:
    help = f"{help} (default: {default})"
    parser.add_argument(name, type=count, default=default, metavar="N", help=help)


def add_model_arguments(parser: argparse.ArgumentParser, *, needs_recipe: bool = True) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument(
        "--recipe", required=needs_recipe, help="a YAML file, or just a sparsity such as 0.5 or 2:4"
    )
    parser.add_argument("--quantize", action="store_true", help="save the sparse layers in int8")
    parser.add_argument(
        "--quantize-dense",
        action="store_true",
        help="like --quantize, and the other linear layers too, such as a tied head",
    )
    parser.add_argument(
        "--format",
        type=int,
        choices=VERSIONS,
        help="of the file; every release reads 1 (default: 1 for a float model at 80%% or more)",
    )


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="where to work (default: cpu)")
    parser.add_argument("--dtype", choices=DTYPES, help="what to work in (default: the model's)")


def read_recipe(arguments: argparse.Namespace) -> Recipe:
    """Read --recipe, and check it and the other arguments of `add_model_arguments`."""
    recipe = as_recipe({} if arguments.recipe is None else arguments.recipe)
    prunes = bool(recipe.prune) or recipe.depth is not None
    if getattr(arguments, "speedup", None) is None:
        if not prunes:
            raise CommandError(f"{recipe.location}: there is no `prune:` section. Add a rule.")
    elif prunes:
        raise CommandError("--speedup chooses what to prune. Give a recipe with only `train:`.")
    arguments.quantize |= arguments.quantize_dense
    if arguments.quantize:
        if arguments.format == 1:
            raise CommandError("format 1 cannot hold a quantised model. Leave out --format 1.")
        warnings.simplefilter("ignore", LargerThanDense)  # `main` restores the filters
    return recipe


def quantize_if_asked(model: nn.Module, arguments: argparse.Namespace, batches: Any) -> None:
    if arguments.quantize:
        say("Quantising")
        dense = arguments.quantize_dense or not any(sparse_slots(model))
        quantize(model, dense=dense, calibration=batches)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def check_exists(data: Path) -> None:
    if not data.exists():
        raise CommandError(f"expected data at {data}, got no such file or folder.")


def check_out(out: Path, source: Path) -> None:
    if out.is_dir() and source.is_dir() and out.samefile(source):
        raise CommandError(f"--out {out} would overwrite the model itself. Give another folder.")
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise CommandError(f"expected a folder for --out, but {existing} is a file.")
    # This raises now if it cannot be written, and finishes a save that was killed.
    with staging_folder(existing):
        pass
