"""Make transformers' own `save_pretrained`, and so Trainer, safe for sparse models.

Left alone, it writes a folder that `from_pretrained` loads with the sparse layers at random
values. transformers has an extension point for loading, which `loader.py` uses, but none for a
model that changes afterwards. A layer does not know which model holds it, so importing this wraps
methods of the base classes. For a dense model they do as before.
"""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi
from transformers.configuration_utils import PretrainedConfig
from transformers.modeling_utils import PreTrainedModel
from transformers.utils.hub import create_and_tag_model_card

from sparselayers.checkpoint.decoding import decode
from sparselayers.checkpoint.encoding import MANIFEST
from sparselayers.checkpoint.files import as_path
from sparselayers.checkpoint.restore import restore
from sparselayers.core.torch_compat import IncompatibleKeys
from sparselayers.integrations.hf.folder import LOADER_KEY, LOADER_NAME, mark_config, write_folder
from sparselayers.integrations.wrapping import Stock, wrap
from sparselayers.nn.conversion import events
from sparselayers.nn.conversion.convert import as_stock
from sparselayers.nn.slot import Slot, is_converted

_OPTIONS = ("format", "max_shard_size", "variant")  # those that `write_folder` has too
_is_saving_model = ContextVar("_is_saving_model", default=False)
_converted_models: weakref.WeakSet[Any] = weakref.WeakSet()


@events.after_conversion.append
def _note_models(model: Any) -> None:
    """Remember the transformers models in one that has just been pruned, quantised or loaded."""
    _converted_models.update(each for each in model.modules() if isinstance(each, PreTrainedModel))


def has_converted(model: Any) -> bool:
    return any(map(is_converted, model.modules()))


@wrap(PreTrainedModel, "save_pretrained")
def _save_pretrained(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    before = _is_saving_model.set(True)
    try:
        if has_converted(self) and not getattr(self, "_hf_peft_config_loaded", False):
            call = inspect.signature(stock).bind(self, *args, **kwargs)
            return _save(self, call.arguments | kwargs)
        if vars(self.config).get(LOADER_KEY) == {"quant_method": LOADER_NAME}:
            delattr(self.config, LOADER_KEY)  # it was read from a sparse model's folder
        return stock(self, *args, **kwargs)
    finally:
        _is_saving_model.reset(before)


def _save(model: Any, given: Mapping[str, Any]) -> None:
    if given.get("distributed_checkpoint"):
        raise ValueError(
            "a sparse model cannot be saved with distributed_checkpoint. "
            "Use torch.distributed.checkpoint directly."
        )
    if given.get("is_main_process", True):
        folder = as_path(given["save_directory"])
        options = {key: given[key] for key in _OPTIONS if key in given}
        names = write_folder(model, folder, given.get("state_dict"), **options)
        if given.get("push_to_hub"):
            _upload(model, folder, names, given)


def _upload(model: Any, folder: Path, names: list[str], given: Mapping[str, Any]) -> None:
    """As the stock method does: the files of this save, and a model card."""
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


@wrap(PretrainedConfig, "to_json_file")
def _to_json_file(stock: Stock, self: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> None:
    """A config that is saved alone goes beside a plain state dict, as from accelerate.

    The empty weights in that make transformers raise, but not with `ignore_mismatched_sizes`. The
    mark cannot be an entry of the config, since transformers deletes that entry before it saves.
    """
    stock(self, json_file_path, *args, **kwargs)
    holders = [each for each in _converted_models if each.config is self]
    if not _is_saving_model.get() and (holders := list(filter(has_converted, holders))):
        outermost = max(holders, key=lambda model: len(list(model.modules())))
        mark_config(Path(json_file_path), outermost)


@wrap(PreTrainedModel, "load_state_dict")
def _load_state_dict(stock: Stock, self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer resumes by handing over the file's raw tensors, before any callback runs."""
    if isinstance(state_dict, Mapping) and MANIFEST in state_dict:
        restore(self, decode(state_dict, "the checkpoint"))
        return IncompatibleKeys([], [])
    return stock(self, state_dict, *args, **kwargs)


@wrap(PreTrainedModel, "resize_token_embeddings")
def _resize_token_embeddings(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The stock method would fail at the head, with the table already resized."""
    if (head := self.get_output_embeddings()) is not None and has_converted(head):
        raise RuntimeError(
            "the model's head is quantised or sparse, and cannot be resized. Do that first, "
            "or call sl.densify on the head and the table."
        )
    return stock(self, *args, **kwargs)


@wrap(PreTrainedModel, "get_parameter_or_buffer")
def _get_parameter_or_buffer(stock: Stock, self: Any, target: str) -> Any:
    """With this `tie_weights` finds a sparse table, and leaves its tie as it is."""
    path, _, name = target.rpartition(".")
    with contextlib.suppress(AttributeError):
        if Slot(module := self.get_submodule(path), name).converted:
            return getattr(module, name)
    return stock(self, target)


@wrap(PreTrainedModel, "get_expanded_tied_weights_keys")
def _get_tied_keys(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> Any:
    """`tie_weights` raises unless its patterns match the names of parameters, as BERT's must."""
    with as_stock(self):
        return stock(self, *args, **kwargs)
