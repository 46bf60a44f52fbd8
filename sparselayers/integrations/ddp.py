"""Make DistributedDataParallel follow sparse layers, with no change to the training loop.

DDP sizes its gradient buckets once, and would silently stop averaging a parameter that pruning
has resized. It also assumes that equal values mean equal weights, which holds only while the
patterns are equal. So every wrapper is recorded when it is made, and is brought up to date before
its next forward.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sparselayers.core.collectives import agree, differing, first_ranks_pattern
from sparselayers.core.pattern import fingerprint
from sparselayers.core.process import live_instances
from sparselayers.core.torch_compat import uncompiled
from sparselayers.integrations.wrapping import Stock, wrap
from sparselayers.nn.conversion.change import change
from sparselayers.nn.formats.weight import sparse_weights
from sparselayers.nn.slot import Slot

# Each wrapper, and the ids of the parameters that it averages.
_wrappers: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
_IN_BACKWARD = "_in_backward_optimizers"


def notice(wrapper: Any) -> None:
    if hasattr(wrapper, "_module_parameters"):  # its construction may have failed
        held = (*wrapper._module_parameters, *wrapper._delay_all_reduce_params)
        _wrappers[wrapper] = set(map(id, held))


def notice_earlier_wrappers() -> None:
    """The program may have wrapped its model before it imported this package."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for wrapper in live_instances(DistributedDataParallel):
            notice(wrapper)


@wrap(DistributedDataParallel, "__setstate__")
def _notice_copy(stock: Stock, wrapper: Any, state: Any) -> None:
    """No hook runs for a wrapper that is copied or unpickled."""
    stock(wrapper, state)
    notice(wrapper)
    if any(map(sparse_weights, wrapper.modules())):
        wrapper._pre_forward = _PreForward(wrapper)


def replica_group(model: nn.Module) -> Any:
    """The process group of the DDP wrapper that holds this model's parameters, or None."""
    wrappers = (each for parameter in model.parameters() for each in _wrappers_of(parameter))
    return next((wrapper.process_group for wrapper in wrappers), None)


class _PreForward:
    """Replaces a wrapper's `_pre_forward`. A forward hook would miss `wrapper.forward(x)`."""

    def __init__(self, wrapper: Any, slots: dict[str, Slot] | None = None) -> None:
        """`slots` are the sparse weights, if all ranks are known to have the same patterns."""
        self.wrapper, self.slots = weakref.ref(wrapper), slots or {}
        self.agreed = [fingerprint(slot.pattern) for slot in self.slots.values()]
        self.frozen: list[Tensor] = []  # what the buckets were last built without
        # DDP expects a sparse gradient only of torch's own embeddings.
        self.is_stale = slots is None or bool(_sparse_gradients(slots))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.wrapper(), "_pre_forward")  # DDP's own, until `_notice_copy`

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        wrapper: Any = self.wrapper()
        self.update(wrapper)
        return type(wrapper)._pre_forward(wrapper, *inputs, **kwargs)

    @uncompiled
    def update(self, wrapper: Any) -> None:
        if self.is_stale or any(parameter.requires_grad for parameter in self.frozen):
            self.slots = _claim_weights(wrapper, wrapper.module)
            self.frozen = [each for each in wrapper._module_parameters if not each.requires_grad]
            wrapper._assign_modules_buffers()
            if len(self.frozen) < len(wrapper._module_parameters):
                with torch.inference_mode(False):
                    _rebuild_reducer(wrapper, self.slots)
            self.is_stale = False
        if not torch.is_grad_enabled():  # only training is sure to run on every rank
            return
        patterns = {name: slot.pattern for name, slot in self.slots.items()}
        present = list(map(fingerprint, patterns.values()))
        if present != self.agreed and (names := differing(patterns, wrapper.process_group)):
            raise RuntimeError(
                f"expected every rank to hold the same pattern in {', '.join(names)}, got "
                "different ones. Load the same state on all ranks, or wrap the model in "
                "DistributedDataParallel afterwards, which takes rank 0's."
            )
        self.agreed = present


def _claim_weights(wrapper: Any, model: nn.Module) -> dict[str, Slot]:
    """The sparse weights that DDP averages. It must not broadcast any indices itself."""
    notice(wrapper)
    slots = {}
    for path, module in model.named_modules():
        for name, weight in sparse_weights(module).items():
            slot, (values, *indices) = Slot(module, name), weight.keys
            if id(slot.parameter) in _wrappers[wrapper]:
                slots[slot.label(path) or type(module).__name__] = slot
            else:
                indices.append(values)
            wrapper.parameters_to_ignore.update(f"{path}.{key}".lstrip(".") for key in indices)
    return slots


def _sparse_gradients(slots: dict[str, Slot]) -> set[int]:
    return {id(slot.parameter) for slot in slots.values() if slot.kind.has_sparse_grad(slot.module)}


def _rebuild_reducer(wrapper: Any, slots: dict[str, Slot]) -> None:
    wrapper._remove_autograd_hooks()
    list_parameters = getattr(wrapper, "_build_params_for_reducer", None)  # renamed in torch 2.13
    parameters, is_sparse = (list_parameters or wrapper._build_parameters_for_reducer)()
    sparse = _sparse_gradients(slots)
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


def _wrappers_of(parameter: Tensor) -> list[Any]:
    holding = (wrapper for wrapper, held in _wrappers.items() if id(parameter) in held)
    return [wrapper for wrapper in holding if "module" in wrapper._modules]


def check_can_move(parameter: Tensor) -> None:
    """Refuse the options that keep buffers of the parameters' sizes outside the reducer."""
    for wrapper in _wrappers_of(parameter):
        held, hooks = wrapper._module_parameters, getattr(wrapper, "_comm_hooks", ())
        options = {
            # A rank that has run out of input would miss the update.
            "Join (give every rank the same number of batches)": wrapper._join_config.enable,
            "mixed_precision (use torch.autocast)": wrapper.mixed_precision,
            "delay_all_reduce_named_params": wrapper._delay_all_reduce_params,
            "an optimizer that runs in backward": any(hasattr(p, _IN_BACKWARD) for p in held),
            "the PowerSGD hook": any(hasattr(state, "error_dict") for _, state in hooks),
        }
        if option := next(filter(options.get, options), None):
            raise RuntimeError(
                f"a pattern cannot change under DistributedDataParallel with {option}. "
                "Finish pruning before the model is wrapped."
            )


def on_move(parameter: Tensor) -> None:
    for wrapper in _wrappers_of(parameter):
        if not isinstance(wrapper._pre_forward, _PreForward):
            wrapper._pre_forward = _PreForward(wrapper)
        wrapper._pre_forward.is_stale = True


def on_module(wrapper: Any, name: str, model: nn.Module | None) -> None:
    """DDP registers its module before it compares and broadcasts the parameters."""
    if name != "module" or not isinstance(wrapper, DistributedDataParallel) or model is None:
        return
    slots, group = _claim_weights(wrapper, model), wrapper.process_group
    for label in differing({label: slot.pattern for label, slot in slots.items()}, group):
        pattern = first_ranks_pattern(slots[label].pattern, group)
        change(slots[label], pattern, agree(slots[label].parameter, pattern.device, group))
    if slots:
        vars(wrapper)["_pre_forward"] = _PreForward(wrapper, slots)
