"""Write a transformers model as a folder that the stock loader refuses. Imports no transformers."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sparselayers.checkpoint.capture import capture
from sparselayers.checkpoint.files import as_path, publish_folder, staging_folder, write_new

# Trainer resumes only from a file of this name.
WEIGHTS_NAME = "model.safetensors"
CONFIG_NAME = "config.json"
GENERATION_CONFIG_NAME = "generation_config.json"
# transformers takes this entry of the config for the name of the weights, and quotes it in its
# error. Unlike a size mismatch, that error has no option that turns it off.
REFUSAL_KEY = "transformers_weights"
REFUSAL = "this model is sparse; load it with sparselayers.hf.from_pretrained"
_SHARD_NAMES = re.compile(r"model-\d{5}-of-\d{5}\.safetensors|model\.safetensors\.index\.json")


def write_folder(
    model: Any,
    folder: str | os.PathLike[str],
    state_dict: Mapping[str, Any] | None = None,
    *,
    format: int | None = None,
    write_more: Callable[[Path], None] = lambda stage: None,
    obsolete: Iterable[Path] = (),
) -> None:
    """Replace the folder's model wholly or not at all. Its other files stay, unless `obsolete`.

    `write_more` adds files to the same save, by writing into the folder that it is given.
    """
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            "expected a model that transformers has not quantized. Call model.dequantize() first."
        )
    folder = as_path(folder)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"expected a folder to save into, got the file {folder}.")
    checkpoint = capture(model, state_dict, format=format)
    with staging_folder(folder) as stage:
        write_more(stage)
        _write_config(model, stage)
        if model.can_generate() and getattr(model, "generation_config", None) is not None:
            # Its save_pretrained rejects settings that many published models come with.
            model.generation_config.to_json_file(stage / GENERATION_CONFIG_NAME, use_diff=True)
        write_new(checkpoint, stage / WEIGHTS_NAME, format)
        publish_folder(stage, folder, [*model_files(folder), *obsolete], WEIGHTS_NAME)
    # As after the stock method, a later model.config.save_pretrained(folder) keeps the class.
    model.config.architectures = _architectures(model)


def model_files(folder: Path) -> list[Path]:
    """The weights and configs in a folder, from this module or from the stock method."""
    names = (CONFIG_NAME, WEIGHTS_NAME, GENERATION_CONFIG_NAME)
    files = sorted(folder.glob("*"))
    return [file for file in files if file.name in names or _SHARD_NAMES.fullmatch(file.name)]


def _architectures(model: Any) -> list[str]:
    return [type(model).__name__.removeprefix("FSDP")]


def _write_config(model: Any, stage: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = _architectures(model)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.save_pretrained(stage)
    entries = json.loads((stage / CONFIG_NAME).read_text(encoding="utf-8"))
    text = json.dumps({**entries, REFUSAL_KEY: REFUSAL}, indent=2, sort_keys=True)
    (stage / CONFIG_NAME).write_text(text + "\n", encoding="utf-8")
