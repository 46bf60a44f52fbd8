import contextlib
import copy
import itertools
import json
import os

import pytest
import torch
import transformers
from allocations import Allocations
from torch import nn

import sparselayers as sl
import sparselayers.hf


@pytest.fixture
def llama(tiny):
    model = tiny("llama")
    sl.sparsify(model, 0.75)
    return model


def edit_config(folder, **entries):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def assert_stock_loader_is_right(model, folder):
    for options in ({}, {"config": model.config}):  # which does not name our loader
        loaded = type(model).from_pretrained(folder, **options)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("is_done", [False, True], ids=["before", "after"])
def test_a_save_that_stops_at_any_move(tiny, llama, tmp_path, monkeypatch, failure, is_done):
    tiny("llama").save_pretrained(tmp_path, max_shard_size="20KB")
    callers = {"optimizer.pt": b"state", "tokenizer.json": b"{}", "chat_template.jinja": b"hi"}
    for name, content in callers.items():
        (tmp_path / name).write_bytes(content)

    def contents():
        return {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    def rename(source, target, real=os.rename):
        stops = next(moves) == stop
        if is_done or not stops:
            with contextlib.suppress(*[FileNotFoundError] * stops):
                real(source, target)
        if stops:
            raise failure

    before = contents()
    assert "model.safetensors.index.json" in before
    monkeypatch.setattr(os, "rename", rename)
    for stop in itertools.count():  # noqa: B007  (`rename` reads it)
        moves = itertools.count()
        try:
            sl.hf.save_pretrained(llama, tmp_path)
            break
        except failure:
            assert contents() == before
    assert stop > 6
    after = contents()
    assert after.items() >= callers.items()
    assert after.keys() - callers == {"config.json", "generation_config.json", "model.safetensors"}
    torch.testing.assert_close(sl.hf.from_pretrained(tmp_path).state_dict(), llama.state_dict())


def test_old_files_survive_when_undoing_fails_too(llama, tmp_path, monkeypatch):
    sl.hf.save_pretrained(llama, tmp_path)
    weights, moves = (tmp_path / "model.safetensors").read_bytes(), itertools.count()

    def rename(source, target, real=os.rename):
        if next(moves) >= 2:
            raise KeyboardInterrupt
        real(source, target)

    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        sl.hf.save_pretrained(llama, tmp_path)
    (kept,) = tmp_path.glob(".sparselayers-*.old/model.safetensors")
    assert kept.read_bytes() == weights
    with pytest.raises(sl.CheckpointError):
        sl.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize("shard_size", ["5GB", "5KB"])
def test_a_folder_that_held_a_dense_save(tiny, logits, tmp_path, shard_size):
    tiny("llama").save_pretrained(tmp_path, max_shard_size=shard_size)
    (tmp_path / "notes.txt").touch()
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    sl.sparsify(model, 0.75)
    sl.hf.save_pretrained(model, tmp_path)
    names = {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert_stock_loader_is_right(model, tmp_path)
    assert torch.equal(logits(sl.hf.from_pretrained(tmp_path)), logits(model))


def swap_by_hand(model):
    model.lm_head = sl.SparseLinear.from_dense(model.lm_head, 0.5)


@pytest.mark.parametrize(
    "prune", [swap_by_hand, lambda model: sl.sparsify(model.model.layers[0].mlp, 0.5)]
)
def test_the_models_own_save_pretrained_is_ours(tiny, logits, tmp_path, prune):
    model = tiny("llama")
    prune(model)
    copy.deepcopy(model).save_pretrained(save_directory=tmp_path, max_shard_size="5KB")
    assert_stock_loader_is_right(model, tmp_path)
    assert torch.equal(logits(sl.hf.from_pretrained(tmp_path)), logits(model))


def test_options_of_the_models_own_save_pretrained(llama, tmp_path):
    llama.save_pretrained(tmp_path, False)  # not the main process
    with pytest.raises(ValueError, match="distributed_checkpoint"):
        llama.save_pretrained(tmp_path, distributed_checkpoint=True)
    assert not list(tmp_path.iterdir())
    state = llama.state_dict() | {"model.norm.weight": torch.full((16,), 7.0)}
    llama.save_pretrained(tmp_path, state_dict=state)
    assert (sl.hf.from_pretrained(tmp_path).model.norm.weight == 7).all()


def test_a_failed_save_leaves_the_folder_as_it_was(llama, tmp_path):
    sl.hf.save_pretrained(llama, tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    llama.config.note = "changed"
    llama.register_buffer("unstorable", torch.zeros(1, dtype=torch.complex128))
    with pytest.raises(TypeError, match="complex128"):
        sl.hf.save_pretrained(llama, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_no_dense_weight_is_allocated(model, tmp_path):
    report = sl.sparsify(model, 0.7)
    sl.hf.save_pretrained(model, tmp_path)
    stored = {tensor.numel() for tensor in model.state_dict().values()}
    dense = {layer.numel for layer in report.layers.values()} - stored
    random_state = torch.get_rng_state()
    with Allocations() as ours:
        sl.hf.from_pretrained(tmp_path)
    assert not dense & ours.sizes
    assert torch.equal(torch.get_rng_state(), random_state)
    with Allocations() as stock:
        type(model)(model.config)
    assert dense & stock.sizes, "the detector must notice a dense model"


def test_dtypes_and_generation_settings_are_kept(tiny, logits, tmp_path):
    model = tiny("gpt2").to(torch.bfloat16)
    model.transformer.h[0].ln_1.float()
    sl.sparsify(model, 0.5)
    model.generation_config.update(max_new_tokens=3, repetition_penalty=1.5)
    sl.hf.save_pretrained(model, tmp_path)
    loaded = sl.hf.from_pretrained(tmp_path, attn_implementation="eager")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.config.dtype == torch.bfloat16
    assert loaded.config._attn_implementation == "eager"
    assert loaded.generation_config.repetition_penalty == 1.5
    assert loaded.generate(torch.tensor([[5, 6]]), min_new_tokens=3).shape == (1, 5)


def test_ties_are_the_saved_models_and_not_the_configs(tiny, logits, tmp_path):
    untied, tied = tiny("gpt2"), tiny("llama")
    untied.lm_head.weight = nn.Parameter(torch.randn_like(untied.lm_head.weight))
    tied.lm_head.weight = tied.model.embed_tokens.weight
    for model, recipe in ((untied, {"targets": ["lm_head", "*.wte"]}), (tied, {})):
        report = sl.sparsify(model, {"sparsity": 0.5, "spare_head": False, **recipe})
        assert ("lm_head" in report.layers) == (model is untied)
        sl.hf.save_pretrained(model, tmp_path)
        loaded = sl.hf.from_pretrained(tmp_path)
        assert torch.equal(logits(loaded), logits(model))
        assert loaded.num_parameters() == model.num_parameters()


class Custom(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("computed", torch.arange(6.0).view(2, 3), persistent=False)


def test_a_class_of_ones_own_must_be_passed(llama, logits, tmp_path):
    model = Custom(llama.config).eval()
    sl.sparsify(model, 0.5)
    sl.hf.save_pretrained(model, tmp_path)
    with pytest.raises(sl.CheckpointError, match=r"got \['Custom'\].*model_class"):
        sl.hf.from_pretrained(tmp_path)
    loaded = sl.hf.from_pretrained(tmp_path, Custom)
    assert torch.equal(logits(loaded), logits(model))
    assert torch.equal(loaded.computed, model.computed)


class WithTables(transformers.LlamaForCausalLM):
    """Makes constants with torch.empty, as layers make their weights."""

    def __init__(self, config):
        super().__init__(config)
        self.plain = torch.empty(2, 3).fill_(0.5)
        self.total = torch.empty(2, 3).fill_(2).sum().item()
        product = torch.ones(4, 2) @ torch.empty(2, 3).fill_(3)
        self.register_buffer("product", product, persistent=False)


class UsedAllocations(Allocations):
    """Leaves out memory that is only reserved, and never read or written."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.empty, torch.ops.aten.detach):
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)


def test_constants_from_torch_empty_keep_their_values(llama, tmp_path):
    model = WithTables(llama.config)
    sl.sparsify(model, 0.7)
    sl.hf.save_pretrained(model, tmp_path)
    with UsedAllocations() as allocations:
        loaded = sl.hf.from_pretrained(tmp_path, WithTables)
    assert type(loaded) is WithTables
    assert loaded.plain.tolist() == [[0.5] * 3] * 2
    assert loaded.total == 12
    assert loaded.product.tolist() == [[6.0] * 3] * 4
    assert 16 * 24 not in allocations.sizes


def test_the_config_can_be_saved_again(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    llama.config.note = "later"
    llama.config.save_pretrained(tmp_path)
    assert sl.hf.from_pretrained(tmp_path).config.note == "later"
    assert_stock_loader_is_right(llama, tmp_path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"architectures": ["os.system"]}, "a model class of transformers"),
        ({"architectures": ["pipeline"]}, "a model class of transformers"),
        ({"architectures": None}, "a model class of transformers"),
        ({"architectures": ["LlamaModel"]}, "does not fit"),
        ({"num_hidden_layers": 3}, "the file lacks"),
        ({"intermediate_size": 2**40}, "does not fit"),
        ({"hidden_size": "wide"}, "cannot build a LlamaForCausalLM"),
    ],
)
def test_a_bad_config(llama, tmp_path, entries, message):
    sl.hf.save_pretrained(llama, tmp_path)
    edit_config(tmp_path, **entries)
    with pytest.raises(sl.CheckpointError, match=message):
        sl.hf.from_pretrained(tmp_path)


def test_other_folders_and_models(tiny, tmp_path):
    with pytest.raises(sl.CheckpointError, match="got no folder"):
        sl.hf.from_pretrained(tmp_path / "absent")
    with pytest.raises(sl.CheckpointError, match=r"config\.json: cannot read"):
        sl.hf.from_pretrained(tmp_path)
    tiny("gpt2").save_pretrained(tmp_path)
    with pytest.raises(sl.CheckpointError, match=r"expected a file from sl\.save"):
        sl.hf.from_pretrained(tmp_path)
    with pytest.raises(TypeError, match=r"sl\.save takes any module"):
        sl.hf.save_pretrained(nn.Linear(2, 2), tmp_path)
