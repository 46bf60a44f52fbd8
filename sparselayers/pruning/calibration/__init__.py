"""Pruning that looks at what the layers receive from sample inputs."""

from sparselayers.pruning.calibration.batches import as_batches
from sparselayers.pruning.calibration.walk import measure, prune_calibrated

__all__ = ["as_batches", "measure", "prune_calibrated"]
