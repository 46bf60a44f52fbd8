"""A batch of patterns as one: stacked by rows."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence

import torch

from sparselayers.core.pattern import (
    SparsityPattern,
    borrowed_pattern,
    derived,
    trusted_pattern,
    verify,
    verify_for_kernel,
)
from sparselayers.core.positions import block_diagonal, transposed
from sparselayers.core.torch_compat import lasting_tensors

# Shuffled mini-batches of the same patterns never repeat, so only the latest lists are kept.
_LISTS_KEPT = 32
_stacks: OrderedDict[tuple[int, ...], tuple[SparsityPattern, list[weakref.ref]]] = OrderedDict()
_lock = threading.RLock()


def stacked(patterns: Sequence[SparsityPattern]) -> SparsityPattern:
    """Patterns of one shape, each below the last. Computed once for a list that is reused."""
    if torch.compiler.is_compiling() or any(each._is_stand_in for each in patterns):
        return _stack(patterns)
    for pattern in patterns:
        verify(pattern, thorough=False)
    key = tuple(map(id, patterns))

    def forget(_: object) -> None:  # before a dead pattern's id can be used again
        _stacks.pop(key, None)

    with _lock:
        if key not in _stacks:
            with lasting_tensors():
                stack = _stack(patterns)
            _stacks[key] = stack, [weakref.ref(pattern, forget) for pattern in patterns]
            if len(_stacks) > _LISTS_KEPT:
                _stacks.popitem(last=False)
        _stacks.move_to_end(key)
        return _stacks[key][0]


def tiled(pattern: SparsityPattern, count: int) -> SparsityPattern:
    """`count` times the pattern, each below the last."""
    if count:
        return stacked([pattern] * count)
    return trusted_pattern(pattern.crow_indices[:1], pattern.col_indices[:0], (0, pattern.shape[1]))


def _stack(patterns: Sequence[SparsityPattern]) -> SparsityPattern:
    for pattern in patterns:
        verify_for_kernel(pattern)
    rows, cols = patterns[0].shape
    lengths = torch.stack([pattern.crow_indices for pattern in patterns]).diff().reshape(-1)
    crow = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    col = torch.cat([pattern.col_indices for pattern in patterns])
    return trusted_pattern(crow, col, (len(patterns) * rows, cols))


def unstacked(stack: SparsityPattern, count: int) -> list[SparsityPattern]:
    """The `count` patterns that `stack` is made of. On a device they share its columns."""

    def build() -> list[SparsityPattern]:
        rows, cols = stack.shape[0] // max(count, 1), stack.shape[1]
        crow, col = stack.crow_indices, stack.col_indices
        ends = crow[torch.arange(count + 1, device=stack.device) * rows].tolist()
        return [
            borrowed_pattern(
                crow[index * rows : (index + 1) * rows + 1] - ends[index],
                col[ends[index] : ends[index + 1]],
                (rows, cols),
            )
            for index in range(count)
        ]

    return derived(stack, ("unstacked", count), build)


def prepare_like(new: SparsityPattern, old: SparsityPattern) -> None:
    """Derive what backward derived from `old`, if a CUDA graph has captured that.

    torch.compile records again without a warm-up when only its inputs' addresses have changed.
    What is missing then becomes part of the graph, and is derived at every replay.
    """
    for key, known in list(old._derived.items()):
        match key:
            case (("unstacked", int(count)), _) if any(part._is_captured for part in known):
                for parts in zip(unstacked(new, count), known, strict=True):
                    prepare_like(*parts)
            case ("block diagonal", int(count)) if old._is_captured and known:
                transposed(block_diagonal(new, count))
            case ("transposed", _) if old._is_captured:
                transposed(new)
