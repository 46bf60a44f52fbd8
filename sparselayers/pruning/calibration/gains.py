"""Row gains: how much a block magnifies an error in each row of a weight.

Rows differ a hundredfold: a unit that seldom fires, a channel that its norm scales down, a query
beside a value. Backpropagating random directions from the block's output measures all of these.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparselayers.nn.slot import Slot
from sparselayers.pruning.batches import is_out_of_memory
from sparselayers.pruning.calibration.analysis import Block
from sparselayers.pruning.calibration.capture import capture_products
from sparselayers.pruning.calibration.products import Product
from sparselayers.pruning.calibration.reconstruct import relative_errors
from sparselayers.pruning.calibration.replay import BlockRunner

_MOST_BATCHES = 8
_LEAST = 0.01  # of the median square: a row that these batches leave idle may matter on others
_LEAST_OF_NORM, _MOST = 1e-4, 1e4  # within these, a row can be divided by its gain again
# Gradients hold for small errors only: a saturated softmax has none, yet needs its rows.
_MEASURED_POWER = 0.5  # so a measured gain counts to this power, and a norm's own in full


def row_gains(block: Block, dense: BlockRunner) -> dict[Slot, Tensor]:
    """For the weights whose method aims at the dense outputs. `dense` must run on a snapshot."""
    # N:M gives every row the same number of weights, whatever it is worth.
    slots = [job.slot for job in block.jobs if job.method.fits_dense and job.structure != "n:m"]
    is_lone = len(block.jobs) == 1 and block.jobs[0].slot.module is block.unit
    called = [slot for slot in slots if not (is_lone or dense.analysis.uses[slot].is_read)]
    squares = _measured(block, called, dense) if called else {}
    inside, gains = set(block.unit.modules()), {}
    for slot in slots:
        norm, parts = dense.analysis.uses[slot].norm, slot.layout.parts
        if norm is not None:
            own = (norm.get_buffer("running_var").float() + getattr(norm, "eps", 0)).rsqrt()
            if isinstance(scale := getattr(norm, "weight", None), Tensor):
                own = own * scale.detach().abs()
            gains[slot] = _over_median(own, parts).clamp(min=_LEAST_OF_NORM)
        if slot in squares:
            exact = gains.get(slot, 1)
            beyond = squares[slot] / exact**2 if norm in inside else squares[slot]
            gains[slot] = exact * (_over_median(beyond, parts) + _LEAST) ** (_MEASURED_POWER / 2)
    return gains


def random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu")
    return bits.to(like).mul_(2).sub_(1)


def _over_median(sizes: Tensor, parts: int) -> Tensor:
    sizes = sizes.view(parts, -1)
    # Along a dimension, CUDA has no deterministic median.
    medians = torch.stack([part.nanmedian() for part in sizes.masked_fill(sizes == 0, math.nan)])
    return (sizes / medians[:, None]).nan_to_num(1).clamp(max=_MOST).view(-1)


def _measured(block: Block, slots: Sequence[Slot], dense: BlockRunner) -> dict[Slot, Tensor]:
    """The sums of the squared gradients of each row's outputs."""
    # The weights are frozen, so that none gets a gradient, and the graph starts here.
    anchor, squares = torch.zeros((), device="cpu", requires_grad=True), dict[Slot, Tensor]()

    def add(slot: Slot, part: int | None, gradient: Tensor) -> None:
        rows = slot.kind.output_rows(slot.module, gradient).float()
        total = squares.setdefault(slot, rows.new_zeros(slot.layout.matrix_shape[0]))
        (total if part is None else total.chunk(slot.layout.parts)[part]).add_(rows.square().sum(0))

    def watch(product: Product, output: Any) -> None:
        if torch.is_grad_enabled() and isinstance(output, Tensor):
            tracked = output if output.requires_grad else output.add_(anchor)
            tracked.register_hook(functools.partial(add, product.slot, product.part))

    capture = functools.partial(capture_products, slots, after=watch)
    for number in sorted(block.spans)[:: math.ceil(len(block.spans) / _MOST_BATCHES) or 1]:
        masks, generator = dense.analysis.masks(number), torch.Generator().manual_seed(number)
        try:
            outputs = dense.outputs(block, number, True, capture)
            with torch.enable_grad():
                errors = [relative_errors(block, each, each.detach(), masks) for each in outputs]
            directions = [random_signs(each, generator) for each in errors]
            torch.autograd.grad(errors, anchor, directions, allow_unused=True)
        except RuntimeError as error:
            # A block without a backward pass gets no gains. Its other faults show in the next pass.
            if is_out_of_memory(error):
                raise
    return {slot: each for slot, each in squares.items() if each.isfinite().all()}
