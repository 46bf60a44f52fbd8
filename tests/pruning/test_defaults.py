"""What a recipe does where it says nothing, and what one of version 1 does."""

import copy
import pickle

import pytest
import torch
import transformers
from kind_samples import SAMPLES, sample
from pruning.models import mask_of, mlp
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.pruning.methods import auto
from sparselayers.recipe import as_recipe


def cnn():
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32, 4))


def distilbert():
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, hidden_dim=8, n_heads=2, n_layers=1)
    return transformers.DistilBertForSequenceClassification(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[32], depths=[1])
    return transformers.ResNetForImageClassification(config)


def t5():
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    model = transformers.T5ForConditionalGeneration(config)
    model.lm_head.weight = nn.Parameter(torch.randn(9, 8))
    return model


@pytest.mark.parametrize("types", [None, "all"])
@pytest.mark.parametrize(
    ("build", "head"),
    [
        (distilbert, ["pre_classifier", "classifier"]),
        (resnet, ["classifier.1"]),
        (t5, ["lm_head"]),
        (lambda: nn.ModuleList([resnet()]), ["0.classifier.1"]),
    ],
)
def test_a_wildcard_spares_the_task_head_and_nothing_else(build, head, types):
    report = sl.sparsify(build(), {"sparsity": 0.75, "types": types})
    assert [name for name, why in report.skipped.items() if "task head" in why] == head
    old = sl.sparsify(build(), {"version": 1, "sparsity": 0.75, "types": "all"})
    assert list(old.layers) == [*report.layers, *head]


@pytest.mark.parametrize(
    "rule",
    [{"targets": ["*", "classifier.1"]}, {"targets": "classifier.*"}, {"spare_head": False}],
    ids=str,
)
def test_the_head_is_pruned_when_it_is_asked_for(rule):
    assert "classifier.1" in sl.sparsify(resnet(), {"sparsity": 0.75, **rule}).layers


def pruned(recipe):
    torch.manual_seed(0)
    model, inputs = mlp(), torch.randn(96, 4).double() @ torch.randn(4, 16).double()
    if "schedule" in recipe:
        sl.Pruner(model, recipe, None, calibration=inputs.split(8)).step()
    else:
        sl.sparsify(model, recipe, calibration=inputs.split(8))
    return model.state_dict()


@pytest.mark.parametrize(
    ("rule", "method"),
    [
        ({}, "admm"),
        ({"structure": "2:4"}, "admm"),
        ({"distribution": "global"}, "admm"),
        ({"schedule": {"end": 1}}, "sparsegpt"),
        ({"version": 1}, "magnitude"),
    ],
    ids=str,
)
def test_with_data_a_rule_without_a_method_takes(rule, method):
    rule = {"sparsity": 0.5, **rule}
    assert_close(pruned(rule), pruned({**rule, "method": method}), rtol=0, atol=0)


def test_a_layer_too_wide_for_a_hessian_takes_wanda(monkeypatch):
    monkeypatch.setattr(auto, "_LARGEST_MATRIX", 100)
    assert_close(pruned({"sparsity": 0.5}), pruned({"sparsity": 0.5, "method": "wanda"}))


def test_with_data_a_table_goes_by_magnitude_and_a_layer_of_zeros_by_chance():
    model = nn.Sequential(nn.Embedding(9, 40), nn.Linear(40, 8))
    nn.init.zeros_(model[1].weight)
    table, rule = copy.deepcopy(model[0]), {"types": ["all", "Embedding"], "sparsity": 0.5}
    with pytest.warns(match="only zeros"):
        sl.sparsify(model, rule, calibration=torch.randint(9, (40, 4)).split(4))
    sl.sparsify(table, rule)
    assert_close(model[0].state_dict(), table.state_dict())
    assert mask_of(model[1]).any(1).all()


def test_a_recipe_says_whether_it_has_a_use_for_data():
    rules = [{}, {"method": "wanda"}, {"method": "magnitude", "reconstruct": {}}]
    assert all(as_recipe({"sparsity": 0.5, **rule}).uses_calibration for rule in rules)
    rules = [{"version": 1}, {"method": "magnitude"}, {"method": "random"}]
    assert not any(as_recipe({"sparsity": 0.5, **rule}).uses_calibration for rule in rules)


@pytest.mark.parametrize("name", [name for name in SAMPLES if "bmm" not in name])
def test_the_pattern_of_every_kind_survives_densify(name):
    model = sample(name)
    types = ["Linear", "Conv", "Attention", "Recurrent", "Experts", "Embedding", "EmbeddingBag"]
    assert sl.sparsify(model, {"types": types, "sparsity": 0.75}).layers
    before = copy.deepcopy(model.state_dict())
    sl.sparsify(sl.densify(model))
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_densified_cnn_keeps_its_zeros_in_training():
    model = cnn()
    sl.sparsify(model, 0.8)
    zeros = sl.densify(model)[2].weight == 0
    sl.sparsify(model)
    model(torch.randn(2, 3, 6, 6)).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert torch.equal(sl.densify(model)[2].weight == 0, zeros)


def test_a_layer_with_too_few_zeros_to_adopt_is_reported():
    model = cnn()
    sl.sparsify(model, {"prune": [0.9, {"targets": "4", "sparsity": 0.3}]})
    assert list(sl.sparsify(sl.densify(model)).skipped) == ["4"]


def tied():
    """Most rows are so small that a ranking of the whole table would empty them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(24, 16), nn.Linear(16, 16), nn.Linear(16, 24))
    model[0].weight.data[4:] *= 0.01
    model[2].weight = model[0].weight
    return model


TABLES = {"types": ["all", "Embedding"], "sparsity": 0.75}
IDS = torch.arange(24).repeat(4, 1)


def test_tied_zeros_are_adopted_as_one_weight():
    model = tied()
    layers = sl.sparsify(model, TABLES).layers
    again = sl.sparsify(sl.densify(model)).layers
    assert again == layers
    assert model[0].values is model[2].values


@pytest.mark.parametrize("method", ["auto", "random", "movement", "wanda", "sparsegpt", "admm"])
@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"structure": "2x2"},
        {"structure": "1:4"},
        {"distribution": "global"},
        {"distribution": "global", "structure": "1x4"},
        {"distribution": "erk"},
        {"distribution": "sensitivity"},
        {"regrow": {"method": "set", "fraction": 1, "every": 1, "end": 3}},
    ],
    ids=str,
)
def test_a_table_keeps_a_weight_in_each_row(rule, method):
    model = tied()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    rule = {**TABLES, **rule, "method": method, "schedule": {"initial": 0.5, "end": 2}}
    calibration = IDS.split(1) if as_recipe(rule).uses_calibration else None
    pruner = sl.Pruner(model, rule, optimizer, calibration=calibration)
    for _ in range(3):
        optimizer.zero_grad()
        model(IDS).square().mean().backward()
        optimizer.step(), pruner.step()
        assert mask_of(model[0]).any(1).all()
    assert sl.summary(model).sparsity == 0.75
    if rule.get("structure") == "2x2":
        assert set(mask_of(model[0]).view(12, 2, 8, 2).sum((1, 3)).flatten().tolist()) == {0, 4}


@pytest.mark.parametrize("stock", [nn.Embedding, nn.EmbeddingBag])
def test_beside_each_rows_largest_weight_a_table_keeps_the_largest(stock):
    table = stock(24, 16, _weight=tied()[0].weight.detach())
    sizes = table.weight.detach().abs()
    sizes[torch.arange(24), sizes.argmax(1)] += 100
    expected = sizes >= sizes.flatten().topk(96).values[-1]
    layer = getattr(sl, f"Sparse{stock.__name__}").from_dense(table, 0.75)
    sl.sparsify(table, {"types": stock.__name__, "sparsity": 0.75})
    assert torch.equal(mask_of(table), expected)
    assert torch.equal(mask_of(layer), expected)


@pytest.mark.parametrize("distribution", ["uniform", "global", "erk"])
def test_a_table_stops_at_one_weight_in_each_row(distribution):
    table = nn.Embedding(24, 8)
    with pytest.warns(match="stops at 87.5%"):
        sl.sparsify(table, {**TABLES, "sparsity": 0.95, "distribution": distribution})
    assert mask_of(table).sum(1).tolist() == [1] * 24
    assert mask_of(sl.SparseEmbedding(24, 8, sparsity=0.95)).sum(1).tolist() == [1] * 24


def test_version_1_has_its_own_defaults(tmp_path):
    (tmp_path / "old.yaml").write_text("version: 1\nsparsity: 75%\n")
    stated = {"types": "Linear", "method": "magnitude", "spare_head": False, "keep_rows": False}
    recipe = as_recipe({"sparsity": 0.75, **stated})
    for old in (tmp_path / "old.yaml", {"version": 1, "prune": 0.75}, sl.Recipe(1, prune=[0.75])):
        assert as_recipe(old) == recipe
    assert as_recipe(recipe.to_dict()) == pickle.loads(pickle.dumps(recipe)) == recipe
    assert pickle.loads(pickle.dumps(as_recipe(0.75))) == as_recipe(0.75)
    assert list(sl.sparsify(cnn(), recipe).layers) == ["4"]
    assert list(sl.sparsify(cnn(), 0.75).layers) == ["2", "4"]
    model = tied()
    sl.sparsify(model, {**TABLES, "version": 1})
    assert not mask_of(model[0]).any(1).all()


@pytest.mark.parametrize(
    ("build", "rule", "calibration"),
    [(cnn, {}, None), (tied, TABLES, None), (mlp, {}, [torch.ones(4, 16).double()])],
)
@pytest.mark.filterwarnings("ignore:.*no use for `calibration`")
def test_a_run_of_the_old_defaults_does_not_resume_under_the_new(build, rule, calibration):
    def begin(**version):
        recipe = {"sparsity": 0.75, **rule, "schedule": {"end": 4}, **version}
        return sl.Pruner(build(), recipe, None, calibration=calibration)

    state = begin(version=1).state_dict() | {"version": 1}
    with pytest.raises(sl.CheckpointError, match="add `version: 1`"):
        begin().load_state_dict(state)
    begin(version=1).load_state_dict(state)
