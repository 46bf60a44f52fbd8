"""sl.tune: time the backends on a model's own layers, and keep the fastest for each."""

from __future__ import annotations

import contextlib
import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.progress import track
from sparselayers.nn import SparseBmm, SparseLinear
from sparselayers.ops.backends import AUTO, BACKENDS, forced_backend, use_backend, worth_timing
from sparselayers.pruning.calibration.batches import call_model
from sparselayers.pruning.targets import unwrapped

_Layer = SparseLinear | SparseBmm
_ROUNDS = 5


def tune(model: nn.Module, example_input: Any) -> dict[str, str]:
    """Give each SparseLinear and SparseBmm the backend that is fastest on its share of the input.

    `example_input` is a tensor, a tuple of arguments or a mapping of keyword arguments. A layer in
    training mode is timed with its backward pass, unless gradients are off. Returns the backend
    of each layer that the input reaches in eval mode, by name. A choice is not saved, and lasts
    until the layer's nnz, dtype or device changes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module to tune, got {type(model).__name__}.")
    if not isinstance(example_input, Tensor | tuple | list | Mapping):
        raise TypeError(
            "expected the example input to be a tensor, a tuple of arguments or a mapping of "
            f"keyword arguments, got {type(example_input).__name__}."
        )
    if forced := forced_backend():
        raise RuntimeError(f"use_backend({forced!r}) would override sl.tune: call it outside.")
    model = unwrapped(model)
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, _Layer)}
    if not names:
        raise ValueError("the model has no SparseLinear or SparseBmm to tune. Sparsify it first.")
    if on_meta := [name for layer, name in names.items() if layer.values.is_meta]:
        raise ValueError(f"expected weights to time, but {on_meta[0]!r} is on device meta.")
    if any(layer._is_sharded() for layer in names):
        raise RuntimeError("a layer that is sharded cannot be timed. Call sl.tune before sharding.")
    calls = _record_calls(model, example_input, list(names))
    if not calls:
        raise ValueError(
            "expected the example input to reach a sparse layer with at least one row, but in "
            "eval mode it reaches none."
        )
    fastest = {layer: _fastest(layer, *calls[layer]) for layer in track(calls, "Tuning")}
    for layer, backend in fastest.items():
        layer._backend = AUTO if BACKENDS[backend].stays_auto else backend
    return {names[layer]: backend for layer, backend in fastest.items()}


def _record_calls(
    model: nn.Module, example_input: Any, layers: list[_Layer]
) -> dict[_Layer, tuple[Tensor, torch.dtype]]:
    """Each called layer's largest input, and the dtype that autocast had it compute in."""
    calls: dict[_Layer, tuple[Tensor, torch.dtype]] = {}

    def record(layer: _Layer, input: Tensor | None, output: Tensor) -> Tensor:
        largest = calls[layer][0].numel() if layer in calls else 0
        if input is not None and input.numel() > largest:
            calls[layer] = (input.detach(), output.dtype)
        return output

    def hook(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
        record(layer, args[0] if args else kwargs["input"], output)

    with contextlib.ExitStack() as stack, torch.no_grad(), _leaving_no_trace(model):
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in layers:
            if isinstance(layer, SparseLinear):
                # A hook would miss a parent that uses the weight, as MultiheadAttention does.
                stack.callback(setattr, layer, "_observer", layer._observer)
                layer._observer = functools.partial(record, layer)
            else:
                stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        call_model(model, example_input)
    return calls


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """In eval mode, dropout draws no random numbers and batch norm keeps its statistics."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _fastest(layer: _Layer, input: Tensor, dtype: torch.dtype) -> str:
    step = _step_of(layer, input, dtype)
    blocks = layer.batch if isinstance(layer, SparseBmm) else 1
    names = worth_timing(layer.pattern, dtype, blocks)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(1 + _ROUNDS):
        for name in list(seconds):
            try:
                seconds[name].append(_time(step, name, input.device))
            except (torch.OutOfMemoryError, MemoryError):
                del seconds[name]
                if not seconds:
                    raise
    # The first round also builds each backend's indices.
    return min(seconds, key=lambda name: statistics.median(seconds[name][1:]))


def _step_of(layer: _Layer, input: Tensor, dtype: torch.dtype) -> Callable[[], None]:
    """The layer's product, on a twin: its gradients, hooks and caches must not see the trials."""
    trains = layer.training and torch.is_grad_enabled()
    input = input.to(dtype, copy=True).requires_grad_(trains)
    own: dict[str, Any] = {
        name: parameter.detach().to(dtype).requires_grad_(trains and parameter.requires_grad)
        for name, parameter in layer.named_parameters(recurse=False)
    }
    leaves = [tensor for tensor in (input, *own.values()) if tensor.requires_grad]
    twin: Any = copy.copy(layer)
    twin._parameters = {**layer._parameters, **own}
    forward = SparseLinear.forward if isinstance(layer, SparseLinear) else SparseBmm.forward

    def step() -> None:
        output = forward(twin, input)
        if trains:
            torch.autograd.grad(output, leaves, output.detach(), allow_unused=True)

    return step


def _time(step: Callable[[], None], backend: str, device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    with use_backend(backend):
        start = now()
        step()
        return now() - start
