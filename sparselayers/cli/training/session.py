"""One run of `sparselayers finetune`, from loading the model to the closing table."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import json
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from sparselayers.cli import options, pretrained
from sparselayers.cli.console import CommandError, say
from sparselayers.cli.pretrained import Pretrained
from sparselayers.cli.training import resuming, trainer
from sparselayers.cli.training.batches import Batches, hold_out
from sparselayers.cli.training.settings import Distill, Settings, setting_error
from sparselayers.cli.training.tasks import Task, task_of
from sparselayers.core.errors import listed, warn
from sparselayers.distillation import Distillation
from sparselayers.hf import PruningCallback
from sparselayers.inference.comparison import compare
from sparselayers.nn.slot import quantized_slots
from sparselayers.pruning.report import summary
from sparselayers.recipe import Recipe

_COMPARED_BATCHES = 64


def finetune(command: argparse.Namespace, recipe: Recipe, settings: Settings) -> None:
    pretrained.check_replaceable(command.out)
    folder = command.out / resuming.FOLDER_NAME
    arguments = trainer.make_arguments(recipe, settings, folder, use_cpu=command.cpu)
    is_first, device = arguments.should_save, str(arguments.device)
    try:
        scoring, size = _train_and_save(command, recipe, settings, arguments)
    finally:
        if distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()
    if is_first:
        gc.collect()  # the teacher and the optimizer's state
        _compare(command, scoring, size, device)


def _train_and_save(
    command: argparse.Namespace, recipe: Recipe, settings: Settings, arguments: Any
) -> tuple[dict[str, Batches], int]:
    """Returns what to score on, and the size of the model before."""
    source = Pretrained(command.model, "cpu")
    model, processor, size = source.model, source.processor, source.stored_bytes()
    if any(quantized_slots(model)):
        raise CommandError(
            f"{command.model} is quantised, and int8 weights cannot be trained. Start from the "
            "float model, and add --quantize."
        )
    command.dtype = command.dtype or str(model.dtype).removeprefix("torch.")
    model.float()  # small updates vanish in 16-bit weights
    training, scoring = _read_data(command, task_of(model, processor, settings))
    trainer.freeze(model, recipe, settings)
    trainer.set_length(arguments, settings, len(training))
    distill = settings.distill
    teacher = distill and Pretrained(command.teacher or command.model, "cpu", distill.dtype)
    identity = resuming.identity_of(command, recipe, training, arguments.world_size)
    identity["model's contents"] = resuming.checksum(model, processor)
    if teacher and command.teacher is not None:
        source.check_alike(teacher)
        identity["teacher's contents"] = resuming.checksum(teacher.model)
    checkpoints = resuming.Checkpoints(Path(arguments.output_dir), identity)
    checkpoint = None if command.restart else checkpoints.latest()
    calibration = training.inputs(settings.calibration_batches)
    callbacks = [
        PruningCallback(recipe, calibration=calibration if recipe.uses_calibration else None),
        trainer.Reporter(*next(iter(scoring.items()))),
        checkpoints,
    ]
    with checkpoints.writing():
        run = trainer.Trainer(model, arguments, training, callbacks)
        if teacher and distill:
            _distil(run, teacher.model, recipe, distill)
        steps = f"{arguments.max_steps:,} steps on {arguments.device}"
        say(f"Resuming from {checkpoint}" if checkpoint else f"Training for {steps}")
        with checkpoints.stopping_on_signals():
            run.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            if checkpoints.stopped_at is not None:
                again = f"Run the same command{' without --restart' * command.restart} to resume."
                say(f"Saved step {checkpoints.stopped_at}. {again}")
                raise KeyboardInterrupt
            if arguments.should_save:
                failure = None
                try:
                    options.quantize_if_asked(model, command, calibration)
                except (TypeError, ValueError) as error:  # the training must not be lost for it
                    failure = CommandError(f"the model is saved in float: {error}")
                model.to(getattr(torch, command.dtype))
                source.save(command.out, command.format)
                checkpoints.discard()
                if failure:
                    raise failure
    return scoring, size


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
    if not scoring or task.settings.held_out is not None:
        examples, held_out = hold_out(task, examples)
        scoring = {"held-out data": held_out, **scoring}
    training = Batches(task, examples)
    say(f"Found {len(examples):,} {task.unit} to train on, in {len(training):,} batches")
    return training, {name: Batches(task, rows) for name, rows in scoring.items()}


def _distil(run: trainer.Trainer, teacher: Any, recipe: Recipe, settings: Distill) -> None:
    arguments = run.args
    batches_seen = arguments.max_steps * arguments.gradient_accumulation_steps
    batches_repeat = batches_seen * arguments.world_size > len(run.batches)
    given: dict[str, Any] = dataclasses.asdict(settings) | {"blocks": settings.blocks or None}
    given["cache_gb"] = settings.cache_gb if batches_repeat else 0
    del given["dtype"]
    try:
        Distillation(run.model, teacher, **given).attach(run)
    except ValueError as error:
        raise setting_error(recipe, str(error), "distill") from None


def _compare(
    command: argparse.Namespace, scoring: dict[str, Batches], size: int, device: str
) -> None:
    """Score both models as loaded from their files, and print and save the results."""
    before = pretrained.load_model(command.model, device, command.dtype)
    saved = Pretrained(str(command.out), device)
    after, sizes = saved.model, (size, saved.stored_bytes())
    print(summary(after), end="\n\n", flush=True)
    first = next(iter(scoring.values()))
    result = compare(before, after, first.inputs(_COMPARED_BATCHES))
    scores = {name: (each.score(before), each.score(after)) for name, each in scoring.items()}
    task, names = first.task, ("before", "after") if summary(before).layers else ("dense", "sparse")
    rows = []
    for name, (old, new) in scores.items():
        title = f"{task.metric} on {name} ({len(scoring[name].examples):,} {task.unit})"
        rows.append((title, format(old, task.metric_format), format(new, task.metric_format)))
    print(dataclasses.replace(result, bytes=sizes).table(names[1], rows, first=names[0]))
    results = {
        "metric": task.metric,
        **{
            name: {
                "scores": {data: pair[side] for data, pair in scores.items()},
                "parameters": result.parameters[side],
                "bytes": sizes[side],
                "seconds_per_batch": result.seconds[side],
            }
            for side, name in enumerate(names)
        },
        "fidelity": {result.metric: result.fidelity},
        "device": device,
        "threads": torch.get_num_threads(),
    }
    text = json.dumps(results, indent=2) + "\n"
    (command.out / pretrained.RESULTS_NAME).write_text(text, encoding="utf-8")
    if sizes[1] > sizes[0] or result.seconds[1] > result.seconds[0]:
        warn(
            "the pruned model is larger or slower than the one it came from. Sparse layers pay "
            "from about 70% sparsity on, and only where they are most of the model."
        )
    print(f"\nSaved. {pretrained.how_to_load(command.out)}")
