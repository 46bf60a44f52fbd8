"""Steps that are written as shares of the run."""

import pytest
from torch import nn

import sparselayers as sl
from sparselayers.recipe import as_recipe


def rule(**keys):
    return as_recipe({"sparsity": 0.5, **keys})


@pytest.mark.parametrize(
    ("key", "shares", "steps"),
    [
        ("schedule", {"end": "60%"}, {"end": 600, "every": 30}),
        ("schedule", {"start": 100, "end": "70 %"}, {"start": 100, "end": 700, "every": 30}),
        ("schedule", {"start": "0%", "end": "100%", "every": "0.01%"}, {"end": 1000, "every": 1}),
        ("regrow", {"every": "2.9%", "end": "75%"}, {"every": 29, "end": 750}),
    ],
)
def test_shares_become_steps(key, shares, steps):
    recipe = rule(**{key: shares})
    assert as_recipe(recipe.to_dict()) == recipe
    assert recipe.for_run(1000) == rule(**{key: steps})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"schedule": {"end": 0.6}}, "write 60%"),
        ({"schedule": {"end": "120%"}}, "got '120%'"),
        ({"schedule": {"start": "70%", "end": "8%"}}, "8% is before start"),
        ({"schedule": {"end": 9, "every": "0%"}}, "at least 1"),
        ({"schedule": {"start": 50, "end": "10%"}}, "run of 100 steps, schedule.end: 10 is before"),
        ({"regrow": {"end": "50%"}}, "run of 100 steps, regrow.end: 50 is before the first"),
    ],
)
def test_mistakes(keys, message):
    with pytest.raises(sl.RecipeError, match=message):
        rule(**keys).for_run(100)


def test_a_pruner_needs_steps_and_one_shot_does_not():
    model, recipe = nn.Sequential(nn.Linear(4, 4)), rule(schedule={"end": "60%"})
    with pytest.raises(sl.RecipeError, match=r"`end: 60%` is a share.*for_run"):
        sl.Pruner(model, recipe, None)
    assert type(model[0]) is nn.Linear
    assert sl.sparsify(model, recipe).sparsity == 0.5
