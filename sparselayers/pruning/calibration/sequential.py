"""Prune a model block by block, each on the inputs that the pruned blocks before it give."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.errors import listed, warn
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.process import finish
from sparselayers.core.progress import track
from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.nn.conversion.kinds import kind_of
from sparselayers.nn.slot import Slot, sparse_slots
from sparselayers.pruning.batches import as_batches
from sparselayers.pruning.calibration.analysis import Analysis, Usage, analysed
from sparselayers.pruning.calibration.gains import row_gains
from sparselayers.pruning.calibration.matrices import can_correct, corrections, prune_matrix
from sparselayers.pruning.calibration.reconstruct import reconstruct, write
from sparselayers.pruning.calibration.replay import BlockRunner, Snapshot, can_skip
from sparselayers.pruning.calibration.statistics import InputStats, collect_stats
from sparselayers.pruning.methods import Job
from sparselayers.recipe import Reconstruct

Apply = Callable[[Job, SparsityPattern, Tensor], object]
_NAMES_SHOWN = 8
_MOST_STAGES = 8  # each takes a pass through the block


def prune_sequentially(
    model: nn.Module,
    jobs: Sequence[Job],
    batches: Any,
    apply: Apply,
    trainings: Mapping[Slot, Reconstruct] | None = None,
    prune_others: Callable[[], object] = lambda: None,
) -> None:
    """Call `apply(job, pattern, values)`, which makes the change, in the order of execution.

    Bad batches raise before any change. A block that holds weights of `trainings` is reconstructed
    before the next is pruned. `prune_others` prunes the layers that need no data.
    """
    trainings, no_data, untrained = trainings or {}, [], []
    fits_dense = bool(trainings) or any(job.method.fits_dense for job in jobs)
    if jobs or trainings:
        with analysed(model, jobs, as_batches(batches), trainings) as analysis:
            may_skip = can_skip(analysis)
            runner = BlockRunner(analysis, may_skip)
            dense = BlockRunner(analysis, may_skip, Snapshot(model)) if fits_dense else None
            _warn_of_readers(analysis, jobs)
            if fits_dense:  # such a fit makes up for the other layers' errors too, so they go first
                prune_others()
            for block in track(analysis.blocks, "Pruning blocks"):
                gains = row_gains(block, dense) if dense else {}
                for stage in _stages(block.jobs, analysis.uses):
                    stats = collect_stats(block, stage, gains, runner, dense)
                    for job in stage:
                        no_data += _prune_weight(job, stats.pop(job.slot), analysis, apply)
                own = {s: trainings[s] for _, s in sparse_slots(block.unit) if s in trainings}
                if own and dense and not reconstruct(block, own, runner, dense):
                    untrained.append(block.unit)
    if no_data:
        warn(
            f"no calibration data reaches {listed(no_data, _NAMES_SHOWN)} in eval mode, so "
            "magnitude decided there. Give batches that do, or list such layers under `ignore`."
        )
    if names := [repr(name) for name, module in model.named_modules() if module in untrained]:
        warn(
            f"{listed(names, _NAMES_SHOWN)} could not be reconstructed: that takes a module that "
            "the batches call, with weights that no other one holds."
        )
    if not fits_dense:
        prune_others()


def measure(
    model: nn.Module, jobs: Sequence[Job], batches: Any, receive: Callable[[Job, InputStats], None]
) -> None:
    """Call `receive` with each job's input statistics in the unpruned model."""
    with analysed(model, jobs, as_batches(batches)) as analysis:
        runner = BlockRunner(analysis, can_skip(analysis), Snapshot(model))
        for block in track(analysis.blocks, "Measuring blocks"):
            stats = collect_stats(block, block.jobs, row_gains(block, runner), runner)
            for job in block.jobs:
                receive(job, stats.pop(job.slot))


def _stages(jobs: list[Job], uses: Mapping[Slot, Usage]) -> list[list[Job]]:
    """A layer that is to make up for those before it must wait until they are pruned."""
    if not any(job.method.fits_dense for job in jobs):
        return [jobs] if jobs else []
    depths = sorted({uses[job.slot].depth for job in jobs if uses[job.slot].calls}) or [0]
    stages: list[list[Job]] = [[] for _ in depths[:_MOST_STAGES]]
    for job in jobs:
        rank = depths.index(uses[job.slot].depth) if uses[job.slot].calls else len(depths) - 1
        stages[rank * len(stages) // len(depths)].append(job)
    return stages


def _prune_weight(job: Job, inputs: InputStats, analysis: Analysis, apply: Apply) -> list[str]:
    """Returns the weight's name if no data reached it, or some of its parts."""
    slot, dtype = job.slot, job.slot.parameter.dtype
    shifts = job.method.fits_dense and can_correct(inputs, analysis.holders)
    with lasting_tensors():
        kept, weight = prune_matrix(job, inputs, shifts)
        # An adjusted weight can outgrow half precision.
        weight.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
        corrected = corrections(inputs, weight) if shifts else []
        pattern, values = SparsityPattern.from_mask(kept), weight[kept].to(dtype)
    writes = [functools.partial(write, *pair) for pair in corrected]
    try:
        apply(job, pattern, values)
    except BaseException:
        if slot.is_sparse and slot.parameter.numel() == job.nnz:  # interrupted after the change
            finish(*writes)
        raise
    finish(*writes)
    missed = [part for part, moments in enumerate(inputs.moments) if moments is None]
    which = f" (parts {listed(missed, _NAMES_SHOWN)})" if any(inputs.moments) else ""
    return [f"{job.name!r}{which}"] if missed else []


def _warn_of_readers(analysis: Analysis, jobs: Sequence[Job]) -> None:
    """A parent that is itself a layer kind is exempt, since its sparse form calls its children."""
    layers = [module for module in analysis.model.modules() if kind_of(module)]
    called = {child for layer in layers for child in layer.children()}
    called |= {j.slot.module for j in jobs if j.slot.kind.has_own_forward(type(j.slot.module))}
    # To a tied layer, the calls of the other holders look like reads.
    jobs = [job for job in jobs if analysis.holders[id(job.slot.parameter)] <= 1]
    jobs = [job for job in jobs if job.slot.module not in called]
    if read := [repr(job.name) for job in jobs if analysis.uses[job.slot].is_read]:
        warn(
            f"{listed(read, _NAMES_SHOWN)}: a parent reads the weight instead of "
            "calling the layer. It is calibrated on the parent's products, but these may build the "
            "dense matrix in every pass. List such layers under `ignore` if that is too slow."
        )
