"""`sl.load_state_dict`: conversion by a plain state dict, and rewinding."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from common import assert_identical, pruned, tied
from kind_samples import EVERYTHING, SAMPLES, batch, masked, masks_of, sample
from safetensors.torch import load_file, load_model, save_model
from torch import nn
from torch.testing import assert_close

import sparselayers as sl

TIED = {"types": ["all", "Embedding"], "sparsity": 0.7}
TOKENS = torch.arange(12)


def stored(model):
    torch.save(model.state_dict(), stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


def mlp(inputs=16):
    return nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.Linear(16, 8))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_dense_model_becomes_what_was_saved(name):
    source = pruned(sample(name), EVERYTHING | {"sparsity": 0.7})
    fresh = sample(name, seed=1)
    assert sl.load_state_dict(fresh, stored(source)) is fresh
    assert_identical(fresh, source)
    assert_close(fresh(batch(0)), masked(sample(name), source)(batch(0)))


@pytest.mark.parametrize("name", ["linear", "Conv1D", "conv2d", "grouped", "experts"])
@pytest.mark.parametrize("start", ["dense", "sparse", "int8", "meta"])
def test_int8_layers_load(name, start):
    recipe, x = EVERYTHING | {"sparsity": 0.7}, batch(0, torch.float32)
    source = sl.quantize(pruned(sample(name, dtype=torch.float32), recipe))
    fresh = sample(name, seed=1, dtype=torch.float32)
    fresh = pruned(fresh, recipe) if start in ("sparse", "int8") else fresh
    fresh = (
        sl.quantize(fresh) if start == "int8" else fresh.to("meta" if start == "meta" else "cpu")
    )
    sl.load_state_dict(fresh, stored(source))
    assert_identical(fresh, source)
    assert torch.equal(fresh(x), source(x))


INT8_NAMES = ("linear", "Conv1D", "conv2d", "experts")
FORMS = [(name, False) for name in SAMPLES] + [(name, True) for name in INT8_NAMES]


def converted(name, is_int8, seed=0):
    model = pruned(sample(name, seed, torch.float32), EVERYTHING | {"sparsity": 0.7})
    return sl.quantize(model) if is_int8 else model


@pytest.mark.parametrize(("name", "is_int8"), FORMS)
def test_a_loader_that_skips_unknown_keys_raises(name, is_int8, tmp_path):
    source, dense = converted(name, is_int8), sample(name, dtype=torch.float32)
    Accelerator(cpu=True).save_model(source, tmp_path)
    for state in (stored(source), load_file(tmp_path / "model.safetensors")):
        assert state.keys() >= dense.state_dict().keys()
        with pytest.raises(RuntimeError, match="size mismatch"):
            dense.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"sl\.densify"):
        source.load_state_dict(dense.state_dict(), strict=False)


@pytest.mark.parametrize(("name", "is_int8"), FORMS)
def test_torchs_tools_take_the_state_with_or_without_its_empty_weights(name, is_int8, path):
    source, x = converted(name, is_int8), batch(0, torch.float32)
    save_model(source, path)
    load_model(fresh := converted(name, is_int8, seed=1), path)
    assert torch.equal(fresh(x), source(x))
    (fresh := converted(name, is_int8, seed=1)).load_state_dict(source.state_dict(keep_vars=True))
    assert torch.equal(fresh(x), source(x))
    assert torch.equal(torch.func.functional_call(fresh, source.state_dict(), x), source(x))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("is_released", [False, True])
def test_a_distributed_checkpoint(is_released, tmp_path):
    source, fresh = pruned(mlp()), pruned(mlp())
    dcp.save(source.state_dict(keep_vars=is_released), checkpoint_id=tmp_path)
    state = {key: each.clone() for key, each in fresh.state_dict().items()}
    planner = dcp.DefaultLoadPlanner(allow_partial_load=is_released)
    dcp.load(state, checkpoint_id=tmp_path, planner=planner)
    fresh.load_state_dict(state)
    assert_identical(fresh, source)


@pytest.mark.parametrize("is_int8", [False, True])
def test_an_optimizer_made_on_the_meta_device_trains_what_is_loaded(is_int8):
    source = pruned(mlp())
    if is_int8:
        sl.quantize(source[2]).requires_grad_(False)
    model = mlp().to("meta")
    model[2].requires_grad_(not is_int8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sl.load_state_dict(model, stored(source))
    for each, its_optimizer in (
        (model, optimizer),
        (source, torch.optim.SGD(source.parameters(), 0.1)),
    ):
        each(batch(0, torch.float32)[0]).sin().sum().backward()
        its_optimizer.step()
    assert_identical(model, source)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("early_sparsity", [None, 0.0, 0.6])
@pytest.mark.filterwarnings("ignore:.*than the dense")
def test_rewinding_gives_the_early_weights_under_todays_masks(name, early_sparsity):
    early = sample(name, seed=1)
    if early_sparsity is not None:  # as under a Pruner, which converts the layers at its start
        sl.sparsify(early, EVERYTHING | {"sparsity": early_sparsity})
    ticket = pruned(sample(name), EVERYTHING | {"sparsity": 0.7})
    masks, parameters = masks_of(ticket), list(ticket.parameters())
    sl.load_state_dict(ticket, stored(early), rewind=True)
    assert_close(masks_of(ticket), masks)
    assert all(a is b for a, b in zip(ticket.parameters(), parameters, strict=True))
    twin = masked(sl.densify(early), ticket)
    assert_close(ticket(batch(0)), twin(batch(0)))


def test_a_lottery_ticket_trains_like_its_masked_twin():
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for step in range(4):
            optimizer.zero_grad()
            model(batch(step)[0]).sin().mean().backward()
            optimizer.step()
        return model

    model = mlp().double()
    first = copy.deepcopy(model)
    for sparsity in (0.6, 0.8):
        sl.sparsify(train(model), sparsity)
        sl.load_state_dict(model, first.state_dict(), rewind=True)
    twin = masked(first, model)
    assert sl.summary(model).sparsity == pytest.approx(0.8, abs=0.01)
    assert_close(sl.densify(train(model)).state_dict(), train(twin).state_dict())


def test_rewinding_keeps_a_dense_layer_dense():
    early, model = pruned(mlp()), pruned(mlp(), {"sparsity": 0.9, "targets": "2"})
    sl.load_state_dict(model, early.state_dict(), rewind=True)
    assert type(model[0]) is nn.Linear
    assert torch.equal(model[0].weight, early[0].to_dense())


def test_rewinding_to_a_state_that_was_never_copied_is_refused():
    model = mlp()
    first = model.state_dict()
    with pytest.raises(sl.CheckpointError, match=r"0\.bias .* trained along"):
        sl.load_state_dict(pruned(model), first, rewind=True)


def test_layers_without_a_stock_module_and_bags():
    def build():
        return nn.ModuleList([sl.SparseBmm(2, 4, 8, sparsity=0.5), nn.EmbeddingBag(8, 8)])

    source = pruned(build(), {"types": "EmbeddingBag", "sparsity": 0.8})
    assert_identical(sl.load_state_dict(build(), stored(source)), source)
    assert_identical(sl.load_state_dict(copy.deepcopy(source), stored(source), rewind=True), source)


@pytest.mark.parametrize("change", ["table", "int8 head", "both"])
@pytest.mark.parametrize("way", ["torch", "clones", "safetensors"])
def test_ties_are_kept(change, way, path):
    source = pruned(tied(), 0.7 if change == "int8 head" else TIED)
    source = source if change == "table" else sl.quantize(source, dense=True)
    if way == "safetensors":  # which keeps one name of each tied tensor
        save_model(source, path)
    state = load_file(path) if way == "safetensors" else stored(source)
    state = {key: each.clone() for key, each in state.items()} if way == "clones" else state
    fresh = sl.load_state_dict(tied(), state)
    assert_identical(fresh, source)
    assert torch.equal(fresh(TOKENS), source(TOKENS))
    for each in (fresh, source):
        sl.densify(each)
    assert (fresh[2].weight is fresh[0].weight) == (source[2].weight is source[0].weight)
    assert change == "both" or fresh[2].weight is fresh[0].weight


def test_a_tied_weight_rewinds_from_either_name():
    first, model = tied(), pruned(tied(), TIED)
    state = {key: each for key, each in first.state_dict().items() if key != "0.weight"}
    sl.load_state_dict(model, state, rewind=True)
    assert model[2].values is model[0].values
    assert_close(model(TOKENS), masked(first, model)(TOKENS))


def test_a_module_under_two_names_and_placeholders_that_accelerate_dropped():
    def build():
        return nn.Sequential(layer := nn.Linear(16, 16), layer)

    source = sl.quantize(pruned(build()))
    state = {k: v.clone() for k, v in source.state_dict().items() if "placeholder" not in k}
    assert_identical(sl.load_state_dict(build(), state), source)


def test_wrappers_leave_no_mark_and_a_file_may_be_given_as_tensors(path):
    source = pruned(mlp())
    assert_identical(sl.load_state_dict(mlp(), stored(nn.DataParallel(source))), source)
    compiled = {f"_orig_mod.{key}": each for key, each in source.state_dict().items()}
    assert_identical(sl.load_state_dict(nn.DataParallel(mlp()), compiled).module, source)
    sl.save(source, path)
    assert_identical(sl.load_state_dict(mlp(), load_file(path)), source)
    ticket = sl.load_state_dict(pruned(copy.deepcopy(source), 0.9), load_file(path), rewind=True)
    assert_identical(ticket, pruned(source, 0.9))


def test_the_model_keeps_its_dtype_and_shares_nothing_with_the_state():
    source = pruned(mlp())
    state = source.state_dict(keep_vars=True)
    assert sl.load_state_dict(mlp().double(), state)[0].values.dtype == torch.float64
    memory = {each.data_ptr() for each in sl.load_state_dict(mlp(), state).state_dict().values()}
    assert memory.isdisjoint(each.data_ptr() for each in state.values())


class Noting(nn.Sequential):
    note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_extra_state_need_not_be_a_tensor():
    source = pruned(Noting(nn.Linear(8, 8)))
    source.note = "kept"
    assert sl.load_state_dict(Noting(nn.Linear(8, 8)), stored(source)).note == "kept"
    fresh = Noting(nn.Linear(8, 8))
    with pytest.raises(sl.CheckpointError, match="note"):
        sl.load_state_dict(fresh, source.state_dict() | {"_extra_state": {}})
    assert type(fresh[0]) is nn.Linear


def without(key):
    return lambda state: {each: state[each] for each in state if each != key}


def changed(key, edit):
    return lambda state: state | {key: edit(state.get(key))}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (without("2.bias"), "the state dict lacks '2.bias'"),
        (without("2.col_indices"), "load only together; 2.col_indices is missing"),
        (changed("3.bias", lambda _: torch.ones(1)), "the model lacks '3.bias'"),
        (changed("2.weight", lambda _: torch.ones(8, 16)), "the model lacks '2.weight'"),
        (changed("2.values", lambda values: values[1:]), "layer '2'"),
        (changed("2.values", lambda values: values.long()), "layer '2'"),
        (changed("2.col_indices", lambda columns: columns + 16), "layer '2'"),
        (changed("2.values", torch.Tensor.tolist), "ordinary tensor"),
        (changed("2.bias", torch.Tensor.tolist), "expected a tensor for 2.bias, got a list"),
        (changed("2.bias", torch.Tensor.to_sparse), "2.bias cannot take"),
        (changed("2.bias", lambda bias: bias[1:]), r"2.bias of shape \(8,\), got \(7,\)"),
        (changed("2.bias", lambda bias: bias.to("meta")), "device meta"),
        (lambda state: {"epoch": 3, "state_dict": state}, "one under 'state_dict'"),
        (lambda _: pruned(mlp(inputs=8)).state_dict(), r"shape \(16, 16\), got \(16, 8\)"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(spoil, message, unchanged):
    model, state = mlp(), spoil(pruned(mlp()).state_dict())
    with unchanged(model), pytest.raises(sl.CheckpointError, match=message):
        sl.load_state_dict(model, state)


def test_other_refusals_name_the_way_out(unchanged):
    sparse, quantized = pruned(mlp()), sl.quantize(pruned(mlp()))
    damaged = changed("2.packed", lambda packed: packed[:-9])(quantized.state_dict())
    for model, state, rewind, message in [
        (sparse, mlp().state_dict(), False, "rewind=True"),
        (sparse, mlp(inputs=8).state_dict(), True, r"shape \(16, 16\), got \(16, 8\)"),
        (sparse, without("2.weight")(mlp().state_dict()), True, "the state dict lacks"),
        (sparse, quantized.state_dict(), True, "for float weights"),
        (sparse, damaged, False, "layer '2'"),
        (quantized, mlp().state_dict(), True, "sl.densify"),
        (quantized, sparse.state_dict(), False, "float in the state dict and int8 in the model"),
    ]:
        with unchanged(model), pytest.raises(sl.CheckpointError, match=message):
            sl.load_state_dict(model, state, rewind=rewind)
    with pytest.raises(TypeError, match=r"torch\.load"):
        sl.load_state_dict(sparse, "model.pt")
