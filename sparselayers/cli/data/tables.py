"""Read text files, and tables in CSV, TSV, JSON or Parquet, as people save them."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparselayers.cli.console import CommandError, failing_with
from sparselayers.recipe.values import show

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # rows; a title or notes may stand above it
_TEXT_NAMES = (
    *("text", "question sentence", "sentence", "review", "content", "sentence1 sentence2"),
    *("text1 text2", "text_a text_b", "question1 question2", "premise hypothesis"),
    *("question answer", "query passage", "anchor positive", "question context"),
    *("source target", "input output", "article summary", "document summary"),
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_Rows = Iterator[tuple[str, list[Any]]]


@dataclass(frozen=True)
class Columns:
    """One column or a pair that is needed. The first of `choices` that a table has is taken."""

    choices: Sequence[Sequence[str]]
    option: str = ""  # how to name others


def text_columns(names: Sequence[str], option: str, *, pairs: bool = False) -> Columns:
    """The columns of these names, or else of the usual ones."""
    usual = [choice.split() for choice in _TEXT_NAMES if " " in choice or not pairs]
    return Columns([names] if names else usual, option)


def has_column(path: Path, columns: Columns) -> bool:
    """Whether it is a table with anything in that column."""
    with contextlib.suppress(CommandError):
        return is_table(path) and any(read_table(path, [columns]))
    return False


def is_table(path: Path) -> bool:
    return path.suffix.lower() in READERS


def read_table(path: Path, wanted: Sequence[Columns]) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not empty, as its place in the file and its wanted cells."""
    is_empty = True
    for where, cells in READERS[path.suffix.lower()](path, wanted):
        if any(texts := [_as_text(cell, where) for cell in cells]):
            is_empty = False
            yield where, texts
    if is_empty:
        raise CommandError(f"{path} has no rows of data.")


def read_texts(path: Path, columns: Columns) -> list[list[str]]:
    """The rows of a table, or the lines of any other file."""
    if is_table(path):
        return [cells for _, cells in read_table(path, [columns])]
    return [[line.strip()] for line in _read_plain(path).split("\n") if line.strip()]


def read_joined(path: Path, columns: Columns, tokenizer: Any, limit: int | None = None) -> str:
    """Up to `limit` characters of a text file, or of a table's rows as a language model's text."""
    if not is_table(path):
        return _read_plain(path, limit).rstrip()
    end = tokenizer.eos_token or "\n\n"
    return "".join("\n".join(cells) + end for cells in read_texts(path, columns))[:limit]


def _read_file(path: Path, limit: int | None = None, newline: str | None = None) -> str:
    try:
        # UTF-8, with or without the mark that Windows puts first.
        with path.open(encoding="utf-8-sig", newline=newline) as stream:
            return stream.read(limit)
    except UnicodeDecodeError:
        fix = "Save it as UTF-8 (in Excel: CSV UTF-8)."
        raise CommandError(f"{path} is not UTF-8 text. {fix}") from None


def _read_plain(path: Path, limit: int | None = None) -> str:
    text = _read_file(path, limit)
    if "\0" in text:
        raise CommandError(f"{path} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise CommandError(f"{path} is empty. Give text like the model's inputs.")
    return _composed(text)


def _composed(text: str) -> str:
    """Normalise to NFC. Accents stored apart from their letter would give other tokens."""
    return unicodedata.normalize("NFC", text)


def _as_text(cell: object, where: str) -> str:
    if isinstance(cell, list | Mapping | bytes):
        raise CommandError(f"{where}: expected text or a number, got {show(cell)}.")
    text = "" if cell is None else str(cell)
    if half := _SURROGATE.search(text):
        raise CommandError(
            f"{where}: {half[0]!a} is half of a character, such as an emoji that was cut in two. "
            "Remove it."
        )
    return _composed(text).replace("\r\n", "\n").replace("\r", "\n").strip()


def _normalized(name: str) -> str:
    return re.sub(r"[\s_-]+", "", _composed(name).casefold())


def _find(header: Sequence[str], columns: Columns) -> list[list[int]]:
    """For each name of the first choice that the header has, the columns of that name."""
    plain = [*map(_normalized, header)]
    for choice in columns.choices:
        found = [[n for n, name in enumerate(plain) if name == _normalized(x)] for x in choice]
        if all(found):
            return found
    return []


def _choose(header: Sequence[str], wanted: Sequence[Columns], where: str) -> list[int]:
    chosen = []
    for columns in wanted:
        if not (found := _find(header, columns)):
            usual = " and ".join(map(repr, columns.choices[0]))
            names = ", ".join(show(name) for name in header[:12] if name.strip()) or "none"
            other_way = columns.option and f", or give its name with {columns.option}"
            raise CommandError(
                f"{where}: expected a column named {usual}, got {names}. Name the column so in "
                f"the file's header{other_way}."
            )
        for first, *more in found:
            if more:
                name = show(header[first])
                raise CommandError(f"{where}: two columns are named {name}. Rename or remove one.")
            chosen.append(first)
    return chosen


def _read_delimited(path: Path, wanted: Sequence[Columns]) -> _Rows:
    csv.field_size_limit(2**31 - 1)
    lines = list(io.StringIO(_read_file(path, newline=""), newline=""))
    delimiter, above, header = _find_header(path, lines, wanted)
    chosen = _choose(header, wanted, f"{path}:{above + 1}")
    rows = _tsv_rows(path, lines) if delimiter == "\t" else _rows(path, lines, delimiter, True)
    for line, row in itertools.islice(rows, above + 1, None):
        if any(cell.strip() for cell in row[len(header) :]):
            raise CommandError(
                f"{path}:{line}: expected {len(header)} cells as in the header, got {len(row)}. "
                f"Put a text that contains {delimiter!r} inside double quotes."
            )
        if row != header:  # which comes again where files were joined end to end
            yield f"{path}:{line}", [row[index] if index < len(row) else "" for index in chosen]


def _rows(
    path: Path, lines: Sequence[str], delimiter: str, strict: bool, **options: Any
) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts."""
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=strict, **options
    )
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise CommandError(
            f"{path}:{line}: the quotes do not pair up ({error}). Put a cell that has a quote "
            'inside quotes, and double its own: "a ""good"" film".'
        ) from None


def _tsv_rows(path: Path, lines: Sequence[str]) -> Iterable[tuple[int, list[str]]]:
    """Spreadsheets quote the cells of a TSV file, while in others a quote is just text."""
    with contextlib.suppress(CommandError):
        rows = list(_rows(path, lines, "\t", True))
        # Two stray quotes on different lines would pass for one cell, with whole rows inside.
        if not any("\t" in cell and re.search("[\r\n]", cell) for _, row in rows for cell in row):
            return rows
    return _rows(path, lines, "\t", True, quoting=csv.QUOTE_NONE)


def _find_header(
    path: Path, lines: Sequence[str], wanted: Sequence[Columns]
) -> tuple[str, int, list[str]]:
    """The delimiter and the row that name the most columns, and that row's cells."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    candidates = [
        (delimiter, above, row)
        for delimiter in dict.fromkeys(usual + _DELIMITERS)
        for above, (_, row) in enumerate(_rows(path, lines[:_HEADER_WITHIN], delimiter, False))
        if any(cell.strip() for cell in row)
    ]
    if not candidates:
        raise CommandError(f"{path} is empty.")

    def rank(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int]:
        _, above, row = candidate
        named = sum(bool(_find(row, columns)) for columns in wanted)
        return named, not named and sum(map(bool, row)) > 1, -above

    return max(candidates, key=rank)


def _read_json(path: Path, wanted: Sequence[Columns]) -> _Rows:
    records = list(_json_records(path))
    columns = records[0][1] if len(records) == 1 else {}
    if columns and all(isinstance(column, dict) for column in columns.values()):  # as pandas writes
        keys = dict.fromkeys(itertools.chain(*columns.values()))
        records = [
            (f"{path}, row {show(key)}", {name: cells.get(key) for name, cells in columns.items()})
            for key in keys
        ]
    choose = functools.cache(lambda header: _choose(header, wanted, where))
    for where, record in records:
        cells = list(record.values())
        yield where, [cells[index] for index in choose(tuple(record))]


def _json_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of JSON lines or of one array. Numbers stay as they are written."""
    text = _read_file(path).rstrip()
    decoder, between = json.JSONDecoder(parse_float=str, parse_int=str), re.compile(r"[\s,]*")
    if text.lstrip().startswith("[") and text.endswith("]"):
        text = text.replace("[", " ", 1)[:-1]
    line, start, end = 1, 0, 0
    while (gap := between.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise CommandError(f"{path}:{error.lineno}: this is not JSON: {error.msg}.") from None
        if not isinstance(record, dict):
            raise CommandError(
                f'{path}:{line}: expected an object such as {{"text": "..."}}, got {show(record)}.'
            )
        yield f"{path}:{line}", record


def _read_parquet(path: Path, wanted: Sequence[Columns]) -> _Rows:
    from pyarrow import parquet  # type: ignore[import-untyped]

    with failing_with(f"cannot read {path}"):
        table = parquet.ParquetFile(path).read()
    columns = [table[n].to_pylist() for n in _choose(table.column_names, wanted, str(path))]
    for number, cells in enumerate(zip(*columns, strict=True), start=1):
        yield f"{path}, row {number}", list(cells)


READERS = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
}
TEXT_SUFFIXES = {".txt", ".text", ".md", ".rst", ".raw", ".tokens", *READERS}
