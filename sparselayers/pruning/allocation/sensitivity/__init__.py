"""What each weight's sparsity costs in the model's output, and the cheapest way to share one."""

from sparselayers.pruning.allocation.sensitivity.curves import Curve, measure_curves
from sparselayers.pruning.allocation.sensitivity.probing import check_batches
from sparselayers.pruning.allocation.sensitivity.sharing import LEAST_SHARE, share_by_error

__all__ = ["LEAST_SHARE", "Curve", "check_batches", "measure_curves", "share_by_error"]
