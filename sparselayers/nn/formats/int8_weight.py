"""An int8 weight: frozen bytes that the kernels read, and a float32 scale for each row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparselayers.nn.formats.weight import Layout, prefix_of
from sparselayers.ops import int8

_LARGEST = 127


class Rounded(NamedTuple):
    """A matrix whose row r stands for `integers[r] * scales[r]`, times any input factors.

    With no mask it is dense. `factors` has a row for each packed piece, and a column for each
    input feature or channel.
    """

    mask: Tensor | None
    integers: Tensor
    scales: Tensor
    factors: Tensor | None = None

    @property
    def nnz(self) -> int:
        return self.integers.numel() if self.mask is None else int(self.mask.count_nonzero())

    def is_rounding_of(self, matrix: Tensor) -> bool:
        """Whether `matrix` differs by no more than rounding, to int8 and then to bfloat16."""
        matrix, steps = _divided(matrix, self.factors), self.scales.unsqueeze(1)
        allowed = matrix.abs().mul_(2**-8).add_(0.501 * steps)
        return bool(((self.integers * steps).sub_(matrix).abs_() <= allowed).all())


def rounded(matrix: Tensor, mask: Tensor | None, factors: Tensor | None = None) -> Rounded:
    """Each row's largest weight becomes ±127. At 8 bits, clipping it gains next to nothing."""
    matrix = _divided(matrix, factors)
    scales = torch.maximum(matrix.amax(1), matrix.amin(1).neg_()).div_(_LARGEST)
    steps = matrix / scales.masked_fill(scales == 0, 1).unsqueeze(1)
    return Rounded(mask, steps.round_().clamp_(-_LARGEST, _LARGEST).to(torch.int8), scales, factors)


def _divided(matrix: Tensor, factors: Tensor | None) -> Tensor:
    matrix = matrix.detach().float()
    if factors is None:
        return matrix
    return (by_input(matrix, *factors.shape) / factors[:, None, :, None]).view(matrix.shape)


def by_input(matrix: Tensor, pieces: int, inputs: int) -> Tensor:
    """The matrix as (pieces, rows, inputs, positions of a kernel)."""
    return matrix.contiguous().view(pieces, len(matrix) // pieces, inputs, -1)


@dataclass(frozen=True)
class Int8Weight:
    """What goes with one int8 weight's tensors, which are the module's own.

    They are the buffers `scales` and `packed`, and the Parameter `placeholder`. That is the float
    weight's Parameter, emptied. It keeps the dtype and the device, and shows when an optimizer
    expects to train the weight. Modules that hold the same one hold the same weight.
    """

    layout: Layout
    keys: tuple[str, ...]  # of the placeholder, the scales and the packed pieces
    nnz: int
    source: Any = None  # the Slot of a float weight that this one was tied to, such as a table
    is_shared: bool = False  # whether other int8 modules hold it too

    @property
    def is_pruned(self) -> bool:
        return self.nnz < math.prod(self.layout.shape)

    @property
    def piece_shape(self) -> tuple[int, int]:
        rows, cols = self.layout.matrix_shape
        return rows // len(self.keys[2:]), cols

    def values_in(self, module: nn.Module) -> Any:
        """The placeholder, which stands where a sparse weight has its values."""
        parameters, key = module._parameters, self.keys[0]
        return parameters[key] if key in parameters else getattr(module, key)

    def unpacked(self, scales: Tensor, *pieces: Tensor) -> Rounded:
        """Raises ValueError unless these are the buffers of such a weight."""
        check_scales(scales, self.layout.matrix_shape[0])
        for piece in pieces:
            if piece.dtype != torch.uint8 or piece.dim() != 1:
                raise ValueError(
                    f"expected packed bytes, got {piece.dtype} of shape {tuple(piece.shape)}."
                )
            if (shape := int8.shape_of(piece)) != self.piece_shape:
                raise ValueError(f"expected a matrix of shape {self.piece_shape}, got {shape}.")
        masks, integers = zip(*map(int8.unpack, pieces), strict=True)
        return Rounded(self._joined(masks), self._joined(integers), scales, self._factors(pieces))

    def _factors(self, pieces: Sequence[Tensor]) -> Tensor | None:
        inputs, found = self.piece_shape[1] // self.layout.positions, map(int8.factors_of, pieces)
        factors = torch.ones(len(pieces), inputs, dtype=torch.float32, device=pieces[0].device)
        for row, own in zip(factors, found, strict=True):
            if own is not None:
                row.copy_(own[:inputs])  # a kernel's other positions repeat them
        check_factors(factors, (len(pieces), inputs))
        return None if (factors == 1).all() else factors

    def dequantized_in(self, module: nn.Module) -> Tensor:
        """The float weight, outputs first. This can be traced."""
        (rows, cols), dtype = self.piece_shape, self.values_in(module).dtype
        scales, *pieces = (getattr(module, key) for key in self.keys[1:])
        pairs = zip(pieces, scales.split(rows), strict=True)
        matrices = [int8.dequantize(piece, own, cols, dtype) for piece, own in pairs]
        return self._joined(matrices).view(self.layout.shape)

    def _joined(self, pieces: Any) -> Tensor:
        matrix = pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
        return matrix.unflatten(1, (self.layout.positions, -1)).mT.flatten(1).contiguous()


def packed(matrix: Rounded, layout: Layout, pieces: int) -> list[Tensor]:
    """The buffers: the scales, and then equal runs of rows."""

    def split(whole: Tensor) -> Any:
        # The kernels take a convolution's columns with the channels last.
        whole = whole.unflatten(1, (-1, layout.positions)).mT.flatten(1)
        return whole.contiguous().chunk(pieces)

    masks = [None] * pieces if matrix.mask is None else split(matrix.mask)
    factors: list[Tensor | None] = [None] * pieces
    if matrix.factors is not None:
        factors = [None if (f == 1).all() else f.repeat(layout.positions) for f in matrix.factors]
    return [matrix.scales.clone(), *map(int8.pack, masks, split(matrix.integers), factors)]


def check_scales(scales: Tensor, rows: int) -> None:
    if scales.dtype != torch.float32 or scales.shape != (rows,):
        raise ValueError(
            f"expected float32 scales of shape ({rows},), got {scales.dtype} of shape "
            f"{tuple(scales.shape)}."
        )
    if not (is_finite := scales.isfinite()).all():
        raise ValueError(f"expected finite scales, got {scales[~is_finite][0]}.")


def check_factors(factors: Tensor, shape: tuple[int, int]) -> None:
    if factors.dtype != torch.float32 or factors.shape != shape:
        raise ValueError(
            f"expected float32 input factors of shape {shape}, got {factors.dtype} of shape "
            f"{tuple(factors.shape)}."
        )
    if not (is_sound := factors.isfinite() & (factors > 0)).all():
        raise ValueError(f"expected finite, positive input factors, got {factors[~is_sound][0]}.")


def int8_keys(name: str, pieces: int = 1) -> tuple[str, ...]:
    own = ["packed"] if pieces == 1 else [f"packed_{number}" for number in range(pieces)]
    return tuple(prefix_of(name) + key for key in ("placeholder", "scales", *own))


def int8_weights(module: nn.Module) -> dict[str, Int8Weight]:
    weights: dict[str, Int8Weight] = vars(module).get("_int8_weights", {})
    return weights
