"""What peft cannot do to sparse and int8 layers, found before it changes the model."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from sparselayers.integrations.peft.config import MaskedLoraConfig, unsupported_option
from sparselayers.integrations.peft.layers import LORA_LAYERS, ConvertedLora
from sparselayers.nn.conversion.change import has_stock_class
from sparselayers.nn.formats.weight import sparse_weights
from sparselayers.nn.slot import Slot, int8_slots, is_converted, sparse_slots

# Each reads or replaces the weight of the input table and of the head.
_EMBEDDING_OPTIONS = ("trainable_token_indices", "ensure_weight_tying")


def check_targets(model: nn.Module, targets: Mapping[str, nn.Module], config: Any) -> None:
    if weights := converted_parameters(model, getattr(config, "target_parameters", None) or ()):
        raise ValueError(
            f"target_parameters names {min(weights)!r}, which is sparse or int8 and so is no "
            "longer one parameter. Name linear layers in target_modules, or leave it out."
        )
    for option in (each for each in _EMBEDDING_OPTIONS if getattr(config, each, None)):
        if any(is_converted(base_of(each)) for each in embeddings(model)):
            raise ValueError(f"{option} needs a table and a head that are dense. Leave it out.")
    converted = {path: each for path, each in targets.items() if is_converted(base_of(each))}
    for path, module in converted.items():
        if reason := _why_not(module, config):
            raise ValueError(f"cannot adapt {path!r}, {_described(module)}: {reason}.")
    has_sparse = any(sparse_weights(base_of(each)) for each in converted.values())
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


def converted_parameters(model: nn.Module, names: Iterable[str]) -> set[str]:
    """Those of peft's `target_parameters` that mean a sparse or int8 weight."""
    keys = [f".{path}.{slot.name}" for path, slot in (*sparse_slots(model), *int8_slots(model))]
    return {name for name in names if any(key.endswith(f".{name}") for key in keys)}


def base_of(module: Any) -> Any:
    return module.get_base_layer() if isinstance(module, BaseTunerLayer) else module


def embeddings(model: Any) -> list[nn.Module]:
    """A transformers model's input table and its head, as far as it has them."""
    found = []
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            found.append(getattr(model, getter)())
    return [each for each in found if isinstance(each, nn.Module)]


def _why_not(module: nn.Module, config: Any) -> str | None:
    slot = Slot(base := base_of(module))
    if config.peft_type != peft.PeftType.LORA:
        return f"{type(config).__name__} needs a dense layer. Use LoRA, or sl.densify(model) first"
    if slot.kind.stock not in LORA_LAYERS:
        return "only linear layers, convolutions and nn.Embedding take one. Exclude it"
    if option := unsupported_option(config):
        return f"{option} needs a dense layer. Leave that option out, or sl.densify(model) first"
    if module is not base and not isinstance(module, ConvertedLora):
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


def _described(module: nn.Module) -> str:
    return f"which is {'sparse' if sparse_weights(base_of(module)) else 'int8'}"
