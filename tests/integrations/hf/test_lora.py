"""LoRA through the real peft, against dense twins whose update is masked by hand."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers as hf
from kind_samples import EVERYTHING, batch, masks_of, sample
from safetensors.torch import load_file, save_file
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.nn.slot import Slot, sparse_slots

IDS = torch.randint(3, 40, (2, 6), generator=torch.Generator().manual_seed(2))


def config(targets="all-linear", **options):
    """B does not start at zero, so that the adapter shows."""
    options = {"r": 2, "lora_alpha": 3, "init_lora_weights": False, **options}
    return peft.LoraConfig(target_modules=targets, **options)


def pruned(model, recipe=0.6):
    sl.sparsify(model, recipe)
    return model


def with_pruned_head(model, name="classifier"):
    return pruned(pruned(model), {"targets": name, "sparsity": 0.6})


def patterns(model):
    return [slot.pattern for _, slot in sparse_slots(model)]


def factors(model):
    return [each for each in model.parameters() if each.requires_grad]


class Twin(nn.Module):
    """The dense model, with `mask × scale × BA` added to its weights."""

    def __init__(self, base, tuned, name="default"):
        super().__init__()
        self.dense, self.masks = sl.densify(copy.deepcopy(base)), masks_of(base)
        self.main_input_name = getattr(base, "main_input_name", None)
        self.config, self.dtype = getattr(base, "config", None), torch.float64
        self.layers = {
            path: layer
            for path, layer in tuned.base_model.model.named_modules()
            if isinstance(layer, peft.tuners.lora.LoraLayer)
        }
        self.name = name

    def forward(self, *args, **kwargs):
        weights = {}
        for path, layer in self.layers.items():
            stock, scale = self.dense.get_submodule(path), layer.scaling[self.name]
            if isinstance(stock, nn.Embedding):
                update = (layer.lora_embedding_B[self.name] @ layer.lora_embedding_A[self.name]).T
            else:
                a, b = layer.lora_A[self.name], layer.lora_B[self.name]
                update = b.weight.flatten(1) @ a.weight.flatten(1)
                update = update.T if type(stock).__name__ == "Conv1D" else update
                if b.bias is not None:
                    weights[f"{path}.bias"] = stock.bias + scale * b.bias
            update = update.reshape(stock.weight.shape) * self.masks.get(f"{path}.weight", 1)
            weights[f"{path}.weight"] = stock.weight + scale * update
        return functional_call(self.dense, weights, args, kwargs)


def assert_same_with_gradients(output, expected, parameters):
    assert_close(output, expected)
    upstream = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(each, parameters, upstream) for each in (output, expected)))


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "vit"])
def test_all_linear_is_a_masked_update_that_merges_exactly(name, tiny, logits):
    dense = tiny(name).double()
    base = (with_pruned_head if name == "vit" else pruned)(copy.deepcopy(dense))
    model = sl.hf.get_peft_model(copy.deepcopy(base), config()).eval()
    stock = peft.get_peft_model(dense, config(fan_in_fan_out=name == "gpt2"))
    assert model.targeted_module_names == stock.targeted_module_names
    assert [each.shape for each in factors(model)] == [each.shape for each in factors(stock)]
    before = logits(model)
    assert_same_with_gradients(before, logits(Twin(base, model)), factors(model))
    assert not torch.allclose(before, logits(base), atol=1e-3)
    merged = model.merge_and_unload(safe_merge=True)
    assert patterns(merged) == patterns(base)
    assert merged.state_dict().keys() == base.state_dict().keys()
    assert torch.equal(logits(merged), before)


@pytest.mark.parametrize("name", ["linear", "Conv1D", "conv1d", "conv2d", "conv3d"])
@pytest.mark.parametrize("dropout", [0, 1e-12], ids=["one product", "two products"])
def test_each_kind(name, dropout):
    base = pruned(sample(name), {**EVERYTHING, "sparsity": 0.6})
    if image := {"conv2d": (4, 4), "conv3d": (2, 2, 4)}.get(name):
        base.call = lambda layer, x: layer(x.unflatten(2, image))  # peft's hide `kernel_size`
    options = {"lora_dropout": dropout, "lora_bias": True, "use_rslora": True}
    model = sl.hf.get_peft_model(copy.deepcopy(base), config(["layer"], **options)).train()
    expected = Twin(base, model)(batch(1))
    assert_same_with_gradients(model(batch(1)), expected, factors(model))
    assert_close(model.merge_and_unload()(batch(1)), expected)


def test_a_table():
    base = pruned(nn.Sequential(nn.Embedding(40, 8)).double(), {"targets": "0", "sparsity": 0.6})
    model = sl.hf.get_peft_model(copy.deepcopy(base), config(["0"], lora_dropout=0.5))
    expected = Twin(base, model)(IDS)
    assert_same_with_gradients(model(IDS), expected, factors(model))
    mixed = model.eval()(IDS, adapter_names=["default", "__base__"])
    assert_close(mixed, torch.stack([expected[0], base(IDS)[1]]))
    assert_close(model.merge_and_unload()(IDS), expected)


def test_dropout_reaches_only_the_adapter():
    base = pruned(sample("linear"))
    model = sl.hf.get_peft_model(copy.deepcopy(base), config(["layer"], lora_dropout=1.0))
    assert_close(model.train()(batch(1)), base(batch(1)))
    assert_close(model.eval()(batch(1)), Twin(base, model)(batch(1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unmerging_restores_every_bit(dtype, tiny):
    base = pruned(tiny("llama").to(dtype))
    model = sl.hf.get_peft_model(copy.deepcopy(base), config()).eval()
    sl.hf.get_peft_model(model, config(["q_proj"], r=3), "second")
    model.base_model.set_adapter(["default", "second"])
    tuned = model(IDS).logits
    model.merge_adapter()
    assert torch.equal(model(IDS).logits, tuned)
    model.unmerge_adapter()
    assert torch.equal(model(IDS).logits, tuned)
    with model.disable_adapter():
        assert torch.equal(model(IDS).logits, base(IDS).logits)
    assert_close(model.unload().state_dict(), base.state_dict(), rtol=0, atol=0)


def test_several_adapters(tiny):
    base = pruned(tiny("llama").double())
    model = sl.hf.get_peft_model(copy.deepcopy(base), config(["q_proj"])).eval()
    sl.hf.get_peft_model(model, config(["q_proj"]), "second").eval()
    rows = [Twin(base, model, name=name)(IDS).logits for name in ("second", "default")]
    mixed = model(IDS, adapter_names=["second", "default"]).logits
    assert_close(mixed, torch.stack([rows[0][0], rows[1][1]]))
    model.add_weighted_adapter(["default", "second"], [1.0, 1.0], "sum", "cat")
    model.base_model.set_adapter(["default", "second"])
    both = model(IDS).logits
    model.set_adapter("sum")
    assert_close(model(IDS).logits, both)
    with pytest.warns(UserWarning, match="not masked"):
        model.add_adapter("plain", config(["q_proj"]))
    with pytest.raises(ValueError, match="only some are masked"):
        model.add_weighted_adapter(["default", "plain"], [1.0, 1.0], "mixed", "cat")
    model.delete_adapter("second")
    assert not [key for key in model.state_dict() if "second" in key]


def test_trainer_trains_resumes_and_the_adapter_loads_as_pefts_do(tiny, tmp_path):
    pruned(tiny("llama")).save_pretrained(tmp_path / "base")
    rows = [{"input_ids": row, "labels": row} for row in IDS]

    def train(folder, resume=None):
        torch.manual_seed(0)
        options = config(init_lora_weights=True, task_type="CAUSAL_LM", lora_dropout=0.1)
        model = sl.hf.get_peft_model(sl.hf.from_pretrained(tmp_path / "base"), options)
        arguments = hf.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            learning_rate=0.02,
            gradient_checkpointing=True,
            use_cpu=True,
            disable_tqdm=True,
        )
        hf.Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)
        return model.eval()

    model, base = train("run"), sl.hf.from_pretrained(tmp_path / "base")
    assert model(IDS, labels=IDS).loss < base(IDS, labels=IDS).loss - 0.05
    expected = Twin(base, model)(IDS).logits
    assert_close(train("again", str(tmp_path / "run/checkpoint-2"))(IDS).logits, expected)
    model.save_pretrained(tmp_path / "adapter")
    for options in ({}, {"low_cpu_mem_usage": True, "adapter_name": "other"}):
        loaded = peft.PeftModel.from_pretrained(
            copy.deepcopy(base), tmp_path / "adapter", strict_adapter_check="error", **options
        )
        assert_close(loaded(IDS).logits, expected)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = sl.hf.from_pretrained(tmp_path / "merged")
    assert_close(merged(IDS).logits, expected)
    assert patterns(merged) == patterns(base)
    by_name = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(by_name(IDS).logits, expected)
    base.load_adapter(str(tmp_path / "adapter"))  # transformers' own way
    assert_close(base(IDS).logits, expected)
    assert_close(pickle.loads(pickle.dumps(base))(IDS).logits, expected)


def test_a_masked_adapter_is_never_applied_to_another_pattern(tiny, tmp_path, monkeypatch):
    dense = tiny("llama")
    sl.hf.get_peft_model(pruned(copy.deepcopy(dense)), config()).save_pretrained(tmp_path)

    def load(recipe=None):
        model = copy.deepcopy(dense)
        return peft.PeftModel.from_pretrained(pruned(model, recipe) if recipe else model, tmp_path)

    with pytest.raises(ValueError, match="not sparse"):
        load()
    with pytest.raises(ValueError, match="another pattern"):
        load({"sparsity": 0.6, "method": "random"})
    with pytest.raises(ValueError, match=r"is masked to a sparse pattern at .*v_proj"):
        load({"sparsity": 0.6, "ignore": "*.v_proj"})
    with pytest.warns(UserWarning, match="not masked"):
        plain = peft.get_peft_model(pruned(copy.deepcopy(dense)), config())
    with pytest.raises(ValueError, match="is masked to a sparse pattern"):
        plain.load_adapter(tmp_path, "default")
    plain.save_pretrained(tmp_path / "plain")
    with pytest.raises(ValueError, match="trained without a mask"):
        load(0.6).load_adapter(tmp_path / "plain", "default")
    # As in a program that has not imported this package.
    saved_type = json.loads((tmp_path / "adapter_config.json").read_text("utf-8"))["peft_type"]
    monkeypatch.delitem(peft.PEFT_TYPE_TO_CONFIG_MAPPING, saved_type)
    with pytest.raises(KeyError, match="SPARSELAYERS"):
        load()


@pytest.mark.parametrize("has_head", [True, False])
def test_transformers_own_load_adapter_checks_the_pattern_too(has_head, tiny, tmp_path):
    dense, lora = tiny("llama"), config(["q_proj", "v_proj"])
    tuned = sl.hf.get_peft_model(pruned(copy.deepcopy(dense)), lora).eval()
    tuned.save_pretrained(tmp_path)

    def load(recipe):
        model = pruned(copy.deepcopy(dense), recipe)
        model = model if has_head else model.model
        model.load_adapter(str(tmp_path), "first")
        return model

    model = load(0.6)
    assert torch.equal(model.base_model(IDS)[0], tuned.get_base_model().model(IDS)[0])
    peft.get_peft_model(copy.deepcopy(dense), lora).save_pretrained(tmp_path / "plain")
    model.load_adapter(str(tmp_path / "plain"), "second")  # is not held to the first one's mask
    with pytest.raises(ValueError, match="another pattern"):
        load({"sparsity": 0.6, "method": "random"})
    with pytest.raises(ValueError, match=r"is masked to a sparse pattern at .*v_proj"):
        load({"sparsity": 0.6, "ignore": "*.v_proj"})


@pytest.mark.parametrize("through_peft", [True, False])
@pytest.mark.parametrize("source", ["dense", "sparse"])
def test_a_plain_adapter_never_names_another_base(through_peft, source, tiny, tmp_path):
    def adapted(model):
        if through_peft:
            return sl.hf.get_peft_model(model, config()).eval()
        model.add_adapter(config())
        return model.eval()

    load = hf.AutoModelForCausalLM.from_pretrained
    (tiny("llama") if source == "dense" else pruned(tiny("llama"))).save_pretrained(tmp_path / "a")
    base = sl.quantize(pruned(load(tmp_path / "a")))
    base.save_pretrained(tmp_path / "int8")
    (model := adapted(base)).save_pretrained(tmp_path / "adapter")
    for loader in (load, peft.AutoPeftModelForCausalLM.from_pretrained):
        with pytest.raises((OSError, ValueError)):
            loader(tmp_path / "adapter")
    by_hand = peft.PeftModel.from_pretrained(load(tmp_path / "int8"), tmp_path / "adapter")
    assert torch.equal(by_hand(IDS).logits, model(IDS).logits)
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "int8")
    for each in (model, adapted(load(tmp_path / "int8"))):
        each.save_pretrained(tmp_path / "adapter")
        assert torch.equal(load(tmp_path / "adapter")(IDS).logits, each(IDS).logits)


def test_an_adapter_follows_further_pruning(tiny, tmp_path):
    base = pruned(tiny("llama").double())
    model = sl.hf.get_peft_model(copy.deepcopy(base), config()).eval()
    pruned(model, 0.8).save_pretrained(tmp_path)
    expected = Twin(pruned(base, 0.8), model)(IDS).logits
    assert_close(model(IDS).logits, expected)
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(IDS).logits, expected)


def test_an_int8_head_trains_in_float(tiny, logits, tmp_path):
    base = with_pruned_head(tiny("distilbert"))
    sl.quantize(base, dense=True)
    assert Slot(base.classifier).is_quantized
    options = config(["q_lin"], task_type="SEQ_CLS", init_lora_weights=True)
    model = sl.hf.get_peft_model(copy.deepcopy(base), options).eval()
    head = model.classifier.modules_to_save["default"]
    assert torch.equal(head.weight, base.classifier.to_dense())
    optimizer, labels = torch.optim.Adam(model.parameters(), 0.05), torch.tensor([0, 1])
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits(model), labels).backward()
        optimizer.step()
    assert nn.functional.cross_entropy(logits(model), labels) < 0.05
    assert not torch.equal(head.weight, base.classifier.to_dense())
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert torch.equal(logits(loaded), logits(model))
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(base))

    # Release 0.1 saved such a head in int8.
    state = load_file(file := tmp_path / "adapter_model.safetensors")
    state = {key: each for key, each in state.items() if ".classifier." not in key}
    old = base.classifier.state_dict(prefix="base_model.model.classifier.", keep_vars=True)
    save_file(state | {key: each.detach() for key, each in old.items()}, file)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert torch.equal(loaded.classifier.to_dense(), base.classifier.to_dense())


def test_a_sparse_head_is_saved_with_the_adapter(tiny, logits, tmp_path):
    base = with_pruned_head(tiny("distilbert"))
    model = sl.hf.get_peft_model(copy.deepcopy(base), config(["q_lin"], task_type="SEQ_CLS"))
    logits(model).square().sum().backward()
    torch.optim.SGD(factors(model), 0.1).step()
    model.eval().save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert_close(logits(loaded), logits(model))
    assert all(each.numel() for each in load_file(tmp_path / "adapter_model.safetensors").values())
    merged = loaded.merge_and_unload()
    assert not torch.equal(merged.classifier.values, base.classifier.values)
    assert patterns(merged) == patterns(base)


def test_pefts_own_entry_points_give_plain_lora_that_refuses_to_merge(tiny, tmp_path):
    base = pruned(tiny("llama").double(), {"sparsity": 0.6, "ignore": "*.q_proj"})
    stock = peft.get_peft_model(sl.densify(copy.deepcopy(base)), config()).eval()
    stock.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"sl\.hf\.get_peft_model"):
        made = peft.get_peft_model(copy.deepcopy(base), config())
    assert made.targeted_module_names == stock.targeted_module_names
    model = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_close(model(IDS).logits, stock(IDS).logits)
    for merge in (model.merge_adapter, model.merge_and_unload):
        with pytest.raises(ValueError, match=r"cannot merge .*sl\.densify"):
            merge()
    assert not any(getattr(each, "merged", False) for each in model.base_model.model.modules())
    assert_close(sl.densify(model).merge_and_unload()(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_plain_lora_on_an_int8_base(name, tiny, tmp_path):
    base = sl.quantize(pruned(tiny(name)), dense=True)
    model = sl.hf.get_peft_model(copy.deepcopy(base), config()).eval()
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text("utf-8"))["peft_type"] == "LORA"
    with sl.use_backend("dense"):  # which does not round the inputs
        twin = Twin(base, model)
        twin.dense.lm_head.weight = nn.Parameter(base.lm_head.to_dense())
        output, expected = model(IDS).logits, twin(IDS).logits
        assert_close(output, expected, atol=1e-4, rtol=1e-4)
        upstream = torch.randn_like(output)
        gradients = (torch.autograd.grad(y, factors(model), upstream) for y in (output, expected))
        assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert torch.equal(peft.PeftModel.from_pretrained(base, tmp_path)(IDS)[0], model(IDS)[0])
    optimizer, first = torch.optim.Adam(model.parameters(), 0.02), model(IDS, labels=IDS).loss
    for _ in range(3):
        optimizer.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    assert model(IDS, labels=IDS).loss < first - 0.05
    with pytest.raises(ValueError, match="which is int8"):
        model.merge_and_unload()


def test_plain_lora_on_an_int8_convolution():
    base = sl.quantize(
        pruned(sample("conv1d", dtype=torch.float32), {**EVERYTHING, "sparsity": 0.6})
    )
    model, x = sl.hf.get_peft_model(copy.deepcopy(base), config(["layer"])), batch(1, torch.float32)
    with sl.use_backend("dense"):
        assert_same_with_gradients(model(x), Twin(base, model)(x), factors(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (config(use_dora=True), "use_dora needs a dense layer"),
        (config(init_lora_weights="pissa"), "init_lora_weights='pissa' needs"),
        (config(layer_replication=[(0, 2), (1, 2)]), "layer_replication needs"),
        (config(lora_bias=True), "no bias"),
        (config([], target_parameters=["q_proj.weight"]), "target_parameters names"),
        (config(trainable_token_indices=[3]), "trainable_token_indices needs"),
    ],
)
def test_options_that_cannot_be_honoured(options, message, tiny):
    model = with_pruned_head(tiny("llama"), "lm_head")
    before = str(model)
    with pytest.raises(ValueError, match=message):
        sl.hf.get_peft_model(model, options)
    assert str(model) == before
    assert all(each.requires_grad for each in model.parameters())


def test_layers_and_methods_that_cannot_be_adapted(tiny):
    for name, message in (("grouped", "grouped"), ("attention", "only linear"), ("gru", "only")):
        model = pruned(sample(name), {**EVERYTHING, "sparsity": 0.6})
        with pytest.raises(ValueError, match=f"cannot adapt 'layer', which is sparse: .*{message}"):
            sl.hf.get_peft_model(model, config(["layer"]))
    tied = pruned(tiny("gpt2"), {"types": ["all", "Embedding"], "sparsity": 0.6})
    with pytest.raises(ValueError, match="tied"):
        sl.hf.get_peft_model(tied, config(["wte"]))
    other = peft.IA3Config(target_modules="all-linear", feedforward_modules=[])
    with pytest.raises(TypeError, match="LoraConfig"):
        sl.hf.get_peft_model(tied, other)
    with pytest.raises(ValueError, match="IA3Config needs a dense layer"):
        peft.get_peft_model(tied, other)
    model = sl.hf.get_peft_model(tied, config()).eval()
    before = model(IDS).logits
    for action in (sl.densify, sl.quantize, lambda each: sl.export_onnx(each, (IDS,), "no.onnx")):
        with pytest.raises(ValueError, match="First merge them"):
            action(model)
    merged = model.merge_and_unload()
    assert torch.equal(merged(IDS).logits, before)
    assert merged.config.tie_word_embeddings


def test_a_mixture_of_experts():
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1, "vocab_size": 40}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    base = hf.Qwen2MoeForCausalLM(hf.Qwen2MoeConfig(**sizes, **heads)).eval()
    pruned(base, {"types": "all", "sparsity": 0.6})
    with pytest.warns(UserWarning, match="experts take no adapter"):
        model = sl.hf.get_peft_model(copy.deepcopy(base), config()).eval()
    assert "model.layers.0.mlp.shared_expert.gate_proj" in model.targeted_module_names
    before = model(IDS).logits
    merged = model.merge_and_unload()
    assert_close(merged(IDS).logits, before)
    assert patterns(merged) == patterns(base)


@pytest.mark.slow
def test_autocast_and_compile():
    base = pruned(sample("linear", dtype=torch.float32))
    model, x = sl.hf.get_peft_model(copy.deepcopy(base), config(["layer"])), batch(1, torch.float32)
    expected = Twin(base, model)(x)
    with torch.autocast("cpu"):
        assert_close(model(x), expected.bfloat16(), atol=0.05, rtol=0.02)
    compiled = torch.compile(model.base_model.model, fullgraph=True, backend="aot_eager")
    assert_same_with_gradients(compiled(x), expected, factors(model))


@pytest.mark.parametrize("recipe", [None, 0.6, {"types": "all", "sparsity": 0.6}])
def test_sparsify_spares_adapters(recipe, tiny):
    dense = sl.densify(pruned(tiny("llama")))
    model = peft.get_peft_model(copy.deepcopy(dense), config(init_lora_weights=True))
    shapes = [each.shape for each in factors(model)]
    report = sl.sparsify(model, recipe)
    assert [each.shape for each in factors(model)] == shapes
    assert "adapter is pruned only" in str(report)
    assert len(patterns(model)) == 14
    assert_close(model(IDS).logits, dense(IDS).logits)
    model(IDS, labels=IDS).loss.backward()
    assert all(each.grad.any() for name, each in model.named_parameters() if "lora_B" in name)
    with pytest.raises(ValueError, match="cannot merge"):
        model.merge_and_unload()
    sl.quantize(model, dense=True)
    assert [each.shape for n, each in model.named_parameters() if "lora_" in n] == shapes


@pytest.mark.parametrize("types", [{}, {"types": "all"}])
def test_adapters_are_pruned_when_named(types, tiny):
    model = peft.get_peft_model(tiny("llama"), config(["q_proj"]))
    sl.sparsify(model, {"targets": "*.lora_A.*", "sparsity": 0.5, **types})
    assert [path.split(".")[-2] for path, _ in sparse_slots(model)] == ["lora_A"] * 2


def test_a_layer_that_starts_at_zero_is_not_taken_for_pruned():
    model = nn.Sequential(sl.densify(sl.SparseLinear(8, 8)), nn.Linear(8, 8))
    nn.init.zeros_(model[1].weight)
    assert "all zeros" in str(sl.sparsify(model))
    assert [type(each) for each in model] == [sl.SparseLinear, nn.Linear]
