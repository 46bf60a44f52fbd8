"""Pruning that looks at what the layers receive: Wanda and SparseGPT."""

from sparselayers.pruning.calibration.batches import as_batches
from sparselayers.pruning.calibration.job import Job
from sparselayers.pruning.calibration.walk import prune_calibrated

__all__ = ["Job", "as_batches", "prune_calibrated"]
