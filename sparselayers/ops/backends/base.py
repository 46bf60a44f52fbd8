"""What a backend must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from sparselayers.core.caching import one_call
from sparselayers.core.indexing import indices_of
from sparselayers.core.pattern import SparsityPattern, pattern_at, row_indices
from sparselayers.core.validation import VALUE_DTYPES
from sparselayers.ops.backends.geometry import Convolution, Shape
from sparselayers.ops.backends.unfolded import chunks, contiguous_as, ungrouped

# A product's two factors and its bias. The factors are (values, input) for `spmm`, (values, output)
# for `spmm_t`, and (output, input) for `sddmm`. Only `spmm` has a bias.
Operands = tuple[Tensor, Tensor, Tensor | None]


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
    is_for_cuda = False  # elsewhere it runs only to be tested
    # The formats of weights that it multiplies, each with the dtypes of input that it takes.
    formats: ClassVar[dict[str, tuple[torch.dtype, ...]]] = {"csr": VALUE_DTYPES}
    # The share of non-zeros up to which `compress` and a product beat a wide dense product.
    compression_density = 0.05
    ignores_autocast = False  # which spares each product the question whether that is on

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
        return pattern.device.type == "cuda" or not self.is_for_cuda

    def product_dtype(self, operand: Tensor) -> torch.dtype:
        """What `spmm` would cast this operand to, for a caller that has to copy it anyway."""
        return operand.dtype

    def describe(self) -> list[str]:
        """Lines about its set-up on this machine, for a bug report."""
        return []

    def compress(self, matrix: Tensor, limit: int) -> tuple[SparsityPattern, Tensor] | None:
        """The non-zeros of a dense matrix, NaN among them. None if there are more than `limit`."""
        flat = matrix.reshape(-1)
        is_stored = flat.bool()
        if (count := int(torch.count_nonzero(is_stored))) > limit:
            return None
        positions = indices_of(is_stored, count)
        return pattern_at(positions, (matrix.shape[0], matrix.shape[1])), flat[positions]

    @abstractmethod
    def spmm(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        """W @ input, plus a bias for each row of W."""

    @abstractmethod
    def spmm_t(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        """Wᵀ @ output."""

    @abstractmethod
    def sddmm(self, pattern: SparsityPattern, operands: Operands, batch_first: bool) -> Tensor:
        """For each entry (r, c), the dot product of the output's feature r and the input's c."""

    @one_call()
    def spmm_gradients(
        self, pattern: SparsityPattern, operands: Operands, grad: Tensor, batch_first: bool
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `spmm`'s two factors, given that of its result."""
        values, input, _ = operands
        of_values = self.sddmm(pattern, (grad, input, None), batch_first)
        return of_values, self.spmm_t(pattern, (values, grad, None), batch_first)

    def spmm_heads(self, pattern: SparsityPattern, operands: Operands, shape: Shape) -> Tensor:
        """`spmm` for each index of the factors' first dimension. The next two are alike."""
        return _for_each_head(self.spmm, pattern, operands)

    def spmm_t_heads(self, pattern: SparsityPattern, operands: Operands, shape: Shape) -> Tensor:
        return _for_each_head(self.spmm_t, pattern, operands)

    def sddmm_heads(self, pattern: SparsityPattern, operands: Operands, shape: Shape) -> Tensor:
        return _for_each_head(self.sddmm, pattern, operands)

    def largest_terms(self, pattern: SparsityPattern, values: Tensor, input: Tensor) -> Tensor:
        """For each sum in W @ input, the entry of its first largest term. Anything for no term."""
        rows = row_indices(pattern).unsqueeze(1).expand(-1, input.shape[1])
        terms = input.index_select(0, pattern.col_indices).mul_(values.unsqueeze(1))
        largest = terms.new_zeros(pattern.shape[0], input.shape[1])
        largest.scatter_reduce_(0, rows, terms, "amax", include_self=False)
        entries = torch.arange(pattern.nnz, device=input.device).unsqueeze(1)
        entries = entries.where((terms == largest.gather(0, rows)) | terms.isnan(), pattern.nnz)
        chosen = entries.new_full(largest.shape, pattern.nnz)
        return chosen.scatter_reduce_(0, rows, entries, "amin")

    def linear(self, pattern: SparsityPattern, operands: Operands, shape: Shape) -> Tensor:
        """`spmm` on the last dimension of an input of any rank, with a result of `shape`."""
        values, input, bias = operands
        result = self.spmm(pattern, (values, input.reshape(-1, pattern.shape[1]), bias), True)
        return result if len(shape) == 2 else result.view(shape)

    @one_call()
    def convolve(self, pattern: SparsityPattern, operands: Operands, conv: Convolution) -> Tensor:
        """W is `weight.flatten(1)`. Images come back in the convolution's memory format."""
        values, input, bias = operands
        rows, dtype = pattern.shape[0], self.product_dtype(values)  # no sum spans two chunks
        matrix, values = ungrouped(pattern, conv.geometry.groups), values.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        output = conv.empty(conv.output_shape(input.shape[0], rows), input)
        for chunk in chunks(input.shape, conv.geometry, input.device, rows):
            product = self.spmm(matrix, (values, chunk.columns(input, dtype), bias), False)
            chunk.put_rows(product, output)
        return output

    @one_call()
    def convolve_t(self, pattern: SparsityPattern, operands: Operands, conv: Convolution) -> Tensor:
        """The input's gradient, given that of the output."""
        values, output = contiguous_as(operands[0]), operands[1]
        matrix = ungrouped(pattern, conv.geometry.groups)
        sums = conv.empty(conv.input_shape(output.shape[0], pattern.shape[1]), values).zero_()
        for chunk in chunks(sums.shape, conv.geometry, output.device, pattern.shape[0]):
            chunk.add_columns(self.spmm_t(matrix, (values, chunk.rows(output), None), False), sums)
        return sums.to(output.dtype)

    @one_call()
    def sample_convolution(
        self, pattern: SparsityPattern, operands: Operands, conv: Convolution
    ) -> Tensor:
        """The values' gradient, given that of the output."""
        (output, input, _), matrix = operands, ungrouped(pattern, conv.geometry.groups)
        sums = contiguous_as(input.new_zeros(pattern.nnz))
        for chunk in chunks(input.shape, conv.geometry, input.device, pattern.shape[0]):
            sums += self.sddmm(matrix, (chunk.rows(output), chunk.columns(input), None), False)
        return sums.to(input.dtype)

    def multiply_int8(self, packed: Tensor, operands: Operands, conv: Convolution | None) -> Tensor:
        """`linear` or `convolve` of (scales, input, bias). It checks the sizes in `packed`."""
        raise NotImplementedError


@one_call()
def _for_each_head(product: Any, pattern: SparsityPattern, operands: Operands) -> Tensor:
    pairs = zip(operands[0], operands[1], strict=True)
    return torch.stack([product(pattern, (*pair, None), False) for pair in pairs])
