"""Prune while transformers' Trainer trains."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from sparselayers.checkpoint.files import staging_folder
from sparselayers.core.errors import CheckpointError
from sparselayers.integrations import training
from sparselayers.nn.conversion import events
from sparselayers.nn.slot import sparse_slots
from sparselayers.pruning.allocation.depth import remove_blocks
from sparselayers.pruning.batches import as_batches
from sparselayers.pruning.selection.targets import unwrapped
from sparselayers.pruning.training.pruner import Pruner
from sparselayers.recipe import RecipeLike, as_recipe

# Not the callback's name: Trainer may rebuild such a callback from JSON, without its calibration.
_STATE_KEY = "sparselayers.Pruner"


class PruningCallback(TrainerCallback):
    """Runs a `sl.Pruner` under Trainer. Steps are optimizer steps; resuming needs nothing more.

    Only a fully pruned model can be the best one, and early stopping waits for the schedule's end.
    Training raises `RecipeError` before its first step if a schedule ends after the run.

    Args:
        recipe: As in `sl.Pruner`. A step may also be a share of the run, such as "60%".
        calibration: Batches of model inputs, for the methods that need them.

    Example:
        >>> from transformers import Trainer, TrainingArguments
        >>> callback = sl.hf.PruningCallback({"sparsity": 0.8, "schedule": {"end": "60%"}})
        >>> arguments = TrainingArguments("run", max_steps=10, use_cpu=True)
        >>> trainer = Trainer(nn.Linear(8, 8), arguments, callbacks=[callback])
    """

    def __init__(self, recipe: RecipeLike, *, calibration: Iterable[Any] | None = None) -> None:
        self._recipe = as_recipe(recipe)  # which may have shares for steps
        self._calibration = None if calibration is None else as_batches(calibration)
        self._pruner: Pruner | None = None
        self._resume_hook: RemovableHandle | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        events.install_hooks()  # Trainer resumes before any sparse layer exists
        model = unwrapped(kwargs["model"])
        # Before Trainer loads a checkpoint, makes its optimizer or wraps the model.
        batches = self._calibration and as_batches(self._calibration, model)
        remove_blocks(model, self._recipe, batches)
        # Of any other module Trainer saves a plain state dict, and would load it while dense.
        if not isinstance(model, PreTrainedModel):
            self._resume_hook = training.convert_before_loading(model)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.deepspeed:
            raise RuntimeError(
                "DeepSpeed keeps its own copy of the weights, which cannot be pruned."
            )
        if self._resume_hook is not None:
            self._resume_hook.remove()
        model, saved = unwrapped(kwargs["model"]), state.stateful_callbacks.get(_STATE_KEY)
        if saved is not None:
            _check_resumed(model, saved["nnz"])
        else:
            training.warn_if_late(state.global_step, "this checkpoint was saved")
        steps = (saved["step"] if saved else 0) + state.max_steps - state.global_step
        recipe = self._recipe.for_run(max(steps, 1))
        training.check_ends_in_time(recipe, steps)
        self._end = training.last_pruning_step(recipe)
        self._pruner = Pruner(model, recipe, kwargs["optimizer"], calibration=self._calibration)
        if saved is not None:
            self._pruner.load_state_dict(_with_method_states(saved, args, state))
        # The name tells this run's file from that of another run in the same folder.
        name = f"pruning_method_{uuid.uuid4().hex[:8]}.pt"
        self._methods_file = {"name": name, "output_dir": os.path.abspath(args.output_dir)}
        self._record(self._pruner, state)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._pruner is None:
            raise RuntimeError("add the PruningCallback before calling trainer.train().")
        self._pruner.step()
        self._record(self._pruner, state)
        # Step 1 too, since a model that was evaluated before it may be dense.
        if state.stateful_callbacks[_STATE_KEY]["step"] <= max(self._end, 1):
            state.best_metric = state.best_model_checkpoint = state.best_global_step = None

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        methods = self._pruner.state_dict().get("methods") if self._pruner else None
        if methods and args.should_save:
            file = _checkpoint_folder(args.output_dir, state) / self._methods_file["name"]
            with staging_folder(file.parent) as stage:
                torch.save(methods, stage / file.name)
                os.replace(stage / file.name, file)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._pruner is not None:
            training.warn_if_interrupted(state.stateful_callbacks[_STATE_KEY]["step"], self._end)

    def _record(self, pruner: Pruner, state: Any) -> None:
        """Trainer writes this into each checkpoint's trainer_state.json."""
        own = state.stateful_callbacks[_STATE_KEY] = pruner.state_dict()
        if "methods" in own:  # JSON cannot hold tensors, so it names the file that `on_save` writes
            own["methods"] = self._methods_file


def _checkpoint_folder(output_dir: str, state: Any) -> Path:
    return Path(output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")


def _with_method_states(saved: Mapping[str, Any], args: Any, state: Any) -> Mapping[str, Any]:
    """Trainer does not tell a callback which folder it resumes from."""
    if not (file := saved.get("methods")):
        return saved
    folders = [_checkpoint_folder(each, state) for each in (args.output_dir, file["output_dir"])]
    for folder in (*folders, Path(str(args.resume_from_checkpoint))):
        if (path := folder / file["name"]).is_file():
            return {**saved, "methods": torch.load(path, map_location="cpu", weights_only=True)}
    raise CheckpointError(
        f"expected the pruning method's scores in {folders[0] / file['name']}, got no such file. "
        "If the checkpoint was moved, give its path to TrainingArguments as resume_from_checkpoint."
    )


def _check_resumed(model: nn.Module, nnz: Mapping[str, int]) -> None:
    found = {slot.label(path): slot.pattern.nnz for path, slot in sparse_slots(model)}
    for name, count in nnz.items():
        if found.get(name) != count:
            raise CheckpointError(
                f"expected the checkpoint to restore {name!r} as a sparse layer of {count} "
                f"weights, got {found.get(name, 'a dense one')}. Pass the model and the callback "
                "to Trainer's constructor, with the recipe that the run began with."
            )
