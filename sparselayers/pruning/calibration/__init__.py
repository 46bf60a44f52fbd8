"""Pruning that uses statistics of what each layer receives from sample inputs."""

from sparselayers.pruning.calibration.analysis import check_calibration
from sparselayers.pruning.calibration.batches import as_batches
from sparselayers.pruning.calibration.sequential import prune_sequentially

__all__ = ["as_batches", "check_calibration", "prune_sequentially"]
