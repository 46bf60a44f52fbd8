"""A pattern's plans stay few. sharing_test.cpp counts the threads' work and scratch memory."""

import pytest
import torch

import sparselayers as sl
from sparselayers.ops.backends.native.handle import handle_of


@pytest.fixture(autouse=True)
def _threads_restored():
    threads = torch.get_num_threads()
    with sl.use_backend("native"):
        yield
    torch.set_num_threads(threads)


def plan_bytes(layer):
    handle = handle_of(layer.pattern)
    return handle.c.sl_pattern_bytes(handle.address)


@pytest.mark.sweep
@pytest.mark.parametrize(("inputs", "outputs"), [(768, 3072), (3072, 768)])
def test_128_batch_sizes_on_64_threads_leave_a_quarter_of_the_dense_state(inputs, outputs):
    layer = sl.SparseLinear(inputs, outputs, sparsity=0.9)
    x, upstream = torch.randn(920, inputs, requires_grad=True), torch.randn(920, outputs)
    torch.set_num_threads(64)
    for rows in (*range(1, 17), *range(24, 920, 8)):
        torch.autograd.grad(layer(own := x[:rows]), (own, layer.values), upstream[:rows])
    with_adamw = 4 * layer.values.nbytes + layer.col_indices.nbytes + layer.crow_indices.nbytes
    assert with_adamw + plan_bytes(layer) <= 0.25 * 4 * 4 * inputs * outputs


def test_plans_for_another_number_of_threads_are_dropped():
    layer, x, sizes = sl.SparseLinear(768, 768, sparsity=0.9), torch.randn(16, 768), []
    for threads in (1, 2, 3, 5, 1):
        torch.set_num_threads(threads)
        layer(x)
        sizes.append(plan_bytes(layer))
    assert sizes[-1] == sizes[0]
