"""The base of the layers whose weights have names of their own, and may each be sparse or dense."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from sparselayers.core.pattern import SparsityPattern
from sparselayers.nn.conversion.change import change
from sparselayers.nn.module import SparseModule
from sparselayers.nn.slot import Slot, slots_of, sparse_slots

Patterns = Mapping[str, SparsityPattern] | SparsityPattern | None


class CompositeLayer(SparseModule):
    """A sparse weight `w` is the parameter `w_values` and two buffers, and `w` is read-only."""

    @property
    def pattern(self) -> dict[str, SparsityPattern]:
        """Those of the sparse weights, by the names that reports give them."""
        return {slot.label(path): slot.pattern for path, slot in sparse_slots(self)}

    def _slots(self) -> Iterable[tuple[str, Slot]]:
        return sparse_slots(self)

    def _stored(self, name: str) -> Tensor:
        """A sparse weight's values, or else the tensor of that name."""
        weight = self._sparse_weights.get(name)
        stored: Tensor = getattr(self, name) if weight is None else weight.values_in(self)
        return stored

    def _start_as(self, stock: nn.Module) -> None:
        """Begin a constructor with a stock module on the meta device, which checked the sizes."""
        vars(self).update(vars(stock))
        Slot(self).kind.to_sparse(vars(self))

    def _start_sparse(
        self,
        sparsity: float,
        pattern: Patterns,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        """Finish a constructor that built the stock module on the meta device. No value is set."""
        slots = {s.label(path): s for path, m in self.named_modules() for s in slots_of(m)}
        given = pattern if isinstance(pattern, Mapping) else {}
        if given.keys() - slots.keys() or (pattern is not None and given is not pattern):
            found = list(given) if given else type(pattern).__name__
            raise TypeError(f"expected patterns in a dict with keys of {list(slots)}, got {found}.")
        like = self._empty_like(next(iter(given.values()), None), device, dtype)
        for name, slot in slots.items():
            own = self._first_pattern(slot.layout.matrix_shape, sparsity, given.get(name), like)
            change(slot, own, like.new_empty(own.nnz))
        for module in self.modules():
            for key, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_meta:
                    setattr(module, key, nn.Parameter(like.new_empty(parameter.shape)))
