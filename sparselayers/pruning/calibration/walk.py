"""Prune a model block by block, each on the inputs that the pruned blocks before it give."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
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
from sparselayers.nn.slot import Slot, slots_of, sparse_slots
from sparselayers.pruning.calibration.batches import as_batches
from sparselayers.pruning.calibration.gains import row_gains
from sparselayers.pruning.calibration.gather import Inputs, gather
from sparselayers.pruning.calibration.matrices import prune_matrix
from sparselayers.pruning.calibration.offsets import Offsets
from sparselayers.pruning.calibration.reconstruct import Training, reconstruct, write
from sparselayers.pruning.calibration.replay import Stream, can_skip
from sparselayers.pruning.calibration.snapshot import Snapshot
from sparselayers.pruning.calibration.survey import Block, Survey, surveyed
from sparselayers.pruning.methods import Job

Apply = Callable[[Job, SparsityPattern, Tensor], object]
_NAMES_SHOWN = 8
_MOST_STAGES = 8  # each takes a pass through the block


def prune_calibrated(
    model: nn.Module,
    jobs: Sequence[Job],
    batches: Any,
    apply: Apply,
    trainings: Mapping[Slot, Training] | None = None,
    prune_others: Callable[[], object] = lambda: None,
) -> None:
    """Call `apply(job, pattern, values)` for each job, in the order in which the layers run.

    `apply` makes the change. The blocks that hold the weights in `trainings` are reconstructed.
    `prune_others` makes the changes that need no data. Bad jobs and batches raise before any.
    """
    trainings = trainings or {}
    has_teacher = bool(trainings) or any(job.method.fits_dense for job in jobs)
    if jobs or trainings:
        with surveyed(model, jobs, as_batches(batches), list(trainings)) as survey:
            walk = _Walk(survey, apply, has_teacher)
            _warn_of_readers(survey, [job for job in jobs if not walk.is_tied(job.slot)])
            if has_teacher:  # their errors are made up for too
                prune_others()
            for block in track(survey.blocks, "Pruning blocks"):
                walk.prune(block)
                walk.train(block, trainings)
        walk.warn()
    if not has_teacher:
        prune_others()


def measure(
    model: nn.Module, jobs: Sequence[Job], batches: Any
) -> Generator[tuple[Job, Inputs], None, None]:
    """What each job's weight receives in the unchanged model, which is in eval mode meanwhile."""
    with surveyed(model, jobs, as_batches(batches)) as survey:
        stream = Stream(survey, can_skip(survey), Snapshot(model))
        for block in track(survey.blocks, "Measuring blocks"):
            gains = row_gains(survey, block, stream)
            inputs = gather(survey, block, block.jobs, stream)
            for job in block.jobs:
                yield job, replace(inputs.pop(job.slot), gains=gains.get(job.slot))


class _Walk:
    def __init__(self, survey: Survey, apply: Apply, has_teacher: bool) -> None:
        self._survey, self._apply, may_skip = survey, apply, can_skip(survey)
        self._stream = Stream(survey, may_skip)
        self._dense = Stream(survey, may_skip, Snapshot(survey.model)) if has_teacher else None
        modules = survey.model.modules()
        self._holders = Counter(id(each) for one in modules for each in one._parameters.values())
        self._offsets = Offsets(self._holders)
        self._blind: list[str] = []
        self._untrained: list[nn.Module] = []

    def is_tied(self, slot: Slot) -> bool:
        return self._holders[id(slot.parameter)] > 1

    def prune(self, block: Block) -> None:
        gains = {} if self._dense is None else row_gains(self._survey, block, self._dense)
        for jobs in self._stages(block.jobs):
            inputs = gather(self._survey, block, jobs, self._stream, self._dense)
            for job in jobs:
                self._prune_weight(job, replace(inputs.pop(job.slot), gains=gains.get(job.slot)))

    def train(self, block: Block, trainings: Mapping[Slot, Training]) -> None:
        slots = (slot for _, slot in sparse_slots(block.unit))
        own = {slot: trainings[slot] for slot in slots if slot in trainings}
        if own and self._dense is not None:
            streams = (self._stream, self._dense)
            if not reconstruct(self._survey, block, own, streams, self._holders):
                self._untrained.append(block.unit)

    def warn(self) -> None:
        if self._blind:
            warnings.warn(
                f"no calibration data reaches {_listed(self._blind)} in eval mode, so magnitude "
                "decided there. Give batches that do, or list such layers under `ignore`.",
                stacklevel=3,
            )
        if self._untrained:
            names = {module: repr(name) for name, module in self._survey.model.named_modules()}
            warnings.warn(
                f"{_listed([names[unit] for unit in self._untrained])} could not be reconstructed: "
                "that takes a module that the batches call, with weights that no other one holds.",
                stacklevel=3,
            )

    def _stages(self, jobs: list[Job]) -> list[list[Job]]:
        """A layer that is to make up for those before it must wait until they are pruned."""
        if not any(job.method.fits_dense for job in jobs):
            return [jobs] if jobs else []
        uses = self._survey.uses
        depths = sorted({uses[job.slot].depth for job in jobs if uses[job.slot].calls}) or [0]
        count = min(len(depths), _MOST_STAGES)
        stage_of = {depth: rank * count // len(depths) for rank, depth in enumerate(depths)}
        stages: list[list[Job]] = [[] for _ in range(count)]
        for job in jobs:
            use = uses[job.slot]
            stages[stage_of[use.depth] if use.calls else -1].append(job)
        return stages

    def _prune_weight(self, job: Job, inputs: Inputs) -> None:
        slot, dtype = job.slot, job.slot.parameter.dtype
        shifts = job.method.fits_dense and self._offsets.can_shift(slot, inputs)
        with lasting_tensors():
            kept, weight, blind = prune_matrix(job, inputs, shifts)
            # An adjusted weight can outgrow half precision.
            weight.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
            repairs = self._offsets.repairs(slot, inputs, weight) if shifts else []
            pattern, values = pattern_of_mask(kept), weight[kept].to(dtype)
        writes = [functools.partial(write, *repair) for repair in repairs]
        is_changed = functools.partial(_has_nnz, slot, job.nnz)
        try:
            self._apply(job, pattern, values)
        except BaseException:
            finish(*(writes if is_changed() else ()))  # an interrupt comes after the change
            raise
        finish(*writes)
        if blind:
            which = "" if len(blind) == len(inputs.moments) else f" (parts {_listed(blind)})"
            self._blind.append(f"{job.name!r}{which}")


def _has_nnz(slot: Slot, nnz: int) -> bool:
    return slot.is_sparse and slot.parameter.numel() == nnz


def _warn_of_readers(survey: Survey, jobs: Sequence[Job]) -> None:
    """Other than modules of a kind, whose sparse layers call their children."""
    layers = [module for module in survey.model.modules() if kind_of(module)]
    called = {child for layer in layers for child in layer.children()}
    # To a tied layer, the calls of the other holders look like reads.
    holders = Counter(id(slot.parameter) for layer in layers for slot in slots_of(layer))
    alone = [job for job in jobs if holders[id(job.slot.parameter)] == 1]
    read = [j.name for j in alone if survey.uses[j.slot].is_read and j.slot.module not in called]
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
