"""A sparse convolution's peak memory in a training step, as a share of the dense one's. Linux.

It is for 8 images, and counts the weight, indices and plans.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import multiprocessing
from pathlib import Path

import torch

from benchmarks.convolution import FORMATS, SUITES, Shape, step_of

_M_MMAP_THRESHOLD = -3


def status_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def peak_bytes(shape: Shape, batch: int, format: str, sparsity: float | None) -> int:
    """The weight, and all that two steps add to it: results, plans and scratch memory."""
    torch.set_num_threads(2)
    libc = ctypes.CDLL(None)
    # Freed memory then goes back at once, and cannot hide a later allocation.
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    layer = shape.layer(sparsity, format)
    step, held = step_of(layer, *shape.images(batch, format)), layer.state_dict().values()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, code_before = status_bytes("VmRSS"), status_bytes("RssFile")
    step()
    step()
    code = status_bytes("RssFile") - code_before
    return status_bytes("VmHWM") - before - code + sum(tensor.nbytes for tensor in held)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.2, 0.5, 0.7, 0.9])
    parser.add_argument("--only", type=int, nargs="+", default=[1, 2, 9, 13, 15, 21])
    options = parser.parse_args()
    titles = " | ".join(f"{sparsity:.0%}" for sparsity in options.sparsities)
    print(f"| batch of {options.batch} | dense, MB | {titles} |")
    print("| --- " * (len(options.sparsities) + 2) + "|")
    context = multiprocessing.get_context("forkserver")
    # autograd imports sympy in its first backward pass.
    context.set_forkserver_preload(
        ["benchmarks.convolution", "torch.fx.experimental.symbolic_shapes"]
    )
    with context.Pool(1, maxtasksperchild=1) as pool:
        for at, format in itertools.product(options.only, FORMATS):
            shape = SUITES["resnet"][at]
            dense, *sparse = (
                pool.apply(peak_bytes, (shape, options.batch, format, sparsity))
                for sparsity in (None, *options.sparsities)
            )
            shares = " | ".join(f"{each / dense:.2f}" for each in sparse)
            print(f"| {shape}, {format} | {dense / 1e6:.1f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
