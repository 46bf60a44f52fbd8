"""Load and save what the commands work on: a model, its processor, and the files in which
sentence-transformers keeps its pooling and prompts. No code from a repository is run.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import json
import os
import shutil
import sys
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from sparselayers.checkpoint.files import as_path, publish_folder, staging_folder
from sparselayers.cli.console import CommandError, failing_with, say
from sparselayers.hf import from_pretrained
from sparselayers.integrations.hf import folder as hf_folder
from sparselayers.integrations.hf.compressed import sparsity_format
from sparselayers.integrations.hf.pretrained import exported_class, local_folder
from sparselayers.nn.slot import converted_slots
from sparselayers.pruning.report import summary

RESULTS_NAME, RECIPE_NAME = "finetune_results.json", "finetune_recipe.yaml"
_DEPTH_KEY = "sparselayers_depth"  # in the config of a model that is only shallower
_PROCESSOR_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)
_UNKNOWN_CLASS = (OSError, ValueError, LookupError, TypeError, AttributeError, ImportError)
_MODULES_NAME = "modules.json"
_SENTENCE_CONFIG = "config_sentence_transformers.json"
_SENTENCE_SETTINGS = (_MODULES_NAME, _SENTENCE_CONFIG, "sentence_*_config.json")


class Pretrained:
    """A model from the Hub or a folder, with its processor and sentence-transformers files."""

    def __init__(self, source: str, device: str, dtype: str | None = None) -> None:
        say(f"Loading {source}")
        self.source, self.model = source, load_model(source, device, dtype)
        self.processor = load_processor(source)
        self._sentence_files = _sentence_files_of(source)

    @functools.cached_property
    def encoder(self) -> Any:
        """The SentenceTransformer that runs the model, or None if it is no sentence encoder."""
        is_encoder = _describe_an_encoder(self._sentence_files)
        return load_encoder(self.source, self.model) if is_encoder else None

    @property
    def is_reranker(self) -> bool:
        """transformers notes `problem_type` as it trains a regression, which scores one text."""
        config = self.model.config
        if not type(self.model).__name__.endswith("ForSequenceClassification"):
            return False
        is_marked = any(key.startswith(("sentence_transformers", "sbert_")) for key in vars(config))
        has_one_score = config.num_labels == 1 and config.problem_type is None
        return is_marked or has_one_score or bool(self._sentence_files)

    def as_used(self) -> Any:
        """The model, which from now on returns a sentence encoder's embeddings."""
        if self.encoder is not None:
            _add_pooling(self.model, self.encoder)
        return self.model

    def check_alike(self, other: Pretrained) -> None:
        """Refuse a model with other token ids or class order, which would run without an error."""
        labels = (sorted(side.model.config.id2label.items()) for side in (self, other))
        own, theirs = ([name.casefold() for _, name in each] for each in labels)
        if own != theirs and sorted(own) == sorted(theirs):
            raise CommandError(f"{other.source} has the model's classes in another order.")
        has_both = hasattr(self.processor, "get_vocab") and other.processor is not None
        if has_both and getattr(other.processor, "get_vocab", dict)() != self.processor.get_vocab():
            raise CommandError(f"expected {other.source} to have the model's vocabulary.")

    def stored_bytes(self) -> int:
        """The size of a sparse model's files, or of the tensors that a dense one uses."""
        if any(converted_slots(self.model)):
            files = hf_folder.weight_files(local_folder(self.source))
            return sum(file.stat().st_size for file in files)
        tensors = {id(each): each for each in self.model.state_dict(keep_vars=True).values()}
        return sum(tensor.nbytes for tensor in tensors.values())

    def save(self, out: Path, format: int | None, recipe: str = "") -> None:
        """Replace the model in `out`, with what goes with it, and touch nothing else."""
        old = [*processor_files(out), *_sentence_files_in(out).values()]
        # What lies behind a link to another folder is not ours to remove.
        old = [file for file in old if file.parent.resolve().is_relative_to(out.resolve())]
        old += [*out.glob(RESULTS_NAME), *out.glob(RECIPE_NAME)]  # of the model that goes

        def write_more(stage: Path) -> None:
            if self.processor is not None:
                with failing_with("cannot write the tokenizer or processor", "Nothing changed."):
                    self.processor.save_pretrained(stage)
            if recipe:
                (stage / RECIPE_NAME).write_text(recipe, encoding="utf-8")
            for name, file in self._sentence_files.items():
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, stage / name)
            for target in (out / file.relative_to(stage) for file in stage.rglob("*")):
                if target.is_file() and target not in old:
                    raise _would_overwrite(out, target)

        if any(converted_slots(self.model)):
            hf_folder.write_folder(
                self.model, out, format=format, write_more=write_more, obsolete=old
            )
            return
        setattr(self.model.config, _DEPTH_KEY, summary(self.model).depth)
        with staging_folder(out) as stage:
            write_more(stage)
            self.model.save_pretrained(stage, max_shard_size=sys.maxsize)
            publish_folder(stage, out, [*hf_folder.model_files(out), *old], hf_folder.WEIGHTS_NAME)


def load_model(source: str, device: str, dtype: str | None = None) -> Any:
    """Load a dense or pruned model in eval mode, by default in the dtype it was saved in."""
    if not sys.stderr.isatty():  # its bars would fill a log with carriage returns
        transformers.logging.disable_progress_bar()
    source = os.path.expanduser(source)
    with failing_with(f"cannot use --device {device}"):
        torch.zeros(1, device=device).item()
    is_path = os.path.isabs(source) or source.startswith(".") or os.path.exists(source)
    if is_path and not os.path.isfile(os.path.join(source, "config.json")):
        raise CommandError(f"expected {source} to be a folder with a config.json, got none.")
    with failing_with(f"cannot load {source}"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if hf_folder.is_marked(vars(config)) or sparsity_format(vars(config)):
            return from_pretrained(source).to(device, dtype and getattr(torch, dtype))
        # AutoModel would drop the head, such as a classifier, without a word.
        model_class: Any = exported_class(config.architectures)
        if model_class is None:
            raise ValueError(
                "expected its config's `architectures` to name a model class of transformers, "
                f"got {config.architectures}. Load it in Python, and call sl.sparsify."
            )
        has_head = not model_class.__name__.endswith("Model")
        if has_head and _describe_an_encoder(_sentence_files_of(source)):
            model_class = transformers.MODEL_MAPPING[type(config)]  # as that library loads it
        model, facts = model_class.from_pretrained(
            source, dtype=dtype or "auto", output_loading_info=True
        )
    if missing := sorted(facts["missing_keys"]):
        raise CommandError(
            f"{source} has no weights for {', '.join(missing[:3])}, so they would be saved at "
            "random values. Check that `architectures` in its config.json names the saved class, "
            "and that its files are whole and in a format that transformers reads."
        )
    return model.to(device)


def load_processor(source: str) -> Any:
    """The model's tokenizer or processor, or None if it comes without one."""
    source = os.path.expanduser(source)
    try:
        with failing_with(f"cannot load the tokenizer or processor of {source}"):
            processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
    except CommandError:
        names = [name for name in _PROCESSOR_FILES if name.endswith(("_config.json", "izer.json"))]
        if any(cached_file(source, n, _raise_exceptions_for_missing_entries=False) for n in names):
            raise
        return None
    # Without its files a tokenizer still loads, knowing only the special tokens.
    is_tokenizer = isinstance(processor, transformers.PreTrainedTokenizerBase)
    is_empty = is_tokenizer and len(processor) <= len(processor.added_tokens_decoder) + 1
    return None if is_empty else processor


def processor_files(folder: Path) -> list[Path]:
    """The files of the tokenizer or processor that is saved in a folder.

    A name like vocab.txt may be the user's own, so it counts only if the saved class reads it.
    """
    files = [file for pattern in _PROCESSOR_FILES for file in folder.glob(pattern)]
    with contextlib.suppress(*_UNKNOWN_CLASS):
        tokenizer = _saved_class(folder / "tokenizer_config.json", "tokenizer_class")
        files += [folder / name for name in tokenizer.vocab_files_names.values()]
    with contextlib.suppress(*_UNKNOWN_CLASS):  # each further tokenizer has a subfolder
        processor = _saved_class(folder / "processor_config.json", "processor_class")
        for part in processor.get_attributes():
            files += processor_files(folder / part)
    return [file for file in files if file.exists()]


def _saved_class(settings: Path, key: str) -> Any:
    return getattr(transformers, json.loads(settings.read_bytes())[key])


def check_replaceable(out: Path) -> None:
    others = [*hf_folder.model_files(out), *out.glob("model*.safetensors"), *processor_files(out)]
    others += _sentence_files_in(out).values()
    is_shallower = any(_DEPTH_KEY.encode() in each.read_bytes() for each in out.glob("config.json"))
    if others and not (is_shallower or hf_folder.has_marked_config(out)):
        raise _would_overwrite(out, others[0])


def _would_overwrite(out: Path, file: Path) -> CommandError:
    problem = f"--out {out} would overwrite {file}, which is not part of a pruned model."
    return CommandError(f"{problem} Give another folder.")


def how_to_load(out: Path, source: Pretrained) -> str:
    if not hf_folder.has_marked_config(out):
        return "It is an ordinary model with fewer blocks. Load it as before."
    if (out / _MODULES_NAME).exists() or source.is_reranker:
        return "Run `import sparselayers.hf`, and load it with sentence-transformers as before."
    return f"Load it with sl.hf.from_pretrained({str(out)!r})."


def _sentence_files_of(source: str) -> dict[str, Path]:
    """The sentence-transformers files of a folder or a Hub model, by their relative names."""
    if as_path(source).is_dir():
        return _sentence_files_in(as_path(source))
    modules = cached_file(source, _MODULES_NAME, _raise_exceptions_for_missing_entries=False)
    if modules is None:
        return {}
    patterns = [
        *_SENTENCE_SETTINGS,
        *(f"{glob.escape(name)}/*" for name in _subfolders(Path(modules))),
    ]
    return _sentence_files_in(Path(snapshot_download(source, allow_patterns=patterns)))


def _describe_an_encoder(files: dict[str, Path]) -> bool:
    config = json.loads(files[_SENTENCE_CONFIG].read_bytes()) if _SENTENCE_CONFIG in files else {}
    return bool(files) and config.get("model_type") in (None, "SentenceTransformer")


def _add_pooling(model: Any, encoder: Any) -> None:
    """Make the transformer, and its copies, return the embeddings of its SentenceTransformer.

    The modules that follow it stay as they are, so it is trained and saved like any other model.
    """
    modules = [module.requires_grad_(False) for module in list(encoder)[1:]]
    sample = encoder.preprocess(["a"], prompt=encoder.prompts.get(encoder.default_prompt_name))

    def pool(module: Any, args: Any, inputs: dict[str, Any], output: Any) -> dict[str, Any]:
        states = output[0].float()
        features = {**sample, **inputs, "token_embeddings": states}  # with the prompt's length
        for each in modules:
            features = each.to(states)(features)
        return {"sentence_embedding": features["sentence_embedding"]}

    model.register_forward_hook(pool, with_kwargs=True)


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


def _sentence_files_in(folder: Path) -> dict[str, Path]:
    if not (folder / _MODULES_NAME).is_file():
        return {}
    files = [file for pattern in _SENTENCE_SETTINGS for file in folder.glob(pattern)]
    for name in _subfolders(folder / _MODULES_NAME):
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
