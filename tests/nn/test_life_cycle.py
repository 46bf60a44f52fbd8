"""Copying, saving, casting and moving a layer, and sharing it among threads and processes."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from oracle import masked_twin, small_model
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.core.positions import random_pattern
from sparselayers.nn.conversion.change import change
from sparselayers.nn.slot import Slot
from sparselayers.ops.backends import forced_backend


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIERS = [copy.deepcopy, through_torch_save, lambda model: pickle.loads(pickle.dumps(model))]


@pytest.mark.parametrize("duplicate", COPIERS, ids=["deepcopy", "torch.save", "pickle"])
def test_a_copy_is_independent_and_trainable(duplicate):
    model, input = small_model(), torch.randn(3, 7)
    (expected := model(input)).sum().backward()
    other = duplicate(model)
    assert torch.equal(other(input), expected)
    change(Slot(other[0]), random_pattern((9, 7), 11))
    other(input).sum().backward()
    torch.optim.SGD(other.parameters(), 1).step()
    assert not torch.equal(other(input), expected)
    assert torch.equal(model(input), expected)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("sparsity", [0.0, 0.6, 0.9, 1.0])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_loading_into_any_pattern(assign, sparsity, device):
    source, target = small_model(), small_model(sparsity, device=device)
    if device == "meta" and not assign:
        target.to_empty(device="cpu")
    state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
    target.load_state_dict(state, assign=assign)
    input = torch.randn(3, 7)
    assert torch.equal(target(input), source(input))
    target(input).sum().backward()
    assert target[0].values.grad.shape == (source[0].nnz,)


@pytest.mark.parametrize("nnz", [25, 9])
def test_an_earlier_state_dict_stays_consistent(nnz):
    layer = small_model()[0]
    state, before = layer.state_dict(), layer.to_dense()
    change(Slot(layer), random_pattern((9, 7), nnz))
    layer.load_state_dict(state)
    assert torch.equal(layer.to_dense(), before)


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("col_indices", lambda t: t + 7, "below 7"),
        ("col_indices", lambda t: t.float(), "int64, got torch.float32"),
        ("col_indices", lambda t: t.flip(0), "rising"),
        ("crow_indices", lambda t: t[1:], "10 crow_indices for 9 rows, got 9"),
        ("values", lambda t: t[1:], r"shape \(25,\), got \(24,\)"),
        ("bias", lambda t: t[1:], r"shape \(9,\), got \(8,\)"),
        ("values", lambda t: t.to("meta"), "holds floats, got .* on meta"),
        ("values", lambda t: t.long(), "holds floats, got torch.int64"),
        ("bias", lambda t: t.to_sparse(), "ordinary tensor.*sparse_coo"),
        ("col_indices", lambda t: t.to("meta"), "hold data"),
        ("col_indices", None, "load only together"),
    ],
)
def test_a_bad_state_dict_changes_nothing(key, spoil, message):
    state, layer = small_model()[0].state_dict(), small_model(0.2)[0]
    before, tensor = copy.deepcopy(layer.state_dict()), state.pop(key)
    if spoil:
        state[key] = spoil(tensor)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_spoilt_indices_raise_everywhere_until_a_load_mends_them():
    layer, input = small_model()[0], torch.randn(3, 7)
    state, expected = copy.deepcopy(layer.state_dict()), layer(input)
    layer.col_indices.zero_()
    for use in (layer.to_dense, layer.to_scipy, layer.state_dict, lambda: layer(input, [1])):
        with pytest.raises(RuntimeError, match="changed in place"):
            use()
    with pytest.raises(RuntimeError, match="changed in place"):
        copy.deepcopy(layer)
    layer.load_state_dict(state)
    assert torch.equal(layer(input), expected)


def test_chosen_outputs_check_indices_spoilt_without_a_mark():
    layer = small_model()[0]
    layer.col_indices.numpy()[:] += 10**6
    with pytest.raises(ValueError, match="col_indices of at least 0 and below 7"):
        layer(torch.randn(3, 7), outputs=[0, 1, 2])


def test_replaced_index_buffers_are_checked_and_used():
    layer, other, input = small_model()[0], small_model()[0], torch.randn(3, 7)
    state = {key: value.clone() for key, value in other.state_dict().items()}
    assert torch.equal(torch.func.functional_call(layer, state, input), other(input))
    state["col_indices"].data.add_(7)
    with pytest.raises(ValueError, match="below 7"):
        torch.func.functional_call(layer, state, input)


@pytest.mark.parametrize(
    "cast", [lambda m: m.type(torch.float16), lambda m: m.half(), lambda m: m.to(torch.float16)]
)
def test_casting_leaves_the_indices(cast):
    layer = sl.SparseLinear(5000, 3)
    before = layer.to_dense()
    assert torch.equal(cast(layer).to_dense(), before.half())
    assert layer.col_indices.dtype == torch.int32


def test_a_pruned_layer_converts_by_swapping_tensors(monkeypatch):
    layer = small_model()[0]
    change(Slot(layer), random_pattern((9, 7), 11))
    before = layer.to_dense().detach()
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    assert torch.equal(layer.double().to_dense(), before.double())
    source = small_model(dtype=torch.float64)[0]
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer.to_dense(), source.to_dense())


def test_meta_device():
    with torch.device("meta"):
        layer = sl.SparseLinear(10**6, 10**6, sparsity=0.5)
        with torch.autocast("cpu"):
            layer(torch.empty(2, 10**6)).sum().backward()
    assert layer.values.grad.shape == (5 * 10**11,)
    assert copy.deepcopy(layer).nnz == layer.nnz


def test_to_empty_needs_a_pattern_before_use():
    layer, input = sl.SparseLinear(7, 5, sparsity=0.3, device="meta"), torch.randn(3, 7)
    with pytest.raises(ValueError, match="reset_parameters"):
        layer.to_empty(device="cpu")(input)
    layer.reset_parameters()
    assert layer.nnz == 24
    assert_close(layer(input), masked_twin(layer)(input))


def test_building_and_training_on_fake_tensors():
    with FakeTensorMode():
        model = small_model()
        model(torch.randn(3, 7)).sum().backward()
    assert model[0].values.grad.shape == (25,)


def test_threads_share_a_layer_from_its_first_use(backend):
    layer = sl.SparseLinear(300, 200, sparsity=0.8)
    twin = masked_twin(layer)
    inputs = [torch.randn(rows, 300, requires_grad=True) for rows in (1, 3, 70, 130) * 6]

    def work(module, input):
        with sl.use_backend(backend):
            result = module(input)
        return result, *torch.autograd.grad(result.sin().sum(), [input, module.values])

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(work, [layer] * len(inputs), inputs))
    assert_close(results, [work(twin, input) for input in inputs], rtol=1e-4, atol=1e-4)


def test_use_backend_holds_for_one_thread():
    with sl.use_backend("dense"), ThreadPoolExecutor(1) as pool:
        assert (forced_backend(), pool.submit(forced_backend).result()) == ("dense", None)


@pytest.mark.skipif("fork" not in torch.multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_forked_data_loader_workers():
    layer, inputs = sl.SparseLinear(500, 400).requires_grad_(False), torch.randn(4, 200, 500)
    previous = torch.get_num_threads()
    torch.set_num_threads(2)  # a child that used the parent's thread pool would hang
    try:
        expected = layer(inputs)
        loader = torch.utils.data.DataLoader(
            inputs,
            batch_size=None,
            collate_fn=layer,
            num_workers=2,
            multiprocessing_context="fork",
            timeout=120,
        )
        assert_close(torch.stack(list(loader)), expected)
    finally:
        torch.set_num_threads(previous)


def test_a_state_dict_of_another_width_is_refused():
    layer = sl.SparseLinear(5, 3, sparsity=0.5)
    before = layer.to_dense()
    with pytest.raises(RuntimeError, match=r"shape \(3, 5\), got one saved as \(3, 4\)"):
        layer.load_state_dict(sl.SparseLinear(4, 3, sparsity=0.5).state_dict())
    assert torch.equal(layer.to_dense(), before)


def test_former_indices_refuse_the_values_of_a_layer_that_has_moved_on():
    layer, input = sl.SparseLinear(12, 8, bias=False, sparsity=0.5), torch.randn(3, 12)
    matrix, buffers = sl.SparseMatrix(layer.pattern, layer.values), dict(layer.named_buffers())
    snapshot, expected = layer.state_dict(), sl.functional.linear(input, matrix)
    layer.load_state_dict(sl.SparseLinear(12, 8, bias=False, sparsity=0.5).state_dict())
    with pytest.raises(RuntimeError, match="has changed since"):
        sl.functional.linear(input, matrix)
    with pytest.raises(RuntimeError, match="has changed since"):
        torch.func.functional_call(layer, buffers, input)
    assert torch.equal(torch.func.functional_call(layer, dict(snapshot), input), expected)
