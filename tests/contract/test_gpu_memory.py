"""What a layer keeps on a GPU between steps, and what guards indices of which it has no copy."""

import gc

import pytest
import torch
from gpu_samples import input_on, sparse_sample, step
from kind_samples import experts
from torch import nn

import sparselayers as sl
from sparselayers.nn.slot import sparse_slots
from sparselayers.ops.backends import choice
from sparselayers.ops.backends.choice import default_backend
from sparselayers.ops.backends.geometry import Convolution, Geometry

pytestmark = pytest.mark.usefixtures("gpu")


def live_storages():
    """The size of every tensor's memory, by its address, whoever holds it."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    real = (each for each in tensors if each.layout == torch.strided and not each.is_meta)
    return {
        each.untyped_storage().data_ptr(): (each.untyped_storage().nbytes(), each.dtype)
        for each in real
        if not torch._is_functional_tensor(each)
    }


def bytes_since(before, counts=lambda dtype: True):
    new = (found for address, found in live_storages().items() if address not in before)
    return sum(size for size, dtype in new if counts(dtype))


def wide_experts():
    module = experts()
    module.gate_up_proj = nn.Parameter(torch.randn(4, 256, 256))
    module.down_proj = nn.Parameter(torch.randn(4, 256, 128))
    model = nn.ModuleDict({"layer": module})
    sl.sparsify(model, {"sparsity": 0.8, "types": "Experts"})
    return module


def routed(layer, x):
    return layer(x[0], torch.arange(8, device=x.device).view(4, 2) % 4, x[0, :, :2])


WIDE = {
    "linear": (lambda: sl.SparseLinear(256, 256, sparsity=0.5), lambda m, x: m(x)),
    "grouped": (
        lambda: sl.SparseConv1d(256, 256, 3, groups=2, sparsity=0.5),
        lambda m, x: m(x.mT),
    ),
    "attention": (
        lambda: sl.SparseMultiheadAttention(256, 2, sparsity=0.5),
        lambda m, x: m(x, x.cos(), x.sin())[0],
    ),
    "lstm": (lambda: sl.SparseLSTM(256, 128, sparsity=0.5), lambda m, x: m(x)[0]),
    "experts": (wide_experts, routed),
    "bmm": (lambda: sl.SparseBmm(2, 128, 256, sparsity=0.5), lambda m, x: m(x.mT)),
    "embedding": (lambda: sl.SparseEmbedding(256, 256, sparsity=0.5), lambda m, x: m(x.argmax(2))),
}


@pytest.mark.parametrize("name", WIDE)
def test_indices_take_4_bytes_a_weight_in_inference_and_12_in_training(gpu_backend, device, name):
    (make, call), x = WIDE[name], torch.randn(2, 4, 256, device=device, requires_grad=True)
    before = live_storages()
    layer = make().to(device)
    slots = [slot for _, slot in sparse_slots(layer)]
    nnz = sum(slot.pattern.nnz for slot in slots)
    # Offsets of rows and columns, of the whole and of its parts, and digests of about 2√nnz.
    others = sum(
        8 * s.pattern.shape[0] + 8 * s.layout.parts * (s.pattern.shape[1] + 2 * s.pattern.nnz**0.5)
        for s in slots
    )
    assert others < 2 * nnz  # so that any other copy of the indices shows
    with torch.inference_mode():
        call(layer, x)
    assert 4 * nnz <= bytes_since(before, lambda d: not d.is_floating_point) <= 4 * nnz + others
    call(layer, x).sum().backward()
    assert bytes_since(before, lambda d: not d.is_floating_point) <= 12 * nnz + others


@pytest.mark.parametrize(
    ("dtype", "sparsity", "share"), [(torch.float32, 0.9, 0.2), (torch.bfloat16, 0.8, 0.55)]
)
def test_training_with_adam_beside_dense(gpu_backend, device, dtype, sparsity, share):
    def training_bytes(make):
        x = torch.randn(2, 512, device=device, dtype=dtype, requires_grad=True)
        x.grad = torch.zeros_like(x)
        before = live_storages()
        layer = make().to(device, dtype)
        optimizer = torch.optim.Adam(layer.parameters())
        step(layer, x), optimizer.step()
        gradients = [each.grad for each in layer.parameters()]
        return bytes_since(before), gradients, optimizer

    sparse = training_bytes(lambda: sl.SparseLinear(512, 512, sparsity=sparsity))[0]
    assert sparse <= share * training_bytes(lambda: nn.Linear(512, 512))[0]


@pytest.mark.parametrize(("sparsity", "is_dense"), [(0, True), (0.79, True), (0.799, False)])
def test_dense_serves_below_80_percent(device, sparsity, is_dense):
    pattern = sl.SparseLinear(100, 100, sparsity=sparsity, device=device).pattern
    convolution = Convolution(Geometry((1,), (1,), (1,), ((0, 0),), 1), (5,), False)
    chosen = {
        choice.choose("auto", pattern, torch.bfloat16, 64).name,
        choice.choose("auto", pattern, torch.float32, 8, convolution).name,
    }
    assert chosen == {"dense" if is_dense else default_backend(device)}


@pytest.mark.usefixtures("assertions_raise")
@pytest.mark.parametrize("name", ["linear", "grouped", "cross", "gru", "experts", "bmm", "outputs"])
def test_an_unmarked_write_of_valid_indices_is_noticed(gpu_backend, device, name):
    model, x = sparse_sample(name, device, 0.5), input_on(device)
    step(model, x)
    pattern = next(sparse_slots(model))[1].pattern
    crow, col = pattern.crow_indices.tolist(), pattern.col_indices.tolist()
    last = next(end - 1 for end in crow if end and col[end - 1] < pattern.shape[1] - 1)
    pattern.col_indices.data[last] += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        model(x)
    with pytest.raises(RuntimeError, match="changed in place"):
        model.state_dict()


@pytest.mark.usefixtures("assertions_raise")
@pytest.mark.parametrize(("buffer", "value"), [("col_indices", 16), ("crow_indices", -99)])
def test_a_lookup_bounds_the_indices_that_it_reads(device, buffer, value):
    table = sl.SparseEmbedding(4, 16, sparsity=0.5, device=device)
    getattr(table, buffer).data[1] = value
    with pytest.raises(RuntimeError, match="changed in place"):
        table(torch.arange(4, device=device))


@pytest.mark.usefixtures("assertions_raise")
@pytest.mark.parametrize(("byte", "message"), [(8, "changed in place"), (64, "damaged")])
def test_an_unmarked_write_to_an_int8_weight_is_noticed(device, byte, message):
    model, x = sparse_sample("linear", device), input_on(device)
    sl.quantize(model)
    model(x)
    model.layer.packed.data[byte] ^= 1
    with pytest.raises(RuntimeError, match=message):
        model(x)
