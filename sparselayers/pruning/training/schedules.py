"""When to prune and regrow, and how much. Step 0 is the moment before training."""

from __future__ import annotations

import math

from sparselayers.recipe import Rule

_EXPONENTS = {"linear": 1, "cubic": 3}  # cubic: Zhu and Gupta 2017


def sparsity_at(step: int, rule: Rule) -> float | None:
    """The sparsity to prune to, if this is one of the rule's pruning steps."""
    plan = rule.schedule
    if step == (plan.end if plan else 0):
        return rule.sparsity
    if plan is None or step not in range(plan.start, plan.end, plan.every):
        return None
    remaining: float = 1 - (step - plan.start) / (plan.end - plan.start)
    return rule.sparsity + (plan.initial - rule.sparsity) * remaining ** _EXPONENTS[plan.type]


def regrowth_at(step: int, rule: Rule) -> float:
    """The share of weights to move: the rule's `fraction` at first, then less along a cosine."""
    plan = rule.regrow
    if plan is None or step % plan.every or not 0 < step <= plan.end:
        return 0.0
    return plan.fraction * (1 + math.cos(math.pi * (step - plan.every) / plan.end)) / 2
