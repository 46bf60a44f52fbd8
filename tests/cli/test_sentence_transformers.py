import copy
from pathlib import Path

import pytest
import torch
import transformers
from cli import tiny
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch.testing import assert_close

import sparselayers as sl
import sparselayers.hf

TEXTS = ["w1 w2 w3", "w17 w4", "w9 w9 w12 w5 w6 w7 w8"]


@pytest.fixture
def encoder(command):
    """In the folder `encoder`. Each of its settings changes the embeddings."""
    tiny.text_classifier()
    tiny.recipes_without_data()
    parts = [modules.Transformer("dense", max_seq_length=5), modules.Pooling(16, "max")]
    parts += [modules.Dense(16, 6), modules.Normalize()]
    model = SentenceTransformer(modules=parts, prompts={"own": "w8 "}, default_prompt_name="own")
    model.save("encoder", create_model_card=False)
    return model


def masked(model, sparse):
    twin = copy.deepcopy(model)
    for name, layer in sl.summary(sparse).layers.items():
        weight = twin.get_submodule(name).weight.data.view(-1)
        weight[weight.abs().argsort(descending=True)[layer.nnz :]] = 0
    return twin


def test_prune_keeps_pooling_and_normalisation(command, encoder):
    status, out, _ = command("prune encoder --recipe 75.yaml --out out")
    assert (status, "import sparselayers.hf" in out) == (0, True)
    loaded = SentenceTransformer("out")
    assert sl.summary(loaded).sparsity == 0.75
    expected = masked(encoder, loaded).encode(TEXTS, convert_to_tensor=True)
    assert_close(loaded.encode(TEXTS, convert_to_tensor=True), expected)
    assert_close(expected.norm(dim=1), torch.ones(3))
    loaded.save("again", create_model_card=False)
    assert_close(SentenceTransformer("again").encode(TEXTS, convert_to_tensor=True), expected)


@pytest.mark.slow
def test_the_fidelity_is_that_of_the_sentence_embeddings(command, encoder):
    texts = [*dict.fromkeys(text for text, _ in tiny.rows(400))][:300]
    lines = [f"{one},{other},3\n" for one, other in zip(texts[::2], texts[1::2], strict=True)]
    Path("pairs.csv").write_text("".join(["sentence1,sentence2,score\n", *lines]))
    status, pruned, err = command("prune encoder --recipe 0.8 --calibration pairs.csv")
    assert status == 0, err
    models = (encoder, SentenceTransformer("encoder-sparse-0.8"))
    cosines = torch.cosine_similarity(*(m.encode(texts, convert_to_tensor=True) for m in models))
    assert cosines.mean() < 0.99
    compared = command("compare encoder encoder-sparse-0.8 --data pairs.csv").out
    for out, own in ((pruned, tiny.held_out(cosines)), (compared, cosines)):
        assert tiny.fidelity_in(out) == (pytest.approx(own.mean().item(), abs=1e-3), len(own))


@pytest.mark.parametrize("is_int8", [False, True])
def test_a_dense_module_that_was_pruned_in_python_opens_again(encoder, is_int8):
    model = copy.deepcopy(encoder)
    assert "2.linear" in sl.sparsify(model, 0.75).layers
    twin = sl.quantize(model) if is_int8 else masked(encoder, model)
    model.save("out", create_model_card=False)
    loaded = SentenceTransformer("out")
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(*(each.encode(TEXTS, convert_to_tensor=True) for each in (loaded, twin)))


def test_its_files_go_with_the_model_that_is_replaced(command, encoder):
    for source, out in (("encoder", "out"), ("encoder", "out"), ("dense", "out"), ("dense", "new")):
        assert command(f"prune {source} --recipe 75.yaml --out {out}").status == 0
    assert {p.name for p in Path("out").rglob("*")} == {p.name for p in Path("new").rglob("*")}
    Path("new/1_Pooling").mkdir(), Path("new/1_Pooling/config.json").write_text("the user's")
    assert (
        "would overwrite new/1_Pooling" in command("prune encoder --recipe 50.yaml --out new").err
    )
    Path("encoder/modules.json").write_text('[{"path": "../data"}]')
    assert "a path inside its folder" in command("prune encoder --recipe 50.yaml --out other").err


@pytest.mark.slow
def test_finetune_keeps_them_too(command):
    tiny.text_classifier()
    CrossEncoder("dense", activation_fn=torch.nn.Tanh()).save("ranker", create_model_card=False)
    Path("recipe.yaml").write_text("{prune: {sparsity: 0.75}, train: {epochs: 1, distill: false}}")
    status, _, err = command("finetune ranker --recipe recipe.yaml --data data --out out")
    assert status == 0, err
    assert Path("out/modules.json").read_bytes() == Path("ranker/modules.json").read_bytes()
    inputs = transformers.AutoTokenizer.from_pretrained("out")(*TEXTS[:2], return_tensors="pt")
    expected = sl.densify(sl.hf.from_pretrained("out"))(inputs.input_ids).logits.tanh()
    assert_close(CrossEncoder("out").predict([TEXTS[:2]], convert_to_tensor=True), expected)
