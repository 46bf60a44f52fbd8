"""Gradients for the methods that prune by them: the values' own, and for RigL the dense one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparselayers.core import torch_compat
from sparselayers.core.errors import warn
from sparselayers.nn.module import observe
from sparselayers.nn.slot import Slot
from sparselayers.pruning.methods import Method
from sparselayers.pruning.training.resuming import parameters_of

_CHUNK_ELEMENTS = 2**20
_probes: weakref.WeakValueDictionary[int, GradientProbe] = weakref.WeakValueDictionary()
_keys = itertools.count()
# Which of a weight's holders made a product, since tied convolutions may differ, and its part.
Source = tuple[int, int | None]
_Gradients = tuple[Tensor | None, ...]


class ScoreUpdater:
    """Calls `on_gradient` for one training step, if possible just before the optimizer steps.

    The gradient is then averaged and clipped, not yet cleared, and belongs to the present weights.
    """

    def __init__(self, due: Sequence[tuple[Method, Slot]]) -> None:
        self._due, self._saw_gradient = list(due), not due

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._due:
            return
        held = set(parameters_of(optimizer))
        # A fused optimizer is left to undo GradScaler's factor itself.
        scale = getattr(optimizer, "grad_scale", None)
        self._update([each for each in self._due if each[1].parameter in held], scale)
        self._due = [each for each in self._due if each[1].parameter not in held]

    def finish(self) -> None:
        """For an update by hand, or by a compiled step, which runs no hook."""
        self._update(self._due, None)
        if not self._saw_gradient:
            warn(
                f"{self._due[0][0].name if self._due else 'the method'} saw no gradient in this "
                "step. Call pruner.step() once after each optimizer step, and before zero_grad()."
            )
        self._due, self._saw_gradient = [], True

    @torch.no_grad()
    def _update(self, due: Sequence[tuple[Method, Slot]], scale: Tensor | None) -> None:
        for method, slot in due:
            if slot.is_sparse and (gradient := slot.parameter.grad) is not None:
                method.on_gradient(slot, gradient if scale is None else gradient / scale)
                self._saw_gradient = True


class GradientProbe:
    """Keeps a layer's inputs and output gradients from now until `close`.

    It keeps just what makes up the gradient of the layer's values: nothing from a backward pass
    for the input alone, as in adversarial training, and nothing that `zero_grad` threw away.
    """

    def __init__(self, slot: Slot) -> None:
        self._slot, self._weight, self._shape = slot, slot.sparse, slot.layout.matrix_shape
        self._records: list[tuple[Tensor, Tensor, Source]] = []
        self._summed: Tensor | None = None
        # By backward pass, while it runs. Without an input, the gradient is the dense matrix's.
        self._pending: dict[int, list[tuple[Tensor | None, Tensor, Source]]] = {}
        self._undo, self._has_hooks = contextlib.ExitStack(), False
        self._was_accumulated = False  # into .grad, which torch.autograd.grad does not do
        key = next(_keys)
        # As a tensor, so that one compiled graph serves every probe.
        self._key, _probes[key] = torch.tensor(key, device="cpu"), self
        self._holders, self._is_open = slot.holders(), True
        for at, holder in enumerate(self._holders):
            self._undo.callback(observe(holder, functools.partial(GradientProbe._watch, self, at)))

    def close(self) -> None:
        self._is_open = False
        self._undo.close()
        self._records, self._summed, self._pending = [], None, {}

    @property
    def saw_backward(self) -> bool:
        return bool(self._records) or self._summed is not None

    def chunks(self) -> Iterator[Tensor]:
        """The gradient summed over all backward passes, in at least float32."""
        rows, cols = self._shape
        # RigL ranks its best candidates anew with each chunk, so a chunk should outnumber them.
        height = max(1, max(_CHUNK_ELEMENTS, 2 * self._slot.parameter.numel()) // max(cols, 1))
        for start in range(0, rows, height):
            yield self._gradient_of_rows(start, min(start + height, rows))

    def _gradient_of_rows(self, start: int, stop: int) -> Tensor:
        values = self._slot.parameter
        dtype = torch.promote_types(values.dtype, torch.float32)
        if self._summed is None:
            chunk = values.new_zeros(stop - start, self._shape[1], dtype=dtype)
        else:
            chunk = self._summed[start:stop].clone()
        height = self._shape[0] // self._slot.layout.parts
        for input, gradient, (holder, part) in self._records:
            kind, module = self._holders[holder].kind, self._holders[holder].module
            grads, done = kind.output_rows(module, gradient), 0
            offset = 0 if part is None else part * height  # the row of the first output
            if offset >= stop or offset + grads.shape[1] <= start:
                continue
            for inputs in kind.input_rows(module, input):
                own, width = grads[done : done + inputs.shape[1]], grads.shape[1] // len(inputs)
                done += inputs.shape[1]
                for number, rows in enumerate(inputs):
                    top = offset + number * width
                    first, last = max(start, top), min(stop, top + width)
                    if first < last:  # in place, so that autocast leaves the precision alone
                        left = own[:, first - offset : last - offset].t().to(dtype)
                        chunk[first - start : last - start].addmm_(left, rows.to(dtype))
        return chunk

    def _watch(self, holder: int, input: Tensor | None, output: Tensor, part: int | None) -> Tensor:
        if not output.requires_grad or 0 in self._shape:
            return output
        if torch_compat.are_transforms_active():  # their tensors cannot be kept
            return output
        input, source = None if input is None else input.detach(), (holder, part)
        if torch.compiler.is_compiling():
            return _watch_compiled(self._key, input, output, *source)
        output.register_hook(functools.partial(self._record, source, input))
        if input is not None and output.grad_fn is not None:
            output.grad_fn.register_hook(functools.partial(self._watch_second_order, source))
        return output

    def _watch_second_order(
        self, source: Source, results: _Gradients, gradients: _Gradients
    ) -> None:
        """A gradient penalty also reaches the weight through the input's gradient."""

        def record(grad_of_result: Tensor | None) -> None:
            if grad_of_result is not None:
                self._record(source, grad_of_result, gradients[0])

        for result in results:
            # The other operands, values and bias, are vectors.
            if result is not None and result.dim() > 1 and result.requires_grad:
                result.register_hook(record)

    def _record(self, source: Source, input: Tensor | None, gradient: Tensor | None) -> None:
        values = self._slot.parameter
        if gradient is None or not (self._is_watching() and values.requires_grad):
            return
        if not self._has_hooks:
            self._has_hooks = True
            self._undo.push(values.register_hook(self._keep_pending))
            self._undo.push(values.register_post_accumulate_grad_hook(self._note_accumulated))
        task = torch_compat.current_backward_id()
        if task not in self._pending:
            self._pending[task] = []
            torch_compat.call_after_backward(functools.partial(self._forget, task))
        if input is not None:
            # The copy lets the caller refill its input buffer for the next micro-batch.
            input = input.clone(memory_format=torch.contiguous_format)
        self._pending[task].append((input, gradient, source))

    @torch.no_grad()
    def _keep_pending(self, _: Tensor) -> None:
        """Called when a backward pass has a gradient for the values, before it joins `.grad`."""
        if not self._is_watching():
            return
        earlier = self._slot.parameter.grad
        if self._was_accumulated and (earlier is None or not earlier.any()):
            self._records, self._summed, self._was_accumulated = [], None, False
        rows, cols = self._shape
        if sum(kept.numel() for record in self._records for kept in record[:2]) > rows * cols:
            # Under long accumulation the gradient itself is the smaller thing to keep.
            self._summed, self._records = self._gradient_of_rows(0, rows), []
        for input, gradient, source in self._pending.pop(torch_compat.current_backward_id(), []):
            if input is None:
                self._summed, self._records = self._gradient_of_rows(0, rows).add_(gradient), []
            else:
                self._records.append((input.detach(), gradient.detach(), source))

    def _is_watching(self) -> bool:
        """False after sl.densify too, which leaves the hooks on the Parameter."""
        return self._is_open and self._slot.is_sparse and self._slot.sparse is self._weight

    def _forget(self, task: int) -> None:
        self._pending.pop(task, None)

    def _note_accumulated(self, _: Tensor) -> None:
        self._was_accumulated = True


# A CUDA graph would replay the copy and leave out the record.
@torch.library.custom_op(
    "sparselayers::_record_gradient", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _record_compiled(
    key: Tensor, input: Tensor | None, gradient: Tensor, holder: int = 0, part: int | None = None
) -> Tensor:
    """Passes the gradient on, or the compiler would drop a call that has only a side effect."""
    if (probe := _probes.get(int(key))) is not None:
        probe._record((holder, part), input, gradient.clone())  # compiled code reuses its buffers
    return gradient.clone()


@torch.library.custom_op("sparselayers::_watch_gradient", mutates_args=())
def _watch_compiled(
    key: Tensor, input: Tensor | None, output: Tensor, holder: int = 0, part: int | None = None
) -> Tensor:
    """In place of a tensor hook, which torch 2.11 does not compile reliably."""
    return output.clone()


def _same_shape(key: Tensor, input: Tensor | None, tensor: Tensor, *source: Any) -> Tensor:
    return torch.empty_like(tensor)


def _save_key_and_input(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.source = inputs[3:]


def _record_in_backward(ctx: Any, gradient: Tensor) -> _Gradients:
    gradients = None, None, _record_compiled(*ctx.saved_tensors, gradient, *ctx.source), None, None
    return gradients[: len(ctx.needs_input_grad)]


_record_compiled.register_fake(_same_shape)
_watch_compiled.register_fake(_same_shape)
_watch_compiled.register_autograd(_record_in_backward, setup_context=_save_key_and_input)
