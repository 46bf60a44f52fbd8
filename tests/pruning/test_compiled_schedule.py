"""A compiled model stays compiled while a schedule changes its nnz."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

import sparselayers as sl

RECIPE = {"sparsity": 0.75, "schedule": {"end": 20}}


def mlp():
    return nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 10)), torch.randn(4, 16)


def convolution():
    return nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1)), torch.randn(2, 8, 5, 5)


def encoder():
    return nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0), torch.randn(3, 2, 16)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2)

    def forward(self, input):
        return self.attention(input, input.flip(0), input.flip(1))[0]


def cross_attention():
    return CrossAttention(), torch.randn(3, 2, 16)


SLOW = (convolution, encoder, cross_attention)


@pytest.mark.parametrize("make", [mlp, *(pytest.param(m, marks=pytest.mark.slow) for m in SLOW)])
def test_a_default_schedule_compiles_twice(make):
    torch.compiler.reset()
    (model, input), counter = make(), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    pruner = sl.Pruner(model, RECIPE, optimizer)
    for _ in range(22):
        optimizer.zero_grad()
        output = compiled(input)
        assert_close(output, model(input))
        output.backward(torch.randn_like(output))
        optimizer.step()
        pruner.step()
    assert sl.summary(model).sparsity == 0.75
    assert counter.frame_count == 2


@torch.compiler.config.patch(dynamic_sources="L['x']")
def test_the_compilers_setting_returns_when_the_last_schedule_ends_or_is_dropped():
    first, second = (sl.Pruner(mlp()[0], RECIPE, None) for _ in range(2))
    first.step(), second.step()
    for _ in range(19):
        first.step()
    assert torch.compiler.config.dynamic_sources != "L['x']"
    del second
    assert torch.compiler.config.dynamic_sources == "L['x']"
