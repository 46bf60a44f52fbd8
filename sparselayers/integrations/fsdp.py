"""Keep the patterns of layers that FSDP2 shards the same on every rank.

FSDP2 shards the values and leaves the indices to each rank, so ranks that drew different patterns
would silently compute different functions. It assigns `values` whenever it shards or gathers
them, on all ranks together, and that is when the patterns are compared.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.collectives import agree, differing, first_ranks_pattern
from sparselayers.core.pattern import SparsityPattern
from sparselayers.nn.conversion.change import install
from sparselayers.nn.formats.weight import SparseWeight, sparse_weights
from sparselayers.nn.slot import Slot


@dataclass
class _Sharding:
    groups: list[Any]
    agreed: SparsityPattern | None = None


_sharded: weakref.WeakKeyDictionary[SparseWeight, _Sharding] = weakref.WeakKeyDictionary()


def on_parameter(module: nn.Module, key: str, values: Any) -> None:
    for name, weight in () if torch.compiler.is_compiling() else sparse_weights(module).items():
        if key != weight.keys[0]:
            continue
        if hasattr(values, "device_mesh"):
            if weight not in _sharded:
                _on_first_shard(Slot(module, name), values)
        elif weight in _sharded:
            _on_gather(Slot(module, name), _sharded[weight])


def _on_first_shard(slot: Slot, shard: Any) -> None:
    """Give every rank the first one's pattern, and its share of the first one's values."""
    from torch.distributed.tensor import distribute_tensor  # slow to import

    sharding = _sharded[slot.sparse] = _Sharding(shard.device_mesh.get_all_groups())
    whole: Tensor = slot.parameter
    if whole.is_meta or hasattr(whole, "device_mesh"):
        return
    for group in sharding.groups:
        if not differing({"": slot.pattern}, group):
            continue
        pattern = first_ranks_pattern(slot.pattern, group)
        misfits = torch.tensor([int(pattern.nnz != slot.pattern.nnz)], device=pattern.device)
        torch.distributed.all_reduce(misfits, group=group)
        if misfits:
            raise RuntimeError(
                f"expected every rank to shard a {type(slot.module).__name__} of the same size, "
                f"got different numbers of weights ({slot.pattern.nnz} here). Prune or load it "
                "alike on all."
            )
        whole = agree(whole, pattern.device, group)
        install(slot, pattern)
    if whole is not slot.parameter:
        share = distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)
        with torch.no_grad():
            shard.copy_(share)
    sharding.agreed = slot.pattern


def on_reset(slot: Slot) -> None:
    """Uneven shards use up different amounts of random numbers, so one seed is not enough."""
    sharding = _sharded.get(slot.sparse)
    if sharding is None or slot.parameter.is_meta or slot.pattern is sharding.agreed:
        return
    for group in sharding.groups:
        install(slot, first_ranks_pattern(slot.pattern, group))
    sharding.agreed = slot.pattern


def _on_gather(slot: Slot, sharding: _Sharding) -> None:
    if slot.pattern is sharding.agreed:
        return
    if any([differing({"": slot.pattern}, group) for group in sharding.groups]):  # noqa: C419
        raise RuntimeError(
            f"expected every rank to hold the same pattern in {slot.module}, got different ones. "
            "Load the same state on all ranks."
        )
    sharding.agreed = slot.pattern


def refuse_fsdp1(parent: nn.Module, name: str, child: Any) -> None:
    is_wrapping = name == "_fsdp_wrapped_module" and child is not None
    if is_wrapping and any(map(sparse_weights, child.modules())):
        raise RuntimeError(
            "FullyShardedDataParallel cannot hold sparse layers. Use "
            "torch.distributed.fsdp.fully_shard or DistributedDataParallel."
        )
