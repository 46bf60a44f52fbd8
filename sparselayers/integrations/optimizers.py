"""The hook that runs before every optimizer's step.

A fused optimizer steps on misaligned state without complaint. So one that has missed a change of
pattern catches up here, or raises.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparselayers.core.positions import gathered
from sparselayers.core.torch_compat import constant_when_compiled, uncompiled
from sparselayers.nn.conversion import optimizer_state
from sparselayers.nn.conversion.optimizer_state import misfit, per_weight, was_moved
from sparselayers.nn.formats.weight import _holders, modules_holding
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.pruning.training.resuming import check_has_pruner, parameters_of


def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    # A compiled step leaves its graph for this hook only if it trains a sparse weight. The
    # compiler guards on `was_moved`, so a step that was compiled before pruning is traced again.
    if torch.compiler.is_compiling():
        held = parameters_of(optimizer)
        if not (any(map(was_moved, held)) or _any_sparse(*map(id, held))):
            return None
    return _before_step(optimizer, args, kwargs)


@constant_when_compiled
def _any_sparse(*ids: int) -> bool:
    return any(each in _holders for each in ids)


@uncompiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """Gives the step other arguments where its closure has yet to compute the gradients."""
    for watcher in list(optimizer_state.step_watchers):
        watcher._before_optimizer_step(optimizer)
    if (record := optimizer_state.notice(optimizer)).loaded is not None:
        _check_state(optimizer)
        _check_buckets(optimizer)
        _check_weight_decay(optimizer, record.seen_dense)
        check_has_pruner(optimizer)
        record.loaded = None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not (optimizer_state.gradient_watchers and callable(closure)):
        _show_gradients(optimizer)
        return None

    @functools.wraps(closure)
    def watched(*arguments: Any, **options: Any) -> Any:
        loss = closure(*arguments, **options)
        _show_gradients(optimizer)
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": watched}
    return (args[0], watched, *args[2:]), kwargs


def _show_gradients(optimizer: Optimizer) -> None:
    for watcher in list(optimizer_state.gradient_watchers):
        watcher._before_update(optimizer)


def catch_up(optimizer: Optimizer) -> None:
    """Move the state that is still laid out for a dense weight to that weight's pattern."""
    for parameter, state in list(optimizer.state.items()):
        for slot in _sparse_slots(parameter)[:1] if was_moved(parameter) else ():
            forms = {(t.shape, t.is_floating_point()) for t in per_weight(state).values()}
            if forms == {(slot.layout.stock_shape, True)} or optimizer_state.is_factored(state):
                move = functools.partial(_at_pattern, slot)
                moved = optimizer_state.moved_state(optimizer, parameter, move, parameter.shape)
                optimizer.state[parameter] = moved


def _at_pattern(slot: Slot, stock: Tensor) -> Tensor:
    return gathered(slot.pattern, slot.layout.as_matrix(stock))


def _check_state(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    for parameter, state in optimizer.state.items():
        if hasattr(parameter, optimizer_state.REPLACEMENT) and state:
            raise RuntimeError(
                f"{name} has state for parameters that were on the meta device. Make the optimizer "
                "after the model is loaded."
            )
        is_suspect = was_moved(parameter) and parameter.requires_grad
        if is_suspect and (key := misfit(state, parameter.shape)):
            raise RuntimeError(
                f"expected {name}'s state {key!r} to have its parameter's shape "
                f"{tuple(parameter.shape)}, got {tuple(state[key].shape)}: it belongs to another "
                "pattern. Load the state that was saved with these weights, pass the optimizer to "
                "the call that prunes or densifies, or make a new optimizer."
            )


def _check_buckets(optimizer: Any) -> None:
    """ZeRO would go on broadcasting the memory that a pruned parameter has left."""
    if not getattr(optimizer, "parameters_as_bucket_view", False):
        return
    buckets = {each.untyped_storage().data_ptr() for row in optimizer._buckets for each in row}
    moved = (each for each in parameters_of(optimizer) if was_moved(each) and each.requires_grad)
    if any(each.untyped_storage().data_ptr() not in buckets for each in moved):
        raise RuntimeError(optimizer_state.why_fixed(optimizer))


def _check_weight_decay(optimizer: Optimizer, seen_dense: set[int]) -> None:
    """Refuse groups that were chosen by `ndim`, as timm's are, and took `values` for a bias."""
    if not any(map(modules_holding, parameters_of(optimizer))):
        return
    if any(float(state.get("step", 1)) for state in optimizer.state.values() if state):
        return  # a run that resumes keeps the groups that it began with
    groups = optimizer.param_groups
    decaying = [group["params"] for group in groups if group.get("weight_decay")]
    if not decaying or any(each.dim() < 2 for params in decaying for each in params):
        return
    spared = [group["params"] for group in groups if not group.get("weight_decay")]
    if any(decaying):  # a group of nothing but sparse weights was made on purpose
        spared = [params for params in spared if not all(map(modules_holding, params))]
    trained = (each for params in spared for each in params if each.requires_grad)
    weights = (_sparse_slots(each) for each in trained if id(each) not in seen_dense)
    # Lookup tables are often spared on purpose.
    if missed := sum(not any(slot.kind.is_table for slot in slots) for slots in weights if slots):
        raise ValueError(
            f"{type(optimizer).__name__} decays only parameters of two or more dimensions, which "
            f"leaves out {missed} of the sparse weights, whose `values` have one. Make the "
            "optimizer first and pass it to the call that prunes, or choose by "
            '`p.ndim >= 2 or name.endswith("values")`. To spare them on purpose, give them a '
            "group of their own."
        )


def _sparse_slots(parameter: Tensor) -> list[Slot]:
    slots = (slot for module in modules_holding(parameter) for slot in slots_of(module))
    return [slot for slot in slots if slot.is_sparse and slot.parameter is parameter]
