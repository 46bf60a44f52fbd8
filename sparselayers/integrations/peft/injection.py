"""Make peft's own entry points right for a model with sparse or int8 layers. Importing does it.

Left alone, peft passes over those layers for "all-linear" without a word, and refuses them by name.
Its extension point for custom layers belongs to a config object, which its loaders make themselves,
so a few methods are wrapped. For a stock model with a stock config they do as before.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import peft
from peft.tuners import tuners_utils
from peft.tuners.lora import LoraLayer, LoraModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import transformers_weight_conversion as conversion
from torch import nn

from sparselayers.core.errors import warn
from sparselayers.integrations.hf.methods import has_converted
from sparselayers.integrations.peft import layers, saving  # noqa: F401  (it wraps methods too)
from sparselayers.integrations.peft.config import SAVED_TYPE, MaskedLoraConfig, unsupported_option
from sparselayers.integrations.wrapping import Stock, wrap
from sparselayers.nn.conversion.change import has_stock_class
from sparselayers.nn.conversion.convert import as_stock, check_is_module
from sparselayers.nn.formats.weight import sparse_weights
from sparselayers.nn.slot import Slot, converted_slots, is_converted
from sparselayers.pruning.batches import setting


def get_peft_model(model: nn.Module, config: Any, adapter_name: str, **options: Any) -> Any:
    check_is_module(model)
    if not isinstance(config, peft.LoraConfig) or config.peft_type != peft.PeftType.LORA:
        raise TypeError(
            f"expected a peft.LoraConfig, got {type(config).__name__}. peft.get_peft_model takes "
            "the other methods, for dense layers."
        )
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    config = copy.deepcopy(config)
    targets = _converted_targets(inner, _resolved(LoraModel, inner, config))
    if any(sparse_weights(_base_of(module)) for module in targets.values()):
        config = MaskedLoraConfig.like(config)
    if not isinstance(model, peft.PeftModel):
        return peft.get_peft_model(model, config, adapter_name, **options)
    model.add_adapter(adapter_name, config, **options)
    return model


@wrap(BaseTuner, "inject_adapter")
def _inject(
    stock: Stock, self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    config = self.peft_config[adapter_name]
    if not (isinstance(config, MaskedLoraConfig) or has_converted(model)):
        return stock(self, model, adapter_name, *args, **kwargs)
    resolved = _resolved(type(self), model, config)
    _check_targets(model, resolved)
    if str(getattr(config, "target_modules", None)).lower() == "all-linear":
        config.target_modules = resolved.target_modules
        for key in {"target_parameters", "rank_pattern", "alpha_pattern"} & vars(config).keys():
            setattr(config, key, getattr(resolved, key))
    if not isinstance(config, peft.LoraConfig):
        return stock(self, model, adapter_name, *args, **kwargs)
    stocks = {type(slot.module): slot.kind.stock for _, slot in converted_slots(model)}
    ours = {cls: lora for cls, each in stocks.items() if (lora := layers.LORA_LAYERS.get(each))}
    # Ours are taken out again, since a config that held them could not be pickled.
    with setting(config, "_custom_modules", {**(config._custom_modules or {}), **ours}):
        result = stock(self, model, adapter_name, *args, **kwargs)
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and "_checks_masks" not in vars(layer):
            layer.register_load_state_dict_pre_hook(layers.check_saved_mask)  # type: ignore[attr-defined]
            vars(layer)["_checks_masks"] = True
    return result


def _resolved(tuner: Any, model: nn.Module, config: Any) -> Any:
    """A copy of `config` with the targets that peft would find if the layers were stock."""
    config = copy.deepcopy(config)
    conversion.convert_peft_config_for_transformers(config, model=model, conversions=None)
    if getattr(config, "target_modules", ()) is None:
        model_type = BaseTuner.get_model_config(model).get("model_type")
        defaults = getattr(tuner, "target_module_mapping", {}).get(model_type)
        config.target_modules = defaults or ()
    with as_stock(model):
        return tuners_utils._maybe_include_all_linear_layers(config, model)


def _converted_targets(model: nn.Module, config: Any) -> dict[str, nn.Module]:
    if not getattr(config, "target_modules", None):
        return {}
    wrapped = [each for each in model.modules() if isinstance(each, BaseTunerLayer)]
    inside = {part for each in wrapped for part in each.modules() if part is not each}
    named = {path: each for path, each in model.named_modules() if path and each not in inside}
    paths = (path for path, each in named.items() if is_converted(_base_of(each)))
    return {p: named[p] for p in paths if tuners_utils.check_target_module_exists(config, p)}


def _check_targets(model: nn.Module, config: Any) -> None:
    """Refuse what peft cannot do to sparse and int8 layers, before it changes the model."""
    if weights := _converted_parameters(model, getattr(config, "target_parameters", None) or ()):
        raise ValueError(
            f"target_parameters names {min(weights)!r}, which is sparse or int8 and so is no "
            "longer one parameter. Name linear layers in target_modules, or leave it out."
        )
    tables = [_base_of(each) for each in _embeddings(model)]
    for option in ("trainable_token_indices", "ensure_weight_tying"):  # these read both weights
        if getattr(config, option, None) and any(map(is_converted, tables)):
            raise ValueError(f"{option} needs a table and a head that are dense. Leave it out.")
    converted = _converted_targets(model, config)
    for path, module in converted.items():
        if reason := _why_not(module, config):
            form = "sparse" if sparse_weights(_base_of(module)) else "int8"
            raise ValueError(f"cannot adapt {path!r}, which is {form}: {reason}.")
    has_sparse = any(sparse_weights(_base_of(each)) for each in converted.values())
    if isinstance(config, MaskedLoraConfig) and not has_sparse:
        raise ValueError(
            "this adapter is masked to the patterns of sparse layers, and the layers that it "
            "targets here are not sparse. Load it into the sparse model that it was trained on, "
            "as in PeftModel.from_pretrained(sl.hf.from_pretrained(folder), adapter)."
        )
    if has_sparse and not isinstance(config, MaskedLoraConfig) and not config.inference_mode:
        warnings.warn(
            "this LoRA adapter is not masked to the sparse layers' patterns, so it cannot be "
            "merged into them. sl.hf.get_peft_model(model, config) makes one that can.",
            stacklevel=7,
        )


def _converted_parameters(model: nn.Module, names: Iterable[str]) -> set[str]:
    """Those of peft's `target_parameters` that mean a sparse or int8 weight."""
    keys = [f".{path}.{slot.name}" for path, slot in converted_slots(model)]
    return {name for name in names if any(key.endswith(f".{name}") for key in keys)}


def _base_of(module: Any) -> Any:
    return module.get_base_layer() if isinstance(module, BaseTunerLayer) else module


def _embeddings(model: Any) -> list[nn.Module]:
    """A transformers model's input table and its head, as far as it has them."""
    found = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            found.append(getattr(model, getter)())
    return [each for each in found if isinstance(each, nn.Module)]


def _why_not(module: nn.Module, config: Any) -> str | None:
    slot = Slot(base := _base_of(module))
    if config.peft_type != peft.PeftType.LORA:
        return f"{type(config).__name__} needs a dense layer. Use LoRA, or sl.densify(model) first"
    if slot.kind.stock not in layers.LORA_LAYERS:
        return "only linear layers, convolutions and nn.Embedding take one. Exclude it"
    if option := unsupported_option(config):
        return f"{option} needs a dense layer. Leave that option out, or sl.densify(model) first"
    if module is not base and not isinstance(module, layers.ConvertedLora):
        return "it has an adapter from when it was dense. Call model.unload() first"
    if not (isinstance(config, MaskedLoraConfig) and slot.is_sparse):
        return None
    if not has_stock_class(slot):
        return "its class has a forward of its own, which merging might not reproduce. Exclude it"
    if slot.layout.parts > 1:
        return (
            "peft's update of a grouped convolution is no weight that could be masked. Exclude it"
        )
    if len(slot.holders()) > 1:
        return "its weight is tied to another layer's, which merging would change too. Exclude it"
    if config.lora_bias and getattr(base, "bias", None) is None:
        return "it has no bias that lora_bias could be merged into. Leave that option out"
    return None


@wrap(conversion, "convert_peft_config_for_transformers")
def _convert_config(stock: Stock, peft_config: Any, model: Any, conversions: Any) -> None:
    """In a mixture of experts, peft takes a target that is no nn.Linear for an expert's weight."""
    given = set(getattr(peft_config, "target_parameters", None) or ())
    with as_stock(model):
        stock(peft_config, model, conversions)
    added = set(getattr(peft_config, "target_parameters", None) or ()) - given
    if left := _converted_parameters(model, added):
        peft_config.target_parameters -= left
        warn(
            f"sparse and int8 experts take no adapter, so their {' and '.join(sorted(left))} "
            "are left as they are."
        )


@wrap(BaseTuner, "merge_adapter")
@wrap(BaseTuner, "_unload_and_optionally_merge")
def _merge(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Every layer is checked first, so that a refusal leaves none of them merged."""
    given = inspect.signature(stock).bind(self, *args, **kwargs).arguments
    for path, layer in self.model.named_modules() if given.get("merge", True) else ():
        if isinstance(layer, BaseTunerLayer) and is_converted(layer.get_base_layer()):
            names, own = given.get("adapter_names"), layer._get_available_adapters()
            names = layer.active_adapters if names is None else names
            layers.check_can_merge(layer, [name for name in names if name in own], repr(path))
    config, tables = getattr(self.model, "config", None), _embeddings(self.model)
    is_adapted = any(hasattr(each, "adapter_layer_names") for each in tables)
    is_tied = getattr(config, "tie_word_embeddings", False)
    if is_adapted or not is_tied or not any(map(is_converted, tables)):
        return stock(self, *args, **kwargs)
    # peft would untie a table and a head whose dense weights have different addresses.
    with setting(config, "tie_word_embeddings", False):
        return stock(self, *args, **kwargs)


@wrap(LoraModel, "add_weighted_adapter")
def _combine(stock: Stock, self: Any, adapters: list[str], *args: Any, **kwargs: Any) -> Any:
    configs = (self.peft_config[name] for name in adapters if name in self.peft_config)
    if len({isinstance(config, MaskedLoraConfig) for config in configs}) > 1:
        raise ValueError(f"cannot combine {adapters}: only some are masked to the patterns.")
    return stock(self, adapters, *args, **kwargs)


peft.PEFT_TYPE_TO_CONFIG_MAPPING[SAVED_TYPE] = MaskedLoraConfig  # type: ignore[index]
