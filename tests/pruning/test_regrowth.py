"""SET and RigL."""

import contextlib
import copy
import pickle

import pytest
import torch
from pruning.models import batch, largest, linears, mask_of, mlp, train_step
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import sparselayers as sl
from sparselayers.pruning.training import gradients


def recipe(method="rigl", every=1, end=100, **options):
    regrow = {"method": method, "fraction": 0.3, "every": every, "end": end}
    return {"sparsity": 0.8, "method": "random", "regrow": regrow, **options}


def plainly(model, input, upstream):
    model(input).backward(upstream)


def rigl_masks(model, input, upstream, backward=plainly):
    """Algorithm 1 of Evci et al. 2020, on a dense copy."""
    dense = sl.densify(copy.deepcopy(model)).double()
    backward(dense, input.double(), upstream.double())
    masks = []
    for layer, stock in zip(linears(model), linears(dense), strict=True):
        count = round(0.3 * layer.nnz)
        kept = largest(torch.where(mask_of(layer), stock.weight.abs(), -1), layer.nnz - count)
        masks.append(kept | largest(torch.where(kept, -1, stock.weight.grad.abs()), count))
    return masks


def assert_masks(model, expected):
    for layer, mask in zip(linears(model), expected, strict=True):
        assert torch.equal(mask_of(layer), mask)


def accumulating(model, input, upstream):
    reused = torch.empty_like(input[:2])
    for rows, gradient in zip(input.split(2), upstream.split(2), strict=True):
        model(reused.copy_(rows)).backward(gradient)


def after_an_evaluation(model, input, upstream):
    model(torch.randn_like(input))
    with torch.no_grad():
        model(torch.randn_like(input))
    model(input).backward(upstream)


def beside_gradients_of_the_input(model, input, upstream):
    other = torch.randn_like(input).requires_grad_()
    torch.autograd.grad(model(other).sum(), other)
    model(input).backward(upstream)
    model(other).sum().backward(inputs=[other])
    torch.func.jacrev(model)(other[0])
    torch.autograd.functional.jacobian(model, other[0], vectorize=True)


def after_zero_grad(model, input, upstream):
    for set_to_none in (True, False):
        accumulating(model, torch.randn_like(input), upstream)
        model.zero_grad(set_to_none)
    model(input).backward(upstream)
    model.zero_grad()  # as loops do between optimizer.step() and pruner.step()


def accumulating_by_hand(model, input, upstream):
    for rows, gradient in zip(input.split(8), upstream.split(8), strict=True):
        torch.autograd.grad(model(rows), list(model.parameters()), gradient)


def around_tuning(model, input, upstream):
    sl.tune(model, torch.randn_like(input))
    model(input).backward(upstream)
    sl.tune(model, torch.randn_like(input))


def checkpointed(model, input, upstream):
    checkpoint(model, input, use_reentrant=False).backward(upstream)


def checkpointed_reentrantly(model, input, upstream):
    checkpoint(model, input.requires_grad_(), use_reentrant=True).backward(upstream)


@pytest.mark.parametrize(
    "backward",
    [
        plainly,
        accumulating,
        after_an_evaluation,
        beside_gradients_of_the_input,
        after_zero_grad,
        accumulating_by_hand,
        around_tuning,
        checkpointed,
        checkpointed_reentrantly,
    ],
)
def test_rigl_grows_where_the_dense_gradient_is_largest(backward, monkeypatch):
    monkeypatch.setattr(gradients, "_CHUNK_ELEMENTS", 80)
    model = mlp(16, 24, 12, 10)
    pruner = sl.Pruner(model, recipe(), None)
    input, upstream = batch(0, outputs=10, rows=32)
    expected = rigl_masks(model, input, upstream)
    assert not torch.equal(expected[0], mask_of(model[0]))
    backward(model, input, upstream)
    pruner.step()
    assert_masks(model, expected)


@pytest.mark.parametrize("leading", [(12,), (3, 4)])
def test_rigl_follows_the_gradient_of_a_gradient_penalty(leading):
    def penalise(model, input, upstream):
        input = input.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(input), input, upstream, create_graph=True)
        slope.square().sum().backward()

    model = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 16)).double()
    pruner = sl.Pruner(model, recipe(), None)
    input, upstream = torch.randn(2, *leading, 16, dtype=torch.float64)
    expected = rigl_masks(model, input, upstream, penalise)
    penalise(model, input, upstream)
    pruner.step()
    assert_masks(model, expected)


def test_rigl_says_that_it_cannot_see_through_torch_func():
    model = mlp()
    pruner, before = sl.Pruner(model, recipe(), None), model[0].pattern
    loss = torch.func.grad(lambda own, x: torch.func.functional_call(model, own, (x,)).sum())
    torch.vmap(loss, (None, 0))(dict(model.named_parameters()), batch(0)[0])
    with pytest.warns(match="torch.func"):
        pruner.step()
    assert model[0].pattern == before


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_rigl_follows_a_compiled_model_through_several_updates(compiler):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(16, 24), nn.LeakyReLU(0.1, inplace=True), nn.Linear(24, 10))
    compiled = torch.compile(model.double(), backend=compiler, fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pruner = sl.Pruner(model, recipe(every=2, end=10**9), optimizer)
    for step in range(1, 21):  # more updates than torch would recompile for
        input, upstream = (each.view(4, 8, -1) for each in batch(step, outputs=10, rows=32))
        before = [mask_of(layer) for layer in linears(model)]
        expected = before if step % 2 else rigl_masks(model, input, upstream)
        optimizer.zero_grad()
        compiled(-input).backward(upstream)
        optimizer.zero_grad()
        compiled(input).backward(upstream)
        pruner.step()
        assert_masks(model, expected)
        if step % 2:  # new weights leave zero, where they would tie
            optimizer.step()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_pruner_copied_just_before_an_update_watches_its_own_model(clone):
    original = mlp(16, 24, 12, 10)
    pruner = sl.Pruner(original, recipe(), None)
    for step, (model, each) in enumerate([clone((original, pruner)), (original, pruner)]):
        input, upstream = batch(step, outputs=10, rows=32)
        expected = rigl_masks(model, input, upstream)
        model(input).backward(upstream)
        each.step()
        assert_masks(model, expected)


def test_a_discarded_pruner_stops_gathering_gradients():
    layer = nn.Linear(8, 8)
    pruner = sl.Pruner(layer, recipe(), None)
    assert layer._observers
    del pruner
    assert not layer._observers


@pytest.mark.parametrize("leading", [(12,), (3, 4)])
def test_rigl_sees_through_an_activation_in_place(leading, backend):
    shared = nn.Linear(16, 16)
    model = nn.Sequential(shared, nn.LeakyReLU(0.1, inplace=True), shared).double()
    pruner = sl.Pruner(model, recipe(), None)
    input, upstream = torch.randn(2, *leading, 16, dtype=torch.float64)
    expected = rigl_masks(model, input, upstream)
    model(input).backward(upstream)
    pruner.step()
    assert_masks(model, expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.sweep
def test_rigl_reaches_the_output_projection_of_attention(compiled):
    model = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", dtype=torch.float64)
    pruner = sl.Pruner(model, recipe(), None)
    input, upstream = torch.randn(2, 5, 3, 8, dtype=torch.float64)
    expected = rigl_masks(model, input, upstream)
    torch.compile(model, backend="aot_eager", disable=not compiled)(input).backward(upstream)
    pruner.step()
    assert_masks(model, expected)


class TiedAutoencoder(nn.Sequential):
    def forward(self, input):
        return self[0](input).tanh() @ self[0].weight


@pytest.mark.filterwarnings("ignore:reading the .weight")
def test_rigl_counts_a_parent_that_reads_the_weight():
    model = TiedAutoencoder(nn.Linear(16, 24)).double()
    pruner = sl.Pruner(model, recipe(), None)
    input, upstream = torch.randn(2, 12, 16, dtype=torch.float64)
    expected = rigl_masks(model, input, upstream)
    accumulating(model, input, upstream)
    pruner.step()
    assert_masks(model, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rigl_under_autocast_and_a_grad_scaler(dtype):
    layer = nn.Linear(16, 12)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    pruner, scaler = sl.Pruner(layer, recipe(), optimizer), torch.amp.GradScaler("cpu", 256)
    input, upstream = (tensor.to(dtype).float() for tensor in batch(0, outputs=12))
    expected = rigl_masks(layer, input, upstream)
    with torch.autocast("cpu", dtype):
        scaler.scale((layer(input).float() * upstream).sum()).backward()
        scaler.step(optimizer)
        pruner.step()
    assert_masks(layer, expected)


@pytest.mark.parametrize("scale", [0, float("inf"), float("nan"), None])
def test_rigl_moves_nothing_without_a_usable_gradient(scale):
    model = mlp()
    pruner = sl.Pruner(model, recipe(), None)
    before = copy.deepcopy(model.state_dict())
    if scale is not None:
        (model(batch(0)[0]).sum() * scale).backward()
    with pytest.warns(match="no backward pass") if scale is None else contextlib.nullcontext():
        pruner.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_rigl_keeps_its_weights_rather_than_grow_where_the_gradient_is_zero():
    layer = nn.Linear(50, 4, dtype=torch.float64)
    pruner = sl.Pruner(layer, recipe(), None)
    before, weight = mask_of(layer), layer.to_dense().detach()
    column = int(before.sum(0).argmin())
    layer(torch.eye(50, dtype=torch.float64)[column]).sum().backward()
    pruner.step()
    expected = largest(weight.abs(), 36)
    expected[:, column] = True
    assert_masks(layer, [expected])


def test_rigl_watches_only_its_update_steps():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rule = {"sparsity": 0.8, "regrow": {"every": 3, "end": 7}}
    pruner, watched = sl.Pruner(model, rule, optimizer), []
    for step in range(1, 11):
        if model[0]._observers:
            watched.append(step)
        train_step(model, optimizer, step, pruner)
    assert watched == [3, 6]


@pytest.mark.parametrize("method", ["set", "rigl"])
def test_new_weights_start_at_zero_and_the_others_keep_their_state(method):
    def spread():
        state = optimizer.state[layer.values]
        tensors = (layer.values, state["exp_avg"], state["exp_avg_sq"])
        mask = mask_of(layer)
        return mask, torch.stack([mask.double().masked_scatter(mask, t.detach()) for t in tensors])

    model = mlp()
    optimizer, layer = torch.optim.AdamW(model.parameters(), fused=True), model[0]
    pruner = sl.Pruner(model, recipe(method, every=2), optimizer)
    train_step(model, optimizer, 0, pruner)
    train_step(model, optimizer, 1)
    old_mask, old = spread()
    pruner.step()
    new_mask, new = spread()
    assert new_mask.sum() == old_mask.sum() == 77
    assert torch.equal(new, old * new_mask)
    assert (new_mask & ~old_mask).any()
    if method == "set":
        assert torch.equal(new_mask & old_mask, largest(old[0].abs(), 77 - 23))


@pytest.mark.slow
def test_set_draws_every_free_position_alike():
    start, grown = sl.SparseLinear(5, 4, sparsity=0.5), torch.zeros(4, 5)
    for _ in range(200):
        layer = copy.deepcopy(start)
        sl.Pruner(layer, recipe("set", sparsity=0.5), None).step()
        grown += mask_of(layer)
    assert ((grown[~mask_of(start)] - 60).abs() < 22).all()


@pytest.mark.parametrize("method", ["set", "rigl"])
@pytest.mark.parametrize("sparsity", [0, 0.05, 0.999])
def test_full_and_empty_layers_keep_their_nnz(sparsity, method):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pruner = sl.Pruner(model, recipe(method, sparsity=sparsity), optimizer)
    train_step(model, optimizer, 0, pruner)
    assert [int(mask_of(layer).sum()) for layer in linears(model)] == [
        round(numel * (1 - sparsity)) for numel in (384, 288, 48)
    ]


def test_a_frozen_layer_keeps_its_weights():
    layer = sl.SparseLinear(10, 10, sparsity=0.8).requires_grad_(False)
    before = layer.to_dense()
    sl.Pruner(layer, recipe("set"), None).step()
    assert torch.equal(layer.to_dense(), before)


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.numel = max([self.numel, *sizes])
        return result


def test_rigl_never_holds_the_whole_gradient():
    layer = sl.SparseLinear(2048, 2048, sparsity=0.99)
    pruner, pattern = sl.Pruner(layer, recipe(), None), layer.pattern
    layer(torch.randn(4, 2048)).backward(torch.randn(4, 2048))
    with LargestTensor() as largest_tensor:
        pruner.step()
    assert layer.pattern != pattern
    assert largest_tensor.numel <= 2048 * 2048 / 4


@pytest.mark.parametrize(
    "options",
    [
        {"regrow": {"method": "set", "every": 1, "end": 5}},
        {"method": "random", "distribution": "erk"},
        {"distribution": "global"},
        {"structure": "4x4", "distribution": "global"},
    ],
    ids=str,
)
def test_a_layer_too_large_to_be_dense_is_pruned(options):
    layer = sl.SparseLinear(200_000, 200_000, sparsity=1 - 1e-6)
    rule = {"sparsity": 1 - 5e-7, "schedule": {"start": 1, "end": 1}, **options}
    sl.Pruner(layer, rule, None).step()
    assert layer.nnz == 20_000
    assert sl.SparsityPattern(layer.crow_indices, layer.col_indices, (200_000, 200_000)).nnz
