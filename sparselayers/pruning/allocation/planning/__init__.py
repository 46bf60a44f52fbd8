"""sl.plan: a recipe with a sparsity for each layer, for a total or for a speed-up."""

from sparselayers.pruning.allocation.planning.search import (
    DEFAULT_METHOD,
    Plan,
    check_goal,
    make_plan,
    plan,
)

__all__ = ["DEFAULT_METHOD", "Plan", "check_goal", "make_plan", "plan"]
