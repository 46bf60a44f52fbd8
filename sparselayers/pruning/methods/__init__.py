"""The ways to choose which weights go and where new ones grow. Each file registers one."""

from sparselayers.pruning.methods import (  # noqa: F401
    admm,
    auto,
    custom,
    magnitude,
    movement,
    random,
    rigl,
    set,
    sparsegpt,
    wanda,
)
from sparselayers.pruning.methods.base import GROWTHS, METHODS, Growth, Job, Method, register

__all__ = ["GROWTHS", "METHODS", "Growth", "Job", "Method", "register"]
