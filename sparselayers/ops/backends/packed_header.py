"""The numbers at the head of a packed int8 matrix, which a device is asked for only once."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparselayers.core.device.reuse import reused
from sparselayers.core.torch_compat import assert_async, holds_data, version_of

_NUMBERS = 5
# By storage and place in it: the tensor's version when it was read, and what it held.
_known = WeakIdKeyDictionary()
_CHANGED = "the packed int8 weight was changed in place. Load or quantise the model again."


def header_numbers(packed: Tensor) -> list[int]:
    if packed.is_cpu or not holds_data(packed):
        return _on_device(packed).tolist()
    version, known = _entries(packed).get(packed.storage_offset(), (None, None))
    if known is None or version != _version(packed):
        return remember_header(packed)
    numbers: list[int] = known
    reused(packed, "header", lambda: _assert_holds(packed, numbers))
    return numbers


def remember_header(packed: Tensor, original: Tensor | None = None) -> list[int]:
    """Read it ahead of a CUDA graph, or take it from the `original` that `packed` is a copy of."""
    numbers = _on_device(packed).tolist() if original is None else header_numbers(original)
    _entries(packed)[packed.storage_offset()] = _version(packed), numbers
    return numbers


def _assert_holds(packed: Tensor, numbers: list[int]) -> None:
    """A write through `.data` leaves the version as it was."""
    pairs = zip(_on_device(packed), numbers, strict=True)
    assert_async(torch.stack([found == number for found, number in pairs]).all(), _CHANGED)


def _on_device(packed: Tensor) -> Tensor:
    return packed[: 8 * _NUMBERS].clone().view(torch.int64)


def _entries(packed: Tensor) -> dict[object, tuple[int | None, list[int]]]:
    entries: dict[object, tuple[int | None, list[int]]]
    entries = _known.setdefault(packed.untyped_storage(), {})
    return entries


def _version(packed: Tensor) -> int | None:
    return None if packed.is_inference() else version_of(packed)
