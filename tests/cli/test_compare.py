"""The fidelity that `prune` and `compare` print is the one measured by hand."""

import re
from pathlib import Path

import pytest
import torch
from cli import tiny
from rich import filesize

import sparselayers as sl


def equal_answers(dense, folder, inputs):
    other = sl.hf.from_pretrained(folder)
    answers = ([m(x).logits.argmax(-1).view(-1) for x in inputs] for m in (dense, other))
    return torch.eq(*map(torch.cat, answers)).double()


@pytest.mark.parametrize(("name", "options"), [("a.tsv", ""), ("a.txt", "--quantize-dense")])
@pytest.mark.slow
def test_a_text_classifier(command, name, options):
    dense, texts = tiny.text_classifier(), [*dict.fromkeys(text for text, _ in tiny.rows(300))]
    lines = texts if name == "a.txt" else ["sentence\tlabel", *(f"{text}\t1" for text in texts)]
    Path(name).write_text("\n".join(lines + lines[1:9]))
    status, pruned, err = command(f"prune dense --recipe 0.8 --calibration {name} {options}")
    assert status == 0, err
    assert f"Took {len(texts) - len(texts) // 10} texts to calibrate on" in err
    folder = "dense-sparse-0.8" + "-int8" * bool(options)
    hits = equal_answers(dense, folder, [torch.tensor([tiny.ids_of(text)]) for text in texts])
    assert hits.mean() < 1
    compared = command(f"compare dense {folder} --data {name}").out
    for out, own in ((pruned, tiny.held_out(hits)), (compared, hits)):
        assert tiny.fidelity_in(out) == (pytest.approx(own.mean().item(), abs=1e-3), len(own))
    size = filesize.decimal(Path(folder, "model.safetensors").stat().st_size)
    assert re.search(rf"size .*\| +{size} \|", compared)


@pytest.mark.slow
def test_a_language_model(command):
    dense, ids = tiny.language_model(), torch.randint(20, (25, 1, 16))
    Path("a.txt").write_text(" ".join(tiny.WORDS[number] for number in ids.view(-1)))
    pruned = command("prune dense --recipe 0.5 --calibration a.txt --out out").out
    compared = command("compare dense out --data a.txt --samples 5").out
    for out, own in ((pruned, ids[23:]), (compared, ids[:5])):
        expected = equal_answers(dense, "out", own).mean()
        assert tiny.fidelity_in(out) == (pytest.approx(expected.item(), abs=1e-3), len(own))
    # What was held out has no part in the result.
    Path("a.txt").write_text(" ".join(tiny.WORDS[n] for n in [*ids[:23].view(-1), *[1] * 32]))
    assert command("prune dense --recipe 0.5 --calibration a.txt --out again").status == 0
    states = (sl.hf.from_pretrained(out).state_dict() for out in ("out", "again"))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_an_image_classifier(command):
    dense = tiny.image_classifier()
    pruned = command("prune dense --recipe 0.9 --calibration data --out out").out
    pixels = torch.from_numpy(tiny.pixels_of(sorted(Path("data").rglob("*.png"))))
    hits = equal_answers(dense, "out", [pixels])
    compared = command("compare dense out --data data").out
    for out, own in ((pruned, tiny.held_out(hits)), (compared, hits)):
        assert tiny.fidelity_in(out) == (pytest.approx(own.mean().item(), abs=1e-3), len(own))


def test_mistakes(command):
    model = tiny.text_classifier()
    model.config.id2label = dict(enumerate(reversed(tiny.CLASSES)))
    model.save_pretrained("other")
    Path("a.csv").write_text("id,body\n1,w1 w2")
    for line, message in (
        ("dense dense --data absent.csv", "no such file"),
        ("dense dense --data a.csv", "give its name with --text-column"),
        ("dense other --data data", "classes in another order"),
    ):
        status, _, err = command(f"compare {line}")
        assert (status, message in err.splitlines()[-1]) == (1, True), err
    assert tiny.fidelity_in(command("compare dense dense --data data").out)[0] == 1
    assert command("compare dense dense --data a.csv --text-column body").status == 0
