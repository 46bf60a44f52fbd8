"""Find the files of a data set, and tell its splits by their names."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from sparselayers.cli.console import CommandError, say
from sparselayers.core.errors import warn

_SYSTEM_FILE = re.compile(r"(?is)\..*|~\$.*|.*~|__macosx|thumbs\.db|desktop\.ini")  # or an editor's
# The test set comes last: it may be published without its labels.
_SPLITS = {
    "train": "train(ing)?",
    "validation": "val(id|idation)?",
    "dev": "dev(elopment)?",
    "eval": "eval(uation)?|h[eo]ld ?out",
    "test": "test(ing)?",
}
_SPLIT_WORDS = {
    split: re.compile(rf"\b({word}) ?(set|data|dataset|split)?\b")
    for split, word in _SPLITS.items()
}


def by_name(paths: Iterable[Path]) -> list[Path]:
    """Sort paths alike on every system. On Windows they would compare without case."""
    return sorted(paths, key=lambda path: path.parts)


def entries_of(folder: Path) -> list[Path]:
    return by_name(entry for entry in folder.iterdir() if not _SYSTEM_FILE.fullmatch(entry.name))


def subfolders_of(path: Path) -> list[Path]:
    return [entry for entry in entries_of(path) if entry.is_dir()] if path.is_dir() else []


def find_files(path: Path, suffixes: Collection[str]) -> list[Path]:
    """The file itself, or the files of these types in a folder and below it."""
    if not path.is_dir():
        return [path]
    files, pending = list[Path](), [path]
    while pending:
        for entry in entries_of(pending.pop()):
            (pending if entry.is_dir() else files).append(entry)
    found = by_name(file for file in files if file.suffix.lower() in suffixes)
    if not found:
        raise CommandError(f"expected {', '.join(sorted(suffixes))} files in {path}, got none.")
    if others := by_name(set(files) - set(found)):
        warn(
            f"{path}: left out {len(others)} of {len(files)} files, whose types are not read, "
            f"such as {others[0].name}."
        )
    return found


def splits_named_by(path: Path) -> tuple[list[str], list[str]]:
    """The splits in the first part of a path that names any, and that part's other words."""
    for name in (*path.parent.parts, path.stem):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
        words = re.sub(r"[\W\d_]+", " ", spaced).casefold()
        if splits := [split for split, word in _SPLIT_WORDS.items() if word.search(words)]:
            return splits, _SPLIT_WORDS[splits[0]].sub("", words).split()
    return [], []


def split_by_name(paths: Sequence[Path], folder: Path) -> tuple[list[Path], list[Path]]:
    """Of the files or subfolders of `folder`: those to train on, and any to score on."""
    if not folder.is_dir():
        return list(paths), []
    names = {path: splits_named_by(path.relative_to(folder)) for path in paths}
    training, *others = ([path for path in paths if split in names[path][0]] for split in _SPLITS)
    scoring = next(filter(None, others), [])
    if not scoring:  # staff_training.txt is then a text like any other
        return list(paths), []
    unnamed = [path for path in paths if not names[path][0]]
    # wiki.train.txt and wiki.test.txt are a pair, unlike staff_training.txt and eye_test.txt.
    is_pair = bool(training) and names[training[0]][1] in ([], names[scoring[0]][1])
    if not training or (unnamed and not is_pair) or any(len(names[p][0]) > 1 for p in training):
        raise CommandError(
            f"cannot tell from the names in {folder} whether {scoring[0].relative_to(folder)} is "
            "for training or for scoring. Give a file, or sort them into subfolders called `train` "
            "and, for scoring, `validation`."
        )
    if unnamed:
        say(f"Left out {len(unnamed)} not named as a split, such as {unnamed[0]}")
    return training, scoring
