"""Find the layers that int8 would harm, slow down or enlarge."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.inference.input_factors import has_uneven_columns
from sparselayers.nn.conversion.change import Holding, Holdings, trying
from sparselayers.nn.conversion.convert import adapt_parents
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.pruning.calibration.batches import evaluating, random_subset
from sparselayers.pruning.fidelity.outputs import outputs_of

_LEAST_DENSITY = 0.02
_PADDING_BYTES = 4096  # a small layer may grow by this much, since it is padded to whole chunks
_MANY_INPUTS = 256
_TOLERANCE = 0.05  # of the outputs' standard deviation
_ROWS = 256  # of outputs, which suffice to measure an error


def why_slower(slot: Slot) -> str | None:
    if slot.layout.parts > slot.pieces:
        return "a grouped convolution is slower in int8"
    if slot.is_sparse and slot.pattern.nnz < _LEAST_DENSITY * math.prod(slot.layout.shape):
        return "above 98% sparsity, int8 is slower or larger"
    return None


def is_larger(slot: Slot, holding: Holding) -> bool:
    in_float = sum(getattr(slot.module, key).nbytes for key in slot.keys)
    return sum(each.nbytes for each in holding.buffers) > in_float + _PADDING_BYTES


def input_layers(model: nn.Module) -> Iterator[Slot]:
    """The weights that may read the model's inputs, as no earlier module has outputs that fit.

    A layer that is passed on its own is not among them.
    """
    if sum(bool(slots_of(module)) for module in model.modules()) < 2:
        return
    widths: set[int] = set()
    for module in model.modules():
        for slot in (slots := slots_of(module)):
            layout = slot.layout
            outputs, inputs = layout.matrix_shape[0], layout.matrix_shape[1] // layout.positions
            # Flattening multiplies a width, and a gate or a split divides it.
            if inputs and not any(inputs % each == 0 or each % inputs == 0 for each in widths):
                yield slot
            widths.add(inputs if slot.kind.is_table else outputs // slot.pieces)
        if not slots:  # a norm, for example
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            widths.update(each.shape[-1] for each in own if each.dim())
        widths -= {0, 1}


def may_be_raw(slot: Slot) -> bool:
    """Whether an input layer may read a table, whose columns have units of their own.

    Its weights need not show it: training can leave them even while the inputs differ 1,000-fold.
    """
    layout = slot.layout
    if layout.matrix_shape[1] // layout.positions < _MANY_INPUTS:
        return True
    return has_uneven_columns(slot, layout.as_matrix(slot.stock_tensor().detach()))


class OutputError:
    """Measures how far int8 layers move a model's outputs, on some of the batches."""

    def __init__(self, model: nn.Module, batches: list[Any]) -> None:
        self._model, self._batches = model, batches
        self._expected: dict[int, list[Tensor]] = {}  # by the number of the batch
        order = torch.randperm(len(batches), generator=torch.Generator(), device="cpu")
        for number in order.tolist():
            self._expected[number] = self._outputs(number)
            if sum(min(map(len, each)) for each in self._expected.values()) >= _ROWS:
                break

    def harmful(self, units: Sequence[Holdings]) -> list[Slot]:
        """The weights of the units that exceed the tolerance on their own, found by bisection."""
        holdings = {slot: each for unit in units for slot, each in unit.items()}
        if not holdings or self._error(holdings) <= _TOLERANCE:
            return []
        half = len(units) // 2
        return self.harmful(units[:half]) + self.harmful(units[half:]) if half else list(holdings)

    def _error(self, holdings: Holdings) -> float:
        try:
            with trying(holdings):
                adapt_parents(self._model)
                found = [self._outputs(number) for number in self._expected]
        finally:
            adapt_parents(self._model)
        pairs: dict[tuple[int, int], list[Tensor]] = {}
        for outputs, expected in zip(found, self._expected.values(), strict=True):
            if [each.shape for each in outputs] != [each.shape for each in expected]:
                return math.inf
            for place, pair in enumerate(zip(outputs, expected, strict=True)):
                pairs.setdefault((place, pair[0].shape[1]), []).append(torch.stack(pair))
        return max(_relative_error(*torch.cat(each, 1)) for each in pairs.values())

    def _outputs(self, number: int) -> list[Tensor]:
        """Some rows of each float output, without padding."""
        with evaluating(self._model), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            outputs = outputs_of(self._model, number, self._batches[number])
        return [
            rows[random_subset(range(len(rows)), _ROWS)].float().cpu()
            for rows, _ in outputs.values()
        ]


def _relative_error(found: Tensor, expected: Tensor) -> float:
    is_finite = expected.isfinite()  # a model may mask its logits with -inf
    found, expected = (each.double().where(is_finite, 0) for each in (found, expected))
    spread = (expected - expected.mean(0)).norm() or expected.norm()
    return float(((found - expected).norm() / spread.clamp(min=1e-300)).nan_to_num(math.inf))
