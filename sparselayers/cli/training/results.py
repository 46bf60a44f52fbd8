"""The closing table of `sparselayers finetune`: the model before, that in int8, and the result."""

from __future__ import annotations

import contextlib
import copy
import json
import warnings
from typing import Any

import torch
from rich import filesize

from sparselayers.cli import pretrained
from sparselayers.cli.pretrained import Pretrained
from sparselayers.cli.training.batches import Batches
from sparselayers.core.errors import warn
from sparselayers.inference import compiling
from sparselayers.inference.comparison import seconds_per_batch
from sparselayers.inference.quantization import quantize
from sparselayers.pruning.fidelity.scores import Reference, rounded_down
from sparselayers.pruning.report import summary, text_table

_COMPARED_BATCHES = 64
NEAR_ENOUGH = 0.92  # of the speed-up that was asked for, since timings vary


def in_int8(model: Any, calibration: list[Any] | None = None, *, compiled: bool = True) -> Any:
    """A copy to compare with, whose warnings would be taken for the result's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = quantize(copy.deepcopy(model).eval(), dense=True, calibration=calibration)
        return compiling.compile(model) if compiled else model


def compare_saved(command: Any, scoring: dict[str, Batches], calibration: Any, device: str) -> None:
    """Score the models as loaded from their files, and print and save the results."""
    source, saved = Pretrained(command.model, device), Pretrained(str(command.out), device)
    first, last = ("before", "after") if summary(source.model).layers else ("dense", "sparse")
    sizes = {first: source.stored_bytes(), last: saved.stored_bytes()}
    models = {first: source.as_used().to(getattr(torch, command.dtype))}
    with contextlib.suppress(ValueError):  # it may have no layer that int8 suits
        if device == "cpu":
            models[f"{first}_int8"] = in_int8(models[first], calibration, compiled=command.quantize)
    models[last] = saved.as_used()
    if command.quantize:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a decoder runs as before, in both
            compiling.compile(models[last])
    print(summary(models[last]), end="\n\n", flush=True)

    name, data = next(iter(scoring.items()))
    batches = data.inputs(_COMPARED_BATCHES)
    reference = Reference(models[first], dict(enumerate(batches)))
    matches = {key: reference.score(models[key]) for key in list(models)[1:]}
    seconds = dict(zip(models, seconds_per_batch([*models.values()], batches), strict=True))
    labelled = {key: each for key, each in scoring.items() if each.has_labels}
    figures: dict[str, Any] = {
        key: {
            "scores": {title: each.score(model) for title, each in labelled.items()},
            "fidelity": dict(matches[key].scores) if key in matches else {},
            "parameters": (report := summary(model)).parameters,
            "bytes": sizes.get(key, report.bytes),
            "seconds_per_batch": seconds[key],
        }
        for key, model in models.items()
    }
    task, columns = data.task, figures.values()
    rows = [
        [f"{task.metric} on {title} ({len(each.examples):,} {task.unit})"]
        + [format(column["scores"][title], task.metric_format) for column in columns]
        for title, each in labelled.items()
    ]
    for metric in matches[last].scores:
        rows.append([metric, "", *(rounded_down(each.scores[metric]) for each in matches.values())])
    rows.append(["parameters", *(f"{column['parameters']:,}" for column in columns)])
    rows.append(["size", *(filesize.decimal(column["bytes"]) for column in columns)])
    rows.append(["time per batch", *(f"{each * 1e3:.2f} ms" for each in seconds.values())])
    print(text_table(["", *(key.replace("_", " in ") for key in models)], rows))
    rival = list(models)[-2] if command.quantize else first
    speedup = seconds[rival] / seconds[last]
    print(f"Fidelity on {name}: {matches[last]}.")
    both = ", both with sl.compile" * command.quantize
    print(f"It runs {speedup:.2f} times as fast as {rival.replace('_', ' in ')}{both}.")
    results = {"metric": task.metric if labelled else None, **figures, "speedup": speedup}
    results |= {"fidelity": figures[last]["fidelity"], "device": device}
    results["threads"] = torch.get_num_threads()
    text = json.dumps(results, indent=2) + "\n"
    (command.out / pretrained.RESULTS_NAME).write_text(text, encoding="utf-8")
    if command.speedup and speedup < NEAR_ENOUGH * command.speedup:
        warn(f"the speed-up falls short of {command.speedup:g}.")
    elif sizes[last] > sizes[first] or speedup < 1:
        warn(
            "the pruned model is larger or slower than the one it came from. Sparse layers pay "
            "from about 70% sparsity on, and only where they are most of the model."
        )
    serving = " Then pass it to sl.compile." * (command.quantize and not saved.model.can_generate())
    print(f"\nSaved. {pretrained.how_to_load(command.out, saved)}{serving}")
