"""ADMM: Boža 2024, "Fast and Effective Weight Update for Pruned Large Language Models".

A ridge solve alternates with keeping the largest entries, while the sparsity rises. As in ALPS
(Meng et al. 2024), conjugate gradients then settle the values within the final pattern.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sparselayers.pruning.allocation.structures import select
from sparselayers.pruning.methods.base import Job, Method, register
from sparselayers.pruning.methods.moments import Moments

_ITERATIONS, _RAMP, _REFINEMENTS = 25, 18, 6
_DAMPINGS = (0.03, 0.3)  # of inputs with unit norm; the second is tried if rounding beats the first
_PENALTY = 1.0
# The fewer rows for each input, the less they say about other data. With that ratio, the damping
# grows, and so does the share of the median that an input's squared norm is given on top.
_EXTRA_DAMPING, _EXTRA_NORM = 0.2, 2.5
_DEAD = 1e-6  # an input's squared norm counts as at least this share of the mean


@register
class Admm(Method):
    name, is_calibrated, needs_hessian, fits_dense = "admm", True, True, True

    def prune(
        self, weight: Tensor, present: Tensor, moments: Moments, job: Job
    ) -> tuple[Tensor, Tensor]:
        scarcity = min(weight.shape[1] / moments.count, 1)
        prepared = moments.of_hessian(_prepare, scarcity)
        norms, hessian, inverse = (each.to(weight) for each in prepared)
        top = norms.max()  # taken out, so that no square overflows
        start = weight * (norms / top)
        pull = torch.zeros_like(start) if moments.pull is None else moments.pull / norms / top
        kept, values = _alternate(start, pull, present, inverse, job)
        residual = torch.addmm(pull, start - values, hessian)
        return kept, _refine(values, residual, kept, hessian) / (norms / top)


def _prepare(hessian: Tensor, scarcity: float) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs' norms, their damped Hessian at unit norm, and its inverse with the penalty."""
    squares = hessian.diagonal() + min(_EXTRA_NORM * scarcity, 1) * hessian.diagonal().median()
    floor = (squares / len(squares)).sum() * _DEAD
    norms = squares.clamp(min=floor).sqrt() if floor > 0 else torch.ones_like(squares)
    hessian = hessian.div_(norms).div_(norms[:, None])
    for damping in _DAMPINGS:
        hessian.diagonal().add_(damping + _EXTRA_DAMPING * scarcity + _PENALTY)
        lower, failure = torch.linalg.cholesky_ex(hessian)
        hessian.diagonal().sub_(_PENALTY)
        if not failure:
            return norms, hessian, torch.cholesky_inverse(lower)
    raise RuntimeError("the Hessian of the calibration inputs cannot be factorised.")


def _alternate(
    start: Tensor, pull: Tensor, present: Tensor, inverse: Tensor, job: Job
) -> tuple[Tensor, Tensor]:
    absent, surplus = ~present, int(present.count_nonzero()) - job.nnz
    unit = job.n * job.m if job.structure == "block" else 1
    kept, sparse, dual = present, start, torch.zeros_like(start)
    for iteration in range(1, _ITERATIONS + 1):
        force = (sparse - dual).sub_(start).mul_(_PENALTY).add_(pull)
        wish = torch.addmm(start, force, inverse).add_(dual)
        left = int(surplus * max(1 - iteration / _RAMP, 0) ** 3) // unit * unit
        scores = wish.square().masked_fill_(absent, -math.inf)
        kept = select(scores, job.nnz + left, job.structure, job.n, job.m)
        sparse = wish * kept
        dual = wish.sub_(sparse)
    return kept, sparse


def _refine(values: Tensor, residual: Tensor, kept: Tensor, hessian: Tensor) -> Tensor:
    """Conjugate gradients for each row's least squares, on the entries `kept`."""
    residual = residual.mul_(kept)
    direction, size = residual.clone(), residual.square().sum(1, keepdim=True)
    for _ in range(_REFINEMENTS):
        bent = (direction @ hessian).mul_(kept)
        curvature = (direction * bent).sum(1, keepdim=True)
        length = torch.where(curvature > 0, size / curvature, 0)
        values.addcmul_(direction, length)
        residual.addcmul_(bent, length, value=-1)
        before, size = size, residual.square().sum(1, keepdim=True)
        direction.mul_(torch.where(before > 0, size / before, 0)).add_(residual)
    return values
