"""Track views and copies of a weight, for a parent that uses it without calling its layer.

Each operation that only rearranges the weight is recorded. When the result is multiplied, the
operations are replayed on the entries' indices, which shows the input feature that each one meets.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparselayers.core.torch_compat import tree_map_only
from sparselayers.nn.lazy_weight import LazyWeight
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.batches import tensors_in
from sparselayers.pruning.calibration.products import Factors, Product

_CASTS = "to type type_as float double half bfloat16 cpu cuda contiguous clone detach data"
_MOVES = (
    "t T mT transpose swapaxes permute movedim view reshape flatten unflatten squeeze unsqueeze "
    "expand cat concat concatenate stack hstack vstack chunk split unbind narrow select "
    "index_select __getitem__"
)
CASTS, MOVES = frozenset(_CASTS.split()), frozenset(_MOVES.split())


class _View(NamedTuple):
    slots: set[Slot]
    indices: Callable[[], Tensor]  # in the tensor's shape; -1 where an entry is of no weight


class WeightViews:
    """Knows which tensors are made of the weights of `slots`."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._known: MutableMapping[Tensor, _View] = WeakIdKeyDictionary()
        self._first: dict[Slot, int] = {}  # the index of each weight's first entry
        count = 0
        for slot in slots:
            self._first[slot], count = count, count + math.prod(slot.layout.shape)
            if not slot.is_sparse:
                self._known[getattr(slot.module, slot.name)] = self._of_weight(slot)

    def note(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Remember a call of one of CASTS or MOVES."""
        moved = tensors_in(args[0] if args else list(kwargs.values())[:1])
        views = {id(each): view for each in moved if (view := self.of(each))}
        if not views or (name == "view" and result.dtype != moved[0].dtype):
            return
        if name in CASTS:
            if isinstance(result, Tensor):
                self._known[result] = views[id(moved[0])]
            return

        def as_indices(tensor: Tensor) -> Tensor:
            if id(tensor) in views:
                return views[id(tensor)].indices()
            is_moved = any(tensor is each for each in moved)
            return torch.full(tensor.shape, -1, device=tensor.device) if is_moved else tensor

        def replay(index: int) -> Tensor:
            same_args, same_kwargs = tree_map_only(Tensor, as_indices, (args, kwargs))
            if name == "view":  # the indices need not lie in memory as the weight does
                return same_args[0].reshape(shapes[index])
            return tensors_in(func(*same_args, **same_kwargs))[index]

        slots = {slot for view in views.values() for slot in view.slots}
        shapes = [each.shape for each in tensors_in(result)]
        for index, each in enumerate(tensors_in(result)):
            if not any(each is one for one in moved):
                self._known[each] = _View(slots, functools.partial(replay, index))

    def products(self, factors: Factors) -> Iterator[Product]:
        view = self.of(factors.weight)
        if view is None or self.of(factors.input) is not None:
            return
        input, indices = factors.arrange(factors.input, view.indices())
        if indices.dim() < 2 or not indices.numel():
            return
        matrices = indices.reshape(-1, *indices.shape[-2:])
        for slot in sorted(view.slots, key=self._first.__getitem__):
            own = matrices - self._first[slot]
            if len(own) == 1 or bool((own == own[:1]).all()):
                yield from _products_of(slot, input, own[0])
            elif input.dim() == indices.dim() == 3 and len(input) == len(own):
                yield from _grouped_products_of(slot, input, own)

    def of(self, tensor: Any) -> _View | None:
        if not isinstance(tensor, Tensor):
            return None
        if isinstance(tensor, LazyWeight) and tensor._dense is None:
            return self._of_weight(tensor._slot) if tensor._slot in self._first else None
        return self._known.get(tensor)

    def _of_weight(self, slot: Slot) -> _View:
        layout, device = slot.layout, slot.parameter.device
        ends = self._first[slot], self._first[slot] + math.prod(layout.shape)
        return _View({slot}, lambda: layout.as_stock(torch.arange(*ends, device=device)))


def _grouped_products_of(slot: Slot, inputs: Tensor, indices: Tensor) -> Iterator[Product]:
    (rows, cols), parts = slot.layout.matrix_shape, slot.layout.parts
    if indices.equal(torch.arange(rows * cols, device=indices.device).view(parts, -1, cols)):
        yield Product(slot, inputs, is_read=True, is_grouped=True)
        return
    for input, matrix in zip(inputs, indices, strict=True):
        yield from _products_of(slot, input, matrix)


def _products_of(slot: Slot, input: Tensor, indices: Tensor) -> Iterator[Product]:
    """Express `input` times this (out, in) matrix of entries as products of the slot's own."""
    (rows, cols), parts = slot.layout.matrix_shape, slot.layout.parts
    is_own = (indices >= 0) & (indices < rows * cols)
    outputs, features = is_own.any(1).nonzero()[:, 0], is_own.any(0).nonzero()[:, 0]
    if not len(outputs) or int(is_own.count_nonzero()) != len(outputs) * len(features):
        return
    # The entries that the first and the last output take from each feature.
    edges = indices[outputs[[0, -1]]][:, features]
    row, col = edges // cols, edges % cols
    is_plain = torch.equal(col[0], col[1]) and bool((row == row[:, :1]).all())
    if not is_plain and not (parts == 1 and torch.equal(row[0], row[1])):
        return
    places, width = (col[0], cols) if is_plain else (row[0], rows)
    if not (input.shape[-1] == width and torch.equal(places, features) and len(places) == width):
        blank = input.new_zeros(*input.shape[:-1], width)
        input = blank.index_add_(-1, places, input.index_select(-1, features))
    reached = (indices[outputs, features[0]] // (rows // parts * cols)).unique().tolist()
    for part in [None] if len(reached) == parts else reached:
        yield Product(slot, input, part, is_read=True, is_transposed=not is_plain)
