"""`distribution: sensitivity`, and the error curves behind it."""

import copy
import itertools
import math
from dataclasses import replace

import kind_samples
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import sparselayers as sl
from sparselayers.nn.entries import entries_of
from sparselayers.nn.slot import Slot, sparse_slots
from sparselayers.pruning.allocation.budget import Options, cheapest
from sparselayers.pruning.allocation.curves import measure_curves
from sparselayers.pruning.methods import METHODS, Job

RULE = {"sparsity": 0.7, "distribution": "sensitivity"}


class Branches(nn.Module):
    """Two layers with equal weights and inputs. Only what follows them tells which matters."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.loud = nn.Linear(32, 32, bias=False)
        self.quiet, self.norm = copy.deepcopy(self.loud), nn.BatchNorm1d(32)

    def forward(self, x):
        return self.norm(self.loud(x) + 0.1 * self.quiet(x).flip(1))


class Classifier(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, attention_mask=None):
        return {"logits": self.body(x)}


def chain(depth=3, width=32):
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh())))


def inputs(count=4, shape=(64, 32), seed=0):
    return list(torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed)))


def counts_of(model):
    return {slot.label(path): slot.pattern.nnz for path, slot in sparse_slots(model)}


def error_of(model, dense, x):
    with torch.no_grad():
        output, wanted = model.eval()(x), dense.eval()(x)
    if isinstance(output, dict):
        pair = (each["logits"].log_softmax(-1) for each in (output, wanted))
        return float(F.kl_div(*pair, log_target=True, reduction="batchmean"))
    return float((output - wanted).square().mean() / wanted.square().mean())


def curves_of(model, method, batches):
    def scores(job):
        entries = entries_of(job.slot)
        return replace(entries, values=entries.values.abs())

    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    jobs = [Job(n, Slot(m), METHODS[method], m.weight.numel() // 20) for n, m in layers.items()]
    curves = measure_curves(model, jobs, batches, scores, "are left out")
    return {job.name: curves[job.slot] for job in jobs}


def pooled_convolutions():
    torch.manual_seed(0)
    body = (nn.Conv2d(8, 48, 3), nn.ReLU(), nn.Conv2d(48, 48, 3), nn.ReLU())
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 64))


@pytest.mark.parametrize(
    ("make", "shape", "method"),
    [
        (lambda: chain(width=96), (64, 96), "magnitude"),
        (lambda: chain(width=96), (256, 96), "sparsegpt"),
        (lambda: Classifier(chain(width=96)), (64, 96), "wanda"),
        (lambda: chain(depth=2, width=384), (128, 384), "admm"),  # too wide to try all rows
        (lambda: Classifier(pooled_convolutions()), (4, 8, 8, 8), "magnitude"),
    ],
)
@pytest.mark.sweep
def test_a_curve_predicts_the_output_error_of_pruning_that_layer_alone(make, shape, method):
    dense, batches = make(), inputs(16, shape)
    held_out = torch.cat(inputs(8, shape, seed=1))
    for name, curve in curves_of(dense, method, batches).items():
        for sparsity in (0.4, 0.7):
            model = copy.deepcopy(dense)
            rule = {"targets": name, "sparsity": sparsity, "method": method}
            sl.sparsify(model, rule, calibration=batches)
            predicted = curve.error_at(curve.present * (1 - sparsity))
            assert 1 / 1.6 < predicted / error_of(model, dense, held_out) < 1.6, (name, sparsity)


def test_many_batches_cost_no_more_than_64():
    model, calls = chain(depth=1), []
    model.register_forward_hook(lambda *_: calls.append(1))
    few, many = (curves_of(model, "magnitude", inputs(count))["0"] for count in (64, 200))
    assert len(calls) == 2 * 64
    np.testing.assert_allclose(many.errors, few.errors, rtol=0.15)


def test_padding_counts_for_nothing():
    model, mask = Classifier(chain()), torch.tensor([[1, 1, 1, 0, 0]] * 6)
    (x,) = inputs(1, (6, 5, 32))
    other = torch.where(mask[..., None] == 1, x, 50 * x.flip(0))
    first, second = (
        curves_of(model, "magnitude", [{"x": each, "attention_mask": mask}]) for each in (x, other)
    )
    for name, curve in first.items():
        np.testing.assert_allclose(curve.errors, second[name].errors, rtol=1e-5)


def squares(weight):
    return weight.values.square()


@pytest.mark.parametrize("structure", ["unstructured", "2x4"])
@pytest.mark.parametrize("method", ["magnitude", "random", "wanda", "sparsegpt", "admm", squares])
@pytest.mark.sweep("magnitude-unstructured", "admm-2x4")
def test_it_meets_the_total_with_less_error_than_uniform(method, structure):
    dense, models = Branches(), {}
    for distribution in ("uniform", "sensitivity"):
        models[distribution] = model = copy.deepcopy(dense)
        rule = {"method": method, "structure": structure, "distribution": distribution}
        sl.sparsify(model, {"sparsity": 0.5, **rule}, calibration=inputs())
    counts, (x,) = counts_of(model), inputs(1, seed=1)
    assert counts["loud"] + counts["quiet"] == 1024
    assert counts["loud"] > 2 * counts["quiet"]
    assert error_of(model, dense, x) < 0.7 * error_of(models["uniform"], dense, x)
    if structure == "2x4":
        blocks = kind_samples.mask_of(model.quiet.pattern).view(16, 2, 8, 4).sum((1, 3))
        assert set(blocks.unique().tolist()) == {0, 8}


class Stepped(Branches):
    """Rounding has no slope, so the gradients make `quiet` seem to matter next to nothing."""

    def forward(self, x):
        quiet = self.quiet(x).flip(1)
        return self.loud(x) + (8 * quiet).round() / 8 + 0.01 * quiet


@pytest.mark.parametrize("method", ["magnitude", "admm"])
def test_it_is_uniform_where_the_estimate_would_lose_to_that(method):
    models = {"uniform": Stepped(), "sensitivity": Stepped()}
    curves = curves_of(models["sensitivity"], method, inputs())
    assert curves["quiet"].errors[-1] < 0.01 * curves["loud"].errors[-1]
    for distribution, model in models.items():
        rule = {"sparsity": 0.5, "method": method, "distribution": distribution}
        sl.sparsify(model, rule, calibration=inputs())
    torch.testing.assert_close(*(each.state_dict() for each in models.values()), rtol=0, atol=0)


def test_the_scale_of_a_weight_does_not_count_if_the_output_does_not_see_it():
    plain, scaled = (nn.Sequential(nn.Linear(32, 32, False), nn.Linear(32, 32)) for _ in range(2))
    scaled.load_state_dict(plain.state_dict())
    scaled[0].weight.data *= 64
    scaled[1].weight.data /= 64
    for model in (plain, scaled):
        sl.sparsify(model, RULE, calibration=inputs())
    assert counts_of(plain) == counts_of(scaled)


@pytest.mark.parametrize("method", ["magnitude", "admm"])
@pytest.mark.parametrize("name", kind_samples.SAMPLES)
@pytest.mark.sweep("linear-admm", "experts-magnitude")
def test_every_kind_dense_and_then_sparse(name, method):
    model, batches = kind_samples.sample(name), [kind_samples.batch(seed) for seed in range(4)]
    for sparsity in (0.5, 0.75):
        rule = {**RULE, **kind_samples.EVERYTHING, "sparsity": sparsity, "method": method}
        report = sl.sparsify(model, rule, calibration=batches)
        assert report.nnz == round(report.numel * (1 - sparsity))


def test_a_table_and_a_weight_with_a_mask_are_measured_too():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 32, sparse=True), nn.Linear(32, 32))
    prune.l1_unstructured(model[1], "weight", 0.6)
    rule = {**RULE, "types": ["Embedding", "Linear"]}
    report = sl.sparsify(model, rule, calibration=[torch.arange(50)])
    assert report.nnz == round(0.3 * (50 * 32 + 32 * 32))
    assert model[1].nnz < 0.4 * 32 * 32


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_measuring_leaves_no_trace(mode):
    model, calls = Branches(), []
    model.quiet.weight.requires_grad_(False)
    model.loud.weight.register_hook(calls.append)
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    batches, random_state = inputs(), torch.get_rng_state()
    with mode():
        curves = curves_of(model, "sparsegpt", batches)
    assert curves["loud"].errors[0] > 50 * curves["quiet"].errors[0] > 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(
        a is b and a.grad is None for a, b in zip(parameters, model.parameters(), strict=True)
    )
    assert (calls, model.training, model.quiet.weight.requires_grad) == ([], True, False)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model = Branches()
    found, wanted = (curves_of(each, "magnitude", inputs()) for each in (model, Branches()))
    np.testing.assert_array_equal(found["quiet"].errors, wanted["quiet"].errors)
    assert model.norm.running_var.is_inference()


def train(model, optimizer, pruner, steps):
    for step in steps:
        optimizer.zero_grad()
        model(inputs(1, seed=10 + step)[0]).square().mean().backward()
        optimizer.step()
        pruner.step()


@pytest.mark.parametrize(
    "more",
    [
        {},
        *({"method": each} for each in ("wanda", "random", "movement")),
        {"regrow": {"every": 2, "end": 8}},
    ],
)
@pytest.mark.sweep("more2")
def test_a_schedule_resumes_exactly(more):
    def start():
        model = chain()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        rule = {**RULE, "schedule": {"end": 8, "every": 2}, **more}
        return model, optimizer, sl.Pruner(model, rule, optimizer, calibration=inputs())

    whole, resumed = start(), start()
    train(*whole, range(3))
    for part, state in zip(resumed, [copy.deepcopy(p.state_dict()) for p in whole], strict=True):
        part.load_state_dict(state)
    for run in (whole, resumed):
        train(*run, range(3, 9))
    torch.testing.assert_close(whole[0].state_dict(), resumed[0].state_dict(), rtol=0, atol=0)
    assert sum(counts := counts_of(whole[0]).values()) == round(0.3 * 3 * 1024)
    assert len(set(counts)) > 1


def test_rigl_does_not_take_the_measuring_for_training():
    model = chain()
    rule = {**RULE, "schedule": {"end": 1}, "regrow": {"every": 1, "end": 4}}
    pruner = sl.Pruner(model, rule, None, calibration=inputs())
    with pytest.warns(UserWarning, match="RigL saw no backward pass"):
        pruner.step()


@pytest.mark.parametrize("method", ["magnitude", "sparsegpt"])
@pytest.mark.sweep
def test_the_cost_grows_with_the_layers_and_no_faster(method):
    def products(depth):
        model, calls = chain(depth, 8), []
        for activation in model[1::2]:
            activation.register_forward_hook(lambda *_: calls.append(1))
        pairs = [[str(4 * pair), str(4 * pair + 2)] for pair in range(depth // 2)]
        rules = [{**RULE, "method": method, "targets": pair} for pair in pairs]
        sl.sparsify(model, {"prune": rules}, calibration=inputs(shape=(16, 8)))
        return len(calls)

    assert products(32) < 5 * products(8)


def test_a_layer_that_the_batches_miss_gets_the_rule_s_sparsity():
    model = Branches()
    model.spare = nn.Linear(10, 10)
    with pytest.warns(UserWarning, match="does not change with 'spare', so such layers get"):
        report = sl.sparsify(model, RULE, calibration=inputs())
    assert (model.spare.nnz, report.nnz) == (30, round(0.3 * 2148))


class Ending(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(32, 32), function

    def forward(self, x):
        return self.function(self.layer(x))


@pytest.mark.parametrize(
    ("function", "batches", "message"),
    [
        (torch.tanh, None, "`distribution: sensitivity` needs sample inputs"),
        (torch.tanh, [*inputs(1), torch.ones(2, 5)], r"batch 1 fails as model\(float32\[2, 5\]\)"),
        (torch.tanh, [*inputs(1), torch.full((2, 32), math.nan)], "batch 1 .* NaN"),
        (torch.argmax, inputs(), "floating-point tensors"),
        (torch.detach, inputs(), "no gradient for 'layer'"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_any_change(function, batches, message):
    model = Ending(function)
    with pytest.raises(ValueError, match=message):
        sl.sparsify(model, RULE, calibration=batches)
    if function is not torch.detach:
        with pytest.raises(ValueError, match=message):
            sl.Pruner(model, {**RULE, "schedule": {"end": 900}}, None, calibration=batches)
    assert type(model.layer) is nn.Linear
    assert model.layer.weight.requires_grad


@pytest.mark.parametrize("seed", range(20))
def test_the_allocation_against_trying_everything(seed):
    random = np.random.default_rng(seed)
    layers = [Options(random.integers(20, size=5) * 1.0, random.random(5)) for _ in range(4)]

    def totals(picks):
        return np.sum(
            [(own.costs[at], own.errors[at]) for own, at in zip(layers, picks, strict=True)], 0
        )

    everything = np.array([totals(picks) for picks in itertools.product(range(5), repeat=4)])
    budget = random.uniform(everything[:, 0].min(), everything[:, 0].mean())
    cost, error = totals(cheapest(layers, budget))
    assert cost <= budget
    # Only its last step, in one layer, may be more than was needed.
    step = max(np.ptp(layer.costs) for layer in layers)
    assert error <= everything[everything[:, 0] <= budget - step, 1].min(initial=math.inf) + 1e-9
    assert totals(cheapest(layers, -1))[0] == everything[:, 0].min()
