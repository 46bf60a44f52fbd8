"""All that the package changes in torch and transformers. Nothing is, until its first use.

A method is wrapped only where the library has no hook. `lightning.py` wraps one of Lightning's when
it is imported.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.nn.modules import module
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from sparselayers.core.process import live_instances
from sparselayers.integrations import ddp, fsdp, weight_decay
from sparselayers.integrations.imports import after_import
from sparselayers.integrations.lora import teach_peft
from sparselayers.integrations.onnx import wrap_stock_export
from sparselayers.integrations.stock_methods import note_models, wrap_stock_methods
from sparselayers.integrations.wrapping import wrap_method
from sparselayers.nn.conversion import events, optimizer_state
from sparselayers.pruning.training import resuming


def connect() -> None:
    events.before_use += [_hook_torch, hook_later_imports]
    events.before_move.append(ddp.check_can_move)
    events.after_move.append(ddp.on_move)
    events.after_conversion.append(note_models)
    events.replica_finders.append(ddp.replica_group)
    events.before_reset.append(fsdp.on_reset)
    optimizer_state.before_first_step += [resuming.check_has_pruner, weight_decay.check_groups]


@functools.cache
def _hook_torch() -> None:
    """Installing a hook twice, after Ctrl-C, does no harm."""
    register_optimizer_step_pre_hook(optimizer_state.before_step)
    module.register_module_module_registration_hook(ddp.on_module)
    module.register_module_module_registration_hook(fsdp.refuse_fsdp1)
    module.register_module_parameter_registration_hook(fsdp.on_parameter)
    _report(Optimizer, ("__init__", "__setstate__"), optimizer_state.notice)
    _report(DistributedDataParallel, ("__setstate__",), ddp.notice)


@functools.cache
def hook_later_imports() -> None:
    """`stock_methods.py`, `onnx/export.py` and `peft/injection.py` say what they wrap."""
    after_import("transformers.modeling_utils", wrap_stock_methods)
    after_import("torch.onnx", wrap_stock_export)
    after_import("peft", teach_peft)


def _report(cls: type, methods: tuple[str, ...], notice: Callable[[Any], None]) -> None:
    """Pass `notice` the objects of a class that exist, and each later one after these methods."""

    def wrapped(stock: Any) -> Any:
        @functools.wraps(stock)
        def method(self: object, *args: Any, **kwargs: Any) -> None:
            stock(self, *args, **kwargs)
            notice(self)

        return method

    for name in methods:
        wrap_method(cls, name, wrapped)
    for instance in live_instances(cls):
        notice(instance)
