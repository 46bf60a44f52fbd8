"""Layers with accelerate's hooks."""

import copy
import pickle

import accelerate
import pytest
import torch
from accelerate import hooks
from torch import nn
from torch.testing import assert_close

import sparselayers as sl

pytestmark = pytest.mark.filterwarnings("error:.*builds the dense")


class Spelled(nn.Linear):
    def forward(self, input):
        product = input @ self.weight.T
        return product if self.bias is None else product + self.bias


class Negating(hooks.ModelHook):
    def post_forward(self, module, output):
        return -output


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(Spelled(8, 6), nn.Tanh(), nn.Linear(6, 4))


@pytest.mark.parametrize("method", ["magnitude", "wanda"])
def test_hooks_go_on_working(method):
    model, twin, input = mlp(), mlp(), torch.randn(5, 8)
    hooks.attach_align_device_hook(model, execution_device="cpu")
    hooks.add_hook_to_module(model[2], Negating(), append=True)
    options = {"calibration": [input]} if method == "wanda" else {}
    for each in (model, twin):
        assert not sl.sparsify(each, {"sparsity": 0.5, "method": method}, **options).skipped
    for each in (model, copy.deepcopy(model), sl.densify(copy.deepcopy(model))):
        assert_close(each(input), -twin(input))
        hooks.remove_hook_from_module(each, recurse=True)
        assert_close(each(input), twin(input))


def test_the_forward_that_a_removed_hook_leaves_follows_the_class(tmp_path):
    def unhooked():
        hooks.attach_align_device_hook(model := mlp(), execution_device="cpu")
        return hooks.remove_hook_from_module(model, recurse=True)

    model, twin, input = unhooked(), mlp(), torch.randn(5, 8)
    sl.sparsify(model, 0.5), sl.sparsify(twin, 0.5), sl.save(twin, tmp_path / "file")
    for each in (model, pickle.loads(pickle.dumps(model)), sl.load(unhooked(), tmp_path / "file")):
        assert torch.equal(each(input), twin(input))
        assert_close(sl.densify(each)(input), twin(input))


def test_a_hook_around_a_replaced_forward_is_left_alone():
    layer = nn.Linear(8, 8)
    layer.forward = torch.relu
    hooks.add_hook_to_module(layer, Negating())
    assert "forward has been replaced" in sl.sparsify(layer, 0.5).skipped[""]


@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_model_is_pruned_first_and_offloaded_afterwards(place, buffers, tmp_path_factory):
    def offloaded(model):
        options = {"execution_device": "cpu", "offload_buffers": buffers}
        if place == "cpu":
            return accelerate.cpu_offload(model, **options)
        return accelerate.disk_offload(model, tmp_path_factory.mktemp("weights"), **options)

    assert "prune it, and then offload" in sl.sparsify(offloaded(mlp()), 0.5).skipped["0"]
    model, input = mlp(), torch.randn(5, 8)
    sl.sparsify(model, 0.5)
    expected = model(input)
    assert torch.equal(offloaded(model)(input), expected)
    with pytest.raises(RuntimeError, match="before you offload"):
        sl.densify(model)
    assert torch.equal(model(input), expected)
