"""Model inputs without labels, from text, tables or images: to calibrate on, and to compare on."""

from __future__ import annotations

import argparse
import copy
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sparselayers.cli.console import CommandError, say
from sparselayers.cli.data import tables
from sparselayers.cli.data.folders import find_files, split_by_name
from sparselayers.cli.options import add_count, add_path
from sparselayers.core.progress import track

DATA_HELP = "text, a table of texts, or a folder of these or of images"
_WINDOWS, _TEXTS, _IMAGES = 32, 1000, 500  # to score on
_TEXTS_IN_A_BATCH, _IMAGES_IN_A_BATCH = 16, 8
_CHARACTERS_IN_A_TOKEN = 64  # at most
Batch = dict[str, Any]


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text-column",
        action="append",
        default=[],
        metavar="NAME",
        help="of a table; give it twice for pairs (default: found by name)",
    )
    add_count(parser, "--window-length", 256, "tokens in a window or text, up to the model's limit")


def add_calibration_arguments(parser: argparse.ArgumentParser) -> None:
    add_path(parser, "--calibration", DATA_HELP)
    add_text_arguments(parser)
    add_count(parser, "--windows", 32, "windows to calibrate on, or texts with as many tokens")
    add_count(parser, "--images", 128, "images to calibrate on")


@dataclass(frozen=True)
class Samples:
    """Windows in the text's order, or else texts or images in a random one."""

    items: Sequence[Any]
    unit: str
    as_batches: Callable[[Sequence[Any]], list[Batch]]
    to_score: int
    tokens_each: float = 0

    def split(self, arguments: argparse.Namespace) -> tuple[list[Batch], Sequence[Any]]:
        """Batches to calibrate on, and the items that are held out: at most a tenth."""
        end = len(self.items) - min(len(self.items) // 10, self.to_score)
        wanted = arguments.windows if self.unit == "windows" else arguments.images
        if self.tokens_each:
            wanted = math.ceil(arguments.windows * arguments.window_length / self.tokens_each)
        kept, held_out = self.items[: min(wanted, end)], self.items[end:]
        say(f"Took {len(kept):,} {self.unit} to calibrate on, and held out {len(held_out):,}")
        # The settings of sentence-transformers, such as a prompt's length, are no model inputs.
        batches = self.as_batches(kept)
        return [{k: v for k, v in each.items() if torch.is_tensor(v)} for each in batches], held_out


def read(
    path: Path, source: Any, arguments: argparse.Namespace, windows: int | None, scoring: bool
) -> Samples:
    """Inputs for a `Pretrained`, with enough text for `windows`. `scoring` picks the split."""
    model, processor, encoder = source.model, source.processor, source.encoder
    name, input_name = type(model).__name__, model.main_input_name
    if input_name == "pixel_values":
        return _read_images(path, model, processor)
    if input_name != "input_ids":
        raise CommandError(
            f"{name} reads {input_name}, and the commands read only text and images. In Python, "
            "pass such inputs to sl.sparsify or sl.compare."
        )
    to_train, to_score = split_by_name(find_files(path, tables.TEXT_SUFFIXES), path)
    files = to_score if scoring and to_score else to_train
    tokenizer, length = tokenizer_of(model, processor, arguments.window_length)
    columns = tables.text_columns(arguments.text_column, "--text-column")
    takes_rows = not (model.can_generate() or model.config.is_encoder_decoder)
    is_classifier = name.endswith("ForSequenceClassification")
    if encoder is not None or is_classifier or (takes_rows and all(map(tables.is_table, files))):
        rows = [row for file in files for row in tables.read_texts(file, columns)]
        return _from_texts(rows, model, tokenizer, length, encoder)
    # The files may be a whole corpus.
    limit = min(_CHARACTERS_IN_A_TOKEN * length * max(windows or 0, _WINDOWS), 2**31)
    whole = ""
    for file in _shuffled(files):
        if len(whole) < limit:
            whole += tables.read_joined(file, columns, tokenizer, limit) + "\n\n"
    items = windows_of(whole[:limit].rstrip(), tokenizer, length)
    keys = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]

    def as_batches(windows: Sequence[Any]) -> list[Batch]:
        return [dict.fromkeys(keys, torch.tensor([window])) for window in windows]

    return Samples(items, "windows", as_batches, _WINDOWS)


def tokenizer_of(model: Any, processor: Any, wanted: int) -> tuple[Any, int]:
    """A copy of the tokenizer, and the `wanted` length or else the most that the model takes."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CommandError("reading text needs the model's tokenizer.json, which is missing.")
    tokenizer = copy.deepcopy(tokenizer)  # truncation would stay set on the original, and be saved
    tokenizer.truncation_side = "right"
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or wanted
    length = min(wanted, tokenizer.model_max_length, positions if positions > 0 else wanted)
    if length <= tokenizer.num_special_tokens_to_add():
        raise CommandError(f"a window of {length} tokens leaves no room for text. Lengthen it.")
    return tokenizer, length


def windows_of(text: str, tokenizer: Any, length: int) -> list[list[int]]:
    """Consecutive windows of token ids, each with the tokenizer's special tokens."""
    encoded = tokenizer(text, max_length=length, truncation=True, return_overflowing_tokens=True)
    return list(encoded["input_ids"])


def _from_texts(
    rows: list[list[str]], model: Any, tokenizer: Any, length: int, encoder: Any
) -> Samples:
    size = _TEXTS_IN_A_BATCH
    if encoder is not None:  # which embeds each text of a pair alone
        rows = [[cell] for row in rows for cell in row if cell]
        prompt = encoder.prompts.get(encoder.default_prompt_name)
        encode = partial(encoder.preprocess, prompt=prompt)
    else:
        # A decoder finds the last token of a text by its config's padding.
        padding = tokenizer.pad_token_id
        can_pad = padding is not None and padding == getattr(model.config, "pad_token_id", None)
        size, tokenizer.padding_side = size if can_pad else 1, "right"
        options = {"truncation": True, "max_length": length, "return_attention_mask": True}
        encode = partial(tokenizer, padding=can_pad, return_tensors="pt", **options)
    # A text that came twice could be both calibrated on and held out.
    items = _shuffled([*dict.fromkeys(row[0] if len(row) == 1 else tuple(row) for row in rows)])

    def as_batches(chosen: Sequence[Any]) -> list[Batch]:
        ordered = sorted(chosen, key=lambda item: len("".join(item)))  # for little padding
        return _shuffled([dict(encode(ordered[n : n + size])) for n in range(0, len(chosen), size)])

    tokens = sum(int(batch["attention_mask"].sum()) for batch in as_batches(items[:200]))
    return Samples(items, "texts", as_batches, _TEXTS, tokens / len(items[:200]))


def _read_images(path: Path, model: Any, processor: Any) -> Samples:
    if not path.is_dir():
        raise CommandError(f"{type(model).__name__} reads images. Give a folder of images.")
    from sparselayers.cli.data import images  # Pillow is optional

    processor = images.image_processor_of(processor)

    def as_batches(files: Sequence[Path]) -> list[Batch]:
        return [
            images.image_inputs(files[n : n + _IMAGES_IN_A_BATCH], model, processor)
            for n in track(range(0, len(files), _IMAGES_IN_A_BATCH), "Reading batches of images")
        ]

    return Samples(_shuffled(find_files(path, images.SUFFIXES)), "images", as_batches, _IMAGES)


def _shuffled(items: list[Any]) -> list[Any]:
    """A copy in a fixed random order, since the first items might all be of one class."""
    return random.Random(0).sample(items, len(items))
