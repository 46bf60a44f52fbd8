"""Pick the rows of SST-2 that teach the most, for `sparselayers finetune`.

    python examples/distilbert_sst2.py SST-2/train.tsv sst2

Most rows of SST-2's training set (Socher et al. 2013) are parts of other rows. Whole sentences
teach the most per token, so train.tsv gets them all, with a sample of the parts. held_out.tsv gets
sentences by which to judge settings, and no part of these is trained on. The recipe is
configs/distilbert_sst2.yaml, and docs/finetuning.md has the command.
"""

from __future__ import annotations

import argparse
import itertools
import random
from pathlib import Path

from sparselayers.cli.console import CommandError
from sparselayers.cli.data.tables import Columns, read_table

HELD_OUT, PHRASES = 400, 8000
Row = tuple[str, str]


def spans(text: str) -> set[str]:
    words = text.split()
    return {" ".join(words[a:b]) for a, b in itertools.combinations(range(len(words) + 1), 2)}


def split_rows(rows: list[Row], chance: random.Random) -> tuple[list[Row], list[Row]]:
    """Rows to train on, and sentences to hold out."""
    sentences, phrases, covered = [], [], set[str]()
    for row in sorted(rows, key=lambda row: -len(row[0])):
        if row[0] in covered:
            phrases.append(row)
        else:
            sentences.append(row)
            covered |= spans(row[0])
    longer_half = sentences[: len(sentences) // 2]
    held_out = chance.sample(longer_half, min(HELD_OUT, len(longer_half)))
    barred = set[str]().union(*(spans(text) for text, _ in held_out))
    sentences = [row for row in sentences if row[0] not in barred]
    phrases = [row for row in phrases if row[0] not in barred]
    return sentences + chance.sample(phrases, min(PHRASES, len(phrases))), held_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path, help="SST-2's train.tsv, as GLUE distributes it")
    parser.add_argument("out", type=Path, help="a folder for train.tsv and held_out.tsv")
    arguments = parser.parse_args()
    if (arguments.out / "train.tsv").resolve() == arguments.source.resolve():
        parser.error(f"{arguments.source} would be overwritten. Give another folder.")
    columns = [Columns([["sentence"]]), Columns([["label"]])]
    try:
        table = list(read_table(arguments.source, columns))
    except (CommandError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    rows = [(" ".join(text.split()), label) for _, (text, label) in table]
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, part in zip(("train", "held_out"), split_rows(rows, random.Random(0)), strict=True):
        lines = [f"{text}\t{label}\n" for text, label in [("sentence", "label"), *part]]
        (arguments.out / f"{name}.tsv").write_text("".join(lines), encoding="utf-8")
        print(f"{arguments.out / name}.tsv: {len(part):,} rows")


if __name__ == "__main__":
    main()
