"""Folders that compressed-tensors wrote, against the dense models that it was given."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import sparselayers as sl
import sparselayers.hf
from sparselayers.cli import main

FOLDER = Path(__file__).with_name("compressed_tensors")
ATTENTION = {"q_proj": 64, "k_proj": 96, "v_proj": 32}
UNSTRUCTURED = ATTENTION | dict.fromkeys(["gate_proj", "up_proj", "down_proj"], 80)
TWO_OF_FOUR = {"q_proj": 128, "k_proj": 64, "v_proj": 64}  # with two stored zeros in the first
TWO_OF_FOUR |= dict.fromkeys(["gate_proj", "up_proj", "down_proj"], 160)

pytestmark = pytest.mark.filterwarnings("ignore:.*larger")


def counts(model):
    return {name.rpartition(".")[2]: row.nnz for name, row in sl.summary(model).layers.items()}


@pytest.mark.parametrize(
    ("name", "twin", "nnz"),
    [
        ("llama-sparse-bitmask", "llama-unstructured", UNSTRUCTURED),
        ("llama-sparse-24-bitmask", "llama-24", TWO_OF_FOUR),
        ("llama-dense", "llama-unstructured", UNSTRUCTURED),
        (
            "mixtral-sparse-bitmask",
            "mixtral-unstructured",
            ATTENTION | {"gate_up_proj": 480, "down_proj": 240},
        ),
    ],
)
def test_a_model_opens_sparse_and_is_saved_as_ours(logits, tmp_path, name, twin, nnz):
    twin = AutoModelForCausalLM.from_pretrained(FOLDER / "twins" / twin)
    model = sl.hf.from_pretrained(FOLDER / name)
    assert counts(model) == nnz
    assert_close(logits(model), logits(twin))
    model.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert counts(again) == nnz
    assert_close(sl.densify(again).state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama-sparse-bitmask", "llama-sparse-24-bitmask"])
def test_the_stock_loader_refuses_a_bitmask(name):
    with pytest.raises(sl.CheckpointError, match=r"sparselayers\.hf\.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(FOLDER / name)


def test_the_command_prunes_one_further(logits, tmp_path):
    source = str(FOLDER / "llama-sparse-24-bitmask")
    (recipe := tmp_path / "recipe.yaml").write_text("{sparsity: 0.8, method: magnitude}")
    assert main(["prune", source, "--recipe", str(recipe), "--out", str(tmp_path)]) == 0
    twin = AutoModelForCausalLM.from_pretrained(FOLDER / "twins/llama-24")
    sl.sparsify(twin, 0.8)
    assert_close(logits(sl.hf.from_pretrained(tmp_path)), logits(twin))


def edited(folder, edit):
    shutil.copytree(FOLDER / "llama-sparse-bitmask", folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(FOLDER / "llama-sparse-bitmask/model.safetensors")
    edit(config, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_the_names_of_early_releases(logits, tmp_path):
    def rename(config, tensors):
        config["compression_config"] = config.pop("quantization_config")
        for key in [key for key in tensors if not key.endswith(("weight", "bias"))]:
            tensors[".weight.".join(key.rsplit(".", 1))] = tensors.pop(key)

    twin = AutoModelForCausalLM.from_pretrained(FOLDER / "twins/llama-unstructured")
    assert_close(logits(sl.hf.from_pretrained(edited(tmp_path, rename))), logits(twin))
    with pytest.raises(ValueError, match=r"sparselayers\.hf\.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c, t: t.pop(f"{Q}.bitmask"), "expected the tensor .*q_proj.bitmask"),
        (lambda c, t: t.pop(f"{Q}.compressed"), "does not fit.*q_proj.weight"),
        (lambda c, t: t[f"{Q}.bitmask"][0].fill_(255), "values of its bitmask"),
        (lambda c, t: t[f"{Q}.shape"].fill_(2**40), "expected a bitmask"),
        (lambda c, t: t.update({f"{Q}.compressed": torch.ones(64).char()}), "quantised"),
        (lambda c, t: c.update(intermediate_size=24), "does not fit.*down_proj"),
        (lambda c, t: c["quantization_config"].update(config_groups={"a": {}}), "also quantised"),
        (lambda c, t: c["quantization_config"]["sparsity_config"].update(format="x"), "formats"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, edit, message):
    with pytest.raises(sl.CheckpointError, match=message):
        sl.hf.from_pretrained(edited(tmp_path, edit))
