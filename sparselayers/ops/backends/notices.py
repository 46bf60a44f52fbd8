"""Keep torch's general remarks on sparse tensors from our callers."""

from __future__ import annotations

import functools
import warnings

import torch


@functools.cache
def spend_sparse_notices() -> None:
    """torch says once that CSR is in beta, and 2.11 that checks are off even if told so."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.sparse_csr_tensor([0, 1], [0], [1.0], (1, 1), device="cpu", check_invariants=False)
