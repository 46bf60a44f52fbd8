"""transformers' own loaders on our folders, against a dense twin with the same zeros."""

import copy
import gc
import inspect
import json
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from allocations import Allocations
from cli import tiny as with_tokenizer
from released.write_ba2e537 import run_language_model
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
import sparselayers.hf
from sparselayers.integrations.hf.loader import move

pytestmark = pytest.mark.filterwarnings("error:.*builds the dense", "ignore:sl.quantize leaves")
WITH_TABLES = {"sparsity": 0.75, "types": ["Linear", "Embedding"]}


def twin_of_pruned(model, recipe=0.75):
    """Prunes the model, and gives a dense copy whose smallest weights are set to zero here."""
    twin = copy.deepcopy(model)
    tables = {each.weight for each in twin.modules() if isinstance(each, nn.Embedding)}
    for name, layer in sl.sparsify(model, recipe).layers.items():
        weight = twin.get_submodule(name).weight
        scores = weight.detach().abs()
        if weight in tables:  # each row keeps its largest weight
            scores.scatter_(1, scores.argmax(1, keepdim=True), torch.inf)
        weight.data.view(-1)[scores.view(-1).argsort(descending=True)[layer.nnz :]] = 0
    return twin


def assert_identical(actual, expected):
    assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert actual.num_parameters() == expected.num_parameters()  # so the ties are alike


@pytest.mark.parametrize(("recipe", "shard_size"), [(0.9, "1GB"), (WITH_TABLES, "4KB")])
def test_a_folder_opens_without_its_dense_weights(model, logits, tmp_path, recipe, shard_size):
    twin = twin_of_pruned(model, recipe)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard_size == "4KB")
    with Allocations() as allocations:
        loaded, facts = type(model).from_pretrained(tmp_path, output_loading_info=True)
    stored = {tensor.numel() for tensor in model.state_dict().values()}
    dense = {layer.numel for layer in sl.summary(model).layers.values()} - stored
    assert dense
    assert not dense & allocations.sizes
    assert not any(facts.values())
    assert_identical(loaded, model)
    assert_close(logits(loaded), logits(twin), rtol=1e-4, atol=1e-4)
    assert_identical(sl.hf.from_pretrained(tmp_path), model)


def test_int8(model, logits, tmp_path):
    sl.sparsify(model, 0.75)
    sl.quantize(model, dense=True).save_pretrained(tmp_path, max_shard_size="4KB")
    loaded = type(model).from_pretrained(tmp_path)
    loaded.tie_weights()
    assert_identical(loaded, model)
    assert torch.equal(logits(loaded), logits(model))
    half = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_identical(half, model.bfloat16())


def test_experts(logits, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 40}
    config = hf.MixtralConfig(**sizes, num_attention_heads=8, initializer_range=0.3)
    model = hf.MixtralForCausalLM(config).eval()
    sl.sparsify(model, {"types": "all", "sparsity": 0.75})
    model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_identical(loaded, model)
    assert_close(logits(loaded), logits(sl.densify(model)))


def test_the_loaded_model_is_an_ordinary_one(tiny, logits, tmp_path):
    twin = twin_of_pruned(model := tiny("llama"))
    model.save_pretrained(tmp_path / "sparse")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "sparse")
    assert not loaded.training
    loaded.double().float().save_pretrained(tmp_path / "again")
    assert_identical(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "again"), model)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(40, (2, 6))]
    arguments = hf.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no")
    hf.Trainer(trained := copy.deepcopy(loaded), arguments, train_dataset=data).train()
    assert not torch.equal(*(each.model.layers[0].mlp.up_proj.values for each in (trained, loaded)))
    sl.densify(loaded).save_pretrained(tmp_path / "dense")
    assert "sparselayers" not in (tmp_path / "dense/config.json").read_text()
    assert_identical(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "dense"), twin)


@pytest.mark.parametrize("dtype", [torch.float16, "bfloat16", "auto"])
def test_dtypes_are_those_of_the_dense_model(tiny, logits, tmp_path, dtype):
    twin = twin_of_pruned(model := tiny("t5"))  # in float16, T5 keeps some layers in float32
    model.save_pretrained(tmp_path / "sparse"), twin.save_pretrained(tmp_path / "dense")
    sparse, dense = (
        type(model).from_pretrained(tmp_path / name, dtype=dtype) for name in ("sparse", "dense")
    )
    assert logits(sparse).dtype == dense.dtype
    assert_identical(sl.densify(sparse), dense)


ON_DISK = {"transformer.h.0": "disk", "transformer.h.1": "cpu", "lm_head": "disk"}
ON_DISK |= {"transformer.wte": "disk", "transformer.wpe": "cpu", "transformer.ln_f": "cpu"}


@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"device_map": "auto"},
        {"device_map": ON_DISK},
        {"device_map": ON_DISK, "offload_buffers": True, "dtype": torch.float64},
        {"device_map": "auto", "max_memory": {"cpu": 6_000}},
    ],
)
def test_device_maps(tiny, logits, tmp_path, options, is_int8):
    sl.sparsify(model := tiny("gpt2"), 0.75 if is_int8 else WITH_TABLES)
    (sl.quantize(model, dense=True) if is_int8 else model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, offload_folder=tmp_path / "spill", **options)
    is_offloaded = any(parameter.is_meta for parameter in loaded.parameters())
    assert is_offloaded == (options != {"device_map": "auto"})
    for _ in range(2):
        assert_close(logits(loaded), logits(model.to(loaded.dtype)))


def test_a_device_map_counts_the_sparse_size_and_moves_the_indices(tiny, tmp_path):
    twin = twin_of_pruned(model := tiny("gpt2"), 0.9)
    model.save_pretrained(tmp_path / "sparse"), twin.save_pretrained(tmp_path / "dense")
    options = {"device_map": "auto", "max_memory": {"cpu": 20_000}, "offload_folder": tmp_path}
    for name, fits in (("sparse", True), ("dense", False)):
        loaded = type(model).from_pretrained(tmp_path / name, **options)
        assert any(parameter.is_meta for parameter in loaded.parameters()) != fits
    # from_pretrained takes no map to the meta device, the one other device that every machine has.
    move(model, {"": "cpu", "transformer.h": "meta", "transformer.h.1": "disk"})
    for key, tensor in model.state_dict().items():
        assert tensor.is_meta == key.startswith("transformer.h.0.")


def load_both(auto, folder, **options):
    """From the folders `sparse` and `dense`, which must get the same report."""
    (sparse, facts), (dense, expected) = (
        auto.from_pretrained(folder / name, output_loading_info=True, **options)
        for name in ("sparse", "dense")
    )
    assert facts["missing_keys"] == expected["missing_keys"]
    assert facts["unexpected_keys"] >= expected["unexpected_keys"]
    assert sl.summary(sparse).layers
    fresh = facts["missing_keys"] | {key for key, *_ in facts["mismatched_keys"]}
    for key in fresh:
        assert sparse.get_parameter(key).abs().max() < 0.2
        dense.get_parameter(key).data = sparse.get_parameter(key).data
    assert_identical(sl.densify(sparse), dense)
    return fresh


def test_another_head(tiny, tmp_path):
    twin = twin_of_pruned(model := tiny("bert"), WITH_TABLES)
    model.save_pretrained(tmp_path / "sparse"), twin.save_pretrained(tmp_path / "dense")
    assert load_both(hf.AutoModel, tmp_path) == {"pooler.dense.weight", "pooler.dense.bias"}
    assert "classifier.weight" in load_both(hf.AutoModelForSequenceClassification, tmp_path)


@pytest.mark.parametrize("recipe", [0.75, WITH_TABLES])
def test_a_base_model_gets_a_tied_head(tiny, tmp_path, recipe):
    twin = twin_of_pruned(model := tiny("gpt2").transformer, recipe)
    model.save_pretrained(tmp_path / "sparse"), twin.save_pretrained(tmp_path / "dense")
    assert not load_both(hf.AutoModelForCausalLM, tmp_path)


def test_another_number_of_labels(tiny, tmp_path):
    twin = twin_of_pruned(model := tiny("distilbert"))
    model.save_pretrained(tmp_path / "sparse"), twin.save_pretrained(tmp_path / "dense")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        type(model).from_pretrained(tmp_path / "sparse", num_labels=5)
    fresh = load_both(type(model), tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert fresh == {"classifier.weight", "classifier.bias"}


def test_ties_are_the_saved_models(tiny, tmp_path):
    untied, tied = tiny("gpt2"), tiny("llama")
    untied.lm_head.weight = nn.Parameter(torch.randn_like(untied.lm_head.weight))
    tied.lm_head.weight = tied.model.embed_tokens.weight
    for model in (untied, tied):
        sl.sparsify(model, 0.75)
        model.save_pretrained(tmp_path)
        assert_identical(type(model).from_pretrained(tmp_path), model)


def test_a_sparse_head_is_not_resized_and_neither_is_the_table(tiny):
    sl.sparsify(model := tiny("llama"), {"targets": "lm_head", "sparsity": 0.75})
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="cannot be resized"):
        model.resize_token_embeddings(48)
    assert_identical(model, before)


def test_pipeline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    twin = twin_of_pruned(model := with_tokenizer.text_classifier())
    model.save_pretrained("dense")
    sparse = hf.pipeline("text-classification", "dense")
    dense = hf.pipeline("text-classification", twin, tokenizer=sparse.tokenizer)
    assert sl.summary(sparse.model).layers
    (answer,), (expected,) = sparse("w3 w15 w4"), dense("w3 w15 w4")
    assert answer == expected | {"score": pytest.approx(expected["score"], abs=1e-5)}


def test_a_released_folder():
    folder = Path(__file__).parents[2] / "released/ba2e537"
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "gpt2")
    assert len(sl.summary(model).layers) == 4
    assert_close(run_language_model(model), torch.load(folder / "expected.pt")["logits"])


def test_variants_lie_side_by_side(tiny, tmp_path):
    sl.sparsify(model := tiny("llama"), 0.75)
    model.save_pretrained(tmp_path)
    sl.sparsify(thinner := copy.deepcopy(model), 0.9)
    for size in ("1GB", "4KB", "3KB"):
        thinner.save_pretrained(tmp_path, variant="thin", max_shard_size=size)
    shards = json.loads((tmp_path / "model.safetensors.index.thin.json").read_text())["weight_map"]
    assert {file.name for file in tmp_path.glob("model.thin*")} == set(shards.values())
    assert_identical(type(model).from_pretrained(tmp_path, variant="thin"), thinner)
    assert_identical(type(model).from_pretrained(tmp_path), model)


def test_damage_is_refused(tiny, tmp_path):
    sl.sparsify(model := tiny("llama"), 0.75)
    model.save_pretrained(tmp_path, max_shard_size="4KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-4] + b"\1\2\3\4")
    for load in (type(model).from_pretrained, sl.hf.from_pretrained):
        with pytest.raises(sl.CheckpointError, match="damaged"):
            load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other"}}')
    with pytest.raises(sl.CheckpointError, match="names files beside it"):
        sl.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "recipe", "is_int8", "options"),
    [
        ("gpt2", 0.75, False, {}),
        ("gpt2", 0.75, True, {}),
        ("bert", WITH_TABLES, False, {"max_shard_size": "4KB"}),
        ("t5", WITH_TABLES, False, {"safe_serialization": False}),
    ],
)
def test_a_folder_from_accelerate(tiny, logits, tmp_path, name, recipe, is_int8, options):
    twin = twin_of_pruned(model := tiny(name), recipe)
    model = sl.quantize(model, dense=True) if is_int8 else model
    Accelerator(cpu=True).save_model(model, tmp_path, **options)
    model.config.save_pretrained(tmp_path)
    for loaded in (type(model).from_pretrained(tmp_path), sl.hf.from_pretrained(tmp_path)):
        loaded.tie_weights()
        assert_identical(loaded, model)
        assert_close(logits(loaded), logits(model if is_int8 else twin), rtol=1e-4, atol=1e-4)


def test_a_state_dict_under_other_names_is_refused(tiny, tmp_path):
    sl.sparsify(model := tiny("gpt2"), 0.75)
    Accelerator(cpu=True).save_model(nn.ModuleDict({"wrapped": model}), tmp_path)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(sl.CheckpointError, match=r"got only others, such as 'wrapped\."):
        type(model).from_pretrained(tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize("options", [{}, {"safe_serialization": False}, {"max_shard_size": "4KB"}])
def test_a_dense_models_config_never_gives_random_layers(
    tiny, tmp_path, monkeypatch, is_int8, options
):
    (model := tiny("llama")).save_pretrained(tmp_path / "dense")
    config, cls = copy.deepcopy(model.config), type(model)
    sl.sparsify(model, 0.75)
    (sl.quantize(model) if is_int8 else model).save_pretrained(tmp_path / "own")
    assert_identical(cls.from_pretrained(tmp_path / "own", config=config), model)
    assert "quantization_config" not in vars(config)

    config.save_pretrained(folder := tmp_path / "copied")
    Accelerator(cpu=True).save_model(model, folder, **options)
    assert_identical(sl.hf.from_pretrained(folder), model)
    assert_identical(cls.from_pretrained(folder, ignore_mismatched_sizes=True), model)
    # As in a program that has not imported this package.
    stock = inspect.unwrap(hf.PreTrainedModel._load_pretrained_model)
    monkeypatch.setattr(hf.PreTrainedModel, "_load_pretrained_model", staticmethod(stock))
    with pytest.raises(RuntimeError, match="mismatch"):
        cls.from_pretrained(folder)


SAVES = {
    "whole": lambda model, folder: model.save_pretrained(folder),
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size="4KB"),
    "accelerate's shards": lambda model, folder: save_by_accelerate(model, folder, "4KB"),
    "pickle": lambda model, folder: save_by_accelerate(model, folder, "1GB", False),
    "pickled shards": lambda model, folder: save_by_accelerate(model, folder, "4KB", False),
}


def save_by_accelerate(model, folder, *options):
    Accelerator(cpu=True).save_model(model, folder, *options)
    model.config.save_pretrained(folder)


@pytest.mark.parametrize("second", SAVES)
@pytest.mark.parametrize("first", ["whole", "shards", "pickle"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_save_over_another_never_opens_as_the_old_model(tiny, tmp_path, first, second, is_sparse):
    old, new = tiny("llama"), tiny("llama")
    sl.sparsify(new if is_sparse else old, 0.75)
    SAVES[first](old, tmp_path)
    SAVES[second](new, tmp_path)
    is_our_save = is_sparse and second in ("whole", "shards")
    loaders = [lambda folder: sl.hf.from_pretrained(folder, type(new))]
    # To transformers, accelerate's files beside a dense model's are a dense model's folder.
    loaders += [type(new).from_pretrained] * (is_our_save or not is_sparse)
    for load in loaders:
        try:
            loaded = load(tmp_path)
        except sl.CheckpointError:
            assert not is_our_save
        else:
            assert_identical(loaded, new)


def test_two_saves_are_named_and_a_released_folder_may_hold_its_original(tiny, tmp_path):
    dense = tiny("llama")
    sl.sparsify(model := copy.deepcopy(dense), 0.75)
    model.save_pretrained(tmp_path)
    torch.save(dense.state_dict(), original := tmp_path / "pytorch_model.bin")
    os.utime(original, (0, 0))
    assert_identical(sl.hf.from_pretrained(tmp_path), model)
    dense.save_pretrained(tmp_path, max_shard_size="4KB")
    with pytest.raises(sl.CheckpointError, match=r"model\.safetensors and model-00001-of"):
        sl.hf.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert_identical(type(dense).from_pretrained(tmp_path), dense)


def test_a_config_is_marked_only_for_a_sparse_model(tiny, tmp_path, monkeypatch):
    def is_marked(saved):
        with monkeypatch.context() as patch:
            patch.delattr(gc, "get_objects")
            saved.save_pretrained(tmp_path)
        return "sparselayers" in (tmp_path / "config.json").read_text()

    sl.sparsify(sparse := tiny("gpt2"), 0.75)
    assert not is_marked(tiny("gpt2").config)
    dense = type(sparse)(sparse.config)
    assert not is_marked(dense)
    assert is_marked(sparse.config)
    assert_identical(type(dense).from_pretrained(tmp_path), dense)  # the mark does no harm
    assert not is_marked(hf.AutoModel.from_config(hf.AutoConfig.from_pretrained(tmp_path)))
    assert is_marked(sparse)
    for loaded in (type(dense).from_pretrained(tmp_path), sl.hf.from_pretrained(tmp_path)):
        assert is_marked(loaded.config)
    quantized = sl.quantize(tiny("llama"), dense=True)
    assert is_marked(quantized.config)
    assert not is_marked(sl.densify(quantized).config)


def test_another_base_class_keeps_its_load_state_dict():
    class Net(nn.Module):
        def load_state_dict(self, state):
            return super().load_state_dict({f"layer.{key}": each for key, each in state.items()})

    class Mixed(hf.PreTrainedModel, Net):
        pass

    source, model = nn.Linear(4, 4), Mixed(hf.PreTrainedConfig())
    model.layer = nn.Linear(4, 4)
    model.load_state_dict(source.state_dict())
    assert torch.equal(model.layer.weight, source.weight)


@pytest.mark.parametrize("loader", [hf.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM])
def test_an_adapters_folder_finds_its_sparse_base(tiny, logits, tmp_path, loader):
    sl.sparsify(model := tiny("llama"), 0.75)
    model.save_pretrained(tmp_path / "base")
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=2)
    tuned = sl.hf.get_peft_model(base, lora).eval()
    for parameter in (each for each in tuned.parameters() if each.requires_grad):
        parameter.data.normal_(std=0.1)
    tuned.save_pretrained(tmp_path / "adapter")
    assert not torch.allclose(logits(tuned), logits(model))
    assert_close(logits(loader.from_pretrained(tmp_path / "adapter")), logits(tuned))
