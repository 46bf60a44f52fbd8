"""What a backend must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from sparselayers.core.device.reuse import one_call
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import pattern_at
from sparselayers.core.validation import VALUE_DTYPES
from sparselayers.ops.backends.geometry import Convolution
from sparselayers.ops.backends.unfolded import chunks, contiguous_as, ungrouped


@dataclass
class Lookup:
    """Add row `ids[i]` of a table, times `weights[i]`, to row `targets[i]` of `count` rows."""

    ids: Tensor
    targets: Tensor
    count: int
    weights: Tensor | None = None
    padding_id: int | None = None  # its row gets no gradient
    skips_padding: bool = False  # nor is it added
    offsets: Tensor | None = None  # that the targets stem from, if they have yet to be checked


class LookupKernels(Protocol):
    def sum_rows(self, pattern: SparsityPattern, values: Tensor, lookup: Lookup) -> Tensor:
        """In float32, or the values' dtype if that is wider."""

    def gradient(
        self, pattern: SparsityPattern, upstream: Tensor, lookup: Lookup, sparse: bool
    ) -> Tensor:
        """The values' gradient, given that of the sums."""


class Backend(ABC):
    """The three products of a matrix W, given as `pattern` (rows × cols) and `values`.

    A dense operand or result is (features, width), or (width, features) if `batch_first`.
    Operands arrive checked, with any strides, of one dtype and on the pattern's device, with no
    size of zero and with autograd and autocast off. Results are new and contiguous, have the
    operands' dtype, and were summed in float32 or better.

    A kernel that trusts the indices calls `verify_for_kernel` first. On a GPU a backend keeps
    nothing for each entry but `transposed(pattern)`, and never waits for the device.
    """

    name: str
    # The formats of weights that it multiplies, each with the dtypes of input that it takes.
    formats: ClassVar[dict[str, tuple[torch.dtype, ...]]] = {"csr": VALUE_DTYPES}
    # The share of non-zeros up to which `compress` and a product beat a wide dense product.
    compression_density = 0.05

    def why_missing(self, device: torch.device) -> str | None:
        """Why this backend cannot run on `device` here, and what would mend that."""
        return None

    def why_unfit(self, pattern: SparsityPattern, dtype: torch.dtype, width: int) -> str | None:
        """Why it cannot take this size or dtype, in any of the three products."""
        return None

    def loses_to_dense(
        self, pattern: SparsityPattern, dtype: torch.dtype, width: int, conv: Convolution | None
    ) -> bool:
        """Whether `dense` is known to be faster. A convolution's width is its output positions."""
        return False

    def is_worth_timing(self, pattern: SparsityPattern, blocks: int) -> bool:
        """Whether to try it on a matrix, or on a stack of `blocks` multiplied along a diagonal."""
        return True

    def product_dtype(self, operand: Tensor) -> torch.dtype:
        """What `spmm` would cast this operand to, for a caller that has to copy it anyway."""
        return operand.dtype

    def describe(self) -> list[str]:
        """Lines about its set-up on this machine, for a bug report."""
        return []

    def lookup_kernels(self, pattern: SparsityPattern) -> LookupKernels | None:
        """Faster lookups in this table. Without them, torch's own operations gather the rows."""
        return None

    def compress(self, matrix: Tensor, limit: int) -> tuple[SparsityPattern, Tensor] | None:
        """The non-zeros of a dense matrix, NaN among them. None if there are more than `limit`."""
        flat = matrix.reshape(-1)
        is_stored = flat.bool()
        if (count := int(torch.count_nonzero(is_stored))) > limit:
            return None
        # A device that is not told the count is waited for again.
        found = is_stored.nonzero() if flat.is_cpu else is_stored.nonzero_static(size=count)
        positions = found.squeeze(1)
        return pattern_at(positions, (matrix.shape[0], matrix.shape[1])), flat[positions]

    @abstractmethod
    def spmm(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        bias: Tensor | None,
        batch_first: bool,
    ) -> Tensor:
        """W @ dense, plus a bias for each row of W."""

    @abstractmethod
    def spmm_t(
        self, pattern: SparsityPattern, values: Tensor, dense: Tensor, batch_first: bool
    ) -> Tensor:
        """Wᵀ @ dense."""

    @abstractmethod
    def sddmm(
        self, pattern: SparsityPattern, left: Tensor, right: Tensor, batch_first: bool
    ) -> Tensor:
        """For each entry (r, c), the dot product of feature r of `left` and c of `right`."""

    def spmm_gradients(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        dense: Tensor,
        grad: Tensor,
        batch_first: bool,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `spmm`'s values and dense operand, given that of its result."""
        with one_call():
            return (
                self.sddmm(pattern, grad, dense, batch_first),
                self.spmm_t(pattern, values, grad, batch_first),
            )

    def linear(
        self, pattern: SparsityPattern, values: Tensor, input: Tensor, bias: Tensor | None
    ) -> Tensor:
        """`spmm` on the last dimension of an input of any rank."""
        rows, cols = pattern.shape
        result = self.spmm(pattern, values, input.reshape(-1, cols), bias, True)
        return result if input.dim() == 2 else result.view(*input.shape[:-1], rows)

    @one_call()
    def convolve(
        self,
        pattern: SparsityPattern,
        values: Tensor,
        input: Tensor,
        bias: Tensor | None,
        conv: Convolution,
    ) -> Tensor:
        """W is `weight.flatten(1)`. Images come back in the convolution's memory format."""
        rows, dtype = pattern.shape[0], self.product_dtype(values)  # no sum spans two chunks
        matrix, values = ungrouped(pattern, conv.geometry.groups), values.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        output = conv.empty(conv.output_shape(input.shape[0], rows), input)
        for chunk in chunks(input.shape, conv.geometry, input.device, rows):
            product = self.spmm(matrix, values, chunk.columns(input, dtype), bias, False)
            chunk.put_rows(product, output)
        return output

    @one_call()
    def convolve_t(
        self, pattern: SparsityPattern, values: Tensor, output: Tensor, conv: Convolution
    ) -> Tensor:
        """The input's gradient, given that of the output."""
        matrix, values = ungrouped(pattern, conv.geometry.groups), contiguous_as(values)
        sums = conv.empty(conv.input_shape(output.shape[0], pattern.shape[1]), values).zero_()
        for chunk in chunks(sums.shape, conv.geometry, output.device, pattern.shape[0]):
            chunk.add_columns(self.spmm_t(matrix, values, chunk.rows(output), False), sums)
        return sums.to(output.dtype)

    @one_call()
    def sample_convolution(
        self, pattern: SparsityPattern, output: Tensor, input: Tensor, conv: Convolution
    ) -> Tensor:
        """The values' gradient, given that of the output."""
        matrix = ungrouped(pattern, conv.geometry.groups)
        sums = contiguous_as(input.new_zeros(pattern.nnz))
        for chunk in chunks(input.shape, conv.geometry, input.device, pattern.shape[0]):
            sums += self.sddmm(matrix, chunk.rows(output), chunk.columns(input), False)
        return sums.to(input.dtype)

    def multiply_int8(
        self,
        input: Tensor,
        packed: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        conv: Convolution | None,
    ) -> Tensor:
        """`linear` or `convolve` in the "int8" format. It checks the sizes in `packed` itself."""
        raise NotImplementedError
