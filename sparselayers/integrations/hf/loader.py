"""The loader of sparse and int8 folders, which transformers' `from_pretrained` runs as a quantizer.

transformers finds the files, builds the model on the meta device, and initialises what the files
lack. The weights that they have are hidden from it until then, and put in by `restore`. So they go
through the same checks as in `sl.load`, and no dense matrix is allocated.
"""

from __future__ import annotations

import functools
import os
import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import CompressedTensorsConfig, QuantizationConfigMixin

from sparselayers.checkpoint.restore import restore
from sparselayers.core.errors import CheckpointError
from sparselayers.integrations.hf import compressed, folder, weights
from sparselayers.integrations.hf.folder import LOADER_KEY, LOADER_NAME, REFUSAL_KEY
from sparselayers.integrations.wrapping import Stock, wrap
from sparselayers.nn.slot import Slot


class UnmarkedStateDict(CheckpointError):
    """Sparse or int8 weights lie beside a config that does not name this loader."""


@register_quantization_config(LOADER_NAME)
class SparseConfig(QuantizationConfigMixin):
    """With `as_saved`, the files must hold exactly the model's weights, which keep their dtypes."""

    def __init__(self, as_saved: bool = False, **ignored: Any) -> None:
        self.quant_method = LOADER_NAME  # type: ignore[assignment]
        self.as_saved = as_saved


@register_quantizer(LOADER_NAME)
class SparseLoader(HfQuantizer):
    """Serves one call, and leaves a model like one that has just been pruned."""

    is_trainable = True
    quantization_config: SparseConfig

    def __init__(self, quantization_config: SparseConfig, **options: Any) -> None:
        # It loads and cannot prune, whether the config has named it or the files have.
        super().__init__(quantization_config, **options | {"pre_quantized": True})
        self._converted: dict[str, Any] = {}
        self._offloaded: dict[str, Tensor] = {}

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._device_map = device_map or {}  # a computed map comes in a second call

    def update_attn_implementation(self, config: Any) -> Any:
        """The one call that gets the config before the files are looked for."""
        if folder.is_marked(vars(config)):
            delattr(config, REFUSAL_KEY)
        return config

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        if not (files := kwargs.get("checkpoint_files")):
            raise CheckpointError(
                "expected a folder for the config of a sparse model, got a state dict. Build the "
                "model with from_config, and call sl.load_state_dict."
            )
        folder.check_holds_one_model(Path(files[0]))
        source, as_saved = os.path.commonpath(files), self.quantization_config.as_saved
        with torch.device("cpu"):
            tensors = weights.read_weights(files)
            # A config that was read from our folder may have been saved with a dense model.
            if not (as_saved or weights.are_ours(tensors)):
                return
            for target, tied_to in model.all_tied_weights_keys.items():
                _assign(model, target, model.get_parameter_or_buffer(tied_to))
            dtypes = {} if as_saved else _planned_dtypes(model, dtype)
            if as_saved:
                self._checkpoint = weights.checkpoint_for(model, tensors, source)
                self._hide(model, set(model.state_dict()), unused=set())
            else:
                self._checkpoint, unused = weights.adapted_checkpoint(model, tensors, source)
                self._hide(model, weights.stock_keys(self._checkpoint), unused)
        self._converted = weights.converted_weights(self._checkpoint)
        # transformers empties these, even where the constructor has computed them.
        constants = dict(model.named_non_persistent_buffers())
        # No hook runs once the model is initialised and before accelerate takes it over.
        vars(model)["eval"] = functools.partial(self._fill, model, dtypes, constants)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if (saved := self._converted.get(param_name)) is None or not param.numel():
            return param.element_size()
        if not saved.format.is_quantized:
            each = param.element_size() + saved.pattern.col_indices.element_size()
            return each * saved.pattern.nnz / param.numel()
        return len(saved.values) / param.numel() + 1 / 8  # a byte a weight, and a bit a position

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        model.eval()
        # accelerate's hooks find what transformers did not load in the mapped files.
        for module in model.modules() if self._offloaded else ():
            outer = vars(module).get("_hf_hook")
            for hook in getattr(outer, "hooks", [outer]):
                stored: Any = getattr(hook, "weights_map", None)
                if hasattr(stored, "dataset"):
                    stored.dataset = ChainMap(stored.dataset, self._offloaded)
        vars(model).pop("hf_quantizer", None)
        vars(model.config).pop(LOADER_KEY, None)
        return model

    def _hide(self, model: Any, keys: set[str], unused: set[str]) -> None:
        """Keep transformers from loading, initialising or reporting these keys."""
        for key, tensor in model.state_dict(keep_vars=True).items():
            if key in keys:
                tensor._is_hf_initialized = True

        def drop_keys(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
            for key in keys:
                state.pop(prefix + key, None)

        self._hidden, self._hook = keys, model.register_state_dict_post_hook(drop_keys)
        self._ignored = model._keys_to_ignore_on_load_unexpected
        all_but_unused = f"^(?!(?:{'|'.join(map(re.escape, unused))})$)"
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), all_but_unused}

    def _fill(self, model: Any, dtypes: Mapping[str, Any], constants: Mapping[str, Tensor]) -> Any:
        del model.eval
        # What transformers matched in our keys must not be undone when it saves.
        vars(model).pop("_weight_conversions", None)
        self._hook.remove()
        model._keys_to_ignore_on_load_unexpected = self._ignored
        saved, own = self._checkpoint.state, model.state_dict(keep_vars=True)
        fresh = {key: tensor for key, tensor in own.items() if key not in self._hidden}
        checkpoint = replace(self._checkpoint, state=saved | fresh)
        # Tensors on the meta device take the file's dtype.
        emptied = {key: each.to("meta") for key, each in model.named_buffers() if key in own}
        computed = {key: each for key, each in constants.items() if not each.is_meta}
        for key, buffer in {**emptied, **computed}.items():
            _assign(model, key, buffer)
        with torch.device("cpu"):
            weights.tie_as_saved(model, checkpoint)
            restore(model, checkpoint)
        vars(model)[folder.LOADED_COUNTS] = folder.weight_counts(model)
        for key, dtype in dtypes.items():
            path, _, name = key.rpartition(".")
            slot = Slot(model.get_submodule(path), name)
            tensor = slot.parameter if slot.converted else getattr(slot.module, name, None)
            if isinstance(tensor, Tensor):
                tensor.data = tensor.data.to(dtype)
        move(model, self._device_map)
        if "disk" in self._device_map.values():
            self._offloaded = {key: saved.get(key, t) for key, t in model.state_dict().items()}
        return model.eval()


def _assign(model: Any, key: str, tensor: Tensor) -> None:
    path, _, name = key.rpartition(".")
    setattr(model.get_submodule(path), name, tensor)


def _planned_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Those of an empty model that was built in `dtype`, but for modules that need float32."""
    plan = {name.replace("*", ".*"): own for name, own in model._get_dtype_plan(dtype).items()}
    return {
        key: next((own for name, own in plan.items() if re.search(name, key)), tensor.dtype)
        for key, tensor in model.state_dict().items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point()
    }


def move(model: Any, device_map: Mapping[str, Any]) -> None:
    """What the map offloads stays on the CPU, for accelerate to take."""
    if len(devices := set(device_map.values())) == 1:
        device_map = {"": devices.pop()}
    for path, module in model.named_modules():
        while path and path not in device_map:
            path = path.rpartition(".")[0]
        if (device := device_map.get(path, "disk")) != "disk":
            module._apply(functools.partial(Tensor.to, device=device), recurse=False)


@wrap(PreTrainedConfig, "from_dict")
def _read_config(stock: Stock, cls: type, config_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """A config without LOADER_KEY reaches no quantizer."""
    if LOADER_KEY not in config_dict:
        if folder.is_marked(config_dict):  # by release 0.1
            config_dict = config_dict | {LOADER_KEY: {"quant_method": LOADER_NAME}}
        elif reason := compressed.why_stock_loader_fails(config_dict):
            config_dict = config_dict | {REFUSAL_KEY: reason}
    return stock(cls, config_dict, *args, **kwargs)


@wrap(CompressedTensorsConfig, "from_dict")
def _refuse_bitmasks(stock: Stock, cls: type, config_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse before transformers asks for compressed-tensors, which would not help."""
    if reason := compressed.why_stock_loader_fails(config_dict):
        raise CheckpointError(reason)
    return stock(cls, config_dict, *args, **kwargs)


@wrap(PreTrainedModel, "_load_pretrained_model")
def _notice_our_weights(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    facts, offload_index = stock(model, *args, **kwargs)
    is_served = isinstance(getattr(model.config, LOADER_KEY, None), SparseConfig)
    if not (is_served or hasattr(model, "peft_config")) and weights.are_ours(facts.unexpected_keys):
        raise UnmarkedStateDict(
            f"{model.config.name_or_path}: expected dense weights to quantise, got sparse or "
            "int8 ones. Leave out quantization_config."
        )
    return facts, offload_index


@wrap(PreTrainedModel, "from_pretrained")
def _retry_as_sparse(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """transformers picks a quantizer before it has looked for the files."""
    try:
        return stock(*args, **kwargs)
    except UnmarkedStateDict:
        if kwargs.get(LOADER_KEY) is not None:
            raise
    return stock(*args, **kwargs | {LOADER_KEY: SparseConfig()})
