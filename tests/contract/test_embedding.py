"""The sparse embeddings against the stock ones in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, exact, mask_of, scatter
from sparse_operands import KINDS, Operand, assert_close, check
from torch.nn import functional as F

import sparselayers as sl


def check_layer(layer, stock, ids, *extra):
    """`stock` is the function of torch.nn.functional that the layer stands for."""
    with torch.no_grad():
        layer.values.normal_()  # also in the padding row
    mask, values = mask_of(layer.pattern), exact(layer.values).requires_grad_()
    weights = [x for x in extra if x is not None and x.is_floating_point()]
    twins = [x if x is None else exact(x) if x.is_floating_point() else x.cpu() for x in extra]
    twin_weights = [x.requires_grad_() for x in twins if x is not None and x.is_floating_point()]
    result, expected = layer(ids, *extra), stock(ids.cpu(), scatter(mask, values), *twins)
    assert result.is_contiguous()
    assert result.dtype == layer.values.dtype
    assert_close(result, expected)
    upstream = torch.randn_like(result)
    grads = torch.autograd.grad(result, [layer.values, *weights], upstream)
    wanted = torch.autograd.grad(expected, [values, *twin_weights], exact(upstream))
    for grad, want in zip(grads, wanted, strict=True):
        assert_close(grad.to_dense(), want)
    assert grads[0].is_sparse == layer.sparse_grad
    if layer.sparse_grad:
        rows = [row for row in ids.unique().tolist() if row != layer.padding_idx]
        is_looked_up = torch.isin(mask.nonzero()[:, 0], torch.tensor(rows, dtype=torch.int64))
        assert grads[0]._indices()[0].tolist() == is_looked_up.nonzero()[:, 0].tolist()


@pytest.mark.parametrize("sparse_grad", [False, True])
def test_deterministic_mode(backend, device, deterministic, sparse_grad):
    options = {"sparsity": 0.7, "padding_idx": 2, "sparse_grad": sparse_grad, "device": device}
    ids = torch.randint(7, (4, 5), device=device)
    check_layer(sl.SparseEmbedding(7, 11, **options), lambda *x: F.embedding(*x, 2), ids)


OPTIONS = st.fixed_dictionaries(
    {
        "sparsity": st.sampled_from([0.6, 0.95, 0, 1]),
        "padding_idx": st.sampled_from([None, 0, 3, -1]),
        "sparse_grad": st.booleans(),
        "dtype": st.sampled_from(DTYPES),
    }
)


@given(
    options=OPTIONS,
    shape=st.lists(st.integers(0, 6), max_size=3),
    id_dtype=st.sampled_from([torch.int64, torch.int32]),
    seed=st.integers(0, 2**16),
)
def test_embedding(backend, device, options, shape, id_dtype, seed):
    torch.manual_seed(seed)
    layer = sl.SparseEmbedding(7, 11, device=device, **options)
    ids = torch.randint(7, shape, dtype=id_dtype, device=device)
    ids = ids.permute(list(reversed(range(ids.dim()))))
    check_layer(layer, lambda ids, table: F.embedding(ids, table, options["padding_idx"]), ids)


@given(
    options=OPTIONS,
    lengths=st.lists(st.integers(0, 5), min_size=1, max_size=5),
    mode=st.sampled_from(["sum", "mean", "weighted"]),
    form=st.sampled_from(["offsets", "last offset", "2-D"]),
    seed=st.integers(0, 2**16),
)
def test_embedding_bag(backend, device, options, lengths, mode, form, seed):
    torch.manual_seed(seed)
    ends = torch.tensor([0, *lengths], device=device).cumsum(0)
    shape = (len(lengths), lengths[0] + 1) if form == "2-D" else (sum(lengths),)
    ids = torch.randint(7, shape, device=device)
    offsets = {"offsets": ends[:-1], "last offset": ends, "2-D": None}[form]
    weights = torch.randn(shape, device=device, dtype=options["dtype"], requires_grad=True)
    bag = {"mode": mode.replace("weighted", "sum"), "include_last_offset": form == "last offset"}
    layer = sl.SparseEmbeddingBag(7, 11, device=device, **bag, **options)

    def stock(ids, table, offsets, weights):
        return F.embedding_bag(
            ids, table, offsets, per_sample_weights=weights, padding_idx=layer.padding_idx, **bag
        )

    check_layer(layer, stock, ids, offsets, weights if mode == "weighted" else None)


@pytest.mark.parametrize("kind", KINDS)
def test_the_functions_take_any_layout(device, kind):
    device = torch.device("cpu") if kind == "scipy" else device
    table, ids = Operand(kind, (6, 9), device), torch.tensor([[5, 0, 5], [2, 1, 1]])
    scale = torch.randn(9, dtype=torch.float64, device=device)
    # Only a SparseMatrix's gradient changes with sparse_grad.
    options = {"padding_idx": 2, "sparse_grad": kind != "matrix"}
    for name in ("embedding", "embedding_bag"):
        own, stock = getattr(sl.functional, name), getattr(F, name)
        check(
            lambda table, scale, own=own: own(ids.to(device), table, **options) * scale,
            lambda table, scale, stock=stock: stock(ids, table, padding_idx=2) * scale,
            *(table, scale),
        )


def test_repeats_are_summed_in_float32(device):
    layer = sl.SparseEmbeddingBag(2, 4, mode="sum", sparsity=0, device=device, dtype=torch.bfloat16)
    torch.nn.init.ones_(layer.values)
    result = layer(torch.zeros(1, 1024, dtype=torch.int64, device=device))
    result.sum().backward()
    assert result.tolist() == [[1024] * 4]
    assert layer.values.grad.tolist() == [1024] * 4 + [0] * 4


def test_ids_past_the_last_offset_are_left_out(device):
    layer = sl.SparseEmbeddingBag(5, 4, sparsity=0.5, include_last_offset=True, device=device)
    result = layer(torch.arange(5, device=device), torch.tensor([0, 2], device=device))
    assert_close(result, exact(layer.to_dense())[:2].mean(0, keepdim=True))


def test_bad_ids_raise(backend, device):
    table = sl.SparseEmbedding(5, 4, sparsity=0.5, device=device)
    bag = sl.SparseEmbeddingBag(5, 4, mode="sum", sparsity=0.5, device=device)
    mean = sl.SparseEmbeddingBag(5, 4, include_last_offset=True, device=device)

    def t(*numbers):
        return torch.tensor(numbers, device=device)

    for call, kind, message in [
        (lambda: table(t(0, 5)), IndexError, "below 5, got 5"),
        (lambda: table(t(-1, 2)), IndexError, "at least 0 .* got -1"),
        (lambda: table(t(2**40)), IndexError, "got 1099511627776"),
        (lambda: table(t(1.0)), TypeError, "int64 or int32, got torch.float32"),
        (lambda: table(t(True)), TypeError, "got torch.bool"),
        (lambda: table([1]), TypeError, "a tensor, got list"),
        (lambda: table(t(1).to("meta")), ValueError, "like the table, got meta"),
        (lambda: bag(t([0, 7])), IndexError, "below 5, got 7"),
        (lambda: bag(t(0, 1)), ValueError, "expected offsets"),
        (lambda: bag(t([0, 1]), t(0)), ValueError, "no offsets"),
        (lambda: bag(t([[0]])), ValueError, "1-D or 2-D"),
        (lambda: bag(t(0, 1), t(1)), ValueError, "start at 0, got 1"),
        (lambda: bag(t(0, 1), t(0, 2, 1)), ValueError, "got 2 then 1"),
        (lambda: bag(t(0, 1), t(0, 3)), ValueError, "up to 2, the id count, got 3"),
        (lambda: bag(t(0, 1), t([0])), ValueError, "1-D offsets"),
        (lambda: bag(t(0, 1), t(0).to("meta")), ValueError, "offsets on"),
        (lambda: bag(t(0, 1), t(0), t(1.0)), ValueError, r"shape \(2,\).*got \(1,\)"),
        (lambda: bag(t(0, 1), t(0), t(1, 1)), TypeError, "float32, got torch.int64"),
        (lambda: mean(t(0), t(0, 1), t(1.0)), ValueError, "'sum' with per_sample_weights"),
        (lambda: mean(t(0), t(0)[:0]), ValueError, "at least the last offset"),
    ]:
        with pytest.raises(kind, match=message):
            call()


@pytest.mark.parametrize("trains", [False, True])
def test_one_bag_of_strided_ids_and_weights(backend, device, trains):
    bag = sl.SparseEmbeddingBag(9, 6, mode="sum", sparsity=0.5, device=device).requires_grad_(
        trains
    )
    ids, weights = (each.to(device)[None, ::2] for each in (torch.arange(8), torch.randn(8)))
    expected = weights @ bag.to_dense()[ids[0]]
    torch.testing.assert_close(bag(ids, per_sample_weights=weights), expected)
