"""The Hub, a repository's own code and the refusal, in a new interpreter beside a stand-in Hub."""

import importlib.metadata
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from local_hub import local_hub

import sparselayers.hf


@pytest.mark.slow
def test_a_model_goes_to_the_hub_and_back(tmp_path):
    with local_hub() as (address, repositories):
        environment = {key: each for key, each in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home")}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        environment |= {"HF_TOKEN": "none", "no_proxy": "127.0.0.1"}
        command = [sys.executable, Path(__file__).with_name("hub_user.py")]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    files = {"README.md", "config.json", "generation_config.json", "model.safetensors"}
    assert repositories["me/saved"].keys() == files
    assert "model.safetensors.index.json" in repositories["me/pushed"]
    assert "own_model.py" in repositories["me/own"]
    assert "1_Pooling/config.json" in repositories["me/encoder"]


def test_an_old_transformers_is_named(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "4.57.6")
    with pytest.raises(ImportError, match=r"(?s)transformers>=5.*4\.57\.6.*pip install"):
        runpy.run_path(sparselayers.hf.__file__)
