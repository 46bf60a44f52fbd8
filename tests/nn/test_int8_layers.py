"""Every int8 layer, under the rest of torch."""

import copy
import io
import pickle

import pytest
import torch
from int8_oracle import QUANTIZABLE, assert_near, pruned_sample, quantized_with_twin
from kind_samples import batch, sample
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import sparselayers as sl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
every_kind = pytest.mark.parametrize("name", QUANTIZABLE)
X = batch(1, torch.float32)


def quantized(name, seed=0, **options):
    return sl.quantize(pruned_sample(name, seed, **options))


@every_kind
def test_results_and_input_gradients(name, backend):
    model, twin = quantized_with_twin(pruned_sample(name))
    assert type(model.layer).__name__.startswith("Int8")
    assert f"sparsity={model.layer.sparsity:.4g}" in repr(model)
    input, wide = X.clone().requires_grad_(), X.double().requires_grad_()
    result, expected = model(input), twin(wide)
    upstream = torch.randn_like(result)
    result.backward(upstream), expected.backward(upstream.double())
    assert_near(result, expected, 0.03 if backend == "native" else 1e-5)
    assert_near(input.grad, wide.grad)


@every_kind
def test_densify_gives_the_stock_module_with_the_rounded_weights(name):
    model, twin = quantized_with_twin(pruned_sample(name))
    copied, stock = model.layer.to_module(), sample(name).layer
    for layer in (copied, sl.densify(model).layer):
        assert type(layer) is type(stock)
        assert_close(layer.state_dict(), twin.layer.float().state_dict())
        assert all(parameter.requires_grad for parameter in layer.parameters())
    assert vars(model.layer).keys() == vars(stock).keys()
    assert list(model.layer.state_dict()) == list(stock.state_dict())


@every_kind
def test_copies_and_states(name):
    model = quantized(name)
    expected, other = model(X), quantized(name, 1, sparsity=0.9)
    other.load_state_dict(model.state_dict())
    hollow = copy.deepcopy(model).to("meta")
    assert hollow(X.to("meta")).shape == expected.shape
    assigned = copy.deepcopy(hollow)
    assigned.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises((ValueError, RuntimeError)):
        hollow.to_empty(device="cpu")(X)
    hollow.load_state_dict(model.state_dict())
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), other, hollow, assigned):
        assert torch.equal(each(X), expected)
        assert each.layer.nnz == model.layer.nnz


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s.pop("layer.scales"), "only together"),
        (lambda s: s["layer.scales"].fill_(torch.nan), "finite scales"),
        (lambda s: s["layer.packed"].zero_(), "While loading"),
        (lambda s: s.update({"layer.packed": s["layer.packed"][:-9]}), "While loading"),
        (lambda s: s.update({"layer.packed": s["layer.packed"][:3]}), "While loading"),
        (lambda s: s.update({"layer.packed": s["layer.packed"].float()}), "packed bytes"),
        (lambda s: s.update({"layer.scales": s["layer.scales"].half()}), "float32 scales"),
        (lambda s: s.update({"layer.bias": torch.ones(3)}), "bias of shape"),
        (lambda s: s.update({"layer.packed": other_shape()}), r"shape \(8, 16\), got \(8, 12\)"),
        (lambda s: s.update(sample("linear").state_dict()), "float weight.*sl.densify"),
        (lambda s: s.update(pruned_sample("linear").state_dict()), "float weight.*sl.densify"),
    ],
)
def test_a_bad_state_is_refused_whole(edit, message):
    model, state = quantized("linear"), quantized("linear", 1).state_dict()
    expected = model(X)
    edit(state)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state, strict=False)
    assert torch.equal(model(X), expected)


def test_a_state_with_the_same_matrix_and_another_kernel_is_refused():
    wide, tall = (sl.quantize(sl.SparseConv2d(4, 4, size)) for size in ((1, 3), (3, 1)))
    with pytest.raises(RuntimeError, match=r"saved as \(4, 4, 3, 1\)"):
        wide.load_state_dict(tall.state_dict())


def other_shape():
    return sl.quantize(sl.SparseLinear(12, 8)).packed


@every_kind
def test_casts_leave_the_weights_as_they_are(name):
    model = quantized(name)
    expected, buffers = model(X), copy.deepcopy(dict(model.named_buffers()))
    with torch.autocast("cpu", torch.bfloat16):
        result = model(X)
    assert result.dtype == (torch.float32 if name == "experts" else torch.bfloat16)
    assert_near(result, expected)
    for cast in (nn.Module.double, nn.Module.half, lambda each: each.type(torch.bfloat16)):
        dtype = next(cast(model).parameters()).dtype
        assert model(X.to(dtype)).dtype == dtype
        assert_near(model(X.to(dtype)), sl.densify(copy.deepcopy(model))(X.to(dtype)))
        assert_close(dict(model.named_buffers()), buffers, rtol=0, atol=0)
    with pytest.raises(TypeError, match=r"weight's dtype torch\.bfloat16, got torch\.float32"):
        model(X)


class Reading(nn.Module):
    """A parent that never calls its children."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.linear, self.conv = nn.Linear(16, 16), nn.Conv1d(8, 8, 3)

    def forward(self, x):
        x = F.linear(
            self.norm(x).to(self.linear.weight.dtype), self.linear.weight, self.linear.bias
        )
        return F.conv1d(x, self.conv.weight, None, 2) / self.conv.weight.shape[0]


class ReadingValues(Reading):
    def forward(self, x):
        return x @ self.linear.weight.clone().t() + self.conv.weight.sum()


def reading(cls):
    sl.sparsify(model := cls(), {"types": "all", "sparsity": 0.6})
    return quantized_with_twin(model)


def test_parents_that_read_the_weight():
    model, twin = reading(Reading)
    assert_near(model(X), twin(X.double()))
    model, twin = reading(ReadingValues)
    with pytest.warns(match="builds the dense matrix"):
        assert_near(model(X), twin(X.double()), 1e-5)


def test_a_stock_transformer_in_inference():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    with pytest.warns(match="in_proj_weight' and 1 more .Attention layers have no int8 form"):
        model, twin = quantized_with_twin(nn.TransformerEncoder(layer, 2).eval(), dense=True)
    padding = {"src_key_padding_mask": torch.arange(8).expand(4, 8) > 5}
    with torch.no_grad():
        result = model(X, **padding)
    assert_near(result, twin(X.double(), **padding))


@pytest.mark.parametrize(
    "name", ["Conv1D", "conv2d", pytest.param("experts", marks=pytest.mark.slow), "parent"]
)
def test_compile_and_export(name):
    torch._dynamo.reset()
    model = reading(ReadingValues)[0] if name == "parent" else quantized(name)
    expected = sl.densify(copy.deepcopy(model))(X) if name == "parent" else model(X)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(X), expected)
    torch.export.save(torch.export.export(model, (X,)), file := io.BytesIO())
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(X), expected)


def test_some_outputs_and_unbatched_images():
    linear, conv = quantized("linear").layer, quantized("conv1d").layer
    assert torch.equal(linear(X, [5, 1, 5]), linear(X)[..., [5, 1, 5]])
    assert torch.equal(conv(X[0]), conv(X[:1])[0])
