"""The parts of a recipe, as frozen dataclasses that check and normalise their own keys.

A new key needs a plain default, which also serves for pickles made before it existed. A recipe or
pickle of version 1 gets that version's defaults here, so that no other code knows of versions.
"""

import copy
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from typing import Annotated, Any

from sparselayers.core.errors import RecipeError
from sparselayers.nn.conversion.kinds import KINDS, rule_types
from sparselayers.pruning.methods import GROWTHS, METHODS
from sparselayers.recipe import sections, steps, values
from sparselayers.recipe.frozen import FrozenDict, freeze
from sparselayers.recipe.reader import read_yaml
from sparselayers.recipe.sections import OMITTED, Subsection, convert_keys, keys_of
from sparselayers.recipe.source import FieldError, LocatedDict, LocatedList, locate, under
from sparselayers.recipe.steps import AUTO
from sparselayers.recipe.values import as_choice, as_fraction, as_tuple, expected

ALL = "all"  # in `types`: every kind but lookup tables
SENSITIVITY = "sensitivity"  # the distribution that is measured
_VERSION = 2
_DEFAULTS_OF_VERSION_1: dict[str, Any] = {
    "types": ("Linear",),
    "method": "magnitude",
    "spare_head": False,
    "keep_rows": False,
}
_DEFAULT_UPDATE_COUNT = 20
_N_OF_M = re.compile(r"[0-9]{1,9}:[0-9]{1,9}")

# These hold an int or a share such as "60%", which `Recipe.for_run` turns into an int.
Step = Annotated[Any, partial(steps.as_steps, minimum=0)]
Steps = Annotated[Any, partial(steps.as_steps, minimum=1)]
Count = Annotated[int, partial(values.as_integer, minimum=1)]
Patterns = Annotated[
    tuple[str, ...], lambda value: as_tuple(value, lambda item, _: values.as_name_pattern(item))
]


def _one_of(*choices: str) -> Any:
    return partial(as_choice, choices=choices)


def _as_every(value: object) -> int | str:
    return value if isinstance(value, str) and value == AUTO else steps.as_steps(value, minimum=1)


@dataclass(frozen=True)
class Schedule:
    """Raise the sparsity from `initial` at step `start` to the rule's own at step `end`.

    `end` is required. `every` defaults to a twentieth of the span, and at least 1.
    """

    type: Annotated[str, _one_of("cubic", "linear")] = "cubic"
    start: Step = 0
    end: Step = OMITTED
    every: Annotated[Any, _as_every] = AUTO
    initial: Annotated[float, as_fraction] = 0.0

    def __post_init__(self) -> None:
        convert_keys(self)
        if self.end is OMITTED:
            raise FieldError("`end` is missing. Give the step that reaches the final sparsity.")
        if steps.is_before(self.end, self.start):
            raise FieldError(f"{self.end} is before start ({self.start}). Swap them.", "end")
        if self.every == AUTO and not steps.shares_in(self):
            every = max(1, (self.end - self.start) // _DEFAULT_UPDATE_COUNT)
            object.__setattr__(self, "every", every)


@dataclass(frozen=True)
class Regrow:
    """Move up to `fraction` of the weights every `every` steps until step `end` (required)."""

    method: Annotated[str, lambda value: as_choice(value, GROWTHS)] = "rigl"
    fraction: Annotated[float, partial(as_fraction, allow_one=True)] = 0.3
    every: Steps = 100
    end: Steps = OMITTED

    def __post_init__(self) -> None:
        convert_keys(self)
        if self.end is OMITTED:
            raise FieldError("`end` is missing. Give the step at which regrowth stops.")
        if steps.is_before(self.end, self.every):
            problem = f"{self.end} is before the first update, at step {self.every}."
            raise FieldError(f"{problem} Raise `end` or lower `every`.", "end")


@dataclass(frozen=True)
class Reconstruct:
    """Train each pruned block toward the dense one's outputs, `epochs` times over the batches.

    The largest step is `rate` × the weight's root mean square × the block's relative error.
    """

    epochs: Count = 3
    rate: Annotated[float, as_fraction] = 0.07

    def __post_init__(self) -> None:
        convert_keys(self)
        if not self.rate:
            raise FieldError("0 would train nothing. Give a share like 0.07, or omit it.", "rate")


@dataclass(frozen=True)
class Structure:
    """Where zeros may fall: "n:m" keeps n of each m inputs; a "block" is n outputs × m inputs."""

    kind: Annotated[str, _one_of("unstructured", "n:m", "block")] = "unstructured"
    n: Count = 1
    m: Count = 1

    def __post_init__(self) -> None:
        convert_keys(self)
        if self.kind == "n:m" and self.n >= self.m:
            raise FieldError(f"{self} removes nothing. N:M keeps N of each M inputs, as in 2:4.")
        if self.kind == "unstructured" and (self.n, self.m) != (1, 1):
            raise FieldError("'unstructured' takes no n or m. Use the kind 'n:m' or 'block'.")

    def __str__(self) -> str:
        sign = {"n:m": ":", "block": "x"}.get(self.kind)
        return f"{self.n}{sign}{self.m}" if sign else self.kind


def _as_structure(value: object) -> Structure:
    if isinstance(value, Structure):
        return value
    if isinstance(value, Mapping):
        given = {key: item for key, item in value.items() if item is not None}
        return sections.from_mapping(Structure, given)
    text = value.strip().lower() if isinstance(value, str) else ""
    if value is None or text in ("unstructured", "none"):
        return Structure()
    if match := re.fullmatch(r"([0-9]{1,9})\s*([:x×])\s*([0-9]{1,9})", text):
        return Structure("n:m" if match[2] == ":" else "block", int(match[1]), int(match[3]))
    fix = ""
    if type(value) is int and 60 < value < 3600:
        fix = f"PyYAML reads {value // 60}:{value % 60} as {value}; quote it, or pass the path."
    raise expected("unstructured, N:M (as in 2:4) or a block size (as in 4x4)", value, fix)


def _as_types(value: object) -> tuple[str, ...]:
    spellings = {prefix + name: name for prefix in ("", "Sparse") for name in rule_types()}
    spellings = {ALL: ALL, **spellings}

    def as_type(item: object, index: int) -> str:
        name = re.sub(r"^(torch\.)?nn\.", "", item) if isinstance(item, str) else item
        for kind in KINDS if isinstance(name, str) and name not in spellings else ():
            if kind.stock and str(name).removeprefix("Sparse") == kind.stock.__name__:
                raise FieldError(
                    f"{name} is one of the layers that `{kind.rule_type}` takes. Write that."
                )
        return spellings[as_choice(name, spellings)]

    return tuple(dict.fromkeys(as_tuple(value, as_type))) or (ALL,)


def _as_sparsity(value: object) -> float:
    if isinstance(value, str) and _N_OF_M.fullmatch(value):
        raise expected("a fraction", value, f"Write `structure: {value}`.")
    return OMITTED if value is None else as_fraction(value)


def _as_method(value: object) -> Any:
    if callable(value):
        return value
    name = value.lower() if isinstance(value, str) else ""
    if name in GROWTHS and name not in METHODS:
        fix = f"Write `regrow: {{method: {name}, end: 4000}}`."
        raise FieldError(f"{name} is a way to regrow, not to prune. {fix}")
    return as_choice(value, METHODS)


@dataclass(frozen=True)
class Rule:
    """Which modules to prune, how far and how.

    `sparsity` is required unless the structure is N:M. `location`, like "recipe.yaml:7", starts
    an error about the rule.
    """

    targets: Patterns = ("*",)
    ignore: Patterns = ()
    types: Annotated[tuple[str, ...], _as_types] = (ALL,)
    sparsity: Annotated[float, _as_sparsity] = OMITTED
    method: Annotated[Any, _as_method] = AUTO
    structure: Annotated[Structure, _as_structure] = Structure()
    distribution: Annotated[str, _one_of("uniform", "global", "erk", SENSITIVITY)] = "uniform"
    schedule: Annotated[Schedule | None, Subsection(Schedule, example="end: 4000")] = None
    regrow: Annotated[Regrow | None, Subsection(Regrow, example="end: 4000")] = None
    location: str = field(default="recipe", compare=False, repr=False)
    pattern_locations: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    reconstruct: Annotated[Reconstruct | None, Subsection(Reconstruct, example="epochs: 3")] = None
    spare_head: Annotated[bool, values.as_flag] = True
    keep_rows: Annotated[bool, values.as_flag] = True

    def __post_init__(self) -> None:
        convert_keys(self)
        if not self.targets:
            raise FieldError("is empty. Name modules, or omit it for all layers.", "targets")
        structure, drop_one = f"the structure {self.structure}", "Remove one of the two."
        if self.structure.kind == "n:m":
            implied = 1 - self.structure.n / self.structure.m
            # Two digits are enough: 1:3 may be written with 0.67.
            if self.sparsity is not OMITTED and abs(self.sparsity - implied) > 0.005:
                problem = f"{self.sparsity:g} contradicts {structure}, which means {implied:g}."
                raise FieldError(f"{problem} Remove `sparsity`.", "sparsity")
            if self.distribution != "uniform":
                problem = f"{self.distribution!r} varies the sparsity, but {structure} fixes it."
                raise FieldError(f"{problem} {drop_one}", "distribution")
            object.__setattr__(self, "sparsity", implied)
        if self.sparsity is OMITTED:
            fix = "Give one, as in `sparsity: 0.9`. In a list, each dash starts a new rule."
            raise FieldError(f"is missing. {fix}", "sparsity")
        if self.regrow and self.structure.kind != "unstructured":
            raise FieldError(f"moving single weights would break {structure}. {drop_one}", "regrow")
        if self.schedule and self.schedule.initial > self.sparsity:
            problem = f"{self.schedule.initial:g} is above the final sparsity {self.sparsity:g}."
            raise FieldError(f"{problem} A schedule only removes weights.", "schedule", "initial")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "keep_rows" in state else state | _old_defaults(state))

    @property
    def uses_calibration(self) -> bool:
        """Whether sample inputs would change the result. Without `method` it can do without."""
        return self.method == AUTO or self.needs_calibration

    @property
    def needs_calibration(self) -> bool:
        return self.calibrated_by is not None

    @property
    def calibrated_by(self) -> str | None:
        """What in this rule needs sample inputs, as the recipe spells it."""
        if METHODS[self.method].is_calibrated:
            return self.method
        if self.distribution == SENSITIVITY:
            return f"`distribution: {SENSITIVITY}`"
        return "reconstruct" if self.reconstruct else None

    def location_of(self, pattern: str) -> str:
        """Where an entry of `targets` or `ignore` was written."""
        return self.pattern_locations.get(pattern, self.location)


def _old_defaults(entry: object) -> dict[str, Any]:
    """What version 1 meant by the keys that a rule leaves out."""
    given = vars(entry) if isinstance(entry, Rule) else entry if isinstance(entry, Mapping) else {}
    return {key: value for key, value in _DEFAULTS_OF_VERSION_1.items() if not given.get(key)}


def _as_rule(entry: object, location: str) -> Rule:
    if isinstance(entry, Rule):
        return entry
    if isinstance(entry, numbers.Real) or (isinstance(entry, str) and entry.endswith("%")):
        entry = {"sparsity": entry}
    rule = sections.from_mapping(Rule, entry, location=location)
    pattern_locations = {
        pattern: locate(entry, key, index, fallback=location)
        for key in ("ignore", "targets")
        for index, pattern in enumerate(getattr(rule, key))
    }
    return replace(rule, pattern_locations=pattern_locations)


@dataclass(frozen=True)
class LayerSpec:
    """An entry of `model:`: a class name and the keyword arguments of its constructor."""

    type: str
    options: Mapping[str, Any] = field(default_factory=dict)
    location: str = field(default="recipe", compare=False, repr=False)
    key_locations: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.type, str):
            with under("type"):
                raise expected("a class name like Linear", self.type)
        options = dict(freeze(self.options))
        if "type" in options:
            raise FieldError("is not a constructor argument. Pass it as LayerSpec(type).", "type")
        if options.get("sparsity") is not None:
            with under("sparsity"):
                options["sparsity"] = as_fraction(options["sparsity"], allow_one=True)
        object.__setattr__(self, "options", FrozenDict(options))

    def location_of(self, key: str) -> str:
        """Where `type` or an option was written."""
        return self.key_locations.get(key, self.location)


def _as_layer(entry: object, location: str) -> LayerSpec:
    if isinstance(entry, LayerSpec):
        return entry
    if isinstance(entry, str):
        return LayerSpec(entry, location=location)
    if not isinstance(entry, Mapping) or "type" not in entry:
        fix = "Write it like {type: Linear, in_features: 8, out_features: 2}."
        raise expected("a layer with a `type` key", entry, fix)
    options = {key: value for key, value in entry.items() if key != "type"}
    return LayerSpec(entry["type"], options, location, dict(getattr(entry, "locations", {})))


def _each(convert: Any, key: str) -> Any:
    """The converter of a list whose entries remember where they were written."""
    return lambda entries: as_tuple(
        entries, lambda entry, n: convert(entry, locate(entries, n, fallback=f"recipe: {key}[{n}]"))
    )


def _as_version(value: object) -> int:
    version = _VERSION if value is None else values.as_integer(value, minimum=1)
    if version > _VERSION:
        raise FieldError(f"this release reads 1 and 2, got {version}. Upgrade sparselayers.")
    return version


@dataclass(frozen=True)
class Recipe:
    """A model to build, rules to prune by and free-form settings for the training script."""

    version: Annotated[int, _as_version] = _VERSION
    model: Annotated[tuple[LayerSpec, ...], _each(_as_layer, "model")] = ()
    prune: Annotated[tuple[Rule, ...], _each(_as_rule, "prune")] = ()
    train: Annotated[Mapping[str, Any], freeze] = field(default_factory=dict)
    location: str = field(default="recipe", compare=False, repr=False)

    def __post_init__(self) -> None:
        entries = self.prune
        convert_keys(self)
        if self.version == 1:
            pairs = zip(self.prune, as_tuple(entries, lambda entry, _: entry), strict=True)
            rules = tuple(replace(rule, **_old_defaults(entry)) for rule, entry in pairs)
            vars(self).update(version=_VERSION, prune=rules)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, version=_VERSION)  # each rule has brought itself up to date

    @property
    def uses_calibration(self) -> bool:
        """False if every rule names a method that needs no sample inputs."""
        return any(rule.uses_calibration for rule in self.prune)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Recipe":
        """Read a YAML or JSON file. Any fault raises `RecipeError` with the file and line."""
        if not isinstance(path, str | os.PathLike):
            raise expected("the path of a recipe file", path)
        data = read_yaml(os.fsdecode(path))
        for key in ("model", "prune"):
            if data.get(key) is not None and not isinstance(data[key], list):
                entry, data[key] = data[key], LocatedList(data.locations[key])
                data[key].append(entry)  # a lone entry keeps its lines
                data[key].locations[0] = data.locations[key]
        return _parse(data, location=os.fsdecode(path))

    def to_dict(self) -> dict[str, Any]:
        """Return plain, JSON-able data from which `as_recipe` makes an equal recipe."""
        return _plain(self)

    def for_run(self, steps: int) -> "Recipe":
        """Return the recipe with shares such as `end: 60%` turned into steps of a run so long."""
        with under("steps"):
            steps = values.as_integer(steps, minimum=1)
        return replace(self, prune=tuple(_rule_for_run(rule, steps) for rule in self.prune))


def _rule_for_run(rule: Rule, run: int) -> Rule:
    try:
        with under("schedule"):
            schedule = steps.in_steps(rule.schedule, run)
        with under("regrow"):
            return replace(rule, schedule=schedule, regrow=steps.in_steps(rule.regrow, run))
    except FieldError as error:
        raise RecipeError(f"{rule.location}: in a run of {run} steps, {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Structure):
        return str(value)
    if isinstance(value, LayerSpec):
        value = {"type": value.type, **value.options}
    elif is_dataclass(value):
        value = {key: getattr(value, key) for key in keys_of(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


RecipeLike = Recipe | Rule | Mapping[str, Any] | float | str | os.PathLike[str]


def as_recipe(recipe: RecipeLike) -> Recipe:
    """Make a `Recipe` of a sparsity, a rule, a mapping (a recipe's or one rule's) or a path."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Rule):
        return Recipe(prune=(recipe,))
    if isinstance(recipe, Mapping):
        return _parse(recipe)
    if isinstance(recipe, numbers.Real):
        return _parse({"sparsity": recipe})
    if isinstance(recipe, str) and not os.path.exists(recipe):
        if _N_OF_M.fullmatch(recipe):
            return _parse({"structure": recipe})
        if values.parse_share(recipe.replace(",", ".")) is not None:  # 0,9 has its own error
            return _parse({"sparsity": recipe})
    if isinstance(recipe, str | os.PathLike):
        return Recipe.load(recipe)
    fix = 'Write {"prune": rules}.' if isinstance(recipe, list | tuple) else ""
    raise expected("a sparsity, a mapping, a path or a Recipe", recipe, fix)


def _parse(data: Mapping[str, Any], location: str = "recipe") -> Recipe:
    try:
        # A newer recipe is bound to have unknown keys, and its version is the better complaint.
        with under("version"):
            version = _as_version(data.get("version"))
        if data.keys() & keys_of(Rule) and data.keys() & keys_of(Recipe) <= {"version"}:
            entry = copy.copy(data) if isinstance(data, LocatedDict) else dict(data)
            entry.pop("version", None)
            rule = _as_rule(entry, locate(data, fallback=location))
            rule = replace(rule, **_old_defaults(entry)) if version == 1 else rule
            return Recipe(prune=(rule,), location=location)
        return sections.from_mapping(Recipe, data, {"prune": Rule}, location=location)
    except FieldError as error:
        raise RecipeError(f"{locate(data, *error.path, fallback=location)}: {error}") from None
