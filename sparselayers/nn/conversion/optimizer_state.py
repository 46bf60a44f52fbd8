"""Keep optimizers' state aligned with a parameter whose entries move.

An optimizer is known from when it is passed to the package or first steps, and then follows every
move. `integrations/optimizers.py` deals with the moves that it has missed before that.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


@dataclass
class Record:
    # By a parameter's id, the state that the optimizer came with or has loaded. That may belong to
    # a pattern that is yet to be loaded. None once it has stepped.
    loaded: dict[int, Any] | None = None
    # The ids of the parameters that have turned sparse while the optimizer was known.
    seen_dense: set[int] = field(default_factory=set)


Move = Callable[[Tensor], Tensor]
_known: weakref.WeakKeyDictionary[Optimizer, Record] = weakref.WeakKeyDictionary()
# Called with an optimizer before it becomes known.
on_notice: list[Callable[[Optimizer], None]] = []
# Each has a method `_before_optimizer_step`, which is called with every optimizer.
step_watchers: weakref.WeakSet[Any] = weakref.WeakSet()
# Each has a method `_before_update`, which is called with every optimizer once it has gradients.
gradient_watchers: weakref.WeakSet[Any] = weakref.WeakSet()
# Attributes of a parameter: torch cannot swap a tensor that has a weak reference.
_MOVED, REPLACEMENT = "_sparselayers_moved", "_sparselayers_replacement"
# Adafactor keeps these for a matrix and something else for a vector.
_FACTORED_KEYS = {"row_var", "col_var", "exp_avg_sq_row", "exp_avg_sq_col"}


def as_optimizers(optimizer: Any) -> list[Optimizer]:
    """Read an argument that is None, an optimizer or a list of them, and make those known."""
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [each for each in given if each is not None]
    for each in optimizers:
        if not (hasattr(each, "param_groups") and hasattr(each, "state")):
            raise TypeError(f"expected a torch optimizer, got {type(each).__name__}.")
        # accelerate and Lightning wrap an optimizer in an object that shares its state.
        if isinstance(inner := getattr(each, "optimizer", each), Optimizer):
            notice(inner)
    return optimizers


def notice(optimizer: Optimizer) -> Record:
    if optimizer not in _known:
        _use_replacements(optimizer)
        for listener in on_notice:
            listener(optimizer)
        _note_loaded(optimizer)
        with contextlib.suppress(AttributeError):  # a subclass may skip Optimizer.__init__
            optimizer.register_load_state_dict_post_hook(_note_loaded)
    return _known[optimizer]


def _note_loaded(optimizer: Optimizer) -> None:
    loaded = {id(parameter): state for parameter, state in optimizer.state.items()}
    _known.setdefault(optimizer, Record()).loaded = loaded


def check_movable(parameter: Tensor, given: Iterable[Optimizer]) -> None:
    """Raise if an optimizer could not go on after the parameter's entries move."""
    for optimizer in _followers(parameter, list(given)):
        name = type(optimizer).__name__
        if (reason := why_fixed(optimizer)) and _group_of(optimizer, parameter) is not None:
            raise TypeError(reason)
        state = optimizer.state.get(parameter, {})
        integers = (key for key, each in per_weight(state).items() if not each.is_floating_point())
        if key := misfit(state, parameter.shape) or next(integers, None):
            raise TypeError(
                f"expected {name}'s state {key!r} to hold a float for each weight, shape "
                f"{tuple(parameter.shape)}, got {state[key].dtype} of shape "
                f"{tuple(state[key].shape)}. It cannot follow a new pattern: prune first, then "
                "make the optimizer."
            )


def moved_states(
    parameter: Tensor, move: Move, shape: torch.Size, given: Sequence[Optimizer], is_loading: bool
) -> list[tuple[Optimizer, dict[str, Any]]]:
    """What each optimizer's state of the parameter becomes, when that takes `shape`."""
    states = []
    for optimizer in _followers(parameter, given):
        state = optimizer.state.get(parameter)
        # State that was loaded ahead of the weights is already what they need.
        is_ahead = is_loading and _is_as_loaded(optimizer, parameter)
        if state and not (is_ahead and not misfit(state, shape)):
            states.append((optimizer, moved_state(optimizer, parameter, move, shape)))
    return states


def moved_state(
    optimizer: Optimizer, parameter: Tensor, move: Move, shape: torch.Size
) -> dict[str, Any]:
    state, name = optimizer.state[parameter], type(optimizer).__name__
    if is_factored(state) or ("adafactor" in name.lower() and len(shape) != parameter.dim()):
        warnings.warn(
            f"{name}'s factored state cannot follow a weight between a dense and a sparse "
            "layer, so it starts afresh for that weight.",
            stacklevel=2,
        )
        return {}
    state = {**state, **moved(state, move)}
    if isinstance(optimizer, torch.optim.Rprop):  # a step size of zero would crawl
        group = _group_of(optimizer, parameter) or optimizer.defaults
        state["step_size"].masked_fill_(state["step_size"] == 0, group["lr"])
    return state


def moved(state: Mapping[str, Any], move: Move) -> dict[str, Tensor]:
    return {key: move(tensor) for key, tensor in per_weight(state).items()}


def references() -> Counter[int]:
    """By a parameter's id, how many references to it the known optimizers hold, at least."""
    stores = {id(each.state): each.state for each in _known}
    stores |= {id(g["params"]): g["params"] for each in _known for g in each.param_groups}
    return Counter(id(parameter) for store in stores.values() for parameter in store)


def forget(parameter: Tensor) -> None:
    """Let every known optimizer start afresh on this parameter."""
    for optimizer in list(_known):
        optimizer.state.pop(parameter, None)


def replace_parameters(replacements: Mapping[Tensor, Tensor]) -> None:
    """Give every optimizer the Parameters that take the place of those on the meta device."""
    for old, new in replacements.items():
        setattr(old, REPLACEMENT, new)
    for optimizer in list(_known):
        _use_replacements(optimizer)


def _use_replacements(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [getattr(each, REPLACEMENT, each) for each in group["params"]]


def note_dense(parameter: Tensor) -> None:
    """Call before it turns sparse."""
    for record in _known.values():
        record.seen_dense.add(id(parameter))


def note_moved(parameter: Tensor) -> None:
    setattr(parameter, _MOVED, True)


def was_moved(tensor: Tensor) -> bool:
    return hasattr(tensor, _MOVED)


def _followers(parameter: Tensor, given: Sequence[Optimizer]) -> list[Optimizer]:
    """All but those that were not given and have just loaded the state of another pattern."""
    known = [
        each
        for each in _known
        if not _is_as_loaded(each, parameter) or not misfit(each.state[parameter], parameter.shape)
    ]
    return list({id(each.state): each for each in (*given, *known)}.values())


def why_fixed(optimizer: Optimizer) -> str | None:
    if isinstance(optimizer, torch.optim.Muon):
        return (
            "Muon takes only 2-D parameters, and a sparse layer's values are 1-D. "
            "Give them to AdamW or SGD."
        )
    if isinstance(optimizer, torch.optim.LBFGS) and any(optimizer.state.values()):
        return (
            "LBFGS keeps one flat history for all parameters, which cannot follow a new "
            "pattern. Delete it, prune, and make a new one."
        )
    if getattr(optimizer, "parameters_as_bucket_view", False):
        return (
            f"{type(optimizer).__name__} with parameters_as_bucket_view=True cannot follow a new "
            "pattern. Turn that option off."
        )
    return None


def _is_as_loaded(optimizer: Optimizer, parameter: Tensor) -> bool:
    loaded = (_known[optimizer].loaded if optimizer in _known else None) or {}
    return id(parameter) in loaded and loaded[id(parameter)] is optimizer.state.get(parameter)


def is_factored(state: Mapping[str, Any]) -> bool:
    return not _FACTORED_KEYS.isdisjoint(state)


def per_weight(state: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {key: each for key, each in state.items() if isinstance(each, Tensor) and each.dim()}
    return {key: each for key, each in tensors.items() if key not in ("step", *_FACTORED_KEYS)}


def misfit(state: Mapping[str, Any], shape: torch.Size) -> str | None:
    """The key of a tensor that is not laid out like a parameter of this shape."""
    return next((key for key, each in per_weight(state).items() if each.shape != shape), None)


def _group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any] | None:
    groups = optimizer.param_groups
    return next((each for each in groups if any(p is parameter for p in each["params"])), None)
