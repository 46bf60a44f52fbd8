"""Which modules a rule's names, globs and types ask for."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import nn
from torch.nn.utils import parametrize

from sparselayers.core.errors import RecipeError
from sparselayers.nn.conversion.adapters import adapters
from sparselayers.nn.conversion.kinds import KINDS, Kind, kind_of
from sparselayers.nn.conversion.obstacles import weight_like_names, why_no_kind
from sparselayers.recipe import Rule
from sparselayers.recipe.rules import ALL
from sparselayers.recipe.values import matches

ADAPTER = "an adapter is pruned only by a target that names it"
_HEAD = "a wildcard spares the task head, unless it matches nothing else"
_HEAD_NAMES = ("lm_head", "classifier")


@dataclass
class Match:
    """What a rule asks for, and what its patterns cover that it leaves dense for a reason."""

    taken: set[nn.Module] = field(default_factory=set)
    left: dict[nn.Module, str] = field(default_factory=dict)
    ignored: set[nn.Module] = field(default_factory=set)
    type_error: RecipeError | None = None  # about a target that finds only layers of other types


class Matcher:
    def __init__(self, model: nn.Module) -> None:
        self.by_name = dict(model.named_modules(remove_duplicate=False))
        self.spared = {each: why for kind in KINDS for each, why in kind.spared(model).items()}
        self.adapters = adapters(model)
        self.heads = _task_heads(model)

    def match(self, rule: Rule) -> Match:
        match = Match()
        for pattern in rule.targets:
            self._add_target(match, rule, pattern)
        for pattern in rule.ignore:
            modules = self._matching(pattern)
            if not any(map(_is_layer, modules)):
                raise self._no_match(rule, "ignore entry", pattern, modules)
            whole = [each for each in modules if each in match.taken and prunable_kind(each)]
            match.ignored.update(modules, *(each.modules() for each in whole))
        match.taken -= match.ignored
        match.left = {each: why for each, why in match.left.items() if each not in match.ignored}
        return match

    def _add_target(self, match: Match, rule: Rule, pattern: str) -> None:
        modules, taken, left = self._matching(pattern), [], {}
        layers = {each: kind for each in modules if (kind := prunable_kind(each))}
        heads = self.heads if rule.spare_head and not self.heads >= layers.keys() else ()
        for module in modules:
            kind = layers.get(module)
            if self.by_name.get(pattern) is module:
                taken += [module] if _is_layer(module) else []
            elif kind is None:
                if ALL in rule.types and _has_matrices(module) and module not in self.adapters:
                    left[module] = self.spared.get(module, why_no_kind(module))
            elif module in self.adapters and self.adapters[module] not in pattern:
                left[module] = ADAPTER
            elif ALL not in rule.types and kind.rule_type not in rule.types:
                continue
            elif module in heads:
                left[module] = _HEAD
            elif kind.rule_type in rule.types:
                taken.append(module)
            elif kind.is_table:
                left[module] = "`all` leaves out lookup tables"
            elif module in self.spared and module not in self.adapters:
                left[module] = self.spared[module]
            else:
                taken.append(module)
        if not taken and all(each in layers and layers[each].is_table for each in left):
            match.type_error = self._no_match(rule, "target", pattern, modules)
            others = (each for each in modules if each in layers or _has_matrices(each))
            left = {each: f"the rule's `types` leave out {type(each).__name__}" for each in others}
            if not left:
                raise match.type_error
        # A layer's own children, such as attention's projection, are part of it.
        parts = (each for module in taken if prunable_kind(module) for each in module.modules())
        match.taken.update(taken, filter(prunable_kind, parts))
        match.left |= left

    def _matching(self, pattern: str) -> list[nn.Module]:
        # A recipe may have a rule for each layer, so a plain name is looked up.
        if not (pattern.startswith("re:") or set(pattern) & set("*?[")):
            return [self.by_name[pattern]] if pattern in self.by_name else []
        names = (name for name in self.by_name if matches(pattern, name))
        return list(dict.fromkeys(self.by_name[name] for name in names))

    def _no_match(
        self, rule: Rule, role: str, pattern: str, matched: Sequence[nn.Module]
    ) -> RecipeError:
        start = f"{rule.location_of(pattern)}: {role} {pattern!r} matches"
        if not matched:
            layers = (name for name, module in self.by_name.items() if prunable_kind(module))
            return RecipeError(f"{start} no module. {closest(pattern, layers)}")
        if not any(map(_is_layer, matched)):
            advice = f"For the layers inside, write {pattern + '.*'!r}."
        elif tables := [kind for kind in map(prunable_kind, matched) if kind and kind.is_table]:
            advice = f"To prune embeddings by a wildcard, add `types: [{tables[0].rule_type}]`."
        else:
            advice = f"This rule takes {' and '.join(rule.types)} layers."
        found = ", ".join(list(dict.fromkeys(type(module).__name__ for module in matched))[:5])
        return RecipeError(f"{start} no layer to prune, only {found}. {advice}")


def _task_heads(model: nn.Module) -> set[nn.Module]:
    """The untied modules that a transformers model for a task adds to its base model."""
    found: set[nn.Module] = set()
    for parent in filter(_is_pretrained, model.modules()):
        children = dict(parent.named_children())
        has_base = parent.base_model_prefix in children  # T5 and CLIP hold their parts directly
        names = children.keys() - {parent.base_model_prefix} if has_base else _HEAD_NAMES
        added = (child for name, child in children.items() if name in names)
        heads = [child for child in added if not any(map(_is_pretrained, child.modules()))]
        body = (child for child in children.values() if child not in heads)
        shared = {each for child in body for each in child.parameters()}
        parts = (module for head in heads for module in head.modules())
        found.update(each for each in parts if shared.isdisjoint(each.parameters(recurse=False)))
    return found


def _is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")  # importing transformers takes seconds


def prunable_kind(module: nn.Module) -> Kind | None:
    kind = kind_of(module)
    return kind if kind and kind.rule_type else None


def _has_matrices(module: nn.Module) -> bool:
    if weight_like_names(module):
        return True
    if isinstance(module, parametrize.ParametrizationList):  # its layer is reported
        return False
    own = module.parameters(recurse=False)
    return any(nn.parameter.is_lazy(each) or each.dim() > 1 for each in own)


def _is_layer(module: nn.Module) -> bool:
    return not module._modules or kind_of(module) is not None or bool(weight_like_names(module))


def closest(pattern: str, layer_names: Iterable[str]) -> str:
    names = list(layer_names)
    if not names:
        return "The model has no layer that can be pruned."
    if any(name.endswith(f".{pattern}") for name in names):
        return f"A pattern must match the whole name: write {'*.' + pattern!r}."
    module, _, last = pattern.rpartition(".")
    if module in names and ("weight" in last or last.endswith("_proj")):
        return f"Name the module, not its weight: {module!r}."
    return f"Closest: {difflib.get_close_matches(pattern, names, n=1, cutoff=0)[0]!r}."
