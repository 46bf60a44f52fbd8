"""The two examples, run offline on tiny models with the recipes that they ship with."""

import math
import random
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

import sparselayers as sl

ROOT = Path(__file__).parents[3]
WORDS = [f"w{number}" for number in range(40)]
VOCABULARY = {word: index for index, word in enumerate(["[PAD]", *WORDS])}
SST2, LANGUAGE_MODEL = "distilbert_sst2", "prune_language_model"


@pytest.fixture(autouse=True)
def _examples_can_import_each_other(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def load(example):
    return runpy.run_path(str(ROOT / "examples" / f"{example}.py"))


def make_tokenizer():
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, unk_token="[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")


def make_classifier():
    sizes = {"dim": 32, "hidden_dim": 64, "n_heads": 2, "n_layers": 2}
    config = hf.DistilBertConfig(vocab_size=len(VOCABULARY), initializer_range=0.2, **sizes)
    return hf.DistilBertForSequenceClassification(config).eval()


def make_rows(count):
    generator = random.Random(count)
    return [
        (" ".join(generator.choices(WORDS, k=generator.randint(4, 9))), generator.randint(0, 1))
        for _ in range(count)
    ]


def ids_of(text):
    return torch.tensor([[VOCABULARY[word] for word in text.split()]])


def shipped(name, **settings):
    recipe = sl.Recipe.load(ROOT / "configs" / f"{name}.yaml").to_dict()
    recipe["train"].update(settings)
    return recipe


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example on the data in `tmp_path`, and gives what it printed and what it saved."""
    monkeypatch.chdir(tmp_path)

    def run(example, model, recipe):
        model.save_pretrained("dense")
        make_tokenizer().save_pretrained("dense")
        Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
        options = "--data . --model dense --config recipe.yaml --output sparse"
        monkeypatch.setattr("sys.argv", [example, *options.split()])
        load(example)["main"]()
        return capsys.readouterr().out, sl.hf.from_pretrained("sparse")

    return run


@pytest.mark.parametrize("method", ["wanda", "sparsegpt"])
def test_the_language_model_example_reports_the_saved_models_perplexity(method, run):
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(vocab_size=len(VOCABULARY), initializer_range=0.3, **sizes)
    dense = hf.GPT2LMHeadModel(config)
    for name, count in (("valid.txt", 30), ("test.txt", 20)):
        Path(name).write_text("\n".join(text for text, _ in make_rows(count)))
    recipe = shipped(f"distilgpt2_{method}", window=16, calibration_windows=4, test_windows=3)
    assert recipe["prune"][0]["method"] == method
    printed, sparse = run(LANGUAGE_MODEL, dense, recipe)

    windows = ids_of(Path("test.txt").read_text())[0, :48].view(3, 16)
    expected = [math.exp(m(windows, labels=windows).loss.item()) for m in (dense.eval(), sparse)]
    reported = re.search(r"perplexity: dense (\S+), sparse (\S+)", printed).groups()
    assert list(map(float, reported)) == pytest.approx(expected, abs=0.01)
    assert [layer.sparsity for layer in sl.summary(sparse).layers.values()] == [0.5] * 8


def test_text_that_is_too_short(tmp_path):
    (path := tmp_path / "test.txt").write_text("w1 w2 w3")
    with pytest.raises(SystemExit, match="expected at least 8 tokens, got 3"):
        load(LANGUAGE_MODEL)["read_windows"](path, make_tokenizer(), 2, 4)


def test_the_sst2_example_learns_and_reports_the_saved_models_accuracy(run):
    dense, dev = make_classifier(), make_rows(40)
    for name, rows in (("train.tsv", make_rows(120)), ("dev.tsv", dev)):
        lines = ["sentence\tlabel", *(f"{text} \t{label}" for text, label in rows)]
        Path(name).write_text("\n".join(lines))
    recipe = shipped(SST2, held_out=10, batch_tokens=128, steps=40, warmup=2, report_every=10)
    recipe["train"].update(lr=0.01, calibration_batches=3)
    for rule in recipe["prune"]:
        rule["schedule"].update(end=4, every=2)
    printed, sparse = run(SST2, dense, recipe)

    expected = [
        100 * sum(model(ids_of(text)).logits.argmax().item() == label for text, label in dev) / 40
        for model in (dense, sparse)
    ]
    reported = re.search(r"dev accuracy: dense (\S+)%, sparse (\S+)%", printed).groups()
    assert list(map(float, reported)) == pytest.approx(expected)
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", printed)]
    assert losses[-1] < 0.9 * losses[1]
    report = sl.summary(sparse)
    assert len(report.layers) == 12
    assert report.sparsity == pytest.approx(0.9, abs=1e-3)


def test_no_part_of_a_held_out_sentence_is_trained_on():
    sentences = make_rows(30)
    parts = [(" ".join(text.split()[1:4]), label) for text, label in sentences]
    random.seed(0)
    train, held_out = load(SST2)["split_rows"](parts + sentences, {"held_out": 5, "phrases": 99})
    assert len(held_out) == 5
    assert set(held_out) <= set(sentences)
    barred = " | ".join(["", *(text for text, _ in held_out), ""])
    assert set(train) == {row for row in parts + sentences if f" {row[0]} " not in barred}


def test_distillation_ignores_padding():
    example, teacher, student = load(SST2), make_classifier(), make_classifier()
    ids, mask = torch.randint(1, 41, (2, 6)), (torch.arange(6) < torch.tensor([[6], [3]])).long()
    settings, losses = shipped(SST2)["train"], []
    for padded in (ids, ids * mask):
        batch = example["Batch"]({"input_ids": padded, "attention_mask": mask}, torch.zeros(2))
        lesson = example["record_lesson"](teacher, batch, False)
        losses.append(example["distillation_loss"](student, lesson, settings).item())
        assert example["distillation_loss"](teacher, lesson, settings) < 1e-4
    assert losses[0] == pytest.approx(losses[1])
    assert losses[0] > 1


def test_a_row_without_a_label(tmp_path):
    (path := tmp_path / "train.tsv").write_text("sentence\tlabel\nfine\t1\nunlabelled\n")
    with pytest.raises(SystemExit, match=r"train\.tsv:3: expected a sentence, a tab and 0 or 1"):
        load(SST2)["read_rows"](path)


@pytest.mark.parametrize("example", [SST2, LANGUAGE_MODEL])
def test_a_folder_without_the_data(example, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [example, "--data", str(tmp_path)])
    with pytest.raises(SystemExit):
        load(example)["main"]()
    assert "does not exist" in capsys.readouterr().err
