"""Watch where the data flows in one forward pass.

A step is a call of a unit. The code between steps is glue, which every later pass runs again.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparselayers.core.torch_compat import base_of, call_with_hooks, tree_leaves, version_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.batches import tensors_in

Source = tuple[int, int]  # a step, and a leaf of its output
_EXITS = frozenset(
    ["item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"]
)


class Tag(NamedTuple):
    sources: frozenset[Source] = frozenset()  # what glue made the tensor from
    depth: int = 0  # how many products with a weight lie behind it, one after another
    is_routed: bool = False  # whether the data decided which rows it has


@dataclass
class Trace:
    steps: list[nn.Module] = field(default_factory=list)
    last_use: dict[Source, int] = field(default_factory=dict)  # the last step that needs it
    prints: list[Tensor] = field(default_factory=list)  # of each step's output, if asked for
    inputs: dict[int, list[tuple[Slot, Tensor]]] = field(default_factory=dict)  # likewise, by step


class Flow(TorchFunctionMode):
    """Tags each tensor that comes from the data. `on_use` gets the operands of every operation."""

    def __init__(self, keeps_prints: bool, on_use: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self.trace, self.is_in_step = Trace(), False
        self._keeps_prints, self._on_use = keeps_prints, on_use
        self._tags: Any = WeakIdKeyDictionary()
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def tag_of(self, tensor: Tensor) -> Tag:
        tag: Tag = self._tags.get(tensor, Tag())
        return tag

    def deepen(self, output: Any, input: Tensor) -> None:
        """Note that `output` is the product of a weight and `input`."""
        depth = self.tag_of(input).depth + 1
        for tensor in tensors_in(output):
            tag = self.tag_of(tensor)
            self._tags[tensor] = tag._replace(depth=max(tag.depth, depth))

    def use(self, tensors: Iterable[Tensor], until: int | None = None) -> None:
        until, last_use = len(self.trace.steps) if until is None else until, self.trace.last_use
        for tensor in tensors:
            for source in self.tag_of(tensor).sources:
                last_use[source] = max(last_use.get(source, 0), until)

    def note_input(self, slot: Slot, input: Tensor) -> None:
        self.use([input])
        if self._keeps_prints and self.is_in_step:
            with self.paused():
                heard = self.trace.inputs.setdefault(len(self.trace.steps), [])
                heard.append((slot, print_of(input)))

    def pass_over(self, count: int) -> int:
        return 0

    def step(self, unit: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = tensors_in((args, kwargs))
        self.use(given)
        for tensor in given:
            self._tags[tensor] = self.tag_of(tensor)
        is_routed = any(self.tag_of(tensor).is_routed for tensor in given)
        handed_on, self.is_in_step = watch_arguments(given), True
        output = call_with_hooks(unit, *args, **kwargs)
        self.is_in_step = False
        for index, leaf in enumerate(tree_leaves(output)):
            if isinstance(leaf, Tensor) and handed_on(leaf) is None:
                source = frozenset([(len(self.trace.steps), index)])
                is_choice = self.tag_of(leaf).is_routed and not leaf.is_floating_point()
                self._tags[leaf] = Tag(source, 0, is_routed or is_choice)
        self.trace.steps.append(unit)
        if self._keeps_prints:
            with self.paused():
                self.trace.prints.append(print_of(output))
        return output

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        made = tensors_in(args[0] if name == "__setitem__" else result)
        if self._is_paused or not (made or name in _EXITS):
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
            self.use(tagged)
        elif name in _EXITS or has_choice:  # glue may decide by it, so it needs the true values
            self.use(tagged, sys.maxsize)
        written = [base_of(tensor) for tensor in made if given and tensor is given[0]]
        for tensor in (*made, *(base for base in written if base is not None)):
            is_choice = has_floats and not tensor.is_floating_point()
            own = self.tag_of(tensor).sources
            self._tags[tensor] = Tag(own | sources, depth, is_routed or is_choice)
        return result


def watch_arguments(given: list[Tensor]) -> Callable[[Tensor], int | None]:
    """A function that tells which of the tensors a call has returned as it was, if any."""
    versions = [_version(tensor) for tensor in given]

    def place_of(leaf: Tensor) -> int | None:
        place = next((place for place, tensor in enumerate(given) if tensor is leaf), None)
        return place if place is not None and versions[place] == _version(leaf) else None

    return place_of


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version_of(tensor)


def print_of(output: Any) -> Tensor:
    """A few sums by which to recognise an output."""
    sums = [torch.zeros(2)]
    for tensor in tensors_in(output):
        if tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested:
            sizes = tensor.float().abs().nan_to_num_(0, 0, 0).clamp_(max=1e20).reshape(-1)
            sums.append(torch.stack([sizes.sum(), sizes[::3].sum()]).cpu())
    return torch.cat(sums)
