"""Temporarily restore the unpruned weights.

A deep copy would double the memory, and many models cannot be copied at all.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from sparselayers.nn.conversion.change import temporarily


class Snapshot:
    """The modules' state, with frozen aliases of their parameters.

    It shares the matrices' memory, which pruning releases but never writes to. No optimizer, hook
    or DDP wrapper sees the aliases' gradients.
    """

    def __init__(self, root: nn.Module) -> None:
        frozen = functools.cache(_frozen)  # what is tied stays tied
        self._states = {each: (type(each), _attributes_of(each, frozen)) for each in root.modules()}

    def swapped_in(self, roots: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
        return temporarily({each: self._states[each] for root in roots for each in root.modules()})


def _attributes_of(module: nn.Module, frozen: Callable[..., Any]) -> dict[str, Any]:
    attributes = dict(vars(module))
    attributes.pop("_observers", None)  # RigL's must see the user's backward passes alone
    for store in ("_parameters", "_buffers"):
        attributes[store] = {key: frozen(each) for key, each in attributes[store].items()}
    if weights := attributes.get("_sparse_weights"):
        attributes["_sparse_weights"] = {
            name: copy.copy(weight) for name, weight in weights.items()
        }
    return attributes


def _frozen(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or nn.parameter.is_lazy(tensor):
        return tensor
    # What was made in inference mode is cloned, since it cannot be saved for a backward pass.
    if not (tensor.is_floating_point() or tensor.is_inference()):
        return tensor
    data = tensor.detach().clone() if tensor.dim() < 2 or tensor.is_inference() else tensor.detach()
    return nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
