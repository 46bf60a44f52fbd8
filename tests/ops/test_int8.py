"""The packed int8 matrix and its products, against integer arithmetic and float64."""

import pytest
import torch
from torch.nn import functional as F

import sparselayers as sl
from sparselayers.ops import int8
from sparselayers.ops.backends import packed as packing
from sparselayers.ops.backends.geometry import Convolution, Geometry

GROUPS = {"dense": 64, "8:16": 64, "4:16": 64, "1x4": 128, "bitmask": 128}
each_layout = pytest.mark.parametrize("layout", GROUPS)


def n_of_m(n, m, rows, cols):
    ranks = torch.rand(rows, -(-cols // m), m).argsort(-1)
    return (ranks < n).flatten(1)[:, :cols]


def blocks(density, rows, cols):
    return (torch.rand(rows, -(-cols // 4)) < density).repeat_interleave(4, 1)[:, :cols]


def matrix(layout, rows=47, cols=315):
    """The weights as they act, their packed form, and scales."""
    mask = {
        "dense": torch.rand(rows, cols) < 0.9,
        "8:16": n_of_m(2, 4, rows, cols),
        "4:16": n_of_m(4, 16, rows, cols),
        "1x4": blocks(0.3, rows, cols),
        "bitmask": torch.rand(rows, cols) < 0.5,
    }[layout]
    weight = torch.randint(-128, 128, (rows, cols), dtype=torch.int8)
    packed = packing.pack(mask, weight)
    assert packing._header(packed)[0].name == layout
    return weight * mask, packed, torch.rand(rows) / 100 + 0.001


def rounded(input, group):
    """The input as the kernels see it, in float64."""
    cols = input.shape[-1]
    groups = F.pad(input.float(), (0, -cols % group)).unflatten(-1, (-1, group))
    largest = groups.abs().amax(-1, keepdim=True).clamp_min(2**-119)
    steps = (groups * (torch.tensor(127.0) / largest)).round().double()
    return (steps * largest.double() / 127).flatten(-2)[..., :cols]


def assert_near(result, expected):
    # One rounding to the result's dtype, and that of a sum of some 300 terms in at least float32.
    wide = torch.promote_types(result.dtype, torch.float32)
    relative = 2 * torch.finfo(result.dtype).eps + 300**0.5 * torch.finfo(wide).eps
    tolerance = relative * expected.abs().max().item()
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("shape", [(47, 315), (32, 128), (1, 1), (3, 70), (0, 5), (5, 0)])
def test_unpacking_gives_back_the_mask_and_the_weights(shape):
    weight = torch.randint(-2, 3, shape, dtype=torch.int8) * 64  # -128, and many kept zeros
    masks = [torch.rand(shape) < density for density in (0, 0.02, 0.5, 0.9, 1)]
    masks += [n_of_m(n, m, *shape) for n, m in ((2, 4), (4, 8), (6, 16), (3, 16))]
    masks += [blocks(0.4, *shape), blocks(0.4, *shape) & (torch.rand(shape) < 0.9), None]
    for mask in masks:
        packed = packing.pack(mask, weight)
        expected = torch.ones(shape, dtype=torch.bool) if mask is None else mask
        unaligned = F.pad(packed, (1, 0))[1:]
        kept, values = packing.unpack(unaligned)
        assert packing.shape_of(unaligned) == shape
        assert torch.equal(kept, expected)
        assert torch.equal(values, weight * expected)


@pytest.mark.parametrize("shape", [(192, 576), (768, 768), (64, 200), (100, 100)])
def test_half_of_the_weights_take_at_most_85_percent_of_a_byte_each(shape):
    weight = torch.randint(-127, 128, shape, dtype=torch.int8)
    for mask in (n_of_m(8, 16, *shape), blocks(0.5, *shape), torch.rand(shape) < 0.5):
        size = packing.pack(mask, weight).nbytes + 4 * shape[0]
        assert size <= 0.85 * weight.numel()


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_product_is_that_of_the_rounded_input(backend, layout, dtype):
    weight, packed, scales = matrix(layout)
    for shape, bias in (((), None), ((3,), scales.to(dtype)), ((2, 75), torch.randn(47))):
        input = (torch.randn(*shape, 315) * torch.randn(315).exp()).to(dtype)
        seen = rounded(input, GROUPS[layout]) if backend == "native" else input.double()
        expected = seen @ weight.double().T * scales + (0 if bias is None else bias)
        result = int8.multiply(input, packed, scales, bias)
        assert result.dtype == dtype
        assert_near(result, expected)


@pytest.mark.parametrize("value", [-128, 127])
@pytest.mark.parametrize("width", [1, 70])
def test_extreme_values_are_exact(backend, value, width):
    weight = torch.full((16, 512), value, dtype=torch.int8)
    input = torch.tensor([127.0, -127.0]).repeat(35)[:width, None].expand(-1, 512)
    masks = n_of_m(8, 16, 16, 512), n_of_m(4, 16, 16, 512), blocks(0.7, 16, 512)
    for mask in (*masks, torch.rand(16, 512) < 0.6, weight != 0):
        result = int8.multiply(input, packing.pack(mask, weight), torch.ones(16))
        assert torch.equal(result.long(), input.long() @ (weight * mask).long().T)


@each_layout
def test_a_row_does_not_depend_on_its_batch_or_on_threads(layout):
    _, packed, scales = matrix(layout, 400, 315)
    input = torch.randn(200, 315) * torch.randn(200, 1).mul(5).exp()
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        whole = int8.multiply(input, packed, scales, scales)
    finally:
        torch.set_num_threads(threads)
    for size in (1, 3, 17, 130):
        parts = [int8.multiply(part, packed, scales, scales) for part in input.split(size)]
        assert torch.equal(torch.cat(parts), whole)


@each_layout
@pytest.mark.parametrize("width", [4, 70])
def test_nan_and_infinity_spoil_their_own_rows(backend, layout, width):
    _, packed, scales = matrix(layout)
    input = torch.randn(width, 315)
    input[0, 5], input[1, 314], input[2] = torch.nan, -torch.inf, 0
    result = int8.multiply(input, packed, scales)
    assert not result[:2].isfinite().any()
    assert not result[2].any()
    assert result[3:].isfinite().all()


@each_layout
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 2)])
def test_a_convolution_is_the_product_with_its_patches(
    backend, layout, channels_last, stride, groups
):
    weight, packed, scales = matrix(layout, 48, 9 * 35)
    geometry = Geometry((3, 3), (stride, stride), (1, 1), ((1, 1), (2, 0)), groups)
    convolution = Convolution(geometry, (7, 9), channels_last)
    input = torch.randn(3, 35 * groups, 7, 9).contiguous(memory_format=convolution.memory_format)
    bias = torch.randn(48)
    result = int8.multiply(input, packed, scales, bias, convolution)
    patches = F.pad(input, (2, 0, 1, 1)).unfold(2, 3, stride).unfold(3, 3, stride)
    patches = patches.unflatten(1, (groups, 35)).movedim(2, -1).flatten(-3)
    seen = rounded(patches, GROUPS[layout]) if backend == "native" else patches.double()
    expected = torch.einsum("bghwk,gok->bgohw", seen, weight.double().view(groups, -1, 315))
    assert result.is_contiguous(memory_format=convolution.memory_format)
    assert_near(result, expected.flatten(1, 2) * scales.view(-1, 1, 1) + bias.view(-1, 1, 1))


@pytest.mark.parametrize("size", [(1,), (40,), (1, 1), (5, 1), (2, 3, 4)])
@pytest.mark.parametrize("outputs", [1, 20])
def test_a_convolution_reads_any_strides(size, outputs):
    axes = len(size)
    weight = torch.randint(-128, 128, (outputs, 18 * 3**axes), dtype=torch.int8)
    operands = packing.pack(torch.rand(weight.shape) < 0.1, weight), torch.rand(outputs), None
    geometry = Geometry((3,) * axes, (1,) * axes, (1,) * axes, ((1, 1),) * axes, 1)
    input = torch.randn(2, 18, *size)
    views = (
        input.movedim(1, -1).contiguous().movedim(-1, 1),
        input.repeat_interleave(3, -1)[..., ::3],
        input[..., :1].expand_as(input),
        input[:1, :1].expand_as(input),
    )
    for view in views:
        expected = int8.multiply(view.contiguous(), *operands, Convolution(geometry, size, False))
        result = int8.multiply(view, *operands, Convolution(geometry, size, True))
        assert torch.equal(result, expected)
    with pytest.raises(RuntimeError, match="images of size"):
        int8.multiply(input, *operands, Convolution(geometry, (41,) * axes, False))


def products():
    """Pairs of an int8 product of (input, bias) and its dense twin, and an input's shape."""
    weight, packed, scales = matrix("bitmask", 6, 36)
    dense = weight * scales[:, None]
    kernels = dense.view(6, 3, 3, 4).movedim(-1, 1)
    convolution = Convolution(Geometry((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)), 1), (4, 5), False)
    yield (
        lambda x, bias: int8.multiply(x, packed, scales, bias),
        lambda x, bias: F.linear(x, dense, bias),
        (2, 3, 36),
    )
    yield (
        lambda x, bias: int8.multiply(x, packed, scales, bias, convolution),
        lambda x, bias: F.conv2d(x, kernels, bias, padding=1),
        (2, 4, 4, 5),
    )


def test_derivatives_are_those_of_the_dequantised_weight():
    for ours, dense, shape in products():
        operands = torch.randn(shape, requires_grad=True), torch.randn(6, requires_grad=True)
        upstream = torch.randn_like(dense(*operands))
        torch.testing.assert_close(
            torch.autograd.grad(ours(*operands).relu_(), operands, upstream),
            torch.autograd.grad(dense(*operands), operands, upstream * (ours(*operands) > 0)),
        )
        for jacobian in (torch.func.jacrev, torch.func.jacfwd):
            for argnums in (0, 1):
                results = (jacobian(each, argnums)(*operands) for each in (ours, dense))
                torch.testing.assert_close(*results)


def test_vmap_is_a_loop():
    for ours, _, shape in products():
        inputs, biases = torch.randn(3, *shape), torch.randn(3, 6)
        looped = torch.stack([ours(input, biases[0]) for input in inputs])
        assert torch.equal(torch.vmap(ours, (1, None))(inputs.movedim(0, 1), biases[0]), looped)
        looped = torch.stack([ours(*pair) for pair in zip(inputs, biases, strict=True)])
        assert torch.equal(torch.vmap(ours)(inputs, biases), looped)


def test_the_ops_keep_their_contracts():
    _, packed, scales = matrix("bitmask", 6, 36)
    ops, bias = torch.ops.sparselayers, torch.randn(6, requires_grad=True)
    input, images = (torch.randn(s, requires_grad=True) for s in ((2, 3, 36), (2, 12, 7)))
    torch.library.opcheck(ops.int8_linear, (input, packed, scales, bias, "auto"))
    settings = [3], [2], [1], [1, 0], 1, [7], False
    torch.library.opcheck(ops.int8_convolve, (images, packed, scales, None, "auto", *settings))


def test_unusual_operands():
    weight, packed, scales = matrix("1x4")
    input = torch.randn(315, 5).T
    strided = [each.repeat_interleave(2)[::2] for each in (packed, scales.double(), scales)]
    expected = int8.multiply(input.contiguous(), packed, scales, scales)
    assert torch.equal(int8.multiply(input, *strided), expected)
    assert int8.multiply(input[:0], packed, scales).shape == (0, 47)
    exact = input.double() @ weight.double().T * scales
    assert_near(int8.multiply(input.double(), packed, scales), exact)


def test_wrong_operands_are_named(backend):
    _, packed, scales = matrix("8:16")
    input = torch.randn(2, 315)
    newer = packed.clone()
    newer[7] = 3
    for operands, message in (
        ((input[:, 1:], packed, scales), "315 features"),
        ((input, packed, scales[1:]), "each of 47 outputs"),
        ((input, packed, scales, scales[1:]), r"bias of shape \(47,\)"),
        ((input, packed[:-65], scales), "damaged"),
        ((input, packed[:9], scales), "damaged"),
        ((input, packed.flip(0), scales), "damaged"),
        ((input, newer, scales), "got version 3"),
    ):
        with pytest.raises(ValueError, match=message):
            int8.multiply(*operands)
    with pytest.raises(TypeError, match="int64"):
        int8.multiply(input.long(), packed, scales)


@pytest.mark.parametrize("layout", ["1x4", "bitmask"])
@pytest.mark.parametrize("width", [1, 70])
def test_a_mask_that_outgrows_its_values_is_refused(layout, width):
    _, packed, scales = matrix(layout)
    packed[64 : 64 + 9 * 64 * (1 if layout == "1x4" else 4)] = 255
    for name in ("native", "dense"):
        with sl.use_backend(name), pytest.raises(ValueError, match="damaged"):
            int8.multiply(torch.randn(width, 315), packed, scales)
