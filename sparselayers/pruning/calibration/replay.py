"""Run a batch through one block, skipping the finished steps before it.

A finished step returns its cached output, or NaN where no later step reads that output. So the work
grows with a model's depth and not with its square, however the model is wired.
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
from sparselayers.pruning.calibration.analysis import Analysis, Block, Span
from sparselayers.pruning.calibration.batches import call_model, tensors_in
from sparselayers.pruning.calibration.capture import ProductHook, capture_products
from sparselayers.pruning.calibration.products import Product
from sparselayers.pruning.calibration.snapshot import Snapshot
from sparselayers.pruning.calibration.tracing import Trace, fingerprint, watch_arguments

Call = Callable[..., Any]  # of a unit and its arguments


class StopForward(BaseException):
    """Ends a forward pass. It is no Exception, so that a model's own handlers let it through."""


class _PathChanged(BaseException):
    """Pruning has changed which units the batch goes through."""


class _Placeholder(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _Argument(NamedTuple):
    """An output that is one of the step's own arguments."""

    place: int


class _Record(NamedTuple):
    leaves: list[Any]
    structure: Any


class BlockRunner:
    """Runs the batches through the model, or a snapshot of it, one block after another."""

    def __init__(self, analysis: Analysis, may_skip: bool, state: Snapshot | None = None) -> None:
        self.analysis, self._snapshot = analysis, state
        self._caches = [_StepCache(analysis, trace, may_skip) for trace in analysis.traces]

    def run(
        self,
        number: int,
        span: Span,
        slots: Sequence[Slot] = (),
        make_hook: Callable[[], ProductHook] = ProductHook,
        call: Call = call_with_hooks,
    ) -> None:
        """Run a batch to the end of `span`. `call` runs the steps that are not skipped."""
        analysis, cache = self.analysis, self._caches[number]
        with contextlib.ExitStack() as stack:
            if self._snapshot is not None:
                stack.enter_context(self._snapshot.swapped_in(cache.units_to_run(span)))
            stack.enter_context(capture_products(slots, make_hook()))
            stack.enter_context(analysis.router.handled_by(cache.restart(span, call)))
            stack.callback(cache.placeholders.clear)
            try:
                call_model(analysis.model, analysis.batches[number])
                return
            except StopForward:
                return
            except _PathChanged:
                cache.disable()
        self.run(number, span, slots, make_hook, call)

    def outputs(
        self,
        block: Block,
        number: int,
        has_grad: bool = False,
        slots: Sequence[Slot] = (),
        make_hook: Callable[[], ProductHook] = ProductHook,
    ) -> list[Tensor]:
        """The first floating-point tensor that each call of the block returns for a batch."""
        outputs: list[Tensor] = []

        def call(unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            with torch.set_grad_enabled(has_grad and unit is block.unit):
                output = call_with_hooks(unit, *args, **kwargs)
                if unit is block.unit:
                    floats = [each for each in tensors_in(output) if each.is_floating_point()]
                    outputs.extend(each.clone() for each in floats[:1])
            return output

        self.run(number, block.spans[number], slots, make_hook, call)
        return outputs


def can_skip(analysis: Analysis) -> bool:
    """Whether the first batch gives the same results when finished steps are skipped.

    It does not where blocks share state, such as a KV cache.
    """
    runner, trace = BlockRunner(analysis, True), analysis.traces[0]
    spans = [block.spans[0] for block in analysis.blocks if 0 in block.spans]
    last = max((span.finished for span in spans), default=0)
    try:
        for step in range(min(last + 1, len(trace.fingerprints)) if last else 0):
            inputs, hook = trace.inputs.get(step, []), _FingerprintHook()
            slots = list(dict.fromkeys(slot for slot, _ in inputs))
            runner.run(0, Span(step + 1, step), slots, hook.reset, hook.call)
            expected = torch.cat([*(each for _, each in inputs), trace.fingerprints[step]])
            if not torch.allclose(torch.cat(hook.fingerprints), expected, rtol=1e-4, atol=0):
                return False
    except Exception:  # the model needs more of the skipped steps than their outputs
        return False
    return True


class _FingerprintHook(ProductHook):
    """Takes fingerprints of the layers' inputs within one step, and of its output."""

    def reset(self) -> _FingerprintHook:
        self.fingerprints: list[Tensor] = []
        return self

    def before(self, product: Product) -> None:
        self.fingerprints.append(fingerprint(product.input))

    def call(self, unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.fingerprints.clear()
        output = call_with_hooks(unit, *args, **kwargs)
        self.fingerprints.append(fingerprint(output))
        return output


class _StepCache:
    """The outputs of one batch's finished steps."""

    def __init__(self, analysis: Analysis, trace: Trace, may_skip: bool) -> None:
        self._analysis, self._trace, self._may_skip = analysis, trace, may_skip
        self._records: list[_Record] = []
        self._expiring: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._is_disabled = False
        self.placeholders: dict[_Placeholder, Tensor] = {}

    def disable(self) -> None:
        self._records, self._is_disabled = [], True

    def units_to_run(self, span: Span) -> list[nn.Module]:
        if self._is_disabled:
            return [self._analysis.model]
        return [*self._trace.steps[len(self._records) : span.last + 1], *self._analysis.loose]

    def restart(self, span: Span, call: Call) -> _StepCache:
        self._span, self._call, self._position = span, call, 0
        return self

    def skip(self, count: int) -> int:
        skipped = max(min(len(self._records) - self._position, count) - 1, 0)
        while skipped and any(
            isinstance(leaf, _Argument) for leaf in self._records[self._position + skipped].leaves
        ):
            skipped -= 1
        self._position += skipped
        return skipped

    def step(self, unit: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_disabled:
            return self._call(unit, *args, **kwargs)
        step, self._position = self._position, self._position + 1
        if self._trace.steps[step : step + 1] != [unit]:
            raise _PathChanged
        if step < len(self._records):
            record = self._records[step]
            leaves = [self._restore(leaf, (args, kwargs)) for leaf in record.leaves]
            return tree_unflatten(leaves, record.structure)
        index_of = watch_arguments(tensors_in((args, kwargs)))
        output = self._call(unit, *args, **kwargs)
        if self._may_skip and step < self._span.finished:
            self._record(step, output, index_of)
        if step >= self._span.last:
            raise StopForward
        return output

    def _record(self, step: int, output: Any, index_of: Callable[[Tensor], int | None]) -> None:
        leaves, structure = tree_flatten(output)
        for index, leaf in enumerate(leaves):
            if not isinstance(leaf, Tensor):
                leaves[index] = leaf if isinstance(leaf, int | float | str) else None
            elif (place := index_of(leaf)) is not None:
                leaves[index] = _Argument(place)
            else:
                last_use = self._trace.last_use.get((step, index), step)
                is_needed = last_use >= self._span.finished
                if is_needed:  # a later step may overwrite it
                    leaves[index] = leaf.detach().clone()
                self._expiring[last_use if is_needed else step].append((step, index))
        self._records.append(_Record(leaves, structure))
        for earlier, index in self._expiring.pop(step, ()):
            old = self._records[earlier].leaves[index]
            self._records[earlier].leaves[index] = _Placeholder(old.shape, old.dtype, old.device)

    def _restore(self, leaf: Any, arguments: Any) -> Any:
        if isinstance(leaf, _Argument):
            return tensors_in(arguments)[leaf.place]
        if not isinstance(leaf, _Placeholder):
            return leaf.clone() if isinstance(leaf, Tensor) else leaf
        if leaf not in self.placeholders:
            shape, dtype, device = leaf
            fill = math.nan if dtype.is_floating_point else 0
            self.placeholders[leaf] = torch.full(shape, fill, dtype=dtype, device=device)
        return self.placeholders[leaf]
