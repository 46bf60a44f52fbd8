"""A layer's memory and file size beside nn.Linear's, and how time and memory grow with the work."""

from __future__ import annotations

import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import sparselayers as sl
from benchmarks.timing import interleaved, processor
from sparselayers.ops.backends.native.handle import handle_of


def stepper(layer: nn.Module, rows: int) -> Callable[[], None]:
    x = torch.randn(rows, layer.in_features, requires_grad=True)
    upstream = torch.randn(rows, layer.out_features)

    def step() -> None:
        layer.zero_grad()
        x.grad = None
        layer(x).backward(upstream)

    return step


def training_bytes(layer: nn.Module) -> int:
    """Parameters, indices, gradients, AdamW's state and the kernels' plans, after a step."""
    optimizer = torch.optim.AdamW(layer.parameters())
    stepper(layer, 512)()
    optimizer.step()
    tensors = [*layer.parameters(), *layer.buffers(), *(p.grad for p in layer.parameters())]
    tensors += [tensor for state in optimizer.state.values() for tensor in state.values()]
    plans = handle_of(layer.pattern).plan_bytes() if isinstance(layer, sl.SparseLinear) else 0
    return plans + sum(tensor.untyped_storage().nbytes() for tensor in tensors)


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


def main() -> None:
    torch.set_num_threads(2)
    torch.manual_seed(0)
    print(f"float32, 2 threads, {processor()}")
    for shape in ((768, 3072), (3072, 768)):
        sparse, dense = sl.SparseLinear(*shape, sparsity=0.9), nn.Linear(*shape)
        memory = training_bytes(sparse) / training_bytes(dense)
        file = file_bytes(sparse) / file_bytes(dense)
        print(f"{shape[0]}→{shape[1]} at 90%: {memory:.1%} of the memory, {file:.1%} of the file")
    growth("10× the nnz, by density", small=(3072, 0.99, 512), large=(3072, 0.9, 512))
    growth("10× the nnz, by outputs", small=(3072, 0.9, 128), large=(30720, 0.9, 128))
    growth("10× the rows, from 200", small=(3072, 0.9, 200), large=(3072, 0.9, 2000))
    growth("10× the rows, from 512", small=(3072, 0.9, 512), large=(3072, 0.9, 5120))


if __name__ == "__main__":
    main()
