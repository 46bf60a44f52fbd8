"""A whole recipe, and the ways to give one.

One of version 1 gets that version's defaults as it is read, so no later code knows of versions.
"""

import copy
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Annotated, Any

from sparselayers.core.errors import RecipeError
from sparselayers.recipe import sections, values
from sparselayers.recipe.frozen import FrozenDict, freeze
from sparselayers.recipe.reader import read_yaml
from sparselayers.recipe.rules import N_OF_M, Rule, Structure, as_rule, in_steps, version_1_defaults
from sparselayers.recipe.sections import convert_keys, keys_of
from sparselayers.recipe.source import FieldError, LocatedDict, LocatedList, locate, under
from sparselayers.recipe.values import as_tuple, expected

_VERSION = 2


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
                options["sparsity"] = values.as_share(options["sparsity"])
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


def _as_amount(value: Any) -> int | str:
    """A number of blocks, or a share as a percentage, which JSON cannot take for a number."""
    if str(value).strip().endswith("%") or (isinstance(value, float) and 0 < value < 1):
        share = values.as_share(value)
        return f"{share * 100:.12g}%" if share else values.as_integer(0, minimum=1)
    return values.as_integer(value, minimum=1)


def _as_blocks(value: object) -> int | str | tuple[int, ...]:
    if not isinstance(value, list | tuple | range):
        return _as_amount(value)
    blocks = as_tuple(value, lambda each, _: values.as_integer(each, minimum=0))
    if not blocks or list(blocks) != sorted(set(blocks)):
        raise FieldError("expected the blocks to keep in rising order, as in [0, 2, 5].")
    return blocks


def _as_depth(value: object) -> Any:
    if not isinstance(value, Mapping):
        return _as_blocks(value)
    goals = {}
    for name, goal in value.items():
        with under(str(name)):
            goals[values.as_name_pattern(name) if name != "" else ""] = _as_blocks(goal)
    return FrozenDict(goals) or None


@dataclass(frozen=True)
class Recipe:
    """A model to build, rules to prune by and free-form settings for the training script.

    It is read-only. docs/recipes.md lists the keys of a rule.

    Args:
        version: 2, or 1 for the defaults of sparselayers 0.1.
        model: The layers for `sl.build`, each a class name or a mapping with `type`.
        prune: The rules, each a sparsity or a mapping. The last one that matches a module wins.
        train: Any data that JSON can hold.
        location: What errors call the recipe, such as its file's name.
        depth: What to keep of each stack of repeated blocks: a share such as "50%", a count or a
            list of blocks. A mapping gives one of these for each stack that it names.

    Raises:
        RecipeError: A key is unknown, or a value is invalid.

    Example:
        >>> recipe = sl.Recipe(prune=[{"sparsity": "90%", "schedule": {"end": "60%"}}])
        >>> recipe.prune[0].sparsity, recipe.for_run(1000).prune[0].schedule.end
        (0.9, 600)
    """

    version: Annotated[int, _as_version] = _VERSION
    model: Annotated[tuple[LayerSpec, ...], _each(_as_layer, "model")] = ()
    prune: Annotated[tuple[Rule, ...], _each(as_rule, "prune")] = ()
    train: Annotated[Mapping[str, Any], freeze] = field(default_factory=dict)
    location: str = field(default="recipe", compare=False, repr=False)
    depth: Annotated[Any, _as_depth] = None

    def __post_init__(self) -> None:
        entries = self.prune
        convert_keys(self)
        if self.version == 1:
            pairs = zip(self.prune, as_tuple(entries, lambda entry, _: entry), strict=True)
            rules = tuple(replace(rule, **version_1_defaults(entry)) for rule, entry in pairs)
            vars(self).update(version=_VERSION, prune=rules)

    def __getstate__(self) -> dict[str, Any]:
        rules = [rule.as_data() for rule in self.prune]
        layers = [*map(vars, self.model)]
        return vars(self) | {"model": layers, "prune": rules, "depth": _plain(self.depth)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, version=_VERSION, train=freeze(state["train"]))
        vars(self)["depth"] = self.depth and _as_depth(self.depth)
        for key, cls in (("model", LayerSpec), ("prune", Rule)):  # older pickles hold the objects
            vars(self)[key] = tuple(cls(**x) if isinstance(x, dict) else x for x in state[key])

    @property
    def uses_calibration(self) -> bool:
        """False if every rule names a method that needs no sample inputs, with no `depth`."""
        return self.depth is not None or any(rule.uses_calibration for rule in self.prune)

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
        return {key: each for key, each in _plain(self).items() if each is not None}

    def for_run(self, steps: int) -> "Recipe":
        """Return the recipe with shares such as `end: 60%` turned into steps of a run so long."""
        with under("steps"):
            steps = values.as_integer(steps, minimum=1)
        return replace(self, prune=tuple(_rule_for_run(rule, steps) for rule in self.prune))


def _rule_for_run(rule: Rule, run: int) -> Rule:
    try:
        with under("schedule"):
            schedule = in_steps(rule.schedule, run)
        with under("regrow"):
            return replace(rule, schedule=schedule, regrow=in_steps(rule.regrow, run))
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
        if N_OF_M.fullmatch(recipe):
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
        if data.keys() & keys_of(Rule) and data.keys() & keys_of(Recipe) <= {"version", "depth"}:
            entry = copy.copy(data) if isinstance(data, LocatedDict) else dict(data)
            entry.pop("version", None)
            depth = entry.pop("depth", None)
            rule = as_rule(entry, locate(data, fallback=location))
            rule = replace(rule, **version_1_defaults(entry)) if version == 1 else rule
            return Recipe(prune=(rule,), location=location, depth=depth)
        return sections.from_mapping(Recipe, data, {"prune": Rule}, location=location)
    except FieldError as error:
        raise RecipeError(f"{locate(data, *error.path, fallback=location)}: {error}") from None
