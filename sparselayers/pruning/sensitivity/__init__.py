"""What each weight's sparsity costs in the model's output, and the cheapest way to share one."""

from sparselayers.pruning.sensitivity.curves import Curve, measure_curves
from sparselayers.pruning.sensitivity.probing import check_batches
from sparselayers.pruning.sensitivity.sharing import LEAST_SHARE, share_by_error

__all__ = ["LEAST_SHARE", "Curve", "check_batches", "measure_curves", "share_by_error"]
