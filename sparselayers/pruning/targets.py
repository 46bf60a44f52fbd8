"""Match a recipe's rules to a model's modules, without changing either."""

from __future__ import annotations

import difflib
import fnmatch
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sparselayers.core.errors import RecipeError
from sparselayers.nn.change import check_can_change
from sparselayers.nn.convert import SKIP_NOTE
from sparselayers.nn.entries import is_mostly_zero
from sparselayers.nn.kinds import Kind, kind_of
from sparselayers.nn.obstacles import obstacle, weight_like_names, why_no_kind
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.nn.ties import find_ties
from sparselayers.pruning.methods import GROWTHS, METHODS
from sparselayers.pruning.recipe import Rule
from sparselayers.pruning.structures import why_not_divisible

Names = Mapping[nn.Module, Sequence[str]]  # a module that is used twice has two names


@dataclass(frozen=True)
class Target:
    name: str
    module: nn.Module
    number: int  # its place in the model, which tells its random numbers from the others'
    weight_name: str = "weight"

    @property
    def slot(self) -> Slot:
        return Slot(self.module, self.weight_name)


@dataclass
class Selection:
    """The targets of each rule that has any, and the modules that have to stay as they are."""

    groups: list[tuple[Rule, list[Target]]] = field(default_factory=list)
    skipped: dict[nn.Module, str] = field(default_factory=dict)

    @property
    def targets(self) -> list[Target]:
        return [target for _, targets in self.groups for target in targets]

    def leave_notes(self) -> None:
        for target in self.targets:
            vars(target.module).pop(SKIP_NOTE, None)
        for module, reason in self.skipped.items():
            vars(module)[SKIP_NOTE] = reason


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside (D)DP or torch.compile, whose prefixes are no part of a layer's name."""
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def select_by_rules(
    model: nn.Module, rules: Sequence[Rule], optimizers: Sequence[Optimizer]
) -> Selection:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    winners: dict[nn.Module, int] = {}
    matches = [_modules_of(rule, names) for rule in rules]
    for index, modules in enumerate(matches):
        winners.update(dict.fromkeys(modules, index))
    for index in sorted(set(range(len(rules))) - set(winners.values())):
        cause = (
            "later rules take all its modules, and the last rule wins. Put general rules first"
            if matches[index]
            else "it ignores all its targets"
        )
        warnings.warn(f"{rules[index].location}: this rule does nothing: {cause}.", stacklevel=3)
    ties = find_ties(model)
    selection = Selection([(rule, []) for rule in rules])
    for number, module in enumerate(names):
        if module not in winners:
            continue
        rule, targets = selection.groups[winners[module]]
        if _prunable_kind(module) is None:
            selection.skipped[module] = why_no_kind(module)
            continue
        structure = (rule.structure.kind, rule.structure.n, rule.structure.m)
        for target in _targets_in(names[module][0], module, number):
            slot = target.slot
            reason = obstacle(slot, ties) or why_not_divisible(slot.layout.matrix_shape, *structure)
            if reason:
                selection.skipped[module] = reason
            else:
                _check_method(rule, target)
                _check_target(target, optimizers)
                targets.append(target)
    selection.groups = [(rule, targets) for rule, targets in selection.groups if targets]
    return selection


def select_mostly_zero(model: nn.Module, optimizers: Sequence[Optimizer]) -> Selection:
    """The stock linear layers that are at least half zeros, under a rule that removes no more."""
    ties, targets, skipped = find_ties(model), [], {}
    for number, (name, module) in enumerate(model.named_modules()):
        if (kind := _prunable_kind(module)) is None:
            if any(
                _is_pruned(Slot(module, key.removesuffix("_orig")))
                for key in weight_like_names(module)
            ):
                skipped[module] = why_no_kind(module)
            continue
        for target in _targets_in(name, module, number):
            if (slot := target.slot).is_sparse:
                continue
            if (reason := obstacle(slot, ties)) is None:
                _check_has_data(target)
            if not _is_pruned(slot):
                continue
            if reason:
                skipped[module] = reason
            elif slot.mask is not None and not is_mostly_zero(slot.mask):
                skipped[module] = "its mask leaves less than half of it zero"
            elif not kind.is_default:
                skipped[module] = "an embedding table is converted only by a rule that asks for it"
            else:
                _check_target(target, optimizers)
                targets.append(target)
    return Selection([(Rule(sparsity=0.0), targets)], skipped)


def _targets_in(path: str, module: nn.Module, number: int) -> list[Target]:
    slots = slots_of(module)
    for slot in slots:
        if slot.is_sharded:
            check_can_change(slot)
    return [Target(slot.label(path), module, number, slot.name) for slot in slots]


def _is_pruned(slot: Slot) -> bool:
    # A parametrization is not run for this, since some update their state when they are.
    weight = slot.parameter
    has_data = type(weight) is nn.Parameter and not weight.is_meta
    return slot.mask is not None or (has_data and is_mostly_zero(weight))


def _prunable_kind(module: nn.Module) -> Kind | None:
    kind = kind_of(module)
    return kind if kind and kind.rule_type else None


def _modules_of(rule: Rule, names: Names) -> set[nn.Module]:
    chosen: set[nn.Module] = set()
    for pattern in rule.targets:
        matched = _matching(pattern, names)
        taken = {module for module in matched if _takes(rule, module, pattern in names[module])}
        if not taken:
            raise _no_match(rule, "target", pattern, matched, names)
        chosen |= taken
    for pattern in rule.ignore:
        matched = _matching(pattern, names)
        if not any(_is_layer(module) for module in matched):
            raise _no_match(rule, "ignore entry", pattern, matched, names)
        chosen.difference_update(matched)
    return chosen


def _matching(pattern: str, names: Names) -> list[nn.Module]:
    is_regex = pattern.startswith("re:")
    regex = re.compile(pattern.removeprefix("re:") if is_regex else fnmatch.translate(pattern))
    return [
        module
        for module, aliases in names.items()
        if any(name == pattern or regex.fullmatch(name) for name in aliases)
    ]


def _takes(rule: Rule, module: nn.Module, is_named: bool) -> bool:
    """Whether the rule prunes a module that its pattern matches, or reports that it cannot."""
    kind = _prunable_kind(module)
    if rule.types:
        return kind is not None and kind.rule_type in rule.types
    if is_named:
        return _is_layer(module)
    return kind.is_default if kind else bool(weight_like_names(module))


def _is_layer(module: nn.Module) -> bool:
    return not module._modules or kind_of(module) is not None or bool(weight_like_names(module))


def _no_match(
    rule: Rule, role: str, pattern: str, matched: Sequence[nn.Module], names: Names
) -> RecipeError:
    start = f"{rule.location_of(pattern)}: {role} {pattern!r} matches"
    if not matched:
        layers = (name for module in names if _prunable_kind(module) for name in names[module])
        return RecipeError(f"{start} no module. {_closest(pattern, layers)}")
    if not any(_is_layer(module) for module in matched):
        advice = f"For the layers inside, write {pattern + '.*'!r}."
    elif not rule.types and (tables := [kind for kind in map(_prunable_kind, matched) if kind]):
        advice = f"To prune embeddings by a wildcard, add `types: [{tables[0].rule_type}]`."
    else:
        advice = f"This rule takes {' and '.join(rule.types or ['linear'])} layers."
    found = ", ".join(list(dict.fromkeys(type(module).__name__ for module in matched))[:5])
    return RecipeError(f"{start} no layer to prune, only {found}. {advice}")


def _closest(pattern: str, layer_names: Iterable[str]) -> str:
    names = list(layer_names)
    if not names:
        return "The model has no linear or embedding layer."
    if any(name.endswith(f".{pattern}") for name in names):
        return f"A pattern must match the whole name: write {'*.' + pattern!r}."
    if pattern.removesuffix(".weight") in names:
        return f"Name the module, not its weight: {pattern.removesuffix('.weight')!r}."
    return f"Closest: {difflib.get_close_matches(pattern, names, n=1, cutoff=0)[0]!r}."


def _check_method(rule: Rule, target: Target) -> None:
    if not target.slot.kind.is_table:
        return
    start = f"{rule.location}: {target.name!r} is an embedding table, and"
    if METHODS[rule.method].is_calibrated:
        raise RecipeError(
            f"{start} {rule.method} prunes only linear layers. Give it a rule of its own, "
            "with `method: magnitude`."
        )
    if rule.regrow is not None and GROWTHS[rule.regrow.method].needs_gradient:
        raise RecipeError(
            f"{start} {rule.regrow.method} regrows only linear layers. Give it a rule of its own, "
            "with `regrow: {method: set}`."
        )


def _check_has_data(target: Target) -> None:
    if target.slot.parameter.is_meta:
        raise ValueError(
            f"expected weights to prune, but those of {target.name!r} are on device meta. "
            "Load them first, or build the model from sparse layers."
        )


def _check_target(target: Target, optimizers: Sequence[Optimizer]) -> None:
    _check_has_data(target)
    check_can_change(target.slot, optimizers)
