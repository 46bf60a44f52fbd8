"""Check each rival against float64 on one weight matrix, then time them all in turns."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from benchmarks.rivals import DENSE, DENSE_FLOAT, DENSE_INT8, OURS, RIVALS, Layer
from benchmarks.timing import interleaved

# A rival's multiples of the fastest dense code of the source's dtype: forward, and forward plus
# backward if it can train.
Speeds = dict[str, tuple[float, float | None]]
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
_INT8_TOLERANCE = 1e-1


def pruned_linear(mask: Tensor, dtype: torch.dtype) -> nn.Linear:
    layer = nn.Linear(mask.shape[1], mask.shape[0])
    with torch.no_grad():
        # Away from zero, so that every rival finds the same pattern.
        layer.weight.add_(torch.where(layer.weight < 0, -1e-3, 1e-3)).mul_(mask)
    return layer.to(dtype)


def measure(
    source: nn.Linear, rows: int, threads: int, names: Iterable[str], rounds: int
) -> tuple[Speeds, dict[str, str]]:
    """The speeds, and for each rival that was left out the reason."""
    dtype = source.weight.dtype
    x = torch.randn(rows, source.in_features, dtype=dtype, requires_grad=True)
    upstream = torch.randn(rows, source.out_features, dtype=dtype)
    expected = _expected(source, x.detach().double(), upstream.double())
    layers, left_out = {}, {}
    dense = DENSE_FLOAT if dtype == torch.float32 else (DENSE, "oneDNN")
    torch.set_num_threads(threads)
    for name in (name for name in RIVALS if name in {*names, OURS, *dense}):
        try:
            layer = RIVALS[name](source)
            tolerance = _INT8_TOLERANCE if name in DENSE_INT8 else _TOLERANCES[dtype]
            _check(layer, x, upstream, expected, tolerance)
            layers[name] = layer
        except Exception as error:
            if name in (OURS, DENSE):
                raise
            left_out[name] = f"{type(error).__name__}: {str(error).splitlines()[0]}"
    steps = {
        name: functools.partial(_step, layer, x, upstream)
        for name, layer in layers.items()
        if layer.weights is not None
    }
    with threadpool_limits(threads, "openmp"):
        with torch.no_grad():
            calls = {name: functools.partial(f.forward, x.detach()) for name, f in layers.items()}
            forward = interleaved(calls, rounds)
        both = interleaved(steps, rounds)
    best_forward, best_both = (
        min(times[name] for name in dense if name in times) for times in (forward, both)
    )
    speeds = {
        name: (best_forward / seconds, best_both / both[name] if name in both else None)
        for name, seconds in forward.items()
    }
    return speeds, left_out


def _step(layer: Layer, x: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(layer.forward(x), (x, layer.weights, layer.bias), upstream)


def _expected(source: nn.Linear, x: Tensor, upstream: Tensor) -> list[Tensor]:
    weight, bias = source.weight.detach().double(), source.bias.detach().double()
    weight_gradient = (upstream.t() @ x)[weight != 0]
    return [x @ weight.t() + bias, upstream @ weight, weight_gradient, upstream.sum(0)]


def _check(
    layer: Layer, x: Tensor, upstream: Tensor, expected: list[Tensor], tolerance: float
) -> None:
    with torch.no_grad():
        results = [layer.forward(x.detach())]
    if layer.weights is not None:
        input_gradient, weight_gradient, bias_gradient = _step(layer, x, upstream)
        results += [input_gradient, layer.stored(weight_gradient), bias_gradient]
    for result, right in zip(results, expected, strict=False):
        error = ((result - right).abs().max() / right.abs().max()).item()
        if not error < tolerance:
            raise ArithmeticError(f"wrong result, off by {error:.1e} of the largest entry")
