"""Group examples into batches, once for the whole run."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import torch
from torch import Tensor

from sparselayers.cli.console import CommandError
from sparselayers.cli.training.settings import count_of
from sparselayers.cli.training.tasks import Task
from sparselayers.core.progress import track
from sparselayers.pruning.batches import prepare_call

_BATCH_SIZE = 16
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 1000


class Batches:
    """Texts of like length share a batch, so that next to nothing is padding.

    Epochs differ only in the order of the batches, so the teacher's outputs can be kept.
    """

    def __init__(self, task: Task, examples: pa.Table) -> None:
        self.task, self.examples = task, examples
        self.has_labels = task.metric == "perplexity" or "labels" in examples.column_names
        chance = random.Random(task.settings.seed)
        order = chance.sample(range(len(examples)), len(examples))
        has_lengths = "length" in examples.column_names
        lengths = examples["length"].to_pylist() if has_lengths else [1] * len(order)
        tokens, size = task.settings.batch_tokens, task.settings.batch_size or _BATCH_SIZE
        self._groups: list[list[int]] = [[]]
        for index in sorted(order, key=lengths.__getitem__):
            count = len(self._groups[-1])
            if count and ((count + 1) * lengths[index] > tokens if tokens else count == size):
                self._groups.append([])
            self._groups[-1].append(index)
        if not has_lengths and len(self._groups) > 1 and len(self._groups[-1]) == 1 < size:
            self._groups[-2:] = [self._groups[-2] + self._groups[-1]]  # BatchNorm needs two
        chance.shuffle(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.task.collate(self.examples.take(self._groups[index]).to_pydict())

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return (self[index] for index in range(len(self)))

    def inputs(self, count: int) -> list[dict[str, Tensor]]:
        """The first batches, which are a random sample, without their labels."""
        return [without_labels(self[index]) for index in range(min(count, len(self)))]

    @torch.no_grad()
    def score(self, model: Any) -> float:
        model.eval()
        total, count = 0.0, 0
        for batch in track(self, "Scoring"):
            logits = prepare_call(model, without_labels(batch), cast=True)().logits
            measured = self.task.measure(logits, batch["labels"].to(logits.device))
            total, count = total + measured.cpu().double().sum().item(), count + len(measured)
        return self.task.score(total / count)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        # A data set that has moved is still the same.
        columns = [name for name in self.examples.column_names if name != "path"]
        for rows in self.examples.select(columns).to_batches(max_chunksize=1000):
            digest.update(repr(rows.to_pydict()).encode())
        return digest.hexdigest()


def without_labels(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in batch.items() if key != "labels"}


def hold_out(task: Task, examples: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Examples to train on, and a random few to score on."""
    total, asked = len(examples), task.settings.held_out
    usual = min(count_of(_HELD_OUT_SHARE, total), _MOST_HELD_OUT)
    count = usual if asked is None else count_of(asked, total)
    if count >= total:
        raise CommandError(
            f"holding out {count} of {total} {task.unit} for the score leaves none to train on. "
            "Give more data, a lower `train: held_out`, or --eval."
        )
    # Not the recipe's seed: runs are compared on the same examples.
    order = random.Random(0).sample(range(total), total)
    return examples.take(sorted(order[count:])), examples.take(sorted(order[:count]))
