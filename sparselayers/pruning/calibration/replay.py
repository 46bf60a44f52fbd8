"""Run a batch through one block, skipping the finished steps before it.

A finished step returns its cached output, or NaN where no later step reads that output. So the work
grows with a model's depth and not with its square, however the model is wired.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparselayers.core.torch_compat import call_with_hooks, tree_flatten, tree_unflatten
from sparselayers.nn.conversion.change import temporarily
from sparselayers.pruning.batches import allowing_backward, prepare_call, setting, tensors_in
from sparselayers.pruning.calibration.analysis import Analysis, Block, Span
from sparselayers.pruning.calibration.capture import capture_products
from sparselayers.pruning.calibration.tracing import Tracer, fingerprint, watch_arguments

Call = Callable[..., Any]  # of a unit and its arguments
Capture = Callable[[], contextlib.AbstractContextManager[None]]  # called anew if a pass starts over


class Snapshot:
    """The modules' state, with frozen aliases of their parameters.

    A deep copy would double the memory, and many models cannot be copied at all. This shares the
    matrices' memory, which pruning releases but never writes to. No optimizer, hook or DDP wrapper
    sees the aliases' gradients.
    """

    def __init__(self, root: nn.Module) -> None:
        frozen = functools.cache(_frozen)  # what is tied stays tied
        self._states = {each: (type(each), _attributes_of(each, frozen)) for each in root.modules()}

    def swapped_in(self, roots: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
        return temporarily({each: self._states[each] for root in roots for each in root.modules()})


def _attributes_of(module: nn.Module, frozen: Callable[..., Any]) -> dict[str, Any]:
    attributes = dict(vars(module))
    attributes.pop("_observers", None)  # RigL's must see the user's backward passes alone
    for store in ("_parameters", "_buffers"):
        attributes[store] = {key: frozen(each) for key, each in attributes[store].items()}
    if weights := attributes.get("_sparse_weights"):
        attributes["_sparse_weights"] = {name: copy.copy(each) for name, each in weights.items()}
    return attributes


def _frozen(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or nn.parameter.is_lazy(tensor):
        return tensor
    # What was made in inference mode is cloned, since it cannot be saved for a backward pass.
    if not (tensor.is_floating_point() or tensor.is_inference()):
        return tensor
    data = tensor.detach().clone() if tensor.dim() < 2 or tensor.is_inference() else tensor.detach()
    return nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data


class StopForward(BaseException):
    """Ends a forward pass. It is no Exception, so that a model's own handlers let it through."""


class _PathChanged(BaseException):
    """Pruning has changed which units the batch goes through."""


class _Placeholder(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def filled(self) -> Tensor:
        fill = math.nan if self.dtype.is_floating_point else 0
        return torch.full(self.shape, fill, dtype=self.dtype, device=self.device)


class _Argument(NamedTuple):
    place: int  # among the step's arguments, of an output that is one of them


class BlockRunner:
    """Runs the batches through the model, or a snapshot of it, one block after another."""

    def __init__(self, analysis: Analysis, may_skip: bool, state: Snapshot | None = None) -> None:
        self.analysis, self._snapshot = analysis, state
        self._caches = {n: _StepCache(trace, may_skip) for n, trace in enumerate(analysis.traces)}

    def run(self, number: int, span: Span, capture: Capture, call: Call = call_with_hooks) -> None:
        """Run a batch to the end of `span`. `call` runs the steps that are not skipped."""
        analysis, cache = self.analysis, self._caches.get(number)
        units = [*cache.restart(span, call), *analysis.loose] if cache else [analysis.model]
        with contextlib.ExitStack() as stack:
            if self._snapshot is not None:
                stack.enter_context(self._snapshot.swapped_in(units))
            stack.enter_context(capture())
            stack.enter_context(setting(analysis.router, "step", cache.step if cache else call))
            if cache:
                stack.enter_context(setting(analysis.router, "skip", cache.skip))
                stack.callback(cache.filled.cache_clear)
            try:
                with contextlib.suppress(StopForward), torch.no_grad():
                    prepare_call(analysis.model, analysis.batches[number])()
                return
            except _PathChanged:
                del self._caches[number]
        self.run(number, span, capture, call)

    def outputs(
        self, block: Block, number: int, has_grad: bool = False, capture: Capture = capture_products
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

        with allowing_backward(block.unit):
            self.run(number, block.spans[number], capture, call)
        return outputs


def can_skip(analysis: Analysis) -> bool:
    """Whether the first batch gives the same results when finished steps are skipped.

    It does not where blocks share state, such as a KV cache.
    """
    runner, trace, found = BlockRunner(analysis, True), analysis.traces[0], list[Tensor]()

    def capture() -> contextlib.AbstractContextManager[None]:
        slots = list(dict.fromkeys(trace.slots[step]))
        return capture_products(slots, lambda product: found.append(fingerprint(product.input)))

    def call(unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        found.clear()
        output = call_with_hooks(unit, *args, **kwargs)
        found.append(fingerprint(output))
        return output

    spans = [block.spans[0] for block in analysis.blocks if 0 in block.spans]
    last = max((span.finished for span in spans), default=0)
    try:
        for step in range(min(last + 1, len(trace.steps)) if last else 0):
            runner.run(0, Span(step + 1, step), capture, call)
            if not torch.cat(found).allclose(torch.cat(trace.fingerprints[step]), 1e-4, atol=0):
                return False
    except Exception:  # the model needs more of the skipped steps than their outputs
        return False
    return True


class _StepCache:
    """The outputs of one batch's finished steps."""

    def __init__(self, trace: Tracer, may_skip: bool) -> None:
        self._trace, self._may_skip = trace, may_skip
        self._records: list[tuple[list[Any], Any]] = []  # each step's leaves and their structure
        self._expiring: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.filled = functools.cache(_Placeholder.filled)  # equal ones share memory within a pass

    def restart(self, span: Span, call: Call) -> list[nn.Module]:
        """Begin a pass, and return the units that it will run."""
        self._span, self._call, self._position = span, call, 0
        return self._trace.steps[len(self._records) : span.last + 1]

    def skip(self, count: int) -> int:
        skipped = max(min(len(self._records) - self._position, count) - 1, 0)
        while skipped and _Argument in map(type, self._records[self._position + skipped][0]):
            skipped -= 1
        self._position += skipped
        return skipped

    def step(self, unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        step, self._position = self._position, self._position + 1
        if self._trace.steps[step : step + 1] != [unit]:
            raise _PathChanged
        if step < len(self._records):
            leaves, structure = self._records[step]
            return tree_unflatten([self._restore(x, (args, kwargs)) for x in leaves], structure)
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
        self._records.append((leaves, structure))
        for earlier, index in self._expiring.pop(step, ()):
            old = self._records[earlier][0][index]
            self._records[earlier][0][index] = _Placeholder(old.shape, old.dtype, old.device)

    def _restore(self, leaf: Any, arguments: Any) -> Any:
        if isinstance(leaf, _Argument):
            return tensors_in(arguments)[leaf.place]
        if isinstance(leaf, _Placeholder):
            return self.filled(leaf)
        return leaf.clone() if isinstance(leaf, Tensor) else leaf
