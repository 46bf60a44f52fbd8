"""Run the batches through one block, and accumulate statistics of its layers' inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.indexing import widened
from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.analysis import Analysis, Block, Usage
from sparselayers.pruning.calibration.capture import capture_products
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

    slot: Slot
    use: Usage
    moments: list[Moments | None]  # shared by the layers that have the same input
    error_sums: list[ErrorSums | None]
    gains: Tensor | None  # the factor of each row's error
    share: float = 1.0  # of the rows that are sampled

    def add_inputs(self, part: int, rows: Tensor, needs_hessian: bool) -> None:
        with lasting_tensors():
            own = self.moments[part] or Moments(rows.shape[1], needs_hessian, self.slot.parameter)
        own.add(rows)
        self.moments[part] = own

    def add_errors(self, part: int, rows: Tensor, dense_rows: Tensor) -> None:
        if not any(self.error_sums):
            matrix = dense_matrix(self.slot)
            matrix = matrix.t() if self.use.is_transposed else matrix
            self.error_sums = [ErrorSums(each) for each in matrix.chunk(len(self.moments))]
        self.error_sums[part].add(rows, dense_rows)  # type: ignore[union-attr]


def dense_matrix(slot: Slot) -> Tensor:
    return widened(slot.layout.as_matrix(slot.stock_tensor().detach()))


def collect_stats(
    block: Block,
    jobs: Sequence[Job],
    gains: Mapping[Slot, Tensor],
    runner: BlockRunner,
    dense: BlockRunner | None = None,
) -> dict[Slot, InputStats]:
    """`dense` runs the unpruned model, for the methods that aim at its outputs."""
    analysis, numbers = runner.analysis, runner.analysis.needed_batches(block, jobs)
    stats: dict[Slot, InputStats] = {}
    firsts: dict[object, Slot] = {}  # of the weights with each input, the one that sums it
    needs_hessian: dict[Slot, bool] = {}  # for each of those
    for job in jobs:
        slot, use, layout = job.slot, analysis.uses[job.slot], job.slot.layout
        is_plain = len(layout.shape) == 2 and layout.parts == 1 and not use.is_transposed
        first = firsts.setdefault(tuple(use.inputs) if is_plain else slot, slot)
        needs_hessian[first] = needs_hessian.get(first) or job.method.needs_hessian
        moments: Any = stats[first].moments if first in stats else [None] * layout.parts
        stats[slot] = InputStats(slot, use, moments, [None] * layout.parts, gains.get(slot))
        if layout.positions > 1 and job.method.needs_hessian and use.rows:
            least = _ROWS_PER_COLUMN * layout.matrix_shape[1] * (len(block.spans) / len(numbers))
            stats[slot].share = max(_ROWS_PER_SAMPLE * use.samples, least) / use.rows

    def keep(product: Product, call: int) -> None:
        originals[product.slot, call] = product._replace(input=product.input.clone())

    def add(product: Product, call: int) -> None:
        own, original = stats[product.slot], originals.get((product.slot, call))
        if own.use.calls and product.is_transposed != own.use.is_transposed:
            return
        sides = [product, original] if original and _differ(original, product) else [product]
        chunks = (rows_by_part(side, masks, own.share, (number, call)) for side in sides)
        for (part, rows), *same in zip(*chunks, strict=True):
            if own.slot in needs_hessian:
                own.add_inputs(part, rows, needs_hessian[own.slot])
            if same:
                own.add_errors(part, rows, same[0][1])

    # Rows that a router has chosen are not those of the same tokens in the two models.
    paired = [j.slot for j in jobs if j.method.fits_dense and not stats[j.slot].use.is_routed]
    for number in numbers if any(each.use.calls for each in stats.values()) else ():
        originals: dict[tuple[Slot, int], Product] = {}
        span, masks = block.spans[number], analysis.masks(number)
        if dense is not None and paired:
            dense.run(number, span, partial(_counting, analysis, number, paired, keep))
        runner.run(number, span, partial(_counting, analysis, number, list(stats), add))
    return stats


def _counting(
    analysis: Analysis, number: int, slots: list[Slot], receive: Callable[[Product, int], None]
) -> AbstractContextManager[None]:
    """Capture and number each weight's products in a batch, and end the pass after the last."""
    counts, awaited = Counter[Slot](), dict[tuple[Slot, int | None], int]()
    for slot in slots:
        calls = analysis.uses[slot].calls.get(number, Counter())
        # An expert that had no token in the analysis may get one now.
        for part in calls if None in calls else range(slot.layout.parts):
            awaited[slot, part] = calls[part] or 1

    def before(product: Product) -> None:
        receive(product, counts[product.slot])
        counts[product.slot] += 1
        if (left := awaited.pop((product.slot, product.part), 0) - 1) > 0:
            awaited[product.slot, product.part] = left
        if not awaited:
            raise StopForward

    return capture_products(slots, before)


def rows_by_part(
    product: Product, masks: list[Tensor], share: float = 1, seed: tuple[int, int] = (0, 0)
) -> Iterator[tuple[int, Tensor]]:
    parts = range(product.slot.layout.parts) if product.part is None else [product.part]
    generator = np.random.default_rng(seed) if share < 1 else None
    for chunk in product.rows(masks):
        if generator is not None:
            chosen = np.flatnonzero(generator.random(chunk.shape[1]) < share)
            chunk = chunk[:, torch.from_numpy(chosen).to(chunk.device)]
        if chunk.shape[1]:
            yield from zip(parts, chunk.expand(len(parts), -1, -1), strict=True)


def _differ(one: Product, other: Product) -> bool:
    """Whether the inputs of two products have one part and shape, and not the same entries."""
    if one.part != other.part or one.input.is_nested or other.input.is_nested:
        return False
    return one.input.shape == other.input.shape and not torch.equal(one.input, other.input)
