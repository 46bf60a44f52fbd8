"""Match labels, as people type them, to a model's classes."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping

from sparselayers.cli.console import CommandError
from sparselayers.recipe.values import show, suggest

# A spreadsheet may write 1 as 1.0 or 1E+00.
_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,9})(?:[.,]0{1,2}|(?:[.,]0+)?e\+?0+)?")


def _normalized(label: str) -> str:
    text = unicodedata.normalize("NFKC", label).strip().casefold()
    number = _WHOLE_NUMBER.fullmatch(text)
    return str(int(number[1])) if number else re.sub(r"[\s_-]+", " ", text)


class Labels:
    """A label is a class's name in any case, one of its comma-separated synonyms, or its index."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = {index: str(name) for index, name in names.items()}
        whole, synonyms = defaultdict(list), defaultdict(list)
        for index, name in self._names.items():
            whole[_normalized(name)].append(index)
            for synonym in {_normalized(part) for part in name.split(",")}:
                synonyms[synonym].append(index)
        # Where classes are called 1 to 5, the label 0 is a mistake and not the first of them.
        self._takes_indices = not all(_WHOLE_NUMBER.fullmatch(name) for name in whole)
        indices = {str(index): [index] for index in self._names if self._takes_indices}
        self._classes = {**synonyms, **indices, **whole}

    def index_of(self, label: str, where: str) -> int:
        found = self._classes.get(_normalized(label), [])
        if len(found) > 1:  # classes may differ in case alone
            found = [index for index in found if self._names[index] == label] or found
        if len(found) == 1:
            return found[0]
        if found:
            raise CommandError(
                f"{where}: the label {show(label)} fits the classes {found}. Write the number of "
                "the one that is meant."
            )
        problem = f"unknown label {show(label)}" if label else "the label is missing"
        numbers = f" The numbers 0 to {len(self._names) - 1} work too." * self._takes_indices
        raise CommandError(
            f"{where}: {problem}. {suggest(label, self._names.values())}{numbers} To use other "
            "names, list them in the classes' order as `train: {labels: [...]}`."
        )
