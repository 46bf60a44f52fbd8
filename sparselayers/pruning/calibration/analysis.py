"""Run the unpruned model once, to check the batches and to record how each weight is used."""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sparselayers.core.progress import track
from sparselayers.nn.slot import Slot
from sparselayers.pruning import batches
from sparselayers.pruning.calibration.blocks import BlockRouter, find_units
from sparselayers.pruning.calibration.capture import capture_products
from sparselayers.pruning.calibration.products import Product
from sparselayers.pruning.calibration.tracing import NormFinder, Tracer, version
from sparselayers.pruning.methods import Job

# Beyond both of these, more data hardly changes a fit to the dense outputs.
_AMPLE_SAMPLES, _AMPLE_ROWS_PER_INPUT = 128, 100
_NEVER = (math.inf, 0)


class Span(NamedTuple):
    """The steps of one batch that a block needs."""

    finished: int  # the steps before this one will not change any more
    last: int  # the last step that concerns the block


@dataclass
class Usage:
    """How the batches use one weight."""

    calls: dict[int, Counter[int | None]] = field(default_factory=dict)  # by batch and part
    inputs: list[object] = field(default_factory=list)  # equal where layers get the same tensors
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


class Analysis:
    """What one pass over the batches shows."""

    def __init__(self, model: nn.Module, data: Sequence[Any]) -> None:
        self.model, self.batches, self.router = model, data, BlockRouter()
        self.traces: list[Tracer] = []  # one for each batch
        self.uses: dict[Slot, Usage] = {}  # in the order in which they are first used
        self.blocks: list[Block] = []  # in the order in which they run
        self.loose: set[nn.Module] = set()  # the modules whose weights are used outside any step
        # How many modules hold each parameter, by its id.
        self.holders = Counter(id(p) for each in model.modules() for p in each._parameters.values())

    def needed_batches(self, block: Block, jobs: Sequence[Job], fewest: int = 1) -> list[int]:
        """The numbers of the batches to fit these jobs on.

        A ResNet's last layers get 49 rows from an image and need all the images. Its first ones
        get thousands, and more images would only cost time and memory.
        """
        surplus = min((self._surplus(job, block) for job in jobs), default=1)
        count = max(math.ceil(len(block.spans) / surplus), fewest)
        return batches.random_subset(block.spans, count)

    def masks(self, number: int) -> list[Tensor]:
        return batches.token_masks(self.model, self.batches[number])

    def _surplus(self, job: Job, block: Block) -> float:
        use = self.uses[job.slot]
        whole = sum(None in calls for calls in use.calls.values())  # batches that use all its parts
        if not job.method.fits_dense or use.is_routed or whole < len(block.spans):
            return 1
        inputs = job.slot.layout.matrix_shape[0 if use.is_transposed else 1]
        return max(min(use.samples / _AMPLE_SAMPLES, use.rows / inputs / _AMPLE_ROWS_PER_INPUT), 1)


@contextlib.contextmanager
def analysed(
    model: nn.Module, jobs: Sequence[Job], data: Sequence[Any], others: Iterable[Slot] = ()
) -> Iterator[Analysis]:
    """Hold the model in eval mode with the router installed. `others` only get their blocks."""
    check_finite(jobs)
    given = [batches.tensors_in(batches.as_arguments(model, batch)) for batch in data]
    if all(each and not any(tensor.numel() for tensor in each) for each in given):
        raise ValueError("expected calibration data, but every batch is empty.")
    slots, analysis = [*(job.slot for job in jobs), *others], Analysis(model, data)
    with batches.evaluating(model):
        with capture_products():
            units = find_units(model, slots, lambda: batches.try_batch(model, 0, data[0]))
        with analysis.router.installed(model, units):
            _trace(analysis, {job.slot: job.name for job in jobs})
            _find_blocks(analysis, jobs, slots, units)
            yield analysis


def check_finite(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if not job.slot.parameter.detach().isfinite().all():
            raise ValueError(f"expected finite weights, but {job.name!r} holds NaN or infinity.")


def _trace(analysis: Analysis, names: Mapping[Slot, str]) -> None:
    """Fill in the traces and the uses."""
    not_finite: list[str] = []
    identities: Any = WeakIdKeyDictionary()

    def before(product: Product) -> None:
        slot, input, tag = product.slot, product.input, tracer.tag_of(product.input)
        use = analysis.uses.setdefault(slot, Usage(depth=tag.depth))
        use.calls.setdefault(number, Counter())[product.part] += 1
        # What was made in inference mode has no version, so it may have changed since.
        identity = object() if input.is_inference() else identities.setdefault(input, object())
        use.inputs.append((identity, version(input)))
        use.is_read |= product.is_read
        use.is_routed |= tag.is_routed
        use.is_transposed &= product.is_transposed
        tracer.note_input(slot, input)
        if not tracer.is_in_step:
            analysis.loose.add(slot.module)
        with batches.setting(tracer, "is_paused", True):
            use.samples += input.size(0) if input.dim() >= len(slot.layout.shape) else 1
            for rows in product.rows(masks):
                use.rows += rows.shape[1]
                if rows.numel() and not all(bound.isfinite() for bound in rows.aminmax()):
                    not_finite.append(names[slot])

    def after(product: Product, output: Any) -> None:
        tracer.note_output(product, output)
        norms.note_output(product, output)

    with contextlib.ExitStack() as hooks:
        norms = NormFinder(analysis.model, hooks)
        for number, batch in enumerate(track(analysis.batches, "Checking calibration batches")):
            tracer, masks = Tracer(number == 0, norms.note_use), analysis.masks(number)
            analysis.traces.append(tracer)
            capturing = capture_products(list(names), before, after)
            with batches.setting(analysis.router, "step", tracer.step), tracer, capturing:
                batches.try_batch(analysis.model, number, batch)
            if not_finite:
                raise ValueError(
                    f"expected finite activations, but calibration batch {number} brings NaN or "
                    f"infinity to {not_finite[0]!r}."
                )
    for slot in names:
        analysis.uses.setdefault(slot, Usage()).norm = norms.norm_after(slot)


def _find_blocks(
    analysis: Analysis, jobs: Sequence[Job], slots: Sequence[Slot], units: Sequence[nn.Module]
) -> None:
    unit_of = {module: unit for unit in units for module in unit.modules()}
    homes = {slot: unit_of.get(slot.module, slot.module) for slot in slots}
    blocks, job_of = {unit: Block(unit) for unit in homes.values()}, {j.slot: j for j in jobs}
    for slot in analysis.uses:
        blocks[homes[slot]].jobs.append(job_of[slot])
    places = defaultdict[nn.Module, list[tuple[int, int]]](list)  # pairs of a batch and a step
    for number, trace in enumerate(analysis.traces):
        used = ((step, homes[slot]) for step, own in trace.slots.items() for slot in own)
        for step, unit in (*enumerate(trace.steps), *used):
            places[unit].append((number, step))
    analysis.loose |= blocks.keys() - {unit for trace in analysis.traces for unit in trace.steps}
    analysis.blocks = sorted(blocks.values(), key=lambda b: min(places[b.unit], default=_NEVER))
    finished = [len(trace.steps) for trace in analysis.traces]
    for block in reversed(analysis.blocks):
        for number, step in sorted(places[block.unit]):
            finished[number] = min(finished[number], step)
            block.spans[number] = Span(finished[number], step)
