"""Which modules a recipe takes, which it skips, and what it refuses."""

from collections import OrderedDict

import pytest
import torch
from pruning.models import assert_unchanged, mlp, snapshot
from torch import nn
from torch.nn.utils import parametrizations

import sparselayers as sl


def network():
    def block():
        return nn.Sequential(OrderedDict(up=nn.Linear(8, 20), act=nn.ReLU(), down=nn.Linear(20, 8)))

    body = nn.Sequential(block(), block())
    parts = OrderedDict(embed=nn.Embedding(10, 8), body=body, head=nn.Linear(8, 10))
    return nn.Sequential(parts)


BODY = ["body.0.up", "body.0.down", "body.1.up", "body.1.down"]


@pytest.mark.parametrize(
    ("rule", "names"),
    [
        ({}, [*BODY, "head"]),
        ({"targets": "*.up"}, BODY[::2]),
        ({"targets": r"re:body\.1\..*"}, BODY[2:]),
        ({"targets": "body.[0].*", "ignore": "*down"}, BODY[:1]),
        ({"ignore": ["head", "embed"]}, BODY),
        ({"targets": ["embed", "head"]}, ["embed", "head"]),
        ({"targets": "*e*d"}, ["head"]),
        ({"types": "Embedding"}, ["embed"]),
        ({"types": ["Embedding", "Linear"], "ignore": "body.*"}, ["embed", "head"]),
    ],
    ids=str,
)
def test_a_rule_takes(rule, names):
    report = sl.sparsify(network(), {"sparsity": 0.5, **rule})
    assert list(report.layers) == names
    covers_the_table = rule in ({}, {"targets": "*e*d"})
    assert list(report.skipped) == ["embed"] * covers_the_table


def test_a_target_that_finds_only_other_types_raises_or_beside_others_warns():
    idle, message = {"targets": "emb*", "sparsity": 0.5}, r"add `types: \[Embedding\]`"
    with pytest.raises(sl.RecipeError, match=message):
        sl.sparsify(network(), idle)
    with pytest.warns(match=message):
        assert len(sl.sparsify(network(), {"prune": [0.5, idle]}).layers) == 5


def test_the_last_rule_wins_and_ignore_acts_within_its_own():
    rules = [{"sparsity": 0.9}, {"targets": "body.*", "ignore": "*.down", "sparsity": 0.5}]
    report = sl.sparsify(network(), {"prune": rules})
    assert [layer.sparsity for layer in report.layers.values()] == [0.5, 0.9, 0.5, 0.9, 0.9]


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda net: torch.compile(net, backend="eager")])
def test_names_leave_out_the_prefix_of_a_wrapper(wrap):
    model = wrap(network())
    assert list(sl.sparsify(model, {"targets": "head", "sparsity": 0.5}).layers) == ["head"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"targets": "body.*.dwon"}, r"target 'body.\*.dwon' matches no module. Closest: 'body"),
        ({"targets": "up"}, r"write '\*.up'"),
        ({"targets": "head.weight"}, "Name the module, not its weight"),
        ({"targets": "body"}, r"only Sequential. For the layers inside, write 'body.\*'"),
        ({"targets": "*.act"}, "only ReLU"),
        ({"ignore": "haed"}, "ignore entry 'haed' matches no module. Closest: 'head'"),
        ({"ignore": "body"}, "For the layers inside"),
        ({"targets": "head", "method": "wanda"}, "needs sample inputs"),
        ({"targets": "embed", "method": "wanda"}, "prunes only layers that have an input"),
        ({"targets": "embed", "regrow": {"end": 100}}, "rigl regrows only other layers"),
        ({"sparsty": 0.5}, "unknown key"),
    ],
    ids=str,
)
@pytest.mark.parametrize("prune", [sl.sparsify, lambda *given: sl.Pruner(*given, None)])
def test_a_bad_rule_is_refused_before_the_model_is_touched(prune, rule, message):
    model = network()
    before = snapshot(model)
    with pytest.raises(sl.RecipeError, match=message):
        prune(model, {"prune": [{"sparsity": 0.5}, {"sparsity": 0.9, **rule}]})
    assert_unchanged(model, before)


def test_an_error_names_the_line_of_the_target(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("prune:\n  - sparsity: 0.9\n    targets:\n      - head\n      - tail\n")
    with pytest.raises(sl.RecipeError, match=r"recipe.yaml:5: target 'tail'"):
        sl.sparsify(network(), path)


@pytest.mark.parametrize("schedule", [None, {"start": 5, "end": 10}])
def test_bad_calibration_is_refused_before_the_model_is_touched(schedule):
    model = mlp()
    before = snapshot(model)
    late = {"targets": "4", "sparsity": 0.5, "method": "sparsegpt", "schedule": schedule}
    with pytest.raises(ValueError, match="batch 0"):
        sl.Pruner(model, {"prune": [0.5, late]}, None, calibration=[torch.randn(3, 5)])
    assert_unchanged(model, before)


def test_an_optimizer_that_cannot_follow_is_refused_before_the_model_is_touched():
    model = mlp()
    before = snapshot(model)
    with pytest.raises(TypeError, match="Muon"):
        sl.sparsify(model, 0.5, optimizer=torch.optim.Muon([model[4].weight]))
    assert_unchanged(model, before)


def test_weights_without_data_are_refused_before_the_model_is_touched():
    model = mlp()
    model[4].to("meta")
    with pytest.raises(ValueError, match="'4' are on device meta"):
        sl.sparsify(model, 0.5)
    assert type(model[0]) is nn.Linear


def test_swapped_arguments_are_named():
    model = mlp()
    with pytest.raises(TypeError, match=r"torch.nn.Module, got float"):
        sl.sparsify(0.9, model)
    with pytest.raises(TypeError, match="a torch optimizer, got float"):
        sl.Pruner(model, torch.optim.SGD(model.parameters()), 0.9)


class Doubling(nn.Linear):
    def forward(self, input):
        return input @ (2 * self.weight).T


class WithHelper(nn.Linear):
    def merge(self):
        pass


def with_attribute(name):
    layer = nn.Linear(8, 8)
    setattr(layer, name, torch.relu)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(8, 8), "Doubling has its own forward"),
        (lambda: WithHelper(8, 8), "WithHelper has its own merge"),
        (lambda: with_attribute("forward"), "forward has been replaced"),
        (lambda: with_attribute("values"), "attribute 'values'"),
        (lambda: parametrizations.weight_norm(nn.Linear(8, 8)), "parametrization"),
        (lambda: nn.utils.spectral_norm(nn.Linear(8, 8)), "a hook"),
        (lambda: nn.LazyLinear(8), "lazy"),
        (lambda: nn.Linear(8, 8, dtype=torch.complex64), "complex64"),
        (lambda: nn.Linear(6, 8), "2:4 needs a multiple of 4 inputs, and it has 6"),
        (lambda: nn.Conv2d(4, 4, 1), "at most four inputs"),
        (lambda: nn.RNNCell(4, 4), "RNNCell"),
        (lambda: torch.jit.trace(nn.Linear(8, 8), torch.ones(8)), "TorchScript"),
        (lambda: nn.Embedding(8, 8, max_norm=1), "max_norm"),
        (lambda: nn.EmbeddingBag(8, 8, mode="max"), "'max'"),
    ],
)
def test_what_cannot_be_converted_safely_is_skipped_and_reported(make, reason):
    model = nn.ModuleDict({"odd": make(), "plain": nn.Linear(8, 8)})
    kind = type(model["odd"])
    targets = ["*", "odd"] if "Embedding" in kind.__name__ else ["*"]
    report = sl.sparsify(model, {"structure": "2:4", "targets": targets})
    assert (list(report.layers), list(report.skipped)) == (["plain"], ["odd"])
    assert reason in report.skipped["odd"]
    assert type(model["odd"]) is kind
    assert not sl.sparsify(nn.ModuleList([make()])).layers


def test_a_layer_is_no_longer_reported_once_it_is_converted():
    layer = nn.Linear(6, 8)
    assert "4x4 blocks" in sl.sparsify(layer, {"structure": "4x4", "sparsity": 0.5}).skipped[""]
    assert sl.sparsify(layer, 0.5).skipped == {}


def test_a_densified_model_reports_nothing():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(4, 4))
    assert sl.sparsify(model, 0.5).skipped
    report = sl.summary(sl.densify(model))
    assert (report.layers, report.skipped) == ({}, {})


def test_two_parameters_in_the_same_memory_stay_tied():
    model = network()
    model.head.weight = nn.Parameter(model.embed.weight.data)
    report = sl.sparsify(model, {"sparsity": 0.5, "types": ["Linear", "Embedding"]})
    assert report.skipped == {
        "embed": "its weight is tied to head.weight",
        "head": "its weight is tied to embed.weight",
    }
    assert model.head.weight.data_ptr() == model.embed.weight.data_ptr()


def test_weights_that_lie_side_by_side_in_one_storage_are_not_tied():
    model = mlp()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    before = flat.clone()
    assert len(sl.sparsify(model, 0.5).layers) == 3
    assert torch.equal(flat, before)
