import errno
import io
import json
import re
import sys
from pathlib import Path, PureWindowsPath
from unittest import mock

import matplotlib.image
import numpy as np
import pytest
import torch
from packaging.version import Version
from torch import nn

import sparselayers as sl
from sparselayers import cli
from sparselayers.cli.console import say
from sparselayers.cli.data.folders import by_name
from sparselayers.cli.plot import density
from sparselayers.ops.backends import BACKENDS, native

RECIPE = """\
model:
  - {type: Linear, in_features: 1e6, out_features: 1e6}
  - ReLU
  - {type: SparseLinear, in_features: 6, out_features: 4}
prune:
  - structure: 2:4
train: {lr: 1e-3, id: "1e-3", on: "Null", note: "“é”"}
"""


@pytest.fixture
def saved(command):
    shared = sl.SparseLinear(10, 10, sparsity=0.75)
    model = nn.Sequential(shared, shared, sl.SparseBmm(2, 5, 10, sparsity=0.95), nn.Linear(5, 2))
    sl.save(model, "model.safetensors")


@pytest.mark.parametrize("name", ["", "prune", "compare", "inspect", "check", "doctor"])
def test_help(command, name):
    status, out, _ = command(f"{name} --help")
    assert status == 0
    assert out.startswith(f"usage: sparselayers {name}")


@pytest.mark.parametrize("line", ["", "trim", "inspect", "prune x --recipe r --out o --windows 0"])
def test_a_bad_command_line(command, line):
    status, _, err = command(line)
    assert status == 2
    assert "error:" in err


def test_check_prints_an_equal_recipe_and_what_it_prunes(command):
    Path("recipe.yaml").write_text(RECIPE, encoding="utf-8")
    status, out, _ = command("check recipe.yaml")
    assert status == 0
    assert "Layer 0 is pruned by rule 1" in out
    assert "Layer 2 is skipped" in out
    Path("again.yaml").write_text(out, encoding="utf-8")
    assert sl.Recipe.load("again.yaml") == sl.Recipe.load("recipe.yaml")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("structure", "structur", "recipe.yaml:6: prune[0].structur: unknown key"),
        ("ReLU", "Relu", "recipe.yaml:3: unknown layer type 'Relu'"),
        ("2:4", "2:4\n    targets: 3", "recipe.yaml:7: target '3' matches no module"),
    ],
)
def test_check_reports_a_mistake(command, right, wrong, message):
    Path("recipe.yaml").write_text(RECIPE.replace(right, wrong), encoding="utf-8")
    status, out, err = command("check recipe.yaml")
    assert (status, out) == (1, "")
    assert err.startswith(f"error: {message}")


def test_check_points_out_likely_typos_and_allows_other_keys(command):
    own = "data: digits, window: 2, calibration_images: 8, learning_rate: 1, epochs: 2"
    Path("recipe.yaml").write_text(f"train: {{{own}}}")
    assert command("check recipe.yaml").out.endswith("# The recipe is valid.\n")
    Path("recipe.yaml").write_text("train:\n  epohcs: 2\n  rl: 1\n  distill: {temprature: 3}")
    status, out, _ = command("check recipe.yaml")
    assert (status, "is valid" in out) == (0, False)
    found = re.findall(r"typo: recipe.yaml:(\d).* Did you mean '(\w+)'", out)
    assert found == [("2", "epochs"), ("3", "lr"), ("4", "temperature")]


@pytest.mark.usefixtures("saved")
def test_inspect(command):
    status, out, _ = command("inspect model.safetensors")
    rows = [line.split() for line in out.splitlines()]
    assert status == 0
    assert ["0", "SparseLinear", "10x10", "float32", "25", "75.00%"] in rows
    assert ["2", "SparseBmm", "2x5x10", "float32", "5", "95.00%"] in rows
    assert ["all", "sparse", "layers", "30", "85.00%"] in rows


@pytest.mark.usefixtures("saved")
def test_inspect_as_json_with_a_plot(command):
    status, out, _ = command("inspect . --json --plot")
    facts = json.loads(out)
    assert status == 0
    assert list(facts["layers"]) == ["0", "2"]
    assert facts["layers"]["2"]["shape"] == [2, 5, 10]
    assert (facts["nnz"], facts["sparsity"], facts["dense_elements"]) == (30, 0.85, 22)
    assert facts["file_bytes"] == Path("model.safetensors").stat().st_size
    assert matplotlib.image.imread("patterns.png").std() > 0


def test_the_plot_shows_the_share_of_entries():
    small = sl.SparseLinear(7, 5, sparsity=0.5)
    assert np.array_equal(density(small.pattern), (small.to_dense() != 0).numpy())
    large = sl.SparseLinear(513, 300, sparsity=0.5)
    mask = (large.to_dense() != 0).double()[None]
    assert np.allclose(density(large.pattern), nn.functional.avg_pool2d(mask, (2, 3))[0].numpy())
    huge = sl.SparsityPattern([0, 1], [2**61], (1, 2**62))
    assert density(huge).nonzero()[1].tolist() == [128]


@pytest.mark.usefixtures("saved")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect absent", "No such file"),
        ("inspect short", "not a whole safetensors file"),
        ("inspect . --plot picture.bmp", "ending in .png"),
        ("inspect . --plot absent/picture.png", "No such file"),
        ("check absent.yaml", "No such file"),
        ("check model.safetensors", "model.safetensors:1"),
    ],
)
def test_bad_files(command, line, message):
    Path("short").write_bytes(Path("model.safetensors").read_bytes()[:-1])
    status, _, err = command(line)
    assert status == 1
    assert message in err


def verdicts(out):
    rows = out.partition("\ncpu\n")[2].partition("\n\n")[0].splitlines()
    return {row.split()[0]: row[26:] for row in rows}


def test_the_version_is_the_packages(command):
    assert command("--version")[:2] == (0, f"sparselayers {sl.__version__}\n")
    assert Version(sl.__version__) >= Version("0.1.0")


def test_redirected_output_is_utf8_whatever_the_code_page(tmp_path, monkeypatch):
    layer = torch.nn.ModuleDict({"слой": sl.SparseLinear(4, 4)})
    sl.save(layer, tmp_path / "model")
    stream = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", stream)
    assert cli.main(["inspect", str(tmp_path / "model")]) == 0
    assert "слой" in stream.buffer.getvalue().decode()


def test_a_closed_pipe_does_not_stop_a_run_on_windows(monkeypatch):
    closed = mock.Mock(**{"write.side_effect": OSError(errno.EINVAL, "Invalid argument")})
    monkeypatch.setattr(sys, "stderr", closed)
    say("saving")
    assert closed.write.called


def test_files_have_one_order_on_every_system():
    paths = [PureWindowsPath(name) for name in ("bird/a.png", "Cat/b.png", "Cat/C.png")]
    assert by_name(paths) == paths[::-1]


def test_doctor(command):
    _, out, _ = command("doctor")
    assert f"instruction set: {native.instruction_set()} " in out
    for name, backend in BACKENDS.items():
        reason = backend.why_missing(torch.device("cpu"))
        assert verdicts(out)[name] == (f"unavailable: {reason}" if reason else "works")
    assert verdicts(out)["native"] == "works"


def test_doctor_fails_on_a_missing_default(command, monkeypatch):
    monkeypatch.setattr(BACKENDS["native"], "why_missing", lambda device: "install a compiler.")
    status, out, _ = command("doctor")
    assert (status, verdicts(out)["native"]) == (1, "unavailable: install a compiler.")


def test_doctor_fails_on_a_wrong_gradient(command, monkeypatch):
    monkeypatch.setattr(BACKENDS["dense"], "sddmm", lambda pattern, *_: torch.zeros(pattern.nnz))
    status, out, _ = command("doctor")
    assert status == 1
    assert verdicts(out)["dense"].startswith("FAILED")


def test_a_bug_keeps_its_traceback(command, monkeypatch):
    monkeypatch.setattr("sparselayers.cli.doctor._check_backends", lambda: True)
    with pytest.raises(TypeError, match="positional argument"):
        command("doctor")
