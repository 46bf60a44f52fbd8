"""Every kind that has a stock module against that module in float64, in float and in int8."""

import copy

import pytest
import torch
from gpu_samples import INT8_KINDS
from kind_samples import ALL_SAMPLES, EVERYTHING, batch, masked, sample
from oracle import exact

import sparselayers as sl
from sparselayers.nn.slot import sparse_slots

pytestmark = pytest.mark.filterwarnings("ignore:pruning leaves the model")


def differentiated(model, x):
    """The output, and the input's gradient from a random upstream one."""
    x = x.clone().requires_grad_()
    output = model(x)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    output.backward(upstream.to(output))
    return exact(output), exact(x.grad)


@pytest.mark.parametrize("name", ALL_SAMPLES)
def test_results_and_gradients(gpu_backend, device, name):
    model = sample(name)
    sl.sparsify(model, {"sparsity": 0.7, **EVERYTHING})
    twin = masked(sample(name), model)
    model.to(device, torch.float32)
    found = differentiated(model, batch(0).to(device, torch.float32))
    torch.testing.assert_close(found, differentiated(twin, batch(0)), rtol=1e-4, atol=1e-5)
    for path, slot in sparse_slots(model):
        gradient = sl.SparseMatrix(slot.pattern, slot.parameter.grad).to_dense()
        expected = slot.layout.as_matrix(twin.get_parameter(f"{path}.{slot.name}").grad)
        torch.testing.assert_close(exact(gradient), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ALL_SAMPLES)
@pytest.mark.sweep
def test_gradcheck(backend, device, name):
    model = sample(name)
    sl.sparsify(model, {"sparsity": 0.7, **EVERYTHING})
    names, parameters = zip(*model.to(device).named_parameters(), strict=True)

    def call(x, *given):
        return torch.func.functional_call(model, dict(zip(names, given, strict=True)), x)

    operands = batch(0).to(device).requires_grad_(), *parameters
    assert torch.autograd.gradcheck(call, operands, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("name", INT8_KINDS)
@pytest.mark.parametrize("rule", [{"sparsity": 0.8}, {"structure": "2:4"}, {"sparsity": 0.1}])
def test_int8(gpu_backend, device, name, rule):
    model = sample(name).float()
    sl.sparsify(model, {**rule, **EVERYTHING})
    twin = masked(sample(name), model)
    with torch.no_grad():
        for path, slot in sparse_slots(model):
            weight = twin.get_parameter(f"{path}.{slot.name}")
            matrix = slot.layout.as_matrix(weight).float()
            scales = matrix.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
            weight.copy_(slot.layout.as_stock((matrix / scales).round() * scales))
    sl.quantize(model)
    found = differentiated(copy.deepcopy(model).to(device), batch(0).to(device, torch.float32))
    torch.testing.assert_close(found, differentiated(twin, batch(0)), rtol=1e-4, atol=1e-5)
