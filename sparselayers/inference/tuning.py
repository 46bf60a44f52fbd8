"""sl.tune: time the backends on a model's own layers, and keep the fastest for each."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.progress import track
from sparselayers.nn.conversion.change import install
from sparselayers.nn.module import observe
from sparselayers.nn.slot import Slot, sparse_slots
from sparselayers.ops.backends import forced_backend, use_backend
from sparselayers.ops.backends.choice import worth_timing
from sparselayers.pruning.batches import check_batch, evaluating, prepare_call
from sparselayers.pruning.selection.targets import unwrapped
from sparselayers.pruning.timing import time_call, time_in_turns

_Call = tuple[Tensor, torch.dtype, int | None]
_ROUNDS = 5
_STEPS_ON_A_DEVICE = 4  # in a row, since in a model one step's launches overlap the last one's work
_HOPELESS = 4  # times the fastest backend's best, after which one is timed no further


def tune(model: nn.Module, example_input: Any) -> dict[str, str]:
    """Time the backends on each sparse layer's own input, and keep the fastest for each layer.

    A layer in training mode is timed with its backward pass, unless gradients are off. Lookup
    tables are left out. A choice is not saved, and lasts until the layer's nnz, dtype or device
    changes.

    Args:
        model: A module with sparse layers.
        example_input: A tensor, a tuple of arguments or a mapping of keyword arguments.

    Returns:
        By name, the backend of each layer that the input reaches in eval mode.

    Raises:
        ValueError: The input reaches no sparse layer, or the weights are on device meta.
        RuntimeError: A layer is sharded, or `use_backend` is in force.

    Example:
        >>> model = nn.Sequential(sl.SparseLinear(64, 32, sparsity=0.9))
        >>> list(sl.tune(model, torch.randn(8, 64)))
        ['0']
    """
    model = unwrapped(model)
    check_batch(example_input, "the example input")
    if forced := forced_backend():
        raise RuntimeError(f"use_backend({forced!r}) would override sl.tune: call it outside.")
    names = {slot: slot.label(path) for path, slot in sparse_slots(model) if not slot.kind.is_table}
    if not names:
        raise ValueError(
            "the model has no SparseLinear or other layer to tune. Sparsify it first. Layers in "
            "int8 have no choice of backend."
        )
    if any(slot.is_sharded for slot in names):
        raise RuntimeError("a layer that is sharded cannot be timed. Call sl.tune before sharding.")
    if on_meta := [name for slot, name in names.items() if slot.parameter.is_meta]:
        raise ValueError(f"expected weights to time, but {on_meta[0]!r} is on device meta.")
    calls = _record_calls(model, example_input, list(names))
    if not calls:
        raise ValueError(
            "expected the example input to reach a sparse layer with at least one row, but in "
            "eval mode it reaches none."
        )
    fastest = {slot: _fastest(slot, *calls[slot]) for slot in track(calls, "Tuning")}
    for slot, backend in fastest.items():
        slot.sparse.backend = backend
    return {names[slot]: backend for slot, backend in fastest.items()}


def _record_calls(model: nn.Module, example_input: Any, slots: list[Slot]) -> dict[Slot, _Call]:
    """Each weight's largest input, the dtype that autocast had it compute in, and its part."""
    calls: dict[Slot, _Call] = {}

    def record(slot: Slot, input: Tensor | None, output: Tensor, part: int | None) -> Tensor:
        largest = calls[slot][0].numel() if slot in calls else 0
        if input is not None and input.numel() > largest:
            calls[slot] = (input.detach(), output.dtype, part)
        return output

    with evaluating(model), contextlib.ExitStack() as stack:
        for slot in slots:
            stack.callback(observe(slot, functools.partial(record, slot)))
        prepare_call(model, example_input)()
    return calls


def _fastest(slot: Slot, input: Tensor, dtype: torch.dtype, part: int | None) -> str:
    """The product is timed on a copy: the gradients, hooks and caches must not see the trials."""
    trains = slot.module.training and torch.is_grad_enabled()
    input = input.to(dtype, copy=True).requires_grad_(trains)
    values = slot.parameter.detach().to(dtype)
    values.requires_grad_(trains and slot.parameter.requires_grad)
    leaves = [tensor for tensor in (input, values) if tensor.requires_grad]
    layer = copy.copy(slot.module)
    layer._parameters = {**layer._parameters, slot.key: values}
    install(Slot(layer, slot.name), copy.copy(slot.pattern))

    def step() -> None:
        output = layer._product(slot.name, input, None, part)
        if trains:
            torch.autograd.grad(output, leaves, output.detach(), allow_unused=True)

    def timer(backend: str) -> float:
        try:
            return _time(step, backend, input.device)
        except (torch.OutOfMemoryError, MemoryError):
            del timers[backend]
            if not timers:
                raise
            return math.inf

    names = worth_timing(slot.pattern, dtype, slot.layout.parts)
    timers: dict[str, Callable[[], float]] = {n: functools.partial(timer, n) for n in names}
    seconds = time_in_turns(timers, range(_ROUNDS), hopeless=_HOPELESS)
    return min(seconds, key=lambda name: statistics.median(seconds[name]))


def _time(step: Callable[[], object], backend: str, device: torch.device) -> float:
    steps = range(1 if device.type == "cpu" else _STEPS_ON_A_DEVICE)
    with use_backend(backend):
        return time_call(lambda: [step() for _ in steps], [device])
