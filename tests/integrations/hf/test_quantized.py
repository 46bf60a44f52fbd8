import pytest
import torch
from int8_oracle import assert_near, quantized_with_twin
from safetensors import safe_open

import sparselayers as sl
from sparselayers.ops.backends import packed as packing

pytestmark = pytest.mark.filterwarnings("error:.*builds the dense", "ignore:sl.quantize leaves")


def test_a_whole_model_runs_saves_and_loads(model, logits, tmp_path):
    before = sl.sparsify(model, 0.75)
    model, twin = quantized_with_twin(model, dense=True)
    assert not any(type(m).__name__ in ("Linear", "Conv1D") for m in model.modules())
    assert_near(expected := logits(model), logits(twin), 0.05)
    model.save_pretrained(tmp_path)
    loaded = sl.hf.from_pretrained(tmp_path)
    for each in (model, loaded):
        each.tie_weights()
        assert torch.equal(logits(each), expected)
        assert sl.summary(each).removed == before.removed
    if model.can_generate():
        ids, options = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 3, "do_sample": False}
        assert torch.equal(loaded.generate(ids, **options), model.generate(ids, **options))
    assert sl.summary(sl.densify(loaded)).parameters == before.dense_parameters


def test_the_dtype_and_the_format_are_those_asked_for(tiny, logits, tmp_path):
    def version():
        with safe_open(tmp_path / "model.safetensors", "pt") as file:
            return file.metadata()["sparselayers_format_version"]

    sl.sparsify(model := tiny("gpt2"), 0.6)
    for save in (sl.hf.save_pretrained, type(model).save_pretrained):
        for options, expected in (({}, "2"), ({"format": 1}, "1")):
            save(model, tmp_path, **options)
            assert version() == expected
    with pytest.raises(ValueError, match="format 1 cannot"):
        sl.quantize(model, dense=True).save_pretrained(tmp_path, format=1)
    model.bfloat16().save_pretrained(tmp_path)
    assert torch.equal(logits(sl.hf.from_pretrained(tmp_path)), logits(model))
    table = model.get_input_embeddings().weight.clone()
    with pytest.raises(RuntimeError, match=r"head is quantised.*sl\.densify"):
        model.resize_token_embeddings(50, mean_resizing=False)
    assert torch.equal(model.get_input_embeddings().weight, table)


def test_input_factors_are_kept_in_a_folder(tiny, logits, tmp_path):
    model = tiny("gpt2")
    norm, layer = model.transformer.h[0].ln_2, model.transformer.h[0].mlp.c_fc
    scale = torch.logspace(0, 3, len(norm.weight))
    expected = logits(model)
    norm.weight.data *= scale
    norm.bias.data *= scale
    layer.weight.data /= scale[:, None]
    sl.quantize(model, dense=True, calibration=[{"input_ids": torch.arange(16).view(2, 8)}])
    assert packing.factors_of(layer.packed) is not None
    assert_near(logits(model), expected)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(sl.hf.from_pretrained(tmp_path)), logits(model))


def test_a_head_whose_table_has_changed_survives_densify_and_saving(tiny, logits, tmp_path):
    model = sl.quantize(tiny("gpt2"), dense=True)
    model.get_input_embeddings().weight.data.neg_()
    expected = logits(model)
    sl.densify(model).save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        assert_near(logits(each), expected)
