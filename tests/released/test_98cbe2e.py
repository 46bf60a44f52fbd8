"""What commit 98cbe2e saved still opens, and gives the numbers that it gave then."""

import functools
from pathlib import Path

import peft
import pytest
import torch
import transformers
from released.write_98cbe2e import (
    STEPS_AFTER,
    begin,
    dense_zoo,
    logits_of,
    run_zoo,
    seeded,
    train,
)

import sparselayers as sl

FOLDER = Path(__file__).with_name("98cbe2e")
EXPECTED = torch.load(FOLDER / "expected.pt")
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)
each_precision = pytest.mark.parametrize("precision", ["float", "int8"])


def unpickled(name):
    return torch.load(FOLDER / name, weights_only=False)


@each_precision
def test_a_pickled_model_runs_and_is_saved_again(precision, tmp_path):
    zoo = unpickled(f"{precision}.pt")
    assert_close(run_zoo(zoo), EXPECTED[precision])
    sl.save(zoo, tmp_path / "again")
    assert_close(run_zoo(sl.load(dense_zoo(), tmp_path / "again")), EXPECTED[precision])
    torch.save(zoo, tmp_path / "again.pt")
    assert_close(run_zoo(unpickled(tmp_path / "again.pt")), EXPECTED[precision])


@each_precision
def test_a_file_loads(precision):
    zoo = sl.load(dense_zoo(), FOLDER / f"{precision}.safetensors")
    assert_close(run_zoo(zoo), EXPECTED[precision])


@each_precision
def test_a_state_dict_loads(precision):
    state = torch.load(FOLDER / f"{precision}_state_dict.pt")
    zoo = dense_zoo()
    sl.load_state_dict(zoo, state)
    assert_close(run_zoo(zoo), EXPECTED[precision])
    for parameter in zoo.parameters():
        parameter.data.zero_()
    zoo.load_state_dict(state)
    assert_close(run_zoo(zoo), EXPECTED[precision])


def test_pickled_objects_open_whole():
    objects = unpickled("objects.pt")
    assert objects["recipe"] == sl.Recipe.load(FOLDER / "recipe.yaml")
    report = objects["report"]
    assert {name: [row.type, row.nnz] for name, row in report.layers.items()} == EXPECTED["report"]
    assert "conv3d" in repr(report)
    assert_close(objects["distillation"](seeded(0, 3, 16).float()).detach(), EXPECTED["loss"])
    assert vars(objects["callback"]) == vars(sl.hf.PruningCallback(objects["recipe"]))
    assert vars(objects["lightning"]) == vars(sl.lightning.PruningCallback(objects["recipe"]))


def test_a_pickled_run_goes_on_to_the_same_weights():
    run = unpickled("run.pt")
    train(*run, STEPS_AFTER)
    torch.testing.assert_close(dict(run[0].named_parameters()), EXPECTED["trained"])


def test_a_training_checkpoint_resumes_to_the_same_weights():
    run = begin(sl.Recipe.load(FOLDER / "recipe.yaml"))
    for part, state in zip(run, torch.load(FOLDER / "checkpoint.pt"), strict=True):
        part.load_state_dict(state)
    train(*run, STEPS_AFTER)
    torch.testing.assert_close(dict(run[0].named_parameters()), EXPECTED["trained"])


def test_a_checkpoint_under_an_unversioned_recipe_asks_for_its_version(tmp_path):
    text = (FOLDER / "recipe.yaml").read_text("utf-8").removeprefix("version: 1\n")
    (tmp_path / "recipe.yaml").write_text(text, "utf-8")
    *_, pruner = begin(sl.Recipe.load(tmp_path / "recipe.yaml"))
    with pytest.raises(sl.CheckpointError, match="version: 1"):
        pruner.load_state_dict(torch.load(FOLDER / "checkpoint.pt")[2])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch reads no later release's programs")
def test_an_exported_int8_program_runs():
    program = torch.export.load(FOLDER / "int8.pt2")
    assert "sparselayers.int8" in str(program.graph)
    assert_close(program.module()(seeded(0, 2, 4, 16).float()), EXPECTED["exported"])


@pytest.mark.parametrize("name", ["bert", "bert_int8"])
def test_a_transformers_folder_opens(name):
    assert_close(logits_of(sl.hf.from_pretrained(FOLDER / name)), EXPECTED[name])
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(FOLDER / name)
    assert_close(logits_of(stock), EXPECTED[name])


def test_an_adapter_loads_and_merges():
    tuned = peft.PeftModel.from_pretrained(
        sl.hf.from_pretrained(FOLDER / "bert"), FOLDER / "adapter"
    )
    assert_close(logits_of(tuned), EXPECTED["adapter"])
    assert_close(logits_of(tuned.merge_and_unload()), EXPECTED["adapter"])
