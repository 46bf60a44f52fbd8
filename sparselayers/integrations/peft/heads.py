"""The copies of whole modules, such as a classifier, that peft trains and saves with an adapter."""

from __future__ import annotations

import inspect
from typing import Any

from peft import peft_model
from peft.utils import ModulesToSaveWrapper
from torch import nn

from sparselayers.checkpoint import convert_as_saved
from sparselayers.integrations.wrapping import Stock, wrap
from sparselayers.nn.conversion.convert import densify
from sparselayers.nn.slot import int8_slots, is_converted, slots_of


@wrap(ModulesToSaveWrapper, "update")
def _copy_as_float(stock: Stock, self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """The copy of an int8 layer is float, so that it trains. The original stays as it is."""
    is_new = adapter_name not in self.modules_to_save
    stock(self, adapter_name, *args, **kwargs)
    if is_new:
        copy = self.modules_to_save[adapter_name]
        for module in {slot.module for _, slot in int8_slots(copy)}:
            densify(module)
        _save_no_empty_weights(copy)


@wrap(peft_model, "set_peft_model_state_dict")
def _load_copies(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """A copy turns sparse or int8 if it was saved so."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.apply_defaults()
    model, state, adapter_name = call.args[:3]
    for path, module in model.named_modules():
        if isinstance(module, ModulesToSaveWrapper) and adapter_name in module.modules_to_save:
            copy, prefix = module.modules_to_save[adapter_name], f"{path}."
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            convert_as_saved(copy, own)
            _save_no_empty_weights(copy)
    return stock(*args, **kwargs)


def _save_no_empty_weights(copy: nn.Module) -> None:
    """peft requires each key of the copy's state dict of an adapter, and not all have these."""
    for module in filter(is_converted, copy.modules()):
        if _drop_empty_weights not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(_drop_empty_weights)


def _drop_empty_weights(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for slot in slots_of(module):
        if slot.converted:
            state.pop(prefix + slot.name, None)
