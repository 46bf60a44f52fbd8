"""SparseLinear and functional.linear against float64 dense, on every backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, assert_rounded, exact, mask_of, masked_twin, scatter, small_model
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F

import sparselayers as sl


def check_layer(layer, input, outputs=None):
    input = input.detach().requires_grad_()
    result = layer(input, outputs=outputs)
    upstream = torch.randn_like(result)
    leaves = [input, *layer.parameters()]
    grads = torch.autograd.grad(result, leaves, upstream)
    mask = mask_of(layer.pattern)

    def reference(transform):
        input, values, *bias = copies = [transform(exact(t)).requires_grad_() for t in leaves]
        output = F.linear(input, scatter(mask, values), *bias)
        if outputs is not None:
            output = output[..., torch.as_tensor(outputs, dtype=torch.int64).cpu()]
        return output.detach(), *torch.autograd.grad(output, copies, transform(exact(upstream)))

    assert result.is_contiguous()
    assert result.dtype == layer.values.dtype
    for case in zip((result, *grads), reference(torch.clone), reference(torch.abs), strict=True):
        assert_rounded(*case)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_any_leading_dimensions(backend, device, dtype, bias):
    layer = sl.SparseLinear(45, 29, bias, sparsity=0.7, device=device, dtype=dtype)
    for leading in [(), (1,), (70,), (3, 5), (2, 1, 3, 4), (0,), (3, 0), (0, 3)]:
        check_layer(layer, torch.randn(*leading, 45, device=device, dtype=dtype))


def test_non_contiguous_inputs(backend, device):
    layer = sl.SparseLinear(12, 9, sparsity=0.5, device=device)
    block = torch.randn(12, 12, 24, device=device)
    for input in (
        block[..., ::2],
        block.transpose(1, 2),
        block[:, 3, 5:17],
        block[..., 0].t(),
        block[0, 0, :12].expand(4, 5, 12),
    ):
        check_layer(layer, input)


@given(
    features=st.tuples(st.integers(0, 200), st.integers(0, 80)),
    leading=st.lists(st.integers(0, 9), max_size=3),
    sparsity=st.sampled_from([0.0, 0.3, 0.9, 0.99, 1.0]),
    dtype=st.sampled_from(DTYPES),
    bias=st.booleans(),
)
def test_any_layer(backend, device, features, leading, sparsity, dtype, bias):
    torch.manual_seed(sum(features))
    layer = sl.SparseLinear(*features, bias, sparsity=sparsity, device=device, dtype=dtype)
    check_layer(layer, torch.randn(*leading, features[0], device=device, dtype=dtype))


def test_gradient_of_a_sum(backend, device):
    """Its upstream gradient is one number with strides of zero."""
    model = small_model(device=device)
    twin, input = masked_twin(model), torch.randn(66, 7)
    model(input.to(device)).sum().backward()
    twin(input).sum().backward()
    for own, other in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(own.grad.cpu(), other.grad, rtol=1e-5, atol=1e-4)


def test_result_can_be_changed_in_place(backend, device):
    layer = sl.SparseLinear(7, 5, sparsity=0.5, device=device)
    twin = masked_twin(layer)
    for input in (torch.randn(7), torch.randn(1, 7), torch.randn(6, 7), torch.randn(2, 3, 7)):
        layer(input.to(device)).relu_().square().sum().backward()
        twin(input).relu_().square().sum().backward()
    torch.testing.assert_close(layer.values.grad.cpu(), twin.values.grad)


def test_first_and_second_derivatives(backend, device):
    layer = sl.SparseLinear(4, 3, sparsity=0.5, device=device, dtype=torch.float64)
    input = torch.randn(2, 1, 4, device=device, dtype=torch.float64, requires_grad=True)

    def call(input, values, bias):
        return sl.functional.linear(input, sl.SparseMatrix(layer.pattern, values), bias)

    assert gradcheck(call, (input, layer.values, layer.bias), nondet_tol=1e-12)
    assert gradgradcheck(call, (input, layer.values, layer.bias), nondet_tol=1e-12)


@pytest.mark.parametrize("outputs", [[3], [28, 0, 7], [5, 5, 2, 5], [], range(29)], ids=str)
def test_chosen_outputs(backend, device, outputs):
    layer = sl.SparseLinear(45, 29, sparsity=0.93, device=device)
    input = torch.randn(2, 3, 45, device=device)
    check_layer(layer, input, list(outputs))
    check_layer(layer, input, torch.tensor(outputs, dtype=torch.int32, device=device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(backend, device, dtype):
    layer = sl.SparseLinear(300, 20, sparsity=0.5, device=device)
    input = torch.randn(9, 300, device=device, requires_grad=True)
    with torch.autocast(device.type, dtype):
        result = layer(input)
    upstream = torch.randn_like(result)
    grads = torch.autograd.grad(result, [input, *layer.parameters()], upstream)
    assert result.dtype == dtype
    assert all(grad.dtype == torch.float32 for grad in grads)

    layer.to(dtype)
    check_layer(layer, input.to(dtype))
    expected = layer(cast := input.to(dtype))
    assert torch.equal(result, expected)
    expected_grads = torch.autograd.grad(expected, [cast, *layer.parameters()], upstream)
    assert all(map(torch.equal, grads, (grad.float() for grad in expected_grads)))


def test_autocast_leaves_float64(backend, device):
    layer = sl.SparseLinear(8, 6, sparsity=0.5, device=device, dtype=torch.float64)
    with torch.autocast(device.type, torch.bfloat16):
        check_layer(layer, torch.randn(3, 8, device=device, dtype=torch.float64))


def test_training_after_inference_mode(backend, device):
    layer = sl.SparseLinear(8, 6, sparsity=0.5, device=device)
    input = torch.randn(3, 8, device=device)
    with torch.inference_mode():
        layer(input)
    check_layer(layer, input)


def test_layer_made_in_inference_mode(backend, device):
    with torch.inference_mode():
        layer = sl.SparseLinear(8, 6, sparsity=0.5, device=device)
        input = torch.randn(3, 8)
        torch.testing.assert_close(layer(input.to(device)).cpu(), masked_twin(layer)(input))


def test_moving_to_the_device_and_back(backend, device):
    layer = sl.SparseLinear(8, 6, sparsity=0.5)
    before = layer.to_dense()
    check_layer(layer.to(device), torch.randn(3, 8, device=device))
    assert torch.equal(layer.cpu().to_dense(), before)


@pytest.mark.parametrize(
    ("input", "outputs", "error", "message"),
    [
        (torch.ones(2, 7), None, ValueError, r"8 features.*\(2, 7\)"),
        (torch.ones(()), None, ValueError, r"8 features.*\(\)"),
        (torch.ones(2, 8).double(), None, TypeError, "float32, got torch.float64"),
        (torch.ones(2, 8).long(), None, TypeError, "float32, got torch.int64"),
        (torch.ones(2, 7).to_sparse(), None, ValueError, r"8 features.*\(2, 7\)"),
        (torch.ones(2, 8), [6], IndexError, "below 6, got 6"),
        (torch.ones(2, 8), [-1], IndexError, "at least 0.*got -1"),
        (torch.ones(2, 8), [0.5], TypeError, "int64, got torch.float32"),
        (torch.ones(2, 8), [True] * 6, TypeError, "int64, got torch.bool"),
        (torch.ones(2, 8), [[0]], ValueError, r"1-D, got shape \(1, 1\)"),
    ],
)
def test_wrong_inputs_are_named(backend, device, input, outputs, error, message):
    with pytest.raises(error, match=message):
        sl.SparseLinear(8, 6, device=device)(input.to(device), outputs=outputs)
