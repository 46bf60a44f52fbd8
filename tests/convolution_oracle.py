"""Seeded random convolutions, and what torch computes for them in float64."""

import math
import random
from dataclasses import dataclass

import torch
from oracle import pattern_of
from torch.nn import functional

from sparselayers.functional.convolution import Geometry

LAST = {2: torch.channels_last, 3: torch.channels_last_3d}
# Each gives the same numbers with other strides.
LAYOUTS = {
    "contiguous": lambda x: x.contiguous(),
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "cropped": lambda x: functional.pad(x, (1, 2))[..., 1:-2],
    "sliced channels": lambda x: (
        torch.cat([x.movedim(1, -1)] * 2, -1).movedim(-1, 1).chunk(2, 1)[1]
    ),
    "reversed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


def square(kernel, stride=1, dilation=1, padding=0, groups=1, axes=2):
    settings = (kernel, stride, dilation, (padding, padding))
    return Geometry(*((each,) * axes for each in settings), groups)


@dataclass
class Case:
    geometry: Geometry
    mask: torch.Tensor
    input_shape: tuple

    @classmethod
    def of(cls, geometry, input_shape, out_channels, density=0.4):
        cols = input_shape[1] // geometry.groups * math.prod(geometry.kernel)
        return cls(geometry, torch.rand(out_channels, cols) < density, input_shape)

    @classmethod
    def drawn(cls, seed):
        draw, axes = random.Random(seed), seed % 3 + 1
        kernel, stride, dilation = (
            tuple(draw.choices(choices, k=axes))
            for choices in ([1, 1, 2, 3, 3, 5 - axes // 3], [1, 1, 1, 2, 2, 3, 5], [1, 1, 1, 2, 3])
        )
        padding, size = [], []
        for k, d in zip(kernel, dilation, strict=True):
            gaps = d * (k - 1)
            same, any_two = (gaps // 2, gaps - gaps // 2), (draw.randrange(5), draw.randrange(5))
            padding.append(draw.choice([(0, 0), same, same, any_two]))
            least = max(1, gaps + 1 - sum(padding[-1]))
            size.append(least + draw.choice([0, *draw.choices(range((150, 24, 7)[axes - 1]), k=4)]))
        groups = draw.choice([1, 1, 1, 2, 5])
        ins, outs = (groups * each for each in draw.choices([1, 2, 3, 8, 19], k=2))
        geometry = Geometry(kernel, stride, dilation, tuple(padding), groups)
        return cls.of(geometry, (draw.randint(1, 3), ins, *size), outs, draw.choice([0.05, 0.3, 1]))

    def pattern(self, device="cpu"):
        return pattern_of(self.mask, device)

    def operands(self, dtype=torch.float64, device="cpu"):
        """The input, the values and the bias."""
        shapes = self.input_shape, (int(self.mask.sum()),), self.mask.shape[:1]
        return tuple(torch.randn(shape).to(device, dtype) for shape in shapes)

    def dense(self, input, values, bias=None):
        geometry = self.geometry
        positions = self.mask.flatten().nonzero()[:, 0]
        weight = values.new_zeros(self.mask.numel()).scatter(0, positions, values)
        padded = functional.pad(input, [n for pair in reversed(geometry.padding) for n in pair])
        return getattr(functional, f"conv{len(geometry.kernel)}d")(
            padded,
            weight.view(self.mask.shape[0], -1, *geometry.kernel),
            bias,
            geometry.stride,
            0,
            geometry.dilation,
            geometry.groups,
        )


def with_gradients(function, operands, upstream):
    operands = [each.detach().requires_grad_() for each in operands]
    output = function(*operands)
    return output, *torch.autograd.grad(output, operands, upstream)
