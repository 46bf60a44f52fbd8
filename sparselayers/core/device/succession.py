"""Ready a new pattern for the CUDA graphs that served the one before it."""

from __future__ import annotations

from sparselayers.core.interop.stacking import unstacked
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import block_diagonal, transposed


def prepare_like(new: SparsityPattern, old: SparsityPattern) -> None:
    """Derive what backward derived from `old`, if a graph has captured that.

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
