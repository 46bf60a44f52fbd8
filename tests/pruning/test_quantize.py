"""What sl.quantize takes and leaves, and what becomes of all that held the float weights."""

import copy
import itertools

import pytest
import torch
from common import pruned, tied
from int8_oracle import assert_near, quantized_with_twin
from pruning.test_interrupts import interrupted
from torch import nn
from torch.nn.utils import prune

import sparselayers as sl
from sparselayers.pruning.batches import evaluating

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:sl.quantize leaves", "ignore:Exception ignored"
)
X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))


def mlp():
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16), nn.Linear(16, 4))
    sl.sparsify(model, {"sparsity": 0.75, "ignore": "2"})
    return model


def classes(model):
    return [type(module).__name__ for module in model.children()]


def test_dense_layers_follow_when_asked_and_a_second_call_does_nothing():
    model = mlp()
    assert sl.quantize(model, calibration=X) is model
    assert classes(model) == ["Int8Linear", "Int8Linear", "Linear"]
    first = model[0].packed
    assert classes(sl.quantize(model, dense=True)) == ["Int8Linear"] * 3
    assert sl.quantize(sl.quantize(model), dense=True)[0].packed is first


def test_hooks_attributes_and_modes_stay():
    model, seen = mlp().eval(), []
    model[0].register_forward_hook(lambda module, *_: seen.append(type(module).__name__))
    model[0].note = "mine"
    model[1].requires_grad_(False)
    prune.l1_unstructured(model[2], "weight", 0.5)
    masked = model[2].weight.detach()
    sl.quantize(model, dense=True, calibration=X)
    seen.clear(), model(X)
    assert (seen, model[0].note, model[0].training) == (["Int8Linear"], "mine", False)
    sl.densify(model)
    assert [layer.weight.requires_grad for layer in model] == [True, False, True]
    assert_near(model[2].weight, masked, 0.01)


class Doubled(sl.SparseLinear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_what_stays_in_float_is_said_once():
    layers = [sl.SparseLSTM(4, 4), sl.SparseEmbedding(4, 4), Doubled(4, 4), nn.Conv1d(4, 4, 1)]
    model = nn.ModuleList([*layers, sl.SparseMultiheadAttention(4, 1)])
    with pytest.warns() as caught:
        sl.quantize(sl.quantize(model, dense=True), dense=True)
    (text,) = (str(each.message) for each in caught)
    for part in ("'0.weight_ih_l0' and 1", "'1' (Embed", "Doubled adds", "'3' (Conv", "4.in_proj"):
        assert part in text
    assert type(model[4].out_proj).__name__ == "Int8Linear"
    assert type(model[4].to_module()) is nn.MultiheadAttention


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: nn.Linear(4, 4), {}, "sl.sparsify first, or pass dense=True"),
        (lambda: nn.ReLU(), {"dense": True}, "no linear layer"),
        (lambda: sl.SparseGRU(4, 4), {}, "Recurrent layers have no int8 form"),
        (lambda: sl.SparseLinear(4, 4, device="meta"), {}, "device meta"),
    ],
)
def test_nothing_to_quantise(model, options, message):
    with pytest.raises(ValueError, match=message):
        sl.quantize(model(), **options)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e300])
def test_a_weight_that_is_not_finite_changes_nothing(bad):
    model = mlp().double()
    model[1].values.data[3] = bad
    with pytest.raises(ValueError, match=r"finite weights.* in '1'"):
        sl.quantize(model)
    assert classes(model) == ["SparseLinear", "SparseLinear", "Linear"]
    assert model[0].values.shape == (128,)


def test_zeros_that_are_weights_and_rows_of_any_size():
    layer = sl.SparseLinear(16, 4, False, sparsity=0.0)
    layer.values.data.view(4, 16).mul_(torch.tensor([[0], [1e-30], [1], [1e30]]))
    layer, twin = quantized_with_twin(layer)
    assert layer.nnz == 64
    torch.testing.assert_close(layer.to_dense(), twin.weight.float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("data", "stride", "seen"), [(None, 11, {"S", "I"}), (X, 97, {"S"})])
def test_ctrl_c_leaves_all_or_nothing(data, stride, seen):
    original, outcomes = nn.Sequential(nn.LayerNorm(16), *mlp()), set()
    expected = {"S": original(X), "I": sl.quantize(copy.deepcopy(original), calibration=data)(X)}
    for call in itertools.count(0, stride):
        model = copy.deepcopy(original)
        if not interrupted(lambda model=model: sl.quantize(model, calibration=data), call):
            break
        (letter,) = {name[0] for name in classes(model)[1:3]}
        assert torch.equal(model(X), expected[letter])
        outcomes.add(letter)
    assert outcomes >= seen


def test_training_the_weights_raises():
    model = mlp()
    earlier = torch.optim.AdamW(model.parameters(), fused=True)
    pruner = sl.Pruner(model, {"sparsity": 0.9, "schedule": {"end": 1, "every": 1}}, earlier)
    model(X).sum().backward(), earlier.step()
    sl.quantize(model, calibration=X)(X).sum().backward()
    copied, layer = copy.deepcopy(model), model[0]
    for action in (
        earlier.step,
        torch.optim.SGD(copied.parameters()).step,
        lambda: layer.weight.requires_grad_(),
        lambda: layer.weight.data.zero_(),
        lambda: layer.weight.grad,
        lambda: layer.values,
        lambda: setattr(layer, "weight", nn.Parameter(torch.ones(32, 16))),
        pruner.step,
        lambda: sl.sparsify(model, 0.9),
        lambda: sl.sparsify(model),
        lambda: sl.sparsify(model, masks={"0": torch.ones(32, 16, dtype=torch.bool)}),
        lambda: sl.Pruner(model, 0.9, None),
        lambda: sl.plan(model, [X], sparsity=0.9),
    ):
        with pytest.raises((RuntimeError, ValueError, AttributeError), match=r"sl\.densify"):
            action()
    before = sl.densify(model)[0].weight.clone()
    model(X).sum().backward(), earlier.step()
    assert not torch.equal(model[0].weight, before)


def test_other_parameters_train_beside_frozen_layers():
    model = nn.Sequential(nn.Linear(16, 16), sl.quantize(mlp()).requires_grad_(False))
    before = model[0].weight.clone()
    model(X).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert not torch.equal(model[0].weight, before)


def tied_pruned(sparse):
    return pruned(
        tied(24), {"sparsity": 0.75, "types": ["all", "Embedding"] if sparse else "Linear"}
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_a_tied_head_gets_a_copy_and_is_tied_again(sparse, tmp_path):
    model, ids = tied_pruned(sparse), torch.arange(24)
    rows, expected, before = model[0](ids), model(ids), sl.summary(model)
    assert classes(sl.quantize(model))[2] != "Int8Linear"
    assert classes(sl.quantize(model, dense=True))[2] == "Int8Linear"
    assert torch.equal(model[0](ids), rows)
    assert_near(model(ids), expected)
    sl.save(model, tmp_path / "model")
    fresh = (sl.densify(tied_pruned(sparse)), tied_pruned(sparse))
    for each in (model, copy.deepcopy(model), *(sl.load(m, tmp_path / "model") for m in fresh)):
        each[2].weight = each[0].weight
        assert torch.equal(each(ids), model(ids))
        after = sl.summary(each)
        assert (after.removed, after.dense_bytes) == (before.removed, before.dense_bytes)
    assert sl.densify(each)[2].weight is each[0].weight


@pytest.mark.parametrize("change", ["none", "cast", "one row", "all", "replaced", "head"])
def test_densify_ties_a_head_again_only_if_its_table_still_matches(change):
    model, ids = sl.quantize(tied_pruned(False), dense=True), torch.arange(24)
    table = model[0].weight.data
    {
        "none": lambda: None,
        "cast": lambda: model.bfloat16().float(),
        "one row": lambda: table[3].neg_(),
        "all": lambda: table.mul_(1.1),
        "replaced": lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(24, 16))),
        "head": lambda: model[2].load_state_dict(
            sl.quantize(nn.Linear(16, 24, False), dense=True).state_dict()
        ),
    }[change]()
    expected = model(ids)
    assert_near(sl.densify(model)(ids), expected)
    assert (model[2].weight is model[0].weight) == (change in ("none", "cast"))


def test_a_holder_outside_the_model_keeps_its_weight():
    model = tied_pruned(False)
    table = model[0].weight.clone()
    sl.quantize(model[2], dense=True)
    assert torch.equal(model[0].weight, table)


def test_layers_that_share_a_weight_go_on_sharing_it(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        model[1].weight = model[0].weight
        return model

    sl.sparsify(model := build(), {"types": "all", "sparsity": 0.75})
    sl.save(sl.quantize(model, calibration=X), tmp_path / "model")
    for each in (model, sl.load(build(), tmp_path / "model")):
        assert each[0].packed is each[1].packed
        assert sl.summary(each).layers["0"].tied == ("1",)
        each[0].load_state_dict(sl.quantize(sl.SparseLinear(16, 16, sparsity=0.5)).state_dict())
        assert (each[1].nnz, each[1].packed is each[0].packed) == (128, True)
        sl.densify(each[0])
        assert each[0].weight is each[1].weight


def test_the_summary_counts_int8_weights_and_their_bytes():
    before = sl.summary(model := mlp())
    after = sl.summary(sl.quantize(model, dense=True, calibration=X))
    for name in ("nnz", "sparsity", "parameters", "removed", "dense_bytes"):
        assert getattr(after, name) == getattr(before, name)
    assert after.bytes == sum(each.nbytes for each in model.state_dict().values())
    assert [layer.is_quantized for layer in after.layers.values()] == [True, True]
    assert "Left dense: 2 (5.6% of the model): it is in int8, and not pruned" in repr(after)


@pytest.mark.parametrize("structure", ["unstructured", "1x4", "8:16", "2:4"])
def test_sizes_at_half(structure, tmp_path):
    layer, path = nn.Linear(768, 256, False), tmp_path / "model"
    sl.sparsify(layer, {"sparsity": 0.5, "structure": structure})
    sl.save(layer.bfloat16(), path)
    assert path.stat().st_size <= 0.58 * 2 * 768 * 256
    sl.save(sl.quantize(layer), path)
    assert path.stat().st_size <= 0.66 * 768 * 256
    assert sl.summary(layer).bytes <= 0.85 * 768 * 256


def test_ctrl_c_in_an_evaluation_leaves_torch_compile_working():
    model, graphs = mlp(), []
    compiled = torch.compile(
        lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph
    )

    def evaluate():
        with evaluating(model):
            pass

    assert sum(interrupted(evaluate, call) for call in range(100)) in range(5, 100)
    compiled(X)
    assert graphs
