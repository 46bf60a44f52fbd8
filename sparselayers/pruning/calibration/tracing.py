"""Trace the data flow of a forward pass.

A step is one call of a unit (see blocks.py). The code between steps is never skipped, so the trace
records which step's outputs that code reads, and until when.
"""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparselayers.core.torch_compat import base_of, call_with_hooks, tree_leaves, version_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.batches import setting, tensors_in
from sparselayers.pruning.calibration.products import Product

Source = tuple[int, int]  # a step, and a leaf of its output
_STATISTICS = ("running_mean", "running_var")
# These turn a tensor into Python values, on which control flow may depend.
_TO_PYTHON = frozenset(
    ["item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"]
)


class Tag(NamedTuple):
    sources: frozenset[Source] = frozenset()  # the outputs of steps that it was computed from
    depth: int = 0  # the longest chain of products with a weight that led to it
    is_routed: bool = False  # whether the data decided which rows it has


class Tracer(TorchFunctionMode):
    """Tags each tensor that comes from the data. `on_use` gets the operands of every operation."""

    def __init__(self, takes_fingerprints: bool, on_use: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self.steps: list[nn.Module] = []
        self.last_use: dict[Source, int] = {}  # the last step that needs it
        self.slots: dict[int, list[Slot]] = defaultdict(list)  # used in a step, or just before it
        # Of the layers' inputs within each step, and then of its output.
        self.fingerprints: dict[int, list[Tensor]] = defaultdict(list)
        self.is_in_step = self.is_paused = False
        self._takes_fingerprints, self._on_use = takes_fingerprints, on_use
        self._tags: MutableMapping[Tensor, Tag] = WeakIdKeyDictionary()

    def tag_of(self, tensor: Tensor) -> Tag:
        return self._tags.get(tensor, Tag())

    def note_input(self, slot: Slot, input: Tensor) -> None:
        self._use([input])
        self.slots[len(self.steps)].append(slot)
        self._take_fingerprint(input)

    def note_output(self, product: Product, output: Any) -> None:
        depth = self.tag_of(product.input).depth + 1
        for tensor in tensors_in(output):
            tag = self.tag_of(tensor)
            self._tags[tensor] = tag._replace(depth=max(tag.depth, depth))

    def step(self, unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        self._use(given)
        for tensor in given:
            self._tags[tensor] = self.tag_of(tensor)
        is_routed = any(self.tag_of(tensor).is_routed for tensor in given)
        index_of = watch_arguments(given)
        with setting(self, "is_in_step", True):
            output = call_with_hooks(unit, *args, **kwargs)
            self._take_fingerprint(output)
        for index, leaf in enumerate(tree_leaves(output)):
            if isinstance(leaf, Tensor) and index_of(leaf) is None:
                is_choice = self.tag_of(leaf).is_routed and not leaf.is_floating_point()
                source = frozenset([(len(self.steps), index)])
                self._tags[leaf] = Tag(source, 0, is_routed or is_choice)
        self.steps.append(unit)
        return output

    def _use(self, tensors: Iterable[Tensor], until: int = 0) -> None:
        for tensor in tensors:
            for source in self.tag_of(tensor).sources:
                self.last_use[source] = max(self.last_use.get(source, 0), len(self.steps), until)

    def _take_fingerprint(self, tensors: Any) -> None:
        if self._takes_fingerprints and self.is_in_step:
            with setting(self, "is_paused", True):
                self.fingerprints[len(self.steps)].append(fingerprint(tensors))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        made = tensors_in(args[0] if name == "__setitem__" else result)
        if self.is_paused or not (made or name in _TO_PYTHON):
            return result
        given = tensors_in((args, kwargs))
        self._on_use(given)
        tagged = [tensor for tensor in given if tensor in self._tags]
        if not tagged:
            return result
        tags = [self._tags[tensor] for tensor in tagged]
        sources = frozenset().union(*(tag.sources for tag in tags if not self.is_in_step))
        depth, is_routed = max(tag.depth for tag in tags), any(tag.is_routed for tag in tags)
        has_floats = any(tensor.is_floating_point() for tensor in tagged)
        has_choice = has_floats and not all(tensor.is_floating_point() for tensor in made)
        if self.is_in_step:
            self._use(tagged)
        elif name in _TO_PYTHON or has_choice:  # control flow may depend on the true values
            self._use(tagged, sys.maxsize)
        written = [base_of(tensor) for tensor in made if given and tensor is given[0]]
        for tensor in (*made, *(base for base in written if base is not None)):
            is_choice = has_floats and not tensor.is_floating_point()
            own = self.tag_of(tensor).sources
            self._tags[tensor] = Tag(own | sources, depth, is_routed or is_choice)
        return result


def watch_arguments(given: list[Tensor]) -> Callable[[Tensor], int | None]:
    """A function that gives an output's index in `given`, if the call returned it unchanged."""
    versions = [version(tensor) for tensor in given]

    def place_of(leaf: Tensor) -> int | None:
        place = next((place for place, tensor in enumerate(given) if tensor is leaf), None)
        return place if place is not None and versions[place] == version(leaf) else None

    return place_of


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version_of(tensor)


def fingerprint(output: Any) -> Tensor:
    """A few sums that tell whether two outputs are equal."""
    sums = [torch.zeros(2)]
    for tensor in tensors_in(output):
        if tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested:
            sizes = tensor.float().abs().nan_to_num_(0, 0, 0).clamp_(max=1e20).reshape(-1)
            sums.append(torch.stack([sizes.sum(), sizes[::3].sum()]).cpu())
    return torch.cat(sums)


class NormFinder:
    """Finds the BatchNorm that alone reads a layer's output, and reads nothing else."""

    def __init__(self, model: nn.Module, hooks: contextlib.ExitStack) -> None:
        self._producers: Any = WeakIdKeyDictionary()  # of the layers' outputs
        self._consumers: dict[Slot, set[nn.Module | None]] = defaultdict(set)
        self._sources: dict[nn.Module, set[Slot | None]] = defaultdict(set)
        self._unclaimed: Counter[Slot] = Counter()
        self._is_in_norm = False
        for module in model.modules():
            if all(isinstance(module._buffers.get(name), Tensor) for name in _STATISTICS):
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._leave))

    def note_output(self, product: Product, output: Any) -> None:
        slot = product.slot
        self._unclaimed[slot] += 1
        # Only with its weight's rank does an output have the layer's outputs second, as channels.
        if not product.is_read and slot.name == "weight" and output.dim() == len(slot.layout.shape):
            self._producers[output] = slot

    def note_use(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not self._is_in_norm and tensor in self._producers:
                self._consumers[self._producers[tensor]].add(None)

    def norm_after(self, slot: Slot) -> nn.Module | None:
        if self._unclaimed[slot] or len(self._consumers[slot]) != 1:
            return None
        (norm,) = self._consumers[slot]
        return norm if norm is not None and self._sources[norm] == {slot} else None

    def _enter(self, norm: nn.Module, args: tuple[Any, ...]) -> None:
        self._is_in_norm = True
        slot = self._producers.get(args[0]) if args and isinstance(args[0], Tensor) else None
        self._sources[norm].add(slot)
        if slot is not None:
            self._consumers[slot].add(norm)
            self._unclaimed[slot] -= 1

    def _leave(self, norm: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._is_in_norm = False
