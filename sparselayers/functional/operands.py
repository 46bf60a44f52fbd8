"""Preparation that every public product shares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparselayers.core.torch_compat import is_any_autocast_enabled
from sparselayers.core.validation import check_value_dtype


def check_dense(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {name} to be a tensor, got {type(tensor).__name__}.")
    if tensor.is_nested:
        raise TypeError(f"expected {name} to be an ordinary tensor, got a nested one. Pad it.")
    if tensor.layout != torch.strided:
        raise TypeError(f"expected {name} to be a dense tensor, got layout {tensor.layout}.")


def autocast(tensor: Any) -> Any:
    """Cast an operand, which may be None, as autocast would for a dense product."""
    if tensor is None or not is_any_autocast_enabled():
        return tensor
    device_type = tensor.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensor
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype(device_type))


def check_rank(name: str, tensor: Any, rank: int) -> None:
    check_dense(name, tensor)
    if tensor.dim() != rank:
        raise ValueError(f"expected {name} to be {rank}-D, got shape {tuple(tensor.shape)}.")


def check_matrices(device: torch.device, **operands: Any) -> None:
    """Each must be a dense matrix, or a batch of them, on `device`."""
    for name, tensor in operands.items():
        check_rank(name, tensor, max(getattr(tensor, "ndim", 0), 2))
        if tensor.device != device:
            raise ValueError(f"expected operands on one device, got {device} and {tensor.device}.")


def as_heads(*matrices: Tensor) -> tuple[Sequence[int], list[Tensor]]:
    """The shape that their leading dimensions broadcast to, and each with those joined in one."""
    shapes = [tuple(each.shape[:-2]) for each in matrices]
    try:
        # torch.broadcast_shapes would import SymPy, which takes seconds.
        leading = torch.broadcast_tensors(*[each[..., :0, :0] for each in matrices])[0].shape[:-2]
    except RuntimeError:
        raise ValueError(f"expected leading dimensions that broadcast, got {shapes}.") from None
    count = math.prod(leading)
    return leading, [x.expand(*leading, -1, -1).reshape(count, *x.shape[-2:]) for x in matrices]


def check_inner(left: Sequence[int], right: Sequence[int]) -> None:
    """Check the shapes of two factors. The right one may be a vector."""
    inner = right[-2] if len(right) > 1 else right[0]
    if left[-1] != inner:
        raise ValueError(
            f"cannot multiply shapes {tuple(left)} and {tuple(right)}: expected equal inner "
            f"sizes, got {left[-1]} and {inner}."
        )


def matched(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Two operands after autocast, by which time they must share a device and a float dtype."""
    if first.device != second.device:
        raise ValueError(
            f"expected operands on one device, got {first.device} and {second.device}."
        )
    first, second = autocast(first), autocast(second)
    check_value_dtype("the operands", first.dtype)
    if first.dtype != second.dtype:
        raise TypeError(
            f"expected operands of one dtype, got {first.dtype} and {second.dtype}. "
            "Cast one with .to()."
        )
    return first, second


def add_scaled(addend: Any, product: Tensor, beta: float, alpha: float) -> Tensor:
    """`beta * addend + alpha * product`. As in torch, a beta of 0 also drops NaN and inf."""
    check_dense("the addend", addend)
    sizes = zip(reversed(addend.shape), reversed(product.shape), strict=False)
    if addend.dim() > product.dim() or any(given not in (1, size) for given, size in sizes):
        raise ValueError(
            f"expected an addend that broadcasts to {tuple(product.shape)}, "
            f"got shape {tuple(addend.shape)}."
        )
    addend, product = matched(addend, product)
    return (scaled(product, alpha) + scaled(addend, beta)).contiguous()


def scaled(tensor: Tensor, factor: float) -> Tensor:
    if isinstance(factor, Tensor):
        return tensor * factor
    if factor == 0:
        return tensor.masked_fill(tensor.new_ones((), dtype=torch.bool), 0)
    return tensor if factor == 1 else tensor * factor
