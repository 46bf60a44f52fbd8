"""The weights that a recipe's rules prune in a model, found without changing either."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sparselayers.core.errors import RecipeError, warn
from sparselayers.nn.conversion.adapters import adapters
from sparselayers.nn.conversion.change import check_can_change
from sparselayers.nn.conversion.convert import SKIP_NOTE, check_is_module
from sparselayers.nn.conversion.kinds import Kind, kind_of
from sparselayers.nn.conversion.obstacles import obstacle, weight_like_names, why_no_kind
from sparselayers.nn.conversion.ties import find_ties, why_not_with_ties
from sparselayers.nn.entries import is_mostly_zero
from sparselayers.nn.formats.weight import sparse_weights
from sparselayers.nn.slot import Slot, slots_of
from sparselayers.pruning.allocation.structures import why_not_divisible
from sparselayers.pruning.methods import GROWTHS, METHODS
from sparselayers.pruning.selection.matching import ADAPTER, Match, Matcher, prunable_kind
from sparselayers.recipe import Rule
from sparselayers.recipe.rules import ALL

_DENSE = 0.85  # chance or a padding row leaves at least this share of a weight nonzero


@dataclass(frozen=True)
class Target:
    name: str
    module: nn.Module
    number: int  # its place in the model, which tells its random numbers from the others'
    weight_name: str = "weight"
    tied: tuple[Slot, ...] = ()  # all the holders of a tied weight

    @property
    def slot(self) -> Slot:
        return Slot(self.module, self.weight_name)

    def as_data(self) -> dict[str, Any]:
        return vars(self) | {"tied": [*map(tuple, self.tied)]}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Target:
        return replace(cls(**data), tied=tuple(Slot(*each) for each in data["tied"]))

    @property
    def holds_table(self) -> bool:
        return any(slot.kind.is_table for slot in (self.slot, *self.tied))


@dataclass
class Selection:
    """The targets of each rule that has any, and the modules that have to stay as they are."""

    groups: list[tuple[Rule, list[Target]]] = field(default_factory=list)
    skipped: dict[nn.Module, str] = field(default_factory=dict)

    @property
    def targets(self) -> list[Target]:
        return [target for _, targets in self.groups for target in targets]

    @property
    def pairs(self) -> list[tuple[Rule, Target]]:
        return [(rule, target) for rule, targets in self.groups for target in targets]

    @property
    def rules(self) -> list[Rule]:
        return [rule for rule, _ in self.groups]

    def record_skipped(self, masked: Collection[Target]) -> None:
        """Store on each skipped module why it was, for `summary` to show."""
        for slot in (slot for target in self.targets for slot in (target.slot, *target.tied)):
            vars(slot.module).pop(SKIP_NOTE, None)
        for module, reason in self.skipped.items():
            vars(module)[SKIP_NOTE] = reason
        for slot in (slot for target in masked for slot in (target.slot, *target.tied)):
            vars(slot.module).pop(SKIP_NOTE, None)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside (D)DP or torch.compile, whose prefixes are no part of a layer's name."""
    check_is_module(model)
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def select_by_rules(
    model: nn.Module, rules: Sequence[Rule], optimizers: Sequence[Optimizer]
) -> Selection:
    matcher = Matcher(model)
    matches = [matcher.match(rule) for rule in rules]
    rule_of = {module: index for index, match in enumerate(matches) for module in match.taken}
    for error in filter(None, (match.type_error for match in matches)):
        if not rule_of:
            raise error
        warn(str(error))
    for index in sorted(set(range(len(rules))) - set(rule_of.values())):
        start = f"{rules[index].location}: this rule does nothing"
        if matches[index].taken:
            cause = "later rules take all its modules, and the last rule wins"
            warn(f"{start}: {cause}. Put general rules first.")
        elif not matches[index].left:  # otherwise the report gives the reason
            warn(f"{start}: it ignores all its targets.")
    selection = Selection([(rule, []) for rule in rules])
    for module, why in (item for match in matches for item in match.left.items()):
        if module not in rule_of and not sparse_weights(module):
            selection.skipped[module] = why
    ties, joined, verdicts = find_ties(model), set[Slot](), dict[object, str | None]()
    places = {module: (path, number) for number, (path, module) in enumerate(model.named_modules())}
    # Tables come first, since the rule that takes a table decides for all that is tied to it.
    for module in sorted(rule_of, key=lambda each: (not _is_table(each), places[each][1])):
        (rule, targets), match = selection.groups[rule_of[module]], matches[rule_of[module]]
        if prunable_kind(module) is None:
            selection.skipped[module] = why_no_kind(module)
            continue
        for slot in _unsharded_slots(module):
            if slot in joined:
                continue
            tie = ties.get(slot)
            reason = obstacle(slot)
            if tie and not reason:
                case = (id(tie.slots), slot.kind, rule_of[module])  # many layers may share a tie
                if case not in verdicts:
                    verdicts[case] = _why_not_with_tie(tie.slots, slot.kind, rule, match)
                reason = None if verdicts[case] is None else f"{tie.reason}{verdicts[case]}"
            if reason := reason or why_not_divisible(slot.layout, *astuple(rule.structure)):
                selection.skipped[module] = reason.replace("its weight", f"its {slot.name}")
                continue
            tied = tie.slots if tie else ()
            joined.update(tied)
            # A head has inputs to calibrate on, which its table lacks.
            slot = next((each for each in tied if not each.kind.is_table), slot)
            path, number = places[slot.module]
            targets.append(Target(slot.label(path), slot.module, number, slot.name, tied))
            _check_table(rule, targets[-1])
            _check_has_data(targets[-1])
            check_can_change(slot, optimizers)
    for slot in joined:
        selection.skipped.pop(slot.module, None)
    for index, (rule, targets) in enumerate(selection.groups):
        taken = (module for module in matches[index].taken if rule_of[module] == index)
        slots = {slot for module in taken for slot in slots_of(module)}
        if not targets and slots and slots <= joined:
            warn(
                f"{rule.location}: this rule does nothing: its weights are tied to others, whose "
                "rule decides for them."
            )
    groups = [(rule, sorted(own, key=lambda each: each.number)) for rule, own in selection.groups]
    selection.groups = [(rule, targets) for rule, targets in groups if targets]
    return selection


def _why_not_with_tie(tied: Sequence[Slot], kind: Kind, rule: Rule, match: Match) -> str | None:
    """None if the rule may prune all the `tied` weights, and else a hint, which may be empty."""
    holders = {each.module for each in tied}
    if not holders:
        return ""
    if holders & match.ignored:
        return ", and the rule ignores one of the two"
    if any(map(_is_table, holders)):
        return None if kind.is_table else "; `types: [all, Embedding]` prunes both"
    if kind.rule_type == "Linear" and ALL not in rule.types:
        return "; `types: all` prunes both"
    return None if holders <= match.taken else ""


def _is_table(module: nn.Module) -> bool:
    kind = kind_of(module)
    return kind is not None and kind.is_table


def select_mostly_zero(model: nn.Module, optimizers: Sequence[Optimizer]) -> Selection:
    """The stock weights that are at least half zeros, under a rule that removes no more."""
    ties, targets, spared = find_ties(model), [], adapters(model)
    skipped, joined = dict[nn.Module, str](), set[Slot]()
    for number, (name, module) in enumerate(model.named_modules()):
        if module in spared:
            skipped |= {module: ADAPTER} if prunable_kind(module) else {}
            continue
        if prunable_kind(module) is None:
            keys = (key.removesuffix("_orig") for key in weight_like_names(module))
            if any(_is_pruned(Slot(module, key)) for key in keys):
                skipped[module] = why_no_kind(module)
            continue
        for slot in _unsharded_slots(module):
            if slot.is_sparse or slot in joined:
                continue
            tied = ties[slot].slots if slot in ties else ()
            target = Target(slot.label(name), module, number, slot.name, tied)
            if not (reason := why_not_with_ties(slot, ties)):
                _check_has_data(target)
            if not _is_pruned(slot):
                if (
                    not reason
                    and int(slot.parameter.count_nonzero()) < _DENSE * slot.parameter.numel()
                ):
                    skipped[module] = "less than half of it is zero, so only `masks=` converts it"
                continue
            if reason:
                skipped[module] = reason
            elif slot.mask is not None and not is_mostly_zero(slot.mask):
                skipped[module] = "its mask leaves less than half of it zero"
            elif slot.mask is None and slot.parameter.numel() and not slot.parameter.any():
                skipped[module] = "it is all zeros, as a layer may be that has yet to be trained"
            else:
                check_can_change(slot, optimizers)
                targets.append(target)
                joined.update(tied)
    return Selection([(Rule(sparsity=0.0, method="magnitude"), targets)], skipped)


def _unsharded_slots(module: nn.Module) -> list[Slot]:
    slots = slots_of(module)
    for slot in slots:
        if slot.is_sharded:
            check_can_change(slot)
    return slots


def _is_pruned(slot: Slot) -> bool:
    # A parametrization is not run for this, since some update their state when they are.
    weight = slot.parameter
    has_data = type(weight) is nn.Parameter and not weight.is_meta
    return slot.mask is not None or (has_data and is_mostly_zero(weight))


def _check_table(rule: Rule, target: Target) -> None:
    if not target.holds_table:
        return
    start = f"{rule.location}: {target.name!r} holds an embedding table, and"
    if METHODS[rule.method].is_calibrated and target.slot.kind.is_table:
        raise RecipeError(
            f"{start} {rule.method} prunes only layers that have an input. Leave out `method`, or "
            "give the table a rule of its own, with `method: magnitude`."
        )
    width = rule.structure.m if rule.structure.kind == "block" else 1
    highest = 1 - width / max(target.slot.layout.matrix_shape[1], 1)
    if rule.keep_rows and rule.sparsity > highest + 1e-9:
        warn(
            f"{start} keeps a weight in each row, so its sparsity stops at {highest:.1%}. To let "
            "rows be emptied, which can then never learn, write `keep_rows: false`."
        )
    if rule.regrow is not None and GROWTHS[rule.regrow.method].needs_gradient:
        raise RecipeError(
            f"{start} {rule.regrow.method} regrows only other layers. Give it a rule of its own, "
            "with `regrow: {method: set}`."
        )


def _check_has_data(target: Target) -> None:
    if target.slot.parameter.is_meta:
        raise ValueError(
            f"expected weights to prune, but those of {target.name!r} are on device meta. "
            "Load them first, or build the model from sparse layers."
        )
