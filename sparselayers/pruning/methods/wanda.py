"""Wanda: Sun et al. 2023, "A Simple and Effective Pruning Approach for Large Language Models"."""

from __future__ import annotations

import torch
from torch import Tensor

from sparselayers.pruning.methods.base import Job, Method, register
from sparselayers.pruning.methods.moments import Moments

# Inputs that never fire get this share of the largest norm, so their weights rank by magnitude.
_DEAD_NORM = 1e-12


@register
class Wanda(Method):
    """Keeps the weights whose magnitude times the norm of their input is largest."""

    name, is_calibrated = "wanda", True

    def prune(
        self, weight: Tensor, present: Tensor, moments: Moments, job: Job
    ) -> tuple[Tensor, Tensor]:
        norms = moments.squared_norms().sqrt().to(weight)
        norms = (norms / norms.max()).nan_to_num_(nan=1.0).clamp_(min=_DEAD_NORM)
        if job.structure == "unstructured":
            return _select_by_row(weight.abs() * norms, present, job.nnz), weight
        return job.select(weight.abs() * norms, present), weight


def _select_by_row(scores: Tensor, present: Tensor, nnz: int) -> Tensor:
    """Every row keeps equally many, as far as it has them. The best next ones make up the rest."""
    scores.masked_fill_(~present, -torch.inf)
    ranked, order = scores.sort(dim=1, descending=True, stable=True)
    kept = present.gather(1, order)
    quota = int((kept.sum(0).cumsum(0) <= nnz).sum())
    kept[:, quota:] = False
    if remainder := nnz - int(kept.sum()):
        kept[ranked[:, quota].argsort(descending=True, stable=True)[:remainder], quota] = True
    return torch.zeros_like(present).scatter_(1, order, kept)
