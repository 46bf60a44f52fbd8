"""Let modules be, for a while, what they were earlier.

A deep copy would double the weights, and many a model cannot be copied at all.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from sparselayers.core.process import finish
from sparselayers.nn.conversion.change import become
from sparselayers.nn.formats.weight import SparseWeight


class Snapshot:
    """Shares the matrices' memory, which pruning lets go of but never writes to."""

    def __init__(self, root: nn.Module) -> None:
        frozen = functools.cache(_frozen)  # what is tied stays tied
        self._states = {each: (type(each), _attributes_of(each, frozen)) for each in root.modules()}

    def parameters_of(self, module: nn.Module) -> dict[str, Any]:
        """What is put in here takes the place of the module's parameters."""
        parameters: dict[str, Any] = self._states[module][1]["_parameters"]
        return parameters

    @contextlib.contextmanager
    def swapped_in(self, roots: Iterable[nn.Module]) -> Iterator[None]:
        modules = dict.fromkeys(module for root in roots for module in root.modules())
        present = [(module, type(module), vars(module)) for module in modules]
        try:
            for module in modules:
                become(module, *self._states[module])
            yield
        finally:
            finish(lambda: [become(*state) for state in present])  # type: ignore[func-returns-value]


def _attributes_of(module: nn.Module, frozen: Callable[..., Any]) -> dict[str, Any]:
    attributes = dict(vars(module))
    attributes.pop("_observers", None)  # RigL's must see the user's backward passes alone
    for store in ("_parameters", "_buffers"):
        attributes[store] = {key: frozen(each) for key, each in attributes[store].items()}
    if weights := attributes.get("_sparse_weights"):
        attributes["_sparse_weights"] = {name: _twin(weight) for name, weight in weights.items()}
    return attributes


def _frozen(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or nn.parameter.is_lazy(tensor) or not tensor.is_floating_point():
        return tensor
    data = tensor.detach().clone() if tensor.dim() < 2 or tensor.is_inference() else tensor.detach()
    return nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data


def _twin(weight: SparseWeight) -> SparseWeight:
    twin = object.__new__(SparseWeight)
    vars(twin).update(vars(weight))
    return twin
