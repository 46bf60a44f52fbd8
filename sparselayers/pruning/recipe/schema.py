"""The parts of a recipe, as frozen dataclasses that check and normalise their own fields."""

from __future__ import annotations

import dataclasses
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sparselayers.core.errors import RecipeError
from sparselayers.pruning.recipe.frozen import freeze, thaw
from sparselayers.pruning.recipe.reader import read_yaml
from sparselayers.pruning.recipe.sections import (
    convert_field,
    from_mapping,
    keys_of,
    optional_section,
)
from sparselayers.pruning.recipe.source import FieldError, locate, under
from sparselayers.pruning.recipe.values import (
    as_choice,
    as_fraction,
    as_integer,
    as_list,
    as_name_patterns,
    parse_number,
    parse_percentage,
    show,
)

_VERSION = 1
_METHODS = ("magnitude", "random", "wanda", "sparsegpt")
_DISTRIBUTIONS = ("uniform", "global", "erk")
_LAYER_TYPES = ("Linear", "Embedding", "EmbeddingBag")
_DEFAULT_UPDATE_COUNT = 20
_N_OF_M = re.compile(r"[0-9]{1,9}:[0-9]{1,9}")
# Stands for a field that is required or derived from the others; no instance keeps it.
_OMITTED: Any = ...


@dataclass(frozen=True)
class Schedule:
    """Raise the sparsity from `initial` at step `start` to the rule's own at step `end`.

    `end` is required. `every` defaults to a twentieth of the span, and at least 1.
    """

    type: Literal["cubic", "linear"] = "cubic"
    start: int = 0
    end: int = _OMITTED
    every: int = _OMITTED
    initial: float = 0.0

    def __post_init__(self) -> None:
        convert_field(self, "type", as_choice, choices=("cubic", "linear"))
        convert_field(self, "start", as_integer, minimum=0)
        if self.end is _OMITTED:
            raise FieldError("`end` is missing. Give the step that reaches the final sparsity.")
        convert_field(self, "end", as_integer, minimum=0)
        if self.end < self.start:
            raise FieldError(f"{self.end} is before start ({self.start}). Swap them.", "end")
        if self.every is _OMITTED:
            every = max(1, (self.end - self.start) // _DEFAULT_UPDATE_COUNT)
            object.__setattr__(self, "every", every)
        convert_field(self, "every", as_integer, minimum=1)
        convert_field(self, "initial", as_fraction)


@dataclass(frozen=True)
class Regrow:
    """Move up to `fraction` of the weights every `every` steps until step `end` (required)."""

    method: Literal["rigl", "set"] = "rigl"
    fraction: float = 0.3
    every: int = 100
    end: int = _OMITTED

    def __post_init__(self) -> None:
        convert_field(self, "method", as_choice, choices=("rigl", "set"))
        convert_field(self, "fraction", as_fraction, allow_one=True)
        convert_field(self, "every", as_integer, minimum=1)
        if self.end is _OMITTED:
            raise FieldError("`end` is missing. Give the step at which regrowth stops.")
        convert_field(self, "end", as_integer, minimum=1)
        if self.end < self.every:
            raise FieldError(
                f"{self.end} is before the first update, at step {self.every}. "
                "Raise `end` or lower `every`.",
                "end",
            )


@dataclass(frozen=True)
class Structure:
    """Where zeros may fall: "n:m" keeps n of each m inputs; a "block" is n outputs × m inputs."""

    kind: Literal["unstructured", "n:m", "block"] = "unstructured"
    n: int = 1
    m: int = 1

    def __post_init__(self) -> None:
        convert_field(self, "kind", as_choice, choices=("unstructured", "n:m", "block"))
        convert_field(self, "n", as_integer, minimum=1)
        convert_field(self, "m", as_integer, minimum=1)
        if self.kind == "n:m" and self.n >= self.m:
            raise FieldError(f"{self} removes nothing. N:M keeps N of each M inputs, as in 2:4.")
        if self.kind == "unstructured" and (self.n, self.m) != (1, 1):
            raise FieldError("'unstructured' takes no n or m. Use the kind 'n:m' or 'block'.")

    def __str__(self) -> str:
        if self.kind == "unstructured":
            return self.kind
        return f"{self.n}:{self.m}" if self.kind == "n:m" else f"{self.n}x{self.m}"


@dataclass(frozen=True)
class Rule:
    """Which modules to prune, how far and how.

    `sparsity` is required unless the structure is N:M. `types` holds "Linear", "Embedding" or
    "EmbeddingBag" (Sparse spellings become these), and is empty when the rule does not say.
    `location`, like "recipe.yaml:7", starts an error about the rule; see also `location_of`.
    """

    targets: tuple[str, ...] = ("*",)
    ignore: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    sparsity: float = _OMITTED
    method: Literal["magnitude", "random", "wanda", "sparsegpt"] = "magnitude"
    structure: Structure = field(default_factory=Structure)
    distribution: Literal["uniform", "global", "erk"] = "uniform"
    schedule: Schedule | None = None
    regrow: Regrow | None = None
    location: str = field(default="recipe", compare=False, repr=False)
    pattern_locations: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        convert_field(self, "targets", as_name_patterns)
        if not self.targets:
            raise FieldError("is empty. Name modules, or omit it for all linear layers.", "targets")
        convert_field(self, "ignore", as_name_patterns)
        convert_field(self, "types", _as_layer_types)
        if isinstance(self.method, str) and (name := self.method.lower()) in ("rigl", "set"):
            fix = f"Write `regrow: {{method: {name}, end: 4000}}`."
            raise FieldError(f"{name} is a way to regrow, not to prune. {fix}", "method")
        convert_field(self, "method", as_choice, choices=_METHODS)
        convert_field(self, "structure", _as_structure)
        convert_field(self, "distribution", as_choice, choices=_DISTRIBUTIONS)
        convert_field(self, "schedule", optional_section, section=Schedule)
        convert_field(self, "regrow", optional_section, section=Regrow)
        convert_field(self, "sparsity", _as_sparsity, structure=self.structure)
        self._check_combinations()

    def location_of(self, pattern: str) -> str:
        """Where an entry of `targets` or `ignore` was written."""
        return self.pattern_locations.get(pattern, self.location)

    def _check_combinations(self) -> None:
        if self.structure.kind == "n:m" and self.distribution != "uniform":
            raise FieldError(
                f"{self.distribution!r} varies the sparsity by layer, but the structure "
                f"{self.structure} fixes it. Remove one of the two.",
                "distribution",
            )
        if self.regrow is not None and self.structure.kind != "unstructured":
            raise FieldError(
                f"moving single weights would break the structure {self.structure}. "
                "Remove one of the two.",
                "regrow",
            )
        if self.schedule is not None and self.schedule.initial > self.sparsity:
            raise FieldError(
                f"{self.schedule.initial:g} is above the final sparsity {self.sparsity:g}. "
                "Lower it: a schedule only removes weights.",
                "schedule",
                "initial",
            )


@dataclass(frozen=True)
class LayerSpec:
    """An entry of `model:`: a class name and the keyword arguments of its constructor."""

    type: str
    options: Mapping[str, Any] = field(default_factory=dict)
    location: str = field(default="recipe", compare=False, repr=False)
    key_locations: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.type, str):
            raise FieldError(f"expected a class name like Linear, got {show(self.type)}.", "type")
        options = dict(freeze(self.options))
        if "type" in options:
            raise FieldError("is not a constructor argument. Pass it as LayerSpec(type).", "type")
        if options.get("sparsity") is not None:
            with under("sparsity"):
                options["sparsity"] = as_fraction(options["sparsity"], allow_one=True)
        object.__setattr__(self, "options", freeze(options))

    def location_of(self, key: str) -> str:
        """Where `type` or an option was written."""
        return self.key_locations.get(key, self.location)


@dataclass(frozen=True)
class Recipe:
    """A model to build, rules to prune by and free-form settings for the training script."""

    version: int = _VERSION
    model: tuple[LayerSpec, ...] = ()
    prune: tuple[Rule, ...] = ()
    train: Mapping[str, Any] = field(default_factory=dict)
    location: str = field(default="recipe", compare=False, repr=False)

    def __post_init__(self) -> None:
        convert_field(self, "version", _as_version)
        convert_field(self, "model", _as_layers)
        convert_field(self, "prune", _as_rules)
        convert_field(self, "train", freeze)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Recipe:
        """Read a YAML or JSON file. Any fault raises `RecipeError` with the file and line."""
        if not isinstance(path, str | os.PathLike):
            raise RecipeError(f"expected the path of a recipe file, got {show(path)}.")
        data = read_yaml(path)
        data.wrap_in_list("model")
        data.wrap_in_list("prune")
        return _parse(data, location=os.fsdecode(path))

    def to_dict(self) -> dict[str, Any]:
        """Return plain, JSON-able data from which `as_recipe` makes an equal recipe."""
        return {
            "version": self.version,
            "model": [{"type": layer.type, **thaw(layer.options)} for layer in self.model],
            "prune": [_rule_to_dict(rule) for rule in self.prune],
            "train": thaw(self.train),
        }


RecipeLike = Recipe | Rule | Mapping[str, Any] | float | str | os.PathLike[str]


def as_recipe(recipe: RecipeLike) -> Recipe:
    """Make a `Recipe` of a sparsity, a rule, a mapping (a recipe's or one rule's) or a path."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Rule):
        return Recipe(prune=(recipe,))
    if isinstance(recipe, Mapping):
        return _parse(recipe)
    if isinstance(recipe, numbers.Real) or _spells_sparsity(recipe):
        return _parse({"sparsity": recipe})
    if isinstance(recipe, str) and _N_OF_M.fullmatch(recipe) and not os.path.exists(recipe):
        return _parse({"structure": recipe})
    if isinstance(recipe, str | os.PathLike):
        return Recipe.load(recipe)
    advice = ' Write {"prune": rules}.' if isinstance(recipe, list | tuple) else ""
    raise RecipeError(
        f"expected a sparsity, a mapping, a path or a Recipe, got {show(recipe)}.{advice}"
    )


def _spells_sparsity(text: object) -> bool:
    if not isinstance(text, str) or os.path.exists(text):
        return False
    text = text.replace(",", ".")  # so that 0,9 gets its own error, and not "no such file"
    return parse_number(text) is not None or parse_percentage(text) is not None


def _parse(data: Mapping[str, Any], location: str = "recipe") -> Recipe:
    try:
        # A newer recipe is bound to have unknown keys, and its version is the better complaint.
        if data.get("version") is not None:
            with under("version"):
                _as_version(data["version"])
        if data.keys() & keys_of(Rule) and not data.keys() & keys_of(Recipe):
            return Recipe(prune=(_as_rule(data, locate(data, (), location)),), location=location)
        return from_mapping(Recipe, data, children={"prune": Rule}, location=location)
    except FieldError as error:
        raise RecipeError(f"{locate(data, error.path, location)}: {error}") from None


def _as_version(value: object) -> int:
    version = as_integer(value, minimum=1)
    if version != _VERSION:
        raise FieldError(f"this release reads {_VERSION}, got {version}. Upgrade sparselayers.")
    return version


def _as_layers(entries: object) -> tuple[LayerSpec, ...]:
    layers = []
    for index, entry in enumerate(as_list(entries)):
        with under(index):
            layers.append(_as_layer(entry, locate(entries, [index], f"recipe: model[{index}]")))
    return tuple(layers)


def _as_layer(entry: object, location: str) -> LayerSpec:
    if isinstance(entry, LayerSpec):
        return entry
    if isinstance(entry, str):
        return LayerSpec(entry, location=location)
    if not isinstance(entry, Mapping) or "type" not in entry:
        raise FieldError(
            f"expected a layer with a `type` key, got {show(entry)} without one. "
            "Write it like {type: Linear, in_features: 8, out_features: 2}."
        )
    options = {key: value for key, value in entry.items() if key != "type"}
    return LayerSpec(entry["type"], options, location, dict(getattr(entry, "locations", {})))


def _as_rules(entries: object) -> tuple[Rule, ...]:
    rules = []
    for index, entry in enumerate(as_list(entries)):
        with under(index):
            rules.append(_as_rule(entry, locate(entries, [index], f"recipe: prune[{index}]")))
    return tuple(rules)


def _as_rule(entry: object, location: str) -> Rule:
    if isinstance(entry, Rule):
        return entry
    if isinstance(entry, numbers.Real) or (isinstance(entry, str) and entry.endswith("%")):
        entry = {"sparsity": entry}
    children = {"schedule": Schedule, "regrow": Regrow}
    rule = from_mapping(Rule, entry, children=children, location=location)
    pattern_locations = {
        pattern: locate(entry, [key, index], location)
        for key in ("ignore", "targets")
        for index, pattern in enumerate(getattr(rule, key))
    }
    return dataclasses.replace(rule, pattern_locations=pattern_locations)


def _as_layer_types(value: object) -> tuple[str, ...]:
    spellings = (*_LAYER_TYPES, *(f"Sparse{name}" for name in _LAYER_TYPES))
    types = []
    for index, item in enumerate(as_list(value)):
        with under(index):
            name = re.sub(r"^(torch\.)?nn\.", "", item) if isinstance(item, str) else item
            types.append(as_choice(name, spellings).removeprefix("Sparse"))
    return tuple(dict.fromkeys(types))


def _as_structure(value: object) -> Structure:
    if isinstance(value, Structure):
        return value
    if isinstance(value, Mapping):
        return from_mapping(Structure, value)
    if isinstance(value, str):
        text = value.strip().lower()
        if text in ("unstructured", "none"):
            return Structure()
        if match := re.fullmatch(r"([0-9]{1,9})\s*([:x×])\s*([0-9]{1,9})", text):
            return Structure("n:m" if match[2] == ":" else "block", int(match[1]), int(match[3]))
    advice = ""
    if type(value) is int and 60 < value < 3600:
        advice = f" PyYAML reads {value // 60}:{value % 60} as {value}; quote it, or pass the path."
    raise FieldError(
        f"expected unstructured, N:M (as in 2:4) or a block size (as in 4x4), got {show(value)}."
        + advice
    )


def _as_sparsity(value: object, structure: Structure) -> float:
    if structure.kind != "n:m":
        if value is _OMITTED:
            raise FieldError(
                "is missing. Give the fraction to remove, as in `sparsity: 0.9`. "
                "In a list, each dash starts a new rule."
            )
        if isinstance(value, str) and _N_OF_M.fullmatch(value):
            raise FieldError(f"expected a fraction, got {value}. Write `structure: {value}`.")
        return as_fraction(value)
    implied = 1 - structure.n / structure.m
    # Two digits are enough: 1:3 may be written with 0.67.
    if value is not _OMITTED and abs(as_fraction(value) - implied) > 0.005:
        raise FieldError(
            f"{show(value)} contradicts the structure {structure}, which means {implied:g}. "
            "Remove `sparsity`."
        )
    return implied


def _rule_to_dict(rule: Rule) -> dict[str, Any]:
    return {
        "targets": list(rule.targets),
        "ignore": list(rule.ignore),
        "types": list(rule.types),
        "sparsity": rule.sparsity,
        "method": rule.method,
        "structure": str(rule.structure),
        "distribution": rule.distribution,
        "schedule": dataclasses.asdict(rule.schedule) if rule.schedule else None,
        "regrow": dataclasses.asdict(rule.regrow) if rule.regrow else None,
    }
