"""Time SparseLinear on every backend beside nn.Linear (cuBLAS), in float32 and bfloat16."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
from collections.abc import Callable
from functools import partial

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import sparselayers as sl
from benchmarks.timing import interleaved, processor
from sparselayers.ops.backends import BACKENDS

STOCK = "nn.Linear"
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def forward(layer: nn.Module, input: Tensor, upstream: Tensor) -> list[Tensor]:
    with torch.no_grad():
        return [layer(input)]


def forward_and_backward(layer: nn.Module, input: Tensor, upstream: Tensor) -> list[Tensor]:
    output = layer(input)
    return [output, *torch.autograd.grad(output, [input, *layer.parameters()], upstream)]


def finished(work: Callable[[], list[Tensor]], name: str, device: torch.device) -> list[Tensor]:
    with contextlib.nullcontext() if name == STOCK else sl.use_backend(name):
        results = work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return results


def check(layer: sl.SparseLinear, input: Tensor, upstream: Tensor, names: list[str]) -> None:
    """Stop unless each backend's output and gradients match float64 dense."""
    expected = forward_and_backward(layer.to_module().double(), input.double(), upstream.double())
    stored = sl.SparseMatrix(layer.pattern, torch.ones_like(layer.values)).to_dense().bool()
    expected[2] = expected[2][stored]
    allowed = max(torch.finfo(input.dtype).eps, 1e-5)
    for name in names:
        results = finished(
            partial(forward_and_backward, layer, input, upstream), name, input.device
        )
        for result, wanted in zip(results, expected, strict=True):
            error = (result.detach() - wanted.detach()).norm() / wanted.detach().norm()
            if not error <= allowed:
                sys.exit(f"{name} is wrong on {layer}: relative error {error:.1e}.")


def measure(layer: sl.SparseLinear, rows: int, names: list[str], rounds: int) -> list[str]:
    """Table cells: nn.Linear's milliseconds, then each backend's speed as a multiple of it."""
    like = layer.values.detach()
    input = like.new_empty(rows, layer.in_features).normal_().requires_grad_()
    upstream = like.new_empty(rows, layer.out_features).normal_()
    check(layer, input, upstream, names)
    modules = {STOCK: layer.to_module(), **dict.fromkeys(names, layer)}
    passes = [
        interleaved(
            {
                name: partial(finished, partial(work, module, input, upstream), name, like.device)
                for name, module in modules.items()
            },
            rounds,
        )
        for work in (forward, forward_and_backward)
    ]
    stock = " / ".join(f"{seconds[STOCK] * 1e3:.2f}" for seconds in passes)
    return [stock, *(" / ".join(f"{s[STOCK] / s[name]:.2f}" for s in passes) for name in names)]


def layer_shape(text: str) -> tuple[int, int]:
    inputs, outputs = text.split("x")
    return int(inputs), int(outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument(
        "--shapes",
        type=layer_shape,
        nargs="+",
        default=[(768, 3072), (4096, 4096)],
        metavar="INxOUT",
    )
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.9, 0.98, 0.998])
    parser.add_argument("--rows", type=int, default=512, help="input rows")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try the benchmark without one, pass --device cpu.")

    names = []
    for name, backend in BACKENDS.items():
        if reason := backend.why_missing(torch.empty(0, device=device).device):
            print(f"{name} is left out: {reason}")
        else:
            names.append(name)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
    table = Table(
        *("dtype", "layer", "sparsity", f"{STOCK} ms", *names),
        title=f"{hardware}, torch {torch.__version__}, {options.rows} rows",
        caption=f"Speed as a multiple of {STOCK}'s: forward / forward plus backward",
    )
    torch.manual_seed(0)
    for dtype, shape, sparsity in itertools.product(DTYPES, options.shapes, options.sparsities):
        layer = sl.SparseLinear(*shape, sparsity=sparsity, device=device, dtype=DTYPES[dtype])
        cells = measure(layer, options.rows, names, options.rounds)
        table.add_row(dtype, "{} → {}".format(*shape), f"{sparsity:.1%}", *cells)
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
