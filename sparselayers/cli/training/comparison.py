"""Score a model, and compare the pruned one with the dense one."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich import box, filesize
from rich.table import Table
from torch import Tensor

from sparselayers.cli.training.batches import Batches, without_labels
from sparselayers.core.progress import track
from sparselayers.pruning.report import summary

_TIMED_BATCHES, _ROUNDS = 4, 5


@dataclass(frozen=True)
class Figures:
    scores: dict[str, float]
    parameters: int
    bytes: int
    seconds_per_batch: float


@torch.no_grad()
def score(model: Any, batches: Batches) -> float:
    model.eval()
    total, count = 0.0, 0
    for batch in track(batches, "Scoring", len(batches)):
        logits = model(**_placed(without_labels(batch), model)).logits
        measured = batches.task.measure(logits, batch["labels"].to(logits.device))
        total, count = total + measured.cpu().double().sum().item(), count + len(measured)
    return batches.task.score(total / count)


def compare(
    models: Sequence[Any], sizes: Sequence[int], scoring: Mapping[str, Batches]
) -> list[Figures]:
    times = _time(models, next(iter(scoring.values())).inputs(_TIMED_BATCHES))
    return [
        Figures(
            {name: score(model, batches) for name, batches in scoring.items()},
            summary(model).parameters,
            size,
            seconds,
        )
        for model, size, seconds in zip(models, sizes, times, strict=True)
    ]


def as_table(figures: Mapping[str, Figures], scoring: Mapping[str, Batches]) -> Table:
    dense, sparse = figures.values()
    table = Table("", box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for heading in (*figures, "change"):
        table.add_column(heading, justify="right")
    for name, batches in scoring.items():
        task, count = batches.task, len(batches.examples)
        scores = (task.show(side.scores[name]) for side in (dense, sparse))
        table.add_row(f"{task.metric} on {name} ({count:,} {task.unit})", *scores, "")
    rows = (
        ("parameters", "parameters", "{:,}".format, ("smaller", "larger")),
        ("size", "bytes", filesize.decimal, ("smaller", "larger")),
        (
            "time per batch",
            "seconds_per_batch",
            lambda t: f"{t * 1e3:.1f} ms",
            ("faster", "slower"),
        ),
    )
    for title, key, show, (better, worse) in rows:
        old, new = getattr(dense, key), getattr(sparse, key)
        change = f"{old / new:.2f}x {better}" if new <= old else f"{new / old:.2f}x {worse}"
        table.add_row(title, show(old), show(new), change)
    return table


@torch.no_grad()
def _time(models: Sequence[Any], batches: Sequence[dict[str, Tensor]]) -> list[float]:
    """Each model's median. They take turns, so that other load slows them alike."""
    rounds: list[list[list[float]]] = [[[] for _ in batches] for _ in models]
    for _ in track(range(1 + _ROUNDS), "Timing"):
        for index, batch in enumerate(batches):
            for model, times in zip(models, rounds, strict=True):
                inputs = _placed(batch, model.eval())
                start = time.perf_counter()
                model(**inputs).logits.flatten()[0].item()  # waits for an accelerator
                times[index].append(time.perf_counter() - start)
    return [statistics.mean(statistics.median(each[1:]) for each in times) for times in rounds]


def _placed(batch: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    return {
        key: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for key, value in batch.items()
    }
