"""What a pruning or regrowth update of one layer costs, in dense training steps.

An update's cost is all the time that it adds to training: `Pruner.step()`, what RigL records in
the step before, and the index rebuilding in the step after. The unit is a step of a 768→3072 layer
on 512 rows, with both gradients and fused AdamW. SET and RigL move 30% of the weights.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import sparselayers as sl
from benchmarks.timing import processor

UPDATE_STEP = 3  # the first step warms up, and the second is an ordinary one to compare with
MOVED_SHARE = 0.3


@dataclass(frozen=True)
class Case:
    name: str
    before: float
    after: float
    options: dict[str, Any]

    def rule(self) -> dict[str, Any]:
        if self.name in ("SET", "RigL"):
            plan = {"fraction": MOVED_SHARE, "every": UPDATE_STEP, "end": UPDATE_STEP}
            return {"sparsity": self.after, "regrow": {"method": self.name.lower(), **plan}}
        plan = {"start": 0, "end": UPDATE_STEP, "every": UPDATE_STEP, "initial": self.before}
        return {"sparsity": self.after, "method": "magnitude", "schedule": plan, **self.options}


CASES = (
    *(Case("magnitude", *span, {}) for span in ((0, 0.1), (0, 0.9), (0.5, 0.6), (0.85, 0.9))),
    Case("global", 0, 0.1, {"distribution": "global"}),
    Case("random", 0, 0.1, {"method": "random"}),
    Case("2:4", 0, 0.5, {"structure": "2:4"}),
    Case("4x4", 0, 0.1, {"structure": "4x4"}),
    *(Case(name, each, each, {}) for name in ("SET", "RigL") for each in (0.5, 0.8, 0.9, 0.98)),
)


class Training:
    """One linear layer under fused AdamW. A step has both gradients, as inside a network."""

    def __init__(self, inputs: int, outputs: int, rows: int) -> None:
        self.layer: Any = nn.Linear(inputs, outputs)
        self.optimizer = torch.optim.AdamW(self.layer.parameters(), fused=True)
        self.input = torch.randn(rows, inputs, requires_grad=True)
        self.upstream = torch.randn(rows, outputs)

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.input.grad = None
        self.layer(self.input).backward(self.upstream)
        self.optimizer.step()


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def update_seconds(case: Case, training: Training, *, checked: bool) -> float:
    pruner = sl.Pruner(training.layer, case.rule(), training.optimizer)
    steps, updates = [], []
    for number in range(1, UPDATE_STEP + 3):
        steps.append(seconds(training.step))
        old = weight_and_mask(training.layer) if checked and number == UPDATE_STEP else None
        updates.append(seconds(pruner.step))
        if old is not None:
            check(case, training, *old)
    ordinary_before, before, after, ordinary_after = steps[-4:]
    return updates[UPDATE_STEP - 1] + before - ordinary_before + after - ordinary_after


def weight_and_mask(layer: sl.SparseLinear) -> tuple[Tensor, Tensor]:
    ones = sl.SparseMatrix(layer.pattern, torch.ones(layer.nnz))
    return layer.to_dense().detach().double(), ones.to_dense().bool()


def check(case: Case, training: Training, old_weight: Tensor, old_mask: Tensor) -> None:
    """Raise unless the update chose the right weights, and the layer computes with them."""
    layer, input = training.layer, training.input.detach()
    weight, mask = weight_and_mask(layer)
    dropped, kept, grown = old_mask & ~mask, old_mask & mask, mask & ~old_mask
    torch.testing.assert_close(weight, old_weight * kept, rtol=0, atol=0)
    with torch.no_grad():
        expected = nn.functional.linear(input.double(), weight, layer.bias.double())
        torch.testing.assert_close(layer(input).double(), expected, rtol=1e-4, atol=1e-4)
    scores, unit = old_weight.abs(), 16 if case.name == "4x4" else 1
    nnz = round(mask.numel() // unit * (1 - case.after)) * unit
    facts = {"nnz": layer.nnz == nnz, "a change": dropped.any()}
    if case.name in ("magnitude", "global", "SET"):
        facts["the smallest went"] = scores[dropped].max() <= scores[kept].min()
    if case.name == "SET":
        facts["the share that moved"] = grown.sum() == round(MOVED_SHARE * layer.nnz)
    if case.name == "RigL":
        gradient = (training.upstream.double().t() @ input.double()).abs()
        facts["the steepest grew"] = gradient[grown].min() >= gradient[~mask].max() * (1 - 1e-4)
    if case.name == "2:4":
        groups = scores.view(-1, 4)
        best = groups.topk(2).values.sum(1)
        facts["the best 2 of 4"] = torch.equal((groups * mask.view(-1, 4)).sum(1), best)
    if case.name == "4x4":
        counts = mask.view(len(mask) // 4, 4, -1, 4).sum((1, 3))
        facts["whole blocks"] = ((counts == 0) | (counts == 16)).all()
    if wrong := [name for name, holds in facts.items() if not holds]:
        raise AssertionError(f"{case.name} to {case.after:.0%} failed the check of: {wrong}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = list(dict.fromkeys(case.name for case in CASES))
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--shape", type=int, nargs=2, default=(768, 3072), metavar=("IN", "OUT"))
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args(argv)
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    sizes = (*arguments.shape, arguments.rows)
    dense = Training(*sizes)
    table = Table("update", "sparsity", "ms", "dense step, ms", "dense steps")
    for case in CASES:
        if case.name not in arguments.only:
            continue
        update_seconds(case, Training(*sizes), checked=True)
        costs, dense_steps = [], []
        for _ in range(arguments.rounds):
            dense_steps.append(min(seconds(dense.step) for _ in range(2)))
            costs.append(update_seconds(case, Training(*sizes), checked=False))
        cost, step = statistics.median(costs), statistics.median(dense_steps)
        span = " to ".join(dict.fromkeys(f"{each:.0%}" for each in (case.before, case.after)))
        table.add_row(
            case.name, span, f"{cost * 1e3:.1f}", f"{step * 1e3:.1f}", f"{cost / step:.2f}"
        )
    print(f"{processor()}, {arguments.threads} threads, {sizes[0]} -> {sizes[1]}, {sizes[2]} rows")
    Console().print(table)


if __name__ == "__main__":
    main()
