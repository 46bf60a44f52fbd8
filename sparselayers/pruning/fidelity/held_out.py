"""Set a tenth of the calibration data aside, to measure on it what pruning cost."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from sparselayers.core.torch_compat import tree_leaves, tree_map_only
from sparselayers.pruning.calibration.batches import (
    as_arguments,
    as_batches,
    evaluating,
    samples_in,
    try_batch,
)
from sparselayers.pruning.fidelity.outputs import UnreadableOutput, outputs_of
from sparselayers.pruning.fidelity.scores import Reference
from sparselayers.pruning.report import Report, summary

_ONE_IN = 10
_ROUNDING = 0.03  # of a result, between two batch sizes in 16 bits
_TOO_FEW = (
    f"it takes {_ONE_IN} samples, or {_ONE_IN} batches where the samples do not lie along the "
    "first dimension of every input."
)


@dataclass(frozen=True)
class Split:
    """The batches to calibrate on, and the dense outputs for the rest or why there are none."""

    batches: list[Any]
    reference: Reference | str = ""

    def report(self, model: nn.Module) -> Report:
        """The model's summary, with the fidelity that it has by now."""
        found: Any = self.reference
        try:
            found = found if isinstance(found, str) else found.score(model)
        except UnreadableOutput as error:  # such as a detector's, which finds other objects
            found = str(error)
        return replace(summary(model), held_out=found)


def hold_out(model: nn.Module, calibration: Iterable[Any] | Split) -> Split:
    """Draw samples at random, since data may be sorted, and record the model's outputs."""
    if isinstance(calibration, Split):
        return calibration
    batches = as_batches(calibration)
    try:
        with evaluating(model):
            kept, held = _split(model, batches)
        return Split(kept, Reference(model, held) if held else _TOO_FEW)
    except UnreadableOutput as error:
        return Split(batches, str(error))


def _split(model: nn.Module, batches: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
    samples = [samples_in(model, batch) for batch in batches]
    several = [n for n, own in enumerate(samples) if len(own) > 1 and _is_stack(model, batches[n])]
    can_cut = all(_are_independent(model, n, batches[n], samples[n]) for n in several[:1])
    divisible = set(several if can_cut else ())
    units = [
        (number, unit)
        for number, own in enumerate(samples)
        for unit in ([[each] for each in own] if number in divisible else [own])
    ]
    random.Random(0).shuffle(units)
    left, chosen = sum(map(len, samples)) // _ONE_IN, dict[int, set[int]]()
    for number, unit in units:
        if 0 < len(unit) <= left:
            left -= len(unit)
            chosen.setdefault(number, set()).update(unit)
    kept, held = dict(enumerate(batches)), {}
    for number, own in sorted(chosen.items()):
        if rest := [each for each in samples[number] if each not in own]:
            kept[number] = _take(model, batches[number], rest)
            held[number] = _take(model, batches[number], sorted(own))
        else:
            held[number] = kept.pop(number)
    return list(kept.values()), held


def _is_stack(model: nn.Module, batch: Any) -> bool:
    """Whether all the batch's data is in ordinary tensors of one length."""
    leaves = tree_leaves(as_arguments(model, batch))
    tensors = [each for each in leaves if isinstance(each, Tensor) and each.dim()]
    is_plain = all(isinstance(leaf, Tensor | bool | int | float | str | None) for leaf in leaves)
    is_plain = is_plain and not any(each.is_nested or each.is_sparse_csr for each in tensors)
    return is_plain and len({len(each) for each in tensors}) == 1


def _are_independent(model: nn.Module, number: int, batch: Any, samples: list[int]) -> bool:
    """Whether a sample's output is the same without its neighbour, unlike a time step's."""

    def rows_for(positions: list[int]) -> Tensor:
        rows = outputs_of(model, number, _take(model, batch, positions))["main"].rows
        return rows.float().nan_to_num(0, 0, 0)

    try:
        both, alone = rows_for(samples[:2]), rows_for(samples[1:2])
    except ValueError:
        try_batch(model, number, batch)  # raises if the batch is at fault
        return False
    is_like = len(both) > len(alone) > 0 and both.shape[1] == alone.shape[1]
    return is_like and bool((both[-len(alone) :] - alone).norm() <= _ROUNDING * alone.norm())


def _take(model: nn.Module, batch: Any, positions: list[int]) -> Any:
    arguments = as_arguments(model, batch)
    return tree_map_only(Tensor, lambda each: each[positions] if each.dim() else each, arguments)
