"""Run the batches through one block, and accumulate statistics of its layers' inputs."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.analysis import Analysis, Block, Usage
from sparselayers.pruning.calibration.capture import ProductHook
from sparselayers.pruning.calibration.products import Product
from sparselayers.pruning.calibration.replay import BlockRunner, StopForward
from sparselayers.pruning.methods import Job
from sparselayers.pruning.methods.moments import Moments, full_precision

# A convolution's Hessian takes this many positions of each image, or more if the images are few.
_ROWS_PER_SAMPLE, _ROWS_PER_COLUMN = 256, 16


class ErrorSums:
    """Sums of E = (X_dense − X) Wᵀ, the output error that the layers pruned earlier cause."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.cross_term = weight, torch.zeros_like(weight)
        self.total, self.squares = weight.new_zeros(2, len(weight))

    def add(self, rows: Tensor, dense_rows: Tensor) -> None:
        with full_precision(rows.device):
            rows = rows.to(self.weight)
            error = (dense_rows.to(self.weight) - rows) @ self.weight.t()
            self.cross_term.addmm_(error.t(), rows)
        self.total += error.sum(0)
        self.squares += error.square_().sum(0)


@dataclass
class InputStats:
    """What one weight received. The lists have an item for each part, None if it got nothing."""

    use: Usage
    moments: list[Moments | None]  # shared by the layers that have the same input
    error_sums: list[ErrorSums | None]
    gains: Tensor | None = None  # the factor of each row's error


def collect_stats(
    block: Block, jobs: Sequence[Job], runner: BlockRunner, dense: BlockRunner | None = None
) -> dict[Slot, InputStats]:
    """`dense` runs the unpruned model, for the methods that aim at its outputs."""
    analysis = runner.analysis
    numbers, slots = analysis.needed_batches(block, jobs), [job.slot for job in jobs]
    sums = _Accumulator(analysis, jobs, surplus=len(block.spans) / max(len(numbers), 1))
    uses = {slot: analysis.uses[slot] for slot in slots}
    # Rows that a router has chosen are not those of the same tokens in the two models.
    paired = [job.slot for job in jobs if job.method.fits_dense and not uses[job.slot].is_routed]
    for number in numbers if any(use.calls for use in uses.values()) else ():
        span = block.spans[number]
        originals: dict[Slot, list[Product]] = {slot: [] for slot in paired}
        if dense is not None and paired:
            keep = functools.partial(_keep, originals)
            own = {slot: uses[slot] for slot in paired}
            dense.run(number, span, paired, functools.partial(_CountingHook, own, number, keep))
        add = functools.partial(sums.add, number, analysis.masks(number), originals)
        runner.run(number, span, slots, functools.partial(_CountingHook, uses, number, add))
    return sums.inputs


def _keep(originals: dict[Slot, list[Product]], product: Product, call: int) -> None:
    originals[product.slot][call:] = [product._replace(input=product.input.clone())]


class _CountingHook(ProductHook):
    """Numbers each weight's products, and ends the pass after the last one."""

    def __init__(
        self, uses: dict[Slot, Usage], number: int, receive: Callable[[Product, int], None]
    ) -> None:
        self._receive, self._counts = receive, Counter[Slot]()
        self._awaited: dict[tuple[Slot, int | None], int] = {}
        for slot, use in uses.items():
            calls = use.calls.get(number, Counter())
            # An expert that had no token in the analysis may get one now.
            for part in calls if None in calls else range(slot.layout.parts):
                self._awaited[slot, part] = calls[part] or 1

    def before(self, product: Product) -> None:
        self._receive(product, self._counts[product.slot])
        self._counts[product.slot] += 1
        key = (product.slot, product.part)
        if (left := self._awaited.pop(key, 0) - 1) > 0:
            self._awaited[key] = left
        if not self._awaited:
            raise StopForward


class _Accumulator:
    """Weights that get the same input share one Moments."""

    def __init__(self, analysis: Analysis, jobs: Sequence[Job], surplus: float) -> None:
        self._surplus = surplus
        groups: dict[object, list[Job]] = {}
        for job in jobs:
            use, layout = analysis.uses[job.slot], job.slot.layout
            is_plain = len(layout.shape) == 2 and layout.parts == 1 and not use.is_transposed
            groups.setdefault(tuple(use.inputs) if is_plain else job.slot, []).append(job)
        self.inputs: dict[Slot, InputStats] = {}
        self._needs_hessian: dict[Slot, bool] = {}  # for the first weight of each input, which sums
        for group in groups.values():
            self._needs_hessian[group[0].slot] = any(job.method.needs_hessian for job in group)
            moments: list[Moments | None] = [None] * group[0].slot.layout.parts
            for job in group:
                use = analysis.uses[job.slot]
                self.inputs[job.slot] = InputStats(use, moments, [None] * len(moments))

    def add(
        self,
        number: int,
        masks: list[Tensor],
        originals: dict[Slot, list[Product]],
        product: Product,
        call: int,
    ) -> None:
        slot, inputs = product.slot, self.inputs[product.slot]
        if inputs.use.calls and product.is_transposed != inputs.use.is_transposed:
            return
        rows_of = functools.partial(self._rows_by_part, masks, (number, call))
        same = [
            rows_of(original)
            for original in originals.get(slot, [])[call : call + 1]
            if original.part == product.part and _differ(original.input, product.input)
        ]
        for (part, rows), *dense in zip(rows_of(product), *same, strict=True):
            if slot in self._needs_hessian:
                self._moments(slot, part, rows.shape[1]).add(rows)
            if dense:
                self._error_sums(slot, part).add(rows, dense[0][1])

    def _rows_by_part(
        self, masks: list[Tensor], seed: tuple[int, int], product: Product
    ) -> Iterator[tuple[int, Tensor]]:
        slot, use = product.slot, self.inputs[product.slot].use
        layout, share = slot.layout, 1.0
        if layout.positions > 1 and self._needs_hessian[slot] and use.rows:
            least = _ROWS_PER_COLUMN * layout.matrix_shape[1] * self._surplus
            share = max(_ROWS_PER_SAMPLE * use.samples, least) / use.rows
        parts = range(layout.parts) if product.part is None else [product.part]
        generator = np.random.default_rng(seed) if share < 1 else None
        for chunk in product.rows(masks):
            if generator is not None:
                chosen = np.flatnonzero(generator.random(chunk.shape[1]) < share)
                chunk = chunk[:, torch.from_numpy(chosen).to(chunk.device)]
            if chunk.shape[1]:
                yield from zip(parts, chunk.expand(len(parts), -1, -1), strict=True)

    def _moments(self, slot: Slot, part: int, features: int) -> Moments:
        moments, is_full = self.inputs[slot].moments, self._needs_hessian[slot]
        with lasting_tensors():
            moments[part] = found = moments[part] or Moments(features, is_full, slot.parameter)
        return found

    def _error_sums(self, slot: Slot, part: int) -> ErrorSums:
        inputs = self.inputs[slot]
        if not any(inputs.error_sums):
            matrix = slot.layout.as_matrix(slot.stock_tensor().detach())
            matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
            matrix = matrix.t() if inputs.use.is_transposed else matrix
            inputs.error_sums = [ErrorSums(rows) for rows in matrix.chunk(slot.layout.parts)]
        return inputs.error_sums[part]  # type: ignore[return-value]


def _differ(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors have one shape and not the same entries."""
    is_like = not (one.is_nested or other.is_nested) and one.shape == other.shape
    return is_like and not torch.equal(one, other)
