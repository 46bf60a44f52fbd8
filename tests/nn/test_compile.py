"""torch.compile, torch.export and torch.jit.trace."""

import io

import pytest
import torch
from oracle import assert_same_gradients, masked_twin, small_model
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.core.positions import random_pattern
from sparselayers.nn.conversion.change import change
from sparselayers.nn.slot import Slot
from sparselayers.ops.backends import BACKENDS


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def check_step(compiled, model, input):
    twin = masked_twin(model)
    model.zero_grad(), twin.zero_grad()
    result, expected = compiled(input), twin(input)
    upstream = torch.randn_like(expected)
    result.backward(upstream), expected.backward(upstream)
    assert_close(result, expected)
    assert_same_gradients(model, twin)


@pytest.mark.slow
def test_inductor_trains_in_one_graph():
    model = small_model()
    compiled = torch.compile(model, fullgraph=True)
    check_step(compiled, model, torch.randn(2, 5, 7))
    change(Slot(model[0]), random_pattern((9, 7), model[0].nnz))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_step(compiled, model, torch.randn(2, 5, 7))


def test_any_batch_size_shares_a_graph():
    model, counter = small_model(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for batch in (3, 5, 70):
        check_step(compiled, model, torch.randn(batch, 7))
    assert counter.frame_count == 1


@torch._dynamo.config.patch(force_parameter_static_shapes=False)
def test_gradual_pruning_shares_a_graph():
    model, counter = small_model(0.0), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for nnz in range(60, 10, -4):
        change(Slot(model[0]), random_pattern((9, 7), nnz))
        check_step(compiled, model, torch.randn(3, 7))
    assert counter.frame_count == 2


@torch._dynamo.config.patch(recompile_limit=1)
def test_too_many_static_sizes_fail_loudly():
    model = small_model(0.0)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(torch.randn(3, 7))
    change(Slot(model[0]), random_pattern((9, 7), 20))
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        compiled(torch.randn(3, 7))


def test_use_backend_reaches_compiled_forward_and_backward(monkeypatch):
    calls = []
    for name in ("torch", "dense"):
        sddmm = BACKENDS[name].sddmm
        monkeypatch.setattr(
            BACKENDS[name], "sddmm", lambda *a, n=name, f=sddmm: calls.append(n) or f(*a)
        )
    compiled = torch.compile(sl.SparseLinear(7, 4), backend="aot_eager", fullgraph=True)
    for name in ("torch", "dense", "torch"):
        with sl.use_backend(name):
            result = compiled(torch.randn(3, 7))
        result.sum().backward()
    assert calls == ["torch", "dense", "torch"]


def test_autocast_and_checkpointing_in_one_graph():
    model, input = small_model(), torch.randn(3, 7)

    def forward(input):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(model, input, use_reentrant=False)

    results = [
        f(input) for f in (forward, torch.compile(forward, backend="aot_eager", fullgraph=True))
    ]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(r.sum(), list(model.parameters())) for r in results))


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.slow
def test_chosen_outputs(fullgraph):
    layer, input = sl.SparseLinear(7, 9, sparsity=0.5), torch.randn(3, 7)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=fullgraph)
    for ids in torch.tensor([[8, 0, 0], [1, 2, 5]]):
        results = compiled(input, ids), layer(input)[:, ids]
        assert_close(*results)
        assert_close(*(torch.autograd.grad(r.square().sum(), layer.values) for r in results))
    with pytest.raises((IndexError, RuntimeError), match="expected outputs"):
        compiled(input, torch.tensor([1, -2, 3]))


def test_functional_linear_on_a_sparse_matrix():
    layer, input = sl.SparseLinear(7, 9, sparsity=0.5), torch.randn(3, 7)
    compiled = torch.compile(sl.functional.linear, backend="aot_eager", fullgraph=True)
    assert_close(
        compiled(input, sl.SparseMatrix(layer.pattern, layer.values), layer.bias), layer(input)
    )


def test_parent_that_reads_the_weight():
    attention = nn.MultiheadAttention(8, 2)
    attention.out_proj = sl.SparseLinear(8, 8, sparsity=0.5)
    inputs = [torch.randn(3, 2, 8)] * 3
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    assert_close(compiled(*inputs), attention(*inputs))


def test_compiled_code_notices_spoilt_indices():
    layer = sl.SparseLinear(7, 4, sparsity=0.5)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    compiled(torch.randn(3, 7))
    layer.col_indices.add_(10**6)
    with pytest.raises(RuntimeError, match="changed in place"):
        compiled(torch.randn(3, 7))


@pytest.mark.parametrize("strict", [False, True])
def test_export_stays_sparse_through_save_and_load(strict):
    model, file = small_model().eval(), io.BytesIO()
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (torch.randn(3, 7),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program.run_decompositions(), file)
    file.seek(0)
    loaded = torch.export.load(file)
    assert sum("sparselayers.spmm" in str(node.target) for node in loaded.graph.nodes) == 2
    input = torch.randn(11, 7)
    assert_close(loaded.module()(input), masked_twin(model)(input))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_script_and_symbolic_trace_fail_loudly():
    with pytest.raises((RuntimeError, ValueError)):
        torch.jit.script(small_model())
    with pytest.raises(TypeError, match="got Proxy"):
        torch.fx.symbolic_trace(small_model())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace():
    model = small_model()
    check_step(torch.jit.trace(model, torch.randn(3, 7)), model, torch.randn(5, 7))


@pytest.mark.parametrize("capture", ["export", "trace"])
def test_a_captured_module_refuses_values_that_have_moved_on(capture):
    layer, input = sl.SparseLinear(12, 8, sparsity=0.5), torch.randn(3, 12)
    state, expected = layer.state_dict(), layer(input)
    if capture == "export":
        captured = torch.export.export(layer, (input,)).module()
    else:
        captured = torch.jit.trace(layer, input)
    layer.load_state_dict({**sl.SparseLinear(12, 8, sparsity=0.5).state_dict(), "bias": layer.bias})
    with pytest.raises(RuntimeError, match="pattern has changed since"):
        captured(input)
    layer.load_state_dict(state)
    assert_close(captured(input), expected)


def test_a_pruner_steps_inside_a_compiled_function():
    layer = nn.Linear(12, 8)
    weight = layer.weight.detach().clone()
    pruner = sl.Pruner(layer, {"sparsity": 0.5, "schedule": {"start": 1, "end": 1}}, None)
    counter = CompileCounterWithBackend("eager")
    torch.compile(lambda: pruner.step(), backend=counter)()
    assert counter.frame_count == 0
    assert torch.equal(layer.to_dense(), weight * (weight.abs() > weight.abs().median()))
