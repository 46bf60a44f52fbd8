"""Layers whose weights are sparse."""

from sparselayers.nn.formats import int8  # noqa: F401  (it registers a format)
from sparselayers.nn.layers import experts  # noqa: F401  (it registers a kind)
from sparselayers.nn.layers.attention import SparseMultiheadAttention
from sparselayers.nn.layers.bmm import SparseBmm
from sparselayers.nn.layers.convolution import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
)
from sparselayers.nn.layers.embedding import SparseEmbedding, SparseEmbeddingBag
from sparselayers.nn.layers.linear import SparseLinear
from sparselayers.nn.layers.recurrent import SparseGRU, SparseLSTM, SparseRNN

__all__ = [
    "SparseBmm",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseEmbedding",
    "SparseEmbeddingBag",
    "SparseGRU",
    "SparseLSTM",
    "SparseLinear",
    "SparseMultiheadAttention",
    "SparseRNN",
]
