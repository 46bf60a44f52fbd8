"""How often calibration runs each layer."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers as hf
from calibration_oracle import mask_of
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.pruning.calibration import blocks, sequential
from sparselayers.pruning.methods.moments import Moments


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 16)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)) for _ in range(16)
        )

    def forward(self, x):
        chosen, output = self.router(x).topk(4).indices, x.clone()
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).any(1)
            output[rows] += expert(x[rows]) / 4
        return output


class Looping(nn.Module):
    """Calls its layers itself, and feeds early outputs to late layers as a U-Net does."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(16))

    def forward(self, x):
        kept = []
        for layer in self.layers[:8]:
            kept.append(x := layer(x).relu_())
        for layer in self.layers[8:]:
            x = layer(x + kept.pop())
        return x


def flat(depth=32):
    pairs = ((nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout()) for _ in range(depth))
    return nn.Sequential(*(module for pair in pairs for module in pair))


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16], "depths": [2, 2, 1]}
    return hf.ResNetModel(hf.ResNetConfig(**sizes, layer_type="basic"))


def t5():
    return hf.T5Model(
        hf.T5Config(d_model=8, d_ff=8, d_kv=4, num_heads=2, num_layers=2, vocab_size=30)
    )


def vectors():
    return torch.randn(200, 8)


def tokens():
    return {key: torch.randint(30, (2, 7)) for key in ("input_ids", "decoder_input_ids")}


MODELS = {
    "flat": (flat, vectors),
    "experts": (lambda: nn.Sequential(*(Mixture() for _ in range(4))), vectors),
    "looping": (Looping, vectors),
    "resnet": (resnet, lambda: torch.randn(2, 3, 32, 32)),
    "t5": (t5, tokens),
}


def passes(model, method, batches):
    calls = Counter()
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.register_forward_hook(lambda module, *_: calls.update([module]))
    sl.sparsify(model, {"sparsity": 0.5, "types": "all", "method": method}, calibration=batches)
    return max(calls.values()) / len(batches)


@pytest.mark.filterwarnings("ignore:no calibration data")
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep("flat-3", "resnet-1", "t5-1")
def test_at_most_five_passes(name, count):
    build, batch = MODELS[name]
    assert passes(build(), "sparsegpt", [batch() for _ in range(count)]) <= 3 + 2 / count


def test_admm_takes_a_pass_more_for_the_dense_model():
    assert passes(flat(), "admm", [vectors()]) <= 4


def test_admm_passes_over_the_batches_that_a_narrow_layer_does_not_need():
    dense = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 8))
    # Two sources take turns, and each uses half of the inputs.
    halves = torch.eye(2).repeat_interleave(4, 1)
    batches = [torch.randn(100, 8) * halves[number % 2] for number in range(64)]
    model, counts, add = copy.deepcopy(dense), Counter(), Moments.add

    def counting(moments, rows):
        counts[rows.shape[1]] += len(rows)
        add(moments, rows)

    with mock.patch.object(Moments, "add", counting):
        sl.sparsify(model, {"sparsity": 0.5, "method": "admm"}, calibration=batches)
    assert counts == {8: 800, 128: 6400}
    assert mask_of(model[0].pattern).sum(0).min() > 20


@pytest.mark.parametrize(("method", "steps"), [("admm", 32), ("magnitude", 40)])
def test_reconstruction_after_admm_passes_over_some_too(method, steps):
    model, trained = nn.Sequential(nn.Linear(8, 8)), []
    model[0].register_forward_hook(lambda *call: trained.append(call[-1].requires_grad))
    rule = {"sparsity": 0.5, "method": method, "reconstruct": {"epochs": 1}}
    sl.sparsify(model, rule, calibration=torch.randn(40, 100, 8).unbind())
    assert sum(trained) == steps


@pytest.mark.filterwarnings("ignore:no calibration data")
@pytest.mark.parametrize("name", ["looping", "resnet", "t5"])
@pytest.mark.sweep
def test_skipping_changes_no_result(name, monkeypatch):
    build, batch = MODELS[name]
    model, batches = build(), [batch(), batch()]
    slow = copy.deepcopy(model)
    rule = {"sparsity": 0.5, "types": "all", "method": "admm", "reconstruct": {"epochs": 1}}
    sl.sparsify(model, rule, calibration=batches)
    monkeypatch.setattr(sequential, "can_skip", lambda survey: False)
    sl.sparsify(slow, rule, calibration=batches)
    assert_close(model.state_dict(), slow.state_dict(), rtol=0, atol=0)


def test_blocks_that_share_state(monkeypatch):
    class Sharing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def forward(self, x, notes):
            notes.append(self.layer(x + sum(notes)))
            return x.sin()

    class Model(nn.ModuleList):
        def forward(self, x):
            notes = []
            return [x := block(x, notes) for block in self][-1]

    model, batches = Model(Sharing() for _ in range(4)), [vectors()]
    slow, rule = copy.deepcopy(model), {"sparsity": 0.5, "method": "sparsegpt"}
    sl.sparsify(model, rule, calibration=batches)
    monkeypatch.setattr(sequential, "can_skip", lambda survey: False)
    sl.sparsify(slow, rule, calibration=batches)
    assert_close(model.state_dict(), slow.state_dict(), rtol=0, atol=0)


def test_even_the_skipped_calls_grow_with_the_depth_alone(monkeypatch):
    counts, call = Counter(), blocks.BlockRouter._call
    for depth in (6, 60):

        def counting(*args, depth=depth):
            counts[depth] += 1
            return call(*args)

        monkeypatch.setattr(blocks.BlockRouter, "_call", counting)
        passes(flat(depth), "wanda", [vectors()])
    assert counts[60] < 13 * counts[6]
