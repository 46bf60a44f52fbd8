"""The int8 format: packed bytes, a float32 scale for each row, and any input factors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sparselayers.core.torch_compat import holds_data, is_any_autocast_enabled, is_direct
from sparselayers.functional.convolution import convolution_of
from sparselayers.nn.formats.weight import Quantized, QuantizedWeight, Receiver, register_format
from sparselayers.ops import int8
from sparselayers.ops.backends import AUTO, forced_backend
from sparselayers.ops.backends import packed as packing
from sparselayers.ops.backends.geometry import Geometry

_LARGEST = 127
_FACTORS = "input_factors"  # a row for each piece, and a column for each input feature or channel


def rounded(matrix: Tensor, mask: Tensor | None, factors: Tensor | None = None) -> Quantized:
    """Each row's largest weight becomes ±127. At 8 bits, clipping it gains next to nothing."""
    matrix = _divided(matrix, factors)
    scales = torch.maximum(matrix.amax(1), matrix.amin(1).neg_()).div_(_LARGEST)
    steps = matrix / scales.masked_fill(scales == 0, 1).unsqueeze(1)
    extras = {"scales": scales} | ({} if factors is None else {_FACTORS: factors})
    return Quantized(mask, steps.round_().clamp_(-_LARGEST, _LARGEST).to(torch.int8), extras)


def _divided(matrix: Tensor, factors: Tensor | None) -> Tensor:
    matrix = matrix.detach().float()
    if factors is None:
        return matrix
    return (by_input(matrix, *factors.shape) / factors[:, None, :, None]).view(matrix.shape)


def by_input(matrix: Tensor, pieces: int, inputs: int) -> Tensor:
    """The matrix as (pieces, rows, inputs, positions of a kernel)."""
    return matrix.contiguous().view(pieces, len(matrix) // pieces, inputs, -1)


def _linear_forward(self: Any, input: Tensor, outputs: Any = None) -> Tensor:
    """The usual case is spelt out: three more calls take 5% of a small language model's time."""
    parameters, buffers = self._parameters, self._buffers
    if outputs is None and "bias" in parameters and type(input) is Tensor:
        packed, scales, bias = buffers["packed"], buffers["scales"], parameters["bias"]
        if is_direct(input, bias) and type(packed) is type(scales) is Tensor:
            is_uncast = input.dtype is parameters["placeholder"].dtype
            if is_uncast and not is_any_autocast_enabled():
                return int8.run(packed, (scales, input, bias), None, forced_backend() or AUTO)
    output: Tensor = self._product("weight", input, self.bias)
    return output if outputs is None else output[..., outputs]


@register_format
class Int8Weight(QuantizedWeight):
    """Row r stands for `values[r] * scales[r]`, times any input factors."""

    format, extras = "int8", ("scales",)
    optional_extras: ClassVar[Mapping[str, int]] = {_FACTORS: 3}
    forwards: ClassVar[Mapping[str, Callable[..., Tensor]]] = {"linear": _linear_forward}

    @classmethod
    def tensor_names(cls, pieces: int) -> Sequence[str]:
        packed = ["packed"] if pieces == 1 else [f"packed_{number}" for number in range(pieces)]
        return "placeholder", "scales", *packed

    def linear(self, module: Any, input: Tensor, bias: Tensor | None, part: int | None) -> Tensor:
        input, bias = self.operands(module, input, bias)
        scales, packed = module._buffers[self.keys[1]], module._buffers[self.keys[2 + (part or 0)]]
        scales = scales if part is None else scales.view(self.layout.parts, -1)[part]
        return int8.multiply(input, packed, scales, bias)

    def convolve(
        self, module: Any, input: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        input, bias = self.operands(module, input, bias)
        buffers, whole = module._buffers, convolution_of(input, geometry)
        return int8.multiply(input, buffers["packed"], buffers["scales"], bias, whole)

    def matrix_in(self, module: nn.Module) -> Tensor:
        cols, dtype = self.layout.matrix_shape[1], self.values_in(module).dtype
        scales, *pieces = self.buffers_in(module)
        pairs = zip(pieces, scales.chunk(len(pieces)), strict=True)
        return self._joined([int8.dequantize(piece, own, cols, dtype) for piece, own in pairs])

    def pack(self, matrix: Quantized) -> list[Tensor]:
        pieces, positions = len(self.keys[2:]), self.layout.positions

        def split(whole: Tensor) -> Any:
            # The kernels take a convolution's columns with the channels last.
            return whole.unflatten(1, (-1, positions)).mT.flatten(1).contiguous().chunk(pieces)

        masks = [None] * pieces if matrix.mask is None else split(matrix.mask)
        factors: list[Tensor | None] = [None] * pieces
        if _FACTORS in matrix.extras:
            factors = [
                None if (f == 1).all() else f.repeat(positions) for f in matrix.extras[_FACTORS]
            ]
        packed = list(map(packing.pack, masks, split(matrix.values), factors))
        return [matrix.extras["scales"].clone(), *packed]

    def unpack(self, buffers: Sequence[Tensor]) -> Quantized:
        (scales, *pieces), (rows, cols) = buffers, self.layout.matrix_shape
        inputs, expected = cols // self.layout.positions, (rows // len(pieces), cols)
        factors = torch.ones(len(pieces), inputs, dtype=torch.float32, device=pieces[0].device)
        for piece, row in zip(pieces, factors, strict=True):
            if piece.dtype != torch.uint8 or piece.dim() != 1:
                raise ValueError(
                    f"expected packed bytes, got {piece.dtype} of shape {tuple(piece.shape)}."
                )
            if (shape := packing.shape_of(piece)) != expected:
                raise ValueError(f"expected a matrix of shape {expected}, got {shape}.")
            if (own := packing.factors_of(piece)) is not None:
                row.copy_(own[:inputs])  # a kernel's other positions repeat them
        extras = {"scales": scales} | ({} if (factors == 1).all() else {_FACTORS: factors})
        for name, tensor in extras.items():
            self.check_saved(name, tensor, (len(pieces), rows, inputs))
        masks, integers = zip(*map(packing.unpack, pieces), strict=True)
        return Quantized(self._joined(masks), self._joined(integers), extras)

    @classmethod
    def check_saved(cls, name: str, tensor: Tensor, sizes: tuple[int, int, int]) -> None:
        if name == "values":
            if tensor.dtype != torch.int8:
                raise ValueError(f"expected values of torch.int8, got {tensor.dtype}.")
            return
        shape, what = (sizes[::2], "input factors") if name == _FACTORS else (sizes[1:2], name)
        if tensor.dtype != torch.float32 or tensor.shape != shape:
            raise ValueError(
                f"expected float32 {what} of shape {shape}, got {tensor.dtype} of shape "
                f"{tuple(tensor.shape)}."
            )
        if not (is_sound := tensor.isfinite() & ((tensor > 0) | (name != _FACTORS))).all():
            wanted = "finite, positive" if name == _FACTORS else "finite"
            raise ValueError(f"expected {wanted} {what}, got {tensor[~is_sound][0]}.")

    def is_rounding_of(self, matrix: Quantized, original: Tensor) -> bool:
        """Allows for rounding to int8, and then to bfloat16."""
        original = _divided(original, matrix.extras.get(_FACTORS))
        steps = matrix.extras["scales"].unsqueeze(1)
        allowed = original.abs().mul_(2**-8).add_(0.501 * steps)
        return bool(((matrix.values * steps).sub_(original).abs_() <= allowed).all())

    def prepare(self, module: nn.Module) -> None:
        for piece in self.buffers_in(module)[1:]:
            if holds_data(piece) and not piece.is_cpu:
                packing.remember_header(piece)

    def receiver(self, original: Any) -> Receiver:
        def receive(key: str, copied: Tensor) -> Tensor:
            if key != self.keys[1]:
                packing.remember_header(copied, original._buffers[key])
            return copied

        return receive

    def _joined(self, pieces: Any) -> Tensor:
        matrix = pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))
        return matrix.unflatten(1, (self.layout.positions, -1)).mT.flatten(1).contiguous()
