"""Read text files, and cut text into windows of tokens."""

from __future__ import annotations

import copy
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from sparselayers.cli.console import CommandError


@contextmanager
def open_text(path: Path, *, newline: str | None = None) -> Iterator[IO[str]]:
    try:
        # UTF-8, with or without the mark that Windows puts first.
        with path.open(encoding="utf-8-sig", newline=newline) as stream:
            yield stream
    except UnicodeDecodeError:
        raise CommandError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8)."
        ) from None


def read_text(path: Path, limit: int | None = None) -> str:
    """The first `limit` characters, or all."""
    with open_text(path) as stream:
        text = stream.read(-1 if limit is None else limit)
    if "\0" in text:
        raise CommandError(f"{path} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise CommandError(f"{path} is empty. Give text like the model's inputs.")
    return composed(text)


def composed(text: str) -> str:
    """NFC. An accent that is stored apart from its letter, as on macOS, would give other tokens."""
    return unicodedata.normalize("NFC", text)


def tokenizer_of(processor: Any) -> Any:
    """A copy to work with: truncation would stay set on the original, and be saved."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CommandError("reading text needs the model's tokenizer.json, which is missing.")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.truncation_side = "right"
    return tokenizer


def window_length(model: Any, tokenizer: Any, wanted: int) -> int:
    """`wanted`, or the most tokens that the model takes."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or wanted
    length: int = min(wanted, tokenizer.model_max_length, positions if positions > 0 else wanted)
    if length <= tokenizer.num_special_tokens_to_add():
        raise CommandError(f"a window of {length} tokens leaves no room for text. Lengthen it.")
    return length


def windows(text: str, tokenizer: Any, length: int) -> list[list[int]]:
    """Consecutive windows of token ids, each with the tokenizer's special tokens."""
    encoded = tokenizer(text, max_length=length, truncation=True, return_overflowing_tokens=True)
    return list(encoded["input_ids"])
