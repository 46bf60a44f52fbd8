"""Save a pruned transformers model to a folder, and load it without its dense weights."""

from __future__ import annotations

import json
import os
import reprlib
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from sparselayers.checkpoint.capture import inner_model
from sparselayers.checkpoint.files import as_path, read
from sparselayers.checkpoint.restore import restore
from sparselayers.core.errors import CheckpointError
from sparselayers.integrations.hf.skeleton import build_skeleton
from sparselayers.integrations.transformers_folder import (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    REFUSAL_KEY,
    WEIGHTS_NAME,
    write_folder,
)


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, format: int | None = None
) -> None:
    """Write the config, generation config and weights, for `from_pretrained` of this module.

    `format` is as in `sl.save`.
    """
    model = inner_model(model)
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"expected a transformers model, got {type(model).__name__}. sl.save takes any module."
        )
    write_folder(model, folder, format=format)


def from_pretrained(
    folder: str | os.PathLike[str],
    model_class: type[PreTrainedModel] | None = None,
    *,
    attn_implementation: str | None = None,
) -> Any:
    """The saved model, on the CPU and in eval mode, with the dtypes and ties it was saved with.

    A folder can name only a class that transformers exports. Pass any other as `model_class`.
    """
    folder = as_path(folder)
    entries = _read_config(folder)
    model_class = model_class or exported_class(entries.get("architectures"))
    if model_class is None:
        raise CheckpointError(
            f"{folder / CONFIG_NAME}: expected `architectures` to name a model class of "
            f"transformers, got {reprlib.repr(entries.get('architectures'))}. "
            "Pass your own class as model_class."
        )
    if not _is_model_class(model_class):
        raise TypeError(
            f"expected a subclass of PreTrainedModel, got {model_class!r}. "
            "No Auto class is needed: without model_class, the saved class is returned."
        )
    checkpoint = read(folder / WEIGHTS_NAME)
    options = {} if attn_implementation is None else {"attn_implementation": attn_implementation}
    try:
        config_class: Any = model_class.config_class
        config = config_class.from_pretrained(folder, local_files_only=True, **options)
        vars(config).pop(REFUSAL_KEY, None)
        config.name_or_path = os.fspath(folder)
        model = build_skeleton(model_class, config, checkpoint)
        if model.can_generate() and (folder / GENERATION_CONFIG_NAME).exists():
            model.generation_config = GenerationConfig.from_pretrained(folder)
    except ImportError:
        raise
    except Exception as error:  # transformers rejects a config with every kind of exception
        raise CheckpointError(
            f"{folder}: cannot build a {model_class.__name__} from the saved settings: {error}"
        ) from error
    restore(model, checkpoint)
    return model.eval()


def _read_config(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise CheckpointError(
            f"{folder}: expected a folder from sl.hf.save_pretrained, got no folder. "
            "For a model on the Hub, pass huggingface_hub.snapshot_download(name)."
        )
    try:
        entries = json.loads((folder / CONFIG_NAME).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CheckpointError(f"{folder / CONFIG_NAME}: cannot read it: {cause}.") from None
    if not isinstance(entries, dict):
        raise CheckpointError(
            f"{folder / CONFIG_NAME}: expected a JSON object, got {reprlib.repr(entries)}."
        )
    return entries


def exported_class(architectures: object) -> type[PreTrainedModel] | None:
    """The model class that a config names, if transformers itself exports it."""
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    is_exported = isinstance(name, str) and name in vars(transformers)["__all__"]
    found = getattr(transformers, str(name)) if is_exported else None
    return found if _is_model_class(found) else None


def _is_model_class(candidate: object) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, PreTrainedModel)
