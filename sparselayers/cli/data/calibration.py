"""Calibration batches from a text file or a folder of images."""

from __future__ import annotations

import argparse
import random
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparselayers.checkpoint.files import as_path
from sparselayers.cli.console import CommandError, require
from sparselayers.cli.data import text
from sparselayers.cli.options import count
from sparselayers.core.progress import track

_IMAGES_IN_A_BATCH = 8
Batch = dict[str, Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--calibration",
        type=as_path,
        metavar="PATH",
        help="a UTF-8 text file or a folder of images, for methods that need sample inputs",
    )
    parser.add_argument(
        "--windows", type=count, default=32, help="how many windows of text to use (default: 32)"
    )
    parser.add_argument(
        "--window-length",
        type=count,
        default=256,
        metavar="TOKENS",
        help="tokens in a window, up to the model's limit (default: 256)",
    )
    parser.add_argument(
        "--images", type=count, default=128, help="the most images to use (default: 128)"
    )


def read(arguments: argparse.Namespace) -> Callable[[Any, Any], list[Batch]]:
    """Check the files now, before a model is fetched. The result takes it and its processor."""
    path = arguments.calibration
    if path.is_dir():
        require("PIL", extra="hf")
        from sparselayers.cli.data import images  # Pillow is optional

        files = images.find_images(path)
        # The first by name might all be of one class.
        files = random.Random(0).sample(files, min(arguments.images, len(files)))
        return partial(_image_batches, images, files)
    # The file may be a whole corpus, and no ordinary token is this long.
    enough = min(64 * arguments.windows * arguments.window_length, 2**31)
    start = text.read_text(path, enough)
    return partial(_text_batches, start, arguments.windows, arguments.window_length)


def _text_batches(start: str, wanted: int, length: int, model: Any, processor: Any) -> list[Batch]:
    """The first consecutive windows of the text, each as one batch."""
    _check_reads(model, "input_ids", "text")
    tokenizer = text.tokenizer_of(processor)
    windows = text.windows(start, tokenizer, text.window_length(model, tokenizer, length))[:wanted]
    if len(windows) < wanted:
        warnings.warn(f"the text fills only {len(windows)} of {wanted} windows.", stacklevel=2)
    keys = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    return [dict.fromkeys(keys, torch.tensor([window])) for window in windows]


def _image_batches(images: Any, files: list[Path], model: Any, processor: Any) -> list[Batch]:
    _check_reads(model, "pixel_values", "images")
    processor = images.image_processor_of(processor)
    return [
        images.image_inputs(files[start : start + _IMAGES_IN_A_BATCH], model, processor)
        for start in track(range(0, len(files), _IMAGES_IN_A_BATCH), "Reading batches of images")
    ]


def _check_reads(model: Any, name: str, given: str) -> None:
    if model.main_input_name == name:
        return
    advice = {"input_ids": "Give a text file.", "pixel_values": "Give a folder of images."}.get(
        model.main_input_name,
        "In Python, pass such inputs to sl.sparsify(model, recipe, calibration=batches).",
    )
    raise CommandError(
        f"{type(model).__name__} reads {model.main_input_name}, not {given}. {advice}"
    )
