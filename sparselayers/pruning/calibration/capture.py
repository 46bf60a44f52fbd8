"""Capture the input of each product with a weight, whether its layer or a parent computes it."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sparselayers.nn.conversion.change import opened
from sparselayers.nn.module import observe
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.batches import setting
from sparselayers.pruning.calibration.products import FACTORS, Factors, Product
from sparselayers.pruning.calibration.weight_views import CASTS, MOVES, WeightViews

_ATTENTION = inspect.signature(F.multi_head_attention_forward)
Before = Callable[[Product], object]  # called before a product is computed, where that is possible
After = Callable[[Product, Any], object]  # called with its output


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
            if slot.name != "weight":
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

    def enter(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running[layer] = None
        if Slot(layer) in self._slots:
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
        if name in FACTORS:
            return self._compute(FACTORS[name](*args, **kwargs), lambda: func(*args, **kwargs))
        result = func(*args, **kwargs)
        if name in MOVES or name in CASTS:
            self._views.note(name, func, args, kwargs, result)
        return result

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


def _batch_first(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return input.transpose(0, 1) if input.dim() == 3 else input, weight
