"""ResNet-50 with sparse convolutions beside the dense model: inference, and with backward."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import ResNetConfig, ResNetForImageClassification

import sparselayers as sl
from benchmarks.convolution import FORMATS
from benchmarks.timing import interleaved, processor
from sparselayers.ops.backends import native


def pruned(model: nn.Module, sparsity: float, images: Tensor) -> nn.Module:
    sparse = copy.deepcopy(model)
    sl.sparsify(sparse, {"sparsity": sparsity, "spare_head": False})
    twin = copy.deepcopy(sparse)
    sl.densify(twin)
    # With the batch's own statistics, so that the random weights' signal does not fade.
    with torch.no_grad():
        logits, expected = (each.train()(images).logits for each in (sparse, twin))
    torch.testing.assert_close(logits, expected, rtol=1e-2, atol=1e-3)
    return sparse


def step_of(model: nn.Module, images: Tensor, labels: Tensor | None) -> Callable[[], None]:
    def step() -> None:
        with torch.set_grad_enabled(labels is not None):
            loss = model(images, labels=labels).loss
        if loss is not None:
            loss.backward()
            model.zero_grad()

    model.train(labels is not None)
    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.7, 0.9])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--passes", choices=("forward", "backward", "both"), default="both")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    # Random weights time like trained ones, and need no download.
    dense = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    images, labels = torch.randn(options.batch, 3, 224, 224), torch.randint(1000, (options.batch,))
    models = {None: dense, **{each: pruned(dense, each, images[:2]) for each in options.sparsities}}
    rivals = {
        (sparsity, name): [
            each.to(memory_format=FORMATS[name]) for each in (copy.deepcopy(model), images)
        ]
        for sparsity, model in models.items()
        for name in options.formats
    }
    print(f"{processor()}, {native.instruction_set()}, {options.threads} threads, float32")
    for title, given in (("forward", None), ("backward", labels)):
        if options.passes not in (title, "both"):
            continue
        steps = {key: step_of(*rival, given) for key, rival in rivals.items()}
        seconds = interleaved(steps, options.rounds, warm_up=1)
        fastest_dense = min(seconds[None, name] for name in options.formats)
        for (sparsity, name), each in seconds.items():
            kind = "dense" if sparsity is None else f"{sparsity:.0%}"
            print(f"{title}, {kind} in {name}: {1000 * each:.0f} ms, {fastest_dense / each:.2f}×")


if __name__ == "__main__":
    main()
