"""How windows of text, whole texts and images are read, batched and, with labels, scored."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto import modeling_auto as auto

from sparselayers.cli.console import CommandError, say
from sparselayers.cli.data import folders, images, pairs, samples, tables
from sparselayers.cli.data.labels import Labels
from sparselayers.cli.pretrained import Pretrained
from sparselayers.cli.training.settings import Settings
from sparselayers.core.errors import warn
from sparselayers.core.progress import track

_LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target")
_IGNORED = -100  # the label that transformers' losses skip
_WINDOW_LENGTH, _NO_LIMIT = 256, 2**31 - 1
_PIECE, _TEXTS_AT_ONCE = 1 << 20, 2000  # characters and texts that are tokenised at once


class Task(ABC):
    """Examples are rows of an Arrow table. Those of text have a `length` in tokens."""

    metric, metric_format = "accuracy", ".2%"  # where there are labels
    unit: str
    suffixes: Collection[str] = tables.TEXT_SUFFIXES

    def __init__(self, source: Pretrained, settings: Settings) -> None:
        self.settings, self._model, self._labels = settings, source.model, None
        config, name = source.model.config, type(source.model).__name__
        has_classes = _is_among(
            source.model,
            auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
            auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        )
        picks_one = getattr(config, "problem_type", None) in (None, "single_label_classification")
        if has_classes and picks_one and config.num_labels > 1:
            if settings.labels and len(settings.labels) != config.num_labels:
                raise CommandError(
                    f"expected `train: labels` to name the model's {config.num_labels} classes, "
                    f"got {len(settings.labels)} names."
                )
            self._labels = Labels(dict(enumerate(settings.labels)) or config.id2label)
        elif settings.needs_labels or settings.labels or settings.label_column:
            raise CommandError(
                "labels are read only for a classifier that picks one of several classes, and "
                f"this {name} is distilled without. Remove the settings for labels, and "
                "`distill: false`."
            )

    def find(self, path: Path) -> list[Path]:
        """What `read` takes, for a file or a folder."""
        return folders.find_files(path, self.suffixes)

    def splits(self, path: Path) -> tuple[list[Path], list[Path]]:
        """What `read` takes to train on and, if the names tell, to score on."""
        return folders.split_by_name(self.find(path), path)

    @abstractmethod
    def read(self, paths: Sequence[Path]) -> pa.Table: ...

    @abstractmethod
    def collate(self, rows: dict[str, list[Any]]) -> dict[str, Tensor]:
        """The model's keyword arguments, with any `labels`."""

    def measure(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One number for each prediction, of whose mean `score` makes the metric."""
        return (logits.argmax(-1) == labels).float()

    def score(self, mean: float) -> float:
        return mean


class Windows(Task):
    """For a causal language model, whose labels are its text."""

    metric, metric_format, unit = "perplexity", ".2f", "windows"

    def __init__(self, source: Pretrained, settings: Settings) -> None:
        self.settings, length = settings, settings.max_length or _WINDOW_LENGTH
        self._tokenizer, self._length = samples.tokenizer_of(source.model, source.processor, length)

    def read(self, paths: Sequence[Path]) -> pa.Table:
        parts = []
        for file in paths:
            for piece in _pieces(
                tables.read_joined(file, _text_columns(self.settings), self._tokenizer)
            ):
                windows = samples.windows_of(piece, self._tokenizer, self._length)
                if rows := [each for each in windows if len(each) > 1]:  # else nothing is predicted
                    parts.append(_table_of_tokens({"input_ids": rows}))
        if not parts:
            raise CommandError(f"{paths[0]} gives no window of two tokens or more. Give more text.")
        return pa.concat_tables(parts).combine_chunks()

    def collate(self, rows: dict[str, list[Any]]) -> dict[str, Tensor]:
        # Many of these tokenizers have no token for padding. Any will do behind the text.
        windows = [torch.tensor(window) for window in rows["input_ids"]]
        labels = pad_sequence(windows, batch_first=True, padding_value=_IGNORED)
        mask = (labels != _IGNORED).long()
        return {"input_ids": labels * mask, "attention_mask": mask, "labels": labels}

    def measure(self, logits: Tensor, labels: Tensor) -> Tensor:
        is_token = labels[:, 1:] != _IGNORED
        predictions = logits[:, :-1][is_token].float()
        return F.cross_entropy(predictions, labels[:, 1:][is_token], reduction="none")

    def score(self, mean: float) -> float:
        return math.exp(min(mean, 700))


class Texts(Task):
    """Lines of text or rows of a table, each with one text or a pair."""

    unit = "texts"

    def __init__(self, source: Pretrained, settings: Settings) -> None:
        super().__init__(source, settings)
        model, self._source = source.model, source
        length = settings.max_length or getattr(source.encoder, "max_seq_length", 0) or _NO_LIMIT
        self._tokenizer, self._length = samples.tokenizer_of(model, source.processor, length)
        self._has_targets = source.encoder is None and model.can_generate()
        is_reader = _is_among(model, auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES)
        self._pair = "question and context" * is_reader or "source and target" * self._has_targets
        # A decoder finds the last token of a text by its config's padding.
        padding = getattr(model.config, "pad_token_id", None)
        is_classifier = type(model).__name__.endswith("ForSequenceClassification")
        if padding is None and (is_classifier or self._tokenizer.pad_token_id is None):
            raise CommandError("texts cannot be batched: set pad_token_id in the model's config.")
        if self._tokenizer.pad_token_id is None:
            self._tokenizer.pad_token_id = padding

    def read(self, paths: Sequence[Path]) -> pa.Table:
        rows, labels = self._rows(paths)
        if self._source.encoder is not None:  # which embeds each text of a pair alone
            rows = [(cell,) for row in rows for cell in row if cell]
        if not labels:  # a text that came twice could be both trained and scored on
            count, rows = len(rows), list(dict.fromkeys(rows))
            if count > len(rows):
                say(f"Left out {count - len(rows):,} repeats among {count:,} texts")
        if self._source.is_reranker and not labels and all(len(row) == 1 for row in rows):
            count, rows = len(rows), pairs.from_passages([row[0] for row in rows])
            say(f"Made {len(rows):,} pairs for a reranker from {count:,} passages")
        if self._pair and any(len(row) == 1 for row in rows):
            raise CommandError(
                f"a {type(self._model).__name__} reads pairs of texts, and {paths[0]} has single "
                f"ones. Give a table with the columns {self._pair}."
            )
        parts, cut, self.unit = [], 0, "pairs" if rows and len(rows[0]) > 1 else "texts"
        for start in range(0, len(rows), _TEXTS_AT_ONCE):
            encoded, overflowing = self._encode(rows[start : start + _TEXTS_AT_ONCE])
            more = {"labels": labels[start : start + _TEXTS_AT_ONCE]} if labels else {}
            parts.append(_table_of_tokens(encoded, **more))
            cut += overflowing
        if cut:
            warn(
                f"{paths[0]}: {cut:,} of {len(rows):,} texts are cut to {self._length} tokens, "
                "which is the model's limit or `train: max_length`."
            )
        return pa.concat_tables(parts).combine_chunks()

    def _rows(self, paths: Sequence[Path]) -> tuple[list[tuple[str, ...]], list[int]]:
        name, texts = self.settings.label_column, _text_columns(self.settings)
        choices = [[each] for each in ([name] if name else _LABEL_NAMES)]
        column = tables.Columns(choices, "`train: {label_column: NAME}`")
        is_asked = self.settings.needs_labels or name or self.settings.labels
        is_labelled = self._labels and (
            is_asked or any(tables.has_column(p, column) for p in paths)
        )
        suffixes = tables.READERS if is_labelled else self.suffixes
        if other := next((path for path in paths if path.suffix.lower() not in suffixes), None):
            wanted = "of texts and labels" if is_labelled else "or a text on each line"
            raise CommandError(
                f"expected a table {wanted}, in a file that ends in {', '.join(sorted(suffixes))}; "
                f"got {other}. Save or rename it so."
            )
        rows, labels = list[tuple[str, ...]](), []
        for file in paths:
            if not (self._labels and is_labelled):
                paired = _text_columns(self.settings, pairs=True)
                takes_pairs = self._pair or self._source.is_reranker
                own = paired if takes_pairs and tables.has_column(file, paired) else texts
                rows += map(tuple, tables.read_texts(file, own))
                continue
            for where, (*cells, label) in tables.read_table(file, [texts, column]):
                if not any(cells):
                    raise CommandError(f"{where}: the text is missing. Remove the row.")
                labels.append(self._labels.index_of(label, where))
                rows.append(tuple(cells))
        return rows, labels

    def _encode(self, rows: Sequence[tuple[str, ...]]) -> tuple[Mapping[str, Any], int]:
        """The tokens of each row, and how many rows were cut."""
        texts = [row[0] if len(row) == 1 or self._has_targets else row for row in rows]
        if (encoder := self._source.encoder) is not None:
            encoder.max_seq_length = self._length
            padded = encoder.preprocess(
                texts, prompt=encoder.prompts.get(encoder.default_prompt_name)
            )
            masks = padded["attention_mask"].bool()
            return {
                key: [row[mask].tolist() for row, mask in zip(each, masks, strict=True)]
                for key, each in padded.items()
                if isinstance(each, Tensor) and each.shape == masks.shape
            }, int(masks.sum(1).eq(self._length).sum())
        options = {"truncation": True, "max_length": self._length}
        encoded = self._tokenizer(texts, **options)
        if self._has_targets:
            targets = self._tokenizer(text_target=[row[1] for row in rows], **options)
            encoded["targets"] = targets["input_ids"]
        return encoded, sum(bool(encoding.overflowing) for encoding in encoded.encodings)

    def collate(self, rows: dict[str, list[Any]]) -> dict[str, Tensor]:
        inputs = {key: column for key, column in rows.items() if key not in ("length", "targets")}
        batch = dict(self._tokenizer.pad(inputs, return_tensors="pt"))
        if self._has_targets:
            targets = [torch.tensor(row) for row in rows["targets"]]
            labels = pad_sequence(targets, batch_first=True, padding_value=_IGNORED)
            batch["decoder_attention_mask"] = (labels != _IGNORED).long()
            batch["decoder_input_ids"] = self._model.prepare_decoder_input_ids_from_labels(labels)
        return batch


class Images(Task):
    """A classifier's images have labels if they lie in folders, which `find` then returns."""

    unit, suffixes = "images", images.SUFFIXES

    def __init__(self, source: Pretrained, settings: Settings) -> None:
        super().__init__(source, settings)
        if settings.batch_tokens is not None:
            raise CommandError("`train: batch_tokens` is for text. Give images a `batch_size`.")
        self._processor = images.image_processor_of(source.processor)

    def find(self, path: Path) -> list[Path]:
        if not path.is_dir():
            raise CommandError(f"{type(self._model).__name__} reads images. Give a folder of them.")
        classes = folders.subfolders_of(path)
        if not (self._labels and (classes or self.settings.needs_labels)):
            return super().find(path)
        loose = [each for each in folders.entries_of(path) if each.suffix.lower() in self.suffixes]
        if loose or not classes:
            raise CommandError(
                f"expected {path} to hold a folder of images for each class, such as cat/1.jpg, "
                f"got {loose[0].name if loose else 'none'}."
            )
        return classes

    def splits(self, path: Path) -> tuple[list[Path], list[Path]]:
        # A folder called `train` or `test tube` is a class, unless it holds classes itself
        # or every folder is named as a split.
        subfolders = folders.subfolders_of(path)
        nested = filter(folders.subfolders_of, subfolders)
        names = [folders.splits_named_by(Path(each.name))[0] for each in subfolders]
        is_split = len(names) > 1 and all(names) and ["train"] in names
        is_split |= any(folders.splits_named_by(Path(each.name))[0] == ["train"] for each in nested)
        if not is_split:
            return self.find(path), []
        parts = folders.split_by_name(subfolders, path)
        training, scoring = ([each for top in part for each in self.find(top)] for part in parts)
        return training, scoring

    def read(self, paths: Sequence[Path]) -> pa.Table:
        files, labels = [], []
        for path in paths:
            files += (found := folders.find_files(path, self.suffixes))
            if self._labels and all(map(Path.is_dir, paths)):
                labels += [self._labels.index_of(path.name, str(path))] * len(found)
        # Decoded now, so that a broken file does not end the run hours later.
        contents = [images.checksum(file) for file in track(files, "Checking images")]
        names = [*map(os.fsencode, files)]  # which need not be UTF-8
        return pa.table({"path": names, **({"labels": labels} if labels else {}), "sum": contents})

    def collate(self, rows: dict[str, list[Any]]) -> dict[str, Tensor]:
        files = [Path(os.fsdecode(name)) for name in rows["path"]]
        inputs = images.image_inputs(files, self._model, self._processor)
        return inputs | ({"labels": torch.tensor(rows["labels"])} if "labels" in rows else {})


def task_of(source: Pretrained, settings: Settings) -> Task:
    model = source.model
    if model.main_input_name == "pixel_values":
        return Images(source, settings)
    if model.main_input_name != "input_ids":
        raise CommandError(
            f"{type(model).__name__} reads {model.main_input_name}, and this command only text and "
            "images. Train it in Python, with sl.Distillation."
        )
    is_causal = _is_among(model, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    return (Windows if is_causal and source.encoder is None else Texts)(source, settings)


def _is_among(model: Any, *architectures: Mapping[str, Any]) -> bool:
    groups = [names for each in architectures for names in each.values()]
    return any(type(model).__name__ in ([x] if isinstance(x, str) else x) for x in groups)


def _table_of_tokens(encoded: Mapping[str, list[list[int]]], **more: list[int]) -> pa.Table:
    columns = {key: pa.array(rows, pa.large_list(pa.int32())) for key, rows in encoded.items()}
    return pa.table({**columns, "length": [*map(len, encoded["input_ids"])], **more})


def _text_columns(settings: Settings, *, pairs: bool = False) -> tables.Columns:
    return tables.text_columns(settings.text_column, "`train: {text_column: NAME}`", pairs=pairs)


def _pieces(whole: str) -> Iterator[str]:
    """Cut a text at line ends, since a tokenizer needs a hundred times its input's memory."""
    start = 0
    while start < len(whole):
        end = whole.find("\n", start + _PIECE, start + 2 * _PIECE) + 1 or start + 2 * _PIECE
        yield whole[start:end]
        start = end
