"""Find the BatchNorm after a layer, and keep its statistics true when the layer changes."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.products import Product

_STATISTICS = ("running_mean", "running_var")


class NormFinder:
    """Pairs a layer with a norm if each of the two has to do with the other alone."""

    def __init__(self, model: nn.Module) -> None:
        self._norms = [
            module
            for module in model.modules()
            if all(isinstance(module._buffers.get(name), Tensor) for name in _STATISTICS)
        ]
        self._makers: Any = WeakIdKeyDictionary()  # of the layers' outputs
        self._takers: dict[Slot, set[nn.Module | None]] = defaultdict(set)
        self._feeders: dict[nn.Module, set[Slot | None]] = defaultdict(set)
        self._unclaimed: Counter[Slot] = Counter()
        self._is_in_norm = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for norm in self._norms:
                hooks.enter_context(norm.register_forward_pre_hook(self._enter))
                hooks.enter_context(norm.register_forward_hook(self._leave))
            yield

    def note_output(self, product: Product, output: Any) -> None:
        slot = product.slot
        self._unclaimed[slot] += 1
        # Only with its weight's rank does an output have the layer's outputs second, as channels.
        if not product.is_read and slot.name == "weight" and output.dim() == len(slot.layout.shape):
            self._makers[output] = slot

    def note_use(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self._norms and not self._is_in_norm else ():
            if tensor in self._makers:
                self._takers[self._makers[tensor]].add(None)

    def norm_after(self, slot: Slot) -> nn.Module | None:
        if self._unclaimed[slot] or len(self._takers[slot]) != 1:
            return None
        (norm,) = self._takers[slot]
        return norm if norm is not None and self._feeders[norm] == {slot} else None

    def _enter(self, norm: nn.Module, args: tuple[Any, ...]) -> None:
        self._is_in_norm = True
        slot = self._makers.get(args[0]) if args and isinstance(args[0], Tensor) else None
        self._feeders[norm].add(slot)
        if slot is not None:
            self._takers[slot].add(norm)
            self._unclaimed[slot] -= 1

    def _leave(self, norm: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._is_in_norm = False


def gains_of(norm: Any) -> Tensor:
    """How much the norm magnifies an error in each channel."""
    gains: Tensor = (norm.running_var.float() + getattr(norm, "eps", 0)).rsqrt()
    scale = getattr(norm, "weight", None)
    return gains * scale.detach().abs() if isinstance(scale, Tensor) else gains


def moved_statistics(
    norm: Any, old_mean: Tensor, new_mean: Tensor, variance_ratio: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """The norm's buffers, each with what it must hold after its input has changed like this."""
    mean = new_mean + (norm.running_mean - old_mean) * variance_ratio.sqrt()
    return [(norm.running_mean, mean), (norm.running_var, norm.running_var * variance_ratio)]
