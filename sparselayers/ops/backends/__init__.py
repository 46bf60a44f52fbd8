"""The implementations of the three products, and the choice between them."""

from sparselayers.ops.backends.base import Backend
from sparselayers.ops.backends.choice import (
    AUTO,
    BACKENDS,
    choose,
    default_backend,
    forced_backend,
    use_backend,
)

__all__ = [
    "AUTO",
    "BACKENDS",
    "Backend",
    "choose",
    "default_backend",
    "forced_backend",
    "use_backend",
]
