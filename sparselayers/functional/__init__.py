"""Differentiable sparse products, named and ordered like torch's."""

from sparselayers.functional.activations import sparse_mm_dense
from sparselayers.functional.embedding import embedding, embedding_bag
from sparselayers.functional.linear import linear
from sparselayers.functional.products import addbmm, addmm, addmv, baddbmm, bmm, mm, mv
from sparselayers.functional.sparse_results import addr, sddmm, smm, sspaddmm

__all__ = [
    "addbmm",
    "addmm",
    "addmv",
    "addr",
    "baddbmm",
    "bmm",
    "embedding",
    "embedding_bag",
    "linear",
    "mm",
    "mv",
    "sddmm",
    "smm",
    "sparse_mm_dense",
    "sspaddmm",
]
