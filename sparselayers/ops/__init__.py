"""The primitives as differentiable ops, and the backends that compute them."""

from sparselayers.ops import int8, rowwise
from sparselayers.ops.primitives import sddmm, sddmm_heads, spmm, spmm_heads, spmm_t

__all__ = ["int8", "rowwise", "sddmm", "sddmm_heads", "spmm", "spmm_heads", "spmm_t"]
