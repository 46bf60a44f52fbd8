"""What `types` takes, and a report that accounts for the whole model."""

import pytest
import torch
from torch import nn

import sparselayers as sl


def network():
    body = nn.Sequential(*(nn.Conv2d(16, 16, 3, bias=False) for _ in range(3)))
    parts = {
        "stem": nn.Conv2d(3, 16, 3, bias=False),
        "body": body,
        "depthwise": nn.Conv2d(16, 16, 3, groups=16, bias=False),
        "up": nn.Bilinear(8, 8, 2, bias=False),
        "table": nn.Embedding(10, 16),
        "fc[b]": nn.Linear(16, 10),
    }
    model = nn.ModuleDict(parts)
    model.token = nn.Parameter(torch.ones(1, 1, 16))
    return model


BODY = ["body.0", "body.1", "body.2"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rules", "names"),
    [
        ([{}], [*BODY, "fc[b]"]),
        ([{"types": "Linear", "targets": ["table", "fc*"]}], ["table", "fc[b]"]),
        ([{"types": "all"}], [*BODY, "fc[b]"]),
        ([{"types": "Conv"}], ["stem", *BODY, "depthwise"]),
        ([{"types": "Linear"}], ["fc[b]"]),
        ([{"types": "all", "targets": ["stem", "body.*"]}], ["stem", *BODY]),
        ([{"types": ["all", "Embedding"], "ignore": "body.*"}], ["table", "fc[b]"]),
        ([{"targets": "body.1"}], ["body.1"]),
        ([{"types": "Conv", "targets": "body.*"}, {"types": "Linear"}], [*BODY, "fc[b]"]),
    ],
    ids=str,
)
def test_types_take(rules, names):
    model = network()
    report = sl.sparsify(model, {"prune": [{"sparsity": 0.5, **rule} for rule in rules]})
    assert list(report.layers) == names
    assert not report.skipped.keys() & names
    matrices = [name for name, each in model.named_parameters() if each.dim() > 1]
    assert [weight.name for weight in report.dense] == matrices


def test_it_leads_with_the_whole_model_and_groups_the_reasons():
    model = network()
    report = sl.sparsify(model, {"types": "all", "sparsity": 0.75})
    assert report == sl.summary(model)
    assert (report.dense_parameters, report.parameters) == (7962, 7962 - 5304)
    assert report.removed == pytest.approx(5304 / 7962)
    assert report.dense_bytes == 4 * 7962
    assert report.bytes == sum(each.nbytes for each in model.state_dict().values())
    lines = str(report).splitlines()
    assert lines[0] == "Removed 66.6% of the model: 7,962 -> 2,658 parameters, 31.8 kB -> 18.0 kB."
    assert lines[6:] == [
        "fc[b]         | SparseLinear |         10 x 16 |    40 |    75.0%",
        "sparse layers |              |                 | 1,768 |    75.0%",
        "Left dense: stem.weight and 1 more (7.2% of the model): `all` spares convolutions with "
        "at most four inputs to a group.",
        "Left dense: table.weight (2.0% of the model): `all` leaves out lookup tables.",
        "Left dense: up.weight (1.6% of the model): Bilinear is not a kind of layer that "
        "can be pruned.",
        "Left dense: token (0.2% of the model): no kind of layer takes the parameters that "
        "ModuleDict holds itself.",
    ]
    assert str(sl.summary(network())).startswith("No sparse layers.")


def test_ignoring_attention_spares_its_projection_too():
    rule = {"types": "all", "sparsity": 0.5, "ignore": "self_attn"}
    report = sl.sparsify(nn.TransformerEncoderLayer(8, 2, 8), rule)
    assert list(report.layers) == ["linear1", "linear2"]


def test_a_sparsity_of_zero_adopts_the_zeros_of_every_kind():
    model = nn.ModuleList([nn.Conv1d(8, 8, 3), nn.GRU(8, 8)])
    pruned = sl.sparsify(model, {"types": "all", "sparsity": 0.75}).layers
    assert sl.sparsify(sl.densify(model), 0).layers == pruned


def test_a_class_in_types_is_answered_with_its_kind():
    with pytest.raises(sl.RecipeError, match="LSTM is one of the layers that `Recurrent` takes"):
        sl.sparsify(nn.LSTM(4, 4), {"types": "LSTM", "sparsity": 0.5})
