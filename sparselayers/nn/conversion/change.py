"""The one place where a weight takes another pattern, turns sparse or turns dense.

All is computed first, and then put in place by `finish`, so each weight is wholly old or wholly
new whatever is raised meanwhile. The module and the Parameter stay the same objects: this works
on a root module, and hooks, optimizers and every other reference stay valid.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.utils.prune import BasePruningMethod
from torch.optim import Optimizer

from sparselayers.core.device.succession import prepare_like
from sparselayers.core.matrix import check_values
from sparselayers.core.pattern import SparsityPattern, is_stand_in, retire, verify
from sparselayers.core.positions import positions_of, sources_between
from sparselayers.core.process import finish
from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.nn.conversion import device_hooks, events, optimizer_state
from sparselayers.nn.conversion.kinds import STOCK_CLASS
from sparselayers.nn.conversion.optimizer_state import Move
from sparselayers.nn.formats.weight import SparseWeight, sparse_weights
from sparselayers.nn.slot import Slot
from sparselayers.ops.backends import AUTO

Step = Callable[[], object]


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
        if not (stays or old is None or pattern is None or is_stand_in(pattern)):
            prepare_like(pattern, old)
        move = _move_to(pattern, slot, old, sources)
        if parameter is slot.parameter:
            steps = _moving(parameter, move, values, optimizers, stays, is_loading)
        else:
            replacement = {slot.parameter: parameter}
            steps = [lambda: optimizer_state.replace_parameters(replacement)]
        if not slot.is_sparse:
            optimizer_state.note_dense(parameter)
        for holder in holders:
            steps += _holding(holder, parameter, old if stays else pattern, move)
    finish(*steps)


def check_can_change(
    slot: Slot, optimizers: Iterable[Optimizer] = (), to: SparsityPattern | None = None
) -> None:
    """Raise what `change` would, so that a caller can ask before it changes anything."""
    if slot.is_int8:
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
    weight.pattern = pattern
    slot.module._buffers.update(
        {weight.keys[1]: pattern.crow_indices, weight.keys[2]: pattern.col_indices}
    )
    slot.module._pattern_changed(slot.name)


@contextlib.contextmanager
def opened(module: nn.Module) -> Iterator[None]:
    """Let a stock module run as its kind's layer, whose products can be observed, for a while."""
    slot, before, cls = Slot(module), vars(module), type(module)
    attributes, layer = before, cls
    if not isinstance(module, slot.kind.layer):
        attributes = {**before, "_sparse_weights": {}, STOCK_CLASS: cls}
        layer = slot.kind.layer_for(cls)
        slot.kind.to_sparse(attributes)
        device_hooks.rebind(module, layer, attributes)
    try:
        become(module, layer, attributes)
        yield
    finally:
        become(module, cls, before)


def become(module: nn.Module, cls: type, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__dict__", attributes)
    object.__setattr__(module, "__class__", cls)


def mask_hooks(slot: Slot) -> list[int]:
    """The numbers of the forward pre-hooks by which torch.nn.utils.prune masks the weight."""
    hooks = slot.module._forward_pre_hooks.items()
    masks = ((number, hook) for number, hook in hooks if isinstance(hook, BasePruningMethod))
    return [number for number, hook in masks if hook._tensor_name == slot.name]


def has_stock_class(slot: Slot) -> bool:
    """Whether a sparse layer can take another class, and lose nothing that a subclass adds."""
    stock = vars(slot.module).get(STOCK_CLASS, slot.kind.stock)
    return stock is not None and type(slot.module) is slot.kind.layer_for(stock)


def intact_pattern(slot: Slot) -> SparsityPattern | None:
    """None for a weight that is dense or has no data, and for damaged indices."""
    try:
        if not slot.is_sparse or is_stand_in(pattern := slot.pattern):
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
        return lambda values: layout.as_stock(_scattered(slot.pattern, values)).contiguous()
    if not slot.is_sparse:
        positions = functools.cache(lambda: positions_of(pattern))
        return lambda stock: layout.as_matrix(stock).take(positions().to(stock.device))
    if old is None or old.nnz == 0:
        return lambda values: values.new_zeros(pattern.nnz)
    sources = sources_between(old, pattern) if sources is None else sources
    is_new, places = sources < 0, sources.clamp(min=0)
    return lambda values: values.index_select(0, places.to(values.device)).masked_fill_(
        is_new.to(values.device), 0
    )


def _scattered(pattern: SparsityPattern, values: Tensor) -> Tensor:
    matrix = values.new_zeros(pattern.shape)
    if not values.is_meta:
        matrix.view(-1).index_copy_(0, positions_of(pattern).to(values.device), values)
    return matrix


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
        parameter.grad = None
        if parameter.requires_grad and not (stays or parameter.is_inference()):
            with torch.inference_mode(False), torch.enable_grad():
                get_gradient_edge(parameter).node.register_prehook(_refuse_earlier_graph)
        # Assigning to .data would leave the old shape in a graph that is still alive, and copying
        # would put these values beside the old indices in a state dict taken earlier.
        with lasting_tensors(), torch.inference_mode(parameter.is_inference()), torch.no_grad():
            (parameter.copy_ if stays else parameter.set_)(data)  # type: ignore[call-overload]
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
        return [_reclassing(slot, parameter, None)]
    if not slot.is_sparse:
        weight = SparseWeight(slot.name, slot.layout)
        return [_reclassing(slot, parameter, weight), lambda: _put(slot, pattern)]
    state = optimizer_state.moved(slot.sparse.state, move)
    return [
        lambda: slot.module._parameters.update({slot.key: parameter}),
        lambda: slot.sparse.state.update(state),
        lambda: _put(slot, pattern),
    ]


def _reclassing(slot: Slot, parameter: nn.Parameter, weight: SparseWeight | None) -> Step:
    """A module is of its kind's sparse class for as long as one of its weights is sparse."""
    module, name, kind = slot.module, slot.name, slot.kind
    attributes, cls = dict(vars(module)), type(module)
    weights = {key: each for key, each in sparse_weights(module).items() if key != name}
    weights |= {name: weight} if weight else {}
    attributes["_sparse_weights"] = weights
    dropped = slot.keys
    attributes.pop(name, None)  # where torch.nn.utils.prune keeps the masked weight
    attributes["_buffers"] = {k: each for k, each in module._buffers.items() if k not in dropped}
    # A saved optimizer knows parameters only by their order, in which `weight` leads.
    key = weight.keys[0] if weight else name
    order = [key if each == slot.key else each for each in module._parameters]
    order = [key, *order] if name == "weight" else order
    attributes["_parameters"] = {k: parameter if k == key else module._parameters[k] for k in order}
    if not isinstance(module, kind.layer):
        attributes[STOCK_CLASS], cls = cls, kind.layer_for(cls)
        kind.to_sparse(attributes)
    elif not weights:
        kind.to_stock(attributes)
        cls = attributes.pop(STOCK_CLASS, kind.stock)
        for key in ("_sparse_weights", "_observers"):
            attributes.pop(key, None)
    device_hooks.rebind(module, cls, attributes)
    hooks, masks = module._forward_pre_hooks, mask_hooks(slot)

    def reclass() -> None:
        become(module, cls, attributes)
        for number in masks:
            hooks.pop(number, None)

    return reclass
