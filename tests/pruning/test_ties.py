"""A table and its head are one sparse weight."""

import copy
import pickle

import pytest
import torch
import transformers
from common import step
from kind_samples import masked
from torch import nn
from torch.testing import assert_close

import sparselayers as sl

IDS = torch.tensor([[1, 5, 5, 9], [0, 3, 7, 11]])
TABLES = {"types": "Embedding", "sparsity": 0.75}


def tied(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(12, 8), nn.Tanh(), nn.Linear(8, 12)).double()
    model[2].weight = model[0].weight
    return model


def assert_one_weight(model):
    assert model[0].values is model[2].values
    assert model[0].pattern is model[2].pattern


@pytest.mark.parametrize("rule", [TABLES, {"targets": "0"}, {"types": ["all", "Embedding"]}])
def test_a_rule_that_takes_the_table_prunes_both_and_they_train_as_one(rule):
    model = tied()
    report = sl.sparsify(model, {"sparsity": 0.75, **rule})
    assert (report.nnz, report.parameters, report.removed) == (24, 36, pytest.approx(72 / 108))
    assert (report.layers["0"].tied, report.skipped, report.dense) == (("2",), {}, ())
    twin = masked(tied(), model)
    for each in (model, twin):
        optimizer = torch.optim.Adam(each.parameters(), 0.1)
        step(each, optimizer, IDS), step(each, optimizer, IDS)
    assert_one_weight(model)
    sl.densify(model)
    assert model[0].weight is model[2].weight
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "rule", [{}, {"types": "all"}, {"targets": "2"}, {**TABLES, "ignore": "2"}]
)
def test_other_rules_leave_them_alone(rule):
    report = sl.sparsify(tied(), {"sparsity": 0.5, **rule})
    assert not report.layers
    assert any("tied to" in reason for reason in report.skipped.values())


@pytest.mark.parametrize(
    "rule",
    [
        {"schedule": {"end": 3}},
        {"regrow": {"method": "set", "every": 1, "end": 3}},
        {"method": "wanda", "schedule": {"end": 3}},
    ],
    ids=str,
)
def test_they_stay_tied_through_updates_copies_and_files(rule, tmp_path):
    model = tied()
    optimizer = torch.optim.Adam(model.parameters())
    pruner = sl.Pruner(model, {**TABLES, **rule}, optimizer, calibration=[IDS])
    for _ in range(3):
        step(model, optimizer, IDS), pruner.step()
    sl.save(model, tmp_path / "model")
    other = tied(1)
    sl.sparsify(other, {**TABLES, "sparsity": 0.3})
    other.load_state_dict(model.state_dict())
    with torch.device("meta"):
        hollow = tied()
    loaded = [sl.load(each, tmp_path / "model") for each in (tied(2), hollow)]
    for each in (model, other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), *loaded):
        assert_one_weight(each)
        assert each[0].nnz == 24
        assert torch.equal(each(IDS), model(IDS))


def test_a_file_with_two_weights_does_not_fit_a_model_with_one(tmp_path):
    untied, model = tied(), tied()
    untied[2] = nn.Linear(8, 12).double()
    sl.sparsify(untied, {"types": ["Linear", "Embedding"], "sparsity": 0.5})
    sl.save(untied, tmp_path / "model")
    with pytest.raises(sl.CheckpointError, match="one tensor in the model"):
        sl.load(model, tmp_path / "model")
    assert type(model[0]) is nn.Embedding


@pytest.mark.parametrize("kind", ["Linear", "Conv"])
def test_rigl_sums_the_gradients_of_tied_layers(kind):
    layers = nn.Linear(8, 8), nn.Linear(8, 8)
    if kind == "Conv":
        layers = nn.Conv1d(8, 8, 3, padding=1), nn.Conv1d(8, 8, 3, stride=2, dilation=2)
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1]).double()
    model[2].weight = model[0].weight
    assert not sl.sparsify(copy.deepcopy(model), {"targets": "0", "sparsity": 0.5}).layers
    regrow = {"every": 1, "end": 10**9, "fraction": 0.25}
    pruner = sl.Pruner(model, {"types": "all", "sparsity": 0.75, "regrow": regrow}, None)
    twin, input = sl.densify(copy.deepcopy(model)), torch.randn(5, 8, 8).double()
    for each in (model, twin):
        each(input).sin().sum().backward()
    pruner.step()
    weight, moved = twin[0].weight, model[0].nnz // 4
    kept = weight.abs() >= weight.abs().flatten().topk(3 * moved).values[-1]
    grown = (weight.grad.abs() * ~kept).flatten().topk(moved).indices
    expected = kept.flatten().index_fill(0, grown, True).nonzero()[:, 0]
    assert model[2].col_indices.tolist() == (expected % weight[0].numel()).tolist()


def test_a_language_model_keeps_its_tie_in_a_folder(tmp_path):
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=12)
    dense = transformers.GPT2LMHeadModel(config).eval()
    model = copy.deepcopy(dense)
    sl.sparsify(model, {"types": ["all", "Embedding"], "sparsity": 0.5})
    model.tie_weights()
    assert_close(model(IDS).logits, masked(dense, model)(IDS).logits)
    model.save_pretrained(tmp_path)
    loaded = sl.hf.from_pretrained(tmp_path)
    assert loaded.lm_head.values is loaded.transformer.wte.values
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    sl.densify(loaded).save_pretrained(tmp_path / "dense")
    again = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "dense")
    assert_close(again(IDS).logits, model(IDS).logits)


def test_a_rule_for_the_head_alone_is_told_that_the_tables_rule_decides():
    rules = [{"targets": "0", "sparsity": 0.5}, {"targets": "2", "sparsity": 0.9}]
    with pytest.warns(UserWarning, match="does nothing: its weights are tied"):
        assert sl.sparsify(tied(), {"prune": rules}).sparsity == 0.5
