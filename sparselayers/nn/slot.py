"""One weight of one module, seen alike whether it is dense, masked, sparse or int8."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern
from sparselayers.nn.conversion.kinds import Kind, kind_of
from sparselayers.nn.formats.int8_weight import Int8Weight, int8_weights
from sparselayers.nn.formats.weight import Layout, SparseWeight, sparse_weights


class Slot(NamedTuple):
    module: Any
    name: str = "weight"  # in the stock module

    @property
    def kind(self) -> Kind:
        if (kind := kind_of(self.module)) is None:
            raise TypeError(f"a {type(self.module).__name__} has no sparse counterpart.")
        return kind

    @property
    def is_sparse(self) -> bool:
        return self.name in sparse_weights(self.module)

    @property
    def sparse(self) -> SparseWeight:
        return sparse_weights(self.module)[self.name]

    @property
    def is_int8(self) -> bool:
        """An int8 weight has no pattern and no values, and does not count as `is_sparse`."""
        return self.name in int8_weights(self.module)

    @property
    def int8(self) -> Int8Weight:
        return int8_weights(self.module)[self.name]

    @property
    def converted(self) -> Any:
        """`sparse` or `int8`, or None for a weight that is neither."""
        return sparse_weights(self.module).get(self.name) or int8_weights(self.module).get(
            self.name
        )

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
        """How many matrices the weight is packed as in int8."""
        return self.layout.parts if self.kind.packs_each_part else 1

    @property
    def is_sharded(self) -> bool:
        # After a forward, FSDP2 may leave whole values in place of the shard.
        return hasattr(self.parameter, "device_mesh") or is_fsdp_managed(self.module)

    def stock_tensor(self) -> Any:
        """The dense tensor that the next forward would use. It requires grad if it is trained."""
        with torch.enable_grad():
            if self.is_sparse:
                return self.layout.as_stock(SparseMatrix(self.pattern, self.parameter).to_dense())
            if self.is_int8:
                return self.layout.as_stock(self.int8.dequantized_in(self.module))
            # torch.nn.utils.prune refreshes the attribute only when the module is called.
            mask = self.mask
            return getattr(self.module, self.name) if mask is None else self.parameter * mask

    def label(self, path: str) -> str:
        """Its name in reports, given the module's."""
        return path if self.name == "weight" else f"{path}.{self.name}".lstrip(".")

    def holders(self) -> list[Slot]:
        """Every slot of a sparse layer with this very Parameter, this one first."""
        modules = (self.sparse.holders or ()) if self.is_sparse else ()
        slots = [Slot(module, name) for module in modules for name in sparse_weights(module)]
        return [self, *(s for s in slots if s != self and s.parameter is self.parameter)]


def is_fsdp_managed(module: nn.Module) -> bool:
    return hasattr(module, "_is_fsdp_managed_module")


def slots_of(module: nn.Module) -> list[Slot]:
    kind = kind_of(module)
    return [Slot(module, name) for name in kind.weight_names(module)] if kind else []


def is_converted(module: nn.Module) -> bool:
    """Whether it has sparse or int8 weights, which a stock loader would not find."""
    return bool(sparse_weights(module) or int8_weights(module))


def int8_slots(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    """Each int8 weight, with the name of its module."""
    for path, module in model.named_modules():
        yield from ((path, Slot(module, name)) for name in int8_weights(module))


def sparse_slots(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    """Each sparse weight, with the name of its module."""
    for path, module in model.named_modules():
        if sparse_weights(module):
            yield from ((path, slot) for slot in slots_of(module) if slot.is_sparse)
