"""A small stock module of each kind that multiplies, and a dense twin to compare with."""

import copy

import torch
from oracle import mask_of
from torch import nn
from transformers import MixtralConfig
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


SAMPLES = {
    "linear": (lambda: nn.Linear(16, 8), plainly),
    "Conv1D": (lambda: Conv1D(8, 16), plainly),
    "conv1d": (lambda: nn.Conv1d(8, 4, 3, padding="same", padding_mode="reflect"), plainly),
    "conv2d": (lambda: nn.Conv2d(8, 8, 3, stride=2, padding=1), as_image),
    "grouped": (lambda: nn.Conv2d(8, 8, (3, 2), groups=2, bias=False), as_image),
    "conv3d": (lambda: nn.Conv3d(8, 4, 2, padding=(1, 0, 0)), as_image),
    "attention": (lambda: nn.MultiheadAttention(16, 2, batch_first=True), self_attention),
    "cross": (lambda: nn.MultiheadAttention(16, 2), cross_attention),
    "lstm": (lambda: nn.LSTM(16, 8, 2, proj_size=4), first_result),
    "gru": (lambda: nn.GRU(16, 4, bidirectional=True, batch_first=True), first_result),
    "experts": (experts, routed),
}
# Named, so that `all` spares nothing.
EVERYTHING = {"types": "all", "targets": "layer"}


def sample(name, seed=0, dtype=torch.float64):
    make, call = SAMPLES[name]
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
