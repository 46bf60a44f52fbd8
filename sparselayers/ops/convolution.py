"""A convolution as the three products, with the unfolded input in the dense operand's place.

SPMM is the convolution, SPMM_T the input's gradient and SDDMM the values'. Nothing is unfolded
unless the backend chooses to.
"""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor

from sparselayers.ops.backends.geometry import Convolution, Geometry, Shape, checked_shapes
from sparselayers.ops.products import SDDMM, SPMM, SPMM_T, Arrangement, register_products


class Images(Arrangement):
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


register_products(Images, Images.of, "values input", "values output", "output input")
