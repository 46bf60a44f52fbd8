"""Layers whose weights are sparse."""

from sparselayers.nn import experts, transformers_conv1d  # noqa: F401  (they register their kinds)
from sparselayers.nn.attention import SparseMultiheadAttention
from sparselayers.nn.bmm import SparseBmm
from sparselayers.nn.convolution import SparseConv1d, SparseConv2d, SparseConv3d
from sparselayers.nn.embedding import SparseEmbedding, SparseEmbeddingBag
from sparselayers.nn.linear import SparseLinear
from sparselayers.nn.recurrent import SparseGRU, SparseLSTM

__all__ = [
    "SparseBmm",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseEmbedding",
    "SparseEmbeddingBag",
    "SparseGRU",
    "SparseLSTM",
    "SparseLinear",
    "SparseMultiheadAttention",
]
