"""The errors that are part of the public interface, and what messages have in common."""

import sys
import traceback
import warnings
from collections.abc import Sequence


class RecipeError(ValueError):
    """A recipe cannot be read, or does not fit the model.

    >>> sl.sparsify(nn.Linear(4, 4), {"sparsity": 7})
    Traceback (most recent call last):
    sparselayers.RecipeError: ...
    """


class CheckpointError(ValueError):
    """A checkpoint cannot be read, or does not fit the model.

    >>> sl.save(sl.SparseLinear(4, 4), "layer.safetensors")
    >>> sl.load(nn.Linear(8, 8), "layer.safetensors")
    Traceback (most recent call last):
    sparselayers.CheckpointError: ...
    """


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into the package."""
    names = [str(f.f_globals.get("__name__")) for f, _ in traceback.walk_stack(sys._getframe())]
    outermost = max(n for n, name in enumerate(names, 1) if name.startswith("sparselayers."))
    warnings.warn(message, category, stacklevel=outermost + 1)


def listed(items: Sequence[object], shown: int = 1) -> str:
    """The first few, as in "a, b and 7 more"."""
    more = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return ", ".join(map(str, items[:shown])) + more
