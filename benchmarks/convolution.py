"""Time sparse convolutions against torch's dense ones, on ResNet-50's layers and on others.

The rival runs in the faster of NCHW and channels-last. To see where sparsity does not pay, pass
`--same-format --sparsities 0 0.1 0.3`, or `--suite others`. `--suite transposed` times
transposed convolutions.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import sparselayers as sl
from benchmarks.timing import interleaved, processor
from sparselayers.core.positions import positions_of
from sparselayers.nn.slot import Slot
from sparselayers.ops.backends import native

FORMATS = {"NCHW": torch.contiguous_format, "last": torch.channels_last}


class Shape(NamedTuple):
    inputs: int
    outputs: int
    kernel: int
    stride: int
    size: int
    groups: int = 1
    is_transposed: bool = False

    def layer(self, sparsity: float | None, format: str) -> nn.Module:
        """A sparsity of None gives torch's layer."""
        padding = 0 if self.kernel == self.stride else (self.kernel - 1) // 2
        settings = {"padding": padding, "groups": self.groups, "bias": False}
        stock, sparse = nn.Conv2d, sl.SparseConv2d
        if self.is_transposed:
            stock, sparse = nn.ConvTranspose2d, sl.SparseConvTranspose2d
            settings["output_padding"] = self.stride + 2 * padding - self.kernel
        if sparsity is None:
            return stock(*self[:4], **settings).to(memory_format=FORMATS[format])
        return sparse(*self[:4], **settings, sparsity=sparsity)

    def images(self, batch: int, format: str) -> tuple[Tensor, Tensor]:
        """An input, and a gradient for the output."""
        size = self.size * self.stride if self.is_transposed else math.ceil(self.size / self.stride)
        input = torch.randn(batch, self.inputs, self.size, self.size)
        upstream = torch.randn(batch, self.outputs, size, size)
        return input.to(memory_format=FORMATS[format]), upstream.to(memory_format=FORMATS[format])

    def __str__(self) -> str:
        stride = f"/{self.stride}" if self.stride > 1 else ""
        groups = f" in {self.groups} groups" if self.groups > 1 else ""
        kernel = f"{self.kernel}×{self.kernel}{stride}"
        return f"{self.inputs}→{self.outputs} {kernel} on {self.size}²{groups}"


def resnet_50() -> Iterator[Shape]:
    """The 22 shapes of its 52 convolutions after the stem, which pruning spares."""
    inputs, size = 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        for step in (stride, 1):
            yield Shape(inputs, width, 1, 1, size)
            yield Shape(width, width, 3, step, size)
            if inputs != 4 * width:
                yield Shape(inputs, 4 * width, 1, step, size)
            inputs, size = 4 * width, size // step
            yield Shape(width, inputs, 1, 1, size)


SUITES = {
    "resnet": list(dict.fromkeys(resnet_50())),
    "others": [
        Shape(3, 64, 7, 2, 224),
        Shape(3, 768, 16, 16, 224),
        Shape(1, 32, 3, 1, 28),
        Shape(32, 64, 3, 1, 14),
        Shape(16, 16, 3, 1, 32),
        Shape(24, 144, 1, 1, 56),
        Shape(144, 144, 3, 1, 56, 144),
        Shape(384, 384, 7, 1, 14, 384),
        Shape(256, 256, 3, 1, 28, 32),
        Shape(256, 256, 3, 1, 14, 4),
        Shape(64, 64, 5, 2, 56),
        Shape(512, 512, 3, 1, 2),
    ],
    # The upsampling layers of DCGAN's generator, of U-Net and of CycleGAN's generator.
    "transposed": [
        *(Shape(4096 // size, 2048 // size, 4, 2, size, 1, True) for size in (4, 8, 16)),
        *(Shape(16384 // size, 8192 // size, 2, 2, size, 1, True) for size in (16, 32, 64, 128)),
        *(Shape(8192 // size, 4096 // size, 3, 2, size, 1, True) for size in (32, 64)),
    ],
}


def step_of(layer: nn.Module, input: Tensor, upstream: Tensor | None) -> Callable[[], tuple]:
    """Gives the output and, if there is an `upstream`, the input's and the weight's gradients."""
    layer.requires_grad_(upstream is not None)
    if upstream is None:
        return lambda: (layer(input),)
    leaves = input.detach().requires_grad_(), *layer.parameters()
    return lambda: (output := layer(leaves[0]), *torch.autograd.grad(output, leaves, upstream))


def is_right(layer: sl.SparseConv2d, input: Tensor, upstream: Tensor | None) -> bool:
    twin = layer.to_module()
    expected = list(step_of(twin, input, upstream)())
    as_matrix, positions = Slot(twin).layout.as_matrix, positions_of(layer.pattern)
    expected[2:] = [as_matrix(gradient).take(positions) for gradient in expected[2:]]
    pairs = zip(step_of(layer, input, upstream)(), expected, strict=True)
    return all((result - right).abs().max() <= 1e-4 * right.abs().max() for result, right in pairs)


def measure(shape: Shape, backward: bool, options: argparse.Namespace) -> dict[object, float]:
    """Seconds by (sparsity, format), where a sparsity of None is dense."""
    steps = {}
    for format in FORMATS:
        input, upstream = shape.images(options.batch, format)
        given = input, upstream if backward else None
        for sparsity in (None, *options.sparsities):
            layer = shape.layer(sparsity, format)
            if sparsity is not None and not is_right(layer, *given):
                raise SystemExit(f"{shape} at {sparsity:.0%} in {format} gives a wrong result.")
            steps[sparsity, format] = step_of(layer, *given)
    return interleaved(steps, options.rounds)


def report(shapes: list[Shape], backward: bool, options: argparse.Namespace) -> None:
    columns = [(sparsity, name) for sparsity in options.sparsities for name in FORMATS]
    titles = [f"dense {name}, ms" for name in FORMATS] + [f"{s:.0%} {name}" for s, name in columns]
    print(f"\n| {'with backward' if backward else 'forward'} | {' | '.join(titles)} |")
    print("| --- " * (len(titles) + 1) + "|")
    speeds = []
    for shape in shapes:
        seconds = measure(shape, backward, options)
        dense = [seconds[None, name] for name in FORMATS]
        rivals = {
            name: seconds[None, name] if options.same_format else min(dense) for name in FORMATS
        }
        speeds.append([rivals[name] / seconds[sparsity, name] for sparsity, name in columns])
        cells = [f"{1000 * each:.2f}" for each in dense] + [f"{each:.2f}" for each in speeds[-1]]
        print(f"| {shape} | {' | '.join(cells)} |", flush=True)
    for title, summary in (("geometric mean", statistics.geometric_mean), ("least", min)):
        cells = [f"{summary(column):.2f}" for column in zip(*speeds, strict=True)]
        print(f"| {title} | | | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--suite", choices=SUITES, default="resnet")
    parser.add_argument("--only", type=int, nargs="+", help="places in the suite, from 0")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.7, 0.9])
    parser.add_argument("--passes", choices=("forward", "backward", "both"), default="both")
    parser.add_argument("--same-format", action="store_true", help="hold dense to each format")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    suite = SUITES[options.suite]
    print(f"{processor()}, {native.instruction_set()}, {options.threads} threads, float32")
    rival = "the same" if options.same_format else "its faster"
    print(f"Speed on a batch of {options.batch}, as a multiple of dense in {rival} memory format")
    for name in ("forward", "backward"):
        if options.passes in (name, "both"):
            report(
                [suite[at] for at in options.only or range(len(suite))], name == "backward", options
            )


if __name__ == "__main__":
    main()
