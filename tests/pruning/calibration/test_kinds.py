"""Every kind, and weights that are read by a parent, against the matrices that they stand for."""

import copy

import pytest
import torch
import transformers as hf
from calibration_oracle import mask_of, surgeon, wanda_half
from kind_samples import EVERYTHING, SAMPLES, batch, sample
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.nn.slot import Slot, sparse_slots
from sparselayers.pruning.calibration.sequential import measure
from sparselayers.pruning.methods import METHODS, Job

pytestmark = pytest.mark.filterwarnings("ignore:reading the .weight")


def prune(model, method, batches, **rule):
    rule = {"sparsity": 0.5, "types": "all", "method": method, **rule}
    return sl.sparsify(model, rule, calibration=batches)


@pytest.mark.parametrize("structure", ["unstructured", "2:4", "2x2"])
@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.sweep("conv2d-2:4", "attention-unstructured", "experts-2x2")
def test_every_kind_loses_less_than_by_magnitude(name, structure):
    batches = [batch(seed).cumsum(1).cumsum(2) / 4 + 1 for seed in range(3)]
    dense, errors = sample(name), {}
    for method in ("magnitude", "wanda", "sparsegpt", "admm"):
        model = sample(name)
        assert prune(model, method, batches, **EVERYTHING, structure=structure).sparsity == 0.5
        errors[method] = sum((model(x) - dense(x)).square().sum() for x in batches)
        for _, slot in sparse_slots(model):
            layout = slot.layout
            mask = mask_of(slot.pattern).unflatten(1, (-1, layout.positions)).mT.flatten(1)
            if structure == "2:4":
                assert (mask.reshape(-1, 4).sum(1) == 2).all()
            if structure == "2x2":
                assert (mask.view(len(mask) // 2, 2, -1, 2).sum((1, 3)) % 4 == 0).all()
            if method != "magnitude":
                assert (mask.view(layout.parts, -1).double().mean(1) == 0.5).all()
    assert max(errors["admm"], errors["sparsegpt"]) < errors["magnitude"]


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_each_group_of_a_convolution_has_its_own_inputs(method):
    layer = nn.Conv2d(12, 6, (3, 2), stride=2, padding=1, groups=2).double()
    images = torch.randn(5, 12, 7, 6).double() * torch.rand(12, 1, 1).add(0.1)
    dense = layer.weight.detach().flatten(1).clone()
    patches = F.unfold(images, (3, 2), padding=1, stride=2).mT.flatten(0, 1)
    prune(layer, method, images.split(2))
    masks, weights = mask_of(layer.pattern), layer.to_dense().flatten(1)
    parts = (dense.chunk(2), patches.chunk(2, 1), masks.chunk(2), weights.chunk(2))
    for before, inputs, mask, after in zip(*parts, strict=True):
        if method == "wanda":
            assert torch.equal(mask, wanda_half(before, inputs))
        else:
            assert_close(after, surgeon(before, inputs, mask)[1])


def test_large_images_are_sampled_alike_each_time():
    layer, images = nn.Conv2d(2, 4, 3), torch.randn(3, 2, 66, 66)
    job = Job("", Slot(layer), METHODS["sparsegpt"], 1)
    found = []
    for _ in range(2):
        measure(layer, [job], [images], lambda _, inputs: found.append(inputs))
    first, second = found
    assert first.moments[0].count == pytest.approx(3 * 256, rel=0.15)
    assert torch.equal(first.moments[0].hessian(), second.moments[0].hessian())


class Reader(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer, self.other, self.use = nn.Linear(8, 6), nn.Linear(8, 6), use

    def forward(self, x):
        return self.use(x, self.layer.weight, self.other.weight)


# Each is a product of the weight `w` with the rows of x[..., :8].
READINGS = {
    "linear": lambda x, w, v: F.linear(weight=w, input=x[..., :8]),
    "from the left": lambda x, w, v: w @ x[..., :8].mT,
    "transposed": lambda x, w, v: x[..., :8].matmul(w.to(x.dtype).T.contiguous()),
    "addmm": lambda x, w, v: torch.addmm(x.new_ones(6), x.flatten(0, 1)[:, :8], w.t()),
    "einsum": lambda x, w, v: torch.einsum("oi,bit->bto", w, x[..., :8].mT),
    "more outputs": lambda x, w, v: F.linear(x[..., :8], torch.cat([v, w])),
    "more inputs": lambda x, w, v: x.roll(8, -1) @ torch.cat([v.t(), w.t()], dim=0),
    "stacked": lambda x, w, v: torch.stack([w, v]) @ x.view(-1, 2, 8).permute(1, 2, 0),
    "convolution": lambda x, w, v: F.conv1d(x[..., :8].mT, w.unsqueeze(2)),
    "window": lambda x, w, v: F.conv1d(x[..., :8].reshape(2, 1, -1), w.view(6, 1, 8), stride=8),
}


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("reading", READINGS)
def test_a_parent_that_reads_the_weight(reading, is_sparse):
    model, x = Reader(READINGS[reading]).double(), torch.randn(2, 9, 16).double()
    if is_sparse:
        sl.sparsify(model, 0.1)
    dense = Slot(model.layer).stock_tensor().detach().clone()
    with pytest.warns(UserWarning, match="'layer': a parent reads the weight"):
        prune(model, "sparsegpt", [x], targets="layer")
    _, expected = surgeon(dense, x.flatten(0, 1)[:, :8], mask_of(model.layer.pattern))
    assert_close(model.layer.to_dense(), expected)


def test_a_weight_that_is_multiplied_from_the_other_side():
    model, x = Reader(lambda x, w, v: x @ w).double(), torch.randn(20, 6).double()
    dense = model.layer.weight.detach().clone()
    with pytest.warns(UserWarning, match="a parent reads"):
        prune(model, "sparsegpt", [x], targets="layer")
    _, expected = surgeon(dense.t(), x, mask_of(model.layer.pattern).t())
    assert_close(model.layer.to_dense().t(), expected)


@pytest.mark.filterwarnings("error", "ignore:pruning leaves the model")
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_weight_that_two_layers_share_is_calibrated_on_both(is_sparse):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).double(), batch(0)[..., :8]
    model[1].weight = model[0].weight
    if is_sparse:
        sl.sparsify(model, {"types": "all", "sparsity": 0.1})
    dense = Slot(model[0]).stock_tensor().detach().clone()
    inputs = torch.cat([x, model[0](x).detach()]).flatten(0, 1)
    fitted = copy.deepcopy(model)
    prune(model, "sparsegpt", [x]), prune(fitted, "admm", [x])
    assert_close(model[1].to_dense(), surgeon(dense, inputs, mask_of(model[1].pattern))[1])
    assert fitted[0].values is fitted[1].values


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 32}
HEADS = {"num_attention_heads": 2, "intermediate_size": 16}
AUDIO = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3)}
POSITIONS = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
BOTTLENECK = {"embedding_size": 8, "intra_bottleneck_size": 8, "tie_word_embeddings": False}
READERS = {
    "mamba": (hf.AutoModel, {"state_size": 4, "time_step_rank": 4}, "dt_proj"),
    "wavlm": (hf.AutoModel, HEADS | AUDIO | POSITIONS, "q_proj"),
    "mobilebert": (hf.AutoModelForMaskedLM, HEADS | BOTTLENECK, "cls.predictions.dense"),
}


@pytest.mark.parametrize("family", READERS)
@pytest.mark.sweep("wavlm")
def test_real_parents_that_read_the_weight(family):
    auto, own, name = READERS[family]
    model = auto.from_config(hf.AutoConfig.for_model(family, **SIZES, **own))
    batches = [torch.randn(2, 60) if family == "wavlm" else torch.randint(32, (2, 9))]
    for method, sparsity in (("wanda", 0.5), ("admm", 0.75)):  # the second finds sparse layers
        with pytest.warns(UserWarning, match=f"{name}'.*a parent reads") as caught:
            report = prune(
                model, method, batches, sparsity=sparsity, types="Linear", spare_head=False
            )
        assert not [each for each in caught if "no calibration data" in str(each.message)]
        assert report.sparsity == pytest.approx(sparsity, abs=0.01)


@pytest.mark.parametrize("method", ["wanda", "admm"])
def test_switch_experts_without_tokens(method):
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_experts": 4, "vocab_size": 9}
    config = hf.SwitchTransformersConfig(**sizes, num_layers=2, num_sparse_encoder_layers=1)
    model = hf.SwitchTransformersEncoderModel(config)
    dense = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="no calibration data reaches.*expert") as caught:
        prune(model, method, [torch.tensor([[3]])], types=["Linear"], ignore="*router*")
    (message,) = (str(each.message) for each in caught if "no calibration" in str(each.message))
    names = message.split("'")[1::2]
    assert len(names) == 6
    for name in names:
        weight = dense.get_submodule(name).weight
        expected = weight * (weight.abs() > weight.abs().median())
        assert torch.equal(model.get_submodule(name).to_dense(), expected)


def test_a_part_without_tokens():
    model, x = sample("experts"), batch(0)
    x[..., 3] = -100
    dense = model.layer.down_proj[3].detach().clone()
    with pytest.warns(UserWarning, match=r"'layer.down_proj' \(parts 3\)"):
        prune(model, "admm", [x], **EVERYTHING)
    expected = dense * (dense.abs() > dense.abs().median())
    assert torch.equal(sl.densify(model).layer.down_proj[3], expected)
