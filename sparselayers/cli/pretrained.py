"""Load what `sparselayers prune` needs from transformers. No code from a repository is run."""

from __future__ import annotations

import copy
import os
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor

from sparselayers.cli.console import CommandError
from sparselayers.integrations.hf import from_pretrained
from sparselayers.integrations.hf.pretrained import exported_class
from sparselayers.integrations.transformers_folder import REFUSAL, REFUSAL_KEY


def load_model(source: str, device: str) -> Any:
    source = os.path.expanduser(source)
    try:
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise CommandError(f"cannot use --device {device}: {_first_line(error)}") from None
    is_path = os.path.isabs(source) or source.startswith(".") or os.path.exists(source)
    if is_path and not os.path.isfile(os.path.join(source, "config.json")):
        raise CommandError(f"expected {source} to be a folder with a config.json, got none.")
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if getattr(config, REFUSAL_KEY, None) == REFUSAL:
            return from_pretrained(source).to(device)
        # AutoModel would drop the head, such as a classifier, without a word.
        model_class: Any = exported_class(config.architectures)
        if model_class is None:
            raise ValueError(
                "expected its config's `architectures` to name a model class of transformers, "
                f"got {config.architectures}. Load it in Python, and call sl.sparsify."
            )
        model, facts = model_class.from_pretrained(source, output_loading_info=True)
    except Exception as error:  # the Hub and transformers raise every kind
        raise CommandError(f"cannot load {source}: {_first_line(error)}") from None
    if missing := sorted(facts["missing_keys"]):
        raise CommandError(
            f"{source} has no weights for {', '.join(missing[:3])}, so they would be saved at "
            "random values. Load it in Python, and call sl.sparsify."
        )
    return model.to(device)


def load_processor(source: str) -> Any:
    """The model's tokenizer or processor, or None if it comes without one."""
    source = os.path.expanduser(source)
    try:
        processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        warnings.warn(f"no tokenizer or processor is saved: {_first_line(error)}", stacklevel=2)
        return None
    # Without its files a tokenizer still loads, knowing only the special tokens.
    is_tokenizer = isinstance(processor, transformers.PreTrainedTokenizerBase)
    if is_tokenizer and len(processor) <= len(processor.added_tokens_decoder) + 1:
        warnings.warn(f"no tokenizer is saved: {source} has no vocabulary.", stacklevel=2)
        return None
    return processor


def windows_of(
    text: str, model: Any, processor: Any, count: int, length: int
) -> list[dict[str, Tensor]]:
    """The first `count` consecutive windows of the text, each as one batch."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if model.main_input_name != "input_ids":
        raise CommandError(
            f"{type(model).__name__} reads {model.main_input_name}, not text. "
            "In Python, pass such inputs to sl.sparsify(model, recipe, calibration=batches)."
        )
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise CommandError("calibration text needs the model's tokenizer.json, which is missing.")
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or length
    length = min(length, tokenizer.model_max_length, positions if positions > 0 else length)
    if length <= tokenizer.num_special_tokens_to_add():
        raise CommandError(f"a window of {length} tokens leaves no room for text. Lengthen it.")
    tokenizer = copy.deepcopy(tokenizer)  # truncation would stay set, and be saved
    tokenizer.truncation_side = "right"
    encoded = tokenizer(text, max_length=length, truncation=True, return_overflowing_tokens=True)
    windows = [torch.tensor([ids]) for ids in encoded["input_ids"][:count]]
    if len(windows) < count:
        warnings.warn(f"the text fills only {len(windows)} of {count} windows.", stacklevel=2)
    keys = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    return [dict.fromkeys(keys, window) for window in windows]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
