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
from collections.abc import Callable, Mapping
from typing import Any

from sparselayers.checkpoint.encoding import MANIFEST, decode
from sparselayers.checkpoint.restore import restore
from sparselayers.core.torch_compat import IncompatibleKeys
from sparselayers.integrations.transformers_folder import write_folder
from sparselayers.nn.weight import sparse_weights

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
        if hasattr(base, "get_parameter_or_buffer"):
            base.get_parameter_or_buffer = _finding_sparse(base.get_parameter_or_buffer)


def _saving_sparse(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        saves_only_adapters = getattr(self, "_hf_peft_config_loaded", False)
        if saves_only_adapters or not any(map(sparse_weights, self.modules())):
            return stock(self, *args, **kwargs)
        given = {**inspect.signature(stock).bind(self, *args, **kwargs).arguments, **kwargs}
        for option, advice in _UNSUPPORTED_OPTIONS.items():
            if given.get(option):
                raise ValueError(f"a sparse model cannot be saved with {option}. {advice}")
        if given.get("is_main_process", True):
            write_folder(self, given["save_directory"], given.get("state_dict"))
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


def _finding_sparse(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def get_parameter_or_buffer(self: Any, target: str) -> Any:
        # With this `tie_weights` finds a sparse table, and leaves its tie as it is.
        path, _, name = target.rpartition(".")
        with contextlib.suppress(AttributeError):
            if name in sparse_weights(module := self.get_submodule(path)):
                return getattr(module, name)
        return stock(self, target)

    return get_parameter_or_buffer
