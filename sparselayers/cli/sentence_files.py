"""The files in which sentence-transformers keeps a model's pooling and prompts, and their use."""

from __future__ import annotations

import glob
import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from sparselayers.checkpoint.files import as_path
from sparselayers.cli.console import CommandError, failing_with

MODULES_NAME = "modules.json"
_CONFIG_NAME = "config_sentence_transformers.json"
_SETTINGS = (MODULES_NAME, _CONFIG_NAME, "sentence_*_config.json")


def of_model(source: str) -> dict[str, Path]:
    """The sentence-transformers files of a folder or a Hub model, by their relative names."""
    if as_path(source).is_dir():
        return in_folder(as_path(source))
    modules = cached_file(source, MODULES_NAME, _raise_exceptions_for_missing_entries=False)
    if modules is None:
        return {}
    patterns = [*_SETTINGS, *(f"{glob.escape(name)}/*" for name in _subfolders(Path(modules)))]
    return in_folder(Path(snapshot_download(source, allow_patterns=patterns)))


def describe_an_encoder(files: dict[str, Path]) -> bool:
    """Whether these files of a model are a sentence encoder's, and not a cross-encoder's."""
    config = json.loads(files[_CONFIG_NAME].read_bytes()) if _CONFIG_NAME in files else {}
    return bool(files) and config.get("model_type") in (None, "SentenceTransformer")


def load_encoder(source: str, model: Any) -> Any:
    """The SentenceTransformer of `source`, with `model` in place of its own transformer."""
    from sentence_transformers import SentenceTransformer

    with failing_with(f"cannot load {source}"):
        encoder = SentenceTransformer(os.path.expanduser(source), device="cpu")
    del encoder[0].model
    for module in encoder:
        module.to(model.device, model.dtype)
    encoder[0].model = model.base_model
    return encoder.eval()


def in_folder(folder: Path) -> dict[str, Path]:
    if not (folder / MODULES_NAME).is_file():
        return {}
    files = [file for pattern in _SETTINGS for file in folder.glob(pattern)]
    for name in _subfolders(folder / MODULES_NAME):
        files += (folder / name).rglob("*")
    return {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}


def _subfolders(modules: Path) -> list[str]:
    """The folders of the modules that follow the transformer, such as its pooling."""
    with failing_with(f"{modules}: expected a JSON list of modules, each with a path, got"):
        paths = [PurePosixPath(module["path"]) for module in json.loads(modules.read_bytes())]
    for path in paths:
        if path.is_absolute() or ".." in path.parts or {"\\", ":"} & set(str(path)):
            raise CommandError(f"{modules}: expected a path inside its folder, got {str(path)!r}.")
    return [str(path) for path in paths if path.parts]
