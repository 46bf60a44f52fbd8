"""Run a region: what a compiled graph calls in place of its nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from sparselayers.core.torch_compat import hint_of
from sparselayers.inference.fusion.layouts import axes_of, feature_count
from sparselayers.inference.fusion.nodes import example
from sparselayers.inference.fusion.region import Boundary, Region
from sparselayers.inference.fusion.sizes import Symbols
from sparselayers.ops.backends.native.fused import Program, matrix_of


class _Tensor(NamedTuple):
    """A boundary without its node, so that a call does not keep the graph's examples alive."""

    argument: int | None  # None for a result
    shape: Callable[..., torch.Size]
    axes: Callable[..., torch.Size] | None
    order: list[int]  # of the axes, as the kernels take them
    features: int
    memory_order: list[int]


class FusedCall:
    """Takes the values of `inputs_of(region, symbols)`, and returns the results that are stored."""

    def __init__(self, region: Region, symbols: Symbols, inputs: list[Node]) -> None:
        index = {node: number for number, node in enumerate(inputs)}
        self._steps, self._symbol_count = region.steps, len(symbols.nodes)
        self._sizes = symbols.function([region.samples, *(n for s in region.spaces for n in s)])
        self._tensors = [_described(each, index, symbols) for each in region.tensors]
        self._vectors = [index[node] for node in region.vectors]
        self._weights = [
            (shape, index[product.source], index[product.crow] if product.crow else None)
            for product, shape in region.products
        ]
        self._program: Program | None = None

    def __call__(self, *args: Any) -> list[Tensor]:
        numbers = args[: self._symbol_count]
        samples, *spaces = self._sizes(*numbers)
        matrices = [
            matrix_of(shape, args[source], None if crow is None else args[crow])
            for shape, source, crow in self._weights
        ]
        program = self._program
        if program is None or program.serials != [matrix.serial for matrix in matrices]:
            program = self._program = Program(self._steps, matrices)
        tensors, results, copies = [], [], []
        for each in self._tensors:
            shape = each.shape(*numbers)
            if each.argument is None:
                results.append(tensor := _empty(shape, each.memory_order))
            else:
                tensor = _additive(args[each.argument]).expand(shape)
            if each.axes is not None:
                ordered = tensor.reshape(each.axes(*numbers)).permute(each.order)
                tensor = ordered.reshape(samples, 1, -1, each.features)
                if each.argument is None and tensor.data_ptr() != ordered.data_ptr():
                    copies.append((ordered, tensor))
            tensors.append(tensor)
        program.run(samples, spaces, tensors, [args[at].contiguous() for at in self._vectors])
        for result, written in copies:
            result.copy_(written.view(result.shape))
        return results


_empty = functools.partial(torch.empty_permuted, dtype=torch.float32, device="cpu")


def inputs_of(region: Region, symbols: Symbols) -> list[Node]:
    tensors = (each.node for each in region.tensors if not each.is_result)
    weights = (n for product, _ in region.products for n in (product.source, product.crow) if n)
    return [*symbols.nodes, *dict.fromkeys([*tensors, *region.vectors, *weights])]


def _described(boundary: Boundary, index: dict[Node, int], symbols: Symbols) -> _Tensor:
    axes = axes_of(boundary.layout or ())
    strides = [hint_of(stride) for stride in example(boundary.node).stride()]
    return _Tensor(
        None if boundary.is_result else index[boundary.node],
        symbols.function(boundary.shape),
        None if boundary.layout is None else symbols.function([axis.size for axis in axes]),
        sorted(range(len(axes)), key=lambda at: (axes[at].rank, -axes[at].stride)),
        feature_count(boundary.layout or ()),
        # Later views of a result count on the strides that it has without fusion.
        sorted(range(len(strides)), key=lambda dim: -strides[dim]),
    )


def _additive(tensor: Tensor) -> Tensor:
    """A boolean mask as what it adds to the scores."""
    if tensor.dtype is not torch.bool:
        return tensor
    return tensor.new_full(tensor.shape, -math.inf, dtype=torch.float32).masked_fill_(tensor, 0)
