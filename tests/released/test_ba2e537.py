"""What commit ba2e537 saved still opens, and gives the numbers that it gave then."""

import importlib
from pathlib import Path

import pytest
import torch
from released.write_ba2e537 import (
    STEPS_AFTER,
    begin,
    dense_zoo,
    run_language_model,
    run_zoo,
    train,
)
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import sparselayers as sl
from sparselayers.recipe import as_recipe
from sparselayers.recipe.reader import read_yaml

FOLDER = Path(__file__).with_name("ba2e537")
EXPECTED = torch.load(FOLDER / "expected.pt")


def recipe_of_version_1():
    return as_recipe(read_yaml(str(FOLDER / "recipe.yaml")) | {"version": 1})


def unpickled(name):
    return torch.load(FOLDER / name, weights_only=False)


def test_a_pickled_model_gives_the_same_outputs():
    assert_close(run_zoo(unpickled("model.pt")), EXPECTED["zoo"])


def test_a_pickled_model_is_pruned_saved_and_densified(tmp_path):
    zoo = unpickled("model.pt")
    assert "in_proj_weight" in sl.summary(zoo).skipped["encoder.layers.0.self_attn"]
    assert zoo["conv1d"].weight.shape == zoo["copied"].weight.shape == (8, 6)
    assert sl.sparsify(zoo, 0.75).layers["conv1d"].nnz == 12
    outputs = run_zoo(zoo)
    sl.save(zoo, tmp_path / "again")
    assert_close(run_zoo(sl.load(dense_zoo(), tmp_path / "again")), outputs)
    with pytest.warns(UserWarning, match="'bmm'"):
        sl.densify(zoo)
    assert_close(run_zoo(zoo), outputs)
    assert [type(zoo[name]) for name in ("linear", "conv1d", "copied", "built_bag")] == [
        nn.Linear,
        Conv1D,
        Conv1D,
        nn.EmbeddingBag,
    ]


def test_a_file_and_a_state_dict_load():
    zoo = sl.load(dense_zoo(), FOLDER / "model.safetensors")
    assert_close(run_zoo(zoo), EXPECTED["zoo"])
    sl.sparsify(zoo, {"version": 1, "sparsity": 0.9})
    zoo.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    assert_close(run_zoo(zoo), EXPECTED["zoo"])


def test_pickled_objects_open_whole():
    objects = unpickled("objects.pt")
    assert objects["recipe"] == recipe_of_version_1() == as_recipe(EXPECTED["recipe"])
    assert objects["recipe"].train == EXPECTED["recipe"]["train"]
    for rule, saved in zip(
        objects["recipe"].to_dict()["prune"], EXPECTED["recipe"]["prune"], strict=True
    ):
        assert rule.items() >= (saved | {"types": ["Linear"]}).items()
    report = objects["report"]
    assert {name: [row.type, row.nnz] for name, row in report.layers.items()} == EXPECTED["report"]
    assert "conv1d" in repr(report)
    assert objects["pattern"] == objects["matrix"].pattern
    assert torch.equal(objects["matrix"].to_dense(), EXPECTED["dense"]["linear"])
    hollow = objects["hollow"].to_empty(device="cpu")
    hollow.reset_parameters()
    assert hollow(torch.ones(8)).shape == (6,)
    objects["average"].update_parameters(unpickled("model.pt")["linear"])
    assert vars(objects["callback"]) == vars(sl.hf.PruningCallback(objects["recipe"]))
    assert list(map(type, objects["errors"])) == [sl.RecipeError, sl.CheckpointError]


def test_a_pickled_run_goes_on_to_the_same_weights():
    run = unpickled("run.pt")
    train(*run, STEPS_AFTER)
    assert_close(dict(run[0].state_dict(keep_vars=True)), EXPECTED["trained"])


def test_a_training_checkpoint_resumes_to_the_same_weights():
    run, states = begin(recipe_of_version_1()), torch.load(FOLDER / "checkpoint.pt")
    with pytest.raises(sl.CheckpointError, match="add `version: 1`"):
        begin(sl.Recipe.load(FOLDER / "recipe.yaml"))[2].load_state_dict(states[2])
    for part, state in zip(run, states, strict=True):
        part.load_state_dict(state)
    train(*run, STEPS_AFTER)
    assert_close(dict(run[0].state_dict(keep_vars=True)), EXPECTED["trained"])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch reads no later release's programs")
def test_an_exported_program_runs():
    program = torch.export.load(FOLDER / "program.pt2")
    assert "sparselayers.spmm" in str(program.graph)
    assert_close(program.module()(torch.tensor([1, 4, 9])), EXPECTED["exported"])


def test_a_transformers_folder_opens():
    model = sl.hf.from_pretrained(FOLDER / "gpt2")
    assert len(sl.summary(model).layers) == 4
    assert_close(run_language_model(model), EXPECTED["logits"])


def test_its_modules_import_by_name():
    assert importlib.import_module("sparselayers.hf").from_pretrained is sl.hf.from_pretrained
    assert importlib.import_module("sparselayers.functional").mm is sl.functional.mm
