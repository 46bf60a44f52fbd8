"""Save and load adapters: their base's name, their masks, and their copies of whole modules."""

from __future__ import annotations

import inspect
import json
from collections import ChainMap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel, peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from sparselayers.checkpoint import convert_as_saved
from sparselayers.integrations.hf import folder
from sparselayers.integrations.hf.methods import has_converted
from sparselayers.integrations.peft.config import MaskedLoraConfig
from sparselayers.integrations.peft.layers import check_saved_mask
from sparselayers.integrations.wrapping import Stock, wrap
from sparselayers.nn.conversion.adapters import MASKED_ADAPTERS
from sparselayers.nn.conversion.convert import densify
from sparselayers.nn.slot import is_converted, quantized_slots, slots_of

_SAVED_PREFIX = "base_model.model."


@wrap(PeftModel, "save_pretrained")
@wrap(PreTrainedModel, "save_pretrained")
def _save_with_true_base(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    """An adapter names the source of its model, which pruning in memory does not change.

    Loaders would apply it to that other model, so it is saved with no name, which they refuse.
    """
    is_pefts = isinstance(self, PeftModel)
    configs = self.peft_config.values() if is_pefts or self._hf_peft_config_loaded else ()
    before = [(config, config.base_model_name_or_path) for config in configs]
    try:
        for config, name in before:
            # A masked adapter is refused by any other model, with the reason.
            if not isinstance(config, MaskedLoraConfig):
                model = self.get_base_model() if is_pefts else self
                config.base_model_name_or_path = _true_base(model, name)
        return stock(self, *args, **kwargs)
    finally:
        for config, name in before:
            config.base_model_name_or_path = name


def _true_base(model: Any, name: str | None) -> str | None:
    """peft replaces None with the model's source, and leaves an empty name as it is."""
    source = vars(model).get("name_or_path")
    if not (counts := folder.weight_counts(model)):
        return name
    if counts == vars(model).get(folder.LOADED_COUNTS):
        return name if name and not _is_dense(name) else source
    return "" if not name or name == source or _is_dense(name) else name


def _is_dense(name: str) -> bool:
    """False too where the config is not on this machine."""
    try:
        file = cached_file(name, folder.CONFIG_NAME, local_files_only=True)
        return not folder.is_marked(json.loads(Path(str(file)).read_bytes()))
    except (OSError, ValueError):
        return False


@wrap(PreTrainedModel, "_load_pretrained_model")
def _load_adapter(
    stock: Stock, model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers' `load_adapter` sets each tensor itself, so no hook of a layer sees them."""
    if getattr(model, "peft_config", None) and has_converted(model):
        if state_dict is None:  # transformers then takes this one, and reads no file again
            state_dict = dict(ChainMap(*map(load_state_dict, checkpoint_files)))
        _check_masks(model, state_dict, kwargs.get("expected_keys") or model.state_dict())
    return stock(model, state_dict, checkpoint_files, *args, **kwargs)


def _check_masks(model: Any, saved: Mapping[str, Any], loading: Iterable[str]) -> None:
    """`loading` are the model's keys of the one adapter that is to be filled."""

    def place(key: str) -> str:  # the adapter may be of the same model with or without a head
        path = key.removeprefix(_SAVED_PREFIX).partition(".lora_")[0]
        return path.removeprefix(f"{model.base_model_prefix}.")

    adapted = {place(key) for key in saved if ".lora_" in key}
    masks = {place(key): each for key, each in saved.items() if MASKED_ADAPTERS in key.split(".")}
    keys = dict.fromkeys(loading)
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and place(path) in adapted:
            state = {**keys, f"{path}.{MASKED_ADAPTERS}": masks.get(place(path))}
            check_saved_mask(layer, state, f"{path}.")


@wrap(ModulesToSaveWrapper, "update")
def _copy_as_float(stock: Stock, self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """The copy of an int8 layer is float, so that it trains. The original stays as it is."""
    is_new = adapter_name not in self.modules_to_save
    stock(self, adapter_name, *args, **kwargs)
    if is_new:
        copy = self.modules_to_save[adapter_name]
        for module in {slot.module for _, slot in quantized_slots(copy)}:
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
