"""Refuse parameter groups that chose by `ndim`, as timm's do, and took `values` for a bias."""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from sparselayers.nn.conversion.kinds import kind_of
from sparselayers.nn.conversion.optimizer_state import has_seen_dense
from sparselayers.nn.formats.weight import modules_holding


def check_groups(optimizer: Optimizer) -> None:
    if any(float(state.get("step", 1)) for state in optimizer.state.values() if state):
        return  # a run that resumes keeps the groups that it began with
    groups = optimizer.param_groups
    decaying = [group["params"] for group in groups if group.get("weight_decay")]
    if not decaying or any(each.dim() < 2 for params in decaying for each in params):
        return
    spared = [group["params"] for group in groups if not group.get("weight_decay")]
    if any(decaying):  # a group of nothing but sparse weights was made on purpose
        spared = [params for params in spared if not all(map(modules_holding, params))]
    sparse = [each for params in spared for each in params if _is_sparse_matrix(each)]
    if missed := sum(not has_seen_dense(optimizer, each) for each in sparse):
        raise ValueError(
            f"{type(optimizer).__name__} decays only parameters of two or more dimensions, which "
            f"leaves out {missed} of the sparse weights, whose `values` have one. Make the "
            'optimizer before pruning, or choose by `p.ndim >= 2 or name.endswith("values")`. To '
            "spare them on purpose, give them a group of their own."
        )


def _is_sparse_matrix(parameter: Tensor) -> bool:
    """Lookup tables are often spared on purpose."""
    kinds = [kind_of(module) for module in modules_holding(parameter)]
    return parameter.requires_grad and bool(kinds) and not any(k and k.is_table for k in kinds)
