"""Save a pruned transformers model to a folder, and load it without its dense weights."""

from __future__ import annotations

import contextlib
import json
import os
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import cached_file

from sparselayers.checkpoint.capture import inner_model
from sparselayers.checkpoint.files import as_path
from sparselayers.core.errors import CheckpointError
from sparselayers.integrations.hf import compressed
from sparselayers.integrations.hf.folder import (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    INDEX_SUFFIX,
    REFUSAL_KEY,
    WEIGHTS_NAME,
    check_holds_one_model,
    shard_names,
    weight_files,
    write_folder,
)
from sparselayers.integrations.hf.skeleton import build_skeleton, fill
from sparselayers.integrations.hf.weights import are_ours, checkpoint_for, read_weights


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
    write_folder(model, folder, format=format)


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
    if format := compressed.sparsity_format(entries):
        compressed.check_readable(entries, name)
    files = weight_files(folder)
    if not format:
        check_holds_one_model(files[0])
    tensors = read_weights(files)
    source = os.fspath(files[0]) if len(files) == 1 else name
    if not (format or are_ours(tensors)):
        raise CheckpointError(
            f"{source}: expected a file from sl.save or a sparse model's state dict, got a dense "
            "model. Load it with transformers; sl.sparsify(model) then adopts any zeros."
        )
    options = {} if attn_implementation is None else {"attn_implementation": attn_implementation}
    with _building(model_class, folder):
        config_class: Any = model_class.config_class
        config = config_class.from_pretrained(folder, local_files_only=True, **options)
        for key in (REFUSAL_KEY, *compressed.CONFIG_KEYS):
            vars(config).pop(key, None)
        model: Any = None if format else build_skeleton(model_class, config)
    if format:
        model = _from_compressed(model_class, config, tensors, format, source)
    else:
        fill(model, checkpoint_for(model, tensors, source))
    model.name_or_path = model.config.name_or_path = name
    with _building(model_class, folder):
        if model.can_generate() and (folder / GENERATION_CONFIG_NAME).exists():
            model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.eval()


def local_folder(name: str | os.PathLike[str]) -> Path:
    """The folder of that name, or else that of the Hub's model, with its configs and weights."""
    if as_path(name).is_dir():
        return as_path(name)
    if not isinstance(name, str) or os.path.isabs(name) or name.startswith((".", "~")):
        raise CheckpointError(
            f"{name}: expected a folder from sl.hf.save_pretrained, got no folder."
        )

    def fetch(file: str) -> str | None:
        is_needed = file not in (WEIGHTS_NAME, GENERATION_CONFIG_NAME)
        return cached_file(name, file, _raise_exceptions_for_missing_entries=is_needed)

    try:
        folder = Path(str(fetch(CONFIG_NAME))).parent
        fetch(GENERATION_CONFIG_NAME)
        if not fetch(WEIGHTS_NAME):
            for shard in shard_names(Path(str(fetch(WEIGHTS_NAME + INDEX_SUFFIX)))):
                fetch(shard)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name}: expected a folder or a model on the Hub, got no folder, and this for the "
            f"name: {cause}"
        ) from None
    return folder


@contextlib.contextmanager
def _building(model_class: type, folder: Path) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:  # transformers rejects a config with every kind of exception
        raise CheckpointError(
            f"{folder}: cannot build a {model_class.__name__} from the saved settings: {error}"
        ) from error


def _from_compressed(
    model_class: Any, config: Any, tensors: Mapping[str, Tensor], format: str, source: str
) -> Any:
    """Its keys are those of the model's original form, which only transformers can convert."""
    model, facts = model_class.from_pretrained(
        None,
        config=config,
        state_dict=compressed.decompressed(tensors, source),
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if wrong := sorted({*facts["missing_keys"], *(key for key, *_ in facts["mismatched_keys"])}):
        raise CheckpointError(
            f"{source} does not fit the model: expected weights of the config's sizes for "
            f"{', '.join(wrong[:3])}, got none."
        )
    compressed.adopt_pruning(model, format)
    return model


def _read_config(folder: Path) -> dict[str, Any]:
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
