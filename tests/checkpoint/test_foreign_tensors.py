"""Tensors that another library has put into a model."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from transformers import BertConfig, BertModel

import sparselayers as sl

SAVERS = {
    "sl.save": lambda model, folder: sl.save(model, folder / "model.safetensors"),
    "sl.hf": lambda model, folder: sl.hf.save_pretrained(model, folder),
    "method": lambda model, folder: model.save_pretrained(folder),
}
# Where `make` puts it. On the usual path, transformers would import it in every process.
TORCHAO = Path(sys.prefix, "torchao")
WITH_TORCHAO = """
import torch, sparselayers as sl
from torchao.quantization import Int8WeightOnlyConfig, quantize_

model = torch.nn.Sequential(sl.SparseLinear(16, 16), torch.nn.Linear(16, 16))
quantize_(model, Int8WeightOnlyConfig())
sl.save(model, "model.safetensors")
"""


def wrap(layer):
    """As torchao does it: a subclass that has no storage of its own."""
    weight = layer.weight.detach()
    layer.weight = nn.Parameter(TwoTensor(weight, weight.clone()), requires_grad=False)


@pytest.mark.parametrize("saver", SAVERS)
def test_a_tensor_subclass_is_refused_with_the_way_out(saver, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    model = BertModel(BertConfig(vocab_size=8, num_hidden_layers=1, **sizes))
    sl.sparsify(model, {"sparsity": 0.8, "ignore": "pooler.dense"})
    wrap(model.pooler.dense)
    with pytest.raises(TypeError, match=r"pooler.dense.weight .* tensor subclass .*sl\.quantize"):
        SAVERS[saver](model, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(
    not (TORCHAO.exists() or importlib.util.find_spec("torchao")), reason="`make test` installs it"
)
@pytest.mark.slow
def test_a_model_that_torchao_has_quantised_is_refused(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([*sys.path, str(TORCHAO)])}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    errors = subprocess.run([sys.executable, "-c", WITH_TORCHAO], timeout=900, **options).stderr
    assert "TypeError: expected 1.weight to be an ordinary tensor, got torchao's" in errors
    assert "sl.quantize" in errors
    assert list(tmp_path.iterdir()) == []


class Labelled(torch.Tensor):
    pass


def test_a_subclass_that_only_adds_methods_is_saved(path):
    model, fresh = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    model.running_mean = torch.randn(4).as_subclass(Labelled)
    sl.save(model, path)
    assert torch.equal(sl.load(fresh, path).running_mean, model.running_mean)
