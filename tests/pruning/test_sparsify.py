"""What one-shot pruning keeps."""

import copy
import pickle

import pytest
import torch
from pruning.models import largest, linears, mask_of, mlp, train_step
from torch import nn
from torch.nn.utils import prune

import sparselayers as sl


def weights_of(model):
    return [layer.weight.detach().clone() for layer in linears(model)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_magnitude_keeps_the_largest_of_each_layer(dtype):
    model = mlp(dtype=dtype)
    weights = weights_of(model)
    report = sl.sparsify(model, 0.8)
    for layer, weight in zip(linears(model), weights, strict=True):
        kept = largest(weight.abs(), round(weight.numel() * 0.2))
        assert torch.equal(mask_of(layer), kept)
        torch.testing.assert_close(layer.to_dense(), weight * kept, rtol=0, atol=0)
    assert {name: layer.nnz for name, layer in report.layers.items()} == {"0": 77, "2": 58, "4": 10}
    assert report.sparsity == 1 - 145 / 720


def test_global_matches_torchs_own():
    model = mlp()
    reference = copy.deepcopy(model)
    pairs = [(layer, "weight") for layer in linears(reference)]
    prune.global_unstructured(pairs, prune.L1Unstructured, amount=0.7)
    sl.sparsify(model, {"sparsity": 0.7, "distribution": "global"})
    for layer, expected in zip(linears(model), linears(reference), strict=True):
        assert torch.equal(mask_of(layer), expected.weight_mask.bool())


@pytest.mark.parametrize("structure", ["unstructured", "2x2"])
@pytest.mark.parametrize("distribution", ["global", "erk"])
def test_no_layer_is_emptied_and_the_total_is_exact(distribution, structure):
    model = mlp(200, 200, 2, 2)
    with torch.no_grad():
        model[2].weight *= 1e-6
        model[4].weight *= 1e-9
    recipe = {"sparsity": 0.999, "distribution": distribution, "structure": structure}
    report = sl.sparsify(model, recipe)
    assert all(layer.nnz > 0 for layer in report.layers.values())
    assert report.nnz == 40


def test_random_follows_torchs_seed_and_ignores_magnitude():
    def draw(seed):
        model = mlp(40, 40, 40)
        with torch.no_grad():
            for layer in linears(model):
                layer.weight.copy_(torch.arange(1.0, 1601).view(40, 40))
        torch.manual_seed(seed)
        sl.sparsify(model, {"sparsity": 0.5, "method": "random"})
        return torch.stack([mask_of(layer) for layer in linears(model)])

    masks = draw(1)
    assert torch.equal(masks, draw(1))
    assert not torch.equal(masks, draw(2))
    assert not torch.equal(masks[0], masks[1])
    assert 350 < masks[0, :20].sum() < 450


def test_magnitude_draws_no_random_numbers():
    model = mlp()
    state = torch.get_rng_state()
    sl.sparsify(model, 0.5)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("distribution", ["uniform", "global", "erk"])
def test_blocks_go_whole_by_their_summed_magnitude(distribution):
    model = mlp()
    weights = weights_of(model)
    report = sl.sparsify(model, {"structure": "2x4", "sparsity": 0.5, "distribution": distribution})
    assert report.sparsity == 0.5
    for layer, weight in zip(linears(model), weights, strict=True):
        sums = weight.abs().view(len(weight) // 2, 2, -1, 4).sum((1, 3))
        expected = largest(sums, layer.nnz // 8).repeat_interleave(2, 0).repeat_interleave(4, 1)
        assert torch.equal(mask_of(layer), expected)


@pytest.mark.parametrize("earlier", [0, 0.3, 0.5])
def test_n_of_m_holds_in_every_group_whatever_was_pruned_before(earlier):
    layer = nn.Linear(32, 16)
    sl.sparsify(layer, earlier)
    weight, present = layer.to_dense().detach(), mask_of(layer)
    sl.sparsify(layer, {"structure": "2:4"})
    best = torch.stack([largest(group, 2) for group in weight.abs().view(-1, 4)]).view(16, 32)
    assert torch.equal(mask_of(layer), best & present)


def test_a_sparser_layer_that_lacks_the_structure_is_left_with_a_warning():
    layer = sl.SparseLinear(32, 16, sparsity=0.6)
    pattern = layer.pattern
    with pytest.warns(UserWarning, match="already sparser than 2:4"):
        sl.sparsify(layer, {"structure": "2:4"})
    assert layer.pattern == pattern


@pytest.mark.parametrize("through_dense", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "random"},
        {"method": "wanda"},
        {"method": "sparsegpt"},
        {"distribution": "global"},
        {"distribution": "erk"},
    ],
    ids=str,
)
def test_sparsity_is_absolute_and_earlier_zeros_stay(options, through_dense):
    model = mlp()
    sl.sparsify(model, {"sparsity": 0.7, "method": "random"})
    earlier = [mask_of(layer) for layer in linears(model)]
    if through_dense:
        sl.densify(model)
    calibration = [torch.randn(40, 16, dtype=torch.float64)]
    assert sl.sparsify(model, {"sparsity": 0.9, **options}, calibration=calibration).nnz == 72
    for layer, mask in zip(linears(model), earlier, strict=True):
        assert not (mask_of(layer) & ~mask).any()


@pytest.mark.parametrize("through_dense", [False, True])
@pytest.mark.parametrize("distribution", ["uniform", "global", "erk"])
def test_a_layer_that_is_already_sparser_is_left_as_it_is(distribution, through_dense):
    model = mlp()
    sl.sparsify(model, 0.9)
    patterns = [layer.pattern for layer in linears(model)]
    if through_dense:
        sl.densify(model)
    sl.sparsify(model, {"sparsity": 0.5, "distribution": distribution})
    assert [layer.pattern for layer in linears(model)] == patterns


def test_a_layer_initialised_to_zero_keeps_weights_to_train():
    layer = nn.Linear(10, 10)
    nn.init.zeros_(layer.weight)
    assert sl.sparsify(layer, 0.8).nnz == 20


def test_zeros_are_adopted_and_stay_zero_in_training():
    model = mlp()
    with torch.no_grad():
        model[0].weight[:, ::2] = 0
        model[2].weight[:, ::3] = 0
    weights = weights_of(model)
    assert list(sl.sparsify(model).layers) == ["0"]
    assert torch.equal(model[0].to_dense(), weights[0])
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    for step in range(3):
        train_step(model, optimizer, step)
    assert torch.equal(model[0].to_dense() != 0, weights[0] != 0)


def test_torch_masks_are_adopted_with_the_latest_weights_and_the_optimizer():
    reference, model = mlp(), mlp()
    model.load_state_dict(reference.state_dict())
    optimizers = []
    for each in (reference, model):
        prune.l1_unstructured(each[0], "weight", 0.75)
        prune.l1_unstructured(each[0], "bias", 0.5)
        prune.l1_unstructured(each[2], "weight", 0.25)
        optimizers.append(torch.optim.AdamW(each.parameters(), 0.01))
        train_step(each, optimizers[-1], 0)
    report = sl.sparsify(model, optimizer=optimizers[1])
    assert (list(report.layers), list(report.skipped)) == (["0"], ["2"])
    assert not {"weight_orig", "weight_mask"} & model[0].state_dict().keys()
    for step in range(1, 4):
        expected = train_step(reference, optimizers[0], step)
        torch.testing.assert_close(train_step(model, optimizers[1], step), expected)


def test_a_recipe_respects_a_torch_mask_of_any_sparsity():
    layer = nn.Linear(10, 10)
    prune.random_unstructured(layer, "weight", 0.3)
    mask = layer.weight_mask.bool()
    sl.sparsify(layer, 0.1)
    assert torch.equal(mask_of(layer), mask)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_pruned_model_is_independent_and_trainable(clone):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    # The copy is taken while RigL is watching the original.
    sl.Pruner(model, {"sparsity": 0.8, "regrow": {"every": 1, "end": 9}}, optimizer)
    twin, before = clone(model), model[0].to_dense().detach()
    loss = train_step(twin, torch.optim.SGD(twin.parameters(), 0.1), 0)
    assert not torch.equal(twin[0].to_dense(), before)
    assert torch.equal(model[0].to_dense(), before)
    assert train_step(model, optimizer, 0) == loss
