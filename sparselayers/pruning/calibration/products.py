"""A product with a layer's weight, and torch's functions that compute one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from sparselayers.nn.slot import Slot
from sparselayers.pruning.batches import real_tokens


class Product(NamedTuple):
    slot: Slot
    input: Tensor
    part: int | None = None  # None for the whole matrix
    is_read: bool = False  # by a parent; then the input is (..., features), or see `is_grouped`
    is_grouped: bool = False  # the input is (parts, rows, features)
    is_transposed: bool = False  # the features meet the matrix's rows

    def rows(self, masks: list[Tensor]) -> Iterable[Tensor]:
        """The input in chunks of shape (parts or 1, rows, features), without padding."""
        slot, input = self.slot, self.input
        if input.is_nested:
            return [rows for each in input.unbind() for rows in self._replace(input=each).rows([])]
        if self.is_grouped:
            return [input]
        chunks: Iterable[Tensor]
        if self.is_read:
            chunks = [input.reshape(1, math.prod(input.shape[:-1]), input.shape[-1])]
        else:
            chunks = slot.kind.input_rows(slot.module, input)
        if (is_real := real_tokens(input.shape[:-1], masks)) is None:
            return chunks
        is_real = is_real.to(input.device)
        return (rows[:, is_real] if rows.shape[1] == len(is_real) else rows for rows in chunks)


class Factors(NamedTuple):
    """A call's operands. `arrange` brings the two to (..., in) and (..., out, in)."""

    input: Tensor
    weight: Tensor
    arrange: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = lambda *operands: operands


def _matmul(input: Tensor, other: Any = None, mat2: Any = None, **_: Any) -> Iterator[Factors]:
    left, right = input, mat2 if other is None else other
    if right.dim() > 1:
        yield Factors(left, right, lambda x, weight: (x, weight.mT))
    yield Factors(right, left, lambda x, weight: (x.mT if x.dim() > 1 else x, weight))


def _addmm(input: Tensor, *operands: Any, **named: Any) -> Iterator[Factors]:
    yield from _matmul(*operands, *(each for each in named.values() if isinstance(each, Tensor)))


def _einsum(equation: Any, *operands: Any) -> Iterator[Factors]:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or len(operands) != 2:
        return
    terms, arrow, result = equation.replace(" ", "").partition("->")
    first, second = terms.split(",")
    summed = [axis for axis in first if axis in second and axis != "." and axis not in result]
    for own, other, step in ((first, second, 1), (second, first, -1)):
        if arrow and len(summed) == 1 and len(other) == 2 and not set(other) <= set(own):
            before, _, after = own.partition(summed[0])
            at = -1 - len(after) if "." in before else len(before), other.index(summed[0])
            input, weight = operands[::step]
            yield Factors(input, weight, functools.partial(_moved_last, *at))


def _moved_last(one: int, other: int, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return input.movedim(one, -1), weight.movedim(other, -1)


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Iterator[Factors]:
    options = [x if isinstance(x, list | tuple) else [x] for x in (stride, padding, dilation)]

    def arrange(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        rank = weight.dim() - 2
        windows = input if input.dim() == weight.dim() else input[None]
        for axis, size in enumerate(weight.shape[2:]):
            step, pad, gap = (each[axis % len(each)] for each in options)
            reach = gap * (size - 1)
            sides = {"same": (reach // 2, reach - reach // 2), "valid": (0, 0)}.get(pad, (pad, pad))
            windows = F.pad(windows, (0, 0) * (rank - 1) + sides)
            windows = windows.unfold(2 + axis, reach + 1, step)[..., ::gap]
        rows = windows.movedim(1, 1 + rank).reshape(-1, groups, weight[0].numel())
        return rows.transpose(0, 1), weight.flatten(1).unflatten(0, (groups, -1))

    yield Factors(input, weight, arrange)


# By a function's name, the ways in which one of its operands may be a weight.
FACTORS: dict[str, Callable[..., Iterable[Factors]]] = {
    "linear": lambda input, weight, bias=None: [Factors(input, weight)],
    "einsum": _einsum,
    "__rmatmul__": lambda right, left: _matmul(left, right),
    **dict.fromkeys(["matmul", "__matmul__", "mm", "bmm"], _matmul),
    **dict.fromkeys(["addmm", "baddbmm"], _addmm),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution),
}
