"""transformers' Trainer as the command runs it, and the lines that it prints."""

from __future__ import annotations

import copy
import math
import operator
import time
from typing import Any

import transformers
from torch import nn
from transformers import TrainerCallback

from sparselayers.cli.console import CommandError, say
from sparselayers.cli.training.batches import Batches, without_labels
from sparselayers.cli.training.settings import Settings, count_of, setting_error
from sparselayers.core.progress import clock_time
from sparselayers.pruning.report import summary
from sparselayers.recipe import Recipe
from sparselayers.recipe.values import matches, suggest

_SECONDS_BETWEEN_LINES = 60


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


class Trainer(transformers.Trainer):
    """Trains on `Batches`, with or without dropout."""

    model: Any

    def __init__(self, model: Any, arguments: Any, batches: Batches, callbacks: list[Any]) -> None:
        self.batches, settings = batches, batches.task.settings
        needs_labels = settings.distill is None or settings.distill.label_weight > 0
        collate = operator.itemgetter(0) if needs_labels else _first_without_labels
        self._saved_config = copy.deepcopy(model.config)
        super().__init__(model, arguments, collate, batches, callbacks=callbacks)
        self.remove_callback(transformers.PrinterCallback)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        result = super().train(*args, **kwargs)
        # Trainer turns off `use_cache`, and the saved model would generate slowly.
        self.model.config = self._saved_config
        return result

    def compute_loss_context_manager(self) -> Any:
        # Trainer has just called model.train().
        for module in self.model.modules():
            if getattr(module, "track_running_stats", False):
                # BatchNorm must follow the pruned layers, unless it is frozen.
                module.training = not module.affine or module.weight.requires_grad
            elif not getattr(module, "gradient_checkpointing", False):
                module.training = bool(self.batches.task.settings.dropout)
        return super().compute_loss_context_manager()


def _first_without_labels(items: list[Any]) -> Any:
    return without_labels(items[0])


class Reporter(TrainerCallback):
    """Prints a line now and then, with the score at every `eval_every` steps."""

    def __init__(self, name: str, scoring: Batches) -> None:
        self._name, self._scoring = name, scoring
        self._first_step, self._began, self._last_line = 0, 0.0, 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (report := summary(kwargs["model"])).layers:
            raise CommandError(f"no layer can be pruned, so nothing was trained.\n{report}")
        self._first_step, self._began = state.global_step, time.monotonic()
        self._last_line = self._began

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Processes must agree on when to log, and their clocks do not.
        is_overdue = (
            args.world_size == 1 and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        )
        control.should_log |= (
            is_overdue or self._scores_at(state) or state.global_step >= state.max_steps
        )
        control.should_log |= control.should_save  # a loss of NaN must not be saved

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (loss := kwargs["logs"].get("loss")) is None:
            return
        step, model, task = state.global_step, kwargs["model"], self._scoring.task
        if not math.isfinite(loss):
            raise CommandError(f"the loss is {loss} by step {step}. Lower `train: lr`.")
        if not state.is_world_process_zero:
            return
        facts = [f"loss {loss:.4g}", f"sparsity {summary(model).sparsity:.1%}"]
        if self._scores_at(state):
            facts.append(f"{task.metric} on {self._name} {task.show(self._scoring.score(model))}")
        self._last_line = time.monotonic()
        pace = (self._last_line - self._began) / (step - self._first_step)
        facts.append(f"{clock_time(pace * (state.max_steps - step))} left")
        say(f"Step {step} of {state.max_steps}: {', '.join(facts)}")

    def _scores_at(self, state: Any) -> bool:
        every = count_of(self._scoring.task.settings.eval_every, state.max_steps)
        return bool(state.global_step % every == 0 and state.global_step < state.max_steps)
