import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import sparselayers as sl
import sparselayers.hf

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 30}
SIZES |= {"num_hidden_layers": 4, "initializer_range": 0.3}
IDS = torch.randint(3, 30, (20, 6), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.inner, self.scale = nn.Linear(8, 8), scale

    def forward(self, x):
        return x + self.scale * self.inner(x).tanh()


class Net(nn.Module):
    def __init__(self, scales=(1, 0, 2, 0, 3)):
        super().__init__()
        self.blocks, self.head = nn.Sequential(*map(Block, scales)), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.blocks(x))


def gpt2(**options):
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 4, "vocab_size": 30, "initializer_range": 0.3}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **options))


def qwen():
    kinds = ["full_attention", "full_attention", "sliding_attention", "sliding_attention"]
    window = {"use_sliding_window": True, "sliding_window": 2, "layer_types": kinds}
    return hf.Qwen2ForCausalLM(hf.Qwen2Config(**SIZES, num_key_value_heads=2, **window))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 4}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(**sizes, vocab_size=30, decoder_start_token_id=0)
    )


def with_idle_blocks(model):
    """Blocks 1 and 3 of each stack add nothing. In BERT they norm again what is normed."""
    for name, parameter in model.named_parameters():
        if {"1", "3"} & {*[part for part in name.split(".") if part.isdecimal()][:1]}:
            parameter.data *= "norm" in name.lower()
    return model.eval()


@pytest.mark.parametrize("make", [lambda: hf.BertModel(hf.BertConfig(**SIZES)), gpt2, qwen, t5])
def test_removing_blocks_that_add_nothing_changes_nothing(make, tmp_path):
    dense = with_idle_blocks(make())
    batch = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if make is t5 else {})
    model = copy.deepcopy(dense)
    report = sl.sparsify(model, {"depth": "50%"}, calibration=[batch])
    assert {*report.depth.values()} == {((0, 2), 4)}
    model.save_pretrained(tmp_path)
    sl.save(model, tmp_path / "own.safetensors")
    rebuilt = sl.load(make(), tmp_path / "own.safetensors").eval()
    for short in (model, type(model).from_pretrained(tmp_path), rebuilt):
        assert short.config.num_hidden_layers == 2
        assert_close(short(**batch)[0], dense(**batch)[0], rtol=1e-4, atol=1e-4)
        if dense.can_generate():
            texts = (each.generate(IDS[:2], max_new_tokens=6) for each in (short, dense))
            assert torch.equal(*texts)


def test_with_sparsity_int8_and_a_file(tmp_path):
    model, x = Net(), torch.randn(100, 8)
    report = sl.sparsify(model, {"depth": {"blocks": 3}, "sparsity": 0.5}, calibration=x)
    assert [block.scale for block in model.blocks] == [1, 2, 3]
    assert report.sparsity == 0.5
    assert "Kept the blocks [0, 2, 4] of the 5 in blocks." in str(report)
    sl.save(model, file := tmp_path / "model.safetensors")
    assert torch.equal(sl.load(Net(), file)(x), model(x))
    other = Net()
    other.head = nn.Linear(8, 4)
    with pytest.raises(sl.CheckpointError):
        sl.load(other, file)
    assert len(other.blocks) == 5


@pytest.mark.slow
def test_a_shallower_sparse_encoder_in_int8_compiles_and_reloads(tmp_path):
    model = hf.BertModel(hf.BertConfig(**SIZES | {"hidden_size": 64, "intermediate_size": 128}))
    rule = {"targets": "encoder.*", "sparsity": 0.75, "structure": "1x4"}
    sl.sparsify(model.eval(), {"depth": [0, 3], "prune": [rule]})
    sl.quantize(model).save_pretrained(tmp_path)
    with torch.no_grad():
        compiled = sl.compile(hf.AutoModel.from_pretrained(tmp_path))(IDS)[0]
        assert (compiled - model(IDS)[0]).norm() < 0.05 * compiled.norm()


class Parallel(Net):
    def forward(self, x):
        return sum(block(x) for block in self.blocks)


class Indexed(Net):
    def forward(self, x):
        for number in range(5):
            x = self.blocks[number](x)
        return x


def swin():
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 2}
    return hf.SwinModel(hf.SwinConfig(**sizes, depths=[4], num_heads=[2]))


@pytest.mark.parametrize(
    ("make", "batch", "recipe", "message"),
    [
        (Parallel, torch.ones(4, 8), {"depth": 2}, "each feeds the next"),
        (Indexed, torch.ones(4, 8), {"depth": 2}, "fails with fewer blocks"),
        (Indexed, torch.ones(4, 8), {"depth": [0, 1]}, "fails with fewer blocks"),
        (Net, None, {"depth": 2}, "needs sample inputs"),
        (Net, None, {"depth": 6}, "which has 5"),
        (Net, None, {"depth": [0, 5]}, "cannot keep the blocks"),
        (Net, None, {"depth": [1, 0]}, "rising order"),
        (Net, None, {"depth": "0%"}, "at least 1"),
        (Net, None, {"depth": {"block": 2}}, "Did you mean 'blocks'"),
        (Net, None, {"depth": [0], "sparsity": 0.5, "targets": "absent"}, "matches no module"),
        (t5, None, {"depth": {"encoder.block": [0], "decoder.block": [1]}}, "relative_attention"),
        (lambda: gpt2(scale_attn_by_inverse_layer_idx=True), None, {"depth": [0, 2]}, "its place"),
        (swin, None, {"depth": [0, 1]}, "no entry of the config"),
    ],
)
def test_a_refusal_changes_nothing(make, batch, recipe, message):
    model = make()
    before = repr(model), repr(getattr(model, "config", None))
    with pytest.raises(sl.RecipeError, match=message):
        sl.sparsify(model, recipe, calibration=batch)
    assert (repr(model), repr(getattr(model, "config", None))) == before
    assert not sl.summary(model).depth


def test_a_block_is_distilled_from_where_its_span_ends():
    teacher, x = Net((1, 2, 3, 4, 5)), torch.randn(16, 8)
    model = copy.deepcopy(teacher)
    losses = [sl.Distillation(model, teacher, block_weight=n, cache_gb=1) for n in (1, 0)]
    assert losses[0](x) == 0
    sl.Pruner(model, {"depth": [1, 3]}, None)
    pairs = [(model.blocks[:1], teacher.blocks[:3]), (model.blocks, teacher.blocks)]
    errors = [
        (own(x) - wanted(x)).square().sum() / wanted(x).square().sum() for own, wanted in pairs
    ]
    assert_close(losses[0](x) - losses[1](x), sum(errors) / 2)


@pytest.mark.parametrize("depth", [0.5, "100%", 1, {"a.b": [0, 2], "c": "25%"}])
def test_a_recipe_keeps_its_depth(depth):
    recipe = sl.Recipe(depth=depth)
    assert recipe == sl.Recipe(**recipe.to_dict()) == copy.deepcopy(recipe) != sl.Recipe()
