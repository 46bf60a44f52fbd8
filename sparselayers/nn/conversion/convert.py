"""Whole modules and models to sparse layers and back. Each weight goes through `change`."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from sparselayers.core.process import finish
from sparselayers.nn.conversion import events
from sparselayers.nn.conversion.adapters import refuse_masked_adapters
from sparselayers.nn.conversion.change import (
    Holding,
    change,
    check_can_change,
    form_with,
    has_stock_class,
    steps_to_dequantize,
    temporarily,
)
from sparselayers.nn.conversion.obstacles import why_not_format
from sparselayers.nn.conversion.optimizer_state import as_optimizers
from sparselayers.nn.slot import Slot, converted_slots, is_converted, slots_of

_Model = TypeVar("_Model", bound=nn.Module)
# The attribute in which a skipped module keeps the reason, for sl.summary.
SKIP_NOTE = "_why_not_sparse"


def densify(model: _Model, *, optimizer: Optimizer | None = None) -> _Model:
    """Turn every sparse or int8 layer back into its stock module, in place, and return `model`.

    Args:
        model: The model, or a part of one. Pruned weights become zeros.
        optimizer: One or a list, whose state is to follow. Any that has stepped follows unasked.

    >>> type(sl.densify(sl.SparseLinear(8, 4))).__name__
    'Linear'
    """
    check_is_module(model)
    refuse_masked_adapters(model, "densify")
    optimizers, slots, quantized, left = as_optimizers(optimizer), [], [], []
    for path, slot in converted_slots(model):
        if slot.is_quantized:
            if reason := why_not_format(slot, slot.format):
                raise RuntimeError(f"cannot densify {slot.label(path)!r}: {reason}.")
            quantized.append(slot)
        elif all(has_stock_class(holder) for holder in slot.holders()):
            check_can_change(slot, optimizers)
            slots.append(slot)
        else:
            left.append(repr(slot.label(path)))
    if left:
        warnings.warn(
            f"no stock module does what {', '.join(left)} does, so it stays sparse.", stacklevel=2
        )
    try:
        for slot in slots:
            if slot.is_sparse:  # it may have followed another holder
                change(slot, None, optimizers=optimizers)
        finish(*steps_to_dequantize(quantized))
        for module in model.modules():
            vars(module).pop(SKIP_NOTE, None)
    finally:
        finish(lambda: adapt_parents(model))
    return model


def as_stock(model: nn.Module, *, with_values: bool = False) -> AbstractContextManager[None]:
    """Let our layers be stock modules for a while, for a tool that knows no others.

    The modules stay the same objects, so hooks and closures see the change. Optimizers and patterns
    are left alone. Unless `with_values`, a weight has only its shape, dtype and device.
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


def adapt_parents(model: nn.Module) -> None:
    """Do what the parents of sparse layers need, or undo it where none is left."""
    for listener in events.after_conversion:
        listener(model)
    for module in model.modules():
        if not isinstance(module, nn.TransformerEncoder):
            continue
        # The encoder looks only at its first layer before it hands nested tensors to them all.
        if any(map(is_converted, module.modules())):
            vars(module).setdefault("_used_nested_tensor", module.use_nested_tensor)
            module.use_nested_tensor = False
        elif "_used_nested_tensor" in vars(module):
            module.use_nested_tensor = vars(module)["_used_nested_tensor"]
            del module._used_nested_tensor


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model as a torch.nn.Module, got {type(model).__name__}.")
