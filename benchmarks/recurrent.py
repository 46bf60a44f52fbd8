"""SparseLSTM, SparseGRU and SparseMultiheadAttention beside torch's modules, in float32.

nn.LSTM runs on oneDNN.
"""

from __future__ import annotations

import argparse
import functools

import torch
from torch import Tensor, nn

import sparselayers as sl
from benchmarks.timing import interleaved, processor
from sparselayers.ops.backends.native import library

LAYERS = {
    "lstm": lambda width, sparsity: sl.SparseLSTM(width, width, 2, sparsity=sparsity),
    "gru": lambda width, sparsity: sl.SparseGRU(width, width, 2, sparsity=sparsity),
    "attention": lambda width, sparsity: sl.SparseMultiheadAttention(
        width, width // 64, batch_first=True, sparsity=sparsity
    ),
}


def forward(module: nn.Module, input: Tensor) -> Tensor:
    if hasattr(module, "num_heads"):
        return module(input, input, input, need_weights=False)[0]
    return module(input)[0]


def step(module: nn.Module, input: Tensor, upstream: Tensor) -> list[Tensor]:
    output = forward(module, input)
    return [output, *torch.autograd.grad(output, [input, *module.parameters()], upstream)]


def check(layer: nn.Module, input: Tensor, upstream: Tensor) -> None:
    """Against float64, on a corner of the input."""
    stock = layer.to_module().double()
    input, upstream = input[:4, :4].detach().requires_grad_(), upstream[:4, :4]
    expected = step(stock, input.double(), upstream.double())
    for at, parameter in enumerate(stock.parameters(), 2):
        if parameter.dim() == 2:
            expected[at] = expected[at][parameter != 0]
    for result, right in zip(step(layer, input, upstream), expected, strict=True):
        allowed = 1e-4 * right.abs().max().item()
        torch.testing.assert_close(result.double(), right, rtol=0, atol=allowed)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("layers", nargs="*", default=["lstm"], help=", ".join(LAYERS))
    parser.add_argument("--sparsity", type=float, nargs="+", default=[0.7, 0.9])
    sizes = {"width": 1024, "steps": 64, "batch": 32, "threads": 2, "rounds": 7}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(
        f"{options.width} wide, {options.steps} steps, batch of {options.batch}, {options.threads} "
        f"threads, {processor()}, {library.instruction_set()} kernels"
    )
    for name in options.layers:
        layers = {f"{each:.0%}": LAYERS[name](options.width, each) for each in options.sparsity}
        layer = next(iter(layers.values()))
        shape = (options.steps, options.batch)[:: -1 if layer.batch_first else 1]
        input = torch.randn(*shape, options.width, requires_grad=True)
        upstream = torch.randn_like(input)
        for each in layers.values():
            for parameter in each.parameters():  # `check` knows a pattern by its non-zeros
                parameter.data[parameter == 0] = 1e-3
            check(each, input, upstream)
        modules = {"dense": layer.to_module(), **layers}
        with torch.no_grad():
            calls = {k: functools.partial(forward, m.eval(), input) for k, m in modules.items()}
            alone = interleaved(calls, options.rounds, warm_up=1)
        calls = {k: functools.partial(step, m.train(), input, upstream) for k, m in modules.items()}
        both = interleaved(calls, options.rounds, warm_up=1)
        for label in modules:
            print(
                f"{name} {label}: {alone[label] * 1e3:.0f} ms forward, {both[label] * 1e3:.0f} ms "
                f"with backward, {alone['dense'] / alone[label]:.2f} / "
                f"{both['dense'] / both[label]:.2f}"
            )


if __name__ == "__main__":
    main()
