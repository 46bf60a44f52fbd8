"""A block's outputs, and the unit in which their error is measured."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.torch_compat import call_with_hooks
from sparselayers.nn.slot import slots_of
from sparselayers.pruning.calibration.batches import real_tokens, tensors_in
from sparselayers.pruning.calibration.survey import Block

_QUIET = 0.01  # a token counts as at least this share of the mean, in mean square


def collecting(block: Block, outputs: list[Tensor], has_grad: bool) -> Callable[..., Any]:
    """For `Stream.run`: keeps the first floating-point tensor that each call of the block gives."""

    def call(unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if unit is not block.unit:
            return call_with_hooks(unit, *args, **kwargs)
        with torch.set_grad_enabled(has_grad):
            output = call_with_hooks(unit, *args, **kwargs)
            floats = [each for each in tensors_in(output) if each.is_floating_point()]
            outputs.extend(each.clone() for each in floats[:1])
        return output

    return call


def relative_errors(block: Block, output: Tensor, target: Tensor, masks: list[Tensor]) -> Tensor:
    """A row for each real token or image: its error over its root mean square."""
    dtype, is_real = torch.promote_types(target.dtype, torch.float32), None
    slots = (slot for module in block.unit.modules() for slot in slots_of(module))
    if target.dim() > 3 and any(slot.kind.weight_rank > 3 for slot in slots):
        output, target = output.flatten(1), target.flatten(1)
    else:
        is_real = real_tokens(target.shape[:-1], masks)
        output, target = (torch.atleast_2d(each).flatten(0, -2) for each in (output, target))
    if is_real is not None:
        output, target = (each[is_real.to(each.device)] for each in (output, target))
    output, target = output.to(dtype), target.to(dtype)
    sizes = target.square().mean(1, keepdim=True)
    floor = _QUIET * sizes.median().nan_to_num() + torch.finfo(dtype).tiny ** 0.5
    return (output - target) * (sizes + floor).rsqrt()


def random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu")
    return bits.to(like).mul_(2).sub_(1)
