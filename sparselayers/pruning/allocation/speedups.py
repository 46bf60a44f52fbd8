"""What sparsity saves in inference time on this machine: in each layer, and in the whole model."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from sparselayers.core.progress import track
from sparselayers.core.torch_compat import tree_leaves, tree_map_only
from sparselayers.pruning.batches import evaluating, prepare_call, without_fast_path
from sparselayers.pruning.one_shot import sparsify
from sparselayers.pruning.timing import time_call, time_in_turns
from sparselayers.recipe import Recipe, Rule

_TIMED_SPARSITIES = (0.2, 0.5, 0.7, 0.85, 0.94, 0.98)
_LAYER_ROUNDS, _MODEL_ROUNDS = 3, 7
# In seconds. A trial must outlast a burst of other work, or it would mislead the whole plan.
_SHORTEST_TURN, _SHORTEST_TRIAL = 0.002, 0.4


def model_speedup(model: nn.Module, batch: Any, rules: Sequence[Rule]) -> float:
    """Measured on a copy of the model."""
    if not rules:
        return 1.0
    versions = [model, _pruned(model, rules)]
    before, after = seconds_of(versions, lambda each: prepare_call(each, batch)(), _MODEL_ROUNDS)
    return before / after


def module_savings(
    model: nn.Module, batch: Any, modules: Sequence[nn.Module], sparsities: np.ndarray
) -> dict[nn.Module, np.ndarray]:
    """The seconds that each module saves at each sparsity. Equal modules are timed once."""
    # By the sort of module and the signature of a call: its arguments, and who makes such calls.
    calls: dict[Hashable, dict[Hashable, tuple[Any, list[nn.Module]]]] = defaultdict(dict)

    def record(sort: Hashable, module: nn.Module, *arguments: Any) -> None:
        signature = tuple(map(_signature, tree_leaves(arguments)))
        if signature not in calls[sort]:
            calls[sort][signature] = tree_map_only(Tensor, Tensor.clone, arguments), []
        calls[sort][signature][1].append(module)

    with evaluating(model), without_fast_path(), contextlib.ExitStack() as hooks:
        for module in modules:
            sort = (type(module), repr(module), *map(_signature, module.parameters()))
            hook = functools.partial(record, sort)
            hooks.push(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
        prepare_call(model, batch)()
    saved = {module: np.zeros_like(sparsities) for module in modules}
    for own in track(calls.values(), "Timing layers"):
        _, (module, *_) = next(iter(own.values()))
        rules = (Rule(targets=("re:^$",), sparsity=each) for each in _TIMED_SPARSITIES)
        versions = [module, *(_pruned(module, [rule]) for rule in rules)]
        for (args, kwargs), callers in own.values():
            run = operator.methodcaller("__call__", *args, **kwargs)
            dense, *sparse = seconds_of(versions, run, _LAYER_ROUNDS)
            for caller in callers:
                saved[caller] += dense - np.interp(sparsities, _TIMED_SPARSITIES, falling(sparse))
    return saved


def seconds_of(
    modules: Sequence[nn.Module], run: Callable[[nn.Module], object], rounds: int
) -> list[float]:
    """Each one's least time, since other work on the machine only adds to it."""
    devices = {each.device for each in modules[0].parameters()}
    calls = [functools.partial(run, each) for each in modules]
    timers = [functools.partial(time_call, call, devices, _SHORTEST_TURN) for call in calls]
    with evaluating(nn.ModuleList(modules)):
        times = time_in_turns(dict(enumerate(timers)), range(rounds), _SHORTEST_TRIAL / rounds)
    return [min(each) for each in times.values()]


def _pruned(module: nn.Module, rules: Sequence[Rule]) -> nn.Module:
    """A copy that shares the memory of whatever is not pruned."""
    shared: dict[int, Any] = {
        id(each): nn.Parameter(each.data, requires_grad=False) for each in module.parameters()
    }
    # torch.nn.utils.prune leaves computed weights in attributes, which cannot be copied.
    attributes = (value for each in module.modules() for value in vars(each).values())
    shared |= {id(t): t.detach() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}
    pruned = copy.deepcopy(module, shared)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they come again when the recipe is applied
        # Any method leaves patterns that take about as long as this one's, which needs no data.
        sparsify(pruned, Recipe(prune=tuple(replace(rule, method="magnitude") for rule in rules)))
    return pruned


def falling(seconds: Sequence[float]) -> np.ndarray:
    """Fewer weights never take longer, so a rise is noise, and is shared between its two ends."""
    low, high = np.minimum.accumulate(seconds), np.maximum.accumulate(seconds[::-1])[::-1]
    return (low + high) / 2


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.is_contiguous(), value.dtype, value.device
    return value if isinstance(value, bool | int | str) else type(value)
