"""Construction, conversion and training of the embeddings and SparseBmm."""

import copy
import io
import pickle

import pytest
import torch
from oracle import mask_of
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sparselayers as sl

IDS = torch.tensor([[1, 4, 4], [0, 8, 2]])
LAYERS = {
    "embedding": (lambda **options: sl.SparseEmbedding(9, 6, 0, **options), IDS),
    "bag": (lambda **options: sl.SparseEmbeddingBag(9, 6, padding_idx=0, **options), IDS),
    "bmm": (lambda **options: sl.SparseBmm(3, 3, 6, **options), torch.arange(18.0).view(3, 6)),
}
every_layer = pytest.mark.parametrize(("make", "input"), LAYERS.values(), ids=LAYERS)


@every_layer
def test_state_loads_whatever_the_nnz(make, input):
    layer, other = make(sparsity=0.5), make(sparsity=0.8)
    assert (layer.nnz, other.nnz, layer.sparsity) == (27, 11, 0.5)
    assert list(layer.state_dict()) == ["values", "crow_indices", "col_indices", "weight"]
    other(input)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(input), layer(input))


@pytest.mark.parametrize(
    ("kind", "saved", "own"),
    [
        (sl.SparseBmm, (2, 3, 4), (3, 2, 4)),
        (sl.SparseBmm, (2, 3, 4), (2, 3, 5)),
        (sl.SparseEmbedding, (6, 4), (6, 5)),
        (sl.SparseEmbeddingBag, (6, 4), (6, 5)),
    ],
)
def test_state_of_another_shape_is_refused_though_its_indices_fit(kind, saved, own):
    file = io.BytesIO()
    torch.save(nn.Sequential(kind(*saved, sparsity=0.5)).state_dict(), file)
    layer = kind(*own, sparsity=0.5)
    before = layer.to_dense()
    with pytest.raises(RuntimeError) as error:
        nn.Sequential(layer).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert f"shape {own}, got one saved as {saved}" in str(error.value)
    assert torch.equal(layer.to_dense(), before)


@every_layer
def test_copies_are_independent(make, input):
    layer = make(sparsity=0.5)
    expected = layer(input)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    nn.init.zeros_(layer.values)
    for duplicate in copies:
        assert torch.equal(duplicate(input), expected)


@every_layer
def test_built_on_meta(make, input):
    with torch.device("meta"):
        layer = make(sparsity=0.5)
    shape = layer(input.to("meta")).shape
    layer.to_empty(device="cpu")
    with pytest.raises(ValueError, match="no pattern"):
        layer(input)
    layer.reset_parameters()
    assert layer(input).shape == shape
    assert layer(input).any()


@every_layer
def test_changed_indices_raise(make, input):
    layer = make(sparsity=0.5)
    layer(input)
    layer.col_indices.fill_(5)
    with pytest.raises(RuntimeError, match="changed in place"):
        layer(input)


@every_layer
def test_torchs_seed_decides_the_pattern(make, input):
    patterns = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        patterns.append(make(sparsity=0.5).pattern)
    assert patterns[0] == patterns[1] != patterns[2]


@pytest.mark.parametrize("sparsity", [0.9, 0.8, 0.3])
def test_every_row_of_a_new_table_gets_its_share(sparsity):
    layer = sl.SparseEmbedding(4000, 16, padding_idx=-2, sparsity=sparsity)
    sl.SparsityPattern(layer.crow_indices, layer.col_indices, (4000, 16))  # checks them
    mask = mask_of(layer.pattern)
    assert mask.sum() == round(64000 * (1 - sparsity))
    assert mask.sum(1).max() - mask.sum(1).min() == 1
    assert (mask.float().mean(0) - (1 - sparsity)).abs().max() < 0.03
    assert layer.padding_idx == 3998
    assert (~layer.to_dense().any(1)).nonzero().tolist() == [[3998]]
    assert layer.values.std().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("kind", "stock", "options"),
    [
        (sl.SparseEmbedding, nn.Embedding, {"padding_idx": 4, "sparse": True}),
        (sl.SparseEmbeddingBag, nn.EmbeddingBag, {"mode": "sum", "include_last_offset": True}),
    ],
)
def test_to_and_from_the_stock_module(kind, stock, options):
    source = stock(9, 6, dtype=torch.float64, **options).eval().requires_grad_(False)
    layer = kind.from_dense(source, sparsity=0.5)
    source.weight *= source.weight.abs() > source.weight.abs().median()
    assert torch.equal(layer.to_dense(), source.weight)
    assert kind.from_dense(source).pattern == layer.pattern
    module = layer.to_module()
    assert repr(module) == repr(source)
    assert {name: getattr(module, name) for name in options} == options
    assert not any([layer.training, module.training, module.weight.requires_grad])
    assert torch.equal(module(IDS), source(IDS))
    torch.testing.assert_close(layer(IDS), source(IDS))


def test_from_sparse_copies():
    source = torch.eye(3).to_sparse()
    layer = sl.SparseEmbedding.from_sparse(source, padding_idx=1, dtype=torch.float64)
    source.values().zero_()
    assert torch.equal(layer(torch.arange(3)), torch.eye(3, dtype=torch.float64))


def test_bmm_from_a_dense_tensor():
    weight = torch.randn(3, 4, 5)
    kept = weight * (weight.abs() > weight.abs().median())
    for layer in [
        sl.SparseBmm.from_dense(weight, 0.5),
        sl.SparseBmm.from_dense(kept),
        sl.SparseBmm.from_sparse(kept.to_sparse()),
        sl.SparseBmm.from_sparse(sl.SparseBmm.from_dense(kept).to_scipy()),
    ]:
        assert torch.equal(layer.to_dense(), kept)
        assert layer.values.requires_grad
        assert layer.weight.shape == (3, 4, 5)
    assert not sl.SparseBmm.from_dense(nn.Parameter(weight, False)).values.requires_grad


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: sl.SparseEmbedding(3, 4, 3), ValueError, "from -3 to 2, got 3"),
        (lambda: sl.SparseEmbedding(3, 4, 0.9), TypeError, "padding_idx, got 0.9"),
        (lambda: sl.SparseEmbedding(3, 4, sparsity=90), ValueError, "write 0.9"),
        (lambda: sl.SparseEmbeddingBag(3, 4, mode="max"), ValueError, "got 'max'"),
        (lambda: sl.SparseBmm(2, -1, 3), ValueError, "rows to be 0 or more"),
        (lambda: sl.SparseBmm.from_dense(torch.eye(2)), ValueError, r"got \(2, 2\)"),
        (lambda: sl.SparseBmm.from_sparse(torch.eye(2).to_sparse()), ValueError, "3-D"),
        (lambda: sl.SparseEmbedding.from_dense(nn.Linear(2, 2)), TypeError, "got Linear"),
        (
            lambda: sl.SparseEmbedding.from_dense(nn.Embedding(2, 2, max_norm=1)),
            *(ValueError, "max_norm"),
        ),
        (
            lambda: sl.SparseEmbedding.from_dense(nn.Embedding(2, 2, scale_grad_by_freq=True)),
            *(ValueError, "scale_grad_by_freq"),
        ),
        (
            lambda: sl.SparseEmbeddingBag.from_dense(nn.EmbeddingBag(2, 2, mode="max")),
            *(ValueError, "not 'max'"),
        ),
        (
            lambda: sl.SparseEmbedding.from_sparse(torch.eye(2).to_sparse(), sparsity=0.9),
            *(TypeError, "no sparsity"),
        ),
    ],
)
def test_bad_arguments_raise(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.filterwarnings("error:reading the .weight")
def test_stock_functions_on_the_weight_stay_sparse():
    layer = sl.SparseEmbedding(9, 6, sparsity=0.5)
    x, offsets = torch.randn(2, 6), torch.tensor([0, 2])
    for call in [
        lambda weight: F.embedding(IDS, weight, padding_idx=4),
        lambda weight: F.embedding_bag(IDS.flatten(), weight, offsets, mode="sum"),
        lambda weight: F.linear(x, weight),
    ]:
        results = [call(layer.weight), call(layer.to_dense())]
        torch.testing.assert_close(*results)
        grads = [torch.autograd.grad(y.square().sum(), layer.values) for y in results]
        torch.testing.assert_close(*grads)
    with pytest.raises(ValueError, match="max_norm"):
        F.embedding(IDS, layer.weight, max_norm=1.0)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("make", [torch.optim.SparseAdam, torch.optim.SGD, torch.optim.Adagrad])
def test_sparse_gradients_train_like_the_stock_module(make):
    layer = sl.SparseEmbedding(9, 6, 0, sparsity=0.5, sparse_grad=True)
    stock, mask = layer.to_module(), mask_of(layer.pattern)
    optimizers = [make(module.parameters(), lr=0.1) for module in (layer, stock)]
    for batches in torch.randint(9, (4, 2, 3)):
        for module, optimizer in zip((layer, stock), optimizers, strict=True):
            optimizer.zero_grad()
            for ids in batches:
                ((module(ids) - 1) * mask[ids]).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(layer.to_dense(), stock.weight)


class LargestResult(TorchDispatchMode):
    """Notes the largest new tensor that any operation returns."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and not func.is_view:
                self.size = max(self.size, tensor._nnz() if tensor.is_sparse else tensor.numel())
        return result


@pytest.mark.parametrize("kind", [sl.SparseEmbedding, sl.SparseEmbeddingBag])
def test_a_lookup_makes_nothing_of_the_tables_size(kind, monkeypatch):
    layer = kind(20000, 16, padding_idx=0, sparsity=0.75, sparse_grad=True)
    monkeypatch.delattr(sl.SparsityPattern, "_current_checksum")  # it reads every index
    with LargestResult() as largest:
        layer(IDS).sum().backward()
    assert 0 < largest.size <= IDS.numel() * 16
