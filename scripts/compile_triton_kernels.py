"""Compile every Triton kernel that can be launched, with no GPU, and fail if one spills registers.

The launchers themselves are called, on operands of every sort, so Triton sees real arguments.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from sparselayers.ops.backends.triton import bitmap, gathering, launching, tiles

MAX_SHARED_BYTES = 99 * 1024  # of compute capability 8.6 and 8.9, the least
# The dtype, and torch's precision for float32.
NUMBERS = {
    "bfloat16": (torch.bfloat16, "ieee"),
    "float16": (torch.float16, "ieee"),
    "float32": (torch.float32, "ieee"),
    "tf32": (torch.float32, "tf32"),
    "float64": (torch.float64, "ieee"),
}


class Binary(NamedTuple):
    kernel: str
    constants: dict[str, Any]
    registers: int
    spilt_bytes: int
    shared_bytes: int
    uses_tensor_cores: bool


class AbsentGpu(NamedTuple):
    """All that Triton asks of a driver before it launches."""

    capability: int

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def launch_everything(dtype: torch.dtype) -> None:
    """Sizes of 1, multiples of 16 and others, and pointers that are aligned or not."""
    sizes = itertools.product((1, 17, 1024), (1, 17, 1024), (1, 3, 17, 1024), (1, 2**16), (0, 1))
    for (rows, cols, width, nnz, shift), batch_first in itertools.product(sizes, (False, True)):

        def empty(*shape: int, dtype: torch.dtype = dtype, shift: int = shift) -> torch.Tensor:
            return torch.empty(shift + torch.Size(shape).numel(), dtype=dtype)[shift:].view(shape)

        indices = empty(rows + 1, dtype=torch.int32), empty(nnz, dtype=torch.int32)
        checks = empty(rows, dtype=torch.int32), empty(dtype=torch.bool)
        values, bias = empty(nnz), empty(rows) if shift else None
        shapes = ((width, size) if batch_first else (size, width) for size in (rows, cols))
        left, right = (launching.in_rows(empty(*shape)) for shape in shapes)
        gathering.multiply(*indices, checks, (values, right, bias), batch_first)
        gathering.sample(*indices, left, right, batch_first)
        if tiles.can_take((rows, cols), dtype):
            cells = bitmap.bitmap_of(*indices, cols)
            tiles.multiply(cells, (values, right, bias), rows, batch_first, False)
            tiles.multiply(cells, (values, left, None), cols, batch_first, True)
            tiles.sample(cells, nnz, left, right, batch_first)


def compile_for(job: tuple[int, str]) -> list[Binary]:
    capability, numbers = job
    dtype, torch.backends.cuda.matmul.fp32_precision = NUMBERS[numbers]
    triton.runtime.driver.set_active(AbsentGpu(capability))
    compiled = {}

    def compile_only(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        binary = kernel.warmup(*arguments, grid=grid, **launching.OPTIONS, **constants)
        compiled[binary.hash] = binary, constants

    bitmap.launch = gathering.launch = tiles.launch = compile_only
    launch_everything(dtype)
    return [examined(*each) for each in compiled.values()]


def examined(binary: Any, constants: dict[str, Any]) -> Binary:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(number) for name, number in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    sizes = usage["REG"], usage["STACK"] + usage["LOCAL"], binary.metadata.shared
    return Binary(
        binary.name, constants, *sizes, bool(re.search(r"mma\.sync|wgmma", binary.asm["ptx"]))
    )


def faults_of(binaries: list[Binary], numbers: str) -> Iterator[str]:
    for binary in binaries:
        name = f"{binary.kernel} {binary.constants}"
        if binary.spilt_bytes:
            yield f"{name} spills {binary.spilt_bytes} bytes"
        if binary.shared_bytes > MAX_SHARED_BYTES:
            yield f"{name} takes {binary.shared_bytes} bytes of shared memory"
        if "PRECISION" in binary.constants and not binary.uses_tensor_cores:
            yield f"{name} uses no tensor cores"
        if sum(other[:2] == binary[:2] for other in binaries) > 1:
            yield f"{name} has several binaries, so other arguments may have others still"
    blocks = [*gathering.PRODUCT_BLOCKS.values(), *gathering.SAMPLE_BLOCKS.values()]
    if (size := NUMBERS[numbers][0].itemsize) in tiles.PRODUCT_BLOCKS:
        blocks += [tiles.PRODUCT_BLOCKS[size], tiles.SAMPLE_BLOCKS[size]]
    for block in blocks:
        if not any(block.items() <= binary.constants.items() for binary in binaries):
            yield f"no operands reached {block}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capabilities", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--numbers", choices=NUMBERS, nargs="+", default=list(NUMBERS))
    parser.add_argument("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 10))
    options = parser.parse_args()
    if triton.knobs.runtime.interpret:
        sys.exit("Triton compiles nothing while TRITON_INTERPRET is set.")
    print(f"Triton {triton.__version__}: binaries × most registers, most shared memory")
    jobs, faults = list(itertools.product(options.capabilities, options.numbers)), []
    with multiprocessing.get_context("fork").Pool(options.processes) as pool:
        for (capability, numbers), binaries in zip(jobs, pool.imap(compile_for, jobs), strict=True):
            title, cells = f"sm_{capability} {numbers}", []
            for kernel in sorted({binary.kernel for binary in binaries}):
                own = [binary for binary in binaries if binary.kernel == kernel]
                registers = max(binary.registers for binary in own)
                shared = max(binary.shared_bytes for binary in own)
                cells.append(f"{kernel[1:]} {len(own)} × {registers}, {shared // 1024} KB")
            print(f"{title}: {'; '.join(cells)}", flush=True)
            faults += [f"{title}: {fault}" for fault in faults_of(binaries, numbers)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
