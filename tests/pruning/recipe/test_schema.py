import copy
import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from sparselayers.core.errors import RecipeError
from sparselayers.recipe import (
    LayerSpec,
    Recipe,
    Regrow,
    Rule,
    Schedule,
    Structure,
    as_recipe,
)

FULL = """\
version: 2
model:
  - {type: SparseLinear, in_features: 8, out_features: 4, sparsity: 0.5}
  - ReLU
prune:
  - targets:
      - "*"
      - "re:fc[12]"
    ignore: ["2"]
    sparsity: 0.9
    distribution: erk
    schedule: {type: linear, start: 4, end: 24, every: 5, initial: 0.1}
    regrow: {method: set, fraction: 0.2, every: 10, end: 40}
  - {targets: head, structure: 2:4, method: wanda, types: Linear}
  - {structure: 4x1, sparsity: 0.5}
train: {epochs: 20, optimizer: {betas: [0.9, 0.99]}, name: 🙂}
"""


def test_a_file_equals_the_same_recipe_built_in_python(load):
    assert load(FULL) == Recipe(
        model=(
            LayerSpec("SparseLinear", {"in_features": 8, "out_features": 4, "sparsity": 0.5}),
            LayerSpec("ReLU"),
        ),
        prune=(
            Rule(
                targets=("*", "re:fc[12]"),
                ignore=("2",),
                sparsity=0.9,
                distribution="erk",
                schedule=Schedule("linear", 4, 24, 5, 0.1),
                regrow=Regrow("set", 0.2, 10, 40),
            ),
            Rule(("head",), types=("Linear",), structure=Structure("n:m", 2, 4), method="wanda"),
            Rule(sparsity=0.5, structure=Structure("block", 4, 1)),
        ),
        train={"epochs": 20, "optimizer": {"betas": [0.9, 0.99]}, "name": "🙂"},
    )


def test_defaults():
    (rule,) = as_recipe(0.9).to_dict()["prune"]
    assert rule == {
        "targets": ["*"],
        "ignore": [],
        "types": ["all"],
        "sparsity": 0.9,
        "method": "auto",
        "structure": "unstructured",
        "distribution": "uniform",
        "schedule": None,
        "regrow": None,
        "reconstruct": None,
        "spare_head": True,
        "keep_rows": True,
    }
    assert Schedule(end=1000) == Schedule("cubic", 0, 1000, 50, 0.0)
    assert Schedule(end=5).every == 1
    assert Regrow(end=1000) == Regrow("rigl", 0.3, 100, 1000)
    assert as_recipe({}) == Recipe()


def test_n_of_m_sets_the_sparsity():
    assert Rule(structure="1:4").sparsity == 0.75
    assert as_recipe("1:4") == Recipe(prune=(Rule(structure="1:4"),))
    assert Rule(structure="1:3", sparsity=0.67) == Rule(structure="1:3")


def test_sparse_spellings_of_types_are_folded():
    rule = Rule(sparsity=0.5, types=["SparseLinear", "nn.Linear", "embedding_bag"])
    assert rule.types == ("Linear", "EmbeddingBag")


def test_rules_and_targets_know_their_lines(load):
    first, second, _ = load(FULL).prune
    assert (first.location, second.location) == ("recipe.yaml:6", "recipe.yaml:14")
    assert first.location_of("re:fc[12]") == "recipe.yaml:8"
    assert first.location_of("2") == "recipe.yaml:9"
    assert load("\nprune: 0.9").prune[0].location == "recipe.yaml:2"
    assert as_recipe({"prune": [0.5, 0.9]}).prune[1].location_of("*") == "recipe: prune[1]"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_are_equal_and_keep_their_lines(load, clone):
    recipe = load(FULL)
    other = clone(recipe)
    assert other == recipe
    assert hash(other) == hash(recipe)
    assert other.prune[0].location_of("*") == "recipe.yaml:7"


@pytest.mark.parametrize("indent", [None, "\t"])
def test_to_dict_round_trips_through_json(load, indent):
    recipe = load(FULL)
    text = json.dumps(recipe.to_dict(), indent=indent)
    assert as_recipe(json.loads(text)) == recipe
    assert load(text) == recipe


def test_a_recipe_is_read_only_and_to_dict_is_a_copy(load):
    recipe = load(FULL)
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.prune[0].sparsity = 0.5
    with pytest.raises(TypeError, match="read-only"):
        recipe.train["epochs"] = 1
    with pytest.raises(TypeError, match="read-only"):
        recipe.train["optimizer"]["betas"].append(1)
    recipe.to_dict()["train"]["optimizer"]["betas"].append(1)
    assert recipe.train["optimizer"] == {"betas": [0.9, 0.99]}


def test_train_turns_common_python_values_into_plain_data():
    train = {"data": Path("x"), "seed": np.int64(3), "dtype": torch.bfloat16, "size": (1, 2)}
    plain = json.loads(json.dumps(Recipe(train=train).train))
    assert plain == {"data": "x", "seed": 3, "dtype": "bfloat16", "size": [1, 2]}


@pytest.mark.parametrize(
    "spelling",
    [
        0.75,
        np.float32(0.75),
        "0.75",
        "75%",
        {"sparsity": 0.75},
        {"prune": 0.75},
        {"prune": {"sparsity": 0.75}},
        {"prune": [{"sparsity": "75%", "schedule": None}]},
        {"prune": [Rule(sparsity=0.75)]},
        Rule(sparsity=0.75),
    ],
)
def test_as_recipe_spellings(spelling):
    assert as_recipe(spelling) == Recipe(prune=(Rule(sparsity=0.75),))


def test_as_recipe_takes_paths_and_recipes(load):
    recipe = load(FULL)
    assert as_recipe("recipe.yaml") == as_recipe(Path("recipe.yaml")) == recipe
    assert as_recipe(recipe) is recipe


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (90, "Write 0.9"),
        (True, "got True"),
        (float("nan"), "got nan"),
        (None, "expected a sparsity, a mapping, a path"),
        ({"train": {"seed": 10**5000}}, "train.seed: expected a number that fits a float"),
        ([{"sparsity": 0.5}], '{"prune": rules}'),
        ("absent.yaml", "absent.yaml: cannot read"),
        (".", "cannot read"),
        ({"sparsity": "2:4"}, "Write `structure: 2:4`"),
        ({"sparsity": 0.5, "method": "RigL"}, "Write `regrow: {method: rigl"),
        ({"sparsity": 0.5, "schedule": "linear"}, "like {type: linear, end: "),
        ({"sparsity": 0.5, "regrow": True}, "like {end: "),
        ({"structure": 124}, "PyYAML reads 2:4 as 124"),
        ({"sparsity": 0.5, "targets": [1.1]}, "in quotes"),
        ({"prune": [0.5, {"sparsty": 0.5}]}, r"prune\[1\].sparsty: .*'sparsity'"),
        ({"train": {"model": object()}}, "train.model: .*data only"),
    ],
)
def test_as_recipe_errors(value, message):
    with pytest.raises(RecipeError, match=message):
        as_recipe(value)


@pytest.mark.parametrize(
    ("section", "fields", "message"),
    [
        (Schedule, {}, "`end` is missing"),
        (Schedule, {"start": 5, "end": 4}, "before start"),
        (Schedule, {"end": 5, "every": 0}, "at least 1"),
        (Schedule, {"end": 2.5}, "whole number"),
        (Regrow, {}, "`end` is missing"),
        (Regrow, {"end": 50}, "before the first update"),
        (Regrow, {"end": 500, "fraction": 1.5}, "fraction in"),
        (Structure, {"kind": "n:m", "n": 4, "m": 2}, "keeps N of each M"),
        (Structure, {"kind": "block", "n": 0}, "at least 1"),
        (Structure, {"n": 2, "m": 4}, "takes no n or m"),
        (Rule, {}, "sparsity: is missing"),
        (Rule, {"structure": "4x4"}, "sparsity: is missing"),
        (Rule, {"sparsity": 1.0}, "every weight"),
        (Rule, {"sparsity": -0.1}, "fraction in"),
        (Rule, {"sparsity": 0.9, "structure": "2:4"}, "contradicts"),
        (Rule, {"structure": "2:4", "distribution": "global"}, "fixes it"),
        (Rule, {"structure": "2:4", "distribution": "erk"}, "fixes it"),
        (Rule, {"structure": "2:4", "regrow": Regrow(end=100)}, "break the structure"),
        (Rule, {"sparsity": 0.5, "structure": "2x2", "regrow": Regrow(end=100)}, "break the"),
        (Rule, {"sparsity": 0.5, "schedule": Schedule(end=9, initial=0.6)}, "above the final"),
        (Rule, {"sparsity": 0.5, "targets": []}, "is empty"),
        (Rule, {"sparsity": 0.5, "ignore": "re:*"}, "regular expression"),
        (Rule, {"sparsity": 0.5, "types": "Conv2d"}, "layers that `Conv` takes"),
        (LayerSpec, {"type": torch.nn.ReLU}, "class name"),
        (Recipe, {"version": 3}, "Upgrade"),
        (Recipe, {"train": [1]}, "pairs"),
    ],
)
def test_dataclasses_check_themselves(section, fields, message):
    with pytest.raises(RecipeError, match=message):
        section(**fields)


def test_cyclic_and_exploding_python_data_is_refused():
    cycle = {}
    cycle["again"] = cycle
    with pytest.raises(RecipeError, match="levels deep"):
        as_recipe({"train": cycle})
    bomb = [0]
    for _ in range(20):
        bomb = [bomb] * 10
    with pytest.raises(RecipeError, match="50,000 values"):
        as_recipe({"train": {"bomb": bomb}})


@pytest.mark.parametrize("section", [Recipe, Rule, Schedule, Regrow, Structure])
def test_a_pickle_that_lacks_a_key_reads_its_default(section):
    keys = {field.name for field in dataclasses.fields(section) if field.compare}
    assert {key for key in keys if not hasattr(object.__new__(section), key)} <= {"train"}


def test_an_ellipsis_is_no_value():
    with pytest.raises(RecipeError, match=r"initial: .*got Ellipsis"):
        Schedule(end=5, initial=...)
