"""transformers' Trainer as the command runs it: its arguments, and the lines that it prints."""

from __future__ import annotations

import copy
import dataclasses
import fnmatch
import math
import operator
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import TrainerCallback

from sparselayers.cli.console import CommandError, say
from sparselayers.cli.training.batches import Batches, without_labels
from sparselayers.cli.training.settings import TRAINER_NAMES, Settings, count_of, setting_error
from sparselayers.core.progress import clock_time
from sparselayers.distillation import Distillation
from sparselayers.pruning.fidelity.scores import Reference
from sparselayers.pruning.report import summary
from sparselayers.recipe import Recipe
from sparselayers.recipe.values import matches, show, suggest

_SECONDS_BETWEEN_LINES = 60
_EPOCHS = 3
QUICK_BATCHES = 16  # for a fidelity on the way
_SHARE_BETWEEN_LINES = 0.05
# These would be ignored, or break the batching, scoring or resuming that the command does itself.
_RESERVED = (
    *("output_dir", "save_*", "eval_*", "*_eval_*", "do_*", "*best_model*", "push_to_hub", "hub_*"),
    *("resume_from_checkpoint", "ignore_data_skip", "remove_unused_columns", "label_*"),
    *("train_sampling_strategy", "auto_find_batch_size", "deepspeed", "fsdp*", "use_cache"),
)


class _Arguments(transformers.TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """At most 1, since DataParallel would copy the model at every step. Use torchrun."""
        return min(super().n_gpu, 1)


def make_arguments(recipe: Recipe, settings: Settings, folder: Path, *, use_cpu: bool) -> Any:
    """The Trainer's arguments, without those that `set_length` adds once the data is read."""
    defaults = {field.name: field.default for field in dataclasses.fields(_Arguments) if field.init}
    for key, value in settings.trainer.items():
        if key not in defaults:
            problem = f"unknown key {key!r}. {suggest(key, defaults)}"
        elif key in TRAINER_NAMES:
            problem = f"write `{TRAINER_NAMES[key]}` directly under `train:` instead."
        elif not _is_like(value, defaults[key]):
            problem = f"expected a value like {defaults[key]!r}, got {show(value)}."
        elif any(fnmatch.fnmatchcase(key, pattern) for pattern in _RESERVED):
            problem = "cannot be set for this command. Remove it."
        else:
            continue
        raise setting_error(recipe, problem, "trainer", key)
    # A Mac's GPU does not count: it has no sparse kernels of ours, and its CPU has.
    has_accelerator = torch.accelerator.is_available() and not torch.backends.mps.is_available()
    options: dict[str, Any] = {
        "output_dir": str(folder),
        "per_device_train_batch_size": 1,  # an item of `Batches` is a whole batch
        "gradient_accumulation_steps": settings.accumulation,
        "learning_rate": settings.lr,
        "weight_decay": settings.weight_decay,
        "seed": settings.seed,
        "use_cpu": use_cpu or not has_accelerator,  # else torchrun is not noticed
        "dataloader_pin_memory": False,
        "remove_unused_columns": False,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    try:
        return _Arguments(**options | dict(settings.trainer))
    except (ImportError, TypeError, ValueError) as error:
        raise setting_error(recipe, str(error), "trainer") from None


def _is_like(value: object, default: object) -> bool:
    """Trainer would take `bf16: flase` for true, and fail on text for a number only in use."""
    if isinstance(default, bool):
        return isinstance(value, bool)
    return not isinstance(default, int | float) or isinstance(value, int | float)


def set_length(arguments: Any, settings: Settings, batches: int) -> None:
    per_epoch = math.ceil(math.ceil(batches / arguments.world_size) / settings.accumulation)
    steps = settings.steps or math.ceil((settings.epochs or _EPOCHS) * per_epoch)
    arguments.max_steps = steps
    arguments.warmup_steps = count_of(settings.warmup, steps)
    arguments.save_steps = count_of(settings.save_every, steps)
    if "logging_steps" not in settings.trainer:
        arguments.logging_steps = count_of(_SHARE_BETWEEN_LINES, steps)


def freeze(model: nn.Module, recipe: Recipe, settings: Settings) -> None:
    parts: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    parts |= dict(model.named_parameters(remove_duplicate=False))
    for index, pattern in enumerate(settings.freeze):
        names = [name for name in parts if matches(pattern, name)]
        if not names:
            problem = f"{pattern!r} matches no module. {suggest(pattern, filter(None, parts))}"
            raise setting_error(recipe, problem, "freeze", index)
        for name in names:
            parts[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise setting_error(recipe, "leaves nothing to train. Freeze less.", "freeze")


def distillation(
    model: nn.Module, teacher: nn.Module, recipe: Recipe, settings: Settings, *, cache: bool
) -> Distillation:
    assert settings.distill is not None
    options = dataclasses.asdict(settings.distill)
    del options["dtype"]
    options |= {"blocks": options["blocks"] or None, "cache_gb": options["cache_gb"] * cache}
    try:
        return Distillation(model, teacher, **options)
    except ValueError as error:
        raise setting_error(recipe, str(error), "distill") from None


def set_modes(model: Any, settings: Settings) -> None:
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            # BatchNorm must follow the pruned layers, unless it is frozen.
            module.training = not module.affine or module.weight.requires_grad
        elif not getattr(module, "gradient_checkpointing", False):
            module.training = bool(settings.dropout)


class Trainer(transformers.Trainer):
    """Trains on `Batches`, with or without dropout."""

    model: Any

    def __init__(self, model: Any, arguments: Any, batches: Batches, callbacks: list[Any]) -> None:
        self.batches, settings = batches, batches.task.settings
        collate = operator.itemgetter(0) if settings.needs_labels else _first_without_labels
        self._saved_config = copy.deepcopy(model.config)
        super().__init__(model, arguments, collate, batches, callbacks=callbacks)
        self.remove_callback(transformers.PrinterCallback)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        result = super().train(*args, **kwargs)
        # Trainer turns off `use_cache`, and the saved model would generate slowly.
        self.model.config = self._saved_config
        return result

    def compute_loss_context_manager(self) -> Any:
        set_modes(self.model, self.batches.task.settings)  # Trainer has just called model.train()
        return super().compute_loss_context_manager()


def _first_without_labels(items: list[Any]) -> Any:
    return without_labels(items[0])


class Reporter(TrainerCallback):
    """Prints a line now and then, with the score at every `eval_every` steps."""

    def __init__(self, name: str, scoring: Batches, dense: nn.Module) -> None:
        self._name, self._scoring, self._reference = name, scoring, None
        if not scoring.has_labels:
            self._reference = Reference(dense, dict(enumerate(scoring.inputs(QUICK_BATCHES))))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        report = summary(kwargs["model"])
        if not (report.layers or report.depth):
            raise CommandError(f"no layer can be pruned, so nothing was trained.\n{report}")
        self._first_step, self._began = state.global_step, time.monotonic()
        self._last_line = self._began

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Processes must agree on when to log, and their clocks do not.
        silence = time.monotonic() - self._last_line if args.world_size == 1 else 0
        is_due = silence > _SECONDS_BETWEEN_LINES or state.global_step >= state.max_steps
        # A loss of NaN must not be saved.
        control.should_log |= is_due or self._scores_at(state) or control.should_save

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (loss := kwargs["logs"].get("loss")) is None:
            return
        step, model, task = state.global_step, kwargs["model"], self._scoring.task
        if not math.isfinite(loss):
            raise CommandError(f"the loss is {loss} by step {step}. Lower `train: lr`.")
        if not state.is_world_process_zero:
            return
        facts = [f"loss {loss:.4g}", f"sparsity {summary(model).sparsity:.1%}"]
        if self._scores_at(state) and self._reference is not None:
            match = self._reference.score(model)
            facts.append(f"{match.metric} on {self._name} {match.value:.3f}")
        elif self._scores_at(state):
            score = self._scoring.score(model)
            facts.append(f"{task.metric} on {self._name} {score:{task.metric_format}}")
        self._last_line = time.monotonic()
        pace = (self._last_line - self._began) / (step - self._first_step)
        facts.append(f"{clock_time(pace * (state.max_steps - step))} left")
        say(f"Step {step} of {state.max_steps}: {', '.join(facts)}")

    def _scores_at(self, state: Any) -> bool:
        every = count_of(self._scoring.task.settings.eval_every, state.max_steps)
        return bool(state.global_step % every == 0 and state.global_step < state.max_steps)
