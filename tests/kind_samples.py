"""A small stock module of each kind that multiplies, and a dense twin to compare with."""

import copy

import torch
from oracle import mask_of
from torch import nn
from torch.nn import functional as F
from transformers import Llama4TextConfig, MixtralConfig
from transformers.models.dbrx.configuration_dbrx import DbrxFFNConfig
from transformers.models.dbrx.modeling_dbrx import DbrxExpertGLU
from transformers.models.jetmoe.modeling_jetmoe import JetMoeParallelExperts
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.pytorch_utils import Conv1D

from sparselayers.nn.slot import sparse_slots


class Sample(nn.Module):
    """Maps (4, 8, 16) to one tensor, through `layer`."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def plainly(layer, x):
    return layer(x)


def as_image(layer, x):
    return layer(x.view(len(x), 8, *([4, 4] if len(layer.kernel_size) == 2 else [2, 2, 4])))


def upsampled(layer, x):
    return layer(x.view(len(x), 16, 2, 4))


def first_result(layer, x):
    return layer(x)[0]


def self_attention(layer, x):
    return layer(x, x, x, need_weights=False)[0]


def cross_attention(layer, x):
    return layer(x, x.cos(), x.sin())[0]


def routed(layer, x):
    tokens = x.flatten(0, 1)
    shares, chosen = tokens[:, :4].softmax(1).topk(2)
    return layer(tokens, chosen, shares)


def experts():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_local_experts": 4}
    return MixtralExperts(MixtralConfig(**sizes, experts_implementation="eager"))


def llama4():
    return Llama4TextExperts(
        Llama4TextConfig(hidden_size=16, intermediate_size=8, num_local_experts=4)
    )


def scored(layer, x):
    """As in Llama 4, where a token that is not routed to an expert reaches it as zeros."""
    return layer((x * (x[..., :1] > -0.5)).flatten(0, 1))


def in_runs(layer, x):
    return layer(x.flatten(0, 1), [7, 10, 6, 9])


def dbrx():
    return DbrxExpertGLU(DbrxFFNConfig(hidden_size=16, ffn_hidden_size=8, moe_num_experts=4))


def one_by_one(layer, x):
    """As in DBRX, whose parent module takes each expert's matrices."""
    stacks = [each.view((-1, 8, 16)) for each in (layer.w1, layer.v1, layer.w2)]
    return torch.cat([layer(x[at], *[stack[at] for stack in stacks]) for at in range(4)])


class Conv2dSame(nn.Conv2d):
    """Pads as TensorFlow does, which EfficientNet and timm follow."""

    def forward(self, x):
        amounts = []
        for size, kernel, step in zip(x.shape[2:], self.weight.shape[2:], self.stride, strict=True):
            total = max((-(-size // step) - 1) * step + kernel - size, 0)
            amounts = [total // 2, total - total // 2, *amounts]
        padded = F.pad(x, amounts)
        return F.conv2d(padded, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)


SAMPLES = {
    "linear": (lambda: nn.Linear(16, 8), plainly),
    "Conv1D": (lambda: Conv1D(8, 16), plainly),
    "conv1d": (lambda: nn.Conv1d(8, 4, 3, padding="same", padding_mode="reflect"), plainly),
    "conv2d": (lambda: nn.Conv2d(8, 8, 3, stride=2, padding=1), as_image),
    "grouped": (lambda: nn.Conv2d(8, 8, (3, 2), groups=2, bias=False), as_image),
    "conv3d": (lambda: nn.Conv3d(8, 4, 2, padding=(1, 0, 0)), as_image),
    "same": (lambda: Conv2dSame(8, 8, 3, stride=2), as_image),
    "transposed2d": (lambda: nn.ConvTranspose2d(16, 12, (3, 2), 2, 1, (1, 0), groups=2), upsampled),
    "attention": (lambda: nn.MultiheadAttention(16, 2, batch_first=True), self_attention),
    "cross": (lambda: nn.MultiheadAttention(16, 2), cross_attention),
    "lstm": (lambda: nn.LSTM(16, 8, 2, proj_size=4), first_result),
    "gru": (lambda: nn.GRU(16, 4, bidirectional=True, batch_first=True), first_result),
    "rnn": (lambda: nn.RNN(16, 4, 2, "relu", bidirectional=True), first_result),
    "experts": (experts, routed),
}
# Variants of those, which the contract suite takes too, and the longer sweeps do not.
ALL_SAMPLES = SAMPLES | {
    "transposed1d": (lambda: nn.ConvTranspose1d(8, 4, 3, 1, 1, 1, dilation=2), plainly),
    "transposed3d": (lambda: nn.ConvTranspose3d(8, 4, 2, (1, 2, 3), bias=False), as_image),
    "llama4": (llama4, scored),
    "jetmoe": (lambda: JetMoeParallelExperts(4, 16, 8), in_runs),
    "dbrx": (dbrx, one_by_one),
}
# Named, so that `all` spares nothing.
EVERYTHING = {"types": "all", "targets": "layer"}


def sample(name, seed=0, dtype=torch.float64):
    make, call = ALL_SAMPLES[name]
    model, generator = Sample(make(), call).to(dtype), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3, generator=generator)
    return model


def batch(seed, dtype=torch.float64):
    return torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(seed)).to(dtype)


def masks_of(model):
    """By the stock parameter's name, where each sparse weight has entries."""
    return {
        f"{path}.{slot.name}": slot.layout.as_stock(mask_of(slot.pattern))
        for path, slot in sparse_slots(model)
    }


def masked(dense, sparse):
    """A copy of `dense` that has, and trains, only the weights that `sparse` has left."""
    twin = copy.deepcopy(dense)
    for name, mask in masks_of(sparse).items():
        twin.get_parameter(name).data *= mask
        twin.get_parameter(name).register_hook(lambda gradient, mask=mask: gradient * mask)
    return twin
