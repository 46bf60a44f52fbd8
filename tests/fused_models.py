"""Random encoders and convolutional networks, made of what sl.compile fuses."""

import copy
import math
import warnings

import torch
from torch import nn
from torch.nn import functional as F

import sparselayers as sl

ACTIVATIONS = [
    F.gelu,
    F.relu,
    F.silu,
    nn.ReLU6(inplace=True),
    lambda x: F.relu(x, inplace=True),
    lambda x: F.hardtanh(x, -0.5, 2.0),
    lambda x: x * torch.sigmoid(1.702 * x),
    lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
]


class SpeltOutRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Block(nn.Module):
    def __init__(self, random, width):
        super().__init__()
        self.heads, depth = random.choice([1, 2, 3]), random.choice([2, 7, 16, 33])
        hidden, inner = random.choice([37, 130, 803]), self.heads * depth
        self.is_pre_norm, self.is_spelt_out, self.is_gated = (random.random() < 0.5 for _ in "abc")
        self.activation, self.split = random.choice(ACTIVATIONS), random.choice(["chunk", "unbind"])
        norm = random.choice([nn.LayerNorm, nn.RMSNorm, SpeltOutRMSNorm])
        self.first_norm, self.second_norm = norm(width), norm(width)
        self.qkv = nn.Linear(width, 3 * inner, bias=random.random() < 0.7)
        self.out = nn.Linear(inner, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.gate = nn.Linear(width, hidden) if self.is_gated else None
        self.layer_scale = nn.Parameter(torch.ones(width))

    def attend(self, x, keep, bias):
        batch, length, _ = x.shape
        if self.split == "chunk":
            pieces = self.qkv(x).chunk(3, -1)
            q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in pieces)
        else:
            q, k, v = self.qkv(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        keep = keep[:, None, None]
        if self.is_spelt_out:
            padding = torch.where(keep, 0, torch.finfo(torch.float32).min).to(x.dtype)
            scores = q @ k.transpose(-1, -2) / 3 + bias[:, : self.heads] + padding
            heads = scores.softmax(-1) @ v
        else:
            heads = F.scaled_dot_product_attention(q, k, v, keep)
        return self.out(heads.transpose(1, 2).flatten(2)) * self.layer_scale

    def mlp(self, x):
        hidden = self.activation(self.up(x))
        return self.down(hidden * self.gate(x) if self.is_gated else hidden)

    def forward(self, x, keep, bias):
        if self.is_pre_norm:
            x = x + self.attend(self.first_norm(x), keep, bias)
            return x + self.mlp(self.second_norm(x))
        x = self.first_norm(x + self.attend(x, keep, bias))
        return self.second_norm(x + self.mlp(x))


class Encoder(nn.Module):
    sizes = ((2, 5), (3, 37), (2, 150), (17, 9))

    def __init__(self, random):
        super().__init__()
        self.width = random.choice([18, 41, 64, 211])
        self.stem = nn.Linear(self.width, self.width)
        self.blocks = nn.ModuleList(Block(random, self.width) for _ in range(2))

    def inputs(self, batch, length):
        keep = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        keep[0, : length // 2] = length < 2  # padding on the left
        keep[0, -1] = True
        return torch.randn(batch, length, self.width), keep, torch.randn(1, 3, length, length)

    def forward(self, x, keep, bias):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, keep, bias)
        return x


class Network(nn.Module):
    sizes = ((2, 31, 33), (3, 47, 70), (5, 35, 30))

    def __init__(self, random):
        super().__init__()
        self.is_channels_last = random.random() < 0.3
        widths = [random.choice([6, 17, 32, 70, 101]) for _ in range(3)]
        self.activation = random.choice(ACTIVATIONS)
        self.stem = nn.Conv2d(3, widths[0], random.choice([3, 5]), random.choice([1, 2]), 2)
        self.pool = nn.MaxPool2d(random.choice([2, 3]), 2, 1, ceil_mode=random.random() < 0.5)
        kernel, stride, dilation = (
            (random.randint(1, most), random.randint(1, most)) for most in (3, 3, 2)
        )
        padding = random.randint(0, 2), random.randint(0, 2)
        self.first = nn.Conv2d(*widths[:2], kernel, stride, padding, dilation, bias=False)
        self.second = nn.Conv2d(*widths[1:], 3, padding=1)
        self.third = nn.Conv2d(widths[2], widths[1], 1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths)

    def inputs(self, batch, *size):
        layout = torch.channels_last if self.is_channels_last else torch.contiguous_format
        return (torch.randn(batch, 3, *size).contiguous(memory_format=layout),)

    def forward(self, x):
        x = self.pool(self.activation(self.norms[0](self.stem(x))))
        x = self.activation(self.norms[1](self.first(x)))
        y = self.third(self.activation(self.norms[2](self.second(x))))
        y += x
        return self.activation(y)


def prepared(model, rule, calibration=None):
    """Pruned, and in int8 if there is `calibration`; and a dense copy of that."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.uniform_(
                *((0.5, 1.5) if name.endswith(("weight", "var", "scale")) else (-0.3, 0.3))
            )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of layers that are too small to gain
        sl.sparsify(model.eval(), rule)
        if calibration is not None:
            sl.quantize(model, calibration=calibration)
        dense = copy.deepcopy(model)
        sl.densify(dense)
    return model, dense


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())
