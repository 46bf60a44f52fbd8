"""Run the unchanged model once, to check the batches and to learn the order of its layers."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sparselayers.core.progress import track
from sparselayers.core.torch_compat import version_of
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.batches import call_model, describe, real_rows, token_masks
from sparselayers.pruning.calibration.listening import listening
from sparselayers.pruning.methods import Job

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Block:
    """Layers that are calibrated in one pass."""

    jobs: list[Job]
    stack: list[nn.Module]  # the module that holds them, after its earlier siblings


@dataclass(frozen=True)
class Survey:
    blocks: list[Block]  # in the order in which they run
    calls: list[Counter[Slot]]  # for each batch, how often it reaches each layer
    inputs: dict[Slot, tuple[int, ...]]  # equal for layers that always get the same tensor


def survey(model: nn.Module, jobs: Sequence[Job], batches: Sequence[Any]) -> Survey:
    for job in jobs:
        if not job.slot.parameter.isfinite().all():
            raise ValueError(f"expected finite weights, but {job.name!r} holds NaN or infinity.")
    job_of = {job.slot: job for job in jobs}
    log = _Log()
    with listening(model, list(job_of), log.hear):
        for index, batch in enumerate(track(batches, "Checking calibration batches")):
            try:
                log.begin(token_masks(model, batch))
                call_model(model, batch)
            except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
                if "out of memory" in str(error):
                    raise
                raise ValueError(
                    f"calibration batch {index} fails as {describe(batch)}: {error}\n"
                    "A batch holds the model's arguments only, so leave out targets."
                ) from error
            if log.not_finite is not None:
                raise ValueError(
                    f"expected finite activations, but calibration batch {index} brings NaN or "
                    f"infinity to {job_of[log.not_finite].name!r}."
                )
    _check_reached([job for job in jobs if job.slot not in log.reached])
    in_order = [job_of[layer] for layer in log.inputs]
    stack_of = _stacks(model)
    runs = itertools.groupby(in_order, lambda job: stack_of.get(job.slot.module, [job.slot.module]))
    inputs = {layer: tuple(numbers) for layer, numbers in log.inputs.items()}
    return Survey([Block(list(run), stack) for stack, run in runs], log.calls, inputs)


class _Log:
    def __init__(self) -> None:
        self.calls: list[Counter[Slot]] = []
        self.inputs: dict[Slot, list[int]] = {}
        self.reached: set[Slot] = set()
        self.not_finite: Slot | None = None
        self._masks: list[Tensor] = []
        self._last: tuple[Tensor, int] | None = None
        self._input_count = 0

    def begin(self, masks: list[Tensor]) -> None:
        self.calls.append(Counter())
        self._masks, self._last = masks, None

    def hear(self, layer: Slot, input: Tensor) -> None:
        self.calls[-1][layer] += 1
        last = self._last
        if last is None or last[0] is not input or last[1] != version_of(input):
            self._input_count += 1
            # An inference tensor does not count writes, so it never passes for unchanged.
            self._last = None if input.is_inference() else (input, version_of(input))
        self.inputs.setdefault(layer, []).append(self._input_count)
        for rows in real_rows(layer, input, self._masks):
            if rows.shape[1]:
                self.reached.add(layer)
            if self.not_finite is None and rows.numel() and not rows.abs().max().isfinite():
                self.not_finite = layer


def _check_reached(missed: list[Job]) -> None:
    if not missed:
        return
    names = ", ".join(repr(job.name) for job in missed[:_NAMES_SHOWN])
    if len(missed) > _NAMES_SHOWN:
        names += f" and {len(missed) - _NAMES_SHOWN} more"
    raise ValueError(
        f"no calibration data reaches {names} in eval mode, so {missed[0].method.name} has "
        "nothing to go by. Give batches that do, list such layers under `ignore`, or prune them "
        "by magnitude."
    )


def _stacks(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """Map each module to its block, preceded by the block's earlier siblings.

    A block is the innermost container that has a sibling of its own class.
    """
    stack_of: dict[nn.Module, list[nn.Module]] = {}
    for parent in model.modules():  # outer ones come first, so inner ones overwrite them
        containers = [child for child in parent.children() if any(True for _ in child.children())]
        kinds = Counter(map(type, containers))
        for index, child in enumerate(containers):
            if kinds[type(child)] > 1:
                stack = [block for block in containers[: index + 1] if type(block) is type(child)]
                stack_of.update(dict.fromkeys(child.modules(), stack))
    return stack_of
