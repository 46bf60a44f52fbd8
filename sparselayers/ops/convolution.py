"""A convolution as the three products, with the unfolded input in the dense operand's place.

SPMM is the convolution of (values, input), SPMM_T the input's gradient from (values, output's
gradient), and SDDMM the values' gradient from (output's gradient, input). Nothing is unfolded
unless the backend chooses to.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparselayers.core.pattern import SparsityPattern
from sparselayers.ops.backends import AUTO, forced_backend, run_convolution
from sparselayers.ops.backends.geometry import Convolution, Geometry
from sparselayers.ops.backends.run import SDDMM, SPMM, SPMM_T
from sparselayers.ops.products import Arrangement, multiply, register

_OP_NAMES = {SPMM: "convolve", SPMM_T: "convolve_t", SDDMM: "sample_convolution"}


def convolve(
    pattern: SparsityPattern,
    values: Tensor,
    input: Tensor,
    bias: Tensor | None,
    convolution: Convolution,
    backend: str = AUTO,
) -> Tensor:
    """The convolution of a batch with the weight whose `flatten(1)` is the matrix."""
    arrangement = Images(convolution)
    return multiply(SPMM, pattern, values, input, bias, arrangement, forced_backend() or backend)


@dataclass
class Images(Arrangement):
    convolution: Convolution

    # `padding` is before and after for each dimension in turn, and `size` that of the input.
    schema = (
        "int[] kernel, int[] stride, int[] dilation, int[] padding, int groups, SymInt[] size, "
        "bool channels_last"
    )
    width_dim = 0

    @classmethod
    def of(cls, *settings: Any) -> Images:
        kernel, stride, dilation, padding, groups, size, channels_last = settings
        pairs = tuple(zip(padding[::2], padding[1::2], strict=True))
        geometry = Geometry(tuple(kernel), tuple(stride), tuple(dilation), pairs, groups)
        return cls(Convolution(geometry, tuple(size), channels_last))

    def settings(self) -> tuple[Any, ...]:
        geometry = self.convolution.geometry
        return (
            list(geometry.kernel),
            list(geometry.stride),
            list(geometry.dilation),
            [amount for pair in geometry.padding for amount in pair],
            geometry.groups,
            list(self.convolution.size),
            self.convolution.channels_last,
        )

    @staticmethod
    def op_name(product: str) -> str:
        return _OP_NAMES[product]

    def run(self, product: str, pattern: SparsityPattern, operands: Any, backend: str) -> Tensor:
        first, second, bias = operands
        return run_convolution.run(product, pattern, first, second, bias, self.convolution, backend)

    def empty_result(self, product: str, pattern: SparsityPattern, operands: Any) -> Tensor:
        first, second, bias = operands
        return run_convolution.empty_result(product, pattern, first, second, bias, self.convolution)

    def bias_gradient(self, grad: Tensor) -> Tensor:
        return grad.sum([0, *range(2, grad.dim())])


register(Images, SPMM, "Tensor values, Tensor input, Tensor? bias")
register(Images, SPMM_T, "Tensor values, Tensor output")
register(Images, SDDMM, "Tensor output, Tensor input")
