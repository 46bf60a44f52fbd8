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
from collections.abc import Iterator
from typing import Any

import peft
from peft.tuners import tuners_utils
from peft.tuners.lora import LoraLayer, LoraModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import transformers_weight_conversion as conversion
from torch import nn

from sparselayers.integrations.hf.methods import has_converted
from sparselayers.integrations.peft import folders, heads  # noqa: F401  (they wrap methods too)
from sparselayers.integrations.peft.config import SAVED_TYPE, MaskedLoraConfig
from sparselayers.integrations.peft.layers import LORA_LAYERS, check_can_merge, check_saved_mask
from sparselayers.integrations.peft.refusals import (
    base_of,
    check_targets,
    converted_parameters,
    embeddings,
)
from sparselayers.integrations.wrapping import Stock, wrap
from sparselayers.nn.conversion.convert import check_is_module
from sparselayers.nn.conversion.kinds import KINDS
from sparselayers.nn.conversion.stock_view import as_stock, hollow_weight
from sparselayers.nn.formats.weight import sparse_weights
from sparselayers.nn.slot import is_converted


def get_peft_model(model: nn.Module, config: Any, adapter_name: str, **options: Any) -> Any:
    check_is_module(model)
    if not isinstance(config, peft.LoraConfig) or config.peft_type != peft.PeftType.LORA:
        raise TypeError(
            f"expected a peft.LoraConfig, got {type(config).__name__}. peft.get_peft_model takes "
            "the other methods, for dense layers."
        )
    is_wrapped = isinstance(model, peft.PeftModel)
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    config = copy.deepcopy(config)
    targets = _targets(inner, _resolved(LoraModel, inner, config))
    if any(sparse_weights(base_of(module)) for module in targets.values()):
        config = MaskedLoraConfig.like(config)
    if not is_wrapped:
        return peft.get_peft_model(model, config, adapter_name, **options)
    model.add_adapter(adapter_name, config, **options)  # type: ignore[operator]
    return model


@wrap(BaseTuner, "inject_adapter")
def _inject(
    stock: Stock, self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    config = self.peft_config[adapter_name]
    if not (isinstance(config, MaskedLoraConfig) or has_converted(model)):
        return stock(self, model, adapter_name, *args, **kwargs)
    resolved = _resolved(type(self), model, config)
    check_targets(model, _targets(model, resolved), resolved)
    if str(getattr(config, "target_modules", None)).lower() == "all-linear":
        config.target_modules = resolved.target_modules
        for key in {"target_parameters", "rank_pattern", "alpha_pattern"} & vars(config).keys():
            setattr(config, key, getattr(resolved, key))
    if isinstance(config, peft.LoraConfig):
        config._register_custom_module(_lora_layers())
    result = stock(self, model, adapter_name, *args, **kwargs)
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and "_checks_masks" not in vars(layer):
            layer.register_load_state_dict_pre_hook(check_saved_mask)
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
    with as_stock(model, hollow_weight):
        return tuners_utils._maybe_include_all_linear_layers(config, model)


def _targets(model: nn.Module, config: Any) -> dict[str, nn.Module]:
    if not getattr(config, "target_modules", None):
        return {}
    wrapped = [each for each in model.modules() if isinstance(each, BaseTunerLayer)]
    inside = {part for each in wrapped for part in each.modules() if part is not each}
    return {
        path: module
        for path, module in model.named_modules()
        if path and module not in inside and tuners_utils.check_target_module_exists(config, path)
    }


def _lora_layers() -> dict[Any, Any]:
    kinds = (kind for kind in KINDS if kind.stock in LORA_LAYERS)
    pairs = ((cls, kind) for kind in kinds for cls in (kind.layer, kind.int8_layer) if cls)
    return {cls: LORA_LAYERS[kind.stock] for cls, kind in pairs}


@wrap(conversion, "convert_peft_config_for_transformers")
def _convert_config(stock: Stock, peft_config: Any, model: Any, conversions: Any) -> None:
    """In a mixture of experts, peft takes a target that is no nn.Linear for an expert's weight."""
    if not has_converted(model):
        stock(peft_config, model, conversions)
        return
    given = set(getattr(peft_config, "target_parameters", None) or ())
    with as_stock(model, hollow_weight):
        stock(peft_config, model, conversions)
    added = set(getattr(peft_config, "target_parameters", None) or ()) - given
    if left := converted_parameters(model, added):
        peft_config.target_parameters -= left
        warnings.warn(
            f"sparse and int8 experts take no adapter, so their {' and '.join(sorted(left))} "
            "are left as they are.",
            stacklevel=3,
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
            check_can_merge(layer, [name for name in names if name in own], repr(path))
    with _keeping_tie(self.model):
        return stock(self, *args, **kwargs)


@contextlib.contextmanager
def _keeping_tie(model: Any) -> Iterator[None]:
    """After a merge peft unties a table and a head whose dense weights have different addresses."""
    config, layers = getattr(model, "config", None), embeddings(model)
    is_adapted = any(hasattr(each, "adapter_layer_names") for each in layers)
    is_tied = getattr(config, "tie_word_embeddings", False)
    if is_adapted or not is_tied or not any(map(is_converted, layers)):
        yield
        return
    try:
        model.config.tie_word_embeddings = False
        yield
    finally:
        model.config.tie_word_embeddings = True


@wrap(LoraModel, "add_weighted_adapter")
def _combine(stock: Stock, self: Any, adapters: list[str], *args: Any, **kwargs: Any) -> Any:
    configs = (self.peft_config[name] for name in adapters if name in self.peft_config)
    if len({isinstance(config, MaskedLoraConfig) for config in configs}) > 1:
        raise ValueError(f"cannot combine {adapters}: only some are masked to the patterns.")
    return stock(self, adapters, *args, **kwargs)


peft.PEFT_TYPE_TO_CONFIG_MAPPING[SAVED_TYPE] = MaskedLoraConfig  # type: ignore[index]
