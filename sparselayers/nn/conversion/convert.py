"""Whole modules and models to sparse layers and back. Each weight goes through `change`."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from sparselayers.core.process import finish
from sparselayers.nn.conversion import events
from sparselayers.nn.conversion.adapters import refuse_masked_adapters
from sparselayers.nn.conversion.change import (
    change,
    check_can_change,
    has_stock_class,
    steps_to_dequantize,
)
from sparselayers.nn.conversion.kinds import KINDS, STOCK_CLASS, kind_of
from sparselayers.nn.conversion.obstacles import why_not_format
from sparselayers.nn.conversion.optimizer_state import as_optimizers
from sparselayers.nn.entries import largest_in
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


def sparse_copy(cls: type[_Model], source: nn.Module, sparsity: float | None) -> _Model:
    kinds = [kind for kind in KINDS if issubclass(cls, kind.layer)]
    kind = kind_of(source) if isinstance(source, nn.Module) else None
    if kind is None or kind not in kinds or is_converted(source):
        wanted = " or ".join(each.stock.__name__ for each in kinds if each.stock)
        raise TypeError(f"expected an nn.{wanted}, got {type(source).__name__}.")
    if reason := kind.why_not(source):
        raise ValueError(f"{reason}.")
    layer: Any = _blank_copy(source, with_weights=False)
    for path, module in layer.named_modules():
        for slot in slots_of(module):
            change(slot, *largest_in(Slot(source.get_submodule(path), slot.name), sparsity))
    if cls is not kind.layer:  # a subclass has its own constructor to run
        converted, like = layer, next(layer.parameters())
        options = {"sparsity": 1.0, "device": like.device, "dtype": like.dtype}
        with torch.random.fork_rng(devices=[]):
            layer = cls(**kind.settings(source), **options).train(source.training)
        layer.load_state_dict(converted.state_dict(), strict=False)
        for key, parameter in converted.named_parameters():
            layer.get_parameter(key).requires_grad_(parameter.requires_grad)
    result: _Model = layer
    return result


def stock_copy(layer: nn.Module) -> nn.Module:
    if Slot(layer).kind.stock is None and STOCK_CLASS not in vars(layer):
        raise TypeError(f"no stock module does what a {type(layer).__name__} does.")
    return _blank_copy(layer, with_weights=True)


def _blank_copy(source: nn.Module, *, with_weights: bool) -> nn.Module:
    """A plain stock module with copies of the parameters. Weights may be left without data."""
    with torch.device("meta"):
        blank = Slot(source).kind.blank(source)
    for path, module in blank.named_modules():
        weights = [] if with_weights else [slot.name for slot in slots_of(module)]
        for key, _ in list(module.named_parameters(recurse=False)):
            slot = Slot(source.get_submodule(path), key)
            tensor = slot.stock_tensor()
            is_trained = (slot.parameter if slot.is_quantized else tensor).requires_grad
            data = tensor.detach().to("meta" if key in weights else tensor.device, copy=True)
            setattr(module, key, nn.Parameter(data.contiguous(), is_trained))
    return blank.train(source.training)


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
