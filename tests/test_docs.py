"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path
from unittest import mock

import howto_inputs
import huggingface_hub
import pytest
import torch

import sparselayers as sl
from sparselayers import cli
from sparselayers.pruning.methods import METHODS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
HOWTOS = [page for page in PAGES if page.parent.name == "howto"]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.S | re.M)


def text_of(page):
    return page.read_text(encoding="utf-8")


def follow(page):
    """Run a page's Python. In a how-to, also save its named files and run its commands."""
    text, namespace = text_of(page), {"__name__": "__main__"}
    is_howto = page in HOWTOS
    if is_howto:
        howto_inputs.write_those_named_in(text)
    for block in BLOCK.finditer(text):
        language, body = block.groups()
        if language == "python":
            # Padded so that a traceback gives the page's own line.
            padding = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(padding + body, page, "exec"), namespace)
        elif is_howto and (name := re.match(r"# (\S+\.yaml)\n", body)):
            Path(name[1]).write_text(body, encoding="utf-8")
        elif is_howto and language == "sh":
            for line in re.findall(r"^sparselayers (.*)", body.replace("\\\n", ""), re.M):
                assert cli.main(shlex.split(line, comments=True)) == 0
    return namespace


def check_vision(loaded, model, held_out, **_):
    assert sl.summary(loaded).sparsity == pytest.approx(0.7, abs=0.001)
    assert any(isinstance(each, sl.SparseConv2d) for each in loaded.modules())
    assert torch.equal(loaded(held_out).logits, model(held_out).logits)


def check_int8(model, sparsity):
    layers = [layer for layer in sl.summary(model).layers.values() if layer.sparsity]
    assert {(round(layer.sparsity, 2), layer.is_quantized) for layer in layers} == {
        (sparsity, True)
    }


def check_sparse_training(model, loaded, decayed, accuracy, x, **_):
    assert list(map(id, decayed)) == list(
        map(id, [model[0].values, model[2].values, model[4].weight])
    )
    assert accuracy > 0.95
    assert torch.equal(loaded(x), model(x))


def check_new_method(model, fit, **_):
    assert sl.summary(model).sparsity == pytest.approx(0.9, abs=0.001)
    assert fit(model, steps=0) > 0.9


def check_training_loops(ticket, initial, restored, module, prepared, **_):
    for each in (ticket, restored, prepared):
        assert sl.summary(each).sparsity == pytest.approx(0.9, abs=0.001)
    kept = ticket[0].to_dense()
    assert torch.equal(kept, initial["0.weight"] * (kept != 0))
    assert torch.equal(restored.net[0].values, module.net[0].values)


def check_lora(model, merged, windows, **_):
    base, ids = sl.hf.from_pretrained("pruned"), windows[0]
    assert sl.summary(merged).sparsity == sl.summary(base).sparsity == 0.5
    assert torch.equal(merged(ids).logits, model.eval()(ids).logits)
    assert merged(ids, labels=ids).loss < base(ids, labels=ids).loss


def check_deployed(model, x, output, loaded, **_):
    torch.testing.assert_close(torch.from_numpy(output), model(x))
    assert Path("model.onnx").stat().st_size < 0.35 * 4 * (256 * 512 + 512 * 10)
    check_int8(loaded, 0.9)


def check_built_models(accuracy, model, loss, y, **_):
    assert accuracy > 0.9
    assert torch.equal(model[0].to_dense() != 0, torch.eye(20, dtype=torch.bool).repeat(1, 10))
    assert loss < 0.05 * y.var()


def check_embedder(model, texts, vectors, **_):
    dense = type(model)("sentence-transformers/all-MiniLM-L6-v2")
    sizes = howto_inputs.counted_time([dense[0].model, model[0].model])
    assert sizes[0] > 2.3 * sizes[1]
    pair = torch.from_numpy(vectors[0]), dense.encode(texts, convert_to_tensor=True)
    assert torch.cosine_similarity(*pair).min() > 0.95


# What a reader of each page must end up with, from the page's own variables.
OUTCOMES = {
    "vision.md": check_vision,
    "language-model.md": lambda loaded, **_: check_int8(loaded, 0.5),
    "encoder.md": lambda classify, **_: check_int8(classify.model, 0.8),
    "sparse-training.md": check_sparse_training,
    "build-a-model.md": check_built_models,
    "embedder.md": check_embedder,
    "lora.md": check_lora,
    "deploy.md": check_deployed,
    "add-a-method.md": check_new_method,
    "training-loops.md": check_training_loops,
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.slow if page in HOWTOS else ())
        for page in PAGES
        if "```python" in text_of(page)
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        "sparselayers.cli.training.search.seconds_per_batch", howto_inputs.counted_time
    )
    with mock.patch.dict(METHODS):  # a page registers a method
        variables = follow(page)
    if page.name in OUTCOMES:
        OUTCOMES[page.name](**variables)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.M)
            slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES[1:]]
    assert [path for path in paths if f"({path})" not in text_of(PAGES[0])] == []


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(map(text_of, PAGES))))
    assert set(sl.__all__ + sl.functional.__all__) <= words


def test_the_pages_that_the_code_names_exist():
    folders = ("sparselayers", "benchmarks", "configs", "examples", "scripts")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    code = " ".join(text_of(file) for file in files if file.suffix in (".py", ".yaml"))
    names = set(re.findall(r"\bdocs/[\w/-]+\.md", code))
    assert names
    assert [name for name in names if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", HOWTOS, ids=lambda page: page.name)
def test_a_howto_needs_no_file_of_the_checkout(page):
    code = " ".join(body for _, body in BLOCK.findall(text_of(page)))
    assert re.findall(r"\b(?:examples|configs|benchmarks|scripts|tests)/\S*", code) == []
