"""What a user does, for test_hooks.py. It needs an interpreter that has imported only torch."""

import copy
import gc
import importlib
import sys

import torch
from torch import nn
from torch.nn.modules import module


def untouched():
    replaceable = torch.optim.Optimizer.__init__, torch.optim.Optimizer.__setstate__
    return *replaceable, torch.onnx.export, len(module._global_forward_pre_hooks)


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(4.0)).sin().sum().backward()
    optimizer.step()


def refuse(*args):
    raise AssertionError("the heap was searched")


model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
twin = copy.deepcopy(model)
optimizer, twins = (torch.optim.Adam(each.parameters(), 0.1, fused=True) for each in (model, twin))
train(model, optimizer), train(twin, twins)
before = untouched()

sl = importlib.import_module("sparselayers")
real = gc.get_objects, gc.get_referrers, gc.collect
gc.get_objects = gc.get_referrers = gc.collect = refuse
first = sl.SparseLinear(8, 8)
sl.sparsify(model, 0.5)
gc.get_objects, gc.get_referrers, gc.collect = real

# An optimizer that last stepped before the import catches up.
masks = [layer.to_dense() != 0 for layer in model]
for layer, mask in zip(twin, masks, strict=True):
    layer.weight.data *= mask
train(model, optimizer), train(twin, twins)
for own, dense, mask in zip(model, twin, masks, strict=True):
    torch.testing.assert_close(own.values, dense.weight[mask])

# Libraries that are imported after the first sparse layer still meet it rightly.
hf = importlib.import_module("transformers")
gpt2 = hf.GPT2Model(hf.GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=10))
gpt2.h[0].attn.c_proj = first
gpt2.save_pretrained("swapped")
with open("swapped/config.json") as file:
    assert "sparselayers" in file.read()
peft = importlib.import_module("peft")
tuned = peft.get_peft_model(gpt2, peft.LoraConfig(target_modules="all-linear"))
assert tuned.h[0].attn.c_proj.get_base_layer() is first

importlib.import_module("sparselayers.hf")
assert untouched() == before
assert not [each for each in sys.meta_path if type(each).__module__.startswith("sparselayers")]
