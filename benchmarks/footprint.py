"""A layer's memory and file size beside nn.Linear's, and how time and memory grow with the work.

It also counts what each backend keeps between steps: every live tensor, and the native plans.
Without a GPU, the rows for one come from its code run on the CPU, which keeps the same tensors.
What a call allocates for a while is not counted.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

import sparselayers as sl
from benchmarks.timing import interleaved, processor
from sparselayers.ops.backends import BACKENDS
from sparselayers.ops.backends.native.handle import Handle


class Kept(NamedTuple):
    inference: float  # bytes of indices for each weight
    training: float
    total: int  # bytes, with values, gradients and AdamW's state


def stepper(layer: nn.Module, rows: int) -> Callable[[], None]:
    like = next(layer.parameters())
    x = like.new_empty(rows, layer.in_features).normal_().requires_grad_()
    upstream = like.new_empty(rows, layer.out_features).normal_()

    def step() -> None:
        layer.zero_grad()
        x.grad = None
        layer(x).backward(upstream)

    return step


def live_instances(cls: type) -> list:
    # isinstance would ask each object for its __class__, which lazy modules answer by importing.
    return [each for each in gc.get_objects() if issubclass(type(each), cls)]


def live_bytes() -> tuple[int, int]:
    """Of all indices and plans in this process, and of everything else that tensors hold."""
    gc.collect()
    indices, others = {}, {}
    for tensor in live_instances(torch.Tensor):
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            (others if tensor.is_floating_point() else indices)[storage.data_ptr()] = (
                storage.nbytes()
            )
    plans = sum(each.c.sl_pattern_bytes(each.address) for each in live_instances(Handle))
    return plans + sum(indices.values()), sum(others.values())


def kept_by(make: Callable[[], nn.Module], batch_sizes: Sequence[int] = (512,)) -> Kept:
    before, layer = live_bytes(), make()
    weights = next(layer.parameters())
    with torch.no_grad():
        for rows in batch_sizes:
            layer(weights.new_ones(rows, layer.in_features))
    inference = live_bytes()[0] - before[0]
    optimizer = torch.optim.AdamW(layer.parameters())
    for rows in batch_sizes:
        stepper(layer, rows)()
    optimizer.step()  # which has also made the gradients known to Python
    indices, others = (now - then for now, then in zip(live_bytes(), before, strict=True))
    return Kept(inference / weights.numel(), indices / weights.numel(), indices + others)


def file_bytes(layer: nn.Module) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layer.safetensors")
        sl.save(nn.Sequential(layer), path)
        return path.stat().st_size


def peak_kilobytes(outputs: int, sparsity: float, rows: int) -> int:
    """How far building a layer and taking a step raise a new process's peak memory, on Linux."""

    def peak() -> int:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    torch.set_num_threads(2)
    stepper(sl.SparseLinear(64, 64), 64)()
    before = peak()
    stepper(sl.SparseLinear(768, outputs, sparsity=sparsity), rows)()
    return peak() - before


def growth(label: str, **sizes: tuple[int, float, int]) -> None:
    """`small` and `large` are each (outputs, sparsity, rows)."""
    steps, memory = {}, {}
    for name, (outputs, sparsity, rows) in sizes.items():
        steps[name] = stepper(sl.SparseLinear(768, outputs, sparsity=sparsity), rows)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            memory[name] = pool.apply(peak_kilobytes, (outputs, sparsity, rows))
    time, peak = (each["large"] / each["small"] for each in (interleaved(steps), memory))
    print(f"{label}: {time:.1f}× the time, {peak:.1f}× the peak memory")


def backends(label: str, names: Sequence[str], device: torch.device) -> None:
    """A row for each backend, from a layer of 768 → 3072."""

    def kept(make: Callable[..., nn.Module], dtype: torch.dtype, **options: float) -> Kept:
        return kept_by(lambda: make(768, 3072, device=device, dtype=dtype, **options), [rows])

    rows = 512 if label == "CPU" else 4  # only the native plans depend on them
    cases = ((0.9, torch.float32), (0.8, torch.bfloat16))
    dense = [kept(nn.Linear, dtype).total for _, dtype in cases]
    for name in names:
        if BACKENDS[name].why_missing(device):
            print(f"{label}, {name}: not available")
            continue
        with sl.use_backend(name):
            wide, narrow = (kept(sl.SparseLinear, dtype, sparsity=s) for s, dtype in cases)
        print(
            f"{label}, {name}: {wide.inference:.2f} bytes of indices a weight in inference, "
            f"{wide.training:.2f} in training; with AdamW {wide.total / dense[0]:.1%} of dense in "
            f"float32 at 90%, {narrow.total / dense[1]:.1%} in bfloat16 at 80%"
        )


def every_backend() -> None:
    cpu, has_gpu = torch.device("cpu"), torch.cuda.is_available()
    backends("CPU", ["native", "torch_sparse", "torch", "dense"], cpu)
    for_gpu = [name for name in BACKENDS if name != "native"]
    if has_gpu:
        backends(torch.cuda.get_device_name(), for_gpu, torch.device("cuda", 0))
        return
    with mock.patch.object(torch.Tensor, "is_cpu", property(lambda _: False)):
        backends("a GPU's code on the CPU", for_gpu, cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--memory", action="store_true", help="leave out the growth, which is timed"
    )
    only_memory = parser.parse_args().memory
    torch.set_num_threads(2)
    torch.manual_seed(0)
    torch.optim.AdamW([torch.zeros(1)])  # the first optimizer imports the compiler
    gc.collect()
    gc.freeze()  # so that a count need not read what was imported
    print(f"float32, 2 threads, {processor()}")
    for shape in ((768, 3072), (3072, 768)):
        sparse, dense = partial(sl.SparseLinear, *shape, sparsity=0.9), partial(nn.Linear, *shape)
        memory = kept_by(sparse).total / kept_by(dense).total
        file = file_bytes(sparse()) / file_bytes(dense())
        print(f"{shape[0]}→{shape[1]} at 90%: {memory:.1%} of the memory, {file:.1%} of the file")
        for threads in (64, 2):
            torch.set_num_threads(threads)
            kept = kept_by(sparse, (*range(1, 17), *range(24, 920, 8)))
            print(
                f"  after 128 batch sizes on {threads} threads: "
                f"{kept.total / kept_by(dense).total:.1%} of the memory, and "
                f"{kept.inference:.1f} bytes of indices a weight in inference"
            )
    every_backend()
    if only_memory:
        return
    growth("10× the nnz, by density", small=(3072, 0.99, 512), large=(3072, 0.9, 512))
    growth("10× the nnz, by outputs", small=(3072, 0.9, 128), large=(30720, 0.9, 128))
    growth("10× the rows, from 200", small=(3072, 0.9, 200), large=(3072, 0.9, 2000))
    growth("10× the rows, from 512", small=(3072, 0.9, 512), large=(3072, 0.9, 5120))


if __name__ == "__main__":
    main()
