"""Train a pruned model to do what its dense teacher does."""

from sparselayers.distillation.distillation import Distillation

__all__ = ["Distillation"]
