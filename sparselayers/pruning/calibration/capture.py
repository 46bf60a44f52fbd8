"""Capture the input of each product with a weight, whether its layer or a parent computes it.

A parent may first rearrange the weight, so each such operation is recorded. When the result is
multiplied, they are replayed on the entries' indices, which shows the feature that each one meets.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparselayers.core.torch_compat import tree_map_only
from sparselayers.nn.conversion.change import opened
from sparselayers.nn.lazy_weight import MATMULS, LazyWeight
from sparselayers.nn.module import observe
from sparselayers.nn.slot import Slot
from sparselayers.pruning.batches import setting, tensors_in
from sparselayers.pruning.calibration.products import FACTORS, Factors, Product

_ATTENTION = inspect.signature(F.multi_head_attention_forward)
Before = Callable[[Product], object]  # called before a product is computed, where that is possible
After = Callable[[Product, Any], object]  # called with its output
_CASTS = "to type type_as float double half bfloat16 cpu cuda contiguous clone detach data"
_MOVES = (
    "t T mT transpose swapaxes permute movedim view reshape flatten unflatten squeeze unsqueeze "
    "expand cat concat concatenate stack hstack vstack chunk split unbind narrow select "
    "index_select __getitem__"
)
CASTS, MOVES = frozenset(_CASTS.split()), frozenset(_MOVES.split())


@contextlib.contextmanager
def capture_products(
    slots: Sequence[Slot] = (), before: Before = lambda _: None, after: After = lambda *_: None
) -> Iterator[None]:
    """Report each product of `slots`. torch's Transformer fast path is off meanwhile."""
    with contextlib.ExitStack() as stack:
        mode = InputCaptureMode(slots, before, after)
        for module in dict.fromkeys(slot.module for slot in slots):
            stack.enter_context(module.register_forward_pre_hook(mode.enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(mode.leave))
        for slot in slots:  # a dense weight's other holders are captured by the mode
            for other in slot.holders()[1:]:
                if other.name == "weight" and other.kind is slot.kind:
                    enter = functools.partial(mode.enter_tied, slot)
                    stack.enter_context(other.module.register_forward_pre_hook(enter))
            # A module's one `weight` gets the module's input. Only the layer knows what others get.
            if slot.name != "weight" or slot.kind.packs_each_part:
                stack.enter_context(opened(slot.module))
                stack.callback(observe(slot, functools.partial(mode.observe, slot)))
        with mode:
            yield


class InputCaptureMode(TorchFunctionMode):
    """Records a layer's own calls by module hooks, and a parent's products as a torch mode."""

    def __init__(self, slots: Sequence[Slot], before: Before, after: After) -> None:
        super().__init__()
        self._slots, self._views = set(slots), WeightViews(slots)
        self._before, self._after = before, after
        self._running: dict[nn.Module, Product | None] = {}
        self._is_reading = False
        # Only its call of torch's function shows what a subclass multiplies the weight by.
        self._subclasses = {s.module: s for s in slots if s.kind.has_own_forward(type(s.module))}
        self._functions = {slot.kind.function for slot in self._subclasses.values()}

    def enter(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer in self._subclasses:
            return self._views.note_weight(self._subclasses[layer])  # a mask makes it anew
        self._running[layer] = None
        if Slot(layer) in self._slots and not Slot(layer).kind.packs_each_part:
            self._running[layer] = product = Product(Slot(layer), (*args, *kwargs.values())[0])
            self._before(product)

    def enter_tied(self, slot: Slot, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if args and len(slot.layout.shape) == 2:
            self._before(Product(slot, args[0], is_read=True))

    def leave(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if (product := self._running.pop(layer, None)) is not None:
            self._after(product, output)

    def observe(self, slot: Slot, input: Tensor | None, output: Tensor, part: int | None) -> Tensor:
        if input is not None and not self._is_reading:
            self._before(product := Product(slot, input, part))
            self._after(product, output)
        return output

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if not self._slots:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            return self._attend(_ATTENTION.bind(*args, **kwargs).arguments)
        may_be_own = self._subclasses and (name in MATMULS or func in self._functions)
        if may_be_own and (product := self._own_product(func, *args, **kwargs)):
            self._before(product)
            self._after(product, output := func(*args, **kwargs))
            return output
        if name in FACTORS:
            return self._compute(FACTORS[name](*args, **kwargs), lambda: func(*args, **kwargs))
        result = func(*args, **kwargs)
        if name in MOVES or name in CASTS:
            self._views.note(name, func, args, kwargs, result)
        return result

    def _own_product(
        self, func: Any, input: Any, weight: Any = None, bias: Any = None, *rest: Any, **named: Any
    ) -> Product | None:
        """A subclass's product, if it is that of its stock module. Any other counts as a read."""
        is_flipped = func.__name__ in MATMULS
        for module, slot in self._subclasses.items():
            is_own = (is_flipped or func is slot.kind.function) and bias is module.bias
            if is_own and _is_weight(weight, slot, is_flipped):
                return Product(slot, input) if slot.kind.are_own(module, *rest, **named) else None
        return None

    def _is_read(self, weight: Any) -> bool:
        view = self._views.of(weight)
        return view is not None and any(slot.module not in self._running for slot in view.slots)

    def _compute(self, factors: Iterable[Factors], compute: Callable[[], Any]) -> Any:
        read = (each for each in factors if self._is_read(each.weight))
        products = [product for each in read for product in self._views.products(each)]
        for product in products:
            self._before(product)
        with setting(self, "_is_reading", bool(products)):
            output = compute()
        for product in products:
            self._after(product, output)
        return output

    def _attend(self, given: dict[str, Any]) -> Any:
        """A mode does not see inside this function, so its four products are spelt out."""
        if given.get("use_separate_proj_weight"):
            weights = [given[f"{letter}_proj_weight"] for letter in "qkv"]
        else:
            joined = given["in_proj_weight"]
            weights = joined.chunk(3) if self._is_read(joined) else [None] * 3
            self._views.note("chunk", torch.chunk, (joined, 3), {}, weights)
        inputs = [given[name] for name in ("query", "key", "value")]
        factors = [Factors(*pair, _batch_first) for pair in zip(inputs, weights, strict=True)]
        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        if not self._is_read(weight):
            return self._compute(factors, lambda: F.multi_head_attention_forward(**given))
        # Attention keeps the joined heads to itself, unless its projection is the identity.
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        given |= {"out_proj_weight": identity, "out_proj_bias": None}
        heads, scores = self._compute(factors, lambda: F.multi_head_attention_forward(**given))
        last = [Factors(heads, weight, _batch_first)]
        return self._compute(last, lambda: F.linear(heads, weight, bias)), scores


def _is_weight(tensor: Any, slot: Slot, is_flipped: bool) -> bool:
    if isinstance(tensor, LazyWeight):
        return tensor._dense is None and (tensor._slot, tensor._is_flipped) == (slot, is_flipped)
    own = None if slot.converted or tensor is None else slot.module.weight
    if own is None or not is_flipped:
        return own is not None and tensor is own
    return tensor._base is own and own.dim() == 2 and tensor.is_set_to(own.t())


def _batch_first(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return input.transpose(0, 1) if input.dim() == 3 else input, weight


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
            self.note_weight(slot)

    def note_weight(self, slot: Slot) -> None:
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
        if isinstance(tensor, LazyWeight) and tensor._dense is None and not tensor._is_flipped:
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
