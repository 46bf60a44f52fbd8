"""Whatever else holds a weight follows its new pattern, or raises."""

import copy

import pytest
import torch
import transformers
from oracle import mask_of, scatter
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.nn.module import observe
from sparselayers.nn.slot import Slot

SET = {"sparsity": 0.8, "regrow": {"method": "set", "every": 1, "end": 9}}


def test_a_layer_that_shares_values_follows():
    first = sl.SparseLinear(32, 32, sparsity=0.8)
    second = sl.SparseLinear(32, 32, pattern=first.pattern)
    pruner, before = sl.Pruner(first, SET, None), first.pattern
    second.values = first.values
    shallow = copy.copy(first)
    pruner.step()
    assert first.pattern != before
    for other in (second, shallow):
        assert torch.equal(other.to_dense(), first.to_dense())
    sl.densify(first)
    assert (type(second), second.weight is first.weight) == (nn.Linear, True)


@pytest.mark.parametrize("changed", [0, 1])
def test_a_layer_that_shares_values_under_another_pattern_refuses(changed):
    layers = [sl.SparseLinear(32, 32, sparsity=0.8) for _ in range(2)]
    pruner = sl.Pruner(layers[changed], SET, None)
    layers[1].values = layers[0].values
    before = [layer.to_dense() for layer in layers]
    with pytest.raises(ValueError, match="shares its values"):
        pruner.step()
    assert_close([layer.to_dense() for layer in layers], before, rtol=0, atol=0)
    layers[1].values = nn.Parameter(layers[0].values.detach().clone())
    pruner.step()


@pytest.mark.parametrize("how", ["regrown", "loaded"])
def test_an_optimizer_whose_step_is_compiled_follows_unasked(how):
    layer = sl.SparseLinear(16, 16, bias=False, sparsity=0.8)
    optimizer, pruner = torch.optim.Adam(layer.parameters()), sl.Pruner(layer, SET, None)
    layer(torch.randn(4, 16)).square().sum().backward()
    torch.compile(optimizer.step, backend="eager")()
    before = mask_of(layer.pattern)
    momentum = scatter(before, optimizer.state[layer.values]["exp_avg"])
    if how == "regrown":
        pruner.step()
    else:
        layer.load_state_dict(sl.SparseLinear(16, 16, bias=False, sparsity=0.8).state_dict())
    assert not torch.equal(mask_of(layer.pattern), before)
    assert_close(optimizer.state[layer.values]["exp_avg"], momentum[mask_of(layer.pattern)])


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_a_head_that_is_passed_alone_leaves_its_table_whole(duplicate, tmp_path):
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=12)
    model = duplicate(transformers.GPT2LMHeadModel(config))
    optimizer = torch.optim.SGD(model.parameters())
    table = model.transformer.wte.weight.detach().clone()
    assert (
        "of some Embedding outside"
        in sl.sparsify(model.lm_head, 0.9, optimizer=optimizer).skipped[""]
    )
    sl.save(sl.SparseLinear(8, 12, bias=False), tmp_path / "head")
    with pytest.raises(sl.CheckpointError, match="tied"):
        sl.load(model.lm_head, tmp_path / "head")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(model.transformer.wte.weight, table)


def test_a_holder_that_is_garbage_does_not_count():
    layer, gone = nn.Linear(4, 4), nn.Linear(4, 4)
    gone.weight, gone.cycle = layer.weight, [gone]
    del gone
    assert sl.sparsify(layer, 0.5).nnz == 8


def test_densify_while_rigl_watches_gives_a_plain_model():
    model, input = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 4)), torch.randn(3, 8)
    attributes = set(vars(model[0]))
    pruner = sl.Pruner(model, {"sparsity": 0.5, "regrow": {"every": 1, "end": 9}}, None)
    model(input).sum().backward()
    twin = copy.deepcopy(sl.densify(model))
    for each in (model, twin):
        each.zero_grad()
        each(input).square().sum().backward()
    assert_close(model[0].weight.grad, twin[0].weight.grad)
    assert set(vars(model[0])) == attributes
    with pytest.raises(RuntimeError, match="make a new Pruner"):
        pruner.step()


def test_several_observers_watch_one_weight_and_leave_in_any_order():
    layer, seen = sl.SparseLinear(4, 4), []
    stops = [
        observe(Slot(layer), lambda _, output, part, name=name: seen.append(name) or output)
        for name in "ab"
    ]
    for stop in stops:
        layer(torch.ones(4))
        stop()
    layer(torch.ones(4))
    assert seen == ["a", "b", "b"]


@pytest.mark.parametrize(
    "convert",
    [
        sl.SparseLinear.from_dense,
        lambda layer: sl.SparseLinear.from_dense(layer, 0.875),
        lambda layer: sl.sparsify(layer) and layer,
        lambda layer: sl.sparsify(layer, 0.5) and layer,
    ],
)
@pytest.mark.parametrize("non_zeros", [0, 2])
def test_a_mask_keeps_positions_whose_value_is_zero(convert, non_zeros):
    stock = nn.Linear(8, 8)
    stock.weight.data[non_zeros:] = 0
    layer = convert(prune.custom_from_mask(stock, "weight", torch.eye(8)))
    assert torch.equal(mask_of(layer.pattern), torch.eye(8, dtype=torch.bool))


def test_from_dense_runs_the_constructor_of_a_subclass():
    class Scaled(sl.SparseLinear):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = nn.Parameter(torch.tensor(2.0))

    stock = nn.Linear(6, 4).double()
    layer, plain = Scaled.from_dense(stock, 0.5), sl.SparseLinear.from_dense(stock, 0.5)
    assert (type(layer), layer.scale.item()) == (Scaled, 2)
    assert_close([layer.to_dense(), layer.bias], [plain.to_dense(), stock.bias], rtol=0, atol=0)
