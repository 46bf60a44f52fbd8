import gc
import json
import math
import os
import re
import resource
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
import yaml
from cli import tiny
from killing import is_killed
from safetensors.torch import load_file

import sparselayers as sl
from sparselayers.cli.training import session
from sparselayers.cli.training.trainer import Reporter

ROOT = Path(__file__).parents[2]
FINETUNE = "finetune dense --recipe recipe.yaml --data data"


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each run collects garbage several times, which otherwise takes longer than its training."""
    gc.freeze()
    yield
    gc.unfreeze()


def write_recipe(rule=None, **train):
    schedule = {"end": "50%", "every": "25%"}
    rule = {"sparsity": "75%", "method": "magnitude", "schedule": schedule, **(rule or {})}
    train = {"steps": 8, "batch_size": 4, "lr": 0.01, **train}
    train = {key: value for key, value in train.items() if value is not ...}
    Path("recipe.yaml").write_text(yaml.safe_dump({"prune": [rule], "train": train}))


def perplexity(model):
    windows = torch.tensor([tiny.ids_of(Path("data/valid.txt").read_text())]).split(16, dim=1)
    total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in windows)
    return math.exp(total / (37 - 3))


def text_accuracy(model):
    hits = [model(torch.tensor([tiny.ids_of(t)])).logits.argmax() == n for t, n in tiny.rows(21)]
    return sum(hits).item() / 21


def image_accuracy(model):
    logits = model(torch.from_numpy(tiny.pixels_of(sorted(Path("data/val").glob("*/*"))))).logits
    return (logits.argmax(-1) == torch.arange(8) // 4).sum().item() / 8


@pytest.mark.parametrize(
    ("make", "oracle", "good"),
    [
        (tiny.language_model, perplexity, lambda score: score < 5),
        (tiny.text_classifier, text_accuracy, lambda score: score == 1),
        (tiny.image_classifier, image_accuracy, lambda score: score == 1),
    ],
)
@pytest.mark.sweep
def test_it_learns_the_labels_and_reports_the_saved_model(command, make, oracle, good):
    dense = make()
    write_recipe(steps=40, lr=0.03, distill=False, dropout=False)
    status, out, err = command(f"{FINETUNE} --out out")
    assert status == 0, err
    sparse, results = (
        sl.hf.from_pretrained("out"),
        json.loads(Path("out/finetune_results.json").read_text()),
    )
    assert {layer.sparsity for layer in sl.summary(sparse).layers.values()} == {0.75}
    for name, model in (("dense", dense), ("sparse", sparse)):
        assert [*results[name]["scores"].values()] == pytest.approx([oracle(model)], rel=1e-4)
        assert re.search(rf"parameters +\|.* {sum(p.numel() for p in model.parameters()):,}", out)
    assert good(oracle(sparse))
    assert results["sparse"]["bytes"] == Path("out/model.safetensors").stat().st_size
    assert re.search(r"Step 20 of 40: loss \S+, sparsity 75.0%, \w+ on ", err)
    assert "\r" not in err
    assert not Path("out/unfinished").exists()
    assert getattr(sparse.config, "use_cache", 0) == getattr(dense.config, "use_cache", 0)


@pytest.mark.slow
def test_by_default_it_follows_the_dense_model_and_not_the_labels(command):
    dense = tiny.text_classifier()
    write_recipe(steps=80, freeze="*.embeddings")
    assert command(f"{FINETUNE} --out out").status == 0
    table = Path("data/train.csv")
    table.write_text(table.read_text().replace("light", "dark"))
    assert command(f"{FINETUNE} --out relabelled").status == 0
    assert weights_of("relabelled") == weights_of("out")

    trained, one_shot = sl.hf.from_pretrained("out"), type(dense).from_pretrained("dense")
    sl.sparsify(one_shot, 0.75)
    batch = torch.tensor([tiny.ids_of(text)[:2] for text, _ in tiny.rows(21)])
    after, before = (sl.Distillation(model, dense)(batch) for model in (trained, one_shot))
    assert after < before / 2
    torch.testing.assert_close(*(m.distilbert.embeddings.state_dict() for m in (trained, dense)))


@pytest.mark.slow
def test_batch_norm_follows_the_data_unless_it_is_frozen(command):
    tiny.image_classifier()
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate(tiny.CLASSES)))
    transformers.ResNetForImageClassification(config).save_pretrained("dense")
    # Batches of 13 would leave one image alone.
    write_recipe({"types": "all"}, freeze="resnet.embedder", batch_size=13)
    assert command(f"{FINETUNE} --out out").status == 0
    state = sl.hf.from_pretrained("out").state_dict()
    counts = [int(count) for key, count in state.items() if key.endswith("num_batches_tracked")]
    assert any(key.endswith("convolution.values") for key in state)
    assert (counts[0], set(counts[1:])) == (0, {8})


def weights_of(folder):
    state = sl.hf.from_pretrained(folder).state_dict()
    return {key: tensor.numpy().tobytes() for key, tensor in state.items()}


@pytest.fixture
def interrupt(monkeypatch):
    """Press Ctrl-C while the given steps are taken."""
    steps, stock = [], Reporter.on_step_end

    def on_step_end(self, args, state, control, **kwargs):
        while state.global_step in steps:
            steps.remove(state.global_step)
            signal.raise_signal(signal.SIGINT)
        stock(self, args, state, control, **kwargs)

    monkeypatch.setattr(Reporter, "on_step_end", on_step_end)
    return steps.extend


@pytest.mark.parametrize(
    ("make", "rule", "train"),
    [
        (tiny.text_classifier, {"method": "sparsegpt"}, {"distill": {"dtype": "bfloat16"}}),
        (tiny.language_model, {"method": "admm", "reconstruct": {"epochs": 1}}, {}),
        (tiny.text_classifier, {"method": "movement"}, {}),
        (tiny.language_model, {"regrow": {"every": 2, "end": "90%"}}, {"distill": False}),
        (tiny.image_classifier, {"method": "random"}, {"accumulation": 3, "dropout": True}),
    ],
)
@pytest.mark.sweep
def test_an_interrupted_run_ends_like_a_whole_one(command, interrupt, make, rule, train):
    make()
    schedule = {"initial": 0.3, "end": "50%", "every": "25%"}
    write_recipe({**rule, "schedule": schedule}, steps=14, save_every=5, **train)
    assert command(f"{FINETUNE} --out whole").status == 0
    # Before and at a pruning step, at the end of an epoch, and twice, which does not save.
    interrupt([1, 4, 6, 12, 12, 14])
    for expected in ("Saved step 1.", "Saved step 4.", "Saved step 6.", "Step 11 of"):
        status, _, err = command(f"{FINETUNE} --out parts")
        assert (status, expected in err) == (130, True), err
    Path("parts/unfinished/checkpoint-13").mkdir()  # as if the power had failed
    status, _, err = command(f"{FINETUNE} --out parts")
    assert status == 0
    assert "checkpoint-10" in err
    assert weights_of("parts") == weights_of("whole")


def test_a_run_is_not_resumed_with_other_settings_or_data(command, interrupt):
    tiny.text_classifier()
    write_recipe()
    interrupt([3])
    assert command(f"{FINETUNE} --out out").status == 130
    write_recipe(lr=0.02, eval_every=3)
    Path("data/train.csv").write_text(Path("data/dev.csv").read_text())
    status, _, err = command(f"{FINETUNE} --out out")
    assert status == 1
    assert "the `lr` and the data changed since" in err
    write_recipe({"targets": "absent"})
    assert command(f"{FINETUNE} --out out --restart").status == 1
    assert Path("out/unfinished/checkpoint-3").exists()
    write_recipe()
    assert "Step 1 of 8" in command(f"{FINETUNE} --out out --restart").err


@pytest.mark.parametrize("changed", ["dense", "teacher"])
@pytest.mark.sweep
def test_a_run_is_not_resumed_with_other_weights(command, interrupt, changed):
    model = tiny.text_classifier()
    model.save_pretrained("teacher")
    write_recipe()
    interrupt([3])
    line = f"{FINETUNE} --teacher teacher --out out"
    assert command(line).status == 130
    model.classifier.bias.data[0] += 1
    model.save_pretrained(changed)
    status, _, err = command(line)
    assert status == 1
    assert f"the {changed.replace('dense', 'model')}'s contents changed" in err


@pytest.mark.slow
def test_a_run_that_began_under_version_1_asks_for_it(command, interrupt):
    tiny.text_classifier()
    write_recipe()
    unversioned = (recipe := Path("recipe.yaml")).read_text()
    recipe.write_text(f"version: 1\n{unversioned}")
    interrupt([3])
    assert command(f"{FINETUNE} --out out").status == 130
    saved = json.loads((file := Path("out/unfinished/checkpoint-3/run.json")).read_text())
    del saved["version"], saved["model's contents"]
    saved["`prune` rules"] = yaml.safe_load(unversioned)["prune"]
    file.write_text(json.dumps(saved))
    recipe.write_text(unversioned)
    assert "add `version: 1`" in command(f"{FINETUNE} --out out").err
    recipe.write_text(f"version: 1\n{unversioned}")
    assert "Step 8 of 8" in command(f"{FINETUNE} --out out").err


@pytest.mark.parametrize("room", [10_000, 30_000], ids=["weights", "optimizer"])
@pytest.mark.sweep
def test_a_full_disk_at_a_checkpoint(command, interrupt, room):
    tiny.text_classifier()
    write_recipe()
    interrupt([5])
    assert command(f"{FINETUNE} --out out").status == 130
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status, _, err = command(f"{FINETUNE} --out out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert re.match("error: cannot write a checkpoint .* disk is full", err.splitlines()[-1])
    assert os.listdir("out/unfinished") == ["checkpoint-5"]
    assert command(f"{FINETUNE} --out out").status == 0


@pytest.mark.slow
def test_the_same_command_ends_a_run_that_was_killed_in_its_last_save(command):
    tiny.text_classifier()
    write_recipe(steps=4)
    line, key = f"{FINETUNE} --out out", Path("out/model.safetensors")
    assert is_killed(lambda: command(line), after=0, when=lambda *paths: key in paths)
    assert Path("out/tokenizer.json").exists()
    status, _, err = command(line)
    assert (status, "Resuming" in err) == (0, True), err
    assert [path for path in Path("out").iterdir() if path.is_dir() or path.name[0] == "."] == []
    assert sl.summary(sl.hf.from_pretrained("out")).sparsity == 0.75


@pytest.mark.slow
def test_a_bfloat16_model_stays_one_and_its_size_is_true(command):
    model = tiny.text_classifier().bfloat16()
    model.save_pretrained("dense")
    write_recipe(steps=4)
    for options, dtype in (("", torch.bfloat16), ("--dtype float32", torch.float32)):
        assert command(f"{FINETUNE} --out out {options}").status == 0
        assert {p.dtype for p in sl.hf.from_pretrained("out").parameters()} == {dtype}
        results = json.loads(Path("out/finetune_results.json").read_text())
        stored = load_file("dense/model.safetensors").values()
        assert results["dense"]["bytes"] == sum(tensor.nbytes for tensor in stored)
        assert results["sparse"]["bytes"] == Path("out/model.safetensors").stat().st_size


@pytest.mark.slow
def test_every_text_of_a_folder_is_trained_on_unless_it_is_scored(command):
    tiny.language_model()
    Path("docs/more").mkdir(parents=True)
    for number, name in enumerate(["faq.txt", "staff_training.txt", "more/a.md", "own.txt"]):
        Path("docs", name).write_text("w1 " * 16 * 2**number)
    write_recipe(steps=4)
    status, _, err = command(f"{FINETUNE} --data docs --eval docs/own.txt --out out")
    assert (status, "Found 7 windows to train on" in err) == (0, True), err


@pytest.mark.slow
def test_a_classifier_reads_texts_up_to_its_own_limit(command):
    tiny.text_classifier()
    Path("data/dev.csv").write_text(f"text,label\n{'w1 ' * 512},0\n{'w1 ' * 513},0")
    write_recipe(steps=4)
    assert "1 of 2 texts are cut to 512 tokens" in command(f"{FINETUNE} --out out").err


@pytest.mark.slow
def test_held_out_rows_epochs_a_teacher_and_a_dtype(command):
    tiny.text_classifier()
    tiny.recipes_without_data()
    assert command("prune dense --recipe 50.yaml --out half").status == 0
    write_recipe(steps=..., epochs=1.5, held_out="20%", batch_size=..., batch_tokens=1)
    options = "--data data/train.csv --eval data/dev.csv --teacher dense --dtype bfloat16"
    status, out, err = command(f"finetune half --recipe recipe.yaml {options} --out out")
    assert status == 0, err
    assert "Step 48 of 48" in err
    assert re.search(r"before \| +before in int8 \| +after", out)
    assert "on held-out data (8 texts)" in out
    assert "on dev.csv (21 texts)" in out
    assert sl.hf.from_pretrained("out").dtype == torch.bfloat16
    assert command("prune dense --recipe 50.yaml --out out").status == 0
    assert not Path("out/finetune_results.json").exists()


@pytest.mark.parametrize(
    ("rule", "train", "options", "message"),
    [
        ({}, {"epoch": 2}, "", "yaml:9: train.epoch: unknown key 'epoch'. Did you mean 'epochs'?"),
        ({}, {"learning_rate": 1}, "", "Did you mean 'lr'?"),
        ({}, {"epochs": 2}, "", "`steps` is given too"),
        ({}, {"lr": "0,01"}, "", "train.lr: expected a number above 0"),
        ({}, {"temperature": 2}, "", "belongs under `distill:`"),
        ({}, {"distill": {"blocks": "layer.9"}}, "", "matches no module of the teacher"),
        ({}, {"freeze": "distilbert.embedings"}, "", "Did you mean 'distilbert.embeddings'?"),
        ({}, {"freeze": "*"}, "", "nothing to train"),
        ({}, {"trainer": {"optimm": "sgd"}}, "", "Did you mean 'optim'?"),
        ({}, {"trainer": {"optim": "sdg"}}, "", "sdg is not a valid"),
        ({}, {"trainer": {"bf16": "flase"}}, "", "expected a value like False"),
        ({}, {"trainer": {"max_steps": 3}}, "", "write `steps` directly under"),
        ({}, {"trainer": {"save_only_model": True}}, "", "cannot be set"),
        ({}, {"label_column": "stars"}, "", "train.csv:1: expected a column named 'stars'"),
        ({}, {"labels": ["dark", "bright"]}, "", "unknown label 'light'. Did you mean 'bright'?"),
        ({}, {"labels": ["dark"]}, "", "the model's 2 classes"),
        ({}, {"labels": [False, True]}, "", "in quotes"),
        ({}, {"held_out": 40}, "", "leaves none to train on"),
        ({}, {"distill": False}, "--teacher dense", "Remove one"),
        ({}, {}, "--eval absent.csv", "no such file"),
        ({}, {}, "--eval recipe.yaml", "expected a table"),
        ({}, {}, "--data dense --out dense/out", "could be taken for data"),
        ({}, {}, "--out dense", "would overwrite the model"),
        ({"schedule": {"end": 9}}, {}, "", "ends at step 9, but training at step 8"),
        ({"targets": "ffn"}, {}, "", "matches no module"),
    ],
)
def test_mistakes_are_named_before_training(command, rule, train, options, message):
    tiny.text_classifier()
    write_recipe(rule, **train)
    status, _, err = command(f"{FINETUNE} --out out {options}")
    assert status == 1
    assert message in err.splitlines()[-1]
    assert "Step" not in err
    assert not Path("out").exists()


def test_a_quantised_model_is_refused_at_once(command):
    tiny.text_classifier()
    write_recipe()
    model = transformers.AutoModelForSequenceClassification.from_pretrained("dense")
    sl.hf.save_pretrained(sl.quantize(model, dense=True), "dense")
    status, _, err = command(f"{FINETUNE} --out out")
    assert status == 1
    assert "is quantised" in err.splitlines()[-1]
    assert "Reading" not in err


def test_mistakes_in_a_folder_of_images(command):
    tiny.image_classifier()
    write_recipe()
    Path("data/val/dark").rename("data/val/drak")
    assert "val/drak: unknown label 'drak'. Did you mean" in command(f"{FINETUNE} --out out").err
    (image := Path("data/train/dark/3.png")).write_bytes(image.read_bytes()[:200])
    assert f"cannot read the image {image}" in command(f"{FINETUNE} --out out").err
    write_recipe(distill=False)
    assert "a folder of images for each class" in command(f"{FINETUNE}/val/light --out out").err


def test_a_loss_that_diverges_ends_the_run(command):
    tiny.language_model()
    write_recipe({"schedule": None}, lr=1e30)
    status, _, err = command(f"{FINETUNE} --out out")
    assert status == 1
    assert "Lower `train: lr`" in err
    assert not Path("out/model.safetensors").exists()


@pytest.mark.slow
def test_the_sst2_example_with_its_recipe(command, monkeypatch):
    tiny.text_classifier()
    sentences = [(f"w0 {text} w0", label) for text, label in tiny.rows(60)]
    parts = [(" ".join(text.split()[1:3]), label) for text, label in sentences]
    lines = [f"{text} \t{label}\n" for text, label in [("sentence", "label"), *parts, *sentences]]
    Path("all.tsv").write_text("".join(lines))
    monkeypatch.setattr("sys.argv", ["example", "all.tsv", "sst2"])
    runpy.run_path(str(ROOT / "examples/distilbert_sst2.py"), run_name="__main__")
    train, held_out = (
        {line.partition("\t")[0] for line in Path(file).read_text().splitlines()[1:]}
        for file in ("sst2/train.tsv", "sst2/held_out.tsv")
    )
    assert held_out
    barred = " | ".join(["", *held_out, ""])
    assert train == {text for text, _ in parts + sentences if f" {text} " not in barred}

    recipe = sl.Recipe.load(ROOT / "configs/distilbert_sst2.yaml").to_dict()
    recipe["train"].update(steps=4)
    recipe["prune"][0]["schedule"].update(end=2)
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert command(f"{FINETUNE} --data sst2/train.tsv --out out").status == 0
    report = sl.summary(sl.hf.from_pretrained("out"))
    assert (len(report.layers), round(report.sparsity, 2)) == (12, 0.9)


@pytest.mark.slow
def test_two_processes_take_the_steps_of_one_that_accumulates(command):
    tiny.text_classifier()
    # Adam would blow up the rounding in gradients that should be zero.
    write_recipe(accumulation=2, trainer={"optim": "sgd"})
    assert command(f"{FINETUNE} --out one").status == 0
    write_recipe(trainer={"optim": "sgd"})
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    line = f"{torchrun} -m sparselayers {FINETUNE} --out two --cpu"
    result = subprocess.run(
        [sys.executable, *line.split()],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("time per batch") == result.stderr.count("Step 8 of 8") == 1
    torch.testing.assert_close(*(sl.hf.from_pretrained(out).state_dict() for out in ("one", "two")))


@pytest.mark.slow
def test_the_figures_of_a_quantised_model_are_its_own(command):
    tiny.language_model()
    write_recipe(distill=False)
    status, _, err = command(f"{FINETUNE} --out out --quantize-dense")
    assert status == 0, err
    model, results = sl.hf.from_pretrained("out"), Path("out/finetune_results.json").read_text()
    dense, sparse = (json.loads(results)[side] for side in ("dense", "sparse"))
    assert type(model.lm_head).__name__ == "Int8Linear"
    assert [*sparse["scores"].values()] == pytest.approx([perplexity(model)], rel=1e-2)
    assert dense["parameters"] - sparse["parameters"] == 0.75 * sl.summary(model).numel


@pytest.mark.parametrize(("option", "expected"), [("", "cuda:0"), ("--quantize", "cpu")])
def test_int8_is_scored_on_the_cpu_after_training_on_a_gpu(command, monkeypatch, option, expected):
    tiny.language_model()
    write_recipe()
    on_a_gpu, devices = SimpleNamespace(should_save=True, device="cuda:0"), []
    monkeypatch.setattr(session.trainer, "make_arguments", lambda *_, **__: on_a_gpu)
    monkeypatch.setattr(session, "_train_and_save", lambda *_: ({}, []))
    monkeypatch.setattr(session.results, "compare_saved", lambda *given: devices.append(given[-1]))
    assert command(f"{FINETUNE} --out out {option}").status == 0
    assert devices == [expected]
