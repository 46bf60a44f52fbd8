"""Prune while Lightning's Trainer trains."""

from sparselayers.integrations.lightning import PruningCallback

__all__ = ["PruningCallback"]
