"""Find and read images, with Pillow alone."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from sparselayers.cli.console import CommandError, failing_with

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif"}
SUFFIXES |= {".tiff", ".webp"}


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    problem = f"cannot read the image {path}"
    with failing_with(problem, "Replace or remove it."), Image.open(path) as image:
        yield image


def checksum(path: Path) -> int:
    """The file's CRC. Raises if it cannot be decoded."""
    with _opened(path) as image:
        image.draft(None, (1, 1))  # a JPEG then decodes several times faster
        image.load()
        _in_8_bits(image, image.format)
    return zlib.crc32(path.read_bytes())


def read_image(path: Path, mode: str) -> Image.Image:
    """The image as a viewer shows it: upright, and on white where it is transparent."""
    with _opened(path) as stored:
        image = _in_8_bits(ImageOps.exif_transpose(stored), stored.format)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert(mode)


def _in_8_bits(image: Image.Image, format: str | None) -> Image.Image:
    """Scale 16-bit and float pixels to 8 bits, where Pillow's `convert` would clip them."""
    if not image.mode.startswith(("I", "F")):
        return image
    pixels = np.asarray(image)
    low, high = pixels.min(), pixels.max()
    if image.mode == "F":
        white, is_clear = 1, low >= 0 and high <= 1
    else:
        # A camera's 12 bits would look black. Only in a TIFF does the mode "I" mean 32 bits.
        white, is_clear = 65535, high >= 4096 and (image.mode, format) != ("I", "TIFF")
    if not (is_clear or low == high == 0):
        raise ValueError(
            f"its pixels run from {low:g} to {high:g}, which leaves open what white is. Expected "
            "8 bits, the whole range of 16 bits, or floats from 0 to 1"
        )
    return Image.fromarray((pixels * (255 / white)).round().astype(np.uint8))


def image_processor_of(processor: Any) -> Any:
    processor = getattr(processor, "image_processor", processor)
    if not hasattr(processor, "preprocess"):
        raise CommandError(
            "reading images needs the model's preprocessor_config.json, which is missing."
        )
    return processor


def image_inputs(paths: Sequence[Path], model: Any, processor: Any) -> dict[str, Tensor]:
    """One batch of keyword arguments for the model."""
    mode = "L" if getattr(model.config, "num_channels", 3) == 1 else "RGB"
    arrays = [np.atleast_3d(np.array(read_image(path, mode))) for path in paths]
    with failing_with(f"cannot make a batch of the images from {paths[0]} on"):
        inputs = processor(arrays, input_data_format="channels_last", return_tensors="pt")
    return dict(inputs.to(model.dtype))
