"""The base of every module with sparse or quantised weights: its products and its life cycle."""

from __future__ import annotations

import copy
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparselayers.core.interop.stacking import unstacked
from sparselayers.core.pattern import SparsityPattern, verify
from sparselayers.core.process import live_instances
from sparselayers.nn.conversion.change import change, install, register_quantized
from sparselayers.nn.conversion.convert import densify
from sparselayers.nn.conversion.device_hooks import rebind
from sparselayers.nn.conversion.kinds import KINDS, STOCK_CLASS, kind_of
from sparselayers.nn.conversion.obstacles import obstacle
from sparselayers.nn.entries import largest_in
from sparselayers.nn.formats.weight import FROZEN, SparseWeight, Weight, weights_of
from sparselayers.nn.lazy_weight import LazyWeight, TracedWeight, assign
from sparselayers.nn.loading import empty_weight, is_empty_weight, load_weights, shape_key
from sparselayers.nn.slot import Slot, is_converted, slots_of
from sparselayers.ops.backends import AUTO

_Module = TypeVar("_Module", bound="SparseModule")
# Called with the input, the output and the part of each product, or with None and the dense matrix
# where a parent reads that instead. The part is None for the whole matrix. It returns the output.
Observer = Callable[[Tensor | None, Tensor, int | None], Tensor]
_TRANSIENT = ("_observers", "_from_pattern")  # the attributes that a copy leaves out


class SparseModule(nn.Module):
    """The base of every layer with sparse or int8 weights. It is not meant to be built directly.

    `nnz` counts the weights that a layer stores, and `sparsity` is the share that it does not.

    >>> isinstance(sl.quantize(sl.SparseLinear(64, 64)), sl.SparseModule)
    True
    """

    _sparse_weights: Mapping[str, Any] = {}  # of one format; the others are dense
    _observers: Mapping[str, tuple[Observer, ...]] = {}
    _keeps_forward = False  # that of the subclass which it was converted from

    @classmethod
    def from_dense(cls: type[_Module], source: nn.Module, sparsity: float | None = None) -> _Module:
        """Copy a stock module's largest weights, or with None what its mask or its zeros leave."""
        kinds = [kind for kind in KINDS if issubclass(cls, kind.layer)]
        kind = kind_of(source) if isinstance(source, nn.Module) else None
        if kind is None or kind not in kinds or is_converted(source):
            wanted = " or ".join(each.stock.__name__ for each in kinds if each.stock)
            raise TypeError(f"expected an nn.{wanted}, got {type(source).__name__}.")
        is_kept = kind.has_own_forward(type(source)) and cls is kind.layer
        if reason := obstacle(Slot(source)) if is_kept else kind.why_not(source):
            raise ValueError(f"{reason}.")
        layer: Any = copy.deepcopy(source) if is_kept else _blank_copy(source, with_weights=False)
        for path, module in layer.named_modules():
            for slot in slots_of(module):
                change(slot, *largest_in(Slot(source.get_submodule(path), slot.name), sparsity))
        if cls is not kind.layer:  # a subclass has its own constructor to run
            converted, like = layer, next(layer.parameters())
            options = {"sparsity": 1.0, "device": like.device, "dtype": like.dtype}
            with torch.random.fork_rng(devices=[]):
                layer = cls(**kind.settings(source), **options).train(source.training)
            layer.load_state_dict(converted.state_dict(), strict=False)
            for key, parameter in converted.named_parameters():
                layer.get_parameter(key).requires_grad_(parameter.requires_grad)
        return layer

    def to_module(self) -> nn.Module:
        """A copy as the stock module."""
        if Slot(self).kind.stock is None and STOCK_CLASS not in vars(self):
            raise TypeError(f"no stock module does what a {type(self).__name__} does.")
        if self._keeps_forward or Slot(self).kind.stock is None:
            config = getattr(self, "config", None)  # of experts, which share it with their model
            return densify(copy.deepcopy(self, {id(config): config}))
        return _blank_copy(self, with_weights=True)

    @property
    def nnz(self) -> int:
        return sum([slot.converted.nnz_in(slot.module) for _, slot in self._slots()])

    @property
    def sparsity(self) -> float:
        numel = sum([math.prod(slot.layout.shape) for _, slot in self._slots()])
        return 1 - self.nnz / numel if numel else 0.0

    def to_dense(self) -> Any:
        """The weight as an ordinary tensor, outputs first, or a dict if there are several.

        Gradients reach the values through it.
        """
        if "weight" in self._sparse_weights:
            return self._dense("weight")
        return {slot.label(path): slot.module._dense(slot.name) for path, slot in self._slots()}

    def extra_repr(self) -> str:
        return f"nnz={self.nnz}, sparsity={self.sparsity:.4g}"

    def _slots(self) -> Iterable[tuple[str, Slot]]:
        return [("", Slot(self, name)) for name in self._sparse_weights]

    def _product(
        self, name: str, input: Tensor, bias: Tensor | None = None, part: int | None = None
    ) -> Tensor:
        """`F.linear` with the weight `name`, or with one of its layout's parts.

        A layer with another product overrides this.
        """
        weight: Any = self._sparse_weights.get(name)
        if weight is None:
            matrix = Slot(self, name).layout.as_matrix(getattr(self, name), part)
            return self._observed(name, input, nn.functional.linear(input, matrix, bias), part)
        if not self._observers:
            return weight.linear(self, input, bias, part)
        observer = functools.partial(self._observed, name, input, part=part)
        return weight.linear(self, input, bias, part, observer)

    def _parts_of(self, pattern: SparsityPattern, parts: int) -> Sequence[SparsityPattern]:
        """The equal runs of rows of a real pattern."""
        return unstacked(pattern, parts)

    def _sparse_form(self, name: str, function: Any) -> Callable[..., Tensor] | None:
        """What computes `function(input, weight, ...)` in its format, given all but the weight."""
        layout = self._sparse_weights[name].layout
        is_own = function is (torch.matmul if layout.is_transposed else nn.functional.linear)
        is_own = is_own and layout.shape == layout.matrix_shape
        return functools.partial(self._product, name) if is_own else None

    def _observed(
        self, name: str, input: Tensor | None, output: Tensor, part: int | None = None
    ) -> Tensor:
        for observer in self._observers.get(name, ()):
            output = observer(input, output, part)
        return output

    def _dense(self, name: str) -> Tensor:
        weight = self._sparse_weights[name]
        return self._observed(name, None, weight.matrix_in(self)).view(weight.layout.shape)

    def _stock_weight(self, name: str) -> Tensor:
        return self._sparse_weights[name].layout.as_stock(self._dense(name))

    def _pattern_changed(self, name: str) -> None:
        """For a layer that keeps something made from a pattern, as `_from_pattern`."""

    def __getattr__(self, name: str) -> Any:
        """Each weight can be read under its stock name."""
        weights = weights_of(self)
        if name in weights:
            if not torch.compiler.is_compiling():
                return LazyWeight(Slot(self, name))
            is_own = self._keeps_forward
            return TracedWeight(Slot(self, name)) if is_own else self._stock_weight(name)
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            quantized = [each for each in weights if weights[each].is_quantized]
            if name in [SparseWeight.keys_for(each)[0] for each in quantized]:
                raise AttributeError(f"{error}: {FROZEN}") from None
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        if receive := vars(self).get("_awaited_copies", {}).pop(name, None):
            value = receive(name, value)
        if name in (weights := weights_of(self)):
            _assign(Slot(self, name), value, sys._getframe(1).f_code.co_name)
            return
        super().__setattr__(name, value)
        for weight in weights.values():
            if name == weight.keys[0]:
                weight.note_holder(self)

    def _replicate_for_data_parallel(self) -> Any:
        """nn.DataParallel makes replicas at every step, and then assigns them copied buffers."""
        replica, awaited = super()._replicate_for_data_parallel(), dict[str, Any]()
        weights = {name: copy.copy(weight) for name, weight in self._sparse_weights.items()}
        for weight in weights.values():
            awaited |= dict.fromkeys(weight.keys[1:], weight.receiver(self))
        vars(replica).update(_sparse_weights=weights, _awaited_copies=awaited)
        return replica

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The buffers follow a change of device, and nothing else: a cast would spoil them."""
        slots = [Slot(self, name) for name in self._sparse_weights]
        before = [(slot.parameter.device, slot.parameter.dtype) for slot in slots]
        self._without_buffers(functools.partial(nn.Module._apply, self, fn, recurse))
        for slot, earlier in zip(slots, before, strict=True):
            weight, buffers = slot.converted, slot.converted.buffers_in(self)
            weight.note_holder(self)
            if earlier != (slot.parameter.device, slot.parameter.dtype):
                weight.backend = AUTO
            if (device := fn(buffers[-1].new_empty(0)).device) == buffers[-1].device:
                continue
            if slot.is_sparse and not (buffers[-1].is_meta or weight.is_unset_in(self)):
                install(slot, slot.pattern.to(device))
                continue
            weight.pattern = None
            for key, own in zip(weight.keys[1:], buffers, strict=True):
                # The products refuse unset buffers, until a state is loaded.
                unset = torch.full_like(own, weight.unset, device=device) if own.is_meta else own
                self._buffers[key] = unset.to(device)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "_is_generated" in vars(type(self)):
            return SparseModule, (), self.__getstate__()
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """As usual, but a Pruner must be able to find the copy."""
        build, arguments, state = self.__reduce_ex__(4)[:3]
        copied = memo[id(self)] = build(*arguments)
        copied.__setstate__(copy.deepcopy(state, memo))
        for weight in self._sparse_weights.values():
            weight.copies = weight.copies or weakref.WeakSet()
            weight.copies.add(copied)
        return copied

    def __getstate__(self) -> dict[str, Any]:
        self._verify()
        weights = {name: weight.to_plain() for name, weight in self._sparse_weights.items()}
        state = {**super().__getstate__(), "_sparse_weights": weights}
        return {key: each for key, each in state.items() if key not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        # Earlier pickles hold the objects themselves, and int8 ones under another name.
        saved = vars(self).pop("_int8_weights", self._sparse_weights).items()
        weights = {name: w if isinstance(w, Weight) else Weight.from_plain(w) for name, w in saved}
        # A shallow copy would share the original's dict of buffers.
        vars(self).update(_sparse_weights=weights, _buffers=dict(self._buffers))
        if type(self) is SparseModule and weights:
            format = type(next(iter(weights.values())))
            rebind(self, cls := Slot(self).kind.layer_for(state[STOCK_CLASS], format), vars(self))
            self.__class__ = cls
        for name, weight in self._sparse_weights.items():
            weight.source = Slot(*weight.source) if weight.source else None
            weight.note_holder(self)
            if weight.is_quantized:
                register_quantized(Slot(self, name))
            elif not ((indices := weight.buffers_in(self))[1].is_meta or weight.is_unset_in(self)):
                pattern = SparsityPattern(indices[0], indices[1], weight.layout.matrix_shape)
                install(Slot(self, name), pattern)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._verify()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        for name, weight in self._sparse_weights.items():
            metadata[shape_key(name)] = weight.layout.shape  # the buffers tell too little of it
            if not keep_vars:
                destination[prefix + name] = empty_weight(Slot(self, name))

    def _load_from_state_dict(self, *arguments: Any) -> None:
        state, prefix, metadata, _, missing, _, errors = arguments
        if (rest := load_weights(self, state, prefix, metadata, missing, errors)) is not None:
            load = functools.partial(super()._load_from_state_dict, rest, *arguments[1:])
            self._without_buffers(load)

    def _verify(self) -> None:
        for weight in self._sparse_weights.values():
            if weight.pattern is not None:
                verify(weight.pattern)

    def _without_buffers(self, action: Callable[[], object]) -> None:
        """Keep nn.Module from casting or overwriting the weights' buffers."""
        buffers = self._buffers
        own = {key: buffers[key] for w in self._sparse_weights.values() for key in w.keys[1:]}
        try:
            buffers |= dict.fromkeys(own)
            action()
        finally:
            buffers |= own  # no call, which Ctrl-C could keep from starting


def _blank_copy(source: nn.Module, *, with_weights: bool) -> nn.Module:
    """A plain stock module with copies of the parameters. Weights may be left without data."""
    with torch.device("meta"):
        blank = Slot(source).kind.blank(source)
    for path, module in blank.named_modules():
        weights = [] if with_weights else [slot.name for slot in slots_of(module)]
        for key, _ in list(module.named_parameters(recurse=False)):
            slot = Slot(source.get_submodule(path), key)
            tensor = slot.stock_tensor()
            is_trained = (slot.parameter if slot.is_quantized else tensor).requires_grad
            data = tensor.detach().to("meta" if key in weights else tensor.device, copy=True)
            setattr(module, key, nn.Parameter(data.contiguous(), is_trained))
    return blank.train(source.training)


def _assign(slot: Slot, value: Any, caller: str) -> None:
    """Take a new Parameter's entries. Anything else that is assigned must change nothing."""
    weight, source = slot.converted, slot.converted.source
    # What was read before an assignment cannot be put back.
    is_lazy = isinstance(value, LazyWeight) and not value._is_flipped
    is_lazy = is_lazy and value._replacements == value._slot.converted.replacements
    given = value._slot.parameter if is_lazy else value
    # transformers ties a head to its table again at any occasion.
    is_tied = (is_lazy and given is slot.parameter) or (source and given is source.parameter)
    if is_tied or is_empty_weight(value):  # as when functional_call is given a state dict
        return
    # functional_call expects its tensor to get the gradient, and the old weight to come back.
    is_new = isinstance(value, nn.Parameter) and caller != "swap_tensor"
    if is_new and weight.nnz_in(slot.module) == value.numel():  # any weight would fit the pattern
        stores = (vars(each).get("_parameters", {}) for each in live_instances(nn.Module))
        is_new = not any(each is value for store in stores for each in store.values())
    if slot.is_quantized or not is_new or len(slot.holders()) > 1:
        advice = f". Set its .{slot.key}, or make a new layer with from_dense."
        raise AttributeError(
            f"a {type(slot.module).__name__} has no {slot.name} to tie, untie or swap"
            + (f": {FROZEN}" if slot.is_quantized else advice)
        )
    assign(slot, value)
    slot.parameter.requires_grad_(value.requires_grad)


def observe(slot: Slot, observer: Observer) -> Callable[[], None]:
    """Let `observer` see a weight's products, beside any others, until the result is called."""

    def edit(added: tuple[Observer, ...]) -> None:
        observers = dict(vars(slot.module).pop("_observers", {}))
        others = (each for each in observers.pop(slot.name, ()) if each is not observer)
        observers |= {slot.name: own} if (own := (*others, *added)) else {}
        vars(slot.module).update({"_observers": observers} if observers else {})

    edit((observer,))
    return functools.partial(edit, ())
