"""Input factors, and the layers that sl.quantize leaves in float."""

import copy
import io
import json
import pickle

import pytest
import torch
from int8_oracle import QUANTIZABLE, assert_near, pruned_sample
from kind_samples import batch, sample
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_wine
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.checkpoint.encoding import MANIFEST, sealed
from sparselayers.nn.slot import slots_of
from sparselayers.ops.backends import packed as packing

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:sl.quantize leaves",
    "ignore:pruning leaves",
    "ignore:no weight has enough",
)
X = batch(1, torch.float32)


def sizes(count, spread):
    return spread ** torch.linspace(0, 1, count)[torch.randperm(count)]


def has_factors(layer):
    return any(packing.factors_of(b) is not None for k, b in layer.named_buffers() if "packed" in k)


def is_int8(model):
    return [type(each).__name__.startswith("Int8") for each in model.modules() if slots_of(each)]


@pytest.mark.parametrize("sparsity", [0.0, 0.5])
def test_an_mlp_on_the_raw_wine_data(sparsity):
    features, labels = map(torch.tensor, load_wine(return_X_y=True))
    features = features.float()
    model = nn.Sequential(
        nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )
    if sparsity:
        sl.sparsify(model, sparsity)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()

    def accuracy(model):
        return (model(features).argmax(1) == labels).double().mean()

    assert accuracy(model) > 0.9
    with pytest.warns(match="leaves in float: '0' .it may read raw features"):
        blind = sl.quantize(copy.deepcopy(model), dense=True)
    assert is_int8(blind) == [False, True, True]
    measured = sl.quantize(copy.deepcopy(model), dense=True, calibration=features[::2].split(16))
    assert any(is_int8(measured))
    assert min(accuracy(blind), accuracy(measured)) > accuracy(model) - 0.02


@pytest.mark.parametrize("spread", [10, 20, 300, 1e5])
@pytest.mark.parametrize("has_data", [False, True])
def test_two_convolutions_whose_channels_differ_in_scale(spread, has_data, backend):
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 16, 3, padding=1))
    sl.sparsify(model, {"sparsity": 0.5, "types": "Conv"})
    first, _, second = sl.densify(model)
    scale, (data, images) = sizes(32, spread), torch.randn(2, 4, 8, 9, 9)
    first.weight.data *= scale.view(-1, 1, 1, 1)
    first.bias.data *= scale
    second.weight.data /= scale.view(-1, 1, 1)
    expected = copy.deepcopy(model).double()(images.double())
    sl.sparsify(model)
    sl.quantize(model, calibration=data if has_data else None)
    assert is_int8(model) == [has_data, True]
    for layout in (torch.contiguous_format, torch.channels_last):
        assert_near(model(images.to(memory_format=layout)), expected, 0.04)


@pytest.mark.parametrize("has_data", [False, True])
def test_the_stem_is_taken_only_when_its_harm_can_be_measured(has_data):
    model = nn.Sequential(nn.Conv2d(3, 32, 5), nn.ReLU(), nn.Conv2d(32, 16, 3))
    data, images = torch.randn(2, 4, 3, 12, 12)
    assert list(sl.sparsify(model, 0.5).layers) == ["2"]
    expected = model(images).double()
    sl.quantize(model, calibration=data if has_data else None)
    assert is_int8(model) == [has_data, True]
    assert_near(model(images), expected, 0.02)


@pytest.mark.parametrize("structure", ["unstructured", "1x4", "8:16", "4:16", None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_factors_in_every_layout_of_the_kernels(structure, dtype, backend):
    layer, scale = nn.Linear(1200, 40, False), sizes(1200, 300)
    if structure:
        rule = {"structure": structure} | ({} if ":" in structure else {"sparsity": 0.7})
        sl.sparsify(layer, rule)
        layer.values.data /= scale[layer.pattern.col_indices.long()]
    else:
        layer.weight.data /= scale
    twin, inputs = sl.densify(copy.deepcopy(layer)).double(), torch.randn(70, 1200) * scale
    assert has_factors(sl.quantize(layer, dense=True).to(dtype))
    for count in (1, 70):
        assert_near(layer(inputs[:count].to(dtype)), twin(inputs[:count].double()), 0.02)


def uneven(name):
    """A sample whose first weight makes up for inputs of unlike size, and such an input."""
    model = pruned_sample(name, sparsity=0.2)
    slot = slots_of(model.layer)[0]
    is_conv = name.startswith("conv")
    scale = sizes(8 if is_conv else 16, 1000)
    if name == "experts":
        scale[:4] = 1  # these also choose the experts
    slot.parameter.data /= scale[slot.pattern.col_indices.long() // slot.layout.positions]
    return model, X * (scale[:, None] if is_conv else scale)


@pytest.mark.parametrize("name", QUANTIZABLE)
@pytest.mark.parametrize("has_data", [False, True])
def test_factors_go_wherever_the_layer_goes(name, has_data, tmp_path):
    (model, x), path = uneven(name), tmp_path / "model"
    twin = sl.densify(copy.deepcopy(model)).double()
    assert has_factors(sl.quantize(model, calibration=x if has_data else None))
    input, wide = x.clone().requires_grad_(), x.double().requires_grad_()
    result, expected = model(input), twin(wide)
    upstream = torch.randn_like(result)
    result.backward(upstream), expected.backward(upstream.double())
    assert_near(result, expected)
    assert_near(input.grad * x, wide.grad * x)
    assert_near(sl.densify(copy.deepcopy(model))(x), expected)
    assert_near(copy.deepcopy(model).double()(x.double()), expected)
    sl.save(model, path)
    with safe_open(path, "pt") as file:
        assert file.metadata()["sparselayers_format_version"] == "3"
    with pytest.raises(ValueError, match="format 2 cannot hold the input factors"):
        sl.save(model, path, format=2)
    other = sl.quantize(pruned_sample(name, 1))
    other.load_state_dict(model.state_dict())
    for each in (
        other,
        pickle.loads(pickle.dumps(model)),
        sl.load(sample(name, 1).to("meta"), path),
        sl.load_state_dict(sample(name, 1, torch.float32), model.state_dict()),
    ):
        assert torch.equal(each(x), result)


@pytest.mark.slow
def test_factors_are_exported(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = uneven("linear")
    expected = model(x)
    sl.quantize(model.eval())
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), model(x))
    with pytest.warns(match="exported with float weights"):
        sl.export_onnx(model, (x,), tmp_path / "model.onnx", input_names=["x"])
    (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert_near(torch.from_numpy(output), expected)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t["layer.input_factors"].zero_(), "positive input factors"),
        (lambda t: t["layer.input_factors"].fill_(torch.inf), "finite, positive"),
        (lambda t: t.update({"layer.input_factors": torch.ones(1, 3)}), r"shape \(1, 16\)"),
        (lambda t: t.pop("layer.input_factors"), "input_factors', got none"),
    ],
)
def test_a_file_with_wrong_factors_is_refused(edit, message, tmp_path):
    sl.save(sl.quantize(uneven("linear")[0]), path := tmp_path / "model")
    tensors = {key: each.clone() for key, each in load_file(path).items()}
    edit(tensors)
    manifest = json.loads(tensors[MANIFEST].numpy().tobytes())
    save_file(sealed(tensors, manifest), path, {"sparselayers_format_version": "3"})
    with pytest.raises(sl.CheckpointError, match=message):
        sl.load(sample("linear"), path)


@pytest.mark.parametrize("name", QUANTIZABLE)
@pytest.mark.parametrize("data", [None, X])
def test_even_inputs_get_no_factors(name, data):
    layer = sl.quantize(pruned_sample(name), calibration=data).layer
    slot = slots_of(layer)[0]  # the inputs of the experts' second weight are not even
    assert all(packing.factors_of(getattr(layer, key)) is None for key in slot.keys[2:])


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, attention_mask):
        return self.layer(x)


def test_padding_counts_for_nothing():
    model, mask = Masked(), (torch.arange(8) < 5).expand(4, 8).long()
    padded = torch.where(mask[..., None] == 1, X, X * sizes(16, 1e6))
    for own, expected in ((mask, False), (torch.ones_like(mask), True)):
        data = {"x": padded, "attention_mask": own}
        quantized = sl.quantize(copy.deepcopy(model), dense=True, calibration=data)
        assert has_factors(quantized) == expected


def test_a_feature_that_the_data_leaves_silent_still_works():
    layer, scale = nn.Linear(32, 32, False), torch.ones(32).index_fill(0, torch.tensor(0), 100)
    layer.weight.data /= scale
    twin, (data, inputs) = copy.deepcopy(layer), torch.randn(2, 64, 32) * scale
    data[:, 5], data[:, 6] = 0, data[:, 6] * 1e-6
    assert_near(sl.quantize(layer, dense=True, calibration=data)(inputs), twin(inputs))


def test_the_layer_that_harms_the_outputs_is_found():
    """What matters to the outputs is a hundredth of what the third layer receives."""
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5)))
    model[1].bias.data += 100
    model[2].bias.data -= model[2].weight.data.sum(1) * 100
    prune.l1_unstructured(model[4], "weight", 0.5)
    before = model(X)
    with pytest.warns(match=r"float: '2' \(int8 would change the model's outputs by over 5%\)"):
        sl.quantize(model, dense=True, calibration=X)
    assert is_int8(model) == [True, True, False, True, True]
    assert_near(model(X), before)


@pytest.mark.parametrize(
    ("data", "message"), [(X[..., :3], "batch 0 fails"), (X / 0, "NaN or infinity"), ([], "none")]
)
def test_bad_data_changes_nothing(data, message):
    model = pruned_sample("linear")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        sl.quantize(model, calibration=data)
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: sl.SparseConv2d(32, 32, 3, groups=4, sparsity=0.5), "grouped convolution"),
        (lambda: sl.SparseLinear(256, 256, sparsity=0.985), "above 98%"),
        (lambda: sl.SparseLinear(8, 4096, sparsity=0.9), "larger in int8"),
        (lambda: nn.Linear(4, 1024), "larger in int8"),
    ],
)
def test_a_layer_that_would_be_slower_or_larger_stays_in_float(layer, reason):
    with pytest.warns(match=f"leaves in float: the model .*{reason}"):
        assert is_int8(sl.quantize(layer(), dense=True)) == [False]


def wide_and_uneven():
    (layer := nn.Linear(256, 64)).weight.data[:, 7] /= 10
    return layer


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        (lambda: [nn.Linear(30, 64), nn.Linear(64, 8)], [False, True]),
        (lambda: [nn.BatchNorm1d(30), nn.Linear(30, 64), nn.Linear(64, 8)], [True, True]),
        (lambda: [nn.Embedding(9, 16), nn.Linear(16, 64), nn.Linear(13, 8)], [False, True, False]),
        (lambda: [nn.Linear(256, 64), nn.Linear(64, 8)], [True, True]),
        (lambda: [wide_and_uneven(), nn.Linear(64, 8)], [False, True]),
    ],
)
def test_without_data_a_layer_that_may_read_raw_features_stays_in_float(modules, expected):
    assert is_int8(sl.quantize(nn.ModuleList(modules()), dense=True)) == expected
