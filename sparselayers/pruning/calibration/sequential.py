"""Prune a model block by block, each on the inputs that the pruned blocks before it give."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import pattern_of_mask
from sparselayers.core.process import finish
from sparselayers.core.progress import track
from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.nn.conversion.kinds import kind_of
from sparselayers.nn.slot import Slot, sparse_slots
from sparselayers.pruning.calibration.analysis import Analysis, Block, analysed
from sparselayers.pruning.calibration.batches import as_batches
from sparselayers.pruning.calibration.bias_correction import can_correct, corrections
from sparselayers.pruning.calibration.gains import row_gains
from sparselayers.pruning.calibration.matrices import prune_matrix
from sparselayers.pruning.calibration.reconstruct import Training, reconstruct, write
from sparselayers.pruning.calibration.replay import BlockRunner, can_skip
from sparselayers.pruning.calibration.snapshot import Snapshot
from sparselayers.pruning.calibration.statistics import InputStats, collect_stats
from sparselayers.pruning.methods import Job

Apply = Callable[[Job, SparsityPattern, Tensor], object]
_NAMES_SHOWN = 8
_MOST_STAGES = 8  # each takes a pass through the block


def fits_dense(jobs: Sequence[Job], trainings: Mapping[Slot, Training]) -> bool:
    """Whether pruning aims at the dense model's outputs, and so makes up for earlier errors."""
    return bool(trainings) or any(job.method.fits_dense for job in jobs)


@contextlib.contextmanager
def sequential_pruning(
    model: nn.Module, jobs: Sequence[Job], batches: Any, trainings: Mapping[Slot, Training]
) -> Iterator[SequentialPruner]:
    """Check the jobs and the batches, and remember the dense model. Nothing is pruned yet.

    The blocks that hold the weights in `trainings` are to be reconstructed.
    """
    with analysed(model, jobs, as_batches(batches), list(trainings)) as analysis:
        pruner = SequentialPruner(analysis, jobs, trainings)
        yield pruner
    pruner.warn()


def measure(
    model: nn.Module, jobs: Sequence[Job], batches: Any
) -> Generator[tuple[Job, InputStats], None, None]:
    """Each job's input statistics in the unpruned model, which is in eval mode meanwhile."""
    with analysed(model, jobs, as_batches(batches)) as analysis:
        runner = BlockRunner(analysis, can_skip(analysis), Snapshot(model))
        for block in track(analysis.blocks, "Measuring blocks"):
            gains = row_gains(block, runner)
            inputs = collect_stats(block, block.jobs, runner)
            for job in block.jobs:
                yield job, replace(inputs.pop(job.slot), gains=gains.get(job.slot))


class SequentialPruner:
    """Prunes one block after another, and reconstructs each before the next."""

    def __init__(
        self, analysis: Analysis, jobs: Sequence[Job], trainings: Mapping[Slot, Training]
    ) -> None:
        self._analysis, self._trainings, may_skip = analysis, trainings, can_skip(analysis)
        self._runner, self._dense = BlockRunner(analysis, may_skip), None
        if fits_dense(jobs, trainings):
            self._dense = BlockRunner(analysis, may_skip, Snapshot(analysis.model))
        self._no_data: list[str] = []
        self._untrained: list[nn.Module] = []
        _warn_of_readers(analysis, jobs)

    def prune(self, apply: Apply) -> None:
        """Call `apply(job, pattern, values)`, which makes the change, in the order of execution."""
        for block in track(self._analysis.blocks, "Pruning blocks"):
            gains = {} if self._dense is None else row_gains(block, self._dense)
            for jobs in self._stages(block.jobs):
                inputs = collect_stats(block, jobs, self._runner, self._dense)
                for job in jobs:
                    inputs[job.slot].gains = gains.get(job.slot)
                    self._prune_weight(job, inputs.pop(job.slot), apply)
            self._reconstruct(block)

    def _reconstruct(self, block: Block) -> None:
        slots = (slot for _, slot in sparse_slots(block.unit))
        own = {slot: self._trainings[slot] for slot in slots if slot in self._trainings}
        if own and self._dense and not reconstruct(block, own, self._runner, self._dense):
            self._untrained.append(block.unit)

    def warn(self) -> None:
        if self._no_data:
            warnings.warn(
                f"no calibration data reaches {_listed(self._no_data)} in eval mode, so magnitude "
                "decided there. Give batches that do, or list such layers under `ignore`.",
                stacklevel=3,
            )
        if self._untrained:
            names = {module: repr(name) for name, module in self._analysis.model.named_modules()}
            warnings.warn(
                f"{_listed([names[unit] for unit in self._untrained])} could not be reconstructed: "
                "that takes a module that the batches call, with weights that no other one holds.",
                stacklevel=3,
            )

    def _stages(self, jobs: list[Job]) -> list[list[Job]]:
        """A layer that is to make up for those before it must wait until they are pruned."""
        if not any(job.method.fits_dense for job in jobs):
            return [jobs] if jobs else []
        uses = self._analysis.uses
        depths = sorted({uses[job.slot].depth for job in jobs if uses[job.slot].calls}) or [0]
        count = min(len(depths), _MOST_STAGES)
        stage_of = {depth: rank * count // len(depths) for rank, depth in enumerate(depths)}
        stages: list[list[Job]] = [[] for _ in range(count)]
        for job in jobs:
            use = uses[job.slot]
            stages[stage_of[use.depth] if use.calls else -1].append(job)
        return stages

    def _prune_weight(self, job: Job, inputs: InputStats, apply: Apply) -> None:
        slot, dtype = job.slot, job.slot.parameter.dtype
        shifts = job.method.fits_dense and can_correct(slot, inputs, self._analysis.holders)
        with lasting_tensors():
            kept, weight, no_data = prune_matrix(job, inputs, shifts)
            # An adjusted weight can outgrow half precision.
            weight.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
            corrected = corrections(slot, inputs, weight) if shifts else []
            pattern, values = pattern_of_mask(kept), weight[kept].to(dtype)
        writes = [functools.partial(write, *pair) for pair in corrected]
        try:
            apply(job, pattern, values)
        except BaseException:
            if slot.is_sparse and slot.parameter.numel() == job.nnz:  # interrupted after the change
                finish(*writes)
            raise
        finish(*writes)
        if no_data:
            which = "" if len(no_data) == len(inputs.moments) else f" (parts {_listed(no_data)})"
            self._no_data.append(f"{job.name!r}{which}")


def _warn_of_readers(analysis: Analysis, jobs: Sequence[Job]) -> None:
    """A parent that is itself a layer kind is exempt, since its sparse form calls its children."""
    layers = [module for module in analysis.model.modules() if kind_of(module)]
    called = {child for layer in layers for child in layer.children()}
    # To a tied layer, the calls of the other holders look like reads.
    jobs = [job for job in jobs if analysis.holders[id(job.slot.parameter)] <= 1]
    read = [j.name for j in jobs if analysis.uses[j.slot].is_read and j.slot.module not in called]
    if read:
        warnings.warn(
            f"{_listed([repr(name) for name in read])}: a parent reads the weight instead of "
            "calling the layer. It is calibrated on the parent's products, but these may build the "
            "dense matrix in every pass. List such layers under `ignore` if that is too slow.",
            stacklevel=3,
        )


def _listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _NAMES_SHOWN} more" if len(items) > _NAMES_SHOWN else ""
    return ", ".join(map(str, items[:_NAMES_SHOWN])) + more
