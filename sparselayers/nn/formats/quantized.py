"""What the quantised formats share: a weight is frozen, and lies in buffers that kernels read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from sparselayers.core.torch_compat import is_any_autocast_enabled
from sparselayers.functional.operands import autocast, check_dense
from sparselayers.nn.formats.weight import Weight

FROZEN = (
    "a quantised weight cannot be trained or changed. Do that before sl.quantize, or make the "
    "weights float again with sl.densify, on the model or on that layer alone."
)


class Quantized(NamedTuple):
    """A quantised matrix in a form that owes nothing to the kernels."""

    mask: Tensor | None  # None if it is dense
    values: Tensor  # as a matrix
    extras: Mapping[str, Tensor]  # such as scales, by their names in a file

    @property
    def nnz(self) -> int:
        return self.values.numel() if self.mask is None else int(self.mask.count_nonzero())


class QuantizedWeight(Weight):
    """Its Parameter, the `placeholder`, is the float weight's, emptied.

    That keeps the dtype and the device, and shows when an optimizer expects to train the weight.
    """

    is_quantized, pickled = True, ("nnz",)
    extras: ClassVar[Sequence[str]] = ()  # those that every weight has
    optional_extras: ClassVar[Mapping[str, int]] = {}  # with the file version that each needs
    forwards: ClassVar[Mapping[str, Callable[..., Tensor]]] = {}  # faster ones, by a kind's name
    nnz = 0

    def pack(self, matrix: Quantized) -> list[Tensor]:
        """The buffers."""
        raise NotImplementedError

    def unpack(self, buffers: Sequence[Tensor]) -> Quantized:
        """The reverse of `pack`. Raises ValueError if the buffers are damaged."""
        raise NotImplementedError

    @classmethod
    def check_saved(cls, name: str, tensor: Tensor, sizes: tuple[int, int, int]) -> None:
        """Raise ValueError for bad `values` or a bad extra. The sizes: pieces, rows and inputs."""

    def is_rounding_of(self, matrix: Quantized, original: Tensor) -> bool:
        """Whether the two differ by no more than rounding, so that they may be tied again."""
        return False

    def nnz_in(self, module: nn.Module) -> int:
        return self.nnz

    def operands(self, module: nn.Module, input: Tensor, bias: Tensor | None) -> tuple[Tensor, Any]:
        """The input and the bias of a product, checked and cast as for a float weight."""
        check_dense("the input", input)
        like = self.values_in(module)
        if is_any_autocast_enabled():
            input, like, bias = autocast(input), autocast(like), autocast(bias)
        if input.dtype != like.dtype:
            raise TypeError(
                f"expected an input of the weight's dtype {like.dtype}, got {input.dtype}."
            )
        return input, bias
