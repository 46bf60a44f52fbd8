"""Stop a run at the end of a step, and take it up again."""

from __future__ import annotations

import json
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from transformers import TrainerCallback

from sparselayers.cli.console import CommandError, say

FOLDER_NAME = "unfinished"
# Written into a checkpoint last, so that one without it was cut short.
_IDENTITY_NAME = "run.json"
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def advice(has_restart: bool) -> str:
    return f"Run the same command{' without --restart' * has_restart} to resume."


class Checkpoints(TrainerCallback):
    """Keeps the last whole checkpoint of the run that `identity` describes."""

    def __init__(self, folder: Path, identity: Mapping[str, Any]) -> None:
        self._folder, self._identity = folder, json.loads(json.dumps(identity))
        self._is_asked_to_stop = False
        self.stopped_at: int | None = None

    def latest(self) -> Path | None:
        whole = [file.parent for file in self._folder.glob(f"checkpoint-*/{_IDENTITY_NAME}")]
        if not whole:
            return None
        checkpoint = max(whole, key=lambda path: int(path.name.rpartition("-")[2]))
        saved = json.loads((checkpoint / _IDENTITY_NAME).read_bytes())
        if changed := [key for key, value in self._identity.items() if saved.get(key) != value]:
            raise CommandError(
                f"{self._folder} holds a run that differs from this one in its "
                f"{', '.join(changed)}. Undo the change to resume it, or add --restart to "
                "discard it."
            )
        return checkpoint

    def discard(self) -> None:
        self._remove_all_but(None)

    @contextmanager
    def tidying(self) -> Iterator[None]:
        """Afterwards, remove the folders that Trainer has made if they are empty."""
        made = [path for path in self._folder.parents if not path.exists()]
        try:
            yield
        finally:
            for path in (self._folder, *made):
                with suppress(OSError):
                    path.rmdir()

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def ask_to_stop(number: int, frame: object) -> None:
            # The workers of torchrun may get one Ctrl-C twice: from the terminal and from it.
            if self._is_asked_to_stop and not distributed.is_torchelastic_launched():
                raise KeyboardInterrupt
            self._is_asked_to_stop = True
            say("Saving after this step. Press Ctrl-C again to stop without saving.")

        before = [signal.signal(number, ask_to_stop) for number in _SIGNALS]
        try:
            yield
        finally:
            for number, handler in zip(_SIGNALS, before, strict=True):
                signal.signal(number, handler)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save and not state.global_step:
            self.discard()  # for --restart, now that nothing is left to refuse

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_save = False  # Trainer would take one more step from such a checkpoint
            return
        stops = self._is_asked_to_stop
        if args.world_size > 1:
            votes = torch.tensor(int(stops), device=args.device)
            distributed.all_reduce(votes)
            stops = bool(votes)
        if stops:
            self.stopped_at = state.global_step
            control.should_log = control.should_save = control.should_training_stop = True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.world_size > 1:
            distributed.barrier()  # each process writes the state of its random numbers
        if args.should_save:
            checkpoint = self._folder / f"checkpoint-{state.global_step}"
            draft = checkpoint / f"{_IDENTITY_NAME}.part"
            draft.write_text(json.dumps(self._identity), encoding="utf-8")
            draft.replace(checkpoint / _IDENTITY_NAME)
            self._remove_all_but(checkpoint)

    def _remove_all_but(self, kept: Path | None) -> None:
        for checkpoint in self._folder.glob("checkpoint-*"):
            if checkpoint != kept:
                (checkpoint / _IDENTITY_NAME).unlink(missing_ok=True)
                shutil.rmtree(checkpoint)
