"""Steps of a schedule, which may be written as shares of the run, such as "60%"."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sparselayers.core.errors import RecipeError
from sparselayers.recipe import values

# The default of a schedule's `every`, while its span is not known yet.
AUTO = "auto"
_LEAST = {"start": 0, "end": 1, "every": 1}


def as_steps(value: object, *, minimum: int) -> int | str:
    """A number of steps, or a share of the run in its one spelling."""
    if isinstance(value, float) and 0 < value < 1:
        fix = f"For a share of the run, write {value * 100:g}%."
        raise values.expected("a whole number of steps", value, fix)
    if not (isinstance(value, str) and value.strip().endswith("%")):
        return values.as_integer(value, minimum=minimum)
    share = values.as_fraction(value, allow_one=True)
    return f"{share * 100:.12g}%" if share else values.as_integer(0, minimum=minimum)


def is_before(one: int | str, other: int | str) -> bool:
    """Whether that is so in a run of any length."""
    if isinstance(one, int) and isinstance(other, int):
        return one < other
    return isinstance(one, str) and isinstance(other, str) and _share(one) < _share(other)


def shares_in(section: object) -> dict[str, str]:
    """The keys of a schedule or a regrowth that are shares."""
    given = {key: getattr(section, key, None) for key in _LEAST}
    return {key: text for key, text in given.items() if isinstance(text, str) and text != AUTO}


def in_steps(section: Any, run: int) -> Any:
    """A schedule or a regrowth with its shares turned into steps of a run of that many."""
    steps = {
        key: max(_LEAST[key], round(_share(text) * run)) for key, text in shares_in(section).items()
    }
    return replace(section, **steps) if steps else section


def _share(text: str) -> float:
    return values.as_fraction(text, allow_one=True)


def check_has_no_shares(rules: Iterable[Any]) -> None:
    for rule in rules:
        for key, share in (shares_in(rule.schedule) | shares_in(rule.regrow)).items():
            raise RecipeError(
                f"{rule.location}: `{key}: {share}` is a share of the run, whose length a Pruner "
                "does not know. Give it recipe.for_run(steps) of a sl.Recipe, or write a step."
            )
