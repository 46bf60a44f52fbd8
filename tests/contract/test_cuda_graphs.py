"""What torch.compile(mode="reduce-overhead") asks of the ops. Without a GPU its rules are imitated.

A warm-up may leave nothing but its results in what its thread allocated. A capture may not wait.
"""

import contextlib
import copy

import pytest
import torch
from gpu_samples import ROUTED, input_on, sparse_sample, step
from pretend_gpu import Watcher, tensors_in, waits
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch.multiprocessing.reductions import StorageWeakRef

import sparselayers as sl
from sparselayers.core import caching
from sparselayers.nn.conversion.change import change
from sparselayers.nn.slot import Slot

pytestmark = pytest.mark.usefixtures("gpu")
UNSAFE = torch.Tag.cudagraph_unsafe


class Pool(Watcher):
    def __init__(self):
        super().__init__()
        self.allocated, self.operations = [], set()

    def saw(self, func, args, kwargs, result):
        self.operations.add(func.overloadpacket.__name__)
        given = storages([args, kwargs])
        self.allocated += [each for each in storages(result) if each not in given]

    def strays(self, results):
        return [ref for ref in self.allocated if not (ref.expired() or ref in storages(results))]


def storages(tree):
    strided = (each for each in tensors_in(tree) if each.layout == torch.strided)
    return {StorageWeakRef(each.untyped_storage()) for each in strided}


class Imitation:
    """A backend for torch.compile, which holds each op that a graph may contain to the rules."""

    def __init__(self, monkeypatch, device):
        self.captures, self.copies_inputs, self.device = False, False, device
        self.ops, self.operations, self._is_capturing = set(), set(), False
        monkeypatch.setattr(caching, "are_graph_trees_loaded", lambda: True)
        monkeypatch.setattr(caching, "is_capturing", lambda _: self._is_capturing)
        torch.compiler.reset()

    def compile(self, model):
        return torch.compile(model, backend=aot_autograd(fw_compiler=self._graph), fullgraph=True)

    def _graph(self, graph, _):
        for node in graph.graph.nodes:
            if getattr(node.target, "namespace", None) == "sparselayers":
                self.ops.add(node.target)
                if UNSAFE not in node.target.tags:
                    node.target = self._checked(node.target)
        graph.recompile()
        return make_boxed_func(graph.forward)

    def _checked(self, op):
        def run(*args):
            if self.copies_inputs:
                args = [each.clone() if isinstance(each, torch.Tensor) else each for each in args]
            pool = Pool()
            with self._capture() if self.captures else contextlib.nullcontext(), pool.watching():
                results = op(*args)
            assert not pool.strays(results), f"{op} left a tensor in the graph's memory"
            self.operations |= pool.operations
            return results

        return run

    @contextlib.contextmanager
    def _capture(self):
        self._is_capturing = True
        try:
            with waits(self.device) as found:
                yield
        finally:
            self._is_capturing = False
        assert found == []


@pytest.fixture
def imitation(monkeypatch, device):
    return Imitation(monkeypatch, device)


def assert_steps_alike(model, compiled, x):
    twin, own, other = (
        copy.deepcopy(model),
        x.detach().requires_grad_(),
        x.detach().requires_grad_(),
    )
    model.zero_grad(), twin.zero_grad()
    step(compiled, own), step(twin, other)
    pairs = zip([own, *model.parameters()], [other, *twin.parameters()], strict=True)
    for first, second in pairs:
        torch.testing.assert_close(first.grad, second.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["linear", "grouped", "cross", "gru", "bmm", "offsets", "int8"])
def test_a_warm_up_builds_all_that_a_capture_needs(imitation, device, name):
    model = sparse_sample("linear" if name == "int8" else name, device)
    if name == "int8":
        sl.quantize(model)
    compiled = imitation.compile(model)
    assert_steps_alike(model, compiled, input_on(device))
    imitation.captures, imitation.operations = True, set()
    assert_steps_alike(model, compiled, input_on(device, 1))
    assert imitation.operations
    assert "sort" not in imitation.operations


def test_the_imitation_refuses_a_cache_in_the_graphs_memory(imitation, device, monkeypatch):
    monkeypatch.setattr(caching, "are_graph_trees_loaded", lambda: False)
    with pytest.raises(AssertionError, match="left a tensor"):
        step(imitation.compile(sparse_sample("linear", device)), input_on(device))


@pytest.mark.parametrize("name", ["linear", "bmm"])
def test_a_new_pattern_is_ready_for_a_capture_at_an_address_of_its_own(imitation, device, name):
    model = sparse_sample(name, device)
    compiled, old = imitation.compile(model), model.layer.pattern
    step(compiled, input_on(device))
    imitation.captures = True
    step(compiled, input_on(device))
    mask = sl.SparseMatrix(old, torch.ones(old.nnz, device=device)).to_dense().flip(0)
    offsets = StorageWeakRef(old.crow_indices.untyped_storage())
    change(Slot(model.layer), sl.as_sparse(mask.to_sparse()).pattern, torch.randn(old.nnz).to(mask))
    del old
    imitation.operations = set()
    assert_steps_alike(model, compiled, input_on(device, 1))
    assert "sort" not in imitation.operations
    assert not offsets.expired()


def test_indices_that_a_capture_has_copied_are_checked_by_the_graph(imitation, device, request):
    model = sparse_sample("linear", device)
    compiled, imitation.captures, imitation.copies_inputs = imitation.compile(model), True, True
    assert_steps_alike(model, compiled, input_on(device))
    model.layer.col_indices.data[0] = 16
    request.getfixturevalue("assertions_raise")
    with pytest.raises(RuntimeError, match="rising columns"):
        compiled(input_on(device))


def test_the_ops_that_need_the_host_are_tagged():
    names = "entry_table sparse_mm_dense grouped_spmm grouped_spmm_t grouped_sddmm _record_gradient"
    for name in names.split():
        assert UNSAFE in getattr(torch.ops.sparselayers, name).default.tags


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["linear", "grouped", "cross", "gru", "bmm", "experts", "offsets"])
def test_real_graphs(device, name):
    torch.compiler.reset()
    counters.clear()
    model = sparse_sample(name, device)
    compiled = torch.compile(model, mode="reduce-overhead")
    for seed in range(4):  # a warm-up, a capture and replays
        torch.compiler.cudagraph_mark_step_begin()
        assert_steps_alike(model, compiled, input_on(device, seed))
    assert name in ROUTED or not counters["inductor"]["cudagraph_skips"]
