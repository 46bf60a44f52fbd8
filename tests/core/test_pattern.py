"""SparsityPattern, and the index work done on it."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import mask_of, pattern_of, scatter

import sparselayers as sl
from sparselayers.core import positions
from sparselayers.core.pattern import index_dtype
from sparselayers.nn.conversion.change import change
from sparselayers.nn.slot import Slot

CROW, COL, SHAPE = [0, 2, 2, 3], [0, 3, 1], (3, 4)


@pytest.mark.parametrize(
    "form", [list, tuple, np.array, torch.tensor, lambda x: np.array(x[::-1], np.int16)[::-1]]
)
def test_indices_in_any_container(form):
    pattern = sl.SparsityPattern(form(CROW), form(COL), SHAPE)
    assert (pattern.crow_indices.tolist(), pattern.col_indices.tolist()) == (CROW, COL)
    assert (pattern.shape, pattern.nnz, pattern.sparsity) == (SHAPE, 3, 0.75)


def test_indices_are_copied():
    col = torch.tensor(COL, dtype=torch.int32)
    pattern = sl.SparsityPattern(CROW, col, SHAPE)
    col.fill_(99)
    assert pattern.col_indices.tolist() == COL


def test_equality():
    pattern = sl.SparsityPattern(CROW, COL, SHAPE)
    assert len({pattern, copy.deepcopy(pattern)}) == 1
    assert pattern != sl.SparsityPattern(CROW, [0, 3, 2], SHAPE)
    assert pattern != sl.SparsityPattern(CROW, COL, (3, 5))


@pytest.mark.parametrize(
    ("crow", "col", "shape", "error", "message"),
    [
        ([0, 2, 3], COL, SHAPE, ValueError, "4 crow_indices for 3 rows, got 3"),
        ([1, 2, 2, 3], COL, SHAPE, ValueError, "start at 0, got 1"),
        ([0, 2, 2, 2], COL, SHAPE, ValueError, "end at 3.*got 2"),
        ([0, 2**40, 2, 3], COL, SHAPE, ValueError, f"got {2**40} then 2 after position 1"),
        (CROW, [0, 4, 1], SHAPE, ValueError, "below 4, got 4"),
        (CROW, [0, 2**32 + 1, 1], SHAPE, ValueError, f"below 4, got {2**32 + 1}"),
        (CROW, [3, 0, 1], SHAPE, ValueError, "got 3 then 0 in row 0"),
        (CROW, [0.0, 3, 1], SHAPE, TypeError, "int64, got torch.float32"),
        (CROW, [COL], SHAPE, ValueError, r"1-D, got shape \(1, 3\)"),
        (CROW, "013", SHAPE, TypeError, "list of integers, got str"),
        (CROW, COL, (3,), ValueError, r"two sizes.*\(3,\)"),
        (CROW, COL, (3, -4), ValueError, "0 or more, got -4"),
        (CROW, COL, (3, 4.0), TypeError, "integer.*got 4.0"),
        (CROW, COL, (3, torch.ones(2)), TypeError, "integer.*got tensor"),
        (CROW, COL, (3, 2**62), ValueError, r"2\*\*63"),
    ],
)
def test_bad_indices_are_named(crow, col, shape, error, message):
    with pytest.raises(error, match=message):
        sl.SparsityPattern(crow, col, shape)


def test_indices_widen_at_the_32_bit_limit():
    assert [index_dtype((1, 1), nnz) for nnz in (2**31 - 1, 2**31)] == [torch.int32, torch.int64]
    pattern = sl.SparsityPattern([0, 0, 1], [2**31], (2, 2**31 + 1))
    assert positions.positions_of(pattern).tolist() == [2**32 + 1]


@given(rows=st.integers(0, 12), cols=st.integers(0, 12), density=st.floats(0, 1))
def test_positions_and_transpose(rows, cols, density):
    mask = torch.rand(rows, cols, generator=torch.Generator().manual_seed(rows)) < density
    pattern = sl.SparsityPattern.from_mask(mask)
    assert pattern == pattern_of(mask)
    assert torch.equal(positions.positions_of(pattern), mask.flatten().nonzero()[:, 0])
    transpose, order = positions.transposed(pattern)
    values = torch.arange(1.0, pattern.nnz + 1)
    assert torch.equal(scatter(mask_of(transpose), values[order]), scatter(mask, values).t())


@pytest.mark.parametrize("count", [3, 9])
def test_random_positions_are_uniform(count):
    draws = torch.stack([positions.random_positions(12, count) for _ in range(600)])
    assert (draws.diff() > 0).all()
    frequencies = draws.flatten().bincount(minlength=12) / 600
    assert (frequencies - count / 12).abs().max() < 0.07  # four standard deviations


def test_a_used_pattern_is_freed_without_the_garbage_collector(backend):
    layer = sl.SparseLinear(9, 7)
    layer(torch.randn(3, 9, requires_grad=True)).sum().backward()
    pattern = weakref.ref(layer.pattern)
    gc.disable()
    try:
        change(Slot(layer), positions.random_pattern((7, 9), 3))
        assert pattern() is None
    finally:
        gc.enable()
