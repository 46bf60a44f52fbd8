"""A recurrent layer's loop over time, in one direction.

The rows of all steps lie one below another, as in a PackedSequence: a step has a row for each
sequence that is still running, and those come first in the batch.

`unrolled` is plain autograd. `recur` is one op with a backward of its own, in which a weight's
gradient is a single SDDMM over all steps, and which a compiled graph calls whole for any length.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparselayers.core.caching import one_call
from sparselayers.core.pattern import SparsityPattern, pattern_of
from sparselayers.core.positions import transposed
from sparselayers.core.torch_compat import are_transforms_active, is_exporting, is_jit_tracing
from sparselayers.ops.backends import forced_backend
from sparselayers.ops.cells import CELLS
from sparselayers.ops.primitives import BATCH_FIRST, spmm
from sparselayers.ops.products import SDDMM, SPMM
from sparselayers.ops.registration import define_op

Product = Callable[[Tensor], Tensor]
Results = tuple[Tensor, Tensor, Tensor]  # all steps' outputs, the last output, the last memory


class Weight(NamedTuple):
    pattern: SparsityPattern
    values: Tensor
    backend: str

    def times(self, rows: Tensor, bias: Tensor | None = None) -> Tensor:
        return BATCH_FIRST.run(SPMM, self.pattern, (self.values, rows, bias), self.backend)

    def transpose(self) -> Weight:
        """With its values in its own order, which `spmm_t` would gather anew at each step."""
        pattern, order = transposed(self.pattern)
        return Weight(pattern, self.values.index_select(0, order), self.backend)

    def gradient(self, output_grad: Tensor, input: Tensor) -> Tensor:
        return BATCH_FIRST.run(SDDMM, self.pattern, (output_grad, input, None), self.backend)


class Loop(NamedTuple):
    cell: str
    reverse: bool
    batch_sizes: Tensor | None
    driven: Tensor  # the input's product
    hidden: Tensor  # with `memory`, the state to start from
    memory: Tensor


def unrolled(loop: Loop, recurrent: Product, projection: Product | None) -> Results:
    cell, reverse, batch_sizes, driven, hidden, memory = loop
    steps, outputs = driven.split(_sizes(batch_sizes, driven, hidden)), []
    for step in steps[::-1] if reverse else steps:
        count = step.shape[0]
        output, latest = CELLS[cell].step((step, recurrent(hidden[:count])), memory[:count])
        outputs.append(output if projection is None else projection(output))
        hidden, memory = _carried(outputs[-1], hidden), _carried(latest, memory)
    return torch.cat(outputs[::-1] if reverse else outputs), hidden, memory


def recur(loop: Loop, recurrent: Weight, bias: Tensor | None, projection: Weight | None) -> Results:
    """`unrolled` for sparse weights. It has no forward mode, and torch.func cannot transform it."""
    cell, reverse, batch_sizes, driven, hidden, memory = loop
    operands = [driven, hidden, memory, recurrent.values, bias, projection and projection.values]
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)
    # A saved program serves inference, whatever mode it was traced in. Its backward replays.
    is_saved = is_exporting() if torch.compiler.is_compiling() else is_jit_tracing()
    indices: list[Any] = []
    for weight in (recurrent, projection):
        indices += [weight and weight.pattern.crow_indices, weight and weight.pattern.col_indices]
    backends = [forced_backend() or each.backend for each in (recurrent, projection or recurrent)]
    settings = (cell, reverse, trains and not is_saved, *backends)
    return torch.ops.sparselayers.recur(*settings, batch_sizes, *indices, *operands)[:3]


class _Call(NamedTuple):
    """The op's arguments. The last six are differentiable."""

    cell: str
    reverse: bool
    keeps_record: bool
    backend: str
    projection_backend: str
    batch_sizes: Tensor | None
    crow: Tensor
    col: Tensor
    projection_crow: Any
    projection_col: Any
    driven: Tensor
    hidden: Tensor
    memory: Tensor
    values: Tensor
    bias: Tensor | None
    projection_values: Tensor | None

    def weights(self) -> tuple[Weight, Weight | None]:
        gates, outputs, width = self.driven.shape[1], self.hidden.shape[1], self.memory.shape[1]
        pattern = pattern_of(self.crow, self.col, (gates, outputs))
        recurrent = Weight(pattern, self.values, self.backend)
        if self.projection_values is None:
            return recurrent, None
        pattern = pattern_of(self.projection_crow, self.projection_col, (outputs, width))
        return recurrent, Weight(pattern, self.projection_values, self.projection_backend)

    def steps(self) -> list[slice]:
        """Each step's rows, in the order in which the steps are taken."""
        ends = itertools.accumulate(_sizes(self.batch_sizes, self.driven, self.hidden), initial=0)
        steps = list(itertools.starmap(slice, itertools.pairwise(ends)))
        return steps[::-1] if self.reverse else steps

    def result_shapes(self) -> tuple[Sequence[int], ...]:
        return (self.driven.shape[0], self.hidden.shape[1]), self.hidden.shape, self.memory.shape


class _Record(NamedTuple):
    """What backward needs of each step."""

    activations: Tensor
    hiddens: Tensor  # the state that the step began with
    memories: Tensor
    unprojected: Tensor  # without columns where there is no projection

    @classmethod
    def empty(cls, call: _Call) -> _Record:
        rows, width = call.driven.shape[0] if call.keeps_record else 0, call.memory.shape[1]
        unprojected = 0 if call.projection_values is None else width
        widths = (CELLS[call.cell].saved_count * width, call.hidden.shape[1], width, unprojected)
        return cls(*(call.driven.new_empty(rows, each) for each in widths))


_SETTINGS, _OPERANDS, _ARGUMENTS = 5, 6, len(_Call._fields)


def _sizes(batch_sizes: Tensor | None, driven: Tensor, hidden: Tensor) -> list[int]:
    if batch_sizes is not None:
        return batch_sizes.tolist()
    batch = hidden.shape[0]
    return [batch] * (driven.shape[0] // batch if batch else 1)


def _running(state: Tensor, count: int) -> Tensor:
    return state if count == state.shape[0] else state[:count]  # a slice takes microseconds


def _carried(latest: Tensor, state: Tensor) -> Tensor:
    """A sequence that has ended, or has yet to begin, keeps its state."""
    count = latest.shape[0]
    return latest if count == state.shape[0] else torch.cat([latest, state[count:]])


def _empty_results(*arguments: Any) -> tuple[Tensor, ...]:
    call = _Call(*arguments)
    return *map(call.driven.new_empty, call.result_shapes()), *_Record.empty(call)


@one_call()
def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = _Call(*arguments)
    cell, (recurrent, projection), record = CELLS[call.cell], call.weights(), _Record.empty(call)
    hidden, memory = call.hidden, call.memory
    outputs = hidden.new_empty(len(call.driven), hidden.shape[1])
    for rows in call.steps():
        count, output = rows.stop - rows.start, outputs[rows]
        last_hidden, last_memory = _running(hidden, count), _running(memory, count)
        whole = output if projection is None else torch.empty_like(last_memory)
        products = call.driven[rows], recurrent.times(last_hidden, call.bias)
        latest, activations = cell.forward(products, last_memory, whole)
        if projection is not None:
            output.copy_(projection.times(whole))
        if call.keeps_record:
            torch.cat(activations, 1, out=record.activations[rows])
            record.hiddens[rows], record.memories[rows] = last_hidden, last_memory
            record.unprojected[rows] = whole[:, : record.unprojected.shape[1]]
        hidden, memory = _carried(output, hidden), _carried(latest, memory)
    # An op's result may share no memory, and has the strides that the compiler was told.
    state = (each.clone(memory_format=torch.contiguous_format) for each in (hidden, memory))
    return outputs, *state, *record


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    call, needed = _Call(*arguments[:_ARGUMENTS]), arguments[-1]
    return tuple(
        call.driven.new_empty(operand.shape if wanted else 0)  # type: ignore[union-attr]
        for operand, wanted in zip(call[-_OPERANDS:], needed, strict=True)
    )


@one_call()
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    call = _Call(*arguments[:_ARGUMENTS])
    *kept, outputs_grad, hidden_grad, memory_grad, needed = arguments[_ARGUMENTS:]
    cell, (recurrent, projection), record = CELLS[call.cell], call.weights(), _Record(*kept)
    back, unproject = recurrent.transpose(), projection and projection.transpose()
    driven_grad = call.driven.new_empty(call.driven.shape)
    recurrent_grad = driven_grad if cell.is_additive else torch.empty_like(driven_grad)
    projected_grad = driven_grad.new_empty(record.hiddens.shape if projection else 0)
    for rows in reversed(call.steps()):
        count, products = rows.stop - rows.start, (driven_grad[rows], recurrent_grad[rows])
        grad = outputs_grad[rows] + _running(hidden_grad, count)
        if unproject:
            grad = unproject.times(projected_grad[rows].copy_(grad))
        step = record.activations[rows], record.memories[rows]
        earlier = cell.backward(*step, (grad, _running(memory_grad, count)), products)
        hidden_grad = _carried(back.times(products[1]), hidden_grad)
        memory_grad = _carried(earlier, memory_grad)
    grads: tuple[Callable[[], Any], ...] = (
        lambda: driven_grad,
        lambda: hidden_grad,
        memory_grad.contiguous,
        lambda: recurrent.gradient(recurrent_grad, record.hiddens),
        lambda: recurrent_grad.sum(0),
        lambda: projection and projection.gradient(projected_grad, record.unprojected),
    )
    pairs = zip(grads, needed, strict=True)
    return tuple(grad() if wanted else driven_grad.new_empty(0) for grad, wanted in pairs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = inputs[:_SETTINGS]
    ctx.save_for_backward(*inputs[_SETTINGS:], *output[3:])
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)  # or autograd would fill a record's worth of zeros


def _gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, needed = (*ctx.settings, *ctx.saved_tensors), ctx.needs_input_grad[-_OPERANDS:]
    call = _Call(*saved[:_ARGUMENTS])
    given = [
        call.driven.new_zeros(shape) if grad is None else grad
        for grad, shape in zip(grads, call.result_shapes(), strict=False)
    ]
    if call.keeps_record and not (torch.is_grad_enabled() or are_transforms_active()):
        results = torch.ops.sparselayers.recur_backward(*saved, *given, list(needed))
        results = [each if wanted else None for each, wanted in zip(results, needed, strict=True)]
    else:
        results = _replayed_gradients(call, given, needed)
    return *[None] * (_ARGUMENTS - _OPERANDS), *results


def _replayed_gradients(
    call: _Call, grads: list[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Through `unrolled`, so that they can be differentiated again."""

    def product(weight: Weight, bias: Tensor | None) -> Product:
        options: Any = {"bias": bias, "batch_first": True, "backend": weight.backend}
        return functools.partial(spmm, weight.pattern, weight.values, **options)

    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # As views, since one operand may stem from another, and each wants only its own share.
        operands: Any = [t.view_as(t) if isinstance(t, Tensor) else t for t in call[-_OPERANDS:]]
        call = _Call._make([*call[:-_OPERANDS], *operands])
        recurrent, projection = call.weights()
        products = product(recurrent, call.bias), product(projection, None) if projection else None
        loop = Loop(call.cell, call.reverse, call.batch_sizes, *operands[:3])
        results = unrolled(loop, *products)
    wanted = list(itertools.compress(operands, needed))
    pairs = [pair for pair in zip(results, grads, strict=True) if pair[0].requires_grad]
    outputs, upstream = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, upstream, create_graph=creates_graph))
    return [next(found) if each else None for each in needed]


_SCHEMA = (
    "str cell, bool reverse, bool keeps_record, str backend, str projection_backend, "
    "Tensor? batch_sizes, Tensor crow_indices, Tensor col_indices, "
    "Tensor? projection_crow_indices, Tensor? projection_col_indices, Tensor driven, "
    "Tensor hidden, Tensor memory, Tensor values, Tensor? bias, Tensor? projection_values"
)
_BACKWARD_SCHEMA = (
    f"{_SCHEMA}, Tensor notes, Tensor hiddens, Tensor memories, Tensor unprojected, "
    "Tensor outputs_grad, Tensor hidden_grad, Tensor memory_grad, bool[] needed"
)
define_op("recur_backward", _BACKWARD_SCHEMA, _backward, _empty_gradients, results=_OPERANDS)
torch.library.register_autograd(
    define_op("recur", _SCHEMA, _forward, _empty_results, results=3 + len(_Record._fields)),
    _gradients,
    setup_context=_save,
)
