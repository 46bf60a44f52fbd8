"""SparseGPT: Frantar and Alistarh 2023, "Massive Language Models Can Be Accurately Pruned in
One-Shot".

Columns are pruned from left to right, and the remaining columns make up for each error. The
paper works with the Cholesky factor U of the inverse Hessian. Here R = U⁻¹ serves, which comes
straight from H = R Rᵀ, so only small diagonal blocks are ever inverted.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sparselayers.pruning.allocation.structures import select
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
        return _sweep(weight, present, moments.of_hessian(factorise), job)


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
            factor: Tensor = lower.flip(0, 1)
            return factor
    raise RuntimeError("the Hessian of the calibration inputs cannot be factorised.")


def _sweep(weight: Tensor, present: Tensor, factor: Tensor, job: Job) -> tuple[Tensor, Tensor]:
    """The mask, and the weight that has been adjusted for all that lies outside it."""
    factor = factor.to(weight)
    # Each step reads and writes whole columns, so they are laid out as rows.
    original, present = weight.t().contiguous(), present.t().contiguous()
    # A first choice over the whole matrix fixes how many weights each group of columns keeps.
    kept = _choose(original, present, factor.diagonal(), job.nnz, job)
    change = torch.empty_like(original)
    width = job.m * max(_STRIP // job.m, 1)
    group = job.m if job.structure == "n:m" else width
    counts = _counts_by_group(kept, group)
    for start in range(0, len(original), width):
        strip = slice(start, start + width)
        block = factor[strip, strip]
        identity = torch.eye(len(block), dtype=block.dtype, device=block.device)
        inverse = torch.linalg.solve_triangular(block, identity, upper=True)
        earlier_errors = factor[:start, strip].t() @ change[:start]
        columns = original[strip] - inverse.t() @ earlier_errors
        _prune_columns(columns, present[strip], kept[strip], inverse, job, group, counts)
        change[strip] = columns - original[strip]
    return kept.t(), change.add_(original).t()


def _counts_by_group(kept: Tensor, width: int) -> Iterator[int]:
    """Read all at once, since a GPU would be waited for at each."""
    by_column = torch.nn.functional.pad(kept.count_nonzero(1), (0, -len(kept) % width))
    return iter(by_column.view(-1, width).sum(1).tolist())


def _prune_columns(
    columns: Tensor,
    present: Tensor,
    kept: Tensor,
    inverse: Tensor,
    job: Job,
    width: int,
    counts: Iterator[int],
) -> None:
    """Revise `kept` for each `width` columns, and prune `columns` by it, both in place."""
    sensitivity = 1 / inverse.diagonal()
    shares = inverse * sensitivity[:, None]
    for index, column in enumerate(columns):
        if index % width == 0:
            group, nnz = slice(index, index + width), next(counts)
            kept[group] = _choose(columns[group], present[group], sensitivity[group], nnz, job)
        removed = column.masked_fill(kept[index], 0)
        columns[index + 1 :].addr_(shares[index, index + 1 :], removed, alpha=-1)
    columns.masked_fill_(~kept, 0)


def _choose(columns: Tensor, present: Tensor, sensitivity: Tensor, nnz: int, job: Job) -> Tensor:
    """Keep what would cost most to remove."""
    costs = (columns * sensitivity[:, None]).square_().masked_fill_(~present, -math.inf)
    return select(costs.t().contiguous(), nnz, job.structure, job.n, job.m).t().contiguous()
