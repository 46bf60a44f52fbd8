"""Record a model's outputs for a batch, and cache the teacher's."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparselayers.core.torch_compat import tree_flatten, tree_map_only
from sparselayers.pruning.calibration.batches import (
    Arguments,
    prepare_call,
    tensors_in,
    token_masks,
)
from sparselayers.pruning.fidelity.outputs import Output, first_tensor, read_outputs, real_rows
from sparselayers.pruning.selection.targets import unwrapped

Lesson = LessonCache = SimpleNamespace  # what pickles of version 0.1.0 name as the cache


class ModelOutputs(NamedTuple):
    """All tensors are (rows, features), without padding."""

    outputs: dict[str, Output]
    blocks: dict[str, list[Tensor]]
    loss: Tensor | None  # the model's own, on the batch's labels


def record(
    model: nn.Module, arguments: Arguments, blocks: Sequence[str], kind: str | None, *, cast: bool
) -> ModelOutputs:
    """With `cast`, floating-point inputs take the model's dtype."""
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise TypeError("DataParallel splits the batch, and mixes up the blocks. Use torchrun.")
    masks = token_masks(model, arguments)
    states: dict[str, list[Tensor]] = {}

    def keep(name: str, block: nn.Module, inputs: Any, output: Any) -> None:
        if (state := first_tensor(output)) is not None:
            # The next layer may overwrite it, as ReLU(inplace=True) does.
            states.setdefault(name, []).append(state.clone())

    with ExitStack() as hooks:
        for name in blocks:
            block = unwrapped(model).get_submodule(name)
            hooks.enter_context(block.register_forward_hook(functools.partial(keep, name)))
        output = prepare_call(model, arguments, cast=cast)()
    rows = {name: [real_rows(state, masks) for state in calls] for name, calls in states.items()}
    loss = output.get("loss") if isinstance(output, Mapping) else None
    return ModelOutputs(read_outputs(model, output, masks, kind), rows, loss)


class OutputCache:
    """Keeps outputs by their batch's contents, on the CPU, until it is full.

    Nothing is evicted: each epoch asks for every batch once, so the first are as good as any.
    """

    def __init__(self, capacity: float) -> None:
        self.capacity = self._free = capacity
        self._outputs: dict[bytes, ModelOutputs] = {}

    def key_of(self, arguments: Arguments) -> bytes | None:
        """None for a batch that cannot be told from others by its contents."""
        if not self.capacity:
            return None
        leaves: list[Any]
        leaves, structure = tree_flatten(arguments)
        digest = hashlib.sha256(repr(structure).encode())
        for leaf in leaves:
            if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested:
                digest.update(repr((leaf.dtype, leaf.shape)).encode())
                flat = leaf.detach().cpu().flatten().contiguous()
                digest.update(flat.view(torch.uint8).numpy().data)
            elif isinstance(leaf, bool | int | float | str | None):
                digest.update(repr([leaf]).encode())
            else:
                return None
        return digest.digest()

    def get(self, key: bytes | None) -> ModelOutputs | None:
        return None if key is None else self._outputs.get(key)

    def put(self, key: bytes | None, outputs: ModelOutputs) -> None:
        outputs = outputs._replace(loss=None)
        size = sum(tensor.nbytes for tensor in tensors_in(outputs))
        if key is not None and size <= self._free:
            self._free -= size
            self._outputs[key] = tree_map_only(Tensor, Tensor.cpu, outputs)
