"""Stop a run at the end of a step, and take it up again."""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import json
import os
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import reduce, wait_for_everyone  # type: ignore[import-untyped]
from rich import filesize
from torch import distributed
from transformers import TrainerCallback

from sparselayers.cli.console import CommandError, first_line, say
from sparselayers.cli.training.batches import Batches
from sparselayers.recipe import Recipe, as_recipe

FOLDER_NAME = "unfinished"
# Written into a checkpoint last, so that one without it was cut short.
_IDENTITY_NAME = "run.json"
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RULES = "`prune` rules"


def identity_of(
    command: argparse.Namespace, recipe: Recipe, training: Batches, processes: int
) -> dict[str, Any]:
    """What the trained weights depend on, by the name that an error gives it."""
    settings = dataclasses.asdict(training.task.settings)
    del settings["eval_every"], settings["save_every"], settings["max_length"]  # it shapes the data
    (settings["distill"] or {}).pop("cache_gb", None)
    sources = command.model, command.teacher or command.model
    model, teacher = (os.path.realpath(each) if os.path.exists(each) else each for each in sources)
    return {
        "model": model,
        "teacher": teacher,
        "version": recipe.version,
        _RULES: recipe.to_dict()["prune"],
        "`depth`": recipe.to_dict().get("depth"),
        **{f"`{key}`": value for key, value in settings.items()},
        "data": training.fingerprint(),
        "number of processes": processes,
    }


def checksum(model: Any, processor: Any = None) -> str:
    """A hash of the weights, config and image processor. The data's covers the tokenizer."""
    config = {**model.config.to_diff_dict(), "transformers_version": None, "_name_or_path": None}
    images = processor.to_dict() if hasattr(processor, "preprocess") else None
    digest = hashlib.sha256(json.dumps([config, images], sort_keys=True, default=str).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def check_unchanged(
    saved: Mapping[str, Any], identity: Mapping[str, Any], folder: Path, hint: str = ""
) -> None:
    """`hint` is added if the rules differ."""
    identity = json.loads(json.dumps(identity))
    if changed := [key for key, own in identity.items() if saved.get(key, own) != own]:
        raise CommandError(
            f"the {' and the '.join(changed)} changed since the run in {folder} began. Undo the "
            f"change to resume it, or add --restart to discard it.{hint * (_RULES in changed)}"
        )


class Checkpoints(TrainerCallback):
    """Keeps the last whole checkpoint of the run that `identity` describes."""

    def __init__(self, folder: Path, identity: Mapping[str, Any]) -> None:
        self._folder, self._identity = folder, json.loads(json.dumps(identity))
        self._is_asked_to_stop = self._is_saving = False
        self.stopped_at: int | None = None

    def _last_whole(self) -> Path | None:
        whole = [file.parent for file in self._folder.glob(f"checkpoint-*/{_IDENTITY_NAME}")]
        return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)

    def latest(self) -> Path | None:
        if (checkpoint := self._last_whole()) is None:
            return None
        saved = json.loads((checkpoint / _IDENTITY_NAME).read_bytes())
        hint = ""
        if "version" not in saved:  # begun under the defaults of version 1
            saved[_RULES] = as_recipe({"version": 1, "prune": saved[_RULES]}).to_dict()["prune"]
            hint = " If the rules are as they were, add `version: 1` to the recipe."
        check_unchanged(saved, self._identity, self._folder, hint)
        return checkpoint

    def discard(self, kept: Path | None = None) -> None:
        for checkpoint in self._folder.glob("checkpoint-*"):
            if checkpoint != kept:
                (checkpoint / _IDENTITY_NAME).unlink(missing_ok=True)
                shutil.rmtree(checkpoint)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Explain a failed save, and afterwards remove the folders that Trainer left empty."""
        made = [path for path in self._folder.parents if not path.exists()]
        try:
            yield
        except Exception as error:  # torch and safetensors do not say that the disk is full
            if not self._is_saving:
                raise
            free = filesize.decimal(shutil.disk_usage(self._folder).free)
            self.discard(self._last_whole())
            raise CommandError(
                f"cannot write a checkpoint into {self._folder}, as when the disk is full ({free} "
                f"are free): {first_line(error)}. Make room, and run the command again."
            ) from None
        finally:
            for path in (self._folder, *made):
                with suppress(OSError):
                    path.rmdir()

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        def ask_to_stop(number: int, frame: object) -> None:
            # The workers of torchrun may get one Ctrl-C twice: from the terminal and from it.
            if self._is_asked_to_stop and not distributed.is_torchelastic_launched():
                raise KeyboardInterrupt
            self._is_asked_to_stop = True
            say("Saving after this step. Press Ctrl-C again to stop without saving.")

        with ExitStack() as stack:
            for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
                stack.callback(signal.signal, number, signal.signal(number, ask_to_stop))
            yield

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save and not state.global_step:
            self.discard()  # for --restart, now that nothing is left to refuse

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_save = False  # Trainer would take one more step from such a checkpoint
            return
        if reduce(torch.tensor(int(self._is_asked_to_stop), device=args.device), "sum"):
            self.stopped_at = state.global_step
            control.should_log = control.should_save = control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_saving = control.should_save and args.should_save  # a save follows each such line

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        wait_for_everyone()  # each process writes the state of its random numbers
        if args.should_save:
            checkpoint = self._folder / f"checkpoint-{state.global_step}"
            draft = checkpoint / f"{_IDENTITY_NAME}.part"
            draft.write_text(json.dumps(self._identity), encoding="utf-8")
            draft.replace(checkpoint / _IDENTITY_NAME)
            self.discard(checkpoint)
        self._is_saving = False
