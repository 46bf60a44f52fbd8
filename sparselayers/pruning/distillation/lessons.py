"""What a model makes of a batch, and a memory for the teacher's."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.torch_compat import tree_map_only
from sparselayers.pruning.calibration.batches import real_tokens, token_masks
from sparselayers.pruning.distillation.blocks import first_tensor, recording
from sparselayers.pruning.targets import unwrapped

# Question answering chooses among the positions, so that padding is a class and not a row.
_POSITION_LOGITS = ("start_logits", "end_logits")


@dataclass(frozen=True)
class Lesson:
    """All tensors are (rows, features), without padding."""

    outputs: Tensor
    has_logits: bool  # false for a model without a head
    blocks: dict[str, list[Tensor]]
    loss: Tensor | None  # the model's own, on the batch's labels

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.outputs, *itertools.chain(*self.blocks.values())))

    def to(self, device: torch.device | str) -> Lesson:
        blocks = tree_map_only(Tensor, lambda state: state.to(device), self.blocks)
        return Lesson(self.outputs.to(device), self.has_logits, blocks, None)


def run(model: nn.Module, batch: Any, blocks: Sequence[str], *, cast: bool = False) -> Lesson:
    """With `cast`, floating-point inputs take the model's dtype."""
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise TypeError("DataParallel splits the batch, and mixes up the blocks. Use torchrun.")
    inner = unwrapped(model)
    parameter = next(inner.parameters())

    def place(tensor: Tensor) -> Tensor:
        dtype = parameter.dtype if cast and tensor.is_floating_point() else tensor.dtype
        return tensor.to(parameter.device, dtype, copy=cast)

    batch = tree_map_only(Tensor, place, _plain(batch))
    with recording(inner, blocks) as states:
        output = model(**batch) if isinstance(batch, dict) else model(*batch)
    masks = token_masks(inner, batch)
    rows = {name: [_rows(state, masks) for state in calls] for name, calls in states.items()}
    named = output if isinstance(output, Mapping) else {}
    return Lesson(*_main_output(output, masks), rows, named.get("loss"))


def _plain(batch: Any) -> dict[str, Any] | tuple[Any, ...]:
    if isinstance(batch, Mapping):
        return dict(batch)
    if not isinstance(batch, Tensor | tuple | list):
        raise TypeError(
            "expected the batch to be a tensor, a tuple of arguments or a mapping of keyword "
            f"arguments, got {type(batch).__name__}."
        )
    return (batch,) if isinstance(batch, Tensor) else tuple(batch)


def _rows(tensor: Tensor, masks: list[Tensor]) -> Tensor:
    rows = tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.reshape(-1, 1)
    is_real = real_tokens(tensor.shape[:-1], masks)
    return rows if is_real is None or is_real.all() else rows[is_real.to(rows.device)]


def _main_output(output: Any, masks: list[Tensor]) -> tuple[Tensor, bool]:
    named = output if isinstance(output, Mapping) else {}
    if all(key in named for key in _POSITION_LOGITS):
        logits = torch.stack([named[key] for key in _POSITION_LOGITS])
        if masks:
            logits = logits.masked_fill(~masks[0], -torch.inf)
        return logits.flatten(0, 1), True
    if named:
        output = named.get("logits", [value for key, value in named.items() if key != "loss"])
    elif isinstance(output, tuple | list):  # a loss may come first
        output = [part for part in output if not isinstance(part, Tensor) or part.dim()]
    if (main := first_tensor(output)) is None:
        raise TypeError(
            "expected the model to return a floating-point tensor, or a tuple or mapping with "
            f"one, got {type(output).__name__}."
        )
    if main.dim() > 3:  # an image of classes, which come second as for cross_entropy
        main = main.movedim(1, -1)
    return _rows(main, masks), not named or "logits" in named


class LessonCache:
    """Keeps lessons by their batch's contents, on the CPU, until it is full.

    Nothing is evicted: each epoch asks for every batch once, so the first are as good as any.
    """

    def __init__(self, capacity: float) -> None:
        self._free = capacity
        self._lessons: dict[bytes, Lesson] = {}

    def key_of(self, batch: Any) -> bytes | None:
        """None for a batch that cannot be told from others by its contents."""
        if self._free <= 0 and not self._lessons:
            return None
        batch, digest = _plain(batch), hashlib.sha256()
        for leaf in itertools.chain(*batch.items()) if isinstance(batch, dict) else batch:
            if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested:
                digest.update(repr((leaf.dtype, leaf.shape)).encode())
                flat = leaf.detach().cpu().flatten().contiguous()
                digest.update(flat.view(torch.uint8).numpy().data)
            elif isinstance(leaf, bool | int | float | str | None):
                digest.update(repr([leaf]).encode())
            else:
                return None
        return digest.digest()

    def get(self, key: bytes | None) -> Lesson | None:
        return None if key is None else self._lessons.get(key)

    def offer(self, key: bytes | None, lesson: Lesson) -> None:
        if key is not None and lesson.nbytes <= self._free:
            self._free -= lesson.nbytes
            self._lessons[key] = lesson.to("cpu")
