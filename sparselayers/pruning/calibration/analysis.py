"""Run the unpruned model once, to check the batches and to record how each weight is used."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparselayers.core.progress import track
from sparselayers.core.torch_compat import version_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.batches import (
    as_arguments,
    evaluating,
    random_subset,
    tensors_in,
    token_masks,
    try_batch,
)
from sparselayers.pruning.calibration.blocks import BlockRouter, find_units
from sparselayers.pruning.calibration.capture import ProductHook, capture_products
from sparselayers.pruning.calibration.products import Product
from sparselayers.pruning.calibration.tracing import NormFinder, Trace, Tracer
from sparselayers.pruning.methods import Job

# Beyond both of these, more data hardly changes a fit to the dense outputs.
_AMPLE_SAMPLES, _AMPLE_ROWS_PER_INPUT = 128, 100


class Span(NamedTuple):
    """The steps of one batch that a block needs."""

    finished: int  # the steps before this one will not change any more
    last: int  # the last step that concerns the block


@dataclass
class Usage:
    """How the batches use one weight."""

    calls: dict[int, Counter[int | None]] = field(default_factory=dict)  # by batch and part
    inputs: list[int] = field(default_factory=list)  # equal for layers that get the same tensors
    depth: int = 0  # a layer can only depend on those of its block with a lower one
    rows: int = 0
    samples: int = 0  # such as images, each of which gives many rows
    is_read: bool = False  # a parent multiplies by the weight without calling the layer
    is_routed: bool = False  # the data decides which rows it gets, as for an expert
    is_transposed: bool = True  # only ever multiplied from the other side
    norm: nn.Module | None = None  # the BatchNorm that alone takes its output


@dataclass
class Block:
    """A unit that holds weights to prune."""

    unit: nn.Module
    jobs: list[Job] = field(default_factory=list)  # in the order in which they run
    spans: dict[int, Span] = field(default_factory=dict)  # by the batches that reach it


@dataclass
class Analysis:
    model: nn.Module
    batches: Sequence[Any]
    router: BlockRouter
    traces: list[Trace]
    uses: Mapping[Slot, Usage]
    blocks: list[Block]  # in the order in which they run
    loose: list[nn.Module]  # the units whose weights are used outside any step
    holders: Counter[int]  # how many modules hold each parameter, by its id

    def needed_batches(self, block: Block, jobs: Sequence[Job], fewest: int = 1) -> list[int]:
        """The numbers of the batches to fit these jobs on.

        A ResNet's last layers get 49 rows from an image and need all the images. Its first ones
        get thousands, and more images would only cost time and memory.
        """
        surplus = min((self._surplus(job, block) for job in jobs), default=1)
        return random_subset(block.spans, max(math.ceil(len(block.spans) / surplus), fewest))

    def masks(self, number: int) -> list[Tensor]:
        return token_masks(self.model, self.batches[number])

    def _surplus(self, job: Job, block: Block) -> float:
        use = self.uses[job.slot]
        whole = sum(None in calls for calls in use.calls.values())  # batches that use all its parts
        if not job.method.fits_dense or use.is_routed or whole < len(block.spans):
            return 1
        inputs = job.slot.layout.matrix_shape[0 if use.is_transposed else 1]
        return max(min(use.samples / _AMPLE_SAMPLES, use.rows / inputs / _AMPLE_ROWS_PER_INPUT), 1)


@contextlib.contextmanager
def analysed(
    model: nn.Module, jobs: Sequence[Job], batches: Sequence[Any], others: Sequence[Slot] = ()
) -> Iterator[Analysis]:
    """Hold the model in eval mode with the router installed. `others` only get their blocks."""
    check_finite(jobs)
    given = [tensors_in(as_arguments(model, batch)) for batch in batches]
    if all(each and not any(tensor.numel() for tensor in each) for each in given):
        raise ValueError("expected calibration data, but every batch is empty.")
    slots, router = [*(job.slot for job in jobs), *others], BlockRouter()
    with evaluating(model):
        with capture_products([], ProductHook()):
            units = find_units(model, slots, lambda: try_batch(model, 0, batches[0]))
        with router.installed(model, units):
            log = _UsageLog(model, jobs)
            log.run(batches, router)
            blocks = _blocks(log, jobs, slots, units)
            called = {unit for trace in log.traces for unit in trace.steps}
            loose = [*log.loose, *(block.unit for block in blocks if block.unit not in called)]
            holders = Counter(id(p) for each in model.modules() for p in each._parameters.values())
            yield Analysis(model, batches, router, log.traces, log.uses, blocks, loose, holders)


def check_calibration(model: nn.Module, jobs: Sequence[Job], batches: Sequence[Any]) -> None:
    """Raise the errors that pruning would for bad weights and bad batches."""
    with analysed(model, jobs, batches):
        pass


def check_finite(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if not job.slot.parameter.isfinite().all():
            raise ValueError(f"expected finite weights, but {job.name!r} holds NaN or infinity.")


class _UsageLog(ProductHook):
    def __init__(self, model: nn.Module, jobs: Sequence[Job]) -> None:
        self._model, self._names = model, {job.slot: job.name for job in jobs}
        self._norms = NormFinder(model)
        self.uses: dict[Slot, Usage] = {}  # in the order in which they are first used
        self.traces: list[Trace] = []
        self.places: list[dict[Slot, list[int]]] = []  # for each batch, the steps of each product
        self.loose: set[nn.Module] = set()
        self._input_numbers = itertools.count()
        self._not_finite: Slot | None = None

    def run(self, batches: Sequence[Any], router: BlockRouter) -> None:
        for number, batch in enumerate(track(batches, "Checking calibration batches")):
            self._tracer = tracer = Tracer(number == 0, self._norms.note_use)
            self._masks = token_masks(self._model, batch)
            self._last: tuple[Tensor, int, int] | None = None
            self.traces.append(tracer.trace)
            self.places.append(defaultdict(list))
            capturing = capture_products(list(self._names), self)
            with self._norms.watching(), router.handled_by(tracer), tracer, capturing:
                try_batch(self._model, number, batch)
            if self._not_finite is not None:
                raise ValueError(
                    f"expected finite activations, but calibration batch {number} brings NaN or "
                    f"infinity to {self._names[self._not_finite]!r}."
                )
        self._last = None
        for slot in self._names:
            self.uses.setdefault(slot, Usage()).norm = self._norms.norm_after(slot)

    def before(self, product: Product) -> None:
        slot, input, tracer = product.slot, product.input, self._tracer
        tag = tracer.tag_of(input)
        use = self.uses.setdefault(slot, Usage(depth=tag.depth))
        use.calls.setdefault(len(self.traces) - 1, Counter())[product.part] += 1
        use.inputs.append(self._number_of(input))
        use.is_read |= product.is_read
        use.is_routed |= tag.is_routed
        use.is_transposed &= product.is_transposed
        self.places[-1][slot].append(len(tracer.trace.steps))
        tracer.note_input(slot, input)
        if not tracer.is_in_step:
            self.loose.add(slot.module)
        with tracer.paused():
            use.samples += input.size(0) if input.dim() >= len(slot.layout.shape) else 1
            for rows in product.rows(self._masks):
                use.rows += rows.shape[1]
                if rows.numel() and not all(bound.isfinite() for bound in rows.aminmax()):
                    self._not_finite = self._not_finite or slot

    def after(self, product: Product, output: Any) -> None:
        self._tracer.note_product(output, product.input)
        self._norms.note_output(product, output)

    def _number_of(self, input: Tensor) -> int:
        if input.is_inference():  # it has no version counter, so it may have changed
            return next(self._input_numbers)
        if self._last is None or self._last[0] is not input or self._last[1] != version_of(input):
            self._last = (input, version_of(input), next(self._input_numbers))
        return self._last[2]


def _blocks(
    log: _UsageLog, jobs: Sequence[Job], slots: Sequence[Slot], units: Sequence[nn.Module]
) -> list[Block]:
    unit_of = {module: unit for unit in units for module in unit.modules()}
    homes = {slot: unit_of.get(slot.module, slot.module) for slot in slots}
    blocks = {unit: Block(unit) for unit in homes.values()}
    job_of = {job.slot: job for job in jobs}
    for slot in log.uses:
        blocks[homes[slot]].jobs.append(job_of[slot])
    places: dict[nn.Module, dict[int, list[int]]] = {unit: defaultdict(list) for unit in blocks}
    for number, (trace, used) in enumerate(zip(log.traces, log.places, strict=True)):
        for step, unit in enumerate(trace.steps):
            if unit in blocks:
                places[unit][number].append(step)
        for slot, steps in used.items():
            places[homes[slot]][number] += steps

    def first_place(block: Block) -> tuple[int, int]:
        own = places[block.unit]
        return min(((n, min(steps)) for n, steps in own.items()), default=(len(log.traces), 0))

    in_order = sorted(blocks.values(), key=first_place)
    finished = [len(trace.steps) for trace in log.traces]
    for block in reversed(in_order):
        for number, steps in places[block.unit].items():
            finished[number] = min(finished[number], *steps)
            block.spans[number] = Span(finished[number], max(steps))
    return in_order
