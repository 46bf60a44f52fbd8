"""ADMM and block reconstruction, which both aim at the dense model's outputs."""

import copy

import pytest
import torch
import transformers as hf
from calibration_oracle import correlated, mask_of, output_error, run_layer, weight_of
from common import pruned_copy
from kind_samples import EVERYTHING, SAMPLES, batch, sample
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.pruning.calibration import reconstruct


def pruned(dense, batches, **rule):
    return pruned_copy(dense, {"sparsity": 0.7, "method": "magnitude", **rule}, calibration=batches)


@pytest.mark.parametrize("structure", [(), ("n:m", 1, 4), ("block", 2, 2)])
@pytest.mark.sweep
def test_admm_beats_sparsegpt(structure):
    layer, inputs = nn.Linear(160, 40, bias=False), correlated(500, 160)
    admm, sparsegpt = (
        output_error(weight_of(layer), run_layer(layer, inputs, name, 1600, *structure)[1], inputs)
        for name in ("admm", "sparsegpt")
    )
    assert admm < 0.9 * sparsegpt


@pytest.mark.parametrize("has_bias", [False, True])
def test_each_layer_is_the_ridge_fit_from_pruned_inputs_to_dense_outputs(has_bias):
    def block():
        return nn.Sequential(nn.Linear(10, 10, has_bias), nn.Tanh(), nn.Linear(10, 10, has_bias))

    dense, x = nn.Sequential(block(), block()).double(), torch.randn(300, 10).double() + 1
    model = pruned(dense, x.split(100), method="admm")
    wanted = x
    for before, after in zip([*dense[0], *dense[1]], [*model[0], *model[1]], strict=True):
        inputs, wanted, x = x, before(wanted).detach(), after(x).detach()
        if isinstance(before, nn.Tanh):
            continue
        targets = wanted
        if has_bias:
            assert_close(x.mean(0), wanted.mean(0))
            inputs, targets = inputs - inputs.mean(0), wanted - wanted.mean(0)
        # At the optimum, the gradient vanishes on the pattern.
        weight, squares, scarcity = after.to_dense().detach(), inputs.square().sum(0), 10 / 300
        damping = (0.03 + 0.2 * scarcity) * (squares + 2.5 * scarcity * squares.median())
        gradient = (inputs @ weight.t() - targets).t() @ inputs + (weight - before.weight) * damping
        on_pattern = gradient[mask_of(after.pattern)]
        assert on_pattern.norm() < 1e-3 * gradient.norm()


def convolutions(bias):
    layers = [
        (nn.Conv2d(8, 8, 3, bias=bias), nn.BatchNorm2d(8, momentum=1), nn.ReLU()) for _ in "abc"
    ]
    return nn.Sequential(*(module for layer in layers for module in layer)).double()


@pytest.mark.parametrize("bias", [False, True])
def test_batch_norm_stays_true(bias):
    dense, images = convolutions(bias), torch.randn(40, 8, 10, 10).double().cumsum(1) + 1
    dense(images)
    model = pruned(dense, images.split(8), method="admm", sparsity=0.5)
    assert model.training
    recounted = copy.deepcopy(model)
    recounted(images)
    for index in (1, 4, 7):
        assert_close(model[index].running_mean, recounted[index].running_mean, atol=0.01, rtol=0)
        assert_close(model[index].running_var, recounted[index].running_var, atol=0, rtol=0.02)
        assert not torch.allclose(model[index].running_var, dense[index].running_var, rtol=0.02)


def test_a_norm_that_is_not_the_outputs_only_taker_is_left_alone():
    class Branching(nn.Sequential):
        def forward(self, x):
            return self[1](y := self[0](x)) + y

    dense = Branching(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8))
    model = pruned(dense, [correlated(50, 8) + 1], method="admm")
    assert_close(model[1].state_dict(), dense[1].state_dict(), rtol=0, atol=0)


def gpt2():
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = hf.GPT2Model(hf.GPT2Config(vocab_size=20, initializer_range=0.2, **sizes))
    return model.eval(), list(torch.randint(20, (9, 4, 12)))


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [32, 32], "depths": [2, 1]}
    return hf.ResNetModel(hf.ResNetConfig(**sizes)).eval(), list(torch.randn(9, 4, 3, 32, 32))


@pytest.mark.parametrize("method", ["magnitude", "admm"])
@pytest.mark.parametrize("build", [gpt2, resnet])
@pytest.mark.sweep
def test_reconstruction_lowers_the_error_on_other_data(build, method):
    dense, (test, *batches) = build()
    plain = pruned(dense, batches, method=method)
    trained = pruned(dense, batches, method=method, reconstruct={"epochs": 4, "rate": 0.15})
    errors = [(model(test)[0] - dense(test)[0]).norm() for model in (plain, trained)]
    assert errors[1] < 0.97 * errors[0]
    assert sl.summary(trained).sparsity == sl.summary(plain).sparsity


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.sweep("linear", "experts")
def test_every_kind_is_reconstructed(name):
    dense, batches = sample(name), [batch(seed).cumsum(2) for seed in range(3)]
    plain, trained = (pruned(dense, batches, **EVERYTHING, reconstruct=r) for r in (None, {}))
    errors = [(model(batches[0]) - dense(batches[0])).norm() for model in (plain, trained)]
    assert errors[1] < errors[0]


@pytest.mark.parametrize("depth", [1, 2])
def test_reconstruction_after_admm_lowers_the_error_relative_to_each_token(depth):
    """Not the plain squared error, of which ADMM's result is already close to the minimum."""
    dense = nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth)))
    x = correlated(128, 16) * torch.logspace(-1, 1, 128)[torch.randperm(128), None]
    models = (pruned(dense, x.split(16), method="admm", reconstruct=r) for r in (None, {}))
    plain, trained = ((m(x) - dense(x)).square().sum(1) / dense(x).square().sum(1) for m in models)
    assert trained.mean() < 0.95 * plain.mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_frozen_model_is_reconstructed_in_any_mode(mode, dtype):
    dense = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)).to(dtype).requires_grad_(False)
    x = correlated(128, 16).to(dtype)
    with mode():
        plain, trained = (pruned(dense, x.split(16), reconstruct=r) for r in (None, {}))
        assert (trained(x) - dense(x)).norm() < 0.9 * (plain(x) - dense(x)).norm()
    assert not any(parameter.requires_grad for parameter in trained.parameters())


def test_training_that_does_harm_is_dropped(monkeypatch):
    monkeypatch.setattr(reconstruct, "_size_of", lambda values: 1e4)
    dense, batches = nn.Linear(16, 4), [correlated(32, 16)]
    plain, trained = (pruned(dense, batches, reconstruct=r) for r in (None, {}))
    assert_close(trained.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_pruner_reconstructs_and_leaves_the_training_state_alone():
    dense, batches = gpt2()
    schedule = {"start": 1, "end": 1}
    runs = []
    for extra in ({}, {"reconstruct": {"epochs": 1}}):
        model = copy.deepcopy(dense).train()
        model.h[0].ln_1.requires_grad_(False)
        optimizer = torch.optim.Adam(model.parameters())
        rule = {"sparsity": 0.5, "targets": "h.*", "schedule": schedule, **extra}
        rule["method"] = "magnitude"  # whose pattern does not depend on the blocks before
        pruner = sl.Pruner(model, rule, optimizer, calibration=batches)
        torch.manual_seed(0)
        model(batches[0])[0].sin().sum().backward()
        optimizer.step()
        pruner.step()
        flags = [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]
        gradients = [p.grad for p in model.parameters()]
        state = optimizer.state_dict()["state"], gradients, flags, torch.get_rng_state()
        runs.append((state, model.h[1].mlp.c_fc))
    assert_close(runs[0][0], runs[1][0], rtol=0, atol=0)
    assert runs[0][1].pattern == runs[1][1].pattern
    assert not torch.equal(runs[0][1].values, runs[1][1].values)


def test_an_interrupt_leaves_the_models_own_parameters(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model, batches = gpt2()
    parameters = list(model.parameters())
    monkeypatch.setattr(reconstruct, "adam", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sl.sparsify(model, {"sparsity": 0.5, "reconstruct": {}}, calibration=batches)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert model(batches[0])[0].isfinite().all()


@pytest.mark.parametrize(
    ("settings", "calibration", "message"),
    [
        ({"epochs": 1}, None, "reconstruct needs sample inputs"),
        ({"epochs": 0}, [], "epochs"),
        ({"rate": 0}, [], "train nothing"),
        (True, [], "epochs: 3"),
    ],
)
def test_bad_settings(settings, calibration, message):
    with pytest.raises(sl.RecipeError, match=message):
        pruned(nn.Linear(4, 4), calibration, reconstruct=settings)
