"""The packed form of an int8 matrix."""

from __future__ import annotations

import torch
from torch import Tensor

_HEADER = 64


def pack(mask: Tensor | None, weight: Tensor) -> Tensor:
    header = torch.zeros(_HEADER // 8, dtype=torch.int64, device=weight.device)
    header[1], header[2] = weight.shape
    mask = torch.ones_like(weight, dtype=torch.bool) if mask is None else mask
    bits = torch.nn.functional.pad(mask.flatten(), (0, -mask.numel() % 8)).view(-1, 8)
    bytes_ = (bits.byte() << torch.arange(8, device=mask.device).byte()).sum(1, dtype=torch.uint8)
    return torch.cat([header.view(torch.uint8), bytes_, weight[mask].view(torch.uint8)])


def shape_of(packed: Tensor) -> tuple[int, int]:
    _, rows, cols = packed[:24].view(torch.int64).tolist()
    return rows, cols


def layout_of(packed: Tensor) -> str:
    return "bitmask"


def unpack(packed: Tensor) -> tuple[Tensor, Tensor]:
    rows, cols = shape_of(packed)
    end = _HEADER + -(-rows * cols // 8)
    bits = packed[_HEADER:end, None] >> torch.arange(8, device=packed.device).byte() & 1
    mask = bits.flatten()[: rows * cols].view(rows, cols).bool()
    weight = torch.zeros_like(mask, dtype=torch.int8)
    return mask, weight.masked_scatter_(mask, packed[end:].view(torch.int8))
