"""One run of `sparselayers finetune`, from loading the model to the closing table."""

from __future__ import annotations

import argparse
import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from sparselayers.cli import options, pretrained
from sparselayers.cli.console import CommandError, failing_with, say
from sparselayers.cli.pretrained import Pretrained
from sparselayers.cli.training import results, resuming, search, trainer
from sparselayers.cli.training.batches import Batches, hold_out
from sparselayers.cli.training.settings import Settings, settings_of
from sparselayers.cli.training.tasks import Task, task_of
from sparselayers.core.errors import listed
from sparselayers.hf import PruningCallback
from sparselayers.nn.slot import quantized_slots
from sparselayers.pruning.allocation.depth import remove_blocks
from sparselayers.pruning.batches import evaluating, prepare_call, token_masks
from sparselayers.pruning.fidelity.outputs import read_outputs
from sparselayers.recipe import Recipe

_HELD_OUT = "held-out data"


def finetune(command: argparse.Namespace, recipe: Recipe, settings: Settings) -> None:
    pretrained.check_replaceable(command.out)
    folder = command.out / resuming.FOLDER_NAME
    arguments = trainer.make_arguments(recipe, settings, folder, use_cpu=command.cpu)
    is_first, device = arguments.should_save, str(arguments.device)
    try:
        if command.speedup and arguments.world_size > 1:
            raise CommandError(
                "--speedup times the model, which needs one process. Let it choose without "
                f"torchrun, and give its {pretrained.RECIPE_NAME} as --recipe."
            )
        outcome = _train_and_save(command, recipe, settings, arguments)
    finally:
        if distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()
    if is_first:
        gc.collect()  # the teacher and the optimizer's state
        is_for_cpu = command.speedup or command.quantize  # a GPU would only dequantise int8
        results.compare_saved(command, *outcome, "cpu" if is_for_cpu else device)


def _train_and_save(
    command: argparse.Namespace, recipe: Recipe, settings: Settings, arguments: Any
) -> tuple[dict[str, Batches], list[Any]]:
    """Returns what to score on, and the calibration batches."""
    source, folder = Pretrained(command.model, "cpu"), Path(arguments.output_dir)
    if any(quantized_slots(source.model)):
        raise CommandError(
            f"{command.model} is quantised, and int8 weights cannot be trained. Start from the "
            "float model, and add --quantize."
        )
    command.dtype = command.dtype or str(source.model.dtype).removeprefix("torch.")
    model = source.as_used().float()  # small updates vanish in 16-bit weights
    if command.speedup:
        recipe = search.with_defaults(recipe, model, command.max_length)
        settings = settings_of(recipe)
    training, scoring = _read_data(command, task := task_of(source, settings))
    calibration = training.inputs(settings.calibration_batches)
    task.settings = settings = _for_outputs(settings, model, calibration[0])
    contents = {"model's contents": resuming.checksum(model, source.processor)}
    teacher = None
    if settings.distill is not None:
        loaded = Pretrained(command.teacher or command.model, "cpu", settings.distill.dtype)
        teacher = loaded.as_used()
        if command.teacher is not None:
            source.check_alike(loaded)
            contents["teacher's contents"] = resuming.checksum(teacher)
    chosen = ""
    if command.speedup:
        identity = resuming.identity_of(command, recipe, training, 1) | contents
        trials = search.Search(command, recipe, model, teacher, training, arguments.device)
        recipe, chosen = trials.choose(scoring[_HELD_OUT], folder, identity)
        task.settings = settings = replace(settings, steps=recipe.train.get("steps"))
        arguments = trainer.make_arguments(recipe, settings, folder, use_cpu=command.cpu)
    trainer.set_length(arguments, settings, len(training))
    identity = resuming.identity_of(command, recipe, training, arguments.world_size) | contents
    checkpoints = resuming.Checkpoints(folder, identity)
    checkpoint = None if command.restart else checkpoints.latest()
    reporter = trainer.Reporter(*next(iter(scoring.items())), model.to(arguments.device))
    remove_blocks(model, recipe, calibration)
    trainer.freeze(model, recipe, settings)
    pruning = PruningCallback(recipe, calibration=calibration if recipe.uses_calibration else None)
    with checkpoints.writing():
        run = trainer.Trainer(model, arguments, training, [pruning, reporter, checkpoints])
        if teacher is not None:
            seen = arguments.max_steps * arguments.gradient_accumulation_steps
            repeats = seen * arguments.world_size > len(training)
            trainer.distillation(model, teacher, recipe, settings, cache=repeats).attach(run)
        length = f"{arguments.max_steps:,} steps on {arguments.device}"
        say(f"Resuming from {checkpoint}" if checkpoint else f"Training for {length}")
        with checkpoints.stopping_on_signals():
            run.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            if checkpoints.stopped_at is not None:
                again = f"Run the same command{' without --restart' * command.restart} to resume."
                say(f"Saved step {checkpoints.stopped_at}. {again}")
                raise KeyboardInterrupt
            if arguments.should_save:
                failure = None
                try:
                    options.quantize_if_asked(model.cpu(), command, calibration)
                except (TypeError, ValueError) as error:  # the training must not be lost for it
                    failure = CommandError(f"the model is saved in float: {error}")
                model.to(getattr(torch, command.dtype))
                source.save(command.out, command.format, chosen)
                checkpoints.discard()
                (folder / search.STATE_NAME).unlink(missing_ok=True)
                if failure:
                    raise failure
    return scoring, calibration


def _for_outputs(settings: Settings, model: Any, batch: dict[str, Any]) -> Settings:
    """Try the model on its data, and fill in the default that depends on what it returns."""
    problem = f"a {type(model).__name__} fails on a batch of {', '.join(batch)}"
    fix = "If it needs other inputs too, train it in Python, with sl.Distillation."
    with failing_with(problem, fix), evaluating(model):
        output = prepare_call(model, batch)()
    kind = read_outputs(model, output, token_masks(model, batch))["main"].kind
    if settings.distill is None or settings.distill.block_weight is not None:
        return settings
    # A relative error of the outputs is of the blocks' size, while a divergence is far larger.
    weight = 40.0 if kind in ("softmax", "sigmoid", "unknown") else 1.0
    return replace(settings, distill=replace(settings.distill, block_weight=weight))


def _read_data(command: argparse.Namespace, task: Task) -> tuple[Batches, dict[str, Batches]]:
    to_train, to_score = task.splits(command.data)
    names = [path.name for path in command.eval]
    if len(set(names)) < len(names) or not all(names):
        names = [*map(str, command.eval)]
    sets = {name: task.find(path) for name, path in zip(names, command.eval, strict=True)}
    if to_score and not sets:
        sets[to_score[0].relative_to(command.data).parts[0]] = to_score
    scored = {path.resolve() for paths in sets.values() for path in paths}
    to_train = [path for path in to_train if path.resolve() not in scored] or to_train
    say(f"Reading {listed(to_train, 5)}")
    examples = task.read(to_train)
    scoring = {name: task.read(paths) for name, paths in sets.items()}
    # --speedup must not choose by the data that its result is scored on.
    if not scoring or command.speedup or task.settings.held_out is not None:
        examples, held_out = hold_out(task, examples)
        scoring = {_HELD_OUT: held_out, **scoring}
    training = Batches(task, examples)
    say(f"Found {len(examples):,} {task.unit} to train on, in {len(training):,} batches")
    return training, {name: Batches(task, rows) for name, rows in scoring.items()}
