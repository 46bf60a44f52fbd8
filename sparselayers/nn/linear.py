"""SparseLinear."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.layouts import as_sparse
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.validation import as_size
from sparselayers.functional.linear import linear_of
from sparselayers.nn.base import SparseLayer
from sparselayers.nn.copying import layer_of
from sparselayers.nn.stock import effective_weight, is_conv1d, sparse_of_dense


class SparseLinear(SparseLayer):
    """nn.Linear that stores, multiplies and trains only the weights in its pattern.

    The pattern is `pattern`, of shape (out_features, in_features), or else random at `sparsity`.
    """

    bias: nn.Parameter | None
    _conv1d_class: type[nn.Module] | None = None  # set if that is what the layer replaces
    # Called with the input and the output of each product, or with None and the dense matrix
    # where a parent reads that instead, and returns the output. RigL gets its gradients from here.
    _observer: Callable[[Tensor | None, Tensor], Tensor] | None = None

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

    def reset_parameters(self) -> None:
        """Draw values as nn.Linear does, but for the mean number of inputs that a row has."""
        super().reset_parameters()
        bound = 1 / math.sqrt(max(self.nnz / max(self.out_features, 1), 1))
        for parameter in (self.values, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, outputs: Any = None) -> Tensor:
        """Map (..., in_features) to (..., out_features), or to just the features `outputs`."""
        if outputs is None:
            return self._linear(input, self._parameter("bias"))
        if self._observer is not None:
            # An observer must see which output is which.
            return self._linear(input, self.bias)[..., outputs]
        return linear_of(input, self.pattern, self.values, self.bias, outputs, self._backend)

    def _linear(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        values = self._parameter("values")
        return linear_of(input, self.pattern, values, bias, None, self._backend, self._observer)

    def to_dense(self) -> Tensor:
        """The (out, in) weight as an ordinary tensor, through which gradients reach `values`."""
        dense = super().to_dense()
        return dense if self._observer is None else self._observer(None, dense)

    @classmethod
    def from_dense(cls, source: nn.Module, sparsity: float | None = None) -> SparseLinear:
        """Copy the largest weights of an nn.Linear or Conv1D, or with None its non-zeros."""
        if not isinstance(source, nn.Linear) and not is_conv1d(source):
            raise TypeError(f"expected an nn.Linear or a Conv1D, got {type(source).__name__}.")
        stock: Any = source
        weight = effective_weight(source)
        matrix = sparse_of_dense(weight.t() if is_conv1d(source) else weight, sparsity)
        layer = cls.from_sparse(matrix, bias=stock.bias)
        layer.values.requires_grad_(weight.requires_grad)
        if layer.bias is not None:
            layer.bias.requires_grad_(stock.bias.requires_grad)
        if is_conv1d(source):
            layer._conv1d_class = type(source)
        return layer.train(source.training)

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
        weight: SparseMatrix = as_sparse(matrix)
        rows, cols = weight.shape
        if bias is not None and (not isinstance(bias, Tensor) or bias.shape != (rows,)):
            found = f"shape {tuple(bias.shape)}" if isinstance(bias, Tensor) else repr(bias)
            raise ValueError(f"expected a bias tensor of shape ({rows},) or None, got {found}.")
        options = {"bias": bias is not None, "device": device, "dtype": dtype}
        layer = layer_of(cls, (cols, rows), weight, options)
        if layer.bias is not None and bias is not None:
            with torch.no_grad():
                layer.bias.copy_(bias)
        return layer

    def to_module(self) -> nn.Module:
        """A copy as the stock module: nn.Linear, or the Conv1D that this layer was made from."""
        module: nn.Module
        with torch.device("meta"):
            if self._conv1d_class is None:
                module = nn.Linear(self.in_features, self.out_features, bias=False)
            else:
                module = self._conv1d_class(self.out_features, self.in_features)
        weight = self._dense_weight().detach().contiguous()
        module.weight = nn.Parameter(weight, self.values.requires_grad)
        if self.bias is not None:
            module.bias = nn.Parameter(self.bias.detach().clone(), self.bias.requires_grad)
        return module.train(self.training)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, nnz={self.nnz}, sparsity={self.sparsity:.4g}"
        )

    def _weight_shape(self) -> tuple[int, ...]:
        return self._shape if self._conv1d_class is None else self._shape[::-1]

    def _dense_weight(self) -> Tensor:
        dense = self.to_dense()
        return dense if self._conv1d_class is None else dense.t()

    def _stand_in_for(self, function: Callable[..., Any]) -> Callable[..., Tensor] | None:
        is_own_product = function is nn.functional.linear and self._conv1d_class is None
        return self._linear if is_own_product else None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_observer": None}
