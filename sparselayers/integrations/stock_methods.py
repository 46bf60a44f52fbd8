"""Make transformers' own `save_pretrained`, and so Trainer, safe for sparse models.

Left alone, it writes a folder that `from_pretrained` loads with the sparse layers at random
values. A layer does not know which model holds it, so the methods are wrapped on the base class,
once a sparse layer exists. For a dense model and an ordinary state dict they do as before.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sparselayers.checkpoint.contents import key_of
from sparselayers.checkpoint.decoding import decode
from sparselayers.checkpoint.encoding import MANIFEST
from sparselayers.checkpoint.restore import restore
from sparselayers.core.torch_compat import IncompatibleKeys
from sparselayers.integrations.transformers_folder import write_folder
from sparselayers.nn.int8_change import FROZEN
from sparselayers.nn.slot import Slot, int8_slots, is_converted, slots_of

_UNSUPPORTED_OPTIONS = {
    "push_to_hub": "Call model.push_to_hub(), or upload the saved folder.",
    "variant": "Save into another folder.",
    "distributed_checkpoint": "Use torch.distributed.checkpoint directly.",
}
_wrapped: set[type] = set()


def wrap_stock_methods() -> None:
    """Does nothing unless the program has imported transformers' models itself."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is not None and base not in _wrapped:
        _wrapped.add(base)
        base.save_pretrained = _saving_sparse(base.save_pretrained)
        base.load_state_dict = _loading_sparse(base.load_state_dict)
        base.resize_token_embeddings = _refusing_int8(base.resize_token_embeddings)
        if hasattr(base, "get_parameter_or_buffer"):
            base.get_parameter_or_buffer = _finding_sparse(base.get_parameter_or_buffer)
        if hasattr(base, "get_expanded_tied_weights_keys"):
            base.get_expanded_tied_weights_keys = _naming_stock(base.get_expanded_tied_weights_keys)


def _saving_sparse(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        saves_only_adapters = getattr(self, "_hf_peft_config_loaded", False)
        if saves_only_adapters or not any(map(is_converted, self.modules())):
            return stock(self, *args, **kwargs)
        given = {**inspect.signature(stock).bind(self, *args, **kwargs).arguments, **kwargs}
        for option, advice in _UNSUPPORTED_OPTIONS.items():
            if given.get(option):
                raise ValueError(f"a sparse model cannot be saved with {option}. {advice}")
        if given.get("is_main_process", True):
            folder, state = given["save_directory"], given.get("state_dict")
            write_folder(self, folder, state, format=given.get("format"))
        return None

    return save_pretrained


def _loading_sparse(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        # Trainer resumes by handing over the file's raw tensors, before any callback runs.
        if isinstance(state_dict, Mapping) and MANIFEST in state_dict:
            restore(self, decode(state_dict, "the checkpoint"))
            return IncompatibleKeys([], [])
        return stock(self, state_dict, *args, **kwargs)

    return load_state_dict


def _refusing_int8(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The stock method would fail at the head, with the table already resized.
        if (head := self.get_output_embeddings()) is not None and any(int8_slots(head)):
            raise RuntimeError(f"the model's head is quantised, and {FROZEN}")
        return stock(self, *args, **kwargs)

    return resize_token_embeddings


def _finding_sparse(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def get_parameter_or_buffer(self: Any, target: str) -> Any:
        # With this `tie_weights` finds a sparse table, and leaves its tie as it is.
        path, _, name = target.rpartition(".")
        with contextlib.suppress(AttributeError):
            if Slot(module := self.get_submodule(path), name).converted:
                return getattr(module, name)
        return stock(self, target)

    return get_parameter_or_buffer


def _naming_stock(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def get_expanded_tied_weights_keys(self: Any, *args: Any, **kwargs: Any) -> Any:
        # `tie_weights` raises unless its patterns match the names of parameters, as BERT's must.
        is_stock = not any(map(is_converted, self.modules()))
        return stock(self if is_stock else _UnderStockNames(self), *args, **kwargs)

    return get_expanded_tied_weights_keys


class _UnderStockNames:
    """A model that lists each sparse or int8 weight as the one parameter that it once was."""

    def __init__(self, model: Any) -> None:
        self._model, self._new_keys = model, dict[str, str | None]()
        for path, module in model.named_modules(remove_duplicate=False):
            for slot in (slot for slot in slots_of(module) if slot.converted):
                self._new_keys |= {key_of(path, key): None for key in slot.keys}
                self._new_keys[key_of(path, slot.key)] = key_of(path, slot.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def named_parameters(self, *args: Any, **kwargs: Any) -> list[tuple[str, Any]]:
        return self._renamed(self._model.named_parameters(*args, **kwargs))

    def named_buffers(self, *args: Any, **kwargs: Any) -> list[tuple[str, Any]]:
        return self._renamed(self._model.named_buffers(*args, **kwargs))

    def _renamed(self, tensors: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
        return [(new, each) for key, each in tensors if (new := self._new_keys.get(key, key))]
