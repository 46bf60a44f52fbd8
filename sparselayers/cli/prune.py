"""Prune a Hugging Face model in one shot, and save it for sl.hf.from_pretrained."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from rich import filesize

from sparselayers.checkpoint.files import as_path, staging_folder
from sparselayers.cli.console import CommandError, require
from sparselayers.integrations.transformers_folder import WEIGHTS_NAME
from sparselayers.pruning.methods import METHODS
from sparselayers.pruning.pruner import sparsify
from sparselayers.pruning.recipe import Recipe, as_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a local folder")
    parser.add_argument(
        "--recipe", required=True, help="a YAML file, or just a sparsity such as 0.5 or 2:4"
    )
    parser.add_argument("--out", required=True, type=as_path, metavar="DIR", help="where to save")
    parser.add_argument(
        "--calibration",
        type=as_path,
        metavar="TEXT",
        help="a UTF-8 text file, for wanda and sparsegpt",
    )
    parser.add_argument(
        "--windows", type=_count, default=32, help="how many windows of it to use (default: 32)"
    )
    parser.add_argument(
        "--window-length",
        type=_count,
        default=256,
        metavar="TOKENS",
        help="tokens in a window, up to the model's limit (default: 256)",
    )
    parser.add_argument("--device", default="cpu", help="where to prune (default: cpu)")


def run(arguments: argparse.Namespace) -> int:
    # Everything that can be checked without the model comes before its download.
    recipe, out = as_recipe(arguments.recipe), arguments.out
    _check_recipe(recipe, has_text=arguments.calibration is not None)
    text = _read_text(arguments) if _is_calibrated(recipe) else None
    _check_out(out, as_path(arguments.model))
    require("transformers", extra="hf")
    from sparselayers.cli import pretrained  # takes seconds, which the other commands need not

    pretrained.check_replaceable(out)
    _say(f"Loading {arguments.model}")
    model = pretrained.load_model(arguments.model, arguments.device)
    processor = pretrained.load_processor(arguments.model)
    batches = None
    if text is not None:
        batches = pretrained.windows_of(
            text, model, processor, arguments.windows, arguments.window_length
        )
    _say("Pruning")
    try:
        report = sparsify(model, recipe, calibration=batches)
    except (TypeError, ValueError) as error:
        raise CommandError(str(error)) from None
    print(report)
    if not report.layers:
        raise CommandError("no layer could be pruned, so nothing was saved.")
    pretrained.save(model, processor, out)
    size = filesize.decimal((out / WEIGHTS_NAME).stat().st_size)
    print(f"Saved {size}. Load it with sl.hf.from_pretrained({str(out)!r}).")
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _is_calibrated(recipe: Recipe) -> bool:
    return any(METHODS[rule.method].is_calibrated for rule in recipe.prune)


def _check_recipe(recipe: Recipe, *, has_text: bool) -> None:
    if not recipe.prune:
        raise CommandError(f"{recipe.location}: there is no `prune:` section. Add a rule.")
    for rule in recipe.prune:
        if METHODS[rule.method].is_calibrated and not has_text:
            raise CommandError(
                f"{rule.location}: {rule.method} needs sample text. Add --calibration FILE."
            )
        if rule.schedule is not None or rule.regrow is not None:
            _say(f"warning: {rule.location}: nothing is trained here, so steps are ignored.")
    if has_text and not _is_calibrated(recipe):
        _say("warning: --calibration is unused, as no rule has `method: wanda` or `sparsegpt`.")


def _read_text(arguments: argparse.Namespace) -> str:
    # The file may be a whole corpus, and no ordinary token is this long.
    enough = 64 * arguments.windows * arguments.window_length
    try:
        with arguments.calibration.open(encoding="utf-8-sig") as stream:
            text: str = stream.read(min(enough, 2**31))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise CommandError(f"{arguments.calibration} is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise CommandError(f"{arguments.calibration} is empty. Give text like the model's inputs.")
    return text


def _check_out(out: Path, source: Path) -> None:
    if out.is_dir() and source.is_dir() and out.samefile(source):
        raise CommandError(f"--out {out} would overwrite the model itself. Give another folder.")
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise CommandError(f"expected a folder for --out, but {existing} is a file.")
    with staging_folder(existing):  # raises now, and not after the work, if it cannot be written
        pass
