"""How often the host waits for a GPU. Without one, the same code runs on the CPU and is watched."""

import copy

import numpy as np
import pytest
import torch
from gpu_samples import INT8_KINDS, KINDS, ROUTED, input_on, sparse_sample, step
from pretend_gpu import waits
from torch import nn
from torch.nn.parallel import replicate

import sparselayers as sl
from sparselayers.core.pattern import verify

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.filterwarnings("ignore:pruning leaves the model"),
]

WAITING = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "bool": lambda x: bool(x.any()),
    "equal": lambda x: torch.equal(x, x + 1),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 1],
    "write by mask": lambda x: x.index_put_((x > 1,), x[2:].clone()),
    "write of a number": lambda x: x.__setitem__(x[:2].clone(), 1),
    "unique": lambda x: x.unique(),
    "bincount": lambda x: x.bincount(),
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "cpu": lambda x: x.cpu(),
    "to": lambda x: x.to("cpu"),
    "from a list": lambda x: x.new_tensor([1, 2]),
    "from NumPy": lambda x: torch.from_numpy(np.ones(2)).to(x.device),
    "within an op": lambda x: torch.ops.sparselayers.entry_table(x, x[:3], 9, x[:1]),
    "in backward": lambda x: differentiate(x.float().requires_grad_()),
    "in a check": lambda x: verify(sl.SparsityPattern(x, x[:3], (3, 9))),
}


def differentiate(x):
    x.register_hook(lambda gradient: gradient * gradient.sum().item())
    x.sum().backward()


@pytest.mark.parametrize("way", WAITING)
def test_the_count_sees_each_way_to_wait(device, way):
    x = torch.arange(4, device=device)
    with waits(device) as found:
        WAITING[way](x)
    assert found


def steady_waits(model, device):
    step(model, input_on(device))
    x = input_on(device, 1)
    with waits(device) as found:
        step(model, x)
    return found


@pytest.mark.parametrize("name", KINDS)
def test_a_steady_step(gpu_backend, device, name):
    found = steady_waits(sparse_sample(name, device), device)
    assert len(found) == (name in ROUTED), found


@pytest.mark.parametrize("name", INT8_KINDS)
@pytest.mark.parametrize("rule", [{}, {"sparsity": 0.1}, {"sparsity": 0.5, "structure": "2:4"}])
def test_a_steady_step_in_int8(device, name, rule):
    model = sparse_sample(name, device, **rule)
    sl.quantize(model)
    found = steady_waits(model, device)
    assert len(found) == (name in ROUTED), found


@pytest.mark.parametrize("rule", [{"method": "movement"}, {"regrow": {"every": 9, "end": 90}}])
def test_a_step_of_a_pruner_between_updates(device, rule):
    model, x = two_layers(32, device), torch.randn(8, 32, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    schedule = {"schedule": {"end": 90, "every": 9}} if "method" in rule else {}
    pruner = sl.Pruner(model, {"sparsity": 0.8, **rule, **schedule}, optimizer=optimizer)
    for _ in range(2):
        with waits(device) as found:
            optimizer.zero_grad(), step(model, x), optimizer.step(), pruner.step()
    assert found == []


def test_packed_sequences(gpu_backend, device):
    layer = sl.SparseLSTM(16, 8, device=device)
    packed = nn.utils.rnn.pack_padded_sequence(input_on(device).detach(), [4, 3, 3, 2, 2, 1, 1, 1])
    layer(packed)[0].data.sum().backward()
    with waits(device, on_host=[packed.batch_sizes]) as found:
        layer(packed)[0].data.sum().backward()
    assert found == []


def test_sparse_mm_dense_waits_for_its_count_alone(gpu_backend, device):
    a = (torch.randn(30, 40, device=device) - 1.5).relu().requires_grad_()
    b = torch.randn(40, 9, device=device, requires_grad=True)
    with waits(device) as found:
        product = sl.functional.sparse_mm_dense(a, b)
        product.sum().backward()
    assert len(found) == 1, found
    torch.testing.assert_close(product, a @ b)
    torch.testing.assert_close(b.grad, a.sum(0).unsqueeze(1).expand(-1, 9))


@pytest.mark.parametrize("name", ["linear", "cross", "lstm", "bmm", "experts", "embedding", "int8"])
def test_a_replica_of_data_parallel(device, monkeypatch, name):
    model = sparse_sample("linear" if name == "int8" else name, device)
    if name == "int8":
        sl.quantize(model)
    twin, x = copy.deepcopy(model), input_on(device)
    step(twin, x)

    def broadcast(tensors, devices, detach):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    monkeypatch.setitem(replicate.__globals__, "_broadcast_coalesced_reshape", broadcast)
    step(replicate(model, [0, 0])[1], x)
    model.zero_grad()
    with waits(device) as found:
        step(replicate(model, [0, 0])[1], x)
    assert len(found) == (name in ROUTED), found
    for own, other in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad)


SCHEDULE = {"start": 0, "end": 4, "every": 1}
REGROWN = {"sparsity": 0.8, "regrow": {"every": 2, "end": 8}}
UPDATES = {
    "magnitude": {"sparsity": 0.8, "schedule": SCHEDULE},
    "movement": {"sparsity": 0.8, "schedule": SCHEDULE, "method": "movement"},
    "global": {"sparsity": 0.8, "schedule": SCHEDULE, "distribution": "global"},
    "2:4": {"structure": "2:4", "schedule": SCHEDULE},
    "blocks": {"sparsity": 0.8, "structure": "4x4", "schedule": SCHEDULE, "distribution": "global"},
    "set": {"sparsity": 0.8, "regrow": {**REGROWN["regrow"], "method": "set"}},
    "rigl": {"sparsity": 0.95, "regrow": {**REGROWN["regrow"], "method": "rigl"}},
}


def two_layers(width, device):
    """Their weights are alike in size, so that ranking them together starves neither."""
    model = nn.Sequential(nn.Linear(width, 16), nn.Linear(16, width))
    for layer in model:
        nn.init.normal_(layer.weight, std=0.1)
    return model.to(device)


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_waits_as_often_at_any_width(device, monkeypatch, name):
    monkeypatch.setattr("sparselayers.pruning.training.gradients._CHUNK_ELEMENTS", 512)

    def count(width):
        model, x = two_layers(width, device), torch.randn(8, width, device=device)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
        pruner = sl.Pruner(model, UPDATES[name], optimizer=optimizer)
        for _ in range(2):
            optimizer.zero_grad(), step(model, x), optimizer.step()
            before = model[0].pattern
            with waits(device) as found:
                pruner.step()
        assert model[0].pattern != before
        return found

    narrow, wide = count(32), count(320)
    assert len(narrow) == len(wide) <= 20, wide
    assert not [each for each in wide if each.startswith(("cpu", "numpy", "to "))]


@pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm"])
@pytest.mark.parametrize("structure", ["unstructured", "2:4", "4x4"])
def test_calibrated_pruning_waits_as_often_at_any_width(device, method, structure):
    def count(width):
        model, x = two_layers(width, device)[:1], torch.randn(400, width, device=device)
        rule = {"sparsity": 0.5, "method": method, "structure": structure}
        with waits(device) as found:
            sl.sparsify(model, rule, calibration=[x])
        assert model[0].sparsity == 0.5
        return found

    narrow, wide = count(32), count(288)
    assert len(narrow) == len(wide), wide
