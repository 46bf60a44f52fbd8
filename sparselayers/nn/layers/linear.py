"""SparseLinear, and its int8 form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.layouts import as_sparse
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.torch_compat import is_any_autocast_enabled
from sparselayers.core.validation import as_size
from sparselayers.functional.linear import linear_of
from sparselayers.nn.conversion.kinds import Kind, register_kind
from sparselayers.nn.conversion.plain_forward import has_plain_forward
from sparselayers.nn.formats.int8_module import Int8Module
from sparselayers.nn.layers.layer import SparseLayer
from sparselayers.nn.slot import Slot
from sparselayers.ops import int8


class SparseLinear(SparseLayer):
    """nn.Linear that stores, multiplies and trains only the weights in its pattern.

    The pattern is `pattern`, of shape (out_features, in_features), or else random at `sparsity`.
    """

    bias: nn.Parameter | None
    _sizes = ("out_features", "in_features")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        sparsity: float = 0.9,
        pattern: SparsityPattern | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = (as_size("out_features", out_features), as_size("in_features", in_features))
        if isinstance(bias, float | Tensor) or bias not in (True, False, None):
            raise TypeError(f"expected True or False for bias, got {bias!r}. Name `sparsity=`.")
        super().__init__(shape, sparsity, pattern, device, dtype)
        self.out_features, self.in_features = shape
        own_bias = nn.Parameter(self.values.new_empty(self.out_features)) if bias else None
        self.register_parameter("bias", own_bias)
        self.reset_parameters()

    def forward(self, input: Tensor, outputs: Any = None) -> Tensor:
        """Map (..., in_features) to (..., out_features), or to just the features `outputs`."""
        # Without the failed lookup that precedes each call of nn.Module's __getattr__.
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        if outputs is None:
            return self._product("weight", input, bias)
        if self._observers:  # they must see which output is which
            return self._product("weight", input, bias)[..., outputs]
        backend = self._sparse_weights["weight"].backend
        return linear_of(input, self.pattern, self.values, bias, outputs, backend)

    @classmethod
    def from_sparse(
        cls,
        matrix: Any,
        *,
        bias: Tensor | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> SparseLinear:
        """Copy an (out, in) torch or SciPy sparse matrix, or a SparseMatrix, and `bias`."""
        weight = as_sparse(matrix)
        rows, cols = weight.shape
        if bias is not None and (not isinstance(bias, Tensor) or bias.shape != (rows,)):
            found = f"shape {tuple(bias.shape)}" if isinstance(bias, Tensor) else repr(bias)
            raise ValueError(f"expected a bias tensor of shape ({rows},) or None, got {found}.")
        options = {"bias": bias is not None, "device": device, "dtype": dtype}
        layer = cls._holding((cols, rows), weight, options)
        if layer.bias is not None and bias is not None:
            with torch.no_grad():
                layer.bias.copy_(bias)
        return layer

    def extra_repr(self) -> str:
        return f"{_sizes_of(self)}, {super().extra_repr()}"


class Int8Linear(Int8Module):
    """What sl.quantize makes of a linear layer."""

    bias: nn.Parameter | None
    in_features: int
    out_features: int

    def forward(self, input: Tensor, outputs: Any = None) -> Tensor:
        parameters: dict[str, Any] = self._parameters
        buffers: dict[str, Any] = self._buffers
        # The usual case is spelt out: three more calls take 5% of a small language model's time.
        if (
            outputs is None
            and type(input) is Tensor
            and "bias" in parameters
            and input.dtype is parameters["placeholder"].dtype
            and input.layout is torch.strided
            and not (input.is_nested or is_any_autocast_enabled())
        ):
            return int8.linear(input, buffers["packed"], buffers["scales"], parameters["bias"])
        output = self._product(input, self.bias)
        return output if outputs is None else output[..., outputs]

    def _product(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        input, bias = self._operands("weight", input, bias)
        buffers: dict[str, Any] = self._buffers
        return int8.linear(input, buffers["packed"], buffers["scales"], bias)

    def _sparse_form(self, name: str, function: Any) -> Callable[..., Tensor] | None:
        is_transposed = self._int8_weights[name].layout.is_transposed
        return self._product if function is nn.functional.linear and not is_transposed else None

    def extra_repr(self) -> str:
        return f"{_sizes_of(self)}, {super().extra_repr()}"


def _sizes_of(layer: SparseLinear | Int8Linear) -> str:
    sizes = f"in_features={layer.in_features}, out_features={layer.out_features}"
    return f"{sizes}, bias={layer.bias is not None}"


@register_kind
class LinearKind(Kind):
    name, rule_type = "linear", "Linear"
    layer, stock = SparseLinear, nn.Linear
    int8_layer, gains_from_dense_int8 = Int8Linear, True

    def has_stock_forward(self, module: nn.Module) -> bool:
        return has_plain_forward(module)

    def settings(self, module: Any) -> dict[str, Any]:
        rows, cols = Slot(module).layout.shape
        return {"in_features": cols, "out_features": rows, "bias": module.bias is not None}

    def to_sparse(self, attributes: dict[str, Any]) -> None:
        rows, cols = attributes["_sparse_weights"]["weight"].layout.shape
        attributes.update(out_features=rows, in_features=cols)
