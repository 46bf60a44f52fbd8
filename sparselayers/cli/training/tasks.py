"""The kinds of model that can be fine-tuned: how each reads, batches and scores its examples."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto import modeling_auto

from sparselayers.cli.console import CommandError
from sparselayers.cli.data import folders, images, samples, tables
from sparselayers.cli.data.labels import Labels
from sparselayers.cli.training.settings import Settings
from sparselayers.core.errors import warn
from sparselayers.core.progress import track

_LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target")
_IGNORED = -100  # the label that transformers' losses skip
_WINDOW_LENGTH, _NO_LIMIT = 256, 2**31 - 1
_PIECE = 1 << 20  # characters that are tokenised at once


class Task(ABC):
    """Examples are rows of an Arrow table. Those of text have a `length` in tokens."""

    description: ClassVar[str]
    architectures: ClassVar[Mapping[str, Any]]
    metric: ClassVar[str]
    metric_format: ClassVar[str]
    unit: ClassVar[str]
    suffixes: ClassVar[Collection[str]]

    def __init__(self, model: Any, processor: Any, settings: Settings) -> None:
        self.settings = settings
        self._texts = tables.text_columns(settings.text_column, "`train: {text_column: NAME}`")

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
        """The model's keyword arguments, with `labels`."""

    @abstractmethod
    def measure(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One number for each prediction, of whose mean `score` makes the metric."""

    def score(self, mean: float) -> float:
        return mean


class LanguageModelling(Task):
    description = "a causal language model"
    architectures = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    metric, metric_format = "perplexity", ".2f"
    unit, suffixes = "windows", tables.TEXT_SUFFIXES

    def __init__(self, model: Any, processor: Any, settings: Settings) -> None:
        super().__init__(model, processor, settings)
        length = settings.max_length or _WINDOW_LENGTH
        self._tokenizer, self._length = samples.tokenizer_of(model, processor, length)

    def read(self, paths: Sequence[Path]) -> pa.Table:
        parts = []
        for file in paths:
            for piece in _pieces(tables.read_joined(file, self._texts, self._tokenizer)):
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


class _Classification(Task):
    metric, metric_format = "accuracy", ".2%"

    def __init__(self, model: Any, processor: Any, settings: Settings) -> None:
        super().__init__(model, processor, settings)
        config = model.config
        is_single_label = config.problem_type in (None, "single_label_classification")
        if config.num_labels < 2 or not is_single_label:
            raise CommandError(
                "expected a classifier that picks one of several classes, got a model for "
                f"{config.problem_type or 'regression'}. Train it in Python, with sl.Distillation."
            )
        if settings.labels and len(settings.labels) != config.num_labels:
            raise CommandError(
                f"expected `train: labels` to name the model's {config.num_labels} classes, got "
                f"{len(settings.labels)} names."
            )
        self._labels = Labels(dict(enumerate(settings.labels)) or config.id2label)

    def measure(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.argmax(-1) == labels).float()


class TextClassification(_Classification):
    description = "a text classifier"
    architectures = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    unit, suffixes = "texts", tables.READERS

    def __init__(self, model: Any, processor: Any, settings: Settings) -> None:
        super().__init__(model, processor, settings)
        length = settings.max_length or _NO_LIMIT
        self._tokenizer, self._length = samples.tokenizer_of(model, processor, length)
        # A decoder finds the last token of a text by its config's padding.
        padding = getattr(model.config, "pad_token_id", None)
        if padding is None:
            raise CommandError("texts cannot be batched: set pad_token_id in the model's config.")
        if self._tokenizer.pad_token_id is None:
            self._tokenizer.pad_token_id = padding

    def read(self, paths: Sequence[Path]) -> pa.Table:
        name = self.settings.label_column
        choices = [[each] for each in ([name] if name else _LABEL_NAMES)]
        label_column = tables.Columns(choices, "`train: {label_column: NAME}`")
        texts, labels = [], []
        for file in paths:
            if not tables.is_table(file):
                raise CommandError(
                    f"expected a table of texts and labels, in a file that ends in "
                    f"{', '.join(tables.READERS)}; got {file}. Save or rename it so."
                )
            for where, (*cells, label) in tables.read_table(file, [self._texts, label_column]):
                if not any(cells):
                    raise CommandError(f"{where}: the text is missing. Remove the row.")
                labels.append(self._labels.index_of(label, where))
                texts.append(cells[0] if len(cells) == 1 else tuple(cells))
        parts, cut = [], 0
        for start in range(0, len(texts), 10_000):
            part = slice(start, start + 10_000)
            encoded = self._tokenizer(texts[part], truncation=True, max_length=self._length)
            cut += sum(bool(encoding.overflowing) for encoding in encoded.encodings)
            parts.append(_table_of_tokens(encoded, labels=labels[part]))
        if cut:
            warn(
                f"{paths[0]}: {cut:,} of {len(texts):,} texts are cut to {self._length} tokens, "
                "which is the model's limit or `train: max_length`."
            )
        return pa.concat_tables(parts).combine_chunks()

    def collate(self, rows: dict[str, list[Any]]) -> dict[str, Tensor]:
        inputs = {key: column for key, column in rows.items() if key != "length"}
        return dict(self._tokenizer.pad(inputs, return_tensors="pt"))


class ImageClassification(_Classification):
    description = "an image classifier"
    architectures = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    unit, suffixes = "images", images.SUFFIXES

    def __init__(self, model: Any, processor: Any, settings: Settings) -> None:
        super().__init__(model, processor, settings)
        if settings.batch_tokens is not None:
            raise CommandError("`train: batch_tokens` is for text. Give images a `batch_size`.")
        self._model, self._processor = model, images.image_processor_of(processor)

    def find(self, path: Path) -> list[Path]:
        """The folders of the classes."""
        entries = folders.entries_of(path) if path.is_dir() else []
        loose = [entry for entry in entries if entry.suffix.lower() in self.suffixes]
        if loose or not folders.subfolders_of(path):
            raise CommandError(
                f"expected {path} to hold a folder of images for each class, such as cat/1.jpg, "
                f"got {loose[0].name if loose else 'none'}."
            )
        return folders.subfolders_of(path)

    def splits(self, path: Path) -> tuple[list[Path], list[Path]]:
        # A folder called `train` or `test tube` is a class, unless it holds classes itself.
        subfolders = folders.subfolders_of(path)
        nested = filter(folders.subfolders_of, subfolders)
        if not any(folders.splits_named_by(Path(each.name))[0] == ["train"] for each in nested):
            return self.find(path), []
        parts = folders.split_by_name(subfolders, path)
        training, scoring = ([each for top in part for each in self.find(top)] for part in parts)
        return training, scoring

    def read(self, paths: Sequence[Path]) -> pa.Table:
        files, labels = [], []
        for folder in paths:
            label = self._labels.index_of(folder.name, str(folder))
            found = folders.find_files(folder, self.suffixes)
            files += found
            labels += [label] * len(found)
        # Decoded now, so that a broken file does not end the run hours later.
        contents = [images.checksum(file) for file in track(files, "Checking images")]
        names = [*map(os.fsencode, files)]  # which need not be UTF-8
        return pa.table({"path": names, "labels": labels, "sum": contents})

    def collate(self, rows: dict[str, list[Any]]) -> dict[str, Tensor]:
        files = [Path(os.fsdecode(name)) for name in rows["path"]]
        inputs = images.image_inputs(files, self._model, self._processor)
        return {**inputs, "labels": torch.tensor(rows["labels"])}


_TASKS = (LanguageModelling, TextClassification, ImageClassification)


def task_of(model: Any, processor: Any, settings: Settings) -> Task:
    name = type(model).__name__
    for task in _TASKS:
        for names in task.architectures.values():
            if name in ([names] if isinstance(names, str) else names):
                return task(model, processor, settings)
    kinds = [task.description for task in _TASKS]
    raise CommandError(
        f"expected {', '.join(kinds[:-1])} or {kinds[-1]}, got a {name}. Start from a model that "
        "already has its head, or train this one in Python with sl.hf.PruningCallback."
    )


def _table_of_tokens(encoded: Mapping[str, list[list[int]]], **more: list[int]) -> pa.Table:
    columns = {key: pa.array(rows, pa.large_list(pa.int32())) for key, rows in encoded.items()}
    return pa.table({**columns, "length": [*map(len, encoded["input_ids"])], **more})


def _pieces(whole: str) -> Iterator[str]:
    """Cut a text at line ends, since a tokenizer needs a hundred times its input's memory."""
    start = 0
    while start < len(whole):
        end = whole.find("\n", start + _PIECE, start + 2 * _PIECE) + 1 or start + 2 * _PIECE
        yield whole[start:end]
        start = end
