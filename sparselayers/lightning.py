"""Prune while Lightning's Trainer trains."""

from sparselayers.integrations.lightning import PruningCallback

__all__ = ["PruningCallback"]

PruningCallback.__module__ = __name__  # pickles name it by its public path
