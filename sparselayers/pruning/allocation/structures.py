"""Where zeros may fall: anywhere, N of each M inputs (Mishra et al. 2021), or in whole blocks.

`structure` is "unstructured", "n:m" or "block"; a block is n outputs × m inputs. All work is in
proportion to the entries present, never to the dense shape.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from sparselayers.core.indexing import indices_of, quotients, repeated
from sparselayers.core.pattern import index_dtype
from sparselayers.core.positions import pattern_at
from sparselayers.core.ranking import comparable, keep_largest, share_out
from sparselayers.nn.entries import Entries, preferring
from sparselayers.nn.formats.weight import Layout


def why_not_divisible(layout: Layout, structure: str, n: int, m: int) -> str | None:
    shape = layout.matrix_shape[0] // layout.parts, layout.matrix_shape[1] // layout.positions
    if structure == "n:m" and shape[1] % m:
        return f"{n}:{m} needs a multiple of {m} inputs, and it has {shape[1]}"
    if structure == "block" and (shape[0] % n or shape[1] % m):
        return f"{n}x{m} blocks do not divide its {shape[0]} outputs x {shape[1]} inputs"
    return None


def select(scores: Tensor, nnz: int, structure: str, n: int, m: int) -> Tensor:
    """The mask of the `nnz` best of (out, in) `scores`, in which -inf marks an absent entry."""
    shape, flat = (scores.shape[0], scores.shape[1]), scores.reshape(-1)
    if structure != "unstructured" and not scores.is_cpu:
        return (_select_n_of_m if structure == "n:m" else _select_blocks)(scores, nnz, n, m)
    present = flat != -math.inf
    if structure == "unstructured" or present.all():
        return keep(Entries(shape, flat), nnz, structure, n, m).view(shape)
    positions = indices_of(present)
    mask = torch.zeros_like(present)
    entries = Entries(shape, flat[positions], pattern_at(positions, shape))
    mask[positions] = keep(entries, nnz, structure, n, m)
    return mask.view(shape)


def _select_n_of_m(scores: Tensor, nnz: int, n: int, m: int) -> Tensor:
    """Methods call `select` in loops, so on a device no size in it depends on the scores."""
    groups = comparable(scores).clamp_(max=torch.finfo(torch.float32).max).reshape(-1, m)
    best = groups.argsort(dim=1, descending=True, stable=True)[:, :n]
    is_safe = torch.zeros_like(groups, dtype=torch.bool).scatter_(1, best, True)
    groups.masked_fill_(is_safe.logical_and_(groups != -math.inf), math.inf)
    return keep_largest(groups.view(-1), nnz).view(scores.shape)


def _select_blocks(scores: Tensor, nnz: int, n: int, m: int) -> Tensor:
    grid = scores.shape[0] // n, scores.shape[1] // m
    blocks = comparable(scores).reshape(grid[0], n, grid[1], m).transpose(1, 2).reshape(-1, n * m)
    present = blocks != -math.inf
    sizes = present.sum(1)
    shares = share_out(blocks.where(present, 0).sum(1), sizes, nnz)
    kept = present.logical_and_((shares == sizes).unsqueeze(1))
    # The count ends inside one block at most. If it does not, this changes nothing in the first.
    split = ((shares > 0) & (shares < sizes)).byte().argmax(0, keepdim=True)
    ranks = blocks[split].argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    kept.index_copy_(0, split, ranks < shares[split])
    return kept.view(*grid, n, m).transpose(1, 2).reshape(scores.shape)


def by_position(entries: Entries, positions: int) -> tuple[Entries, Tensor]:
    """A kernel's entries with the channels innermost, and where each of them came from.

    Groups and blocks run along the input channels, at each position of the kernel.
    """
    if positions == 1:
        return entries, torch.arange(len(entries.values), device=entries.values.device)
    places, cols = entries.positions(), entries.shape[1]
    column = places % cols
    moved = places - column + column % positions * (cols // positions) + column // positions
    moved, order = moved.sort()
    pattern = entries.pattern and pattern_at(moved, entries.shape)
    return Entries(entries.shape, entries.values[order], pattern), order


def keep(scores: Entries, nnz: int, structure: str, n: int, m: int, positions: int = 1) -> Tensor:
    """The 1-D mask of the `nnz` best entries that the structure allows."""
    if structure != "unstructured" and positions > 1:
        scores, order = by_position(scores, positions)
        kept = keep(scores, nnz, structure, n, m)
        return torch.empty_like(kept).index_copy_(0, order, kept)
    if structure == "n:m":
        # On the way to N:M the N best of a group are safe, so that the goal stays within reach.
        values = comparable(scores.values).clamp(max=torch.finfo(torch.float32).max)
        is_safe = _rank_in_group(values, _block_numbers(scores, 1, m), m) < n
        if int(is_safe.count_nonzero()) == nnz:
            return is_safe
        return keep_largest(values.masked_fill_(is_safe, math.inf), nnz)
    if structure == "block":
        return _keep_blocks(scores, nnz, n, m)
    return keep_largest(scores.values, nnz)


def keep_in_every_row(scores: Entries, nnz: int, structure: str, n: int, m: int) -> Tensor:
    """As `keep`, but no row is emptied, even if that takes more than `nnz` entries."""
    if structure == "n:m":
        return keep(scores, nnz, structure, n, m)
    if structure == "block":
        blocks, sums, _ = blocks_of(scores, n, m)
        best = replace(scores, values=sums[blocks]).row_maxima()
        best = indices_of(torch.isin(blocks, blocks[best]))
    else:
        best = scores.row_maxima()
    scores = replace(scores, values=preferring(scores.values, best))
    return keep(scores, max(nnz, len(best)), structure, n, m)


def count_within_n_of_m(entries: Entries, n: int, m: int) -> int:
    """How many entries are left once no group of `m` inputs has more than `n`."""
    if len(entries.values) == math.prod(entries.shape):
        return len(entries.values) // m * n
    groups = _block_numbers(entries, 1, m)
    return len(groups) - int((groups[n:] == groups[:-n]).count_nonzero())


def blocks_of(scores: Entries, n: int, m: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each entry's block, and each block's summed score and number of entries."""
    values, blocks = comparable(scores.values), _block_numbers(scores, n, m).long()
    count = math.prod(scores.shape) // (n * m)
    if count > 4 * len(values):
        occupied, blocks = blocks.unique(return_inverse=True)
        count = len(occupied)
    sums = values.new_zeros(count).index_add_(0, blocks, values)
    if blocks.is_cpu:  # on CUDA bincount reads its input's bounds back
        return blocks, sums, torch.bincount(blocks, minlength=count)
    return blocks, sums, blocks.new_zeros(count).index_add_(0, blocks, torch.ones_like(blocks))


def _block_numbers(entries: Entries, n: int, m: int) -> Tensor:
    (rows, cols), device = entries.shape, entries.values.device
    dtype = index_dtype(entries.shape, rows * cols)
    firsts = torch.arange(rows, device=device, dtype=dtype) // n * (cols // m)
    if entries.pattern is None:
        return (firsts[:, None] + torch.arange(cols, device=device, dtype=dtype) // m).view(-1)
    firsts = repeated(firsts, entries.pattern.crow_indices.diff(), entries.pattern.nnz)
    return firsts.add_(quotients(entries.pattern.col_indices, m))


def _keep_blocks(scores: Entries, nnz: int, n: int, m: int) -> Tensor:
    blocks, sums, sizes = blocks_of(scores, n, m)
    shares = share_out(sums, sizes, nnz)
    kept = (shares == sizes).gather(0, blocks)
    # Only where earlier pruning left blocks incomplete can the count end inside one.
    for block in indices_of((shares > 0) & (shares < sizes)):
        inside = indices_of(blocks == block)
        kept[inside] = keep_largest(scores.values[inside], int(shares[block]))
    return kept


def _rank_in_group(scores: Tensor, groups: Tensor, m: int) -> Tensor:
    """How many entries of its group beat each one. For small groups this outruns a sort."""
    ranks = torch.zeros_like(scores, dtype=torch.uint8 if m <= 256 else torch.int32)
    for shift in range(1, min(m, len(scores))):
        together = groups[:-shift] == groups[shift:]
        earlier_wins = (scores[:-shift] >= scores[shift:]).logical_and_(together)
        ranks[shift:] += earlier_wins
        ranks[:-shift] += together.logical_xor_(earlier_wins)
    return ranks
