"""The constructors and operators of patterns and matrices, against dense tensors."""

import itertools

import numpy as np
import pytest
import torch
from oracle import mask_of, pattern_of
from torch.testing import assert_close

import sparselayers as sl
from sparselayers import functional as SF


def test_edges_may_repeat_and_come_in_any_order():
    rows, cols = torch.randint(6, (40,)), torch.randint(9, (40,))
    mask = torch.zeros(7, 9, dtype=torch.bool).index_put((rows, cols), torch.tensor(True))
    pattern = sl.SparsityPattern.from_edges(rows.numpy(), cols.tolist(), (7, 9))
    assert pattern == pattern_of(mask) == sl.SparsityPattern.from_mask(mask)
    assert torch.equal(pattern.row_indices, mask.nonzero()[:, 0])
    assert sl.SparsityPattern.from_edges([], [], (2, 2)).nnz == 0


def test_a_window():
    for n, radius, first in itertools.product((0, 1, 9), (0, 2, 2**70), (0, 3, 20)):
        token = torch.arange(n)
        near = (token[:, None] - token).abs() <= min(radius, n)
        expected = near | (token < first) | (token[:, None] < first)
        assert sl.SparsityPattern.window(n, radius, first) == pattern_of(expected)


def test_from_topk():
    x = torch.randn(5, 11)
    expected = x * (x >= x.kthvalue(8, keepdim=True).values)
    assert torch.equal(sl.SparseMatrix.from_topk(*x.topk(4), 11).to_dense(), expected)


@pytest.mark.parametrize("leading", [(), (3,), (2, 3)], ids=str)
def test_operators(leading):
    mask = torch.rand(5, 7) < 0.4
    dense = torch.randn(*leading, 5, 7) * mask
    a = sl.SparseMatrix(pattern_of(mask), dense[..., mask])
    assert a.shape == dense.shape
    assert_close(a.t().to_dense(), dense.mT)
    assert_close((a @ a.t()).to_dense(), dense @ dense.mT)
    assert_close(a.sum(), dense.sum())
    for dim in range(-dense.dim(), dense.dim()):
        assert_close(a.sum(dim).to_dense(), dense.sum(dim))
    for shape in [(7,), (7, 2), (3, 7, 2)]:
        x = torch.randn(shape)
        assert_close(a @ x, dense @ x)
        x = x.mT if x.dim() > 1 else x
        assert_close(x @ a.t(), x @ dense.mT)
    factors = [torch.randn(shape) for shape in [(), (1,), (7,), (5, 1), (5, 7), (3, 1, 1)]]
    for factor in [2, np.float64(0.5), *factors]:
        assert_close((a * factor).to_dense(), dense * factor)
        assert_close((factor * a).to_dense(), dense * factor)
    for rows in [[4, 0, -1], [], slice(1, None, 2), torch.arange(5) > 2, np.array([3])]:
        assert torch.equal(a[rows].to_dense(), dense[..., rows, :])
    assert torch.equal(mask_of(a[2].pattern), mask[2:3])
    if len(leading) == 1:
        x = torch.randn(3, 7, 2)
        assert_close(SF.bmm(a, x), dense @ x)
        assert_close(torch.stack([each.to_dense() for each in SF.smm(a, x)]), dense @ x)


def test_bad_arguments_raise():
    Pattern, from_topk = sl.SparsityPattern, sl.SparseMatrix.from_topk
    a, ones = sl.as_sparse(torch.eye(3).to_sparse()), torch.ones(1, 2)
    for call, kind, message in [
        (lambda: Pattern.from_edges([0], [3], (2, 3)), IndexError, "column .* below 3, got 3"),
        (lambda: Pattern.from_edges([-1], [0], (2, 3)), IndexError, "row .* got -1"),
        (lambda: Pattern.from_edges([0, 1], [0], (2, 3)), ValueError, "got 2 and 1"),
        (lambda: Pattern.from_mask(ones), TypeError, "boolean"),
        (lambda: Pattern.from_mask(ones[0] > 0), ValueError, "two sizes"),
        (lambda: Pattern.window(4, -1), ValueError, "radius"),
        (lambda: from_topk(ones, torch.tensor([[1, 1]]), 3), ValueError, "got 1 then 1"),
        (lambda: from_topk(ones, torch.tensor([[1, 3]]), 3), ValueError, "below 3, got 3"),
        (lambda: from_topk(ones[None], ones[None].long(), 3), ValueError, "flatten"),
        (lambda: a * ones, ValueError, r"broadcasts to \(3, 3\)"),
        (lambda: a * a, TypeError, "unsupported"),
        (lambda: a.sum(2), IndexError, "got 2"),
        (lambda: a[[3]], IndexError, "3"),
        (lambda: a[:, 0], IndexError, "only rows"),
        (lambda: (a * torch.ones(2, 1, 1)).to_scipy(), ValueError, r"shape \(3,\)"),
    ]:
        with pytest.raises(kind, match=message):
            call()
