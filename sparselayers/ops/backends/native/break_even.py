"""Where torch's dense kernels beat ours. These are fixed estimates, so that results repeat."""

from __future__ import annotations

import functools
import math

import torch

from sparselayers.core.pattern import SparsityPattern
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.native.library import library

# Costs, in multiplications of torch's float32 kernels. For each position: unfolding one column.
_UNFOLDING = 3
# For each weight and call: reading it here, reordering it in torch, and scattering it for torch.
_READING, _REORDERING, _SCATTERING = 40, 60, 70
_MATRIX_SCATTERING = 32  # for a matrix product, less the reading
_DENSE_CALL = 1_000_000
_LINE = 16  # positions
# Unlike MKL's products, oneDNN's convolutions use the whole width of any processor.
_HIGHEST_FOR_CONVOLUTIONS = 0.7


@functools.cache
def _rates(instruction_set: str, dtype: torch.dtype) -> tuple[float, float]:
    """The density at which we equal torch in float32, and how many times as fast it is in dtype."""
    has, is_amd = torch.cpu.get_capabilities().get, library().c.sl_processor_is_amd()
    density, is_wide = 0.6, instruction_set.startswith("avx512")
    if "BLAS_INFO=accelerate" in torch.__config__.show():  # which uses Apple's matrix unit
        density = 0.2
    elif is_wide:  # MKL leaves AVX-512 unused on AMD's processors, where we have twice its width
        density = 0.95 if is_amd and torch.backends.mkl.is_available() else 0.5
    in_16_bits: dict[torch.dtype, dict[str, float]] = {
        torch.bfloat16: {"amx_bf16": 4, "avx512_bf16": 1.8 if is_amd else 1, "bf16": 2},
        torch.float16: {"amx_fp16": 4, "avx512_fp16": 1},
    }
    if dtype not in in_16_bits:
        return density, 1
    speeds = [speed for feature, speed in in_16_bits[dtype].items() if has(feature)]
    speeds.append(0.25 if is_wide and dtype is torch.bfloat16 else 0)  # oneDNN emulates it
    return density, max(speeds) * torch.backends.mkldnn.is_available()


def loses_to_dense(
    pattern: SparsityPattern, dtype: torch.dtype, width: int, conv: Convolution | None
) -> bool:
    (rows, cols), nnz = pattern._shape, pattern.nnz
    is_full = nnz == rows * cols  # as at the start of a schedule: the values are the matrix
    if conv is None and width < _MATRIX_SCATTERING:
        return is_full
    density, speed = _rates(library().instruction_set, dtype)
    if conv is None:
        scattering = 0 if is_full else _MATRIX_SCATTERING * speed
        return nnz * width * speed > density * rows * cols * (width + scattering)
    if not speed or dtype is torch.float64:  # torch would unfold the whole input, which is large
        return False
    geometry, entries = conv.geometry, nnz / min(density, _HIGHEST_FOR_CONVOLUTIONS)
    each_position = entries + _UNFOLDING * cols * geometry.groups
    direct = each_position * math.ceil(width / _LINE) * _LINE + entries * _READING
    is_moved = conv.channels_last and math.prod(geometry.kernel) > 1
    each_weight = width / speed + _REORDERING + _SCATTERING * (is_moved or not is_full)
    return direct > rows * cols * each_weight + _DENSE_CALL
