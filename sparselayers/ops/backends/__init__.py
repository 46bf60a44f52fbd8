"""The implementations of the products, and the choice between them."""

from sparselayers.ops.backends.choice import AUTO, BACKENDS, forced_backend, use_backend

__all__ = ["AUTO", "BACKENDS", "forced_backend", "use_backend"]
