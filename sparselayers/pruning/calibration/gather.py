"""Run the batches as far as one block, and sum up what its layers receive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.batches import call_model, real_rows, token_masks
from sparselayers.pruning.calibration.listening import listening
from sparselayers.pruning.calibration.shortcut import Shortcut
from sparselayers.pruning.moments import Moments


class _SeenEnough(BaseException):
    """Ends a forward pass. It is no Exception, so that a model's own handlers let it through."""


class Gatherer:
    _receive: Callable[[Slot, Tensor], object]  # set during a forward pass

    def __init__(
        self, model: nn.Module, batches: Sequence[Any], calls: Sequence[Counter[Slot]]
    ) -> None:
        self._model, self._batches, self._calls = model, batches, calls
        self._shortcut = Shortcut()
        self._awaited: Counter[Slot] = Counter()

    def gather(self, moments: Mapping[Slot, Moments], stack: Sequence[nn.Module]) -> None:
        """Add each layer's inputs to its moments. `stack` ends in the block that holds them."""
        layers = list(moments)
        numbers = [n for n, calls in enumerate(self._calls) if any(map(calls.get, layers))]
        masks: list[Tensor] = []

        def add(layer: Slot, input: Tensor) -> None:
            for rows in real_rows(layer, input, masks):
                moments[layer].add(rows.flatten(0, 1))

        with listening(self._model, layers, self._hear):
            old, new = self._shortcut, Shortcut(stack[:-1])
            if not (old.leads_into(stack, numbers) and self._is_faithful(numbers[0], layers)):
                old = Shortcut()
            self._shortcut = new
            for number in numbers:
                masks = token_masks(self._model, self._batches[number])
                with old.taken(number), new.recording(number, stack[-1]):
                    self._run(number, layers, add)
                old.forget(number)

    def _is_faithful(self, number: int, layers: list[Slot]) -> bool:
        """Whether the layers get the very same inputs by the shortcut as by the long way."""
        long: list[Tensor] = []
        short: list[Tensor] = []
        self._run(number, layers, lambda _, input: long.append(input.clone()))
        try:
            with self._shortcut.taken(number):
                self._run(number, layers, lambda _, input: short.append(input.clone()))
            return len(long) == len(short) and all(map(torch.equal, long, short))
        except Exception:  # the model needs more of the skipped blocks than the last one's output
            return False

    def _run(
        self, number: int, layers: list[Slot], receive: Callable[[Slot, Tensor], object]
    ) -> None:
        self._awaited = Counter({layer: self._calls[number][layer] for layer in layers})
        self._receive = receive
        try:
            call_model(self._model, self._batches[number])
        except _SeenEnough:
            pass
        finally:
            del self._receive  # it holds the block's Hessians

    def _hear(self, layer: Slot, input: Tensor) -> None:
        self._receive(layer, input)
        self._awaited[layer] -= 1
        if max(self._awaited.values()) <= 0:
            raise _SeenEnough
