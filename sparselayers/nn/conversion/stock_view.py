"""Let sparse and int8 layers be stock modules for a while, for a tool that knows no others."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.process import finish
from sparselayers.nn.conversion import device_hooks
from sparselayers.nn.conversion.change import become
from sparselayers.nn.conversion.kinds import STOCK_CLASS
from sparselayers.nn.slot import Slot, is_converted, slots_of


def dense_weight(slot: Slot) -> Tensor:
    dense: Tensor = slot.stock_tensor().detach().contiguous()
    return dense


def hollow_weight(slot: Slot) -> Tensor:
    """The weight's shape, dtype and device, with no memory behind them."""
    hollow: Tensor = slot.parameter.detach().new_zeros(()).expand(slot.layout.stock_shape)
    return hollow


@contextlib.contextmanager
def as_stock(model: nn.Module, weight_of: Callable[[Slot], Tensor]) -> Iterator[None]:
    """Unlike `densify`, this leaves Parameters, optimizers and patterns alone, and is undone.

    The modules stay the same objects, so hooks and closures see the change.
    """
    modules = [module for module in model.modules() if is_converted(module)]
    undo = [functools.partial(become, each, type(each), vars(each)) for each in modules]
    made: dict[object, nn.Parameter] = {}

    def parameter_of(slot: Slot) -> nn.Parameter:
        # Tied weights stay tied. Layers may also share values and have patterns of their own.
        key = (id(slot.parameter), slot.layout, id(getattr(slot.module, slot.keys[-1])))
        if key not in made:
            with torch.inference_mode(False):
                made[key] = nn.Parameter(weight_of(slot), requires_grad=False)
        return made[key]

    forms = [_stock_form(module, parameter_of) for module in modules]
    try:
        for module, form in zip(modules, forms, strict=True):
            become(module, *form)
        yield
    finally:
        finish(*undo)


def _stock_form(
    module: nn.Module, parameter_of: Callable[[Slot], nn.Parameter]
) -> tuple[type, dict[str, Any]]:
    kind, attributes = Slot(module).kind, dict(vars(module))
    slots = {slot.key: slot for slot in slots_of(module) if slot.converted}
    dropped = {key for slot in slots.values() for key in slot.keys}
    attributes["_parameters"] = dict(
        (slots[key].name, parameter_of(slots[key])) if key in slots else (key, parameter)
        for key, parameter in module._parameters.items()
    )
    attributes["_buffers"] = {k: each for k, each in module._buffers.items() if k not in dropped}
    kind.to_stock(attributes)
    for key in ("_sparse_weights", "_observers"):
        attributes.pop(key, None)
    cls = kind.traceable_for(attributes.pop(STOCK_CLASS, kind.stock))
    device_hooks.rebind(module, cls, attributes)
    return cls, attributes
