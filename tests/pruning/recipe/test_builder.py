import pytest
import torch
from torch import nn

from sparselayers import nn as sparse_nn
from sparselayers.core.errors import RecipeError
from sparselayers.recipe.builder import build


def test_build_matches_the_model_written_by_hand(load):
    recipe = load(
        "model:\n"
        "  - {type: SparseLinear, in_features: 20, out_features: 10, sparsity: 90%}\n"
        "  - ReLU\n"
        "  - {type: Linear, in_features: 10, out_features: 3, bias: no}\n"
        "prune: 0.99\n"
    )
    torch.manual_seed(0)
    model = build(recipe)
    torch.manual_seed(0)
    expected = nn.Sequential(
        sparse_nn.SparseLinear(20, 10, sparsity=0.9), nn.ReLU(), nn.Linear(10, 3, bias=False)
    )
    assert [type(layer) for layer in model] == [type(layer) for layer in expected]
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert model[0].nnz == 20


@pytest.mark.parametrize("layer", ["Linear", "SparseLinear"])
@pytest.mark.parametrize("dtype", ["bfloat16", "torch.bfloat16", "BF16", torch.bfloat16])
def test_dtypes(layer, dtype):
    model = build({"model": {"type": layer, "in_features": 8, "out_features": 8, "dtype": dtype}})
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("Dropout, p: 25%", nn.Dropout(0.25)),
        ("Flatten, start_dim: -2", nn.Flatten(-2)),
        ("GELU, approximate: tanh", nn.GELU("tanh")),
        ("LayerNorm, normalized_shape: [2, 3], eps: '1e-3'", nn.LayerNorm((2, 3), 1e-3)),
        ("Linear, in_features: 1e1, out_features: 2, bias: 'false'", nn.Linear(10, 2, False)),
        ("MaxPool2d, kernel_size: '(3, 2)', stride: None", nn.MaxPool2d((3, 2))),
        ("BatchNorm1d, num_features: 2, momentum: null", nn.BatchNorm1d(2, momentum=None)),
        ("LSTM, input_size: 2, hidden_size: 3, num_layers: 2", nn.LSTM(2, 3, 2)),
        ("RNN, input_size: 2, hidden_size: 3, nonlinearity: relu", nn.RNN(2, 3, 1, "relu")),
    ],
)
def test_arguments_reach_the_constructor(load, entry, expected):
    (layer,) = build(load(f"model: [{{type: {entry}}}]"))
    assert repr(layer) == repr(expected)


@pytest.mark.parametrize(
    ("entry", "line", "message"),
    [
        ("SparseLiner", 3, "Did you mean 'SparseLinear'"),
        ("relu", 3, "Did you mean 'ReLU'"),
        ("torch.nn.ReLU", 3, "Did you mean 'ReLU'"),
        ("os.system", 3, "unknown layer type"),
        ("Parameter", 3, "unknown layer type"),
        ("ModuleList", 3, "unknown layer type"),
        ("Linear; in_feature: 2", 4, "no argument 'in_feature'. Did you mean 'in_features'"),
        ("Identity; size: 2", 4, "no argument 'size'"),
        ("LSTM; hiden_size: 2", 4, "Did you mean 'hidden_size'"),
        ("Linear; in_features: 2", 3, "needs out_features"),
        ("Linear; in_features: 2.5", 4, "whole number"),
        ("Linear; in_features:", 4, "has no value"),
        ("Linear; bias: maybe", 4, "true or false"),
        ("Linear; dtype: bfloat", 4, "Did you mean 'bfloat16'"),
        ("LayerNorm; eps: 0,001", 4, "expected no text"),
        ("SparseLinear; sparsity: 90", 4, "Write 0.9"),
        ("Linear; in_features: -1; out_features: 2", 3, "cannot build Linear: .*negative"),
        ("MultiheadAttention; embed_dim: 5; num_heads: 2", 3, "divisible"),
    ],
)
def test_errors_name_the_line(load, entry, line, message):
    text = "model:\n  - ReLU\n  - type: " + entry.replace("; ", "\n    ")
    with pytest.raises(RecipeError, match=f"^recipe.yaml:{line}: .*{message}"):
        build(load(text))


def test_a_recipe_without_a_model_cannot_be_built(load):
    with pytest.raises(RecipeError, match=r"^recipe.yaml: there is no `model:`"):
        build(load("sparsity: 0.9"))
