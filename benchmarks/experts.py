"""Sparse experts against the faster of transformers' eager and grouped_mm implementations."""

from __future__ import annotations

import argparse
import copy
import functools

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import sparselayers as sl
from benchmarks.timing import interleaved, processor


def rivals(arguments: argparse.Namespace) -> dict[str, nn.Module]:
    hidden, inner = arguments.shape
    config = MixtralConfig(
        hidden_size=hidden, intermediate_size=inner, num_local_experts=arguments.experts
    )
    sparse = MixtralExperts(config)
    for parameter in sparse.parameters():
        nn.init.normal_(parameter, std=0.02)
    sl.sparsify(sparse, {"types": "Experts", "sparsity": arguments.sparsity})
    modules: dict[str, nn.Module] = {"sparse": sparse}
    for name in ("eager", "grouped_mm"):
        dense = modules[name] = sl.densify(copy.deepcopy(sparse))
        dense.config._experts_implementation = name
    return modules


def step(module: nn.Module, inputs: tuple[Tensor, ...], upstream: Tensor | None) -> Tensor:
    with torch.set_grad_enabled(upstream is not None):
        output: Tensor = module(*inputs)
    if upstream is not None:
        torch.autograd.grad(output, [inputs[0], *module.parameters()], upstream)
    return output


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shape", type=int, nargs=2, default=(1024, 512), metavar=("IN", "INNER"))
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--chosen", type=int, default=8)
    parser.add_argument("--tokens", type=int, nargs="+", default=(1, 512))
    parser.add_argument("--sparsity", type=float, default=0.9)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args(argv)
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    modules = rivals(arguments)
    table = Table("tokens", "pass", *(f"{name}, ms" for name in modules), "speed-up")
    for count in arguments.tokens:
        shares, chosen = torch.randn(count, arguments.experts).softmax(1).topk(arguments.chosen)
        inputs = (torch.randn(count, arguments.shape[0], requires_grad=True), chosen, shares)
        for upstream in (None, torch.randn_like(inputs[0])) if count > 1 else (None,):
            calls = {n: functools.partial(step, m, inputs, upstream) for n, m in modules.items()}
            torch.testing.assert_close(calls["sparse"](), calls["grouped_mm"]())
            if upstream is not None:  # it makes a gradient of all experts for each one
                del calls["eager"]
            seconds = interleaved(calls, rounds=5)
            cells = [f"{seconds[name] * 1e3:.2f}" if name in seconds else "" for name in modules]
            ratio = min(seconds[name] for name in seconds if name != "sparse") / seconds["sparse"]
            label = "forward" if upstream is None else "with backward"
            table.add_row(str(count), label, *cells, f"{ratio:.1f}")
    print(f"{processor()}, {arguments.threads} threads, {arguments.sparsity:.0%} sparse")
    Console().print(table)


if __name__ == "__main__":
    main()
