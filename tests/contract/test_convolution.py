"""Convolutions and their gradients against float64 dense, on every backend."""

import random

import pytest
import torch
from convolution_oracle import LAST, LAYOUTS, Case, square, with_gradients
from oracle import DTYPES, assert_rounded, exact, scatter
from torch.testing import assert_close

from sparselayers.functional.convolution import Geometry, convolution, patches
from sparselayers.ops.backends import unfolded


def check(case, dtype, device, input_layout="contiguous", upstream_layout="contiguous"):
    pattern, (input, *parameters) = case.pattern(device), case.operands(dtype, device)
    operands = LAYOUTS[input_layout](input), *parameters
    wide = [exact(each) for each in operands]
    upstream = LAYOUTS[upstream_layout](torch.randn_like(case.dense(*wide)).to(device, dtype))
    results = with_gradients(
        lambda x, values, bias: convolution(x, pattern, values, bias, case.geometry),
        operands,
        upstream,
    )
    expected = with_gradients(case.dense, wide, exact(upstream))
    magnitudes = with_gradients(case.dense, [each.abs() for each in wide], exact(upstream).abs())
    for result, right, magnitude in zip(results, expected, magnitudes, strict=True):
        assert result.dtype == dtype
        assert_rounded(result, right.detach(), magnitude.detach())
    return results


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_arguments(backend, device, dtype):
    if backend == "dense" and dtype.itemsize == 2:
        dtype = torch.float32  # torch's own convolution may round its partial sums to 16 bits
    first = 100 * DTYPES.index(dtype)
    for seed in range(first, first + 45):
        case, layouts = Case.drawn(seed), random.Random(seed).choices(list(LAYOUTS), k=2)
        try:
            check(case, dtype, device, *layouts)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {case.geometry}, {layouts}") from error


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
@pytest.mark.parametrize(
    ("geometry", "shape", "outputs"),
    [
        (square(3, padding=1), (2, 48, 28, 28), 40),
        (square(3, 2, padding=1), (3, 40, 27, 36), 48),
        (square(1), (3, 300, 7, 7), 1100),
        (square(1, 2), (2, 200, 14, 14), 64),
        (square(3, 1, 12, 12), (1, 16, 33, 90), 8),
        (square(3, padding=1, groups=96), (2, 96, 14, 14), 96),
        (square(7), (70, 20, 7, 7), 30),
        (square(16, 16), (2, 3, 64, 64), 32),
        (square(3, padding=1, axes=3), (1, 8, 5, 30, 30), 8),
    ],
)
def test_layers_of_many_panels_and_tiles(backend, device, geometry, shape, outputs, layout):
    check(Case.of(geometry, shape, outputs, 0.15), torch.float32, device, layout, layout)


@pytest.mark.parametrize("limit", [1, 200, 3000])
def test_chunks_of_any_size_give_the_same(backend, device, monkeypatch, limit):
    monkeypatch.setitem(unfolded.CHUNK_ELEMENTS, device.type, limit)
    geometry = Geometry((3, 2), (2, 1), (1, 3), ((5, 4), (0, 2)), 2)
    check(Case.of(geometry, (3, 4, 5, 6), 6), torch.float32, device)


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("layout", ["contiguous", "channels last", "sliced channels", "cropped"])
def test_the_memory_format_follows_the_input(backend, device, axes, layout):
    case = Case.of(square(2, axes=axes), (2, 3, *[4] * axes), 5)
    output, gradient, *_ = check(case, torch.float32, device, layout)
    is_last = "channels" in layout and axes > 1
    for result in (output, gradient):
        assert result.is_contiguous(
            memory_format=LAST[axes] if is_last else torch.contiguous_format
        )
    output.relu_()  # which autograd forbids on a view


def test_the_gradient_of_a_sum_and_a_repeated_image(backend, device):
    case = Case.of(square(3, padding=1), (3, 4, 9, 9), 5)
    input, values, _ = case.operands(device=device)
    operands, pattern = (input[:1].expand_as(input), values), case.pattern(device)
    results = with_gradients(
        lambda x, v: convolution(x, pattern, v, None, case.geometry).sum(), operands, None
    )
    expected = with_gradients(lambda x, v: case.dense(x, v).sum(), map(exact, operands), None)
    assert_close(results, expected, check_device=False)


@pytest.mark.parametrize(("batch", "density"), [(0, 0.5), (2, 0), (0, 0)])
def test_empty_batches_and_patterns(backend, device, batch, density):
    check(Case.of(square(3, 2), (batch, 4, 7, 7), 5, density), torch.float32, device)


@pytest.mark.parametrize("geometry", [square(3, padding=1), square(3), square(2, 3, padding=1)])
def test_a_nan_reaches_only_what_a_stored_weight_links_it_to(backend, device, geometry):
    case = Case.of(geometry, (3, 4, 20, 20), 6, 0.2)
    pattern, (input, values, _) = case.pattern(device), case.operands(device=device)
    input[1, 2, 0, -1] = input[1, 1, -1, 0] = torch.nan
    marks = exact(input.isnan()), torch.ones_like(exact(values))
    upstream = torch.ones_like(case.dense(*marks))
    output, _, gradient = with_gradients(
        lambda x, v: convolution(x, pattern, v, None, geometry),
        (input, values),
        upstream.to(device),
    )
    reached, _, met = with_gradients(case.dense, marks, upstream)
    for result, linked in ((output, reached > 0), (gradient, met > 0)):
        assert result.isnan().cpu()[linked].all()
        assert backend == "dense" or torch.equal(result.isnan().cpu(), linked)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(backend, device, dtype):
    case = Case.of(square(3, padding=1), (2, 4, 6, 6), 5)
    pattern, (input, values, bias) = case.pattern(device), case.operands(torch.float32, device)
    with torch.autocast(device.type, dtype):
        output = convolution(input, pattern, values.requires_grad_(), bias, case.geometry)
    rounded = [exact(each.to(dtype)) for each in (input, values, bias)]
    assert output.dtype == dtype
    assert_rounded(output, case.dense(*rounded), case.dense(*(each.abs() for each in rounded)))
    assert torch.autograd.grad(output.sum(), values)[0].dtype == torch.float32


@pytest.mark.parametrize("groups", [1, 2])
def test_changed_indices_are_noticed(backend, groups):
    case = Case.of(square(3, groups=groups), (2, 4, 6, 6), 4)
    pattern, (input, values, bias) = case.pattern(), case.operands()
    convolution(input, pattern, values, bias, case.geometry)
    pattern.col_indices.data[3] = 2**30
    with pytest.raises(RuntimeError, match="changed in place"):
        convolution(input, pattern, values, bias, case.geometry)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(4, 6, 6)}, "4-D input"),
        ({"input": torch.ones(2, 3, 6, 6)}, "4 channels"),
        ({"input": torch.ones(2, 4, 6, 2)}, "Kernel size can't be greater"),
        ({"input": torch.ones(2, 4, 6, 0), "geometry": square(3, padding=2)}, "not empty"),
        ({"input": torch.ones(2, 4, 6, 6).double()}, "dtype"),
        ({"input": torch.ones(2, 4, 6, 6).long()}, "dtype"),
        ({"input": torch.ones(2, 4, 6, 6, device="meta")}, "meta"),
        ({"bias": torch.ones(4)}, "bias"),
        ({"values": torch.ones(1)}, "values"),
        ({"geometry": square(3, stride=0)}, "stride"),
        ({"geometry": square(3, stride=2**64)}, "stride"),
        ({"geometry": square(3, dilation=0)}, "dilation"),
        ({"geometry": square(3, padding=-1)}, "padding"),
        ({"geometry": square(3, groups=2)}, "equal groups"),
        ({"geometry": square(5)}, "whole kernels"),
        ({"geometry": Geometry((3, 3), (1,), (1, 1), ((0, 0),) * 2, 1)}, "each of 1 to 3"),
    ],
)
def test_bad_arguments_raise_as_in_torch(change, message):
    case = Case.of(square(3), (2, 4, 6, 6), 5)
    good = dict(zip(("input", "values", "bias"), case.operands(torch.float32), strict=True))
    good.update(pattern=case.pattern(), geometry=case.geometry)
    convolution(**good)
    with pytest.raises(RuntimeError, match=message):
        convolution(**good | change)


@pytest.mark.parametrize("limit", [100, 2**20])
@pytest.mark.parametrize("seed", range(9))
def test_patches_times_the_matrix_are_the_convolution(device, monkeypatch, seed, limit):
    monkeypatch.setitem(unfolded.CHUNK_ELEMENTS, device.type, limit)
    case = Case.drawn(seed)
    input, values, _ = case.operands()
    groups, cols = case.geometry.groups, case.mask.shape[1]
    chunks = list(patches(input.to(device), case.geometry))
    assert all(chunk.numel() <= max(limit, groups * cols) for chunk in chunks)
    product = torch.cat(chunks, 1).cpu() @ scatter(case.mask, values).view(groups, -1, cols).mT
    expected = case.dense(input, values).movedim(1, -1).flatten(0, -2)
    assert_close(product.transpose(0, 1).flatten(1), expected)
