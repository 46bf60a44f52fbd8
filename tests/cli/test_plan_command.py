from pathlib import Path

import pytest
import torch
from cli import tiny

import sparselayers as sl

TEXT = "--calibration data/train.txt --windows 8 --window-length 16"


def test_the_recipe_is_that_of_the_function_and_prune_takes_it(command):
    model = tiny.language_model()
    status, out, _ = command(f"plan dense --sparsity 70% {TEXT}")
    assert status == 0
    assert "70.0% sparse" in out
    assert command(f"plan dense --sparsity 0.7 {TEXT} --out plan.yaml").status == 0
    assert Path("plan.yaml").read_text() == out
    ids = torch.tensor(tiny.ids_of(Path("data/train.txt").read_text()))[:128].view(8, 1, 16)
    recipe = sl.plan(model, [{"input_ids": window} for window in ids], sparsity=0.7)
    assert sl.Recipe.load("plan.yaml") == recipe
    assert command(f"prune dense --recipe plan.yaml {TEXT} --out sparse").status == 0
    rules = {rule.targets[0]: rule.sparsity for rule in recipe.prune}
    layers = sl.summary(sl.hf.from_pretrained("sparse")).layers
    assert {name: each.sparsity for name, each in layers.items()} == pytest.approx(rules, abs=0.01)


@pytest.mark.slow
def test_images_another_method_and_the_plot(command):
    tiny.image_classifier()
    options = "--method magnitude --ignore classifier --ignore *.layer*.0.* --plot errors.svg"
    line = f"plan dense --sparsity 0.8 --calibration data/train --out plan.yaml {options}"
    assert command(line).status == 0
    rules, drawing = sl.Recipe.load("plan.yaml").prune, Path("errors.svg").read_text()
    assert {rule.method for rule in rules} == {"magnitude"}
    assert all(".1." in rule.targets[0] for rule in rules)
    assert all(f"{rule.targets[0]}: {rule.sparsity:.1%}" in drawing for rule in rules)


@pytest.mark.slow
def test_a_speedup_out_of_reach_leaves_the_old_recipe(command):
    tiny.language_model()
    Path("plan.yaml").write_text("old")
    status, _, err = command(f"plan dense --speedup 1000x {TEXT} --out plan.yaml")
    assert (status, Path("plan.yaml").read_text()) == (1, "old")
    assert "cannot be reached" in err
    assert "The best is" in err


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--calibration text.txt", 2, "--sparsity --speedup is required"),
        ("--speedup fast", 2, "a number like 2"),
        ("--speedup 1 --calibration text.txt", 1, "above 1"),
        ("--sparsity 0,7 --calibration text.txt", 1, "Write 0.7"),
        ("--sparsity 0.7", 1, "Add --calibration"),
        ("--sparsity 0.7 --calibration text.txt --out text.txt", 1, "would overwrite"),
        ("--sparsity 0.7 --calibration text.txt --out no/plan.yaml", 1, "existing folder"),
        ("--sparsity 0.7 --calibration text.txt --plot plan.doc", 1, "ending in .png"),
    ],
)
def test_mistakes_are_named_before_the_model_is_loaded(command, options, status, message):
    Path("text.txt").write_text("some text")
    result = command(f"plan ./missing {options}")
    assert result.status == status
    assert message in result.err
