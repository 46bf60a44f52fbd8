"""`finetune` on models of every task, from data without labels, and with `--speedup`."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
import yaml
from cli import tiny
from howto_inputs import counted_time
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import sparselayers as sl
import sparselayers.hf
from sparselayers.cli.data import pairs
from sparselayers.cli.training import search

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 3, "initializer_range": 0.2}
TEXTS = [*dict.fromkeys(text for text, _ in tiny.rows(400))][:240]
UNSEEN = [text for text, _ in tiny.rows(60) if text not in TEXTS]
RULE = {"sparsity": 0.5, "method": "magnitude"}


def bert(cls, **options):
    return lambda: cls(hf.BertConfig(**SIZES, vocab_size=20, **options))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 3}
    config = hf.T5Config(**sizes, vocab_size=20, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config)


def write_texts(header=None):
    """Lines, or a table of pairs."""
    rows = [f"{a},{b}" for a, b in zip(TEXTS, TEXTS[::-1], strict=True)]
    file = Path("texts.csv" if header else "texts.txt")
    file.write_text("\n".join([header, *rows] if header else TEXTS))
    return file


def finetune(command, data, out="out", prune=(RULE,), **train):
    recipe = {"depth": 2, "prune": [*prune], "train": {"steps": 40, "lr": 0.01, **train}}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    result = command(f"finetune dense --recipe recipe.yaml --data {data} --out {out}")
    assert result.status == 0, result.err
    return result


def trained_and_not(command, data, **options):
    finetune(command, data, "untrained", steps=1, lr=1e-9, **options)
    return finetune(command, data, **options)


def error(outputs, wanted):
    return (outputs - wanted).square().mean()


CLASSIFIER = hf.BertForSequenceClassification
TASKS = {
    "backbone": (bert(hf.BertModel), hf.AutoModel, None),
    "regression": (bert(CLASSIFIER, num_labels=1, problem_type="regression"), CLASSIFIER, None),
    "multi-label": (
        bert(CLASSIFIER, num_labels=5, problem_type="multi_label_classification"),
        hf.AutoModelForSequenceClassification,
        None,
    ),
    "classifier": (bert(CLASSIFIER, num_labels=5), hf.AutoModelForSequenceClassification, None),
    "tagger": (bert(hf.BertForTokenClassification), hf.AutoModelForTokenClassification, None),
    "reader": (
        bert(hf.BertForQuestionAnswering),
        hf.AutoModelForQuestionAnswering,
        "question,context",
    ),
    "t5": (t5, hf.AutoModelForSeq2SeqLM, "source,target"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("task", TASKS)
def test_a_text_model_gains_by_training_and_reloads(command, task):
    make, loader, header = TASKS[task]
    dense = tiny.save_with_tokenizer(make())
    _, _, err = trained_and_not(command, write_texts(header))
    assert "pairs for a reranker" not in err
    ids = torch.tensor([tiny.ids_of(text)[:4] for text in UNSEEN if text.count(" ") > 2])
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids * 0} if task == "t5" else {})

    def outputs(model):  # a softmax is blind to a shift
        first = model(**inputs)[0]
        return first.softmax(-1) if task in ("classifier", "tagger", "reader", "t5") else first

    after, before = (loader.from_pretrained(folder) for folder in ("out", "untrained"))
    assert (after.config.num_hidden_layers, sl.summary(after).sparsity) == (2, 0.5)
    assert error(outputs(after), outputs(dense)) < error(outputs(before), outputs(dense))


@pytest.mark.slow
def test_an_image_backbone_that_is_only_shallower_is_an_ordinary_model(command):
    tiny.image_classifier()
    dense = hf.Dinov2Model(hf.Dinov2Config(**SIZES, image_size=16, patch_size=8)).eval()
    dense.save_pretrained("dense")
    trained_and_not(command, "data/train", prune=())
    assert "ordinary model" in finetune(command, "data/train/dark", "untrained", (), lr=1e-9).out
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    pixels = torch.from_numpy(tiny.pixels_of(sorted(Path("data/val").glob("*/*"))))
    after, before = (hf.AutoModel.from_pretrained(name)(pixels)[0] for name in ("out", "untrained"))
    assert error(after, dense(pixels)[0]) < error(before, dense(pixels)[0])


@pytest.mark.slow
def test_an_embedder_is_run_and_scored_as_its_library_runs_it(command):
    tiny.save_with_tokenizer(bert(hf.BertModel)())
    parts = [modules.Transformer("dense", max_seq_length=6)]
    parts += [modules.Pooling(16, "max", include_prompt=False), modules.Dense(16, 8)]
    dense = SentenceTransformer(modules=parts, prompts={"own": "w8 "}, default_prompt_name="own")
    dense.save("dense", create_model_card=False)
    trained_and_not(command, f"{write_texts()} --eval texts.txt")
    wanted = dense.encode(TEXTS, convert_to_tensor=True)
    after, before = (
        torch.cosine_similarity(
            SentenceTransformer(x).encode(TEXTS, convert_to_tensor=True), wanted
        )
        for x in ("out", "untrained")
    )
    assert after.mean() > before.mean()
    fidelity = json.loads(Path("out/finetune_results.json").read_text())["fidelity"]
    assert fidelity["mean cosine"] == pytest.approx(after.mean().item(), abs=1e-5)
    assert "same 10 nearest neighbours" in fidelity


@pytest.mark.slow
def test_a_reranker_learns_from_passages(command):
    tiny.save_with_tokenizer(bert(CLASSIFIER, num_labels=1)())
    _, out, err = trained_and_not(command, write_texts())
    assert "pairs for a reranker from 240 passages" in err
    assert "pairs to train on" in err
    assert "load it with sentence-transformers" in out
    assert re.search(r"dense \| +dense in int8 \| +sparse\n.*\nrank correlation", out)
    unseen = list(zip(UNSEEN, UNSEEN[::-1], strict=True))
    after, before, wanted = (
        CrossEncoder(name).predict(unseen, convert_to_tensor=True)
        for name in ("out", "untrained", "dense")
    )
    assert error(after, wanted) < error(before, wanted)


def test_pairs_are_related_and_unrelated():
    chance = random.Random(0)
    passages = [
        ". ".join(" ".join(f"t{n % 10}x{chance.randrange(9)}" for _ in range(5)) for _ in range(3))
        for n in range(300)
    ]
    made = pairs.from_passages(passages)
    related = sum(query[:2] == passage[:2] for query, passage in made) / len(made)
    assert 0.75 < related < 0.9
    assert any(passage not in passages and query not in passage for query, passage in made)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (TASKS["reader"][0], "--recipe 0.5", "the columns question and context"),
        (t5, "--recipe 0.5", "the columns source and target"),
        (bert(hf.BertForMultipleChoice), "--recipe 0.5", "fails on a batch of input_ids"),
        (bert(hf.BertModel), "--recipe labels.yaml", "is distilled without"),
        (bert(CLASSIFIER), "--recipe labels.yaml", "expected a table of texts and labels"),
        (bert(CLASSIFIER), "", "give a --recipe, or a goal"),
        (bert(CLASSIFIER), "--speedup 2 --recipe 0.5", "a recipe with only `train:`"),
        (bert(CLASSIFIER), "--speedup nan", "above 1"),
        (bert(CLASSIFIER), "--recipe 0.5 --minutes 3", "goes with --speedup"),
    ],
)
def test_what_does_not_suit_is_named_before_training(command, make, options, message):
    tiny.save_with_tokenizer(make())
    Path("labels.yaml").write_text("{prune: 0.5, train: {distill: false}}")
    status, _, err = command(f"finetune dense --data {write_texts()} --out out {options}")
    assert (status, message in err.splitlines()[-1]) == (1, True), err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("metric", "rows", "goal", "sparsity"),
    [
        ("equal top answers", 400, 2.5, 0.8),
        ("equal top answers", 40_000, 2.5, 0),
        ("mean cosine", 400, 2.5, 0),
        ("mean cosine", 400, 3.1, 0.4),
        ("mean cosine", 400, 9, 0.4),
    ],
)
def test_depth_decides_only_between_mixes_that_a_trial_cannot_tell_apart(
    metric, rows, goal, sparsity
):
    trials = [(0, 2.6, 0.92), (0.4, 3.0, 0.91), (0.8, 2.5, 0.9)]
    keys, basis = ("sparsity", "speedup", "fidelity"), {"metric": metric, "rows": rows}
    mixes = [dict(zip(keys, trial, strict=True)) | basis for trial in trials]
    assert search.best_of(mixes, goal)["sparsity"] == sparsity


@pytest.mark.slow
def test_speedup_chooses_resumes_and_saves_its_recipe(command, monkeypatch):
    dense = tiny.save_with_tokenizer(bert(hf.BertModel)())
    line = f"finetune dense --data {write_texts()} --speedup 2 --out out"
    tried, stock = [], search.Search._try

    def interrupted_once(self, mix, reference):
        tried.append(mix)
        if len(tried) == 2:
            raise KeyboardInterrupt
        return stock(self, mix, reference)

    monkeypatch.setattr(search, "seconds_per_batch", counted_time)
    monkeypatch.setattr(search.Search, "_try", interrupted_once)
    assert command(line).status == 130
    assert "the speed-up changed" in command(f"{line} --speedup 2.1").err
    status, _, err = command(line)
    assert (status, len(tried)) == (0, 4), err
    found = re.findall(r"(.* sparsity): [\d.]+ times as fast, mean cosine ([\d.]+)", err)
    chosen = re.search("Chose (.*). Expect about", err)[1]
    assert (len(found), dict(found)[chosen]) == (3, max(dict(found).values()))
    result = hf.AutoModel.from_pretrained("out")
    before, after = counted_time([dense, result])
    assert before / after >= 2 * search.NEAR_ENOUGH
    assert not Path("out/unfinished").exists()

    again = command("finetune dense --data texts.txt --recipe out/finetune_recipe.yaml --out again")
    assert again.status == 0, again.err
    repeated = hf.AutoModel.from_pretrained("again")
    torch.testing.assert_close(repeated.state_dict(), result.state_dict(), rtol=0, atol=0)
    assert "Ask for less" in command(f"{line} --speedup 100").err
