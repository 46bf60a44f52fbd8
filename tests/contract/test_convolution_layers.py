"""The convolution layers against torch's own in float64, with seeded random arguments."""

import copy
import random

import pytest
import torch
from oracle import mask_of
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import sparselayers as sl


def random_arguments(draw):
    axes, groups = draw.randint(1, 3), draw.choice([1, 1, 2, 3])

    def sizes(low, high):
        return draw.choice(
            [draw.randint(low, high), tuple(draw.choices(range(low, high + 1), k=axes))]
        )

    padding = draw.choice(["same", "valid", sizes(0, 2), sizes(0, 2)])
    return axes, {
        "in_channels": groups * draw.randint(1, 5),
        "out_channels": groups * draw.randint(1, 5),
        "kernel_size": sizes(1, 3),
        "stride": 1 if padding == "same" else sizes(1, 3),
        "padding": padding,
        "dilation": sizes(1, 2),
        "groups": groups,
        "bias": draw.random() < 0.7,
        "padding_mode": draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"]),
    }


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_all_of_torchs_arguments(backend, device):
    for seed in range(40):
        draw = random.Random(seed)
        axes, arguments = random_arguments(draw)
        options = {"sparsity": draw.choice([0, 0.5, 0.9]), "device": device}
        layer = getattr(sl, f"SparseConv{axes}d")(**arguments, **options)
        stock = getattr(nn, f"Conv{axes}d")(**arguments, dtype=torch.float64)
        mask = mask_of(layer.pattern).view_as(stock.weight)
        stock.weight.data.zero_().masked_scatter_(mask, layer.values.detach().cpu().double())
        if stock.bias is not None:
            stock.bias.data.copy_(layer.bias)
        leading = draw.choice([(), (1,), (3,)])
        input = torch.randn(*leading, stock.in_channels, *draw.choices(range(5, 9), k=axes))
        if leading and draw.random() < 0.5:
            input = input.movedim(1, -1).contiguous().movedim(-1, 1)
        own, exact = input.to(device, copy=True).requires_grad_(), input.double().requires_grad_()
        output, expected = layer(own), stock(exact)
        upstream = torch.randn_like(expected)
        output.backward(upstream.to(output)), expected.backward(upstream)
        actual = [output, own.grad, *(each.grad for each in layer.parameters())]
        wanted = [expected, exact.grad, stock.weight.grad[mask]]
        wanted += [] if stock.bias is None else [stock.bias.grad]
        assert_close([each.cpu().double() for each in actual], wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_channels_last_stays_channels_last(backend, device, padding_mode):
    layer = sl.SparseConv2d(8, 6, 3, padding=1, padding_mode=padding_mode, device=device)
    input = torch.randn(2, 8, 5, 5, device=device)
    output = layer.to(memory_format=torch.channels_last)(
        input.to(memory_format=torch.channels_last)
    )
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert layer(input).is_contiguous()
    assert_close(output, layer(input))


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({"groups": 3}, (1, 4, 5, 5)),
        ({"groups": 0}, (1, 4, 5, 5)),
        ({"padding": "full"}, (1, 4, 5, 5)),
        ({"padding": "same", "stride": 2}, (1, 4, 5, 5)),
        ({"padding_mode": "mirror"}, (1, 4, 5, 5)),
        ({"padding": -1}, (1, 4, 5, 5)),
        ({"stride": 0}, (1, 4, 5, 5)),
        ({"stride": (1, 1, 1)}, (1, 4, 5, 5)),
        ({"dilation": 0}, (1, 4, 5, 5)),
        ({"stride": 1.5}, (1, 4, 5, 5)),
        ({"padding": 5, "padding_mode": "reflect"}, (1, 4, 5, 5)),
        ({}, (1, 3, 5, 5)),
        ({}, (1, 4, 2, 5)),
        ({}, (5, 5)),
        ({}, (1, 1, 4, 5, 5)),
    ],
    ids=str,
)
def test_bad_arguments_and_inputs_get_torchs_kind_of_error(arguments, shape):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        nn.Conv2d(4, 4, 3, **arguments)(torch.ones(shape))
    with pytest.raises(expected.type):
        sl.SparseConv2d(4, 4, 3, **arguments)(torch.ones(shape))


def test_copies_to_and_from_the_stock_module():
    stock = nn.Conv2d(6, 4, (3, 2), 2, 1, groups=2, padding_mode="circular").eval()
    layer, input = sl.SparseConv2d.from_dense(stock, 0.75), torch.randn(2, 6, 7, 7)
    stock.weight.data *= stock.weight.abs() >= stock.weight.abs().flatten().topk(18).values[-1]
    assert torch.equal(layer.to_dense(), stock.weight)
    born = sl.SparseConv2d(6, 4, (3, 2), 2, 1, groups=2, padding_mode="circular")
    born.load_state_dict(layer.state_dict())
    for module in (layer.to_module(), sl.densify(copy.deepcopy(layer)), sl.densify(born)):
        assert (type(module), repr(module)) == (nn.Conv2d, repr(stock))
        assert torch.equal(module(input), stock(input))


@pytest.mark.filterwarnings("error")
def test_a_parent_that_convolves_with_the_weight_stays_sparse():
    layer, input = sl.SparseConv1d(6, 4, 3, sparsity=0.5), torch.randn(2, 6, 9)
    for options in ({"stride": 2, "padding": 3}, {"padding": "same", "dilation": 2}):
        expected = F.conv1d(input, layer.to_dense(), layer.bias, **options)
        assert_close(F.conv1d(input, layer.weight, layer.bias, **options), expected)


def test_a_subclass_that_convolves_in_its_own_way_is_left_alone():
    class Standardised(nn.Conv2d):
        def _conv_forward(self, input, weight, bias):
            return super()._conv_forward(input, weight - weight.mean(), bias)

    report = sl.sparsify(Standardised(8, 8, 3), {"types": "Conv", "sparsity": 0.5})
    assert report.skipped == {"": "Standardised has its own forward, which needs the dense weight"}


def test_a_recipe_builds_them():
    layer = {"type": "SparseConv2d", "in_channels": 4, "out_channels": 5, "kernel_size": "(3, 3)"}
    model = sl.build({"model": [{**layer, "padding": "same", "sparsity": "80%"}]})
    assert (model(torch.ones(1, 4, 6, 6)).shape, model[0].nnz) == ((1, 5, 6, 6), 36)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[0],
        lambda x: x[0][None],
        lambda x: x.mT,
        lambda x: x[:, :, ::2],
        lambda x: x[:, :, 1:, 1:],
    ],
)
def test_a_result_is_contiguous_wherever_torchs_is(view):
    stock, input = nn.Conv2d(8, 8, 3), view(torch.randn(2, 7, 7, 8).permute(0, 3, 1, 2))
    assert sl.SparseConv2d.from_dense(stock)(input).is_contiguous() == stock(input).is_contiguous()
