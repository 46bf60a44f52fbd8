"""What `sparselayers finetune` reads from a recipe's `train:` section."""

import difflib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

from sparselayers.cli.options import DTYPES
from sparselayers.core.errors import RecipeError
from sparselayers.recipe import Recipe, frozen, sections, values
from sparselayers.recipe.reader import read_yaml
from sparselayers.recipe.sections import Count, Patterns, convert_keys, from_mapping, keys_of
from sparselayers.recipe.source import FieldError, locate
from sparselayers.recipe.values import expected

# Arguments of transformers' Trainer, each with the setting that stands for it.
TRAINER_NAMES = {
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "accumulation",
    "learning_rate": "lr",
    "warmup_steps": "warmup",
    "weight_decay": "weight_decay",
    "seed": "seed",
    "save_steps": "save_every",
    "eval_steps": "eval_every",
}


def _as_number(value: object, *, allow_zero: bool = True) -> float:
    number = values.parse_number(value.strip()) if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        number = math.nan
    if 0 < number < math.inf or (allow_zero and number == 0):
        return float(number)
    what = "a number from 0" if allow_zero else "a number above 0"
    raise expected(what, value, "Write it like 0.5 or 2e-4.")


def _as_amount(value: object, *, minimum: int = 1) -> int | float:
    """A count as an int, or a share as a float."""
    is_percentage = isinstance(value, str) and value.strip().endswith("%")
    if is_percentage or (isinstance(value, float) and 0 < value < 1):
        return values.as_share(value) or values.as_integer(0, minimum=minimum)
    return values.as_integer(value, minimum=minimum)


def _as_name(value: object, index: int = 0) -> str:
    text = getattr(value, "text", value)  # 01 is not 1
    if isinstance(text, bool) or not isinstance(text, str | int | float) or not str(text).strip():
        raise expected("a name", value, 'Write it in quotes, as in "no".')
    return str(text)


_as_positive = partial(_as_number, allow_zero=False)
OptionalCount = Annotated[int | None, partial(values.as_integer, minimum=1)]
Number = Annotated[float, _as_number]
Names = Annotated[tuple[str, ...], partial(values.as_tuple, convert=_as_name)]


@dataclass(frozen=True)
class Distill:
    """The arguments of `sl.Distillation`, and the dtype that the teacher runs in."""

    temperature: Annotated[float, _as_positive] = 2.0
    block_weight: Annotated[float | None, _as_number] = None  # by the kind of output
    label_weight: Number = 0.0
    blocks: Patterns = ()
    dtype: Annotated[str, sections.one_of(*DTYPES)] = "float32"
    cache_gb: Number = 4.0

    def __post_init__(self) -> None:
        convert_keys(self)


def _as_distill(value: object) -> Distill | None:
    if isinstance(value, Distill):
        return value
    if isinstance(value, Mapping):
        return from_mapping(Distill, value)
    return Distill() if values.as_flag(value) else None


@dataclass(frozen=True)
class Settings:
    """docs/finetuning.md has their meanings. An amount is a count if an int, and else a share."""

    steps: OptionalCount = None
    epochs: Annotated[float | None, _as_positive] = None
    batch_size: OptionalCount = None
    batch_tokens: OptionalCount = None
    accumulation: Count = 1
    lr: Annotated[float, _as_positive] = 2e-4
    warmup: Annotated[int | float, partial(_as_amount, minimum=0)] = 0.05
    weight_decay: Number = 0.0
    seed: Annotated[int, partial(values.as_integer, minimum=0)] = 0
    freeze: Patterns = ()
    distill: Annotated[Distill | None, _as_distill] = Distill()
    dropout: Annotated[bool | None, values.as_flag] = None
    calibration_batches: Count = 16
    max_length: OptionalCount = None
    text_column: Names = ()
    label_column: Annotated[str | None, _as_name] = None
    labels: Names = ()
    held_out: Annotated[int | float | None, _as_amount] = None
    eval_every: Annotated[int | float, _as_amount] = 0.25
    save_every: Annotated[int | float, _as_amount] = 0.1
    trainer: Annotated[Mapping[str, Any], frozen.freeze] = field(default_factory=dict)

    def __post_init__(self) -> None:
        convert_keys(self)
        for one, other in (("steps", "epochs"), ("batch_size", "batch_tokens")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise FieldError(f"`{one}` is given too. Remove one of the two.", other)
        if self.seed >= 2**32:
            raise FieldError(f"expected less than 2**32, got {self.seed}.", "seed")
        if len(self.text_column) > 2:
            raise FieldError("expected one column, or two for pairs of texts.", "text_column")
        if self.dropout is None:  # noise only keeps a model from following its teacher
            object.__setattr__(self, "dropout", self.distill is None)

    @property
    def needs_labels(self) -> bool:
        return self.distill is None or self.distill.label_weight > 0


def settings_of(recipe: Recipe, **overrides: Any) -> Settings:
    written = {**_as_written(recipe), **{key: each for key, each in overrides.items() if each}}
    for key, value in written.items():
        if key in TRAINER_NAMES and key not in keys_of(Settings):
            problem = f"unknown key {key!r}. Did you mean {TRAINER_NAMES[key]!r}?"
            raise setting_error(recipe, problem, key)
        if value is None:
            raise setting_error(recipe, "has no value. Give one, or remove the key.", key)
    try:
        return from_mapping(Settings, written, {"distill": Distill})
    except FieldError as error:
        raise setting_error(recipe, error.problem, *error.path) from None


def likely_typos(recipe: Recipe) -> list[str]:
    """A sentence for each key that nearly is a setting. Any other may be for the user's script."""
    written, notes = _as_written(recipe), []
    parts = {(): (written, Settings), ("distill",): (written.get("distill"), Distill)}
    for path, (given, section) in parts.items():
        known = keys_of(section)
        for key in given if isinstance(given, Mapping) else ():
            typed = str(key).lower()
            swapped = [name for name in known if sorted(name) == sorted(typed)]
            close = swapped or difflib.get_close_matches(typed, known, cutoff=0.82)
            if close and key not in known:
                problem = f"`finetune` has no key {key!r}. Did you mean {close[0]!r}?"
                notes.append(f"Likely typo: {setting_error(recipe, problem, *path, key)}")
    return notes


def setting_error(recipe: Recipe, problem: str, *path: str | int) -> RecipeError:
    location = locate(_as_written(recipe), *path, fallback=recipe.location)
    return RecipeError(f"{location}: {FieldError(problem, 'train', *path)}")


def count_of(amount: int | float, whole: int) -> int:
    """A count as it is, or a share of `whole` as a count."""
    return amount if isinstance(amount, int) else math.ceil(round(amount * whole, 6))


def _as_written(recipe: Recipe) -> Mapping[str, Any]:
    """The `train:` section with its lines and spellings, which `recipe.train` does not keep."""
    if recipe.train and os.path.isfile(recipe.location):
        return read_yaml(recipe.location)["train"]
    return recipe.train
