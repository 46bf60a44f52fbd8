"""Modules on which accelerate has put a hook, or from which it has removed one.

It keeps the class's forward, bound, as `_old_forward`, and later leaves that behind as `forward`.
"""

from __future__ import annotations

import types
from typing import Any

from torch import nn

OFFLOADED = (
    "accelerate has offloaded its weight. Load the model without offloading, prune it, and then "
    "offload the smaller model"
)


def runs_own_forward(module: nn.Module) -> bool:
    """Whether a call reaches the forward of the module's class, and would follow `rebind`."""
    if "forward" not in vars(module):
        return True
    forward = vars(module)["forward"]
    is_hook = getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks"
    return _is_own(vars(module).get("_old_forward") if is_hook else forward, module)


def rebind(module: nn.Module, cls: Any, attributes: dict[str, Any]) -> None:
    """Edit the attributes that `module` is about to have as a `cls`."""
    for key in ("forward", "_old_forward"):
        if _is_own(attributes.get(key), module):
            attributes[key] = types.MethodType(cls.forward, module)


def is_offloaded(module: nn.Module) -> bool:
    return _offloads(vars(module).get("_hf_hook"))


def _offloads(hook: Any) -> bool:
    return getattr(hook, "offload", None) is True or any(map(_offloads, getattr(hook, "hooks", ())))


def _is_own(method: Any, module: nn.Module) -> bool:
    is_bound = isinstance(method, types.MethodType) and method.__self__ is module
    return is_bound and method.__func__ is type(module).forward
