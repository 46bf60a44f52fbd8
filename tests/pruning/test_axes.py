"""Selection, structures, distributions and schedules, each by itself."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pruning.models import largest

from sparselayers.core.ranking import keep_largest, share_out
from sparselayers.pruning.allocation import distributions
from sparselayers.pruning.allocation.structures import select
from sparselayers.recipe import Rule


@given(
    st.lists(st.sampled_from([0.0, 1.0, 2.0, -1.0, math.inf, -math.inf, math.nan]), max_size=20),
    st.integers(0, 20),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
)
def test_selection_matches_a_stable_sort(numbers, count, dtype):
    scores = torch.tensor(numbers, dtype=dtype)
    ranked = torch.where(scores.isnan(), math.inf, scores)
    assert torch.equal(keep_largest(scores, count), largest(ranked, count))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1), st.integers(0, 30))
def test_groups_are_served_best_first(groups, total):
    expected, left = [0] * len(groups), total
    for index in sorted(range(len(groups)), key=lambda index: -groups[index][0]):
        expected[index] = min(left, groups[index][1])
        left -= expected[index]
    scores, sizes = torch.tensor(groups).t()
    assert share_out(scores.float(), sizes, total).tolist() == expected


@pytest.mark.parametrize(("n", "m"), [(1, 2), (2, 4), (1, 4), (3, 8), (7, 300)])
def test_n_of_m_keeps_the_best_of_each_group(n, m):
    scores = torch.randint(5, (3, 2 * m)).float()
    expected = torch.stack([largest(group, n) for group in scores.view(-1, m)]).view(3, -1)
    assert torch.equal(select(scores, 6 * n, "n:m", n, m), expected)


def test_on_the_way_to_n_of_m_only_the_weakest_surplus_goes():
    scores = torch.tensor([[1.0, 2, 3, 4, 50, 60, 70, 80]])
    assert select(scores, 5, "n:m", 2, 4).int().tolist() == [[0, 0, 1, 1, 0, 1, 1, 1]]


def test_equal_blocks_stay_whole():
    assert select(torch.ones(4, 4), 4, "block", 2, 2).int().tolist() == [
        [1, 1, 0, 0],
        [1, 1, 0, 0],
        [0, 0, 0, 0],
        [0, 0, 0, 0],
    ]


@pytest.mark.parametrize("structure", [("unstructured", 1, 1), ("n:m", 1, 4), ("block", 2, 4)])
def test_absent_entries_are_never_selected(structure):
    scores = torch.rand(8, 16).masked_fill(torch.rand(8, 16) < 0.3, -math.inf)
    mask = select(scores, 45, *structure)
    assert mask.sum() == 45
    assert scores[mask].isfinite().all()


def test_erk_follows_inputs_plus_outputs_and_fills_small_layers():
    shapes = [(300, 784), (100, 300), (10, 100)]
    counts = distributions.erk(
        shapes, [rows * cols for rows, cols in shapes], [0] * len(shapes), 0.9, 1
    )
    assert counts == [round(25620 * 1084 / 1484), round(25620 * 400 / 1484), 1000]


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40), st.floats(0, 1)), min_size=1),
    st.floats(0, 0.999),
)
def test_erk_meets_the_total_and_neither_empties_nor_grows_a_layer(layers, sparsity):
    shapes = [(rows, cols) for rows, cols, _ in layers]
    present = [math.ceil(rows * cols * density) for rows, cols, density in layers]
    counts = distributions.erk(shapes, present, [0] * len(shapes), sparsity, 1)
    assert all(min(1, had) <= count <= had for count, had in zip(counts, present, strict=True))
    budget = min(sum(present), round(sum(map(math.prod, shapes)) * (1 - sparsity)))
    floors = sum(max(1, math.prod(shape) * (1 - sparsity) / 100) for shape in shapes)
    assert budget <= sum(counts) <= max(budget, floors + 1)


def test_a_schedule_ends_at_its_end_even_between_updates():
    rule = Rule(sparsity=0.5, schedule={"start": 3, "end": 14, "every": 5})
    steps = [step for step in range(30) if rule.sparsity_at(step) is not None]
    assert steps == [3, 8, 13, 14]


def test_regrowth_starts_at_its_fraction_and_fades():
    rule = Rule(sparsity=0.5, regrow={"fraction": 0.4, "every": 10, "end": 40})
    shares = {step: rule.regrowth_at(step) for step in range(60)}
    moved = {step: share for step, share in shares.items() if share}
    assert moved == pytest.approx({10: 0.4, 20: 0.34142, 30: 0.2, 40: 0.05858}, abs=1e-5)
