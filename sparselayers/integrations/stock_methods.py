"""Make transformers' own `save_pretrained`, and so Trainer, safe for sparse models.

Left alone, it writes a folder that `from_pretrained` loads with the sparse layers at random
values. transformers has an extension point for loading, which `hf/quantizer.py` uses, but none for
a model that changes afterwards. A layer does not know which model holds it, so these methods are
wrapped on the base class, once a sparse layer exists. For a dense model they do as before.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sparselayers.checkpoint.contents import key_of
from sparselayers.checkpoint.decoding import decode
from sparselayers.checkpoint.encoding import MANIFEST
from sparselayers.checkpoint.files import as_path
from sparselayers.checkpoint.restore import restore
from sparselayers.core.torch_compat import IncompatibleKeys
from sparselayers.integrations.transformers_folder import mark_config, unmark, write_folder
from sparselayers.integrations.wrapping import wrap_method
from sparselayers.nn.slot import Slot, is_converted, slots_of

_is_saving_model = ContextVar("_is_saving_model", default=False)
_wrapped: set[type] = set()
_converted_models: weakref.WeakSet[Any] = weakref.WeakSet()


def wrap_stock_methods() -> None:
    """Does nothing unless the program has imported transformers' models itself."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is not None and base not in _wrapped:
        _wrapped.add(base)
        wrap_method(base, "save_pretrained", _saving_sparse)
        config = sys.modules["transformers.configuration_utils"].PretrainedConfig
        wrap_method(config, "to_json_file", _marking_sparse)
        wrap_method(base, "load_state_dict", _loading_sparse)
        wrap_method(base, "resize_token_embeddings", _refusing_converted_head)
        if hasattr(base, "get_parameter_or_buffer"):
            wrap_method(base, "get_parameter_or_buffer", _finding_sparse)
        if hasattr(base, "get_expanded_tied_weights_keys"):
            wrap_method(base, "get_expanded_tied_weights_keys", _naming_stock)


def note_models(model: Any) -> None:
    """Remember the transformers models in one that has just been pruned, quantised or loaded."""
    _converted_models.update(each for each in model.modules() if isinstance(each, tuple(_wrapped)))


def _has_converted(model: Any) -> bool:
    return any(map(is_converted, model.modules()))


def _saving_sparse(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        saves_only_adapters = getattr(self, "_hf_peft_config_loaded", False)
        before = _is_saving_model.set(True)
        try:
            if saves_only_adapters or not _has_converted(self):
                unmark(self.config)  # it may have been read from a sparse model's folder
                return stock(self, *args, **kwargs)
            given = {**inspect.signature(stock).bind(self, *args, **kwargs).arguments, **kwargs}
            return _save(self, given)
        finally:
            _is_saving_model.reset(before)

    return save_pretrained


def _save(model: Any, given: Mapping[str, Any]) -> None:
    if given.get("distributed_checkpoint"):
        raise ValueError(
            "a sparse model cannot be saved with distributed_checkpoint. "
            "Use torch.distributed.checkpoint directly."
        )
    if not given.get("is_main_process", True):
        return
    folder = as_path(given["save_directory"])
    options: dict[str, Any] = {
        key: given.get(key) for key in ("format", "max_shard_size", "variant")
    }
    names = write_folder(model, folder, given.get("state_dict"), **options)
    if given.get("push_to_hub"):
        _upload(model, folder, names, given)


def _upload(model: Any, folder: Path, names: list[str], given: Mapping[str, Any]) -> None:
    """As the stock method does: the files of this save, and a model card."""
    from huggingface_hub import CommitOperationAdd, HfApi
    from transformers.utils.hub import create_and_tag_model_card

    token = given.get("token")
    hub, name = HfApi(token=token), given.get("repo_id") or folder.absolute().name
    repository = hub.create_repo(name, private=given.get("private"), exist_ok=True).repo_id
    create_and_tag_model_card(repository, model.model_tags, token=token).save(folder / "README.md")
    hub.create_commit(
        repository,
        [CommitOperationAdd(each, folder / each) for each in (*names, "README.md")],
        commit_message=given.get("commit_message") or "Upload model",
        create_pr=given.get("create_pr", False),
    )


def _marking_sparse(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A config that is saved alone goes beside a plain state dict, as from accelerate.

    The empty weights in that make transformers raise, but not with `ignore_mismatched_sizes`.
    """

    @functools.wraps(stock)
    def to_json_file(self: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, json_file_path, *args, **kwargs)
        holders = [each for each in _converted_models if each.config is self]
        if not _is_saving_model.get() and (holders := list(filter(_has_converted, holders))):
            outermost = max(holders, key=lambda model: len(list(model.modules())))
            mark_config(Path(json_file_path), outermost)

    return to_json_file


def _loading_sparse(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        # Trainer resumes by handing over the file's raw tensors, before any callback runs.
        if isinstance(state_dict, Mapping) and MANIFEST in state_dict:
            restore(self, decode(state_dict, "the checkpoint"))
            return IncompatibleKeys([], [])
        return stock(self, state_dict, *args, **kwargs)

    return load_state_dict


def _refusing_converted_head(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The stock method would fail at the head, with the table already resized.
        if (head := self.get_output_embeddings()) is not None and _has_converted(head):
            raise RuntimeError(
                "the model's head is quantised or sparse, and cannot be resized. Do that first, "
                "or call sl.densify on the head and the table."
            )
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
        return stock(_UnderStockNames(self) if _has_converted(self) else self, *args, **kwargs)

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
