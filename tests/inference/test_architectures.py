"""Tiny transformers models give the same outputs when compiled."""

import pytest
import torch
import transformers
from fused_models import prepared, relative_error
from torch import nn

import sparselayers as sl

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}
TEXT, IMAGE = {**SIZES, "vocab_size": 99}, {**SIZES, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 2]}
WHISPER = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 1, "max_source_positions": 20}
WHISPER |= {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("attention_heads", 4), ("ffn_dim", 64))
}
# These run in one native call, apart from a pooler, with no attention or product left.
WHOLLY_FUSED = {
    "bert": TEXT,
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64, "vocab_size": 99},
    "roberta": TEXT,
    "xlm-roberta": TEXT,
    "mpnet": TEXT,
    "electra": {**TEXT, "embedding_size": 32},
    "ernie": TEXT,
    "vit": IMAGE,
    "deit": IMAGE,
    "dinov2": IMAGE,
    "clip_vision_model": IMAGE,
    "whisper": WHISPER,
    "resnet": {**STAGES, "embedding_size": 16},
}
OTHERS = {
    "albert": {**TEXT, "embedding_size": 16},
    "camembert": TEXT,
    "data2vec-text": TEXT,
    "deberta-v2": {**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "roformer": TEXT,
    "convbert": {**TEXT, "embedding_size": 32},
    "megatron-bert": TEXT,
    "modernbert": {
        **TEXT,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "vocab_size": 99},
    "beit": {**IMAGE, "use_relative_position_bias": True},
    "siglip_vision_model": IMAGE,
    "swin": {"embed_dim": 16, "depths": [2], "num_heads": [2], "image_size": 32, "window_size": 4},
    "convnext": {**STAGES, "num_stages": 2},
    "regnet": {**STAGES, "embedding_size": 16, "groups_width": 8},
}
IMAGES = ("vit", "deit", "dinov2", "beit", "swin", "convnext", "resnet", "regnet")
PRODUCTS = {"spmm", "convolve", "int8_linear", "int8_convolve"}
FUSED = {"scaled_dot_product_attention", "attention", "softmax", "activate", "batch_norm"}


def inputs_of(name):
    if name == "whisper":
        return {"input_features": torch.randn(3, 80, 40)}
    if name in IMAGES or "vision" in name:
        return {"pixel_values": torch.randn(3, 3, 32, 32)}
    mask = (torch.arange(13) < torch.tensor([[13], [4], [9]])).long()
    return {"input_ids": torch.randint(3, 99, (3, 13)), "attention_mask": mask}


@pytest.mark.sweep("bert", "resnet")
@pytest.mark.parametrize("name", [*WHOLLY_FUSED, *OTHERS])
def test_an_architecture_gives_the_dense_outputs(name):
    config = transformers.AutoConfig.for_model(name, **(WHOLLY_FUSED | OTHERS)[name])
    model = transformers.AutoModel.from_config(config)
    model = model.encoder if name in ("whisper", "t5") else model
    for layer in model.modules():
        if isinstance(layer, nn.Linear):  # so that attention is far from uniform
            nn.init.normal_(layer.weight, std=1.5 * layer.in_features**-0.5)
    model, dense = prepared(model, 0.6)
    inputs = inputs_of(name)
    with torch.inference_mode():
        results, expected = sl.compile(model)(**inputs), dense(**inputs)
    for key in ("last_hidden_state", "pooler_output"):
        assert key not in expected or relative_error(results[key], expected[key]) < 1e-5
    assert sum(fusion.calls for fusion in model.forward.fusions) > 0
    if name in WHOLLY_FUSED:
        (fusion,) = model.forward.fusions
        has_pooler = "pooler_output" in expected
        assert fusion.calls <= 1 + has_pooler
        assert sum(fusion.left[product] for product in PRODUCTS) <= has_pooler
        # The embeddings' norm comes before the first product, and CLIP has two more outside.
        assert fusion.left["layer_norm"] <= (3 if name == "clip_vision_model" else 1)
        assert fusion.left.keys().isdisjoint(FUSED)


@pytest.mark.sweep
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_encoder_is_wholly_fused(norm_first, batch_first):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=batch_first, norm_first=norm_first)
    model, dense = prepared(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), 0.6)
    padding = torch.arange(13) >= torch.tensor([[13], [4], [9]])
    x = torch.randn(3, 13, 32) if batch_first else torch.randn(13, 3, 32)
    with torch.inference_mode():
        result = sl.compile(model)(x, src_key_padding_mask=padding)
    assert relative_error(result, dense(x, src_key_padding_mask=padding).detach()) < 2e-6
    (fusion,) = model.forward.fusions
    assert fusion.calls == 1
    assert fusion.fused["spmm"] == 8
    assert fusion.fused["scaled_dot_product_attention"] == 2
    assert fusion.fused["layer_norm"] == 4 - norm_first
