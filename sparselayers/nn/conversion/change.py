"""The one place where a weight takes another pattern or format, or turns dense.

All is computed first, and then put in place by `finish`, so each weight is wholly old or wholly
new whatever is raised meanwhile. The module and the Parameter stay the same objects: this works
on a root module, and hooks, optimizers and every other reference stay valid.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.utils.prune import BasePruningMethod
from torch.optim import Optimizer

from sparselayers.core.interop.stacking import prepare_like
from sparselayers.core.matrix import check_values
from sparselayers.core.pattern import SparsityPattern, retire, verify
from sparselayers.core.positions import gathered, scattered, sources_between
from sparselayers.core.process import finish
from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.nn.conversion import device_hooks, events, optimizer_state
from sparselayers.nn.conversion.kinds import STOCK_CLASS
from sparselayers.nn.conversion.optimizer_state import Move
from sparselayers.nn.formats.weight import (
    FROZEN,
    Quantized,
    QuantizedWeight,
    SparseWeight,
    Weight,
    modules_holding,
    weights_of,
)
from sparselayers.nn.slot import Slot
from sparselayers.ops.backends import AUTO

Step = Callable[[], object]


class Holding(NamedTuple):
    """What a slot is to hold. With no `weight` it is dense."""

    parameter: nn.Parameter
    weight: Weight | None = None
    buffers: Sequence[Tensor] = ()


Holdings = Mapping[Slot, Holding]


def change(
    slot: Slot,
    pattern: SparsityPattern | None,
    values: Tensor | None = None,
    *,
    sources: Tensor | None = None,
    optimizers: Iterable[Optimizer] = (),
    tied: Iterable[Slot] = (),
    is_loading: bool = False,
) -> None:
    """Give the weight `pattern`, which it then owns, or with None make it dense.

    Values, gradient, optimizer state and a method's state stay with their position, and start at
    zero at a new one. A caller that knows better gives `sources`: for each entry the old one that
    it continues, or -1. `values` overrides the values, and is not copied. A sparse weight knows its
    holders; those of a stock one are given as `tied`.
    """
    parameter, shape, optimizers = slot.parameter, slot.layout.matrix_shape, list(optimizers)
    if pattern is not None and pattern.shape != shape:
        raise ValueError(f"expected a pattern of shape {shape}, got {pattern.shape}.")
    if pattern is not None and values is not None:
        check_values(pattern, values)
    check_can_change(slot, optimizers, pattern)
    old, holders = intact_pattern(slot), dict.fromkeys([*slot.holders(), *tied])
    with lasting_tensors(), torch.no_grad():
        if values is not None:
            values = values.clone() if values.is_inference() else values.detach().contiguous()
        if parameter.is_meta and values is not None:
            parameter = nn.Parameter(values, parameter.requires_grad)
        elif pattern is not None:
            pattern = pattern.to(parameter.device)
        # Ranks must agree on whether a pattern changed, even if only some are told to keep it.
        stays = old is not None and pattern == old
        if not (stays or old is None or pattern is None or pattern._is_stand_in):
            prepare_like(pattern, old)
        move = _move_to(pattern, slot, old, sources)
        if parameter is slot.parameter:
            steps = _moving(parameter, move, values, optimizers, stays, is_loading)
        else:
            replacement = {slot.parameter: parameter}
            steps = [lambda: optimizer_state.replace_parameters(replacement)]
        if not slot.is_sparse:
            optimizer_state.note_dense(parameter)
            # cuDNN keeps all of a layer's parameters in one buffer, which a bias would keep alive.
            for other in {*slot.module.parameters(recurse=False)} - {parameter}:
                if other.untyped_storage() is parameter.untyped_storage():
                    steps.append(functools.partial(setattr, other, "data", other.clone()))
        for holder in holders:
            steps += _holding(holder, parameter, old if stays else pattern, move)
    finish(*steps)


def check_can_change(
    slot: Slot, optimizers: Iterable[Optimizer] = (), to: SparsityPattern | None = None
) -> None:
    """Raise what `change` would, so that a caller can ask before it changes anything."""
    if slot.is_quantized:
        raise ValueError(
            "a quantised layer cannot be pruned. Prune before sl.quantize, or make its weights "
            "float again with sl.densify(model), which keeps the zeros."
        )
    if slot.is_sharded:
        raise RuntimeError(
            "a weight that is sharded by FSDP2 or tensor parallelism cannot change its pattern. "
            "Prune, or load the sparse weights, before sharding."
        )
    if device_hooks.is_offloaded(slot.module):
        raise RuntimeError(
            "a weight that accelerate has offloaded cannot change its pattern. Prune, load or "
            "densify the model before you offload it."
        )
    if any(other.sparse.pattern not in (slot.sparse.pattern, to) for other in slot.holders()[1:]):
        raise ValueError(
            "a sparse layer shares its values with one of another pattern, so it cannot change "
            "alone. Give each layer its own values."
        )
    events.announce(events.before_move, slot.parameter)
    optimizer_state.check_movable(slot.parameter, optimizers)


def install(slot: Slot, pattern: SparsityPattern) -> None:
    """Put a pattern beside values that already belong to it."""
    slot.sparse.note_holder(slot.module)
    # The holders of one weight keep its indices once.
    others = (intact_pattern(other) for other in slot.holders()[1:])
    shareable = (other for other in others if other and other.device == pattern.device)
    _put(slot, next((other for other in shareable if other == pattern), pattern))


def _put(slot: Slot, pattern: SparsityPattern) -> None:
    events.install_hooks()
    weight = slot.sparse
    weight.note_holder(slot.module)
    if weight.pattern is not None and weight.pattern is not pattern:
        retire(weight.pattern, weight.refuse_former)
        weight.backend = weight.backend if pattern.nnz == weight.pattern.nnz else AUTO
    weight.pattern, weight.replacements = pattern, weight.replacements + 1
    slot.module._buffers.update(
        {weight.keys[1]: pattern.crow_indices, weight.keys[2]: pattern.col_indices}
    )
    slot.module._pattern_changed(slot.name)


def packed(
    slots: Sequence[Slot],
    format: type[QuantizedWeight],
    matrix: Quantized,
    tied: Iterable[Slot | None] = (),
    source: Slot | None = None,
    dtype: torch.dtype | None = None,
) -> Holdings:
    """One quantised weight for slots that hold one Parameter, as do those `tied` to them.

    On the meta device they take the matrix's device, and `dtype`.
    """
    first, parameter = slots[0], slots[0].parameter
    events.announce(events.before_move, parameter)
    weights = {slot: format(slot.name, slot.layout, slot.pieces) for slot in slots}
    for weight in weights.values():
        weight.nnz, weight.source = matrix.nnz, source
    with lasting_tensors():
        buffers = weights[first].pack(matrix)
        if parameter.is_meta:
            parameter = nn.Parameter(buffers[0].new_empty(0, dtype=dtype), parameter.requires_grad)
        elif not {*first.holders(), *tied} <= set(slots):  # the others keep the float weight
            parameter = nn.Parameter(parameter.new_empty(0), parameter.requires_grad)
        buffers = [each.to(parameter.device) for each in buffers]
    return {slot: Holding(parameter, weight, buffers) for slot, weight in weights.items()}


def steps_to_quantize(holdings: Holdings) -> list[Step]:
    """`holdings` must cover all the weights of each module that they touch."""
    placeholders = dict.fromkeys(each.parameter for each in holdings.values())
    emptying = [_refilling(each, each.new_empty(0)) for each in placeholders]
    registering = [functools.partial(register_quantized, slot) for slot in holdings]
    return [*_steps_to_hold(holdings), *registering, *emptying]


def steps_to_dequantize(slots: Iterable[Slot]) -> list[Step]:
    """Other holders and their modules follow. A copy is tied again if its source is unchanged."""
    waiting, steps, holdings = list(slots), [], dict[Slot, Holding]()
    for slot in (each for each in waiting if each not in holdings):
        is_tied, holders = _can_tie_again(slot), slot.holders()
        parameter = slot.converted.source.parameter if is_tied else slot.parameter
        holdings |= dict.fromkeys(holders, Holding(parameter))
        waiting += [Slot(module, name) for module, _ in holders for name in weights_of(module)]
        if not is_tied:
            with lasting_tensors():
                steps.append(_refilling(parameter, slot.stock_tensor().contiguous()))
    return steps + _steps_to_hold(holdings)


def _can_tie_again(slot: Slot) -> bool:
    own, weight, source = slot.parameter, slot.converted, slot.converted.source
    if source is None or source.key != source.name or (other := source.parameter) is None:
        return False
    if (other.shape, other.dtype, other.device) != (slot.layout.stock_shape, own.dtype, own.device):
        return False
    return other.is_meta or weight.is_rounding_of(
        weight.unpack(weight.buffers_in(slot.module)), slot.layout.as_matrix(other.detach())
    )


def _refilling(parameter: nn.Parameter, data: Tensor) -> Step:
    def refill() -> None:
        _write(parameter, parameter.set_, data)
        optimizer_state.forget(parameter)
        events.announce(events.after_move, parameter)

    return refill


def _write(parameter: nn.Parameter, method: Callable[..., object], data: Tensor) -> None:
    parameter.grad = None
    with lasting_tensors(), torch.inference_mode(parameter.is_inference()), torch.no_grad():
        method(data)


class _RefuseTraining:
    """An optimizer would train the biases and norms, and pass over quantised weights silently."""

    @staticmethod
    def _before_optimizer_step(optimizer: Optimizer) -> None:
        held = (each for group in optimizer.param_groups for each in group["params"])
        empty = (each for each in held if each.requires_grad and not each.numel())
        if any(modules_holding(each, QuantizedWeight) for each in empty):
            raise RuntimeError(
                f"{type(optimizer).__name__} holds a quantised layer's weight, and {FROZEN} To "
                "train other parameters alone, call requires_grad_(False) on the quantised layers."
            )


def register_quantized(slot: Slot) -> None:
    events.install_hooks()
    slot.converted.note_holder(slot.module)
    optimizer_state.step_watchers.add(_RefuseTraining)


def opened(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Let a stock module run as its kind's layer, whose products can be observed, for a while."""
    is_stock = not isinstance(module, Slot(module).kind.layer)
    return temporarily({module: form_with(module, {})} if is_stock else {})


def trying(holdings: Holdings) -> contextlib.AbstractContextManager[None]:
    """Let the slots hold these for a while. Parameters, optimizers and holders are left alone."""
    forms = {}
    for module, given in _by_module(holdings).items():
        forms[module] = _, attributes = form_with(module, given)
        masks, hooks = _mask_hooks(module, given), module._forward_pre_hooks
        attributes["_forward_pre_hooks"] = {key: hooks[key] for key in hooks if key not in masks}
    return temporarily(forms)


@contextlib.contextmanager
def temporarily(forms: Mapping[nn.Module, tuple[type, dict[str, Any]]]) -> Iterator[None]:
    """Give each module a class and attributes, and afterwards its own again."""
    undo = [functools.partial(become, each, type(each), vars(each)) for each in forms]
    try:
        for module, form in forms.items():
            become(module, *form)
        yield
    finally:
        finish(*undo)


def become(module: nn.Module, cls: type, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__dict__", attributes)
    object.__setattr__(module, "__class__", cls)


def _mask_hooks(module: nn.Module, names: Iterable[str]) -> list[int]:
    """The numbers of the forward pre-hooks by which torch.nn.utils.prune masks these weights."""
    hooks = module._forward_pre_hooks.items()
    masks = ((number, hook) for number, hook in hooks if isinstance(hook, BasePruningMethod))
    return [number for number, hook in masks if hook._tensor_name in names]


def has_stock_class(slot: Slot) -> bool:
    """Whether a sparse layer can take another class, and lose nothing that a subclass adds."""
    stock = vars(slot.module).get(STOCK_CLASS, slot.kind.stock)
    return stock is not None and type(slot.module) in (slot.kind.layer_for(stock), slot.kind.layer)


def intact_pattern(slot: Slot) -> SparsityPattern | None:
    """None for a weight that is dense or has no data, and for damaged indices."""
    try:
        if not slot.is_sparse or (pattern := slot.pattern)._is_stand_in:
            return None
        verify(pattern)
    except (ValueError, RuntimeError):
        return None
    return pattern


def _move_to(
    pattern: SparsityPattern | None, slot: Slot, old: SparsityPattern | None, sources: Tensor | None
) -> Move:
    """What carries a tensor that is laid out like the present parameter over to the new one."""
    layout = slot.layout
    if pattern is None:
        return lambda values: layout.as_stock(scattered(slot.pattern, values)).contiguous()
    if not slot.is_sparse:
        return lambda stock: gathered(pattern, layout.as_matrix(stock))
    if old is None or old.nnz == 0:
        return lambda values: values.new_zeros(pattern.nnz)
    sources = sources_between(old, pattern) if sources is None else sources
    is_new, places = sources < 0, sources.clamp(min=0)
    return lambda values: values.index_select(0, places.to(values.device)).masked_fill_(
        is_new.to(values.device), 0
    )


def _moving(
    parameter: nn.Parameter,
    move: Move,
    values: Tensor | None,
    optimizers: Sequence[Optimizer],
    stays: bool,
    is_loading: bool,
) -> list[Step]:
    data = move(parameter.detach()) if values is None else values.to(parameter)
    grad = parameter.grad
    if grad is not None:
        grad = move(grad.to_dense()).to_sparse() if grad.is_sparse else move(grad)
    states = optimizer_state.moved_states(parameter, move, data.shape, optimizers, is_loading)

    def replace() -> None:
        if parameter.requires_grad and not (stays or parameter.is_inference()):
            with torch.inference_mode(False), torch.enable_grad():
                get_gradient_edge(parameter).node.register_prehook(_refuse_earlier_graph)
        # Assigning to .data would leave the old shape in a graph that is still alive, and copying
        # would put these values beside the old indices in a state dict taken earlier.
        _write(parameter, parameter.copy_ if stays else parameter.set_, data)
        parameter.grad = grad
        for optimizer, state in states:
            optimizer.state[parameter] = state
        optimizer_state.note_moved(parameter)
        events.announce([] if stays else events.after_move, parameter)

    return [replace]


def _refuse_earlier_graph(gradients: object) -> NoReturn:
    raise RuntimeError(
        "a sparse layer's pattern changed between this forward and its backward. "
        "Prune after optimizer.step()."
    )


def _holding(
    slot: Slot, parameter: nn.Parameter, pattern: SparsityPattern | None, move: Move
) -> list[Step]:
    """The steps that make a module hold the weight in its new form."""
    if pattern is None:
        return _steps_to_hold({slot: Holding(parameter)})
    if not slot.is_sparse:
        holding = Holding(parameter, SparseWeight(slot.name, slot.layout))
        return [*_steps_to_hold({slot: holding}), lambda: _put(slot, pattern)]
    state = optimizer_state.moved(slot.sparse.state, move)
    return [
        lambda: slot.module._parameters.update({slot.key: parameter}),
        lambda: slot.sparse.state.update(state),
        lambda: _put(slot, pattern),
    ]


def _steps_to_hold(holdings: Holdings) -> list[Step]:
    """Every change of format ends in these."""
    steps: list[Step] = []
    for module, given in _by_module(holdings).items():
        steps.append(functools.partial(become, module, *form_with(module, given)))
        remove = module._forward_pre_hooks.pop
        steps += [functools.partial(remove, number, None) for number in _mask_hooks(module, given)]
    return steps


def _by_module(holdings: Holdings) -> dict[nn.Module, dict[str, Holding]]:
    modules: dict[nn.Module, dict[str, Holding]] = defaultdict(dict)
    for (module, name), holding in holdings.items():
        modules[module][name] = holding
    return modules


def form_with(module: nn.Module, given: Mapping[str, Holding]) -> tuple[type, dict[str, Any]]:
    """The module's class and attributes with these weights. It is stock once all are dense."""
    kind, attributes, cls = Slot(module).kind, dict(vars(module)), type(module)
    weights, parameters, buffers = dict(weights_of(module)), module._parameters, module._buffers
    for name, (parameter, weight, tensors) in given.items():
        old, (key, *buffer_keys) = Slot(module, name).keys, weight.keys if weight else (name,)
        attributes.pop(name, None)  # where torch.nn.utils.prune keeps the masked weight
        weights.pop(name, None)
        weights |= {name: weight} if weight else {}
        buffers = {each: buffer for each, buffer in buffers.items() if each not in old}
        buffers |= zip(buffer_keys, tensors, strict=False)
        # A saved optimizer knows parameters only by their order, in which `weight` leads.
        order = [key if each == old[0] else each for each in parameters]
        order = [key, *order] if name == "weight" else order
        parameters = {each: parameter if each == key else parameters[each] for each in order}
    attributes.update(_sparse_weights=weights, _parameters=parameters, _buffers=buffers)
    format: Any = next(map(type, weights.values()), SparseWeight)
    if not (isinstance(module, kind.layer) or weights_of(module)):
        attributes[STOCK_CLASS], cls = cls, kind.layer_for(cls, format)
        kind.to_sparse(attributes)
    elif not weights:
        kind.to_stock(attributes)
        cls = attributes.pop(STOCK_CLASS, kind.stock)
        for each in ("_sparse_weights", "_observers"):
            attributes.pop(each, None)
    elif format.is_quantized:
        cls = kind.layer_for(attributes.setdefault(STOCK_CLASS, kind.stock), format)
        attributes.pop("_observers", None)
    device_hooks.rebind(module, cls, attributes)
    return cls, attributes
