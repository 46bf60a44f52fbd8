"""One weight of one module, seen alike whether it is dense, masked, sparse or quantised."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparselayers.core.pattern import SparsityPattern
from sparselayers.nn.conversion.kinds import Kind, kind_of
from sparselayers.nn.formats.weight import Layout, SparseWeight, weights_of


class Slot(NamedTuple):
    module: Any
    name: str = "weight"  # in the stock module

    @property
    def kind(self) -> Kind:
        if (kind := kind_of(self.module)) is None:
            raise TypeError(f"a {type(self.module).__name__} has no sparse counterpart.")
        return kind

    @property
    def converted(self) -> Any:
        """Its `Weight`, of any format, or None if it is dense."""
        return weights_of(self.module).get(self.name)

    @property
    def format(self) -> Any:
        return type(self.converted) if self.converted else None

    @property
    def is_sparse(self) -> bool:
        """Whether it has a pattern and float values. A quantised weight has neither."""
        return isinstance(self.converted, SparseWeight)

    @property
    def sparse(self) -> SparseWeight:
        return weights_of(self.module)[self.name]

    @property
    def is_quantized(self) -> bool:
        return bool(self.converted and self.converted.is_quantized)

    @property
    def pattern(self) -> SparsityPattern:
        return self.sparse.pattern_in(self.module)

    @property
    def mask(self) -> Tensor | None:
        """The mask of torch.nn.utils.prune, if that has pruned this weight."""
        is_masked = f"{self.name}_orig" in self.module._parameters
        return getattr(self.module, f"{self.name}_mask", None) if is_masked else None

    @property
    def key(self) -> str:
        """What the module calls the Parameter behind the weight."""
        return self.keys[0]

    @property
    def keys(self) -> tuple[str, ...]:
        """`key`, and those of the buffers that go with it."""
        if weight := self.converted:
            return weight.keys
        return (self.name,) if self.mask is None else (f"{self.name}_orig", f"{self.name}_mask")

    @property
    def parameter(self) -> Any:
        """None if the weight is computed, as by a parametrization."""
        key, parameters = self.key, self.module._parameters
        return parameters[key] if key in parameters else None  # noqa: SIM401  (TorchScript's)

    @property
    def layout(self) -> Layout:
        if weight := self.converted:
            return weight.layout
        return self.kind.layout(self.module, self.name, tuple(getattr(self.module, self.key).shape))

    @property
    def pieces(self) -> int:
        """How many matrices the weight is packed as when it is quantised."""
        return self.layout.parts if self.kind.packs_each_part else 1

    @property
    def is_sharded(self) -> bool:
        # After a forward, FSDP2 may leave whole values in place of the shard.
        is_managed = hasattr(self.module, "_is_fsdp_managed_module")
        return is_managed or hasattr(self.parameter, "device_mesh")

    def stock_tensor(self) -> Any:
        """The dense tensor that the next forward would use. It requires grad if it is trained."""
        with torch.enable_grad():
            if weight := self.converted:
                return weight.layout.as_stock(weight.matrix_in(self.module))
            # torch.nn.utils.prune refreshes the attribute only when the module is called.
            mask = self.mask
            return getattr(self.module, self.name) if mask is None else self.parameter * mask

    def label(self, path: str) -> str:
        """Its name in reports, given the module's."""
        return path if self.name == "weight" else f"{path}.{self.name}".lstrip(".")

    def holders(self) -> list[Slot]:
        """Every slot that is not dense and has this very Parameter, this one first."""
        modules = (self.converted.holders or ()) if self.converted else ()
        slots = [Slot(module, name) for module in modules for name in weights_of(module)]
        return [self, *(s for s in slots if s != self and s.parameter is self.parameter)]


def slots_of(module: nn.Module) -> list[Slot]:
    kind = kind_of(module)
    return [Slot(module, name) for name in kind.weight_names(module)] if kind else []


def is_converted(module: nn.Module) -> bool:
    """Whether it has sparse or quantised weights, which a stock loader would not find."""
    return bool(weights_of(module))


def converted_slots(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    """Each weight that is not dense, with the name of its module."""
    for path, module in model.named_modules():
        if weights_of(module):
            yield from ((path, slot) for slot in slots_of(module) if slot.converted)


def sparse_slots(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    return ((path, slot) for path, slot in converted_slots(model) if slot.is_sparse)


def quantized_slots(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    return ((path, slot) for path, slot in converted_slots(model) if slot.is_quantized)
