"""A pruning rule and its parts, as frozen dataclasses that check and normalise their own keys.

A new key needs a plain default, which also serves for pickles made before it existed.
"""

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from typing import Annotated, Any

from sparselayers.nn.conversion.kinds import KINDS, rule_types
from sparselayers.recipe import sections, values
from sparselayers.recipe.sections import OMITTED, Count, Patterns, Subsection, convert_keys, one_of
from sparselayers.recipe.source import FieldError, locate
from sparselayers.recipe.values import as_choice, as_fraction, as_tuple, expected

ALL = "all"  # in `types`: every kind but lookup tables
AUTO = "auto"  # the default `method`, and the default `every` while the span is not known yet
SENSITIVITY = "sensitivity"  # the distribution that is measured
N_OF_M = re.compile(r"[0-9]{1,9}:[0-9]{1,9}")
# What `method` may name. `pruning.methods.register` fills both.
METHOD_NAMES: dict[str, bool] = {}  # each with whether it needs calibration data
GROWTH_NAMES: set[str] = set()
_DEFAULTS_OF_VERSION_1: dict[str, Any] = {
    "types": ("Linear",),
    "method": "magnitude",
    "spare_head": False,
    "keep_rows": False,
}
_DEFAULT_UPDATE_COUNT = 20
_EXPONENTS = {"cubic": 3, "linear": 1}  # cubic: Zhu and Gupta 2017
_EARLIEST_STEP = {"start": 0, "end": 1, "every": 1}


def _as_step(value: object, *, minimum: int = 1) -> int | str:
    """A number of steps, or a share of the run such as "60%", which `Recipe.for_run` resolves."""
    if isinstance(value, float) and 0 < value < 1:
        fix = f"For a share of the run, write {value * 100:g}%."
        raise expected("a whole number of steps", value, fix)
    if not (isinstance(value, str) and value.strip().endswith("%")):
        return values.as_integer(value, minimum=minimum)
    share = values.as_share(value)
    return f"{share * 100:.12g}%" if share else values.as_integer(0, minimum=minimum)


def _is_before(one: int | str, other: int | str) -> bool:
    """Whether step `one` comes before `other` in a run of any length."""
    if isinstance(one, str) and isinstance(other, str):
        return values.as_share(one) < values.as_share(other)
    return isinstance(one, int) and isinstance(other, int) and one < other


def shares_in(section: object) -> dict[str, str]:
    """The keys of a `Schedule` or `Regrow` that are given as shares of the run."""
    given = {key: getattr(section, key, None) for key in _EARLIEST_STEP}
    return {key: text for key, text in given.items() if isinstance(text, str) and text != AUTO}


def in_steps(section: Any, run: int) -> Any:
    """A `Schedule` or `Regrow` with its shares turned into steps of a run of `run` steps."""
    shares = {key: values.as_share(text) for key, text in shares_in(section).items()}
    steps = {key: max(_EARLIEST_STEP[key], round(share * run)) for key, share in shares.items()}
    return replace(section, **steps) if steps else section


def _as_every(value: object) -> int | str:
    return value if isinstance(value, str) and value == AUTO else _as_step(value)


@dataclass(frozen=True)
class Schedule:
    """Raise the sparsity from `initial` at step `start` to the rule's own at step `end`.

    `end` is required. `every` defaults to a twentieth of the span, and at least 1.
    """

    type: Annotated[str, one_of(*_EXPONENTS)] = "cubic"
    start: Annotated[Any, partial(_as_step, minimum=0)] = 0
    end: Annotated[Any, partial(_as_step, minimum=0)] = OMITTED
    every: Annotated[Any, _as_every] = AUTO
    initial: Annotated[float, as_fraction] = 0.0

    def __post_init__(self) -> None:
        convert_keys(self)
        if self.end is OMITTED:
            raise FieldError("`end` is missing. Give the step that reaches the final sparsity.")
        if _is_before(self.end, self.start):
            raise FieldError(f"{self.end} is before start ({self.start}). Swap them.", "end")
        if self.every == AUTO and not shares_in(self):
            every = max(1, (self.end - self.start) // _DEFAULT_UPDATE_COUNT)
            object.__setattr__(self, "every", every)


@dataclass(frozen=True)
class Regrow:
    """Move up to `fraction` of the weights every `every` steps until step `end` (required)."""

    method: Annotated[str, lambda value: as_choice(value, sorted(GROWTH_NAMES))] = "rigl"
    fraction: Annotated[float, values.as_share] = 0.3
    every: Annotated[Any, _as_step] = 100
    end: Annotated[Any, _as_step] = OMITTED

    def __post_init__(self) -> None:
        convert_keys(self)
        if self.end is OMITTED:
            raise FieldError("`end` is missing. Give the step at which regrowth stops.")
        if _is_before(self.end, self.every):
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

    kind: Annotated[str, one_of("unstructured", "n:m", "block")] = "unstructured"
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
    if isinstance(value, str) and N_OF_M.fullmatch(value):
        raise expected("a fraction", value, f"Write `structure: {value}`.")
    return OMITTED if value is None else as_fraction(value)


def _as_method(value: object) -> Any:
    if callable(value):
        return value
    name = value.lower() if isinstance(value, str) else ""
    if name in GROWTH_NAMES and name not in METHOD_NAMES:
        fix = f"Write `regrow: {{method: {name}, end: 4000}}`."
        raise FieldError(f"{name} is a way to regrow, not to prune. {fix}")
    return as_choice(value, METHOD_NAMES)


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
    distribution: Annotated[str, one_of("uniform", "global", "erk", SENSITIVITY)] = "uniform"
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
        vars(self).update(state if "keep_rows" in state else state | version_1_defaults(state))

    @property
    def uses_calibration(self) -> bool:
        """Whether sample inputs would change the result. Without `method` it can do without."""
        return self.method == AUTO or self.calibrated_by is not None

    @property
    def calibrated_by(self) -> str | None:
        """What in this rule needs sample inputs, as the recipe spells it."""
        if isinstance(self.method, str) and METHOD_NAMES[self.method]:
            return self.method
        if self.distribution == SENSITIVITY:
            return f"`distribution: {SENSITIVITY}`"
        return "reconstruct" if self.reconstruct else None

    def sparsity_at(self, step: int) -> float | None:
        """The sparsity to prune to, if this is a pruning step. Step 0 is before training."""
        plan = self.schedule
        if step == (plan.end if plan else 0):
            return self.sparsity
        if plan is None or step not in range(plan.start, plan.end, plan.every):
            return None
        remaining = 1 - (step - plan.start) / (plan.end - plan.start)
        return self.sparsity + (plan.initial - self.sparsity) * remaining ** _EXPONENTS[plan.type]

    def regrowth_at(self, step: int) -> float:
        """The share of weights to move: `fraction` at first, then less along a cosine."""
        plan = self.regrow
        if plan is None or step % plan.every or not 0 < step <= plan.end:
            return 0.0
        return plan.fraction * (1 + math.cos(math.pi * (step - plan.every) / plan.end)) / 2

    def location_of(self, pattern: str) -> str:
        """Where an entry of `targets` or `ignore` was written."""
        return self.pattern_locations.get(pattern, self.location)

    def as_data(self) -> dict[str, Any]:
        """Plain data for a pickle, from which `Rule(**data)` makes the rule with its locations."""
        return {key: vars(item) if is_dataclass(item) else item for key, item in vars(self).items()}


def version_1_defaults(entry: object) -> dict[str, Any]:
    """What version 1 meant by the keys that a rule leaves out."""
    given = vars(entry) if isinstance(entry, Rule) else entry if isinstance(entry, Mapping) else {}
    return {key: value for key, value in _DEFAULTS_OF_VERSION_1.items() if not given.get(key)}


def as_rule(entry: object, location: str) -> Rule:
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
