import copy
from pathlib import Path

import pytest
import sentence_transformers
import torch
import transformers
from cli import tiny
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.neighbors import NearestNeighbors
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


def in_python(encoder, kind):
    """A model, 120 of its inputs, and its own way to run them."""
    texts = [text for text, _ in tiny.rows(120)]
    if kind == "embedder":
        return encoder, texts, lambda model, own: model.encode(own, convert_to_tensor=True)
    pairs = list(zip(texts, texts[::-1], strict=True))
    ranker = CrossEncoder("dense", activation_fn=torch.nn.Identity())
    return ranker, pairs, lambda model, own: model.predict(own, convert_to_tensor=True)


@pytest.mark.parametrize("kind", ["embedder", "reranker"])
def test_python_takes_plain_texts_and_preprocessed_batches(encoder, kind):
    dense, inputs, run = in_python(encoder, kind)
    prompt = dense.prompts.get(dense.default_prompt_name)
    prepared = [dense.preprocess(inputs[n : n + 16], prompt=prompt) for n in range(0, 120, 16)]
    model, twin = copy.deepcopy(dense), copy.deepcopy(dense)
    for each, data in ((model, inputs), (twin, prepared)):
        assert sl.sparsify(each, {"depth": 1, "sparsity": 0.5}, calibration=data).fidelity < 1
    assert_close(model.state_dict(), twin.state_dict())
    own, wanted = run(model, inputs), run(dense, inputs)
    scores = sl.compare(dense, model, inputs).match.scores
    explained = 1 - (own - wanted).square().sum() / (wanted - wanted.mean(0)).square().sum()
    assert scores["R2"] == pytest.approx(explained.item(), abs=1e-4)
    loss = sl.Distillation(model.eval(), dense, block_weight=0, outputs="values")
    for batch in (inputs[:16], prepared[0]):
        assert_close(loss(batch), (own - wanted)[:16].square().sum() / wanted[:16].square().sum())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["embedder", "reranker"])
def test_attach_works_with_their_trainers(encoder, kind):
    datasets = pytest.importorskip("datasets")  # which those trainers need, and this package not
    dense, inputs, run = in_python(encoder, kind)
    model, name = copy.deepcopy(dense), type(dense).__name__
    sl.sparsify(model, 0.75)
    before, texts = run(model, inputs), [text for text, _ in tiny.rows(120)]
    arguments = getattr(sentence_transformers, f"{name}TrainingArguments")(
        "run", max_steps=30, learning_rate=0.01, use_cpu=True, save_strategy="no", report_to="none"
    )
    data = datasets.Dataset.from_dict({"query": texts, "passage": texts[::-1]})
    trainer = getattr(sentence_transformers, f"{name}Trainer")(model, arguments, data)
    sl.Distillation(model, dense, block_weight=1).attach(trainer)
    trainer.train()
    wanted = run(dense, inputs)
    assert (run(model, inputs) - wanted).norm() < (before - wanted).norm()


def test_the_share_of_equal_neighbours():
    dense, other, x = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.randn(150, 8)
    other.load_state_dict({"weight": dense.weight + 0.3 * other.weight, "bias": dense.bias})
    search = NearestNeighbors(n_neighbors=11, metric="cosine").fit(dense(x).detach())
    old, new = (
        [{*[n for n in row if n != own][:10]} for own, row in enumerate(found)]
        for found in (search.kneighbors(model(x).detach())[1] for model in (dense, other))
    )
    expected = sum(len(one & two) for one, two in zip(old, new, strict=True)) / 1500
    scores = sl.compare(dense, other, x, outputs="embedding").match.scores
    assert scores["same 10 nearest neighbours"] == pytest.approx(expected)
