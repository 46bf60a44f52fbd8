"""Compare two models' outputs, speed and size."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich import filesize
from torch import nn

from sparselayers.core.progress import track
from sparselayers.core.torch_compat import is_compiler_loaded, stance_setting
from sparselayers.nn.conversion.convert import check_is_module
from sparselayers.pruning.batches import as_batches, evaluating, first_float, prepare_call, setting
from sparselayers.pruning.fidelity.outputs import OutputKind, check_kind
from sparselayers.pruning.fidelity.scores import Fidelity, Reference
from sparselayers.pruning.report import summary, text_table
from sparselayers.pruning.timing import time_call, time_in_turns

_TIMED_BATCHES, _ROUNDS, _FEWEST_SECONDS = 4, 5, 0.1


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as a table. In each pair, the dense model comes first.

    Attributes:
        fidelity: How well the other model's outputs match the dense one's, at most 1.
        metric: What the fidelity is, such as "equal top answers".
        seconds: The time of a forward pass over one batch.
        bytes: The memory of the parameters and buffers.
        parameters: The number of stored parameters.
    """

    match: Fidelity
    seconds: tuple[float, float]
    bytes: tuple[int, int]
    parameters: tuple[int, int]

    @property
    def fidelity(self) -> float:
        return self.match.value

    @property
    def metric(self) -> str:
        return self.match.metric

    def __repr__(self) -> str:
        cells = [
            _row("parameters", self.parameters, "{:,}".format, "smaller", "larger"),
            _row("size", self.bytes, filesize.decimal, "smaller", "larger"),
            _row("time per batch", self.seconds, lambda t: f"{t * 1e3:.2f} ms", "faster", "slower"),
        ]
        return f"{text_table(['', 'dense', 'other', 'change'], cells)}\nFidelity: {self.match}."


def compare(
    dense: nn.Module, other: nn.Module, batches: Iterable[Any], *, outputs: OutputKind | None = None
) -> Comparison:
    """Measure how well `other` repeats the outputs of `dense`, and the speed and size of both.

    Both run in eval mode, each on its own device and in its own dtype, and are left as they were.

    Args:
        dense: The model to compare with.
        other: A pruned, quantised or otherwise changed model with the same inputs and outputs.
        batches: Model inputs, as for calibration: tensors, tuples of arguments or mappings of
            keyword arguments, in the dtype of `dense`, or texts for sentence-transformers. All are
            scored, and up to four are timed. Use data that `other` was not fitted to.
        outputs: What the models return: "softmax" or "sigmoid" for logits, "embedding" or
            "values". By default it is read from the model, and a plain tensor is scored by R².

    Returns:
        A `Comparison`, with `fidelity`, `metric`, and the `seconds` and `bytes` of both models.

    Raises:
        TypeError: The models' outputs hold no floating-point tensor, or differ in shape.
        ValueError: There is no batch, or a model fails on one.

    Example:
        >>> import copy
        >>> dense = nn.Linear(64, 10)
        >>> result = sl.compare(dense, copy.deepcopy(dense), torch.randn(32, 64), outputs="softmax")
        >>> result.fidelity, result.metric, result.bytes
        (1.0, 'equal top answers', (2600, 2600))
    """
    check_is_module(dense)
    check_is_module(other)
    check_kind(outputs)
    batches = as_batches(batches, dense)
    match = Reference(dense, dict(enumerate(batches)), outputs).score(other)
    before, after = seconds_per_batch([dense, other], batches)
    old, new = summary(dense), summary(other)
    return Comparison(
        match, (before, after), (old.bytes, new.bytes), (old.parameters, new.parameters)
    )


def seconds_per_batch(
    models: Sequence[nn.Module], batches: Sequence[Any], clock: Callable[..., float] = time_call
) -> list[float]:
    """For each model, the mean of the batches' median times. They are in the first one's dtype."""

    def timer(model: nn.Module, batch: Any) -> float:
        cast = first_float(model).dtype != first_float(models[0]).dtype
        return clock(prepare_call(model, batch, cast=cast), [first_float(model).device])

    count = min(len(batches), _TIMED_BATCHES)  # spread over all, which may be sorted by length
    timed = [batches[(2 * number + 1) * len(batches) // (2 * count)] for number in range(count)]
    timers = [partial(timer, model, batch) for batch in timed for model in models]
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(evaluating(model))
        if is_compiler_loaded():  # a compiled model is timed as compiled
            stack.enter_context(setting(*stance_setting("default")))
        rounds = track(range(_ROUNDS), "Timing")
        times = time_in_turns(dict(enumerate(timers)), rounds, _FEWEST_SECONDS / _ROUNDS)
    medians = [statistics.median(each) for each in times.values()]
    return [statistics.mean(medians[number :: len(models)]) for number in range(len(models))]


def _row(
    title: str, pair: tuple[Any, Any], show: Callable[[Any], str], less: str, more: str
) -> tuple[str, ...]:
    old, new = pair
    ratio = max(pair) / min(pair) if min(pair) else 1
    change = f"{ratio:.2f}x {less if new < old else more}" if ratio >= 1.005 else ""
    return title, show(old), show(new), change
