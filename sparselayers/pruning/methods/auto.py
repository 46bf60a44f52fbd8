"""The method of a rule that names none: magnitude, or with data the best that suits the weight."""

from collections.abc import Sequence

from sparselayers.nn.slot import Slot
from sparselayers.pruning.methods.base import METHODS, Method, register

_LARGEST_MATRIX = 2**28  # a gibibyte of float32, of which a method holds several


@register
class Auto(Method):
    name = "auto"

    def with_data(self, holders: Sequence[Slot], *, is_gradual: bool) -> Method:
        slot = holders[0]
        rows, cols = slot.layout.matrix_shape
        if (
            any(each.kind.is_table for each in holders)  # fitting a tied head would spoil its table
            or (slot.is_sparse and rows * cols > _LARGEST_MATRIX)
            or not slot.parameter.any()
        ):
            return self
        if slot.layout.parts * cols**2 > _LARGEST_MATRIX:
            return METHODS["wanda"]  # which needs no Hessian
        # A schedule calibrates at each update, and training makes up for the rest as ADMM would.
        return METHODS["sparsegpt" if is_gradual else "admm"]
