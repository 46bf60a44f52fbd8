"""The three primitives, differentiable to any order: each one's gradient is made of the three.

W is `pattern` (rows × cols) with `values`. A dense operand or result is (features, width), or
(width, features) if `batch_first`. Results are contiguous. `use_backend` overrides `backend`.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

from torch import Tensor

from sparselayers.core.pattern import SparsityPattern, derived, guard_values, verify
from sparselayers.core.positions import block_diagonal, pattern_at, row_indices
from sparselayers.core.validation import check_features
from sparselayers.ops.backends import AUTO, forced_backend
from sparselayers.ops.backends.base import Operands
from sparselayers.ops.backends.geometry import Convolution, Geometry, Shape, checked_shapes
from sparselayers.ops.products import SDDMM, SPMM, SPMM_T, Arrangement, register_products


def spmm(
    pattern: SparsityPattern,
    values: Tensor,
    dense: Tensor,
    bias: Tensor | None = None,
    *,
    batch_first: bool = False,
    backend: str = AUTO,
) -> Tensor:
    """W @ dense, plus a bias for each row of W."""
    arrangement = BATCH_FIRST if batch_first else FEATURE_FIRST
    return arrangement.multiply(SPMM, pattern, (values, dense, bias), forced_backend() or backend)


def spmm_t(
    pattern: SparsityPattern, values: Tensor, dense: Tensor, *, batch_first: bool = False
) -> Tensor:
    """Wᵀ @ dense."""
    arrangement = BATCH_FIRST if batch_first else FEATURE_FIRST
    return arrangement.multiply(SPMM_T, pattern, (values, dense, None), forced_backend() or AUTO)


def sddmm(
    pattern: SparsityPattern, left: Tensor, right: Tensor, *, batch_first: bool = False
) -> Tensor:
    """For each entry (r, c), the dot product of feature r of `left` and feature c of `right`."""
    arrangement = BATCH_FIRST if batch_first else FEATURE_FIRST
    return arrangement.multiply(SDDMM, pattern, (left, right, None), forced_backend() or AUTO)


def spmm_heads(pattern: SparsityPattern, values: Tensor, dense: Tensor) -> Tensor:
    """`spmm` for (heads, nnz) values and a (heads, cols, width) operand."""
    operands = values, dense, None
    return Heads(dense.shape[0]).multiply(SPMM, pattern, operands, forced_backend() or AUTO)


def sddmm_heads(pattern: SparsityPattern, left: Tensor, right: Tensor) -> Tensor:
    operands = left, right, None
    return Heads(left.shape[0]).multiply(SDDMM, pattern, operands, forced_backend() or AUTO)


class Matrices(Arrangement):
    schema = "bool batch_first"

    def __init__(self, batch_first: bool) -> None:
        self.argument = batch_first
        self.width_dim, self.feature_dim = (0, 1) if batch_first else (1, 0)

    def shapes(self, matrix_shape: tuple[int, int], given: Shape) -> tuple[Shape, Shape, int]:
        if len(given) != 2:
            raise ValueError(f"expected a 2-D dense operand, got shape {tuple(given)}.")
        (rows, cols), width = matrix_shape, given[self.width_dim]
        if self.width_dim == 0:
            return (width, cols), (width, rows), width
        return (cols, width), (rows, width), width


class Features(Arrangement):
    """Inputs of any rank, with the features last. It has no op, and serves only `run` of SPMM."""

    methods: ClassVar = {SPMM: "linear"}
    feature_dim = -1

    def shapes(self, matrix_shape: tuple[int, int], given: Shape) -> tuple[Shape, Shape, int]:
        check_features(given, matrix_shape[1])
        *leading, _ = given
        return given, (*leading, matrix_shape[0]), math.prod(leading)


class Diagonal(Matrices):
    """A stack of `count` matrices, each of which takes its own run of the dense operand's rows.

    The op takes the stack's own indices and derives the diagonal's for the call. A compiled layer
    on a GPU then neither keeps a second set of columns nor hands the op indices to check anew.
    """

    schema, op_prefix = "SymInt count", "diagonal_"

    def __init__(self, count: int) -> None:
        super().__init__(batch_first=False)
        self.count = count

    def settings(self) -> tuple[Any, ...]:
        return (self.count,)

    def shapes(self, matrix_shape: tuple[int, int], given: Shape) -> tuple[Shape, Shape, int]:
        return super().shapes((matrix_shape[0], self.count * matrix_shape[1]), given)

    def run(
        self, product: str, pattern: SparsityPattern, operands: Operands, backend: str
    ) -> Tensor:
        guard_values(pattern, operands[0])
        return FEATURE_FIRST.run(product, block_diagonal(pattern, self.count), operands, backend)

    def run_gradients(
        self, pattern: SparsityPattern, operands: Operands, grad: Tensor, backend: str
    ) -> tuple[Tensor, Tensor] | None:
        guard_values(pattern, operands[0])
        blocks = block_diagonal(pattern, self.count)
        return FEATURE_FIRST.run_gradients(blocks, operands, grad, backend)


class Images(Arrangement):
    """SPMM is a convolution, SPMM_T its input's gradient and SDDMM that of its values."""

    # `padding` is before and after for each dimension in turn, and `size` that of the input.
    schema = (
        "int[] kernel, int[] stride, int[] dilation, int[] padding, int groups, SymInt[] size, "
        "bool channels_last"
    )
    methods: ClassVar = {SPMM: "convolve", SPMM_T: "convolve_t", SDDMM: "sample_convolution"}
    error = RuntimeError  # as in torch
    width_dim, feature_dim = 0, 1
    convolution: Convolution

    def __init__(self, convolution: Convolution) -> None:
        self.convolution = self.argument = convolution

    @classmethod
    def of(cls, *settings: Any) -> Images:
        kernel, stride, dilation, padding, groups, size, channels_last = settings
        pairs = tuple(zip(padding[::2], padding[1::2], strict=True))
        geometry = Geometry(tuple(kernel), tuple(stride), tuple(dilation), pairs, groups)
        return cls(Convolution(geometry, tuple(size), channels_last))

    def settings(self) -> tuple[Any, ...]:
        geometry, size = self.convolution.geometry, self.convolution.size
        padding = [amount for pair in geometry.padding for amount in pair]
        lists = [list(each) for each in (geometry.kernel, geometry.stride, geometry.dilation)]
        return *lists, padding, geometry.groups, list(size), self.convolution.channels_last

    def shapes(self, matrix_shape: tuple[int, int], given: Shape) -> tuple[Shape, Shape, int]:
        arguments = self.convolution, matrix_shape, given[0] if given else 0
        try:
            return checked_shapes(*arguments)
        except TypeError:  # a traced size has no hash
            return Convolution.shapes(*arguments)

    def empty(self, shape: Shape, like: Tensor) -> Tensor:
        return like.new_empty(shape) if len(shape) == 1 else self.convolution.empty(shape, like)


class TransposedImages(Images):
    """A transposed convolution, with a matrix whose rows are its outputs.

    It is the input's gradient of `convolution`, whose matrix has these entries in another order.
    """

    op_prefix = "transposed_"

    def shapes(self, matrix_shape: tuple[int, int], given: Any) -> tuple[Shape, Shape, int]:
        output, input, width = super().shapes(self._swapped_shape(*matrix_shape), given)
        return input, output, width

    def run(self, product: str, pattern: SparsityPattern, operands: Any, backend: str) -> Tensor:
        self.check(product, pattern, operands)
        verify(pattern, thorough=False)
        geometry, (first, second, bias) = self.convolution.geometry, operands
        key = "channels swapped", geometry.groups, geometry.kernel
        swapped, order = derived(pattern, key, lambda: self._swapped(pattern))
        run = Images(self.convolution).run
        if product == SDDMM:
            entries = run(SDDMM, swapped, (second, first, None), backend)
            return entries.new_empty(len(entries)).index_put_((order,), entries)
        operands = first.index_select(0, order), second, None
        result = run(SPMM_T if product == SPMM else SPMM, swapped, operands, backend)
        return result if bias is None else result.add_(bias.view(-1, *[1] * len(geometry.kernel)))

    def _swapped_shape(self, rows: int, cols: int) -> tuple[int, int]:
        groups, taps = self.convolution.geometry.groups, math.prod(self.convolution.geometry.kernel)
        return cols // taps * groups, rows // groups * taps

    def _swapped(self, pattern: SparsityPattern) -> tuple[SparsityPattern, Tensor]:
        """The convolution's pattern, and the `order` that makes `values[order]` its values."""
        geometry, shape = self.convolution.geometry, self._swapped_shape(*pattern.shape)
        taps, outputs = math.prod(geometry.kernel), max(pattern.shape[0] // geometry.groups, 1)
        row, col = row_indices(pattern), pattern.col_indices
        input = row // outputs * (shape[0] // geometry.groups) + col // taps
        positions, order = (input * shape[1] + row % outputs * taps + col % taps).sort()
        return pattern_at(positions, shape), order.to(col.dtype)


class Heads(Arrangement):
    """`count` matrices with one pattern, each with dense operands of its own, and no bias."""

    schema = "SymInt count"
    methods: ClassVar = {product: f"{product}_heads" for product in (SPMM, SPMM_T, SDDMM)}
    feature_dim, width_dim = 1, 2

    def __init__(self, count: int) -> None:
        self.leading = (count,)

    def settings(self) -> tuple[Any, ...]:
        return self.leading

    def shapes(self, matrix_shape: tuple[int, int], given: Shape) -> tuple[Shape, Shape, int]:
        (rows, cols), (count,), width = matrix_shape, self.leading, given[-1]
        return (count, cols, width), (count, rows, width), width if count else 0


FEATURE_FIRST, BATCH_FIRST, FEATURES_LAST = Matrices(False), Matrices(True), Features()

register_products(Matrices, Matrices, "values dense", "values dense", "left right")
register_products(Diagonal, Diagonal, "values dense", "values dense", "left right")
for _images in (Images, TransposedImages):
    register_products(_images, _images.of, "values input", "values output", "output input")
register_products(Heads, Heads, "values dense", "values dense", "left right")
