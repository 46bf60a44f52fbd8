"""Register work that depends on the data as an op, which a compiled graph calls whole."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def define_op(
    name: str, arguments: str, compute: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> str:
    """Define `torch.ops.sparselayers.<name>` for every device, and give its qualified name."""
    qualified = f"sparselayers::{name}"
    torch.library.define(qualified, f"({arguments}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified, "default", compute)
    torch.library.register_fake(qualified, fake)
    return qualified
