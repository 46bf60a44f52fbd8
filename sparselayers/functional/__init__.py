"""Differentiable sparse products, named and ordered like torch's."""

from sparselayers.functional.activations import sparse_mm_dense
from sparselayers.functional.attention import attention, softmax
from sparselayers.functional.embedding import embedding, embedding_bag
from sparselayers.functional.linear import linear
from sparselayers.functional.mm import mm
from sparselayers.functional.products import addbmm, addmm, addmv, baddbmm, bmm, mv
from sparselayers.functional.sparse_results import addr, sddmm, smm, sspaddmm

__all__ = [
    "addbmm",
    "addmm",
    "addmv",
    "addr",
    "attention",
    "baddbmm",
    "bmm",
    "embedding",
    "embedding_bag",
    "linear",
    "mm",
    "mv",
    "sddmm",
    "smm",
    "softmax",
    "sparse_mm_dense",
    "sspaddmm",
]
