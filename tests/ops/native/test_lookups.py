"""Cases that only the compiled lookup could get wrong. The contract suite has the rest."""

import pytest
import torch
from torch.nn import functional as F

import sparselayers as sl


@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_long_rows_with_fixed_weights_that_the_caller_then_overwrites(dtype, sparse_grad):
    options = {"mode": "sum", "padding_idx": 2}
    layer = sl.SparseEmbeddingBag(
        9, 900, sparsity=0.2, sparse_grad=sparse_grad, dtype=dtype, **options
    )
    with torch.no_grad():
        layer.values.copy_(torch.randint(1, 4, (layer.nnz,)))  # small integers add up exactly
    table = layer.to_dense().detach().double().requires_grad_()
    ids, offsets = torch.randint(9, (40,))[::2], torch.tensor([0, 7, 7, 12])
    weights, upstream = torch.randint(-2, 3, (40,)).to(dtype)[::2], torch.randint(3, (900, 4)).t()
    expected = F.embedding_bag(ids, table, offsets, per_sample_weights=weights.double(), **options)
    expected.backward(upstream.double())
    result = layer(ids, offsets, weights)
    ids.fill_(1)
    weights.fill_(5)
    result.backward(upstream.to(dtype))
    assert torch.equal(result.double(), expected)
    assert torch.equal(layer.values.grad.to_dense().double(), table.grad[table != 0])


def test_second_derivatives_and_batched_gradients():
    layer, ids = sl.SparseEmbedding(6, 5, sparsity=0.5).double(), torch.tensor([4, 1, 4])

    def squares(values):
        return sl.functional.embedding(ids, sl.SparseMatrix(layer.pattern, values)).square()

    assert torch.autograd.gradcheck(squares, layer.values, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(squares, layer.values)


@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("buffer", ["crow_indices", "col_indices"])
def test_indices_spoilt_unnoticed_are_not_followed(buffer, sparse_grad):
    layer = sl.SparseEmbedding(6, 5, sparsity=0.5, sparse_grad=sparse_grad)
    result = layer(torch.arange(6))
    getattr(layer, buffer).data[3] = 10**6
    with pytest.raises(RuntimeError, match="changed in place"):
        layer(torch.arange(6))
    with pytest.raises(RuntimeError, match="changed in place"):
        result.sum().backward()


def test_compiled_lookups_also_sum_repeats_in_float32():
    layer = sl.SparseEmbedding(2, 2, sparsity=0, dtype=torch.bfloat16)
    torch.compile(layer, backend="aot_eager")(torch.zeros(4096, dtype=torch.long)).sum().backward()
    assert layer.values.grad.tolist() == [4096, 4096, 0, 0]


@pytest.mark.parametrize("sparse_grad", [False, True])
def test_threads_do_not_change_a_bit(sparse_grad):
    layer = sl.SparseEmbeddingBag(
        50, 64, sparsity=0.5, mode="sum", padding_idx=3, sparse_grad=sparse_grad
    )
    ids, upstream = torch.randint(50, (6000,)), torch.randn(2000, 64)
    offsets = torch.cat([ids.new_zeros(1), torch.randint(6001, (1999,)).sort().values])
    table = layer.to_dense().detach().double().requires_grad_()
    expected = F.embedding_bag(ids, table, offsets, mode="sum", padding_idx=3)
    expected.backward(upstream.double())
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            result = layer(ids, offsets)
            runs.append((result, torch.autograd.grad(result, layer.values, upstream)[0].to_dense()))
    finally:
        torch.set_num_threads(before)
    for run in runs:
        assert all(map(torch.equal, run, runs[0]))
    torch.testing.assert_close(runs[0][0], expected.float(), rtol=1e-5, atol=1e-4)
    gradient = sl.SparseMatrix(layer.pattern, runs[0][1]).to_dense()
    stored = sl.SparseMatrix(layer.pattern, torch.ones(layer.nnz)).to_dense()
    torch.testing.assert_close(gradient, table.grad.float() * stored, rtol=1e-5, atol=1e-4)
