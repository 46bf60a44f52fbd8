"""What a user does, for test_hub.py. It needs an interpreter that has not imported sl.hf."""

import copy
import importlib
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from huggingface_hub import upload_file
from torch.testing import assert_close

import sparselayers as sl

assert os.environ["HF_ENDPOINT"].startswith("http://127.0.0.1:")
SIZES = {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 8, "vocab_size": 20}
IDS = torch.tensor([[1, 2, 3]])
OWN_MODEL = """
import transformers

class OwnConfig(transformers.GPT2Config):
    model_type = "own"

class OwnModel(transformers.GPT2LMHeadModel):
    config_class = OwnConfig
"""


def twin_of_pruned(model):
    twin = copy.deepcopy(model.eval())
    for name, layer in sl.sparsify(model, 0.75).layers.items():
        weight = twin.get_submodule(name).weight.data.view(-1)
        weight[weight.abs().argsort(descending=True)[layer.nnz :]] = 0
    return twin


def assert_like(loaded, twin):
    assert len(sl.summary(loaded).layers) == 4
    assert_close(loaded(IDS).logits, twin(IDS).logits)


twin = twin_of_pruned(model := hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES)))
model.push_to_hub("me/pushed", max_shard_size="1KB")
Path("saved").mkdir(), Path("saved/private.txt").write_text("not for the Hub")
model.save_pretrained("saved", push_to_hub=True)
Accelerator(cpu=True).save_model(model, "accelerated")
model.config.save_pretrained("accelerated")

Path("own_model.py").write_text(OWN_MODEL)
sys.path.insert(0, os.getcwd())
own = importlib.import_module("own_model")
own.OwnConfig.register_for_auto_class()
own.OwnModel.register_for_auto_class("AutoModelForCausalLM")
own_twin = twin_of_pruned(own_model := own.OwnModel(own.OwnConfig(**SIZES)))
own_model.push_to_hub("me/own")

sources = ["saved", "accelerated", "me/pushed", "me/saved"]
for source in sources:
    with pytest.raises(ValueError, match=r"import sparselayers\.hf"):
        hf.AutoModelForCausalLM.from_pretrained(source, ignore_mismatched_sizes=True)

importlib.import_module("sparselayers.hf")
assert_like(sl.hf.from_pretrained("me/pushed"), twin)
for source in sources:
    assert_like(hf.AutoModelForCausalLM.from_pretrained(source), twin)
    assert_like(sl.hf.from_pretrained(source), twin)
remote = hf.AutoModelForCausalLM.from_pretrained("me/own", trust_remote_code=True)
assert type(remote).__module__.startswith("transformers_modules.")
assert_like(remote, own_twin)
remote.save_pretrained("own")
assert_like(hf.AutoModelForCausalLM.from_pretrained("own", trust_remote_code=True), own_twin)
with pytest.raises(sl.CheckpointError, match="a model on the Hub"):
    sl.hf.from_pretrained("me/absent")

# The command takes a sparse model from the Hub, and its sentence-transformers files along.
model.push_to_hub("me/encoder")
copies = {"modules.json": b'[{"path": ""}, {"path": "1_Pooling"}]', "1_Pooling/config.json": b"{}"}
for name, content in copies.items():
    upload_file(path_or_fileobj=content, path_in_repo=name, repo_id="me/encoder")
command = importlib.import_module("sparselayers.cli").main
Path("recipe.yaml").write_text("{sparsity: 0.9, method: magnitude}")
assert command(["prune", "me/encoder", "--recipe", "recipe.yaml", "--out", "out"]) == 0
assert {name: Path("out", name).read_bytes() for name in copies} == copies
