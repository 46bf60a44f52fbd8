"""`types: all` on many architectures: what goes, what is reported, and that the rest is right."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import sparselayers as sl

# Each is set where a config has it.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "dim", "n_embd", "embedding_size"], 16),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "ffn_hidden_size"], 24),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 24),
    **dict.fromkeys(["shared_expert_intermediate_size", "intermediate_size_mlp"], 24),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["num_decoder_layers", "n_group", "topk_group"], 1),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "kv_lora_rank", "q_lora_rank", "v_head_dim"], 8),
    **dict.fromkeys(["pad_token_id", "decoder_start_token_id", "first_k_dense_replace"], 0),
    **dict.fromkeys(["max_position_embeddings", "image_size"], 32),
    "vocab_size": 40,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "patch_size": 8,
}
WAVES = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (6, 3)}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [32, 64, 128, 256], "depths": [1, 2, 1, 1]}
SWITCH = {"num_layers": 2, "num_decoder_layers": 2}
SWITCH |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
MIXTURES = {
    **{name: {} for name in ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe")},
    **{name: {} for name in ("gpt_oss", "phimoe", "glm4_moe", "minimax_m2", "aria_text")},
    "deepseek_v3": {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
    "hunyuan_v1_moe": {"moe_topk": 2},
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
}
OTHER_MIXTURES = {
    "llama4_text": {},
    "jetmoe": {"kv_channels": 8},
    "dbrx": {
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 24, "moe_num_experts": 4},
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "d_model": 32,
    },
    "switch_transformers": SWITCH,
    "nllb-moe": {"encoder_sparse_step": 1, "decoder_sparse_step": 1},
}
TEXT = "bert roberta distilbert albert electra deberta-v2 modernbert gpt2 gpt_neox opt bloom llama"
TEXT += " qwen3 gemma2 phi3 falcon mamba t5 bart"
ARCHITECTURES = {
    **{name: {} for name in TEXT.split()},
    "mobilebert": {"intra_bottleneck_size": 8},
    "convbert": {},
    "squeezebert": {},
    "xlnet": {"d_inner": 24, "d_head": 8},
    **{name: {} for name in ("vit", "beit", "dinov2", "siglip_vision_model", "clip_vision_model")},
    "resnet": RESNET,
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
    "mobilenet_v1": {"depth_multiplier": 1 / 32},
    "detr": {
        "backbone_config": hf.ResNetConfig(**RESNET, out_features=["stage4"]),
        "num_queries": 4,
    },
    "whisper": {"num_mel_bins": 8, "max_source_positions": 6, "max_target_positions": 8},
    **dict.fromkeys(["wav2vec2", "hubert", "wavlm"], WAVES),
    "speech_to_text": {"conv_channels": 16, "input_feat_per_channel": 12},
    **MIXTURES,
    **OTHER_MIXTURES,
}
LANGUAGE_MODELS = {"falcon", "mixtral", "gpt2"}


class LanguageModel(nn.Module):
    main_input_name, config = "input_ids", hf.PreTrainedConfig()

    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(40, 32), nn.LSTM(32, 32, 2, batch_first=True)
        self.head = nn.Linear(32, 40)
        self.head.weight = self.table.weight

    def forward(self, input_ids):
        return (self.head(self.lstm(self.table(input_ids))[0]),)


def build(name, **sizes):
    if name == "lstm":
        return LanguageModel()
    default = hf.AutoConfig.for_model(name)
    keys = {key: default.attribute_map.get(key, key) for key in SMALL}
    small = {own: SMALL[key] for key, own in keys.items() if own in vars(default)}
    sizes = {default.attribute_map.get(key, key): size for key, size in sizes.items()}
    config = hf.AutoConfig.for_model(name, **small | ARCHITECTURES[name] | sizes)
    auto = hf.AutoModelForCausalLM if name in LANGUAGE_MODELS else hf.AutoModel
    return auto.from_config(config).eval()


def output_of(model):
    generator = torch.Generator().manual_seed(1)
    ids, name = torch.randint(3, 40, (2, 6), generator=generator), model.main_input_name
    shapes = {"pixel_values": (3, 32, 32), "input_values": (80,), "input_features": (8, 12)}
    inputs = {name: torch.randn(2, *shapes[name], generator=generator) if name in shapes else ids}
    if getattr(model.config, "is_encoder_decoder", False) and name != "pixel_values":
        inputs["decoder_input_ids"] = ids[:, :3]
    return model(**inputs)[0]


def prune_and_compare(model):
    """Prune at 80%, against a twin that is masked here. Gives the report and a sparse copy."""
    for parameter in model.parameters():  # so that none is at a constant that could hide a fault
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    twin = copy.deepcopy(model)
    report = sl.sparsify(model, {"sparsity": 0.8, "spare_head": False})
    reasons, masks = {each.name: each.reason for each in report.dense}, {}
    for name, weight in twin.named_parameters():
        if row := report.layers.get(name.removesuffix(".weight")):
            assert row.nnz == round(weight.numel() * 0.2)
            order = weight.abs().flatten().argsort(descending=True, stable=True)
            masks[name] = order.argsort().view_as(weight) < row.nnz
            weight.data *= masks[name]
        elif weight.dim() > 1:
            assert "no rule took" not in reasons[name], name
    assert len(masks) == len(report.layers)
    sparse, actual, expected = copy.deepcopy(model), output_of(model), output_of(twin)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    upstream = torch.randn_like(expected)
    actual.backward(upstream), expected.backward(upstream)
    sl.densify(model)  # the gradients follow
    for name, weight in twin.named_parameters():
        slopes = None if weight.grad is None else weight.grad * masks.get(name, 1)
        scale = 1 if slopes is None else max(1, slopes.abs().max())
        own = {name: model.get_parameter(name).grad}
        assert_close(own, {name: slopes}, rtol=0, atol=1e-4 * scale)
    return report, sparse


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*builds the dense")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_matrix_is_sparse_or_reported(name):
    report, _ = prune_and_compare(build(name))
    assert report.layers
    if name in MIXTURES:
        assert any(layer.endswith("experts.down_proj") for layer in report.layers)
    if name in MIXTURES | OTHER_MIXTURES:
        assert any("router" in each.reason for each in report.dense)
        assert not [layer for layer in report.layers if {"router", "gate"} & {*layer.split(".")}]


@pytest.mark.sweep("dbrx")
@pytest.mark.filterwarnings("error:.*builds the dense", "error:.*a parent reads")
@pytest.mark.parametrize("name", ["llama4_text", "jetmoe", "dbrx"])
def test_experts_of_their_own_design_are_calibrated_quantised_and_saved(name, tmp_path):
    model, ids = build(name), torch.randint(3, 40, (8, 16))
    report = sl.sparsify(model, {"sparsity": 0.5, "types": "Experts"}, calibration=[ids])
    assert report.layers
    assert not [each for each in report.dense if "no kind" in each.reason]
    expected = output_of(sl.densify(copy.deepcopy(model)))
    for tolerance in (1e-5, 0.05):
        assert_close(output_of(model), expected, rtol=0, atol=tolerance)
        sl.hf.save_pretrained(model, tmp_path)
        assert torch.equal(output_of(sl.hf.from_pretrained(tmp_path)), output_of(model))
        sl.quantize(model)


@pytest.mark.sweep("resnet", "mixtral")
@pytest.mark.filterwarnings("error:.*builds the dense")
@pytest.mark.parametrize("name", ["resnet", "detr", "whisper", "falcon", "mixtral", "lstm"])
def test_three_quarters_of_the_model_go(name, tmp_path):
    # Wide enough that biases and norms are a small share, as they are at full size.
    sizes = {} if name == "resnet" else {"hidden_size": 128}
    model = build(name, **sizes)
    tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
    tables |= {model.lm_head.weight} if name == "mixtral" else set()  # an untied head is spared too
    in_tables = sum(each.numel() for each in tables)
    before = sum(each.numel() for each in model.parameters()) - in_tables
    _, sparse = prune_and_compare(model)
    assert sum(each.numel() for each in sparse.parameters()) - in_tables <= 0.25 * before
    sl.save(sparse, tmp_path / "file")
    copies = [sl.load(build(name, **sizes), tmp_path / "file")]
    if isinstance(sparse, hf.PreTrainedModel):
        sl.hf.save_pretrained(sparse, tmp_path)
        copies += [sl.hf.from_pretrained(tmp_path), type(sparse).from_pretrained(tmp_path)]
    for each in copies:
        assert torch.equal(output_of(each), output_of(sparse))
