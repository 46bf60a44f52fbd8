"""What sparsity saves in inference time on this machine: in each layer, and in the whole model."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from sparselayers.core.progress import track
from sparselayers.core.torch_compat import tree_leaves, tree_map_only
from sparselayers.pruning.allocation.planning.layers import Layer
from sparselayers.pruning.calibration.batches import call_model, evaluating, without_fast_path
from sparselayers.pruning.one_shot import sparsify
from sparselayers.pruning.timing import time_call, time_in_turns
from sparselayers.recipe import Recipe, Rule

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# For each sort of module one of them, and its arguments for each signature of call.
_Samples = dict[Hashable, tuple[nn.Module, dict[Hashable, _Arguments]]]
_TIMED_SPARSITIES = (0.2, 0.5, 0.7, 0.85, 0.94, 0.98)
_LAYER_ROUNDS, _MODEL_ROUNDS = 3, 7
# In seconds. A trial must outlast a burst of other work, or it would mislead the whole plan.
_SHORTEST_TURN, _SHORTEST_TRIAL = 0.002, 0.4
# Any method leaves patterns that take about as long as this one's, which needs no data.
_METHOD = "magnitude"


class Timer:
    """Times copies of the model and of its layers on the batch of the median size."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer], batches: Sequence[Any]) -> None:
        self._model, self._layers = model, layers
        self._batch = sorted(batches, key=_size)[len(batches) // 2]

    def speedup(self, sparsities: Mapping[Layer, float]) -> float:
        """Of the whole model. A layer with 0 stays as it is."""
        if not (rules := [layer.rule(each, _METHOD) for layer, each in sparsities.items() if each]):
            return 1.0
        pruned = _pruned(self._model, rules)
        run = functools.partial(call_model, batch=self._batch)
        before, after = seconds_of([self._model, pruned], run, _MODEL_ROUNDS)
        return before / after

    def savings(self, sparsities: np.ndarray) -> dict[Layer, np.ndarray]:
        """The seconds that each layer saves at each sparsity. Equal layers are timed once."""
        calls, samples = self._calls()
        saved: dict[Hashable, np.ndarray] = {}
        for key, (module, inputs) in track(samples.items(), "Timing layers"):
            versions = [module, *(_pruned(module, [_for_root(each)]) for each in _TIMED_SPARSITIES)]
            for signature, arguments in inputs.items():
                run = functools.partial(_call, arguments=arguments)
                dense, *sparse = seconds_of(versions, run, _LAYER_ROUNDS)
                saved[key, signature] = dense - np.interp(
                    sparsities, _TIMED_SPARSITIES, falling(sparse)
                )
        nothing = np.zeros_like(sparsities)
        return {
            layer: sum((count * saved[call] for call, count in calls[layer].items()), nothing)
            for layer in self._layers
        }

    def _calls(self) -> tuple[dict[Layer, Counter[Hashable]], _Samples]:
        """How often each layer makes each sort of call, and a sample of each sort."""
        calls: dict[Layer, Counter[Hashable]] = {layer: Counter() for layer in self._layers}
        samples: _Samples = {}

        def record(layer: Layer, key: Hashable, module: nn.Module, *arguments: Any) -> None:
            signature = tuple(map(_signature, tree_leaves(arguments)))
            inputs = samples.setdefault(key, (module, {}))[1]
            if signature not in inputs:
                inputs[signature] = tree_map_only(Tensor, Tensor.clone, arguments)
            calls[layer][key, signature] += 1

        with evaluating(self._model), without_fast_path(), contextlib.ExitStack() as stack:
            for layer in self._layers:
                for module in layer.modules.values():
                    key = (type(module), repr(module), *map(_signature, module.parameters()))
                    hook = functools.partial(record, layer, key)
                    stack.enter_context(
                        module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
                    )
            call_model(self._model, self._batch)
        return calls, samples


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
        sparsify(pruned, Recipe(prune=tuple(rules)))
    return pruned


def _for_root(sparsity: float) -> Rule:
    return Rule(targets=("re:^$",), sparsity=sparsity, method=_METHOD)


def _call(module: nn.Module, arguments: _Arguments) -> None:
    module(*arguments[0], **arguments[1])


def falling(seconds: Sequence[float]) -> np.ndarray:
    """Fewer weights never take longer, so a rise is noise, and is shared between its two ends."""
    low, high = np.minimum.accumulate(seconds), np.maximum.accumulate(seconds[::-1])[::-1]
    mean: np.ndarray = (low + high) / 2
    return mean


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.is_contiguous(), value.dtype, value.device
    return value if isinstance(value, bool | int | str) else type(value)


def _size(batch: Any) -> int:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return sum(each.numel() for each in leaves if isinstance(each, Tensor))
