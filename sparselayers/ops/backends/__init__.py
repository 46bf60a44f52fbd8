"""The implementations of the three products, and the choice between them."""

from sparselayers.ops.backends.base import Backend
from sparselayers.ops.backends.choice import (
    AUTO,
    BACKENDS,
    choose,
    default_backend,
    forced_backend,
    preferred,
    use_backend,
    worth_timing,
)

__all__ = [
    "AUTO",
    "BACKENDS",
    "Backend",
    "choose",
    "default_backend",
    "forced_backend",
    "preferred",
    "use_backend",
    "worth_timing",
]
