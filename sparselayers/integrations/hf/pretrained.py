"""Save a pruned transformers model to a folder, and load it without its dense weights."""

from __future__ import annotations

import importlib
import json
import os
import reprlib
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from sparselayers.checkpoint.capture import inner_model
from sparselayers.checkpoint.files import as_path
from sparselayers.core.errors import CheckpointError
from sparselayers.integrations.hf import compressed
from sparselayers.integrations.hf import folder as files
from sparselayers.integrations.hf.loader import SparseConfig


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, format: int | None = None
) -> None:
    """Write the config, generation config and weights, as a sparse model's own method does.

    The folder's model is replaced wholly or not at all, and its other files stay.

    Args:
        model: A transformers model, which may be wrapped by DDP or `torch.compile`.
        folder: Where to write. It is made if need be.
        format: As in `sl.save`.

    Example:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_embd=8, n_head=2, n_layer=1))
        >>> report = sl.sparsify(model, 0.75)
        >>> sl.hf.save_pretrained(model, "pruned")
    """
    model = inner_model(model)
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"expected a transformers model, got {type(model).__name__}. sl.save takes any module."
        )
    files.write_folder(model, folder, format=format)


def from_pretrained(
    folder: str | os.PathLike[str],
    model_class: type[PreTrainedModel] | None = None,
    *,
    attn_implementation: str | None = None,
) -> Any:
    """The saved model, on the CPU and in eval mode, with the dtypes and ties it was saved with.

    Args:
        folder: A folder or a name on the Hub. It may hold a model that compressed-tensors has
            pruned. No code from it is run.
        model_class: The model's class. It is needed only if transformers does not export it.
        attn_implementation: As in transformers' `from_pretrained`.

    Raises:
        CheckpointError: If the model is dense, or a file is damaged or lacks a weight.

    Example:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_embd=8, n_head=2, n_layer=1))
        >>> report = sl.sparsify(model, 0.75)
        >>> model.save_pretrained("pruned")
        >>> sl.summary(sl.hf.from_pretrained("pruned")).sparsity
        0.75
    """
    name, folder = os.path.expanduser(folder), local_folder(folder)
    entries = _read_config(folder / CONFIG_NAME)
    cls: Any = model_class or exported_class(entries.get("architectures"))
    if cls is None:
        raise CheckpointError(
            f"{folder / CONFIG_NAME}: expected `architectures` to name a model class of "
            f"transformers, got {reprlib.repr(entries.get('architectures'))}. "
            "Pass your own class as model_class."
        )
    if not _is_model_class(cls):
        raise TypeError(
            f"expected a subclass of PreTrainedModel, got {cls!r}. "
            "No Auto class is needed: without model_class, the saved class is returned."
        )
    weight_files = files.weight_files(folder)
    options = {} if attn_implementation is None else {"attn_implementation": attn_implementation}
    try:
        config = cls.config_class.from_pretrained(folder, **options)
        for key in (files.REFUSAL_KEY, *compressed.CONFIG_KEYS):
            vars(config).pop(key, None)
        if compressed.sparsity_format(entries):
            model = compressed.load(cls, config, entries, weight_files)
        else:
            model = _keeping_constants(cls).from_pretrained(
                folder, config=config, quantization_config=SparseConfig(True), use_kernels=False
            )
        if model.can_generate() and (folder / GENERATION_CONFIG_NAME).exists():
            model.generation_config = GenerationConfig.from_pretrained(folder)
    except (CheckpointError, ImportError):
        raise
    except Exception as error:  # transformers rejects a folder with every kind of exception
        raise CheckpointError(
            f"{folder}: cannot build a {cls.__name__} from it: {error}"
        ) from error
    model.name_or_path = model.config.name_or_path = name
    return model


def _keeping_constants(model_class: Any) -> Any:
    """The class, or for a user's own a subclass that builds it with only its parameters empty.

    transformers builds on the meta device, and only its own classes recompute their constants.
    """
    if model_class.__module__.startswith("transformers."):
        return model_class
    accelerate = importlib.import_module("accelerate")

    class Builder(model_class):
        def __new__(cls, config: Any) -> Any:
            with (
                torch.device("cpu"),
                torch.random.fork_rng([]),
                accelerate.init_empty_weights(False),
            ):
                model = model_class(config)
            if lost := [key for key, each in model.named_non_persistent_buffers() if each.is_meta]:
                raise ValueError(
                    f"its buffer {lost[0]} is neither saved nor computed. Build the model "
                    "yourself, and load model.safetensors into it with sl.load."
                )
            return model

    return Builder


def local_folder(name: str | os.PathLike[str]) -> Path:
    """The folder of that name, or else that of the Hub's model, with its configs and weights."""
    if as_path(name).is_dir():
        return as_path(name)
    if not isinstance(name, str) or os.path.isabs(name) or name.startswith((".", "~")):
        raise CheckpointError(
            f"{name}: expected a folder from sl.hf.save_pretrained, got no folder."
        )
    try:
        folder = Path(str(cached_file(name, CONFIG_NAME))).parent
        cached_file(name, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False)
        if not cached_file(name, files.WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
            index = cached_file(name, f"{files.WEIGHTS_NAME}.index.json")
            for shard in files.shard_names(Path(str(index))):
                cached_file(name, shard)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name}: expected a folder or a model on the Hub, got no folder, and this for the "
            f"name: {cause}"
        ) from None
    return folder


def _read_config(file: Path) -> dict[str, Any]:
    try:
        if isinstance(entries := json.loads(file.read_bytes()), dict):
            return entries
        cause = f"expected a JSON object, got {reprlib.repr(entries)}"
    except (OSError, ValueError, RecursionError) as error:
        cause = f"cannot read it: {getattr(error, 'strerror', None) or error}"
    raise CheckpointError(f"{file}: {cause}.")


def exported_class(architectures: object) -> type[PreTrainedModel] | None:
    """The model class that a config names, if transformers itself exports it."""
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    is_exported = isinstance(name, str) and name in vars(transformers)["__all__"]
    found = getattr(transformers, str(name)) if is_exported else None
    return found if _is_model_class(found) else None


def _is_model_class(candidate: object) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, PreTrainedModel)
