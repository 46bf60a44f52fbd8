"""Let sparse and int8 layers be stock modules for a while, for a tool that knows no others."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from sparselayers.nn.conversion.change import Holding, form_with, temporarily
from sparselayers.nn.slot import Slot, is_converted, slots_of


def as_stock(model: nn.Module, *, with_values: bool = False) -> AbstractContextManager[None]:
    """Unlike `densify`, this leaves Parameters, optimizers and patterns alone, and is undone.

    The modules stay the same objects, so hooks and closures see the change. Unless `with_values`,
    a weight has only its shape, dtype and device, and takes no memory.
    """
    made: dict[object, Holding] = {}

    def holding(slot: Slot) -> Holding:
        # Tied weights stay tied. Layers may also share values and have patterns of their own.
        key = (id(slot.parameter), slot.layout, id(getattr(slot.module, slot.keys[-1])))
        if key not in made:
            with torch.inference_mode(False):
                if with_values:
                    weight = slot.stock_tensor().detach().contiguous()
                else:
                    weight = slot.parameter.detach().new_zeros(()).expand(slot.layout.stock_shape)
                made[key] = Holding(nn.Parameter(weight, requires_grad=False))
        return made[key]

    def stock_form(module: nn.Module) -> tuple[type, dict[str, Any]]:
        given = {slot.name: holding(slot) for slot in slots_of(module) if slot.converted}
        stock, attributes = form_with(module, given)
        if (cls := Slot(module).kind.traceable_for(stock)) is not stock:
            attributes.pop("forward", None)  # accelerate's would call the stock class's
        return cls, attributes

    return temporarily({each: stock_form(each) for each in model.modules() if is_converted(each)})
