"""The primitives as differentiable ops, and the backends that compute them."""

from sparselayers.ops import int8
from sparselayers.ops.primitives import sddmm, spmm, spmm_t

__all__ = ["int8", "sddmm", "spmm", "spmm_t"]
