"""Files as people save them give the rows, labels and pixels of clean ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sparselayers.cli.console import CommandError
from sparselayers.cli.data.folders import find_files, split_by_name
from sparselayers.cli.data.images import SUFFIXES, checksum, read_image
from sparselayers.cli.data.labels import Labels
from sparselayers.cli.data.tables import TEXT_SUFFIXES, Columns, read_table, text_columns

COLUMNS = [Columns([["text"]], "--text-column"), Columns([["label"]], "--label-column")]
ROWS = [["NA", "1"], ['"so" good, né', "0"], ["007", "1"]]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, contents):
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return [cells for _, cells in read_table(Path(name), COLUMNS)]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", 'text,label\nNA,1\n"""so"" good, né",0\n007,1'),
        (
            "a [1].CSV",
            '\ufeff Label ,Text,,\r\n1,NA\r\n,,\r\n0, """so"" good, né",,\r\n\r\n1,007\r\n',
        ),
        ("a.csv", 'sep=;\nMy reviews\n\nid;text;label\n1;NA;1\n2;"""so"" good, né";0\n3;007;1\n'),
        ("a.csv", '\ntext,label\rNA,1\r"""so"" good, né",0\rtext,label\r007,1\r'),
        ("a.tsv", 'text\tlabel\nNA \t1\n"so" good, né\t0\n007\t1\n'),
        ("a.tsv", 'text\tlabel\nNA\t1\n"""so"" good, né"\t0\n007\t1\n'),
        (
            "a.jsonl",
            '\ufeff{"text": "NA", "label": 1}\r\n\r\n{"label": "0", "text": "\\"so\\" good, né"}\n'
            '{"text": "007", "label": 1, "more": []}',
        ),
        (
            "a.json",
            '[\n {"text": "NA",\n  "label": 1},\n {"text": "\\"so\\" good, ne\\u0301", "label": 0},'
            '\n {"text": "007", "label": 1}\n]\n',
        ),
    ],
)
def test_tables(name, contents):
    assert read(name, contents) == ROWS


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_what_pandas_writes_by_default(kind):
    table = pd.DataFrame({"label": [1, 0, 1], "text": [text for text, _ in ROWS]}, index=[7, 2, 5])
    getattr(table, f"to_{kind}")("written")
    assert read(f"a.{kind}", Path("written").read_bytes()) == ROWS


@pytest.mark.parametrize("header", ["Sentence 1,score,sentence_2", "question,id,sentence"])
def test_pairs_are_found_by_name(header):
    Path("a.csv").write_text(f"{header}\na,5,b")
    assert [*read_table(Path("a.csv"), [text_columns([], "")])] == [("a.csv:2", ["a", "b"])]


def test_stray_quotes_in_a_tsv_file_swallow_no_rows():
    rows = read("a.tsv", 'text\tlabel\n"open\t1\nmiddle\t0\nclosed"\t1\n')
    assert rows == [['"open', "1"], ["middle", "0"], ['closed"', "1"]]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        (
            "a.csv",
            "review;label\nfine;1",
            "a.csv:1: expected a column named 'text', got 'review', ",
        ),
        ("a.csv", "text,label,Text\na,1,b", "two columns are named"),
        ("a.csv", 'text,label\n"two\nlines",1\ngood, really,1', "a.csv:4: expected 2 cells"),
        ("a.csv", 'text,label\na,1\n"open,1\nb,0', "a.csv:3: the quotes do not pair up"),
        ("a.csv", "text,label\n,\n", "no rows of data"),
        ("a.csv", "\n", "is empty"),
        ("a.csv", "text,label\nné,1".encode("cp1252"), "Save it as UTF-8"),
        ("a.tsv", "text\tlabel\na\t1".encode("utf-16"), "Save it as UTF-8"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "a.jsonl:2: expected a column"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": b}', "a.jsonl:2: this is not JSON"),
        ("a.jsonl", '{"text": "a", "label": [1]}', "expected text or a number"),
        ("a.jsonl", '\n{"text": "a \\ud83d", "label": 1}', r"a.jsonl:2: '.ud83d' is half of a"),
        ("a.json", '{"text": {"4": "\\udc00"}, "label": {}}', "a.json, row '4': .* is half of a"),
        ("a.parquet", "text", "cannot read a.parquet"),
    ],
)
def test_tables_that_are_refused(name, contents, message):
    with pytest.raises(CommandError, match=message):
        read(name, contents)


def test_labels():
    labels = Labels({0: "NEGATIVE", 1: "tabby, tabby cat", 2: "crane", 3: "crane"})
    typed = ["negative", "0", "Tabby_Cat", "1.0", "1,00", "003", "2.000E+00"]
    assert [labels.index_of(label, "") for label in typed] == [0, 0, 1, 1, 1, 3, 2]
    for label, message in (("crane", "classes .2, 3."), ("-1", "unknown"), ("", "missing")):
        with pytest.raises(CommandError, match=message):
            labels.index_of(label, "")


def test_classes_that_are_called_by_numbers_are_not_taken_for_indices():
    stars = Labels({index: str(index + 1) for index in range(5)})
    assert stars.index_of("1", "") == 0
    with pytest.raises(CommandError, match="unknown label '0'"):
        stars.index_of("0", "")
    signs = Labels({0: "-1", 1: "0", 2: "1"})
    assert [signs.index_of(label, "") for label in ("-1", "0", "+1", "-1.0")] == [0, 1, 2, 0]


def splits_of(files):
    for file in map(Path, files.split()):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    splits = split_by_name(find_files(Path(), TEXT_SUFFIXES), Path())
    return [" ".join(path.as_posix() for path in split) for split in splits]


@pytest.mark.parametrize(
    ("training", "scoring", "others"),
    [
        ("train.tsv", "dev.tsv", "test.tsv ._train.tsv original/sentences.txt"),
        ("wiki.Train.tokens", "wiki.test.tokens", "README.md"),
        ("trainset.csv", "testset.csv", ""),
        ("imdbTrainingData.csv", "imdbTestingData.csv", ""),
        ("train1.csv train2.csv", "held_out.csv", ""),
        ("de/train-00000.parquet en/train.csv", "de/val-00000.parquet en/val.csv", "en/test.csv"),
        ("train/a/b.txt train/unit_test.txt", "val/b.txt", ""),
        ("faq.txt handbook.txt staff_training.txt", "", ""),
        ("a.txt latest.md more/b.txt more/deeper/restraint.txt", "", ""),
    ],
)
def test_the_splits_of_a_folder(training, scoring, others):
    assert splits_of(f"{training} {scoring} {others}") == [training, scoring]


@pytest.mark.parametrize(
    "files",
    [
        "reviews.csv reviews_test.csv",
        "train_test.csv",
        "a.txt old/testset.txt",
        "faq.txt staff_training.txt eye_test.txt",
    ],
)
def test_names_that_leave_the_splits_open(files):
    with pytest.raises(CommandError, match=r"cannot tell .*test\w*\.\w+ is for training or"):
        splits_of(files)


def test_images_are_read_as_a_viewer_shows_them():
    grey = np.arange(0, 240, 40, dtype=np.uint8).reshape(2, 3)
    grey[0, 0] = 255
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    image.convert("P").save("palette.GIF")
    image.rotate(90, expand=True).save("turned.png", exif=turned)
    image.convert("CMYK").save("print.tif")
    for name in ("deep.png", "deep.tif", "deep.pgm"):
        Image.fromarray(grey.astype(np.uint16) * 257).save(name)
    Image.fromarray((grey.astype(np.uint16) * 257).astype(">u2")).save("big_endian.tif")
    Image.fromarray(grey.astype(np.float32) / 255).save("float.tif")
    clear = image.convert("RGBA")
    clear.putpixel((0, 0), (0, 0, 0, 0))
    clear.save("clear.png")
    for name in (".DS_Store", "._deep.png", "Thumbs.db", "photo.heic"):
        Path(name).touch()
    with pytest.warns(UserWarning, match=r"left out 1 of 10 files.*photo\.heic"):
        files = find_files(Path(), SUFFIXES)
    for file in files:
        assert (np.asarray(read_image(file, "RGB")) == grey[..., None]).all(), file


@pytest.mark.parametrize(
    ("dtype", "high"),
    [("int32", 255), ("int32", 2**30), ("float32", 255), ("float32", np.nan), ("uint16", 4095)],
)
def test_pixels_of_an_unknown_range_are_refused(dtype, high):
    Image.fromarray(np.array([[0, high]], dtype)).save("scan.tif")
    for read_it in (checksum, lambda path: read_image(path, "RGB")):
        with pytest.raises(CommandError, match=r"scan\.tif: .* what white is"):
            read_it(Path("scan.tif"))
