"""The files of a sparse transformers model, which the stock loader opens rightly or refuses.

transformers and huggingface_hub are imported only for a model that came from them.
"""

from __future__ import annotations

import copy
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sparselayers.checkpoint.capture import capture
from sparselayers.checkpoint.encoding import encode
from sparselayers.checkpoint.files import as_path, publish_folder, staging_folder, write_tensors
from sparselayers.core.errors import CheckpointError
from sparselayers.nn.loading import is_empty_weight
from sparselayers.nn.slot import converted_slots

# Trainer resumes only from a file of this name.
WEIGHTS_NAME = "model.safetensors"
# Of a file of weights, whole or a shard, and of the index of the shards.
_WEIGHTS = re.compile(
    r"(pytorch_)?model(\.(?P<variant>.+?))??(-\d{5}-of-\d{5})?\.(safetensors|bin)"
    r"|(pytorch_)?model\.(safetensors|bin)\.index(\.(?P<index_variant>.+))?\.json"
)
CONFIG_NAME = "config.json"
GENERATION_CONFIG_NAME = "generation_config.json"
# By this entry of the config transformers finds the loader that `sl.hf` registers. It skips one
# that it does not know.
LOADER_KEY, LOADER_NAME = "quantization_config", "sparselayers"
# transformers takes this entry for the name of the weights, and quotes it in its error. Unlike a
# size mismatch, that error has no option that turns it off. Our loader takes the entry away.
REFUSAL_KEY = "transformers_weights"
REFUSAL = "this model is sparse; load it with sparselayers.hf.from_pretrained"
# The attribute in which a loaded model keeps the `weight_counts` of its folder.
LOADED_COUNTS = "_loaded_weight_counts"


def write_folder(
    model: Any,
    folder: str | os.PathLike[str],
    state_dict: Mapping[str, Any] | None = None,
    *,
    format: int | None = None,
    max_shard_size: int | str | None = None,
    variant: str | None = None,
    write_more: Callable[[Path], None] = lambda stage: None,
    obsolete: Iterable[Path] = (),
) -> list[str]:
    """Replace the folder's model wholly or not at all. Its other files stay, unless `obsolete`.

    `write_more` adds files to the same save, by writing into the folder that it is given. The
    result names what was written.
    """
    from huggingface_hub import split_torch_state_dict_into_shards
    from transformers.dynamic_module_utils import custom_object_save

    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(
            "expected a model that transformers has not quantized. Call model.dequantize() first."
        )
    folder = as_path(folder)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"expected a folder to save into, got the file {folder}.")
    if state_dict is not None:  # `encode` adds the empty weights itself
        live = model.state_dict(keep_vars=True)
        state_dict = {k: v for k, v in state_dict.items() if k in live or not is_empty_weight(v)}
    tensors, version = encode(capture(model, state_dict, format=format), format)
    whole, index = _weight_names("model", "safetensors", variant)
    split = split_torch_state_dict_into_shards(
        tensors,
        filename_pattern=whole.removesuffix(".safetensors") + "{suffix}.safetensors",
        max_shard_size=sys.maxsize if max_shard_size is None else max_shard_size,
    )
    with staging_folder(folder) as stage:
        write_more(stage)
        if model._auto_class is not None:
            custom_object_save(model, stage, config=model.config)
        copy.deepcopy(model.config).save_pretrained(stage)
        architectures = mark_config(stage / CONFIG_NAME, model)["architectures"]
        if model.can_generate() and getattr(model, "generation_config", None) is not None:
            # Its save_pretrained rejects settings that many published models come with.
            model.generation_config.to_json_file(stage / GENERATION_CONFIG_NAME, use_diff=True)
        for name, keys in split.filename_to_tensors.items():
            write_tensors({key: tensors[key] for key in keys}, version, stage / name)
        if split.is_sharded:
            entries = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            _write_json(stage / index, entries)
        written = sorted(file.name for file in stage.iterdir())
        obsolete = [*model_files(folder, variant), *obsolete]
        publish_folder(stage, folder, obsolete, index if split.is_sharded else whole)
    # As after the stock method, a later model.config.save_pretrained(folder) keeps the class.
    model.config.architectures = architectures
    return written


def model_files(folder: Path, variant: str | None = None) -> list[Path]:
    """The weights and configs in a folder, whoever has written them."""
    configs = (folder / CONFIG_NAME, folder / GENERATION_CONFIG_NAME)
    weights = [file for file in folder.glob("*") if _WEIGHTS.fullmatch(file.name)]
    weights = [file for file in weights if _variant_of(file) == variant]
    return sorted([*weights, *filter(Path.exists, configs)])


def weight_files(folder: Path) -> list[Path]:
    """The one file of weights, or else the shards that the folder's index names."""
    return next(_saves(folder), [folder / WEIGHTS_NAME])


def check_holds_one_model(file: Path) -> None:
    """Raise if the folder has the weights of another save beside the one that `file` is part of.

    transformers and accelerate leave an earlier file where they write shards or another format.
    """
    for other in _saves(file.parent, _variant_of(file)):
        if file in other or not all(map(Path.exists, [file, *other])):
            continue
        # Earlier releases saved a model beside its dense original's pickle.
        is_original = other[0].suffix == ".bin" and other[0].stat().st_mtime < file.stat().st_mtime
        if not (is_original and has_marked_config(file.parent)):
            raise CheckpointError(
                f"{file.parent}: expected the weights of one model, got those of two saves: "
                f"{file.name} and {other[0].name}. Delete the earlier one."
            )


def _saves(folder: Path, variant: str | None = None) -> Iterator[list[Path]]:
    """The files of each set of weights, in the order in which transformers looks for them."""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        whole, index = (folder / name for name in _weight_names(stem, suffix, variant))
        if whole.exists():
            yield [whole]
        if index.exists():
            yield [folder / shard for shard in shard_names(index)]


def _weight_names(stem: str, suffix: str, variant: str | None) -> tuple[str, str]:
    """The names of the whole file, and of the index of its shards."""
    tag = "" if variant is None else f".{variant}"
    return f"{stem}{tag}.{suffix}", f"{stem}.{suffix}.index{tag}.json"


def _variant_of(file: Path) -> str | None:
    found = _WEIGHTS.fullmatch(file.name)
    return found and (found["variant"] or found["index_variant"])


def shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        is_valid = bool(names) and all(Path(name).name == name for name in names)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        is_valid = False
    if not is_valid:
        raise CheckpointError(
            f"{index}: expected JSON whose weight_map names files beside it. Copy or save it again."
        )
    return names


def is_marked(entries: Mapping[str, Any]) -> bool:
    """Whether the entries of a config say that its model is sparse."""
    return str(entries.get(REFUSAL_KEY)).startswith(REFUSAL)


def has_marked_config(folder: Path) -> bool:
    config = folder / CONFIG_NAME
    return config.is_file() and REFUSAL.encode() in config.read_bytes()


def weight_counts(model: Any) -> list[tuple[str, int]]:
    """The form and size of each converted weight, but for the copies that peft trains."""
    slots = (slot for path, slot in converted_slots(model) if "modules_to_save" not in path)
    return [("int8" if s.is_quantized else "sparse", s.converted.nnz_in(s.module)) for s in slots]


def mark_config(file: Path, model: Any) -> dict[str, Any]:
    """Say in a config's file what model it belongs to, and that this one is sparse."""
    entries: dict[str, Any] = json.loads(file.read_text(encoding="utf-8"))
    entries[LOADER_KEY] = {"quant_method": LOADER_NAME}
    entries[REFUSAL_KEY] = f"{REFUSAL}, or run `import sparselayers.hf` first"
    entries["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    entries["dtype"] = str(model.dtype).removeprefix("torch.")
    _write_json(file, entries)
    return entries


def _write_json(file: Path, entries: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n", encoding="utf-8")
