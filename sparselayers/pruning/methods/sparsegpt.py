"""SparseGPT: Frantar and Alistarh 2023, "Massive Language Models Can Be Accurately Pruned in
One-Shot".

Columns are pruned from left to right, and the remaining columns make up for each error. The
paper works with the Cholesky factor U of the inverse Hessian. Here R = U⁻¹ serves, which comes
straight from H = R Rᵀ, so only small diagonal blocks are ever inverted.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from sparselayers.pruning.methods.base import Job, Method, register
from sparselayers.pruning.methods.moments import Moments

_STRIP = 128  # columns whose updates to the rest are gathered into one product
_DAMPINGS = (0.01, 0.1, 1.0)  # as shares of the mean diagonal entry


@register
class SparseGPT(Method):
    name, is_calibrated, needs_hessian = "sparsegpt", True, True

    def prune(
        self, weight: Tensor, present: Tensor, moments: Moments, job: Job
    ) -> tuple[Tensor, Tensor]:
        factor = moments.of_hessian(factorise).to(weight)
        # Each step reads and writes whole columns, so they are laid out as rows.
        original, present = weight.t().contiguous(), present.t().contiguous()
        # A first choice over the whole matrix fixes how many weights each group of columns keeps.
        kept = _choose(original, present, factor.diagonal(), job.nnz, job)
        change = torch.empty_like(original)
        width = job.m * max(_STRIP // job.m, 1)
        group = job.m if job.structure == "n:m" else width
        by_column = F.pad(kept.count_nonzero(1), (0, -len(kept) % group))
        counts = by_column.view(-1, group).sum(1).tolist()  # at once, or a GPU is waited for often
        for start in range(0, len(original), width):
            strip = slice(start, start + width)
            block, stays, allowed = factor[strip, strip], kept[strip], present[strip]
            identity = torch.eye(len(block), dtype=block.dtype, device=block.device)
            inverse = torch.linalg.solve_triangular(block, identity, upper=True)
            earlier_errors = factor[:start, strip].t() @ change[:start]
            columns = original[strip] - inverse.t() @ earlier_errors
            sensitivity = 1 / inverse.diagonal()
            shares = inverse * sensitivity[:, None]
            for index, column in enumerate(columns):
                if index % group == 0:
                    own, nnz = slice(index, index + group), counts[(start + index) // group]
                    stays[own] = _choose(columns[own], allowed[own], sensitivity[own], nnz, job)
                removed = column.masked_fill(stays[index], 0)
                columns[index + 1 :].addr_(shares[index, index + 1 :], removed, alpha=-1)
            change[strip] = columns.masked_fill_(~stays, 0) - original[strip]
        return kept.t(), change.add_(original).t()


def factorise(hessian: Tensor) -> Tensor:
    """The upper triangular R whose R Rᵀ is the damped and rescaled Hessian.

    Damping makes singular Hessians and dead inputs harmless. More is tried if Cholesky fails.
    """
    reverse = hessian.flip(0, 1)
    if (largest := reverse.diagonal().max()) > 0:
        reverse /= largest  # first, as the sum of the diagonal may overflow
        reverse /= reverse.diagonal().mean()
    for damping in _DAMPINGS:
        reverse.diagonal().add_(damping)
        lower, failure = torch.linalg.cholesky_ex(reverse)
        if not failure:
            return lower.flip(0, 1)
    raise RuntimeError("the Hessian of the calibration inputs cannot be factorised.")


def _choose(columns: Tensor, present: Tensor, sensitivity: Tensor, nnz: int, job: Job) -> Tensor:
    """Keep what would cost most to remove."""
    costs = (columns * sensitivity[:, None]).square_()
    return job.select(costs.t(), present.t(), nnz).t().contiguous()
