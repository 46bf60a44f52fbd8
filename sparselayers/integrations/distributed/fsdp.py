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
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from sparselayers.core.pattern import SparsityPattern
from sparselayers.integrations.distributed.collectives import (
    agree,
    differing_layers,
    first_ranks_pattern,
)
from sparselayers.nn.base import SparseLayer, reset_listeners


@dataclass
class _Sharding:
    groups: list[Any]
    agreed: SparsityPattern | None = None


_sharded: weakref.WeakKeyDictionary[SparseLayer, _Sharding] = weakref.WeakKeyDictionary()


def _on_parameter(layer: nn.Module, name: str, values: Any) -> None:
    if name != "values" or not isinstance(layer, SparseLayer) or torch.compiler.is_compiling():
        return
    if hasattr(values, "device_mesh"):
        if layer not in _sharded:
            _on_first_shard(layer, values)
    elif layer in _sharded:
        _on_gather(layer, _sharded[layer])


def _on_first_shard(layer: SparseLayer, shard: Any) -> None:
    """Give every rank the first one's pattern, and its share of the first one's values."""
    from torch.distributed.tensor import distribute_tensor  # slow to import

    sharding = _sharded[layer] = _Sharding(shard.device_mesh.get_all_groups())
    whole: Tensor = layer.values
    if whole.is_meta or hasattr(whole, "device_mesh"):
        return
    for group in sharding.groups:
        if not differing_layers({"": layer}, group):
            continue
        pattern = first_ranks_pattern(layer.pattern, group)
        if _any_rank(pattern.nnz != layer.nnz, pattern.device, group):
            raise RuntimeError(
                f"expected every rank to shard a {type(layer).__name__} of the same size, got "
                f"different numbers of weights ({layer.nnz} here). Prune or load it alike on all."
            )
        whole = agree(whole, pattern.device, group)
        layer._install(pattern)
    if whole is not layer.values:
        share = distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)
        with torch.no_grad():
            shard.copy_(share)
    sharding.agreed = layer.pattern


def _on_reset(layer: SparseLayer) -> None:
    """Uneven shards use up different amounts of random numbers, so one seed is not enough."""
    sharding = _sharded.get(layer)
    if sharding is None or layer.values.is_meta or layer.pattern is sharding.agreed:
        return
    for group in sharding.groups:
        layer._install(first_ranks_pattern(layer.pattern, group))
    sharding.agreed = layer.pattern


def _on_gather(layer: SparseLayer, sharding: _Sharding) -> None:
    if layer.pattern is sharding.agreed:
        return
    if any([differing_layers({"": layer}, group) for group in sharding.groups]):  # noqa: C419
        raise RuntimeError(
            f"expected every rank to hold the same pattern in {layer}, got different ones. "
            "Load the same state on all ranks."
        )
    sharding.agreed = layer.pattern


def _any_rank(condition: bool, device: torch.device, group: Any) -> bool:
    count = torch.tensor([int(condition)], device=device)
    torch.distributed.all_reduce(count, group=group)
    return bool(count)


def _refuse_fsdp1(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name != "_fsdp_wrapped_module" or child is None:
        return
    if any(isinstance(module, SparseLayer) for module in child.modules()):
        raise RuntimeError(
            "FullyShardedDataParallel cannot hold sparse layers. Use "
            "torch.distributed.fsdp.fully_shard or DistributedDataParallel."
        )


reset_listeners.append(_on_reset)
register_module_parameter_registration_hook(_on_parameter)
register_module_module_registration_hook(_refuse_fsdp1)
