"""Run a batch through one block, and skip the finished steps before it.

A finished step returns at once what it returned before, or NaN where nothing needs that any more.
So the work grows with a model's depth and not with its square, however the model is wired.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparselayers.core.torch_compat import call_with_hooks, tree_flatten, tree_unflatten
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.batches import call_model, tensors_in
from sparselayers.pruning.calibration.flow import print_of, watch_arguments
from sparselayers.pruning.calibration.listening import Listener, listening
from sparselayers.pruning.calibration.products import Product
from sparselayers.pruning.calibration.snapshot import Snapshot
from sparselayers.pruning.calibration.survey import Span, Survey

Call = Callable[..., Any]  # of a unit and its arguments


class SeenEnough(BaseException):
    """Ends a forward pass. It is no Exception, so that a model's own handlers let it through."""


class _Astray(BaseException):
    """Pruning has changed which units the batch goes through."""


class _Blank(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _Argument(NamedTuple):
    place: int


class _Record(NamedTuple):
    leaves: list[Any]
    structure: Any


class Stream:
    """The batches on their way through the model, or through a snapshot of it."""

    def __init__(self, survey: Survey, may_skip: bool, snapshot: Snapshot | None = None) -> None:
        self._survey, self._snapshot = survey, snapshot
        self._tapes = [_Tape(survey, number, may_skip) for number in range(len(survey.batches))]

    def run(
        self,
        number: int,
        span: Span,
        slots: Sequence[Slot] = (),
        listener: Callable[[], Listener] = Listener,
        call: Call = call_with_hooks,
    ) -> None:
        """Run a batch to the end of `span`. `call` makes the steps that are not skipped."""
        survey, tape = self._survey, self._tapes[number]
        with contextlib.ExitStack() as stack:
            if self._snapshot is not None:
                stack.enter_context(self._snapshot.swapped_in(tape.units_to_run(span)))
            stack.enter_context(listening(slots, listener()))
            stack.enter_context(survey.switchboard.handled_by(tape.rewound(span, call)))
            stack.callback(tape.blanks.clear)
            try:
                call_model(survey.model, survey.batches[number])
                return
            except SeenEnough:
                return
            except _Astray:
                tape.abandon()
        self.run(number, span, slots, listener, call)


def can_skip(survey: Survey) -> bool:
    """Whether the first batch, taken step by step, gives what it gave in one pass.

    It does not where steps talk behind the data's back, as through a cache that they share.
    """
    stream, trace = Stream(survey, True), survey.traces[0]
    last = max((block.spans[0].finished for block in survey.blocks if 0 in block.spans), default=0)
    try:
        for step in range(min(last + 1, len(trace.prints)) if last else 0):
            heard, witness = trace.inputs.get(step, []), _Witness()
            slots = list(dict.fromkeys(slot for slot, _ in heard))
            stream.run(0, Span(step + 1, step), slots, witness.fresh, witness.call)
            expected = torch.cat([*(each for _, each in heard), trace.prints[step]])
            if not torch.allclose(torch.cat(witness.prints), expected, rtol=1e-4, atol=0):
                return False
    except Exception:  # the model needs more of the skipped steps than their outputs
        return False
    return True


class _Witness(Listener):
    """Takes the prints of the layers' inputs within one step, and of its output."""

    def fresh(self) -> _Witness:
        self.prints: list[Tensor] = []
        return self

    def before(self, product: Product) -> None:
        self.prints.append(print_of(product.input))

    def call(self, unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.prints.clear()
        output = call_with_hooks(unit, *args, **kwargs)
        self.prints.append(print_of(output))
        return output


class _Tape:
    """One batch's finished steps."""

    def __init__(self, survey: Survey, number: int, may_skip: bool) -> None:
        self._survey, self._trace, self._may_skip = survey, survey.traces[number], may_skip
        self._records: list[_Record] = []
        self._expiring: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._is_lost = False
        self.blanks: dict[_Blank, Tensor] = {}

    def abandon(self) -> None:
        self._records, self._is_lost = [], True

    def units_to_run(self, span: Span) -> list[nn.Module]:
        if self._is_lost:
            return [self._survey.model]
        return [*self._trace.steps[len(self._records) : span.last + 1], *self._survey.loose]

    def rewound(self, span: Span, call: Call) -> _Tape:
        self._span, self._call, self._position = span, call, 0
        return self

    def pass_over(self, count: int) -> int:
        skipped = max(min(len(self._records) - self._position, count) - 1, 0)
        while skipped and any(
            isinstance(leaf, _Argument) for leaf in self._records[self._position + skipped].leaves
        ):
            skipped -= 1
        self._position += skipped
        return skipped

    def step(self, unit: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_lost:
            return self._call(unit, *args, **kwargs)
        step, self._position = self._position, self._position + 1
        if self._trace.steps[step : step + 1] != [unit]:
            raise _Astray
        if step < len(self._records):
            record = self._records[step]
            leaves = [self._revive(leaf, (args, kwargs)) for leaf in record.leaves]
            return tree_unflatten(leaves, record.structure)
        handed_on = watch_arguments(tensors_in((args, kwargs)))
        output = self._call(unit, *args, **kwargs)
        if self._may_skip and step < self._span.finished:
            self._record(step, output, handed_on)
        if step >= self._span.last:
            raise SeenEnough
        return output

    def _record(self, step: int, output: Any, handed_on: Callable[[Tensor], int | None]) -> None:
        leaves, structure = tree_flatten(output)
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                leaves[index] = leaf if isinstance(leaf, int | float | str) else None
            elif (place := handed_on(leaf)) is not None:
                leaves[index] = _Argument(place)
            else:
                last_use = self._trace.last_use.get((step, index), step)
                is_needed = last_use >= self._span.finished
                leaves[index] = (
                    leaf.detach().clone() if is_needed else leaf
                )  # it may be overwritten
                self._expiring[last_use if is_needed else step].append((step, index))
        self._records.append(_Record(leaves, structure))
        for earlier, index in self._expiring.pop(step, ()):
            leaves = self._records[earlier].leaves
            leaves[index] = _Blank(leaves[index].shape, leaves[index].dtype, leaves[index].device)

    def _revive(self, leaf: Any, arguments: Any) -> Any:
        if isinstance(leaf, _Argument):
            return tensors_in(arguments)[leaf.place]
        if not isinstance(leaf, _Blank):
            return leaf.clone() if isinstance(leaf, Tensor) else leaf
        if leaf not in self.blanks:
            fill = math.nan if leaf.dtype.is_floating_point else 0
            self.blanks[leaf] = torch.full(leaf.shape, fill, dtype=leaf.dtype, device=leaf.device)
        return self.blanks[leaf]
