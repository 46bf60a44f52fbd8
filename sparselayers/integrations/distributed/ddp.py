"""Make DistributedDataParallel follow sparse layers, with no change to the training loop.

DDP sizes its gradient buckets once, and would silently stop averaging a parameter that pruning
has resized. It also assumes that equal values mean equal weights, which holds only while the
patterns are equal. So every wrapper is noticed as it is made, and is brought up to date before
its next forward.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from sparselayers.core.pattern import fingerprint
from sparselayers.integrations.distributed.collectives import (
    agree,
    differing_layers,
    first_ranks_pattern,
)
from sparselayers.nn import rewire
from sparselayers.nn.base import INDEX_KEYS, SparseLayer

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


def replica_group(model: nn.Module) -> Any:
    """The process group of the DDP wrapper that holds this model's parameters, or None."""
    own = {id(parameter) for parameter in model.parameters()} if _wrappers else set()
    for wrapper in _live_wrappers():
        if any(id(parameter) in own for parameter in wrapper._module_parameters):
            return wrapper.process_group
    return None


class _Upkeep:
    """Stands in for a wrapper's `_pre_forward`. A forward hook would miss `wrapper.forward(x)`."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = weakref.ref(wrapper)
        self.is_stale = True
        self.layers: dict[str, SparseLayer] = {}
        self.agreed: list[tuple[int, ...]] = []
        _wrappers.add(wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Upkeep, (self.wrapper(),)

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        wrapper: Any = self.wrapper()
        self.update(wrapper)
        return type(wrapper)._pre_forward(wrapper, *inputs, **kwargs)

    @torch._disable_dynamo
    def update(self, wrapper: Any) -> None:
        if self.is_stale:
            self.layers = _claim_layers(wrapper, wrapper.module)
            wrapper._assign_modules_buffers()
            with torch.inference_mode(False):
                _rebuild_reducer(wrapper, self.layers)
            self.is_stale = False
        # Only training is sure to run on every rank.
        if torch.is_grad_enabled() and self._fingerprints() != self.agreed:
            if names := differing_layers(self.layers, wrapper.process_group):
                raise RuntimeError(
                    f"expected every rank to hold the same pattern in {', '.join(names)}, got "
                    "different ones. Load the same state on all ranks, or wrap the model in "
                    "DistributedDataParallel afterwards, which takes rank 0's."
                )
            self.note_agreed()

    def note_agreed(self) -> None:
        self.agreed = self._fingerprints()

    def _fingerprints(self) -> list[tuple[int, ...]]:
        return [fingerprint(layer.pattern) for layer in self.layers.values()]


def _upkeep_of(wrapper: Any) -> _Upkeep:
    if not isinstance(wrapper.__dict__.get("_pre_forward"), _Upkeep):
        wrapper._pre_forward = _Upkeep(wrapper)
    upkeep: _Upkeep = wrapper._pre_forward
    return upkeep


def _claim_layers(wrapper: Any, model: nn.Module) -> dict[str, SparseLayer]:
    """The sparse layers that DDP averages. It must not broadcast any layer's indices itself."""
    layers = {}
    averaged = {id(p) for p in (*wrapper._module_parameters, *wrapper._delay_all_reduce_params)}
    for name, layer in model.named_modules():
        if isinstance(layer, SparseLayer):
            prefix = f"{name}." if name else ""
            wrapper.parameters_to_ignore.update(prefix + key for key in INDEX_KEYS)
            if id(layer.values) in averaged:
                layers[name or type(layer).__name__] = layer
            else:
                wrapper.parameters_to_ignore.add(prefix + "values")
    return layers


def _sparse_gradients(layers: dict[str, SparseLayer]) -> set[int]:
    return {id(layer.values) for layer in layers.values() if getattr(layer, "sparse_grad", False)}


def _rebuild_reducer(wrapper: Any, layers: dict[str, SparseLayer]) -> None:
    wrapper._remove_autograd_hooks()
    list_parameters = getattr(wrapper, "_build_params_for_reducer", None)  # renamed in torch 2.13
    parameters, is_sparse = (list_parameters or wrapper._build_parameters_for_reducer)()
    sparse = _sparse_gradients(layers)
    is_sparse = [flag or id(p) in sparse for p, flag in zip(parameters, is_sparse, strict=True)]
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    wrapper._ddp_init_helper(parameters, is_sparse, names, wrapper.static_graph)
    wrapper._has_rebuilt_buckets = False
    if wrapper.static_graph:
        wrapper._static_graph_delay_allreduce_enqueued = False
        wrapper.reducer._set_static_graph()
        wrapper.logger._set_static_graph()
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)


def _live_wrappers() -> list[Any]:
    """Those whose construction did not fail."""
    return [
        wrapper
        for wrapper in _wrappers
        if hasattr(wrapper, "_module_parameters") and "module" in wrapper._modules
    ]


def _wrappers_of(parameter: Tensor) -> list[Any]:
    return [
        wrapper
        for wrapper in _live_wrappers()
        if any(held is parameter for held in wrapper._module_parameters)
        or any(held is parameter for held in wrapper._delay_all_reduce_params)
    ]


def _fixed_size_option(wrapper: Any) -> str | None:
    """An option that keeps buffers of the parameters' sizes, or buckets, outside the reducer."""
    if wrapper._join_config.enable:  # a rank that has run out of input misses the update
        return "Join (give every rank the same number of batches)"
    if wrapper.mixed_precision is not None:
        return "mixed_precision (use torch.autocast)"
    if wrapper._delay_all_reduce_params:
        return "delay_all_reduce_named_params"
    if any(hasattr(held, "_in_backward_optimizers") for held in wrapper._module_parameters):
        return "an optimizer that runs in backward"
    for _, state in getattr(wrapper, "_comm_hooks", ()):
        if hasattr(state, "error_dict"):
            return "the PowerSGD hook"
    return None


def _check_can_move(parameter: Tensor) -> None:
    for wrapper in _wrappers_of(parameter):
        if option := _fixed_size_option(wrapper):
            raise RuntimeError(
                f"a pattern cannot change under DistributedDataParallel with {option}. "
                "Finish pruning before the model is wrapped."
            )


def _on_resize(parameter: nn.Parameter) -> None:
    for wrapper in _wrappers_of(parameter):
        _upkeep_of(wrapper).is_stale = True


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DDP registers its module before it compares and broadcasts the parameters."""
    if name == "module" and isinstance(parent, DistributedDataParallel) and child is not None:
        _on_wrap(parent, child)


def _on_wrap(wrapper: Any, model: nn.Module) -> None:
    layers = _claim_layers(wrapper, model)
    group = wrapper.process_group
    for name in differing_layers(layers, group):
        layer = layers[name]
        pattern = first_ranks_pattern(layer.pattern, group)
        layer._rewire(pattern, agree(layer.values, pattern.device, group))
    _wrappers.add(wrapper)
    if layers:
        upkeep = _upkeep_of(wrapper)
        # DDP expects a sparse gradient only of torch's own embeddings.
        upkeep.is_stale, upkeep.layers = bool(_sparse_gradients(layers)), layers
        upkeep.note_agreed()


register_module_module_registration_hook(_on_registration)
rewire.move_checks.append(_check_can_move)
rewire.resize_listeners.append(_on_resize)
