"""Choose each layer's sparsity for a total or for a speed-up, and write the recipe."""

from __future__ import annotations

import argparse
import os
import textwrap
from pathlib import Path

import torch

from sparselayers.checkpoint.files import staging_folder
from sparselayers.cli import options
from sparselayers.cli.check import as_yaml
from sparselayers.cli.console import CommandError, printable, say
from sparselayers.cli.data import samples
from sparselayers.cli.plot import add_plot_argument, check_image_name, plot_errors
from sparselayers.core.errors import listed
from sparselayers.pruning.allocation.planning import DEFAULT_METHOD, Plan, check_goal, make_plan
from sparselayers.pruning.methods import METHODS
from sparselayers.recipe import Recipe, Rule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse would list the model last, where --plot takes it for the image.
    parser.usage = "%(prog)s model (--sparsity S | --speedup X) --calibration PATH [options]"
    parser.add_argument("model", help=options.MODEL_HELP)
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--sparsity", metavar="S", help="of all layers together, such as 0.7 or 70%%")
    goal.add_argument(
        "--speedup", type=_multiple, metavar="X", help="of inference on this machine, such as 2"
    )
    samples.add_calibration_arguments(parser)
    options.add_path(parser, "--out", "the recipe to write (default: print it)", metavar="FILE")
    add_plot_argument(parser, "each layer's error against its sparsity", "plan.png")
    parser.add_argument(
        "--method",
        type=str.lower,
        choices=[name for name, method in METHODS.items() if not method.needs_training],
        default=DEFAULT_METHOD,
        help=f"the one that will prune (default: {DEFAULT_METHOD})",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="layers to leave as they are; may be given several times",
    )
    options.add_device_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    # Everything that can be checked without the model comes before its download.
    goal = {"sparsity": arguments.sparsity, "speedup": arguments.speedup}
    check_goal(**goal)
    if arguments.calibration is None:
        raise CommandError(
            f"a plan needs sample inputs. Add --calibration with {samples.DATA_HELP}."
        )
    options.check_exists(arguments.calibration)
    _check_files(arguments)
    from sparselayers.cli import pretrained  # takes seconds, which other commands need not

    source = pretrained.Pretrained(arguments.model, arguments.device, arguments.dtype)
    found = samples.read(arguments.calibration, source, arguments, arguments.windows, scoring=False)
    model, (batches, _) = source.model, found.split(arguments)
    plan = make_plan(model, batches, **goal, method=arguments.method, ignore=arguments.ignore)
    summary = _summary(plan, arguments.device)
    comments = textwrap.wrap(printable(f"For {arguments.model}. {summary}"), 98)
    text = "".join(f"# {line}\n" for line in comments) + _one_line_a_rule(plan.recipe)
    if arguments.out is None:
        print(text, end="")
    else:
        _write(text, arguments.out)
        print(f"{printable(summary)}\nSaved {arguments.out}. Apply it with `sparselayers prune`.")
    if arguments.plot is not None:
        plot_errors(plan, arguments.plot)
        say(f"Drew the errors into {arguments.plot}")


def _multiple(text: str) -> float:
    try:
        return float(text.lower().rstrip("x×"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number like 2 or 1.5, got {text!r}") from None


def _check_files(arguments: argparse.Namespace) -> None:
    if arguments.plot is not None:
        check_image_name(arguments.plot)
    taken = {arguments.calibration.resolve(): "--calibration"}
    for option, path in (("--out", arguments.out), ("--plot", arguments.plot)):
        if path is None:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise CommandError(f"expected {option} to be a file in an existing folder, got {path}.")
        if (other := taken.setdefault(path.resolve(), option)) != option:
            raise CommandError(f"{option} {path} would overwrite {other}. Give another file.")
        if _is_replaceable(path):
            with staging_folder(path.resolve().parent):  # raises now if it cannot be written
                pass


def _is_replaceable(path: Path) -> bool:
    """False for a pipe or a device, such as /dev/stdout, which is written to in place."""
    return path.is_file() or not path.exists()


def _write(text: str, path: Path) -> None:
    if not _is_replaceable(path):
        path.write_text(text, encoding="utf-8")
        return
    target = path.resolve()
    with staging_folder(target.parent) as stage:
        (stage / target.name).write_text(text, encoding="utf-8")
        os.replace(stage / target.name, target)


def _summary(plan: Plan, device: str) -> str:
    left = [layer.name for layer, sparsity in plan.sparsities.items() if not sparsity]
    sentences = [f"The layers are {plan.sparsity:.1%} sparse in all."]
    if plan.speedup is not None:
        where = f"with threads: {torch.get_num_threads()}" if device == "cpu" else f"on {device}"
        sentences.append(f"Inference measured {plan.speedup:.2f} times as fast ({where}).")
    if left:
        sentences.append(f"No rule for {listed(left, 3)}.")
    return " ".join(sentences)


def _one_line_a_rule(recipe: Recipe) -> str:
    """Keys that are at their default are left out."""
    (usual,) = Recipe(prune=(Rule(sparsity=0.0),)).to_dict()["prune"]
    rules = ({k: v for k, v in rule.items() if v != usual[k]} for rule in recipe.to_dict()["prune"])
    lines = (as_yaml(rule, default_flow_style=True, width=10_000) for rule in rules)
    return f"version: {recipe.version}\nprune:\n" + "".join(f"  - {line}" for line in lines)
