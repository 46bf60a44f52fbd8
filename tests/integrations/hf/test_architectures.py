"""Pruned models against masked dense ones in float64. Building a dense weight is an error."""

import copy

import pytest
import torch
from transformers.pytorch_utils import Conv1D

import sparselayers as sl

pytestmark = pytest.mark.filterwarnings("error:.*builds the dense")


def prune_with_oracle(model):
    """Prune `model`. Return a dense copy, masked without the library, and the masks by name."""
    oracle = copy.deepcopy(model).double()
    report = sl.sparsify(model, {"sparsity": 0.75, "spare_head": False})
    masks = {}
    for name in report.layers:
        weight = oracle.get_submodule(name).weight
        masks[name] = weight.abs() > weight.abs().quantile(0.75)
        weight.data *= masks[name]
    embeddings = oracle.get_input_embeddings()
    assert masks.keys() == {
        name
        for name, module in oracle.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module.weight is not getattr(embeddings, "weight", None)
    }
    return oracle, masks


def test_logits_and_gradients_match_masked_dense(model, logits):
    oracle, masks = prune_with_oracle(model)
    actual, expected = logits(model), logits(oracle)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-4)
    upstream = torch.randn_like(actual)
    actual.backward(upstream)
    expected.backward(upstream.to(expected.dtype))
    for key, parameter in model.named_parameters():
        name, _, part = key.rpartition(".")
        if part == "values":
            module, mask = oracle.get_submodule(name), masks[name]
            gradient = module.weight.grad
            gradient = gradient.t()[mask.t()] if isinstance(module, Conv1D) else gradient[mask]
        else:
            gradient = oracle.get_parameter(key).grad
        torch.testing.assert_close(parameter.grad, gradient.float(), rtol=1e-3, atol=1e-4, msg=key)


@pytest.mark.parametrize("name", ["gpt2", "t5", "llama"])
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_matches_masked_dense(tiny, name, beams):
    model = tiny(name)
    oracle, _ = prune_with_oracle(model)
    prompt = torch.randint(3, 40, (2, 4))
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": beams}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    actual, expected = model.generate(prompt, **options), oracle.generate(prompt, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)


def test_from_pretrained_gives_the_same_model(model, logits, tmp_path):
    sl.sparsify(model, 0.75)
    sl.hf.save_pretrained(model.train(), tmp_path)
    loaded = sl.hf.from_pretrained(tmp_path)
    assert type(loaded) is type(model)
    assert not any(module.training for module in loaded.modules())
    assert torch.equal(logits(loaded), logits(model.eval()))
    # This lists a tied parameter once, so it compares the ties too.
    assert [(key, p.requires_grad) for key, p in loaded.named_parameters()] == [
        (key, p.requires_grad) for key, p in model.named_parameters()
    ]


def test_load_converts_a_fresh_dense_model(model, logits, tmp_path):
    sl.sparsify(model, 0.75)
    sl.save(model, tmp_path / "model")
    fresh = sl.load(type(model)(model.config).eval(), tmp_path / "model")
    assert torch.equal(logits(fresh), logits(model))


def test_densify_gives_a_model_that_the_stock_loader_reads(model, logits, tmp_path):
    sl.sparsify(model, 0.75)
    sl.hf.save_pretrained(model, tmp_path)
    sl.densify(sl.hf.from_pretrained(tmp_path)).save_pretrained(tmp_path)
    stock = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(logits(stock), logits(model), rtol=1e-4, atol=1e-4)
