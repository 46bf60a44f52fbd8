"""Collectives that are the identity outside a distributed run. Every rank must call them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, fingerprint
from sparselayers.nn.base import SparseLayer


def has_peers(group: Any = None) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def agree(tensor: Tensor | None, device: torch.device | str, group: Any = None) -> Tensor:
    """The first rank's `tensor`, whatever its shape, on `device`. Other ranks may pass None."""
    if not has_peers(group):
        if tensor is None:
            raise ValueError("expected a tensor on the first rank, got None.")
        return tensor.to(device)
    header: list[Any] = [None if tensor is None else (tensor.shape, tensor.dtype)]
    dist.broadcast_object_list(header, group=group, group_src=0, device=torch.device(device))
    if header[0] is None:
        raise ValueError("expected a tensor on the first rank, got None.")
    shape, dtype = header[0]
    if tensor is not None and dist.get_rank(group) == 0:
        shared = tensor.detach().to(device).contiguous()
    else:
        shared = torch.empty(shape, dtype=dtype, device=device)
    if shared.numel():
        # As bytes, since not every transport knows every dtype.
        dist.broadcast(shared.view(-1).view(torch.uint8), group=group, group_src=0)
    return shared


def average_(tensor: Tensor, group: Any = None) -> Tensor:
    """Replace `tensor` by its mean over the ranks."""
    if has_peers(group):
        total = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()
        dist.all_reduce(total, group=group)
        tensor.detach().copy_(total.div_(dist.get_world_size(group)))
    return tensor


def differing_layers(layers: Mapping[str, SparseLayer], group: Any) -> list[str]:
    """The names of the layers whose pattern is not the same on all ranks."""
    if not layers or not has_peers(group):
        return []
    device = next(iter(layers.values())).col_indices.device
    prints = torch.tensor([fingerprint(layer.pattern) for layer in layers.values()], device=device)
    bounds = torch.stack([prints, -prints])
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group=group)
    differs = (bounds[0] != -bounds[1]).any(1).tolist()
    return [name for name, flag in zip(layers, differs, strict=True) if flag]


def first_ranks_pattern(pattern: SparsityPattern, group: Any) -> SparsityPattern:
    crow = agree(pattern.crow_indices, pattern.device, group)
    col = agree(pattern.col_indices, pattern.device, group)
    shape = agree(torch.tensor(pattern.shape), pattern.device, group)
    return SparsityPattern(crow, col, shape.tolist())
