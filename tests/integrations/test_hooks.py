"""The package attaches to what it is given, and leaves the rest of the process alone."""

import copy
import gc
import importlib
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
import sparselayers.hf
from sparselayers.nn.conversion import events


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def train(model, optimizer, step=None):
    optimizer.zero_grad()
    (loss := model(torch.arange(4.0)).sin().sum()).backward()
    (step or optimizer.step)()
    return loss


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=12))


@pytest.mark.slow
def test_a_fresh_process(tmp_path):
    script = Path(__file__).with_name("fresh_user.py")
    subprocess.run([sys.executable, "-I", script], cwd=tmp_path, check=True)


def test_the_heap_is_not_searched(tmp_path, monkeypatch):
    trained, untrained, partly_frozen, tied, dense = mlp(), mlp(), mlp(), gpt2(), gpt2()
    models = trained, untrained, partly_frozen, tied
    partly_frozen[0].requires_grad_(False)
    optimizers = [
        torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
        for model in models
    ]
    last_loss = train(trained, optimizers[0])
    with monkeypatch.context() as patch:
        for name in ("get_objects", "get_referrers", "collect"):
            patch.delattr(gc, name)
        assert all(sl.sparsify(model, 0.5).layers for model in models)
        dense.save_pretrained(tmp_path), dense.config.save_pretrained(tmp_path)
    assert last_loss.grad_fn is not None


def test_a_part_of_a_model_leaves_a_weight_that_is_tied_outside_it():
    model = gpt2()
    optimizer = torch.optim.Adam(model.parameters())
    report = sl.sparsify(model.transformer, {"types": "Embedding", "sparsity": 0.5})
    assert list(report.layers) == ["wpe"]
    assert "outside this model" in report.skipped["wte"]
    assert optimizer.param_groups[0]["params"][0].shape == (12, 8)


def wrapped_methods():
    """Every function of ours that stands in another library's module or class."""
    package, owners = str(Path(sl.__file__).parent), {}
    holders = ("classmethod", "staticmethod", "instancemethod")
    libraries = ("torch", "transformers", "peft", "accelerate", "lightning", "sentence_")
    for name, module in list(sys.modules.items()):
        if name.startswith(libraries) and isinstance(module, types.ModuleType):
            classes = [each for each in vars(module).values() if issubclass(type(each), type)]
            owners |= {id(each): each for each in (module, *classes)}
    return {
        f"{owner.__name__.rpartition('.')[2]}.{name}"
        for owner in owners.values()
        for name, each in list(vars(owner).items())
        for function in [each.__func__ if type(each).__name__ in holders else each]
        if type(function) is types.FunctionType
        and function.__code__.co_filename.startswith(package)
    }


@pytest.mark.slow
def test_the_manual_lists_what_is_wrapped():
    for name in ("sentence_transformers", "sparselayers.lightning"):
        importlib.import_module(name)
    events.install_hooks()
    page = (Path(__file__).parents[2] / "docs/compatibility.md").read_text("utf-8")
    cells = re.findall(r"^\| (.*?) \|", page.partition("## Wrapped methods")[2], re.MULTILINE)
    assert wrapped_methods() == set(re.findall(r"`(.*?)`", " ".join(cells)))


def test_an_optimizer_that_has_missed_a_change_between_patterns_raises():
    sl.sparsify(model := mlp(), 0.5)
    train(model, optimizer := torch.optim.Adam(model.parameters(), fused=True))
    (unseen, its_optimizer), given = (copy.deepcopy((model, optimizer)) for _ in range(2))
    sl.sparsify(unseen, 0.75)
    with pytest.raises(RuntimeError, match="pass the optimizer"):
        train(unseen, its_optimizer)
    sl.sparsify(model, 0.75), sl.sparsify(given[0], 0.75, optimizer=given[1])
    train(model, optimizer), train(*given)
    assert_close(given[0].state_dict(), model.state_dict(), rtol=0, atol=0)


def test_state_that_was_loaded_onto_the_meta_device_is_not_lost_silently():
    sl.sparsify(source := mlp(), 0.5)
    train(source, saved := torch.optim.Adam(source.parameters()))
    model = mlp().to("meta")
    optimizer = torch.optim.Adam(model.parameters())
    sl.load_state_dict(model, source.state_dict())
    optimizer.load_state_dict(saved.state_dict())
    with pytest.raises(RuntimeError, match="after the model is loaded"):
        train(model, optimizer)


def test_a_step_that_was_compiled_before_pruning_catches_up():
    twin = copy.deepcopy(model := mlp())
    optimizer, twins = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, twin))
    step = torch.compile(optimizer.step, backend="eager")
    for _ in range(2):
        train(model, optimizer, step), train(twin, twins)
    sl.sparsify(model, 0.5), sl.sparsify(twin, 0.5)
    train(model, optimizer, step), train(twin, twins)
    assert_close(model.state_dict(), twin.state_dict())


def test_a_dense_models_step_stays_one_graph():
    class Plain(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= parameter.grad

    sparse, model = sl.SparseLinear(4, 4), mlp()
    optimizer, before = Plain(model.parameters(), {}), model[0].weight.clone()
    train(model, optimizer, torch.compile(optimizer.step, backend="eager", fullgraph=True))
    assert_close(model[0].weight, before - model[0].weight.grad)
    assert sparse.nnz
