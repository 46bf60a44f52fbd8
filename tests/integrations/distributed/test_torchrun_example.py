"""examples/distributed_pruning.py, on two processes of this machine."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from integrations.distributed.two_ranks import LOOPBACK

import sparselayers as sl

EXAMPLE = Path(__file__).parents[3] / "examples" / "distributed_pruning.py"
RECIPE = """
model:
  - {type: Linear, in_features: 64, out_features: 100}
  - {type: ReLU}
  - {type: Linear, in_features: 100, out_features: 10}
prune:
  - {sparsity: 0.8, schedule: {type: cubic, start: 6, end: 30, every: 6}}
train: {data: digits, epochs: 5, batch_size: 128, lr: 1e-2}
"""


@pytest.mark.slow
def test_it_trains_prunes_and_saves(tmp_path):
    recipe, saved = tmp_path / "recipe.yaml", tmp_path / "model.safetensors"
    recipe.write_text(RECIPE)
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    result = subprocess.run(
        [sys.executable, *torchrun.split(), EXAMPLE, recipe, "--out", saved],
        env={**os.environ, **LOOPBACK},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy ([\d.]+)%", result.stdout)[1]) > 90
    model = sl.build(recipe)
    sl.load(model, saved)
    assert sl.summary(model).sparsity == pytest.approx(0.8)
