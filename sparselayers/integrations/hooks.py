"""Register the package's hooks with torch, and load the integrations that a program needs."""

from __future__ import annotations

import functools
import importlib
import sys

import torch
from torch.nn.modules import module
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparselayers.core.errors import warn
from sparselayers.integrations import aot_inductor, averaging, ddp, fsdp, optimizers  # noqa: F401
from sparselayers.nn.conversion import events, optimizer_state

# The integrations that are not loaded yet. Each has the library's module that it needs, and a name
# that this module defines once it is usable.
_pending = {
    "hf.methods": ("transformers.modeling_utils", "PreTrainedModel"),
    "peft.injection": ("peft", "__all__"),
    "hf.sentence": ("sentence_transformers.base.modules.module", "Module"),
}


def connect() -> None:
    """Called on import: an optimizer or a DDP wrapper is often made before the model is pruned."""
    register_optimizer_step_pre_hook(optimizers.before_step)
    module.register_module_module_registration_hook(ddp.on_module)
    ddp.notice_earlier_wrappers()
    optimizer_state.on_notice.append(optimizers.catch_up)
    events.before_use += [_hook_modules, averaging.wrap_averaged_model, _load_integrations]
    events.before_move.append(ddp.check_can_move)
    events.after_move.append(ddp.on_move)
    events.replica_finders.append(ddp.replica_group)
    events.before_reset.append(fsdp.on_reset)


def load_integration(name: str) -> None:
    """Importing it wraps the library's methods. A library that does not fit must not stop us."""
    if (needs := _pending.pop(name, None)) is None:
        return
    try:
        importlib.import_module(f"sparselayers.integrations.{name}")
    except (ImportError, AttributeError) as error:
        warn(
            f"this release of {needs[0].partition('.')[0]} cannot work with sparse layers: {error}"
        )
    except BaseException:
        _pending[name] = needs
        raise


@functools.cache
def _hook_modules() -> None:
    """Installing a hook twice, after Ctrl-C, does no harm."""
    module.register_module_module_registration_hook(fsdp.refuse_fsdp1)
    module.register_module_parameter_registration_hook(fsdp.on_parameter)
    # A library that is imported later builds a module of its own before it touches a sparse layer.
    module.register_module_module_registration_hook(_load_integrations)


def _load_integrations(*_: object) -> None:
    """Load those whose library the program has imported."""
    for name, (library, last) in () if torch.compiler.is_compiling() else list(_pending.items()):
        if hasattr(sys.modules.get(library), last):
            load_integration(name)
