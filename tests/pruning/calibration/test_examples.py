"""The example, run offline on a tiny model with the recipes that it ships with."""

import math
import random
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf
import yaml
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import sparselayers as sl
from sparselayers.pruning.batches import tensors_in
from sparselayers.pruning.one_shot import hold_out

ROOT = Path(__file__).parents[3]
WORDS = [f"w{number}" for number in range(40)]
VOCABULARY = {word: index for index, word in enumerate(["[PAD]", *WORDS])}
LANGUAGE_MODEL = "prune_language_model"


@pytest.fixture(autouse=True)
def _examples_can_import_each_other(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def load(example):
    return runpy.run_path(str(ROOT / "examples" / f"{example}.py"))


def make_tokenizer():
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, unk_token="[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")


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


@pytest.mark.parametrize("config_name", ["wanda", "sparsegpt", "reconstruct_50"])
@pytest.mark.sweep
def test_the_language_model_example_reports_the_saved_models_perplexity(config_name, run):
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(vocab_size=len(VOCABULARY), initializer_range=0.3, **sizes)
    dense = hf.GPT2LMHeadModel(config)
    for name, count in (("valid.txt", 30), ("test.txt", 20)):
        Path(name).write_text("\n".join(text for text, _ in make_rows(count)))
    recipe = shipped(f"distilgpt2_{config_name}", window=16, calibration_windows=4, test_windows=3)
    printed, sparse = run(LANGUAGE_MODEL, dense, recipe)

    windows = ids_of(Path("test.txt").read_text())[0, :48].view(3, 16)
    expected = [math.exp(m(windows, labels=windows).loss.item()) for m in (dense.eval(), sparse)]
    reported = re.search(r"perplexity: dense (\S+), sparse (\S+)", printed).groups()
    assert list(map(float, reported)) == pytest.approx(expected, abs=0.01)
    assert [layer.sparsity for layer in sl.summary(sparse).layers.values()] == [0.5] * 8


def test_the_image_example_reports_the_saved_models_accuracy(run):
    sizes = {"embedding_size": 8, "hidden_sizes": [32, 32], "depths": [1, 2], "num_labels": 3}
    dense = hf.ResNetForImageClassification(hf.ResNetConfig(**sizes))
    for folder in ("calibration", "test"):
        Path(folder).mkdir()
        for number in range(6):
            pixels = torch.randint(256, (6, 8, 3), dtype=torch.uint8).numpy()
            Image.fromarray(pixels).save(f"{folder}/{number % 3}_{number}.jpg")
    recipe = shipped("resnet50_admm_70", calibration_images=2, test_every=1)
    printed, sparse = run("prune_image_model", dense, recipe)

    images = load("prune_image_model")["read_images"](sorted(Path("test").iterdir()))
    right = sparse(images).logits.argmax(1) == torch.tensor([0, 0, 1, 1, 2, 2])
    assert f"sparse {right.float().mean():.1%}" in printed
    assert sl.summary(sparse).sparsity == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("count", [4, 9, 10, 32, 128])
def test_the_examples_calibrate_on_as_many_samples_as_their_recipe_says(count):
    samples = torch.randn(load("pretrained_options")["with_held_out"](count), 3)
    kept = hold_out(torch.nn.Linear(3, 2), samples.split(2)).batches
    assert len(torch.cat(tensors_in(kept))) == count


def test_text_that_is_too_short(tmp_path):
    (path := tmp_path / "test.txt").write_text("w1 w2 w3")
    with pytest.raises(SystemExit, match="expected at least 8 tokens, got 3"):
        load(LANGUAGE_MODEL)["read_windows"](path, make_tokenizer(), 2, 4)


def test_a_folder_without_the_data(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [LANGUAGE_MODEL, "--data", str(tmp_path)])
    with pytest.raises(SystemExit):
        load(LANGUAGE_MODEL)["main"]()
    assert "does not exist" in capsys.readouterr().err
