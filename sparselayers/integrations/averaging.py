"""Exponential moving averages of models that hold sparse layers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from sparselayers.checkpoint import load_state_dict
from sparselayers.core.torch_compat import foreach_copy_, foreach_lerp_, uncompiled
from sparselayers.integrations.wrapping import Stock, wrap
from sparselayers.nn.conversion.change import change
from sparselayers.nn.conversion.convert import adapt_parents
from sparselayers.nn.formats.weight import weights_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.selection.targets import unwrapped


class MovingAverage:
    """An exponential moving average of a model, which follows every change of its patterns.

    `module` is the average, in eval mode. It is in float32 where the model is in 16 bits, which
    would round the updates away. A weight that is pruned leaves it, and one that grows starts at 0.

    Args:
        model: Any module, pruned or yet to be.
        decay: The share of the average that each update keeps. The attribute may be changed.

    Example:
        >>> model = nn.Linear(8, 8)
        >>> average = sl.MovingAverage(model, decay=0.99)
        >>> report = sl.sparsify(model, 0.75)
        >>> average.update()
        >>> average.module.nnz
        16
    """

    def __init__(self, model: nn.Module, decay: float = 0.999) -> None:
        self._model, self.decay = unwrapped(model), _checked(decay)
        self.module = copy.deepcopy(self._model).eval().requires_grad_(False)
        for each in _tensors(self.module).values():
            each.data = each.float() if each.dtype in (torch.float16, torch.bfloat16) else each.data

    @uncompiled
    def update(self) -> None:
        """Take the model's present weights and buffers in. Call it after `pruner.step()`."""
        _follow(self.module, self._model)
        own, given = _tensors(self.module), _tensors(self._model)
        shapes = [{(key, each.shape) for key, each in side.items()} for side in (own, given)]
        if differing := shapes[0] ^ shapes[1]:
            raise RuntimeError(
                f"expected the model to have its average's tensors, but {min(differing)[0]!r} "
                "differs. After such a change, make a new MovingAverage."
            )
        for average, source in {own[key]: given[key].to(own[key]) for key in own}.items():
            # A constant buffer may be a mask, whose infinities would turn into NaN.
            if isinstance(average, nn.Parameter) or not torch.equal(average, source):
                _update(_checked(self.decay), [average], [source], None)

    def state_dict(self) -> dict[str, Any]:
        """That of `module`, which `sl.load_state_dict` also loads into a dense model."""
        return self.module.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved average, with the patterns that it had."""
        load_state_dict(self.module, state)


def _follow(average: nn.Module, model: nn.Module) -> None:
    """Give `average` the patterns of `model`. A weight that is new to it starts at zero."""
    twins = dict(average.named_modules())
    pairs = {module: twins[path] for path, module in model.named_modules() if path in twins}
    classes = list(map(type, twins.values()))
    for module, twin in pairs.items():
        for name in weights_of(module) | weights_of(twin):
            source, own = Slot(module, name), Slot(twin, name)
            if source.is_quantized != own.is_quantized:
                raise RuntimeError("only one of a model and its average is quantised.")
            both = tuple(each.pattern if each.is_sparse else None for each in (source, own))
            # A tuple compares by identity first, so equal patterns are read only once.
            if not (own.is_sparse and own.sparse.followed == both) and both[0] != both[1]:
                tied = [Slot(pairs[each], key) for each, key in source.holders() if each in pairs]
                change(own, copy.copy(both[0]), tied=tied)
            if own.is_sparse:
                own.sparse.followed = both[0], own.pattern
    if classes != list(map(type, twins.values())):
        adapt_parents(average)


def _tensors(model: nn.Module) -> dict[str, Any]:
    """The parameters and the saved buffers, other than those of sparse and quantised weights."""
    return {
        f"{path}.{key}".lstrip("."): each
        for path, module in model.named_modules()
        for key, each in (module._parameters | module._buffers).items()
        if each is not None and key not in module._non_persistent_buffers_set
        if not any(key in weight.keys[1:] for weight in weights_of(module).values())
    }


@cache
def wrap_averaged_model() -> None:
    @wrap(AveragedModel, "update_parameters")
    def update_parameters(stock: Stock, self: AveragedModel, model: nn.Module) -> None:
        _follow(unwrapped(self.module), unwrapped(model))
        stock(self, model)


def _checked(decay: float) -> float:
    if not 0 <= decay <= 1:
        raise ValueError(f"expected a decay from 0 to 1, got {decay}.")
    return decay


def ema_multi_avg_fn(decay: float = 0.999) -> Callable[..., None]:
    """A `multi_avg_fn` for torch's AveragedModel that averages floats and copies integers.

    With `use_buffers=True`, torch's own would average a sparse layer's indices and spoil them.

    Args:
        decay: The share of the average that each update keeps, from 0 to 1.

    Example:
        >>> from torch.optim.swa_utils import AveragedModel
        >>> layer, update = sl.SparseLinear(8, 8), sl.ema_multi_avg_fn(0.99)
        >>> average = AveragedModel(layer, multi_avg_fn=update, use_buffers=True)
        >>> average.update_parameters(layer)
    """
    return _Update(_update, _checked(decay))


class _Update(partial[None]):
    def __reduce__(self) -> Any:
        return ema_multi_avg_fn, self.args  # a pickle holds only public names


@torch.no_grad()
def _update(decay: float, averages: Sequence[Tensor], sources: Sequence[Tensor], _: Any) -> None:
    # AveragedModel groups its tensors by device and dtype.
    if averages[0].is_floating_point() or averages[0].is_complex():
        foreach_lerp_(list(averages), list(sources), 1 - decay)
    else:
        foreach_copy_(list(averages), list(sources))
