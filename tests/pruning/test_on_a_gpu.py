"""A GPU selects by other means than the CPU, and must come to the same result."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pretend_gpu import pretend
from torch import nn

import sparselayers as sl
from sparselayers.core.ranking import keep_largest
from sparselayers.nn.entries import Entries
from sparselayers.pruning.allocation import distributions, structures
from sparselayers.pruning.methods import GROWTHS

# Few, so that many tie, and with exact sums.
FINITE = [-2.0, -0.5, -0.0, 0.0, 0.25, 1.0, 1.0078125, 3.0]
ANY = [*FINITE, 1e-42, -math.inf, math.inf, math.nan]
seeds = st.integers(0, 999)


def on_both(function):
    expected = function()
    with pytest.MonkeyPatch.context() as patch:
        pretend(patch)
        return function(), expected


def drawn(numbers, *shape):
    return torch.tensor(numbers)[torch.randint(len(numbers), shape)]


@given(seeds, st.integers(0, 50))
def test_the_largest(seed, count):
    torch.manual_seed(seed)
    scores = drawn(ANY, 50)
    assert torch.equal(*on_both(lambda: keep_largest(scores, count)))


@given(seeds, st.floats(0, 1), st.sampled_from([("n:m", 2, 4), ("n:m", 1, 8), ("block", 2, 4)]))
def test_a_structure_among_the_entries_present(seed, share, structure):
    torch.manual_seed(seed)
    scores = drawn([*FINITE, *[-math.inf] * (seed % 9)], 6, 16)
    nnz = round(share * int(scores.isfinite().sum()))
    assert torch.equal(*on_both(lambda: structures.select(scores.clone(), nnz, *structure)))


@pytest.mark.parametrize("block", [(1, 1), (2, 2)])
@given(seeds, st.floats(0, 1))
def test_layers_that_are_ranked_together(block, seed, sparsity):
    torch.manual_seed(seed)
    shapes, numbers = [(4, 6), (8, 8), (2, 10)], ANY if block == (1, 1) else FINITE
    dtypes = [torch.bfloat16, torch.float32, torch.float64 if seed % 2 else torch.float16]
    scores = [
        Entries(shape, drawn(numbers, math.prod(shape)).to(dtype))
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    present = list(map(math.prod, shapes))
    found, expected = on_both(
        lambda: distributions.ranked_together(
            shapes, present, [0] * len(shapes), sparsity, scores, block
        )
    )
    assert found == expected


@given(seeds, st.integers(1, 24), st.sampled_from([FINITE, [0.0] * 9 + [1.0], [1.0, math.inf]]))
def test_regrowth_by_the_gradient(seed, count, numbers):
    torch.manual_seed(seed)
    layer, gradient = sl.SparseLinear(12, 10, sparsity=0.8), drawn(numbers, 10, 12)

    def grow():
        weight = sl.SparseMatrix(copy.deepcopy(layer.pattern), layer.values.detach())
        pattern, sources = GROWTHS["rigl"].grow(weight, count, None, gradient.clone().split(3))
        return pattern.crow_indices, pattern.col_indices, sources

    assert all(map(torch.equal, *on_both(grow)))


@pytest.mark.parametrize("structure", ["unstructured", "2:4", "4x4"])
def test_sparsegpt(structure):
    dense, x = nn.Sequential(nn.Linear(160, 8)).double(), torch.randn(300, 160).double()

    def pruned():
        model = copy.deepcopy(dense)
        rule = {"sparsity": 0.5, "method": "sparsegpt", "structure": structure}
        sl.sparsify(model, rule, calibration=[x])
        return model[0].to_dense()

    torch.testing.assert_close(*on_both(pruned))
