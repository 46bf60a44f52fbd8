"""ADMM: Boža 2024, "Fast and Effective Weight Update for Pruned Large Language Models".

A ridge solve alternates with keeping the largest entries, while the sparsity rises. As in ALPS
(Meng et al. 2024), conjugate gradients then settle the values within the final pattern.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparselayers.pruning.methods.base import Job, Method, register
from sparselayers.pruning.methods.moments import Moments

_ITERATIONS, _RAMP, _REFINEMENTS = 25, 18, 6
_DAMPINGS = (0.03, 0.3)  # of inputs with unit norm; the second serves if Cholesky fails
_PENALTY = 1.0
# Few rows overfit. So the damping grows with the ratio of inputs to rows, and so does the share
# of the median squared norm that is added to each input's.
_EXTRA_DAMPING, _EXTRA_NORM = 0.2, 2.5
_DEAD = 1e-6  # an input's squared norm counts as at least this share of the mean


@register
class Admm(Method):
    name, is_calibrated, needs_hessian, fits_dense = "admm", True, True, True

    def prune(
        self, weight: Tensor, present: Tensor, moments: Moments, job: Job
    ) -> tuple[Tensor, Tensor]:
        inputs_per_row = min(weight.shape[1] / moments.count, 1)
        prepared = moments.of_hessian(_prepare, inputs_per_row)
        norms, hessian, inverse = (each.to(weight) for each in prepared)
        top = norms.max()  # taken out, so that no square overflows
        start = weight * (norms / top)
        cross = moments.cross_term
        cross_term = torch.zeros_like(start) if cross is None else cross / norms / top
        surplus = int(present.count_nonzero()) - job.nnz
        sparse, dual = start, torch.zeros_like(start)
        for iteration in range(1, _ITERATIONS + 1):
            right_side = (sparse - dual).sub_(start).mul_(_PENALTY).add_(cross_term)
            w_plus_dual = torch.addmm(start, right_side, inverse).add_(dual)
            left = int(surplus * max(1 - iteration / _RAMP, 0) ** 3) // job.unit * job.unit
            kept = job.select(w_plus_dual.square(), present, job.nnz + left)
            sparse = w_plus_dual * kept
            dual = w_plus_dual.sub_(sparse)
        residual = torch.addmm(cross_term, start - sparse, hessian)
        return kept, _conjugate_gradients(sparse, residual, kept, hessian) / (norms / top)


def _prepare(hessian: Tensor, inputs_per_row: float) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs' norms, their damped Hessian at unit norm, and its inverse with the penalty."""
    squares = hessian.diagonal()
    squares = squares + min(_EXTRA_NORM * inputs_per_row, 1) * squares.median()
    floor = (squares / len(squares)).sum() * _DEAD
    norms = squares.clamp(min=floor).sqrt() if floor > 0 else torch.ones_like(squares)
    hessian = hessian.div_(norms).div_(norms[:, None])
    for damping in _DAMPINGS:
        hessian.diagonal().add_(damping + _EXTRA_DAMPING * inputs_per_row + _PENALTY)
        lower, failure = torch.linalg.cholesky_ex(hessian)
        hessian.diagonal().sub_(_PENALTY)
        if not failure:
            return norms, hessian, torch.cholesky_inverse(lower)
    raise RuntimeError("the Hessian of the calibration inputs cannot be factorised.")


def _conjugate_gradients(values: Tensor, residual: Tensor, kept: Tensor, hessian: Tensor) -> Tensor:
    """Solve each row's least squares, on the entries `kept`."""
    residual = residual.mul_(kept)
    direction, size = residual.clone(), residual.square().sum(1, keepdim=True)
    for _ in range(_REFINEMENTS):
        hessian_direction = (direction @ hessian).mul_(kept)
        curvature = (direction * hessian_direction).sum(1, keepdim=True)
        step = torch.where(curvature > 0, size / curvature, 0)
        values.addcmul_(direction, step)
        residual.addcmul_(hessian_direction, step, value=-1)
        before, size = size, residual.square().sum(1, keepdim=True)
        direction.mul_(torch.where(before > 0, size / before, 0)).add_(residual)
    return values
