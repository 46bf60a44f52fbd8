"""Read CSV, TSV, JSON lines and Parquet, as people save them, into columns of text."""

from __future__ import annotations

import csv
import glob
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from sparselayers.cli.console import CommandError
from sparselayers.cli.data.text import ENCODING, composed, open_text
from sparselayers.pruning.recipe.values import show

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # rows; a title or notes may stand above it


@dataclass(frozen=True)
class Column:
    """A column that is needed. The first of `names` that a table has is taken."""

    names: tuple[str, ...]
    setting: str  # the key of `train:` that names another


def read_table(path: Path, columns: Sequence[Column]) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, as its number in the file and its cells in `columns`."""
    count = 0
    for number, cells in READERS[path.suffix.lower()](path, columns):
        texts = [_as_text(cell, f"{path}:{number}") for cell in cells]
        if any(texts):
            count += 1
            yield number, texts
    if not count:
        raise CommandError(f"{path} has no rows of data.")


def _load(reader: Callable[..., Any], path: Path, **options: Any) -> Any:
    """Call a reader of `datasets`, which then leaves nothing on disk."""
    with tempfile.TemporaryDirectory() as cache:
        pattern = glob.escape(str(path.resolve()))  # for `reviews [2024].csv`
        try:
            return reader(pattern, cache_dir=cache, keep_in_memory=True, **options)
        except (datasets.exceptions.DatasetGenerationError, ValueError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise CommandError(f"cannot read {path}: {cause}") from None


def _as_text(cell: object, where: str) -> str:
    if isinstance(cell, list | Mapping | bytes):
        raise CommandError(f"{where}: expected text or a number, got {show(cell)}.")
    text = "" if cell is None else cell if isinstance(cell, str) else str(cell)
    return composed(text).replace("\r\n", "\n").replace("\r", "\n").strip()


def _plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _positions(header: Sequence[str], column: Column) -> list[int]:
    plain = [_plain_name(name) for name in header]
    found = next((name for name in map(_plain_name, column.names) if name in plain), None)
    return [index for index, name in enumerate(plain) if name == found]


def _choose(header: Sequence[str], columns: Sequence[Column], where: str) -> list[int]:
    chosen = []
    for column in columns:
        positions = _positions(header, column)
        if not positions:
            names = ", ".join(show(name) for name in header[:12] if name.strip()) or "none"
            raise CommandError(
                f"{where}: expected a column named {' or '.join(map(repr, column.names))}, got "
                f"{names}. Name the column in the file's header, or in the recipe as "
                f"`train: {{{column.setting}: NAME}}`."
            )
        if len(positions) > 1:
            name = show(header[positions[0]])
            raise CommandError(f"{where}: two columns are named {name}. Rename or remove one.")
        chosen.append(positions[0])
    return chosen


def _read_delimited(path: Path, columns: Sequence[Column]) -> Iterator[tuple[int, list[Any]]]:
    csv.field_size_limit(2**31 - 1)
    delimiter, above, header = _find_header(path, columns)
    chosen = _choose(header, columns, f"{path}:{above + 1}")
    quoting = csv.QUOTE_MINIMAL if delimiter != "\t" or _is_quoted(path) else csv.QUOTE_NONE
    lines, width = _check_rows(path, delimiter, quoting, above, len(header))
    names = [str(index) for index in range(width)]
    table = _load(
        datasets.Dataset.from_csv,
        path,
        sep=delimiter,
        quoting=quoting,
        encoding=ENCODING,
        header=None,
        names=names,
        # Or "NA" and "null" would go missing, and "007" become 7.
        features=datasets.Features(dict.fromkeys(names, datasets.Value("string"))),
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=delimiter != "\t",
    )
    rows = zip(lines, *(table[:][names[index]] for index in chosen), strict=True)
    names_again = [header[index] for index in chosen]  # where files were joined end to end
    for line, *cells in itertools.islice(rows, above + 1, None):
        if cells != names_again:
            yield line, cells


def _rows(path: Path, delimiter: str, **options: Any) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts."""
    with open_text(path, newline="") as stream:
        reader = csv.reader(
            stream, delimiter=delimiter, skipinitialspace=delimiter != "\t", **options
        )
        line = 1
        try:
            for row in reader:
                yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            raise csv.Error(
                f"{path}:{line}: the quotes do not pair up ({error}). Put a cell that has a "
                'quote inside quotes, and double its own: "a ""good"" film".'
            ) from None


def _find_header(path: Path, columns: Sequence[Column]) -> tuple[str, int, list[str]]:
    """The delimiter and the row that name the most columns, and that row's cells."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    candidates = [
        (delimiter, above, row)
        for delimiter in dict.fromkeys(usual + _DELIMITERS)
        for above, (_, row) in enumerate(itertools.islice(_rows(path, delimiter), _HEADER_WITHIN))
        if any(cell.strip() for cell in row)
    ]
    if not candidates:
        raise CommandError(f"{path} is empty.")

    def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int]:
        _, above, row = candidate
        named = sum(bool(_positions(row, column)) for column in columns)
        return named, not named and sum(map(bool, row)) > 1, -above

    return max(candidates, key=merit)


def _is_quoted(path: Path) -> bool:
    """Spreadsheets quote the cells of a TSV file, while in others a quote is just text."""
    try:
        rows = _rows(path, "\t", strict=True)
        # Two stray quotes on different lines would pass for one cell, with whole rows inside.
        return not any(
            "\t" in cell and re.search("[\r\n]", cell) for _, row in rows for cell in row
        )
    except csv.Error:
        return False


def _check_rows(
    path: Path, delimiter: str, quoting: int, above: int, named: int
) -> tuple[list[int], int]:
    """The line of each row, and the most cells in any."""
    lines, width = [], named
    try:
        for index, (line, row) in enumerate(_rows(path, delimiter, quoting=quoting, strict=True)):
            if index > above and any(cell.strip() for cell in row[named:]):
                raise CommandError(
                    f"{path}:{line}: expected {named} cells as in the header, got {len(row)}. "
                    f"Put a text that contains {delimiter!r} inside double quotes."
                )
            lines.append(line)
            width = max(width, len(row))
    except csv.Error as error:
        raise CommandError(str(error)) from None
    return lines, width


def _read_json(path: Path, columns: Sequence[Column]) -> Iterator[tuple[int, list[Any]]]:
    # Not from_json, which gives a column one type and turns text that looks like a date into one.
    with open_text(path) as stream:
        text = stream.read()
    decoder, between = json.JSONDecoder(parse_float=str, parse_int=str), re.compile(r"[\s,]*")
    body = text.strip()
    if body.startswith("[") and body.endswith("]"):  # one array, in place of a record per line
        text = text.replace("[", " ", 1).rstrip()[:-1]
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
        cells = list(record.values())
        yield line, [cells[index] for index in _choose(list(record), columns, f"{path}:{line}")]


def _read_parquet(path: Path, columns: Sequence[Column]) -> Iterator[tuple[int, list[Any]]]:
    table = _load(datasets.Dataset.from_parquet, path)
    names = [table.column_names[index] for index in _choose(table.column_names, columns, str(path))]
    chosen = table.select_columns(names)[:]
    for number, cells in enumerate(zip(*(chosen[name] for name in names), strict=True), start=1):
        yield number, list(cells)


READERS = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".parquet": _read_parquet,
}
