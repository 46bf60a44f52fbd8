"""Turn a recipe's settings into the arguments of transformers' Trainer."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
from pathlib import Path
from typing import Any

import torch
import transformers

from sparselayers.cli.training.settings import TRAINER_NAMES, Settings, count_of, setting_error
from sparselayers.recipe import Recipe
from sparselayers.recipe.values import show, suggest

_EPOCHS = 3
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
        """torchrun uses several. DataParallel would copy the model at every step."""
        return min(super().n_gpu, 1)


def trainer_arguments(recipe: Recipe, settings: Settings, folder: Path, *, use_cpu: bool) -> Any:
    """All but what depends on the length of the run, which `set_length` adds."""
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
    options: dict[str, Any] = {
        "output_dir": str(folder),
        "per_device_train_batch_size": 1,  # an item of `Batches` is a whole batch
        "gradient_accumulation_steps": settings.accumulation,
        "learning_rate": settings.lr,
        "weight_decay": settings.weight_decay,
        "seed": settings.seed,
        "use_cpu": use_cpu or not _has_accelerator(),  # else torchrun is not noticed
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


def _has_accelerator() -> bool:
    """A Mac's GPU does not count: it has no sparse kernels of ours, and its CPU has."""
    return torch.accelerator.is_available() and not torch.backends.mps.is_available()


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
