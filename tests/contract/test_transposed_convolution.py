"""The transposed convolutions against torch's own in float64, with seeded random arguments."""

import random

import pytest
import torch
from oracle import exact, mask_of
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.nn.slot import Slot


def random_layers(draw, device):
    """A sparse layer, torch's with the same weights, and where that one has them."""
    axes, groups = draw.randint(1, 3), draw.choice([1, 1, 2, 3])
    kernel, stride, dilation = (draw.choices(range(1, top), k=axes) for top in (5, 4, 4))
    extra = [draw.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    inputs, outputs, padding = draw.randint(1, 5), draw.randint(1, 5), draw.randint(0, 1)
    arguments = groups * inputs, groups * outputs, kernel, stride, padding, extra, groups
    arguments += draw.random() < 0.7, dilation
    options = {"sparsity": draw.choice([0, 0.5, 0.9, 1]), "device": device}
    layer = getattr(sl, f"SparseConvTranspose{axes}d")(*arguments, **options)
    stock = getattr(nn, f"ConvTranspose{axes}d")(*arguments, dtype=torch.float64)
    mask = mask_of(layer.pattern).view(groups, outputs, inputs, *kernel)
    outputs_first(stock, stock.weight.data).zero_().masked_scatter_(mask, exact(layer.values))
    if stock.bias is not None:
        stock.bias.data.copy_(layer.bias)
    return layer, stock, mask


def outputs_first(stock, weight):
    return weight.unflatten(0, (stock.groups, -1)).transpose(1, 2)


def test_all_of_torchs_arguments(backend, device):
    for draw in map(random.Random, range(40)):
        layer, stock, mask = random_layers(draw, device)
        leading, size = draw.choice([(), (1,), (3,)]), draw.choices((3, 4), k=mask.dim() - 3)
        input = torch.randn(*leading, stock.in_channels, *size)
        if leading and draw.random() < 0.5:
            input = input.movedim(1, -1).contiguous().movedim(-1, 1)
        own, wide = input.to(device, copy=True).requires_grad_(), input.double().requires_grad_()
        output, expected = layer(own), stock(wide)
        upstream = torch.randn_like(expected)
        output.backward(upstream.to(output)), expected.backward(upstream)
        actual = [output, own.grad, *(each.grad for each in layer.parameters())]
        wanted = [expected, wide.grad, outputs_first(stock, stock.weight.grad)[mask]]
        wanted += [] if stock.bias is None else [stock.bias.grad]
        assert_close(list(map(exact, actual)), list(map(exact, wanted)), rtol=1e-4, atol=1e-4)
        assert_close(exact(layer.to_module().weight), exact(stock.weight))


def test_the_rows_that_calibration_sees_give_the_output():
    for draw in map(random.Random, range(20)):
        _, stock, mask = random_layers(draw, "cpu")
        stock.bias, input = None, torch.randn(2, stock.in_channels, *[3] * (mask.dim() - 3))
        kind, matrices = Slot(stock).kind, outputs_first(stock, stock.weight).flatten(2)
        rows = torch.cat(list(kind.input_rows(stock, input.double())), 1)
        expected = kind.output_rows(stock, stock(input.double()))
        assert_close((rows @ matrices.mT).transpose(0, 1).flatten(1), expected)


def test_derivatives_of_any_order_and_vmap(backend, device):
    layer = sl.SparseConvTranspose2d(4, 6, (3, 2), 2, 1, (1, 0), 2, sparsity=0.5, device=device)
    input = torch.randn(2, 4, 3, 3, dtype=torch.float64, device=device, requires_grad=True)

    def call(input, values, bias):
        return torch.func.functional_call(layer, {"values": values, "bias": bias}, input)

    operands, options = (input, *layer.double().parameters()), {"fast_mode": True}
    assert torch.autograd.gradcheck(call, operands, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(call, operands, **options)
    assert_close(torch.vmap(layer)(input), layer(input))


def test_an_output_size_is_met_while_rigl_watches():
    class Upsampling(nn.ConvTranspose1d):
        def forward(self, input):
            return super().forward(input, output_size=[2 * input.shape[2] + 2])

    input, grown = torch.randn(2, 8, 5), []
    for cls, extra in ((nn.ConvTranspose1d, 1), (nn.ConvTranspose1d, 0), (Upsampling, 0)):
        torch.manual_seed(0)
        layer = cls(8, 8, 3, 2, output_padding=extra)
        pruner = sl.Pruner(layer, {"sparsity": 0.7, "regrow": {"every": 1, "end": 99}}, None)
        output = layer(input) if extra or cls is Upsampling else layer(input, output_size=[12])
        output.sin().sum().backward(), pruner.step()
        grown.append((output, layer.col_indices))
    assert_close(grown[1:], [grown[0]] * 2)


def test_bad_arguments_are_named():
    layer = sl.SparseConvTranspose1d(4, 4, 3, 2, padding=2)
    for input, says in ((torch.ones(1, 5, 3), "4 channels"), (torch.ones(1, 4, 1), "not empty")):
        with pytest.raises(RuntimeError, match=says):
            layer(input)
    with pytest.raises(RuntimeError, match="output_padding below the stride"):
        sl.SparseConvTranspose1d(4, 4, 3, 2, output_padding=2)(torch.ones(1, 4, 3))
    with pytest.raises(ValueError, match="valid sizes range"):
        layer(torch.ones(1, 4, 3), output_size=[9])
    assert layer(torch.ones(0, 4, 3)).shape == (0, 4, 3)
