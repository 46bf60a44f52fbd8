"""Prune a Hugging Face model in one shot, save it as a folder, and say what that cost."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from pathlib import Path

from rich import filesize

from sparselayers.checkpoint.files import as_path
from sparselayers.cli import options
from sparselayers.cli.console import CommandError, say
from sparselayers.cli.data import samples
from sparselayers.core.errors import warn
from sparselayers.integrations.hf.folder import WEIGHTS_NAME
from sparselayers.pruning.fidelity.scores import Reference
from sparselayers.pruning.one_shot import Split, sparsify
from sparselayers.pruning.report import summary
from sparselayers.recipe import Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    options.add_path(parser, "--out", "where to save (default: MODEL-sparse-RECIPE)", metavar="DIR")
    samples.add_calibration_arguments(parser)
    options.add_device_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    # Everything that can be checked without the model comes before its download.
    recipe, data = options.read_recipe(arguments), arguments.calibration
    out = arguments.out or _default_out(arguments)
    _check_recipe(recipe, data)
    options.check_out(out, as_path(arguments.model))
    from sparselayers.cli import pretrained  # takes seconds, which other commands need not

    pretrained.check_replaceable(out)
    source = pretrained.Pretrained(arguments.model, arguments.device, arguments.dtype)
    model, batches, reference = source.model, None, None
    if data is not None:
        found = samples.read(data, source, arguments, arguments.windows, scoring=False)
        batches, held_out = found.split(arguments)
        scored = model if source.encoder is None else source.encoder
        if held_out:
            reference = Reference(scored, dict(enumerate(found.as_batches(held_out))))
    say("Pruning")
    report = sparsify(model, recipe, calibration=Split(batches) if batches else None)
    if not (report.layers or report.depth):
        print(report)
        raise CommandError("no layer could be pruned, so nothing was saved.")
    options.quantize_if_asked(model, arguments, batches)
    source.save(out, arguments.format)
    print(summary(model))
    if reference is not None:
        scored = scored.cpu() if arguments.quantize else scored  # a GPU does not round the inputs
        print(f"Fidelity on held-out data: {reference.score(scored)}.")
    else:
        print("The fidelity is not measured: that takes --calibration with ten samples or more.")
    size = filesize.decimal((out / WEIGHTS_NAME).stat().st_size)
    print(f"Saved {size} in {out}. {pretrained.how_to_load(out, source)}")


def _default_out(arguments: argparse.Namespace) -> Path:
    """Such as resnet-50-sparse-0.5, so that another recipe does not replace the result."""
    model = as_path(arguments.model).resolve().name
    recipe = re.sub(r"\.(ya?ml|json)$", "", Path(arguments.recipe).name)
    name = f"{model}-sparse-{recipe}{'-int8' * arguments.quantize}"
    return Path(re.sub(r"[^\w.]+", "-", name).strip("-"))


def _check_recipe(recipe: Recipe, data: Path | None) -> None:
    goals = recipe.depth.values() if isinstance(recipe.depth, Mapping) else [recipe.depth]
    if data is None and any(isinstance(goal, int | str) for goal in goals):
        raise CommandError(f"{recipe.location}: `depth` needs sample inputs. Add --calibration.")
    for rule in recipe.prune:
        if rule.uses_calibration and data is None:
            hint = "" if rule.calibrated_by else " A recipe with `method: magnitude` needs none."
            raise CommandError(
                f"{rule.location}: {rule.calibrated_by or 'accurate pruning'} needs sample inputs. "
                f"Add --calibration with text, a table or a folder of images.{hint}"
            )
        if rule.schedule is not None or rule.regrow is not None:
            fix = "`sparselayers finetune` follows them."
            warn(f"{rule.location}: nothing is trained here, so steps are ignored. {fix}")
    if data is not None:
        options.check_exists(data)
