"""Hear the input of every product with a layer's weight, whoever computes it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sparselayers.nn.change import opened
from sparselayers.nn.lazy_weight import LazyWeight
from sparselayers.nn.module import observe
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.batches import evaluating

Listener = Callable[[Slot, Tensor], None]
_OUT_WEIGHT = 11  # where torch's attention hands over out_proj's weight; the bias follows


@contextlib.contextmanager
def listening(model: nn.Module, slots: Sequence[Slot], listener: Listener) -> Iterator[None]:
    """Put the model in eval mode without gradients, and report the inputs of `slots`."""

    def hear(slot: Slot, input: Tensor | None, output: Tensor, part: int | None) -> Tensor:
        if input is not None:
            listener(slot, input)
        return output

    with evaluating(model), contextlib.ExitStack() as stack:
        # A module's one `weight` gets the module's input. Only the layer knows what others get.
        layers = [slot.module for slot in slots if slot.name == "weight"]
        for slot in slots:
            if slot.name != "weight":
                stack.enter_context(opened(slot.module))
                stack.callback(observe(slot, functools.partial(hear, slot)))
        products = _Products(layers, lambda layer, input: listener(Slot(layer), input))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(products.enter, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(products.leave, always_call=True))
        stack.enter_context(products)
        yield


class _Products(TorchFunctionMode):
    """Hears parents that use a layer's weight without calling it, and the layers' own hooks.

    While any mode is active, torch's Transformer modules keep off their fused paths.
    """

    def __init__(self, layers: Sequence[nn.Module], listener: Callable[..., None]) -> None:
        super().__init__()
        self._listener = listener
        self._sparse = {layer for layer in layers if Slot(layer).is_sparse}
        self._by_weight = {layer.weight: layer for layer in layers if layer not in self._sparse}
        self._running: nn.Module | None = None

    def enter(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running = layer
        self._listener(layer, (*args, *kwargs.values())[0])

    def leave(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._running = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            layer = self._owner(args[1] if len(args) > 1 else kwargs["weight"])
            if layer is not None and layer is not self._running:
                self._listener(layer, args[0] if args else kwargs["input"])
        elif func is F.multi_head_attention_forward:
            layer = self._owner(args[_OUT_WEIGHT])
            if layer is not None:
                return self._attend(functools.partial(func, **kwargs), args, layer)
        return func(*args, **kwargs)

    def _attend(self, attention: Callable[..., Any], args: Any, out_proj: nn.Module) -> Any:
        """Attention keeps the joined heads to itself, unless its projection is the identity."""
        weight, bias = args[_OUT_WEIGHT : _OUT_WEIGHT + 2]
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        heads, scores = attention(*args[:_OUT_WEIGHT], identity, None, *args[_OUT_WEIGHT + 2 :])
        self._listener(out_proj, heads.transpose(0, 1) if heads.dim() == 3 else heads)
        return F.linear(heads, weight, bias), scores

    def _owner(self, weight: Any) -> nn.Module | None:
        if not isinstance(weight, LazyWeight):
            return self._by_weight.get(weight)
        layer = weight._slot.module
        return layer if weight._dense is None and layer in self._sparse else None
