"""Let transformers' own `from_pretrained` open our folders, through `register_quantizer`.

transformers finds the files, builds the model on the meta device, and starts afresh what the files
lack. The weights that they have are hidden from it until then, and put in by `fill`. So they go
through the same checks as in `sl.load`, and no dense matrix is allocated.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import CompressedTensorsConfig, QuantizationConfigMixin

from sparselayers.checkpoint.contents import Checkpoint, SavedLayer
from sparselayers.core.errors import CheckpointError
from sparselayers.integrations.hf import placement
from sparselayers.integrations.hf.compressed import why_stock_loader_fails
from sparselayers.integrations.hf.folder import (
    LOADER_KEY,
    LOADER_NAME,
    REFUSAL_KEY,
    check_holds_one_model,
    is_marked,
    loader_entry,
)
from sparselayers.integrations.hf.skeleton import fill
from sparselayers.integrations.hf.weights import (
    adapted_checkpoint,
    are_ours,
    converted_weights,
    read_weights,
    stock_keys,
)
from sparselayers.integrations.wrapping import Stock, wrap


class UnmarkedStateDict(CheckpointError):
    """Sparse or int8 weights lie beside a config that does not name this loader."""


@register_quantization_config(LOADER_NAME)
class SparseConfig(QuantizationConfigMixin):
    """The files describe themselves, so this holds nothing."""

    def __init__(self, **ignored: Any) -> None:
        self.quant_method = LOADER_NAME  # type: ignore[assignment]


@register_quantizer(LOADER_NAME)
class SparseQuantizer(HfQuantizer):
    """Serves one call, and leaves a model like one that has just been pruned."""

    is_trainable = True
    _device_map: Any = None
    _loading: _Loading | None = None

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        # It loads and cannot prune, whether the config has named it or the files have.
        super().__init__(quantization_config, **options | {"pre_quantized": True})

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._device_map = device_map  # a map that transformers works out comes in a second call

    def update_attn_implementation(self, config: Any) -> Any:
        """The one call that gets the config before the files are looked for."""
        if is_marked(vars(config)):
            delattr(config, REFUSAL_KEY)
        return config

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        if not (files := kwargs.get("checkpoint_files")):
            raise CheckpointError(
                "expected a folder for the config of a sparse model, got a state dict. Build the "
                "model with from_config, and call sl.load_state_dict."
            )
        check_holds_one_model(Path(files[0]))
        with torch.device("cpu"):
            tensors = read_weights(files)
            # A config that was read from our folder may have been saved with a dense model.
            if are_ours(tensors):
                _tie(model)
                checkpoint, unused = adapted_checkpoint(model, tensors, os.path.dirname(files[0]))
                self._loading = _Loading(model, checkpoint, sorted(unused), dtype)
                # No hook runs once the model is initialised and before accelerate takes it over.
                vars(model)["eval"] = functools.partial(self._finish, model)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        saved = self._loading.converted.get(param_name) if self._loading else None
        if saved is None or not param.numel():
            return param.element_size()
        if isinstance(saved, SavedLayer):
            each = param.element_size() + saved.pattern.col_indices.element_size()
            return each * saved.pattern.nnz / param.numel()
        return len(saved.values) / param.numel() + 1 / 8  # a byte a weight, and a bit a position

    def _finish(self, model: Any) -> Any:
        if vars(model).pop("eval", None) and self._loading:
            self._loading.finish(self._device_map or {})
        return model.eval()

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        self._finish(model)
        if self._loading is not None:
            placement.serve_offloaded(model, self._loading.offloaded)
            # What transformers matched in our keys must not be undone when it saves.
            vars(model).pop("_weight_conversions", None)
        self._loading = None
        vars(model).pop("hf_quantizer", None)
        vars(model.config).pop(LOADER_KEY, None)
        return model


class _Loading:
    """Hides a checkpoint's weights from transformers, until `finish` puts them into the model."""

    def __init__(
        self, model: Any, checkpoint: Checkpoint, unused: Sequence[str], dtype: torch.dtype
    ) -> None:
        self._model, self._checkpoint = model, checkpoint
        self._dtypes = placement.planned_dtypes(model, dtype)
        self._keys = keys = stock_keys(checkpoint)
        self.converted = converted_weights(checkpoint)
        self.offloaded: dict[str, Tensor] = {}
        for key, tensor in model.state_dict(keep_vars=True).items():
            if key in keys:
                tensor._is_hf_initialized = True

        def hide(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
            for key in keys:
                state.pop(prefix + key, None)

        self._hiding = model.register_state_dict_post_hook(hide)
        # Its report would call all the file's keys unexpected.
        self._ignored = ignored = model._keys_to_ignore_on_load_unexpected
        all_but_unused = f"^(?!(?:{'|'.join(map(re.escape, unused))})$)"
        model._keys_to_ignore_on_load_unexpected = {*(ignored or ()), all_but_unused}

    def finish(self, device_map: dict[str, Any]) -> None:
        model, saved = self._model, self._checkpoint.state
        self._hiding.remove()
        model._keys_to_ignore_on_load_unexpected = self._ignored
        fresh = model.state_dict(keep_vars=True)
        fresh = {key: tensor for key, tensor in fresh.items() if key not in self._keys}
        with torch.device("cpu"):
            fill(model, replace(self._checkpoint, state=saved | fresh))
        placement.cast(model, self._dtypes)
        placement.move(model, device_map)
        if placement.DISK in device_map.values():
            self.offloaded = {key: saved.get(key, own) for key, own in model.state_dict().items()}


def _tie(model: Any) -> None:
    """transformers builds the model untied, and would tie it only after loading."""
    for target, source in model.all_tied_weights_keys.items():
        path, _, name = target.rpartition(".")
        setattr(model.get_submodule(path), name, model.get_parameter_or_buffer(source))


@wrap(PreTrainedConfig, "from_dict")
def _read_config(stock: Stock, cls: type, config_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """A config without LOADER_KEY reaches no quantizer."""
    if LOADER_KEY not in config_dict:
        if is_marked(config_dict):  # by release 0.1
            config_dict = config_dict | loader_entry()
        elif reason := why_stock_loader_fails(config_dict):
            config_dict = config_dict | {REFUSAL_KEY: reason}
    return stock(cls, config_dict, *args, **kwargs)


@wrap(CompressedTensorsConfig, "from_dict")
def _refuse_bitmasks(stock: Stock, cls: type, config_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse before transformers asks for compressed-tensors, which would not help."""
    if reason := why_stock_loader_fails(config_dict):
        raise CheckpointError(reason)
    return stock(cls, config_dict, *args, **kwargs)


@wrap(PreTrainedModel, "_load_pretrained_model")
def _notice_our_weights(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
    facts, offload_index = stock(model, *args, **kwargs)
    is_served = isinstance(getattr(model.config, LOADER_KEY, None), SparseConfig)
    if not (is_served or hasattr(model, "peft_config")) and are_ours(facts.unexpected_keys):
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
