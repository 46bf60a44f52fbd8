import json
import re
import resource
from pathlib import Path

import pytest
import torch
import transformers
from cli import tiny
from killing import is_killed
from safetensors.torch import save_model
from tokenizers import Tokenizer, models, pre_tokenizers

import sparselayers as sl

WORDS = [f"w{number}" for number in range(20)]
IDS = torch.randint(20, (100,), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def dense(command):
    """A tiny GPT-2 with a tokenizer in the folder `dense`, a recipe and calibration text."""
    config = transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, n_positions=16, vocab_size=20)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained("dense")
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("dense")
    Path("text.txt").write_text(" ".join(WORDS[number] for number in IDS), encoding="utf-8-sig")
    Path("wanda.yaml").write_text("{sparsity: 0.5, method: wanda}")
    tiny.recipes_without_data()
    Path("1of8.yaml").write_text("{structure: 1:8, method: magnitude}")
    return model


def assert_saved(folder, expected):
    actual = sl.hf.from_pretrained(folder).state_dict()
    torch.testing.assert_close(actual, expected.state_dict(), rtol=0, atol=0)


def test_pruning_once_and_again(command, dense):
    status, out, _ = command("prune dense --recipe 50.yaml --out half")
    assert status == 0
    assert "transformer.h.0.mlp.c_fc" in out
    assert re.search(r"Left dense: .*(lm_head|wte).*(tied|shared)", out), out
    sl.sparsify(dense, 0.5)
    assert_saved("half", dense)
    assert transformers.AutoTokenizer.from_pretrained("half")("w3 w7").input_ids == [3, 7]
    assert command("prune half --recipe 75.yaml --out deep/er").status == 0
    sl.sparsify(dense, 0.75)
    assert_saved("deep/er", dense)
    assert command("prune half --recipe 1of8.yaml --out deep/er").status == 0  # replaces it
    sl.sparsify(half := sl.hf.from_pretrained("half"), {"structure": "1:8"})
    assert_saved("deep/er", half)


def contents(folder):
    """The bytes of each file below `folder`, and None for each subfolder."""
    paths = Path(folder).rglob("*")
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


@pytest.fixture
def chat(command, dense):
    """The folder `out`, holding a pruned model whose tokenizer has chat templates."""
    dense.save_pretrained("chat")
    tokenizer = transformers.AutoTokenizer.from_pretrained("dense")
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained("chat")
    assert command("prune chat --recipe 75.yaml --out out").status == 0
    assert "additional_chat_templates/tool_use.jinja" in contents("out")


def test_a_disk_that_fills_at_the_tokenizer(command, chat):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(50_000)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("dense")
    before, limits = contents("out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))  # room for all other files
    try:
        status, _, err = command("prune dense --recipe 50.yaml --out out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert err.splitlines()[-1].startswith("error: cannot write the tokenizer")
    assert contents("out") == before


@pytest.mark.parametrize("after", [0, 3, 7, 11])
@pytest.mark.slow
def test_the_same_command_ends_a_save_that_was_killed(command, dense, chat, after):
    assert command("prune dense --recipe 50.yaml --out whole").status == 0
    line = "prune dense --recipe 50.yaml --out out"
    assert is_killed(lambda: command(line), after=after, when=lambda *paths: len(paths) == 2)
    status, _, err = command(line)
    assert status == 0, err
    assert contents("out").keys() == contents("whole").keys()
    assert_saved("out", sl.hf.from_pretrained("whole"))


def test_only_the_new_models_files_and_the_users_remain(command, chat):
    own = ["notes.md", "vocab.txt", "checkpoint-5/tokenizer.json", "my_tokenizer/tokenizer.json"]
    stale = ["chat_template.json", "special_tokens_map.json", "preprocessor_config.json"]
    stale += ["tokenizer.model", "model-00001-of-00002.safetensors"]
    for folder, names in (("out", own + stale), ("fresh", own)):
        for name in names:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text("{}")
        assert command(f"prune dense --recipe 50.yaml --out {folder}").status == 0
    assert contents("out").keys() == contents("fresh").keys() >= set(own)
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template is None


def test_a_model_without_tokenizer_or_generation_replaces_a_processor(command, dense, chat):
    Path("out/processor_config.json").write_text('{"processor_class": "InstructBlipProcessor"}')
    transformers.BertTokenizer().save_pretrained("out/qformer_tokenizer")
    Path("out/qformer_tokenizer/vocab.txt").write_text("[UNK]")
    dense.transformer.save_pretrained("bare")
    assert command("prune bare --recipe 50.yaml --out out").status == 0
    assert contents("out").keys() == {"config.json", "model.safetensors"}


def test_files_behind_a_link_are_neither_removed_nor_overwritten(command, chat):
    Path("out/additional_chat_templates").rename("templates")
    Path("out/additional_chat_templates").symlink_to("../templates")
    assert "would overwrite out/additional" in command("prune chat --recipe 50.yaml --out out").err
    assert command("prune dense --recipe 50.yaml --out out").status == 0
    assert contents("templates") == {"tool_use.jinja": b"{{ tools }}"}


def test_calibration_takes_the_first_windows_up_to_the_models_limit(command, dense):
    line = "prune dense --recipe wanda.yaml --out out --calibration text.txt --windows 3"
    assert command(line).status == 0
    sl.sparsify(dense, "wanda.yaml", calibration=IDS[:48].view(3, 1, 16).unbind())
    assert_saved("out", dense)


def test_calibration_on_images_with_progress_in_a_log(command):
    model = tiny.image_classifier()
    Path("wanda.yaml").write_text("{sparsity: 0.5, method: wanda}")
    status, _, err = command("prune dense --recipe wanda.yaml --out out --calibration data/val")
    assert status == 0, err
    pixels = torch.from_numpy(tiny.pixels_of(Path("data/val").glob("*/*")))
    sl.sparsify(model, "wanda.yaml", calibration=[pixels])
    assert_saved("out", model)
    assert Path("out/preprocessor_config.json").exists()
    line = "prune dense --recipe wanda.yaml --out out --calibration"
    assert "Reading batches of images: 2 of 2 in 0:" in command(f"{line} data --images 9").err
    assert "Give a folder of images" in command(f"{line} wanda.yaml").err


@pytest.mark.slow
def test_a_sparse_state_dict_beside_the_dense_models_config(command, dense):
    sl.sparsify(dense, 0.75)
    save_model(dense, "dense/model.safetensors")
    status, _, err = command("prune dense --recipe 90.yaml --out out")
    assert status == 0, err
    sl.sparsify(dense, 0.9)
    assert_saved("out", dense)


def test_dtype(command, dense):
    assert command("prune dense --recipe 50.yaml --out half --dtype bfloat16").status == 0
    sl.sparsify(dense.bfloat16(), 0.5)
    assert_saved("half", dense)
    assert command("prune half --recipe 50.yaml --out full --dtype float32").status == 0
    assert_saved("full", dense.float())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dense --recipe 90", "Write 0.9"),
        ("dense --recipe 0,5", "Write 0.5"),
        ("dense --recipe wanda.yaml --calibration ~absent/text.txt", "no such file"),
        ("dense --recipe absent.yaml", "No such file"),
        ("dense --recipe train.yaml", "no `prune:` section"),
        ("dense --recipe typo.yaml", "typo.yaml:1: target 'c_fc' matches no module"),
        ("dense --recipe tied.yaml", "no layer could be pruned"),
        ("dense --recipe wanda.yaml", "Add --calibration"),
        ("dense --recipe 0.5", "`method: magnitude` needs none"),
        ("spoilt --recipe 50.yaml", "cannot load the tokenizer or processor of spoilt"),
        ("dense --recipe wanda.yaml --calibration absent.txt", "no such file"),
        ("dense --recipe wanda.yaml --calibration empty.txt", "is empty"),
        ("dense --recipe wanda.yaml --calibration dense/model.safetensors", "not UTF-8"),
        ("bare --recipe wanda.yaml --calibration text.txt", "needs the model's tokenizer"),
        ("dense --recipe 50.yaml --out ./dense/", "would overwrite the model"),
        ("dense --recipe 50.yaml --out bare", "would overwrite bare/config.json"),
        ("dense --recipe 50.yaml --out .", "would overwrite chat_template.jinja"),
        ("dense --recipe 50.yaml --out text.txt/out", "text.txt is a file"),
        ("dense --recipe 50.yaml --device abacus", "cannot use --device"),
        ("./absent --recipe 50.yaml", "a folder with a config.json"),
        ("cut --recipe 50.yaml", "cannot load cut"),
        ("headless --recipe 50.yaml", "no weights for score.weight"),
    ],
)
def test_mistakes_give_one_message_and_no_output(command, dense, line, message):
    recipes = {
        "train.yaml": "train: {epochs: 1}",
        "typo.yaml": "{targets: c_fc, sparsity: 0.5, method: magnitude}",
        "tied.yaml": "{targets: lm_head, sparsity: 0.5, method: magnitude}",
        "empty.txt": "\n",
        "chat_template.jinja": "{{ messages }}",
    }
    for name, text in recipes.items():
        Path(name).write_text(text)
    for folder in ("bare", "cut", "headless", "spoilt"):
        dense.save_pretrained(folder)
    Path("spoilt/tokenizer.json").write_text("{")
    Path("cut/model.safetensors").write_bytes(b"\1")
    dense.config.architectures = ["GPT2ForSequenceClassification"]
    dense.config.save_pretrained("headless")
    status, _, err = command(f"prune --out out {line}")
    assert status == 1
    assert err.splitlines()[-1].startswith("error: ")
    assert message in err.splitlines()[-1]
    assert not Path("out").exists()


@pytest.mark.slow
def test_quantising_and_the_format(command, dense):
    line = "prune dense --recipe 25.yaml --out out"
    assert "larger than the dense one" in command(f"{line} --format 1").err
    assert "format 1," in command("inspect out").out
    status, out, err = command(f"{line} --quantize")
    assert (status, "Int8Linear" in out, "larger" in err) == (0, True, False)
    with pytest.warns(match="larger"):
        sl.sparsify(dense, 0.25)
    assert_saved("out", sl.quantize(dense))
    assert command(f"{line} --quantize-dense").status == 0
    assert_saved("out", sl.quantize(dense, dense=True))
    facts = json.loads(command("inspect out --json --plot").out)
    assert (facts["format_version"], facts["sparsity"]) == (2, 0.25)
    head = {"type": "Int8Linear", "shape": [20, 8], "dtype": "int8", "nnz": 160, "sparsity": 0}
    assert facts["layers"]["lm_head"] == head
    for line, message in (
        ("prune nowhere --recipe 50.yaml --out x --quantize --format 1", "format 1 cannot hold"),
        ("prune out --recipe 90.yaml --out x", "quantised layer cannot be pruned"),
    ):
        status, _, err = command(line)
        assert (status, message in err, Path("x").exists()) == (1, True, False)
