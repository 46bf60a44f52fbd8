"""A convolution's derivatives of any order, torch.func, and its ops under compilers."""

import io

import pytest
import torch
from convolution_oracle import LAYOUTS, Case, square, with_gradients
from torch import func
from torch.testing import assert_close

from sparselayers.core.pattern import pattern_of
from sparselayers.functional.convolution import Geometry, convolution

UNEVEN = Geometry((3, 2), (2, 1), (1, 2), ((1, 0), (1, 1)), 2)


def sparse(case, device="cpu"):
    pattern = case.pattern(device)
    return lambda input, values, bias: convolution(input, pattern, values, bias, case.geometry)


def loss_of(f):
    return lambda *operands: f(*operands).sin().sum()


def ramps(*tensors):
    return tuple(torch.linspace(-1, 2, t.numel()).view(t.shape).to(t) for t in tensors)


def pair(tensor, dim=0):
    return torch.stack([tensor, -2 * tensor], dim)


ALL = (0, 1, 2)
TRANSFORMS = {
    "grad": lambda f, *o: func.grad(loss_of(f), ALL)(*o),
    "jvp": lambda f, *o: func.jvp(f, o, ramps(*o)),
    "hvp": lambda f, *o: func.jvp(func.grad(loss_of(f), ALL), o, ramps(*o)),
    "vmap": lambda f, x, v, b: func.vmap(f, (3, None, None))(pair(x, 3), v, b),
    "vmap of the weights": lambda f, x, v, b: func.vmap(f, (None, 0, 0))(x, pair(v), pair(b)),
    "per-sample grad": lambda f, x, v, b: func.vmap(func.grad(loss_of(f), ALL), (0, None, None))(
        x.unsqueeze(1), v, b
    ),
    "hessian": lambda f, *o: func.hessian(loss_of(f))(*o),
    "vectorized jacobian": lambda f, *o: torch.autograd.functional.jacobian(f, o, vectorize=True),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(backend, device, transform):
    case = Case.of(UNEVEN, (2, 4, 4, 3), 2)
    operands = case.operands()
    result = TRANSFORMS[transform](sparse(case, device), *(each.to(device) for each in operands))
    assert_close(result, TRANSFORMS[transform](case.dense, *operands), check_device=False)


def test_second_derivatives(backend, device):
    case = Case.of(UNEVEN, (2, 4, 4, 3), 2)
    operands = [each.requires_grad_() for each in case.operands(device=device)]
    assert torch.autograd.gradgradcheck(
        sparse(case, device), operands, check_fwd_over_rev=True, fast_mode=True, nondet_tol=1e-12
    )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["convolve", "convolve_t", "sample_convolution"])
def test_the_ops_are_registered_rightly(device, name, channels_last):
    case = Case.of(UNEVEN, (2, 4, 5, 4), 6)
    pattern, (input, values, bias) = case.pattern(device), case.operands()
    output = case.dense(input, values)
    operands = {
        "convolve": (values, input, bias),
        "convolve_t": (values, output),
        "sample_convolution": (output, input),
    }[name]
    indices = pattern.crow_indices, pattern.col_indices, pattern.shape[1]
    settings = [3, 2], [2, 1], [1, 2], [1, 0, 1, 1], 2, [5, 4], channels_last, "auto"
    torch.library.opcheck(
        getattr(torch.ops.sparselayers, name).default,
        (*indices, *settings, *(each.to(device).requires_grad_() for each in operands)),
    )


class Layer(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        pattern, (_, values, bias) = case.pattern(), case.operands()
        self.geometry, self.shape = case.geometry, pattern.shape
        self.register_buffer("crow", pattern.crow_indices)
        self.register_buffer("col", pattern.col_indices)
        self.values, self.bias = torch.nn.Parameter(values), torch.nn.Parameter(bias)

    def forward(self, input):
        pattern = pattern_of(self.crow, self.col, self.shape)
        return convolution(input, pattern, self.values, self.bias, self.geometry)


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_one_compiled_graph_takes_any_batch_and_image_size(layout):
    torch.compiler.reset()
    case = Case.of(UNEVEN, (2, 4, 9, 9), 6)
    _, values, bias = case.operands()
    compiled = torch.compile(sparse(case), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in ((3, 4, 9, 11), (5, 4, 12, 7)):
            operands = LAYOUTS[layout](torch.randn(shape).double()), values, bias
            upstream = torch.randn_like(case.dense(*operands))
            expected = with_gradients(case.dense, operands, upstream)
            assert_close(with_gradients(compiled, operands, upstream), expected)


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_an_exported_program_takes_any_batch_and_image_size(layout):
    case = Case.of(square(3, padding=1), (2, 4, 9, 8), 6)
    layer, file = Layer(case), io.BytesIO()
    sizes = {axis: torch.export.Dim(f"size{axis}") for axis in (0, 2, 3)}
    example = LAYOUTS[layout](case.operands()[0])
    torch.export.save(torch.export.export(layer, (example,), dynamic_shapes=(sizes,)), file)
    input = torch.randn(5, 4, 6, 13).double()
    expected = case.dense(input, layer.values, layer.bias)
    assert_close(torch.export.load(file).module()(input), expected)


def test_the_meta_device_gives_the_shape():
    case = Case.of(UNEVEN, (2, 4, 9, 9), 6)
    operands = case.operands()
    output = Layer(case).to("meta")(operands[0].to("meta"))
    assert output.is_meta
    assert output.shape == case.dense(*operands).shape
