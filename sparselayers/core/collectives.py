"""Collectives that are the identity outside a distributed run. Every rank must call them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, fingerprint

_ARRIVALS, _FINISHED = "sparselayers/arrivals", "sparselayers/finished"
_PATIENCE = 60  # seconds


def has_peers(group: Any = None) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def meet(group: Any) -> None:
    """Raise on the first rank if it is alone, where a collective would wait without a word.

    The others may come much earlier, since the first often has more to do.
    """
    if group is None or not has_peers(group):
        return
    store, others = group.get_group_store(), dist.get_world_size(group) - 1
    if dist.get_rank(group):
        store.add(_ARRIVALS, 1)
        return
    patience, start = min(_PATIENCE, store.timeout.total_seconds() / 2), time.monotonic()
    while (arrived := store.add(_ARRIVALS, 0)) < others:
        if time.monotonic() - start > patience:
            raise RuntimeError(
                f"expected all {others + 1} ranks to prune this model, since they train it "
                f"together, but only {arrived + 1} did within {patience:g} s. Prune on every rank "
                "(after dist.barrier() if some are slow), or prune a copy.deepcopy of the model "
                "that is inside DistributedDataParallel."
            )
        time.sleep(0.01)
    store.add(_ARRIVALS, -others)


def agree(tensor: Tensor | None, device: torch.device | str, group: Any = None) -> Tensor:
    """The first rank's `tensor`, whatever its shape, on `device`. Other ranks may pass None."""
    header: list[Any] = [None if tensor is None else (tensor.shape, tensor.dtype)]
    if has_peers(group):
        dist.broadcast_object_list(header, group=group, group_src=0, device=torch.device(device))
    elif tensor is not None:
        return tensor.to(device)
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


def on_first_rank(work: Callable[[], None], shared: Iterable[Any], device: Any, group: Any) -> None:
    """The others wait for it outside any collective, which NCCL would give up after ten minutes.

    `shared` runs collectives as it is read. The work may read it, so every rank reads it all.
    """
    store, is_first = group.get_group_store(), dist.get_rank(group) == 0
    finished = agree(torch.tensor([store.add(_FINISHED, 0)]), device, group)
    if is_first:
        succeeded = False
        try:
            work()
            deque(shared, 0)
            succeeded = True
        finally:  # the others would wait for ever
            store.add(_FINISHED, 1)
            agree(torch.tensor([succeeded]), device, group)
        return
    deque(shared, 0)
    start = time.monotonic()
    while store.add(_FINISHED, 0) == finished.item():
        time.sleep(min((time.monotonic() - start) / 10, 1))
    if not agree(None, device, group).item():
        raise RuntimeError("pruning failed on the first rank, whose error says why.")


def average_(tensor: Tensor, group: Any = None) -> Tensor:
    """Replace `tensor` by its mean over the ranks."""
    if has_peers(group):
        total = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()
        dist.all_reduce(total, group=group)
        tensor.detach().copy_(total.div_(dist.get_world_size(group)))
    return tensor


def differing(patterns: Mapping[str, SparsityPattern], group: Any) -> list[str]:
    """The names of the patterns that are not the same on all ranks."""
    if not patterns or not has_peers(group):
        return []
    device = next(iter(patterns.values())).device
    prints = torch.tensor(list(map(fingerprint, patterns.values())), device=device)
    bounds = torch.stack([prints, -prints])
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group=group)
    differs = (bounds[0] != -bounds[1]).any(1).tolist()
    return [name for name, flag in zip(patterns, differs, strict=True) if flag]


def first_ranks_pattern(pattern: SparsityPattern, group: Any) -> SparsityPattern:
    crow = agree(pattern.crow_indices, pattern.device, group)
    col = agree(pattern.col_indices, pattern.device, group)
    shape = agree(torch.tensor(pattern.shape), pattern.device, group)
    return SparsityPattern(crow, col, shape.tolist())
