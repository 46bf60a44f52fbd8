"""Keep optimizers' state aligned with a parameter whose entries move.

A fused optimizer steps on misaligned state without complaint, so none may be forgotten.
`integrations/hooks.py` reports each one here, and it follows without being passed anywhere.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparselayers.core.torch_compat import version_of

Move = Callable[[Tensor], Tensor]
# Each optimizer. Until it is seen stepping, the versions that its state's tensors came with.
_known: weakref.WeakKeyDictionary[Optimizer, dict[int, int] | None] = weakref.WeakKeyDictionary()
# For each optimizer, the ids of the parameters that have turned sparse since it was made.
_seen_dense: weakref.WeakKeyDictionary[Optimizer, set[int]] = weakref.WeakKeyDictionary()
# Each has a method `_before_optimizer_step`, which is called with every optimizer.
step_watchers: weakref.WeakSet[Any] = weakref.WeakSet()
# Each has a method `_before_update`, which is called with every optimizer once it has gradients.
gradient_watchers: weakref.WeakSet[Any] = weakref.WeakSet()
# Called with an optimizer before its first step, and before the first after it has loaded state.
before_first_step: list[Callable[[Optimizer], None]] = []
# An attribute of the parameter: torch cannot swap a tensor that has a weak reference.
_MOVED = "_sparselayers_moved"
# Adafactor keeps these for a matrix and something else for a vector.
_FACTORED_KEYS = {"row_var", "col_var", "exp_avg_sq_row", "exp_avg_sq_col"}


def as_optimizers(optimizer: Any) -> list[Optimizer]:
    """Read None, an optimizer or a list of them."""
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [each for each in given if each is not None]
    for each in optimizers:
        if not _is_optimizer(each):
            raise TypeError(f"expected a torch optimizer, got {type(each).__name__}.")
    return optimizers


def notice(optimizer: Optimizer) -> None:
    """Call for one that is new or has loaded state, which may be for a pattern yet to be loaded."""
    if _is_optimizer(optimizer):
        states = (state for state in optimizer.state.values() if isinstance(state, Mapping))
        tensors = (each for state in states for each in _per_weight(state).values())
        _known[optimizer] = {id(tensor): _version(tensor) for tensor in tensors}


def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """Gives the step other arguments where its closure has yet to compute the gradients."""
    if torch.compiler.is_compiling():
        return None
    for watcher in list(step_watchers):
        watcher._before_optimizer_step(optimizer)
    if _known.get(optimizer, {}) is not None:
        for parameter, state in optimizer.state.items():
            if was_moved(parameter) and (key := _misfit(state, parameter.shape)):
                raise RuntimeError(
                    f"expected {type(optimizer).__name__}'s state {key!r} to have its parameter's "
                    f"shape {tuple(parameter.shape)}, got {tuple(state[key].shape)}: it belongs "
                    "to another pattern. Load the state that was saved with these weights, or "
                    "make a new optimizer."
                )
        for listener in before_first_step:
            listener(optimizer)
        _known[optimizer] = None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not (gradient_watchers and callable(closure)):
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
    for watcher in list(gradient_watchers):
        watcher._before_update(optimizer)


def check_movable(parameter: Tensor, given: Iterable[Optimizer]) -> None:
    """Raise if an optimizer could not go on after the parameter's entries move."""
    for optimizer in _followers(parameter, list(given)):
        name = type(optimizer).__name__
        if (reason := _why_fixed(optimizer)) and _group_of(optimizer, parameter) is not None:
            raise TypeError(reason)
        state = optimizer.state.get(parameter, {})
        integers = (key for key, each in _per_weight(state).items() if not each.is_floating_point())
        if key := _misfit(state, parameter.shape) or next(integers, None):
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
        state, name = optimizer.state.get(parameter), type(optimizer).__name__
        # State that was loaded ahead of the weights is already what they need.
        if not state or (
            is_loading and _is_as_loaded(optimizer, parameter) and not _misfit(state, shape)
        ):
            continue
        is_factoring = "adafactor" in name.lower() and len(shape) != parameter.dim()
        if state.keys() & _FACTORED_KEYS or is_factoring:
            warnings.warn(
                f"{name}'s factored state cannot follow a weight between a dense and a sparse "
                "layer, so it starts afresh for that weight.",
                stacklevel=2,
            )
            state = {}
        state = {**state, **moved(state, move)}
        if isinstance(optimizer, torch.optim.Rprop):  # a step size of zero would crawl
            group = _group_of(optimizer, parameter) or optimizer.defaults
            state["step_size"].masked_fill_(state["step_size"] == 0, group["lr"])
        states.append((optimizer, state))
    return states


def moved(state: Mapping[str, Any], move: Move) -> dict[str, Tensor]:
    return {key: move(tensor) for key, tensor in _per_weight(state).items()}


def references() -> Counter[int]:
    """By a parameter's id, how many references to it the known optimizers hold, at least."""
    stores = {id(each.state): each.state for each in _known}
    stores |= {id(g["params"]): g["params"] for each in _known for g in each.param_groups}
    return Counter(id(parameter) for store in stores.values() for parameter in store)


def forget(parameter: Tensor) -> None:
    """Let every optimizer start afresh on this parameter."""
    for optimizer in list(_known):
        optimizer.state.pop(parameter, None)


def replace_parameters(new_by_id: Mapping[int, Tensor]) -> None:
    """Give every optimizer the Parameters that take the place of those on the meta device."""
    for optimizer in list(_known):
        for group in optimizer.param_groups:
            group["params"][:] = [new_by_id.get(id(each), each) for each in group["params"]]


def note_dense(parameter: Tensor) -> None:
    """Call before it turns sparse."""
    for optimizer in list(_known):
        _seen_dense.setdefault(optimizer, set()).add(id(parameter))


def has_seen_dense(optimizer: Optimizer, parameter: Tensor) -> bool:
    return id(parameter) in _seen_dense.get(optimizer, ())


def note_moved(parameter: Tensor) -> None:
    setattr(parameter, _MOVED, True)


def was_moved(tensor: Tensor) -> bool:
    return hasattr(tensor, _MOVED)


def _followers(parameter: Tensor, given: Sequence[Optimizer]) -> list[Optimizer]:
    """All but those that were not given and have just loaded the state of another pattern."""
    known = [
        each
        for each in _known
        if not _is_as_loaded(each, parameter) or not _misfit(each.state[parameter], parameter.shape)
    ]
    # Accelerate wraps an optimizer in an object that shares its state.
    return list({id(each.state): each for each in (*given, *known)}.values())


def _why_fixed(optimizer: Optimizer) -> str | None:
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


def _is_optimizer(candidate: object) -> bool:
    return hasattr(candidate, "param_groups") and hasattr(candidate, "state")


def _is_as_loaded(optimizer: Optimizer, parameter: Tensor) -> bool:
    """A compiled step runs no hook, but it does count its writes."""
    versions, tensors = _known.get(optimizer), _per_weight(optimizer.state.get(parameter, {}))
    if not (versions and tensors):
        return False
    return all(versions.get(id(each)) == _version(each) for each in tensors.values())


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


def _per_weight(state: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {key: each for key, each in state.items() if isinstance(each, Tensor) and each.dim()}
    return {key: each for key, each in tensors.items() if key not in ("step", *_FACTORED_KEYS)}


def _misfit(state: Mapping[str, Any], shape: torch.Size) -> str | None:
    """The key of a tensor that is not laid out like a parameter of this shape."""
    return next((key for key, each in _per_weight(state).items() if each.shape != shape), None)


def _group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any] | None:
    groups = optimizer.param_groups
    return next((each for each in groups if any(p is parameter for p in each["params"])), None)
