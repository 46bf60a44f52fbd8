"""SparseLinear, and the linear layer of any format."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.layouts import as_sparse, is_sparse
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.validation import as_size
from sparselayers.functional.linear import linear_of, read_input
from sparselayers.nn.conversion.kinds import STOCK_CLASS, Kind, base_named, register_kind
from sparselayers.nn.formats.weight import Layout
from sparselayers.nn.layers.layer import SparseLayer
from sparselayers.nn.module import SparseModule
from sparselayers.nn.slot import Slot


class _Linear(SparseModule):
    bias: nn.Parameter | None
    in_features: int
    out_features: int

    def forward(self, input: Any, outputs: Any = None) -> Tensor:
        if self._observers and is_sparse(input):  # they keep the input and multiply by it
            matrix = read_input(input, Slot(self).parameter, self.in_features)
            input = matrix.to_dense().view(input.shape)
        output = self._product("weight", input, self.bias)
        return output if outputs is None else output[..., outputs]

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {super().extra_repr()}"


class SparseLinear(_Linear, SparseLayer):
    """nn.Linear that stores, multiplies and trains only the weights in its pattern.

    Args:
        in_features, out_features, bias, device, dtype: As in nn.Linear.
        sparsity: The share of weights that a random pattern leaves out.
        pattern: The positions to keep instead, of shape (out_features, in_features).

    >>> layer = sl.SparseLinear(64, 32, sparsity=0.75)
    >>> layer(torch.randn(5, 64)).shape, layer.nnz
    (torch.Size([5, 32]), 512)
    """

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

    def forward(self, input: Any, outputs: Any = None) -> Tensor:
        """Map (..., in_features), dense or sparse, to (..., out_features) or just `outputs`."""
        weight = self._sparse_weights.get("weight")
        if weight is None or self._observers:  # they must see which output is which
            return super().forward(input, outputs)
        # Without the failed lookup that precedes each call of nn.Module's __getattr__.
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        pattern, values = weight.pattern_in(self), weight.values_in(self)
        return linear_of(input, pattern, values, bias, outputs, weight.backend)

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


@register_kind
class LinearKind(Kind):
    name, rule_type = "linear", "Linear"
    layer, stock = SparseLinear, nn.Linear
    generic_layer, gains_unpruned = _Linear, True
    function = nn.functional.linear

    def settings(self, module: Any) -> dict[str, Any]:
        rows, cols = Slot(module).layout.shape
        return {"in_features": cols, "out_features": rows, "bias": module.bias is not None}

    def to_sparse(self, attributes: dict[str, Any]) -> None:
        rows, cols = attributes["_sparse_weights"]["weight"].layout.shape
        attributes.update(out_features=rows, in_features=cols)


@register_kind
class Conv1DKind(LinearKind):
    """transformers' Conv1D, as in GPT-2: a linear layer whose weight is (in, out)."""

    def stock_base(self, cls: type) -> type[nn.Module] | None:
        return base_named(cls, "Conv1D")

    def takes(self, cls: type) -> bool:
        return self.stock_base(cls) is not None

    def layout(self, module: Any, name: str, stock_shape: tuple[int, ...]) -> Layout:
        inputs, outputs = stock_shape
        return Layout((outputs, inputs), (outputs, inputs), is_transposed=True)

    def blank(self, module: Any) -> nn.Module:
        cls: Any = self.stock_base(vars(module).get(STOCK_CLASS, type(module)))
        settings = self.settings(module)
        return cls(settings["out_features"], settings["in_features"])

    def to_stock(self, attributes: dict[str, Any]) -> None:
        attributes.update(nf=attributes.pop("out_features"), nx=attributes.pop("in_features"))
