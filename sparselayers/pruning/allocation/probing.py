"""Gradients of random directions in a model's output.

The directions are drawn so that, for such a gradient G and a small change D of a weight, the mean
of (G · D)² is the error that D causes: the KL divergence of the predictions if the output has
`logits`, and otherwise its squared error over its mean square. One backward pass serves every
layer, and the errors of all layers are in one unit.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.core.progress import track
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.batches import evaluating, setting
from sparselayers.pruning.calibration.gains import random_signs
from sparselayers.pruning.calibration.snapshot import Snapshot
from sparselayers.pruning.fidelity.losses import class_divergence, relative_error
from sparselayers.pruning.fidelity.outputs import UnreadableOutput, outputs_of
from sparselayers.pruning.methods.moments import widened

# Gets a gradient like the slot's Parameter, and the factor that its squares are to be taken with.
Receiver = Callable[[Tensor, float], None]
_FEWEST_DIRECTIONS = 4
_MASKED_LOGIT = 6e4  # stands for the infinite logit of a class that is ruled out, and fits float16


def probe(model: nn.Module, receivers: Mapping[Slot, Receiver], batches: Mapping[int, Any]) -> None:
    """Give each slot's gradients for the batches to its receiver. The model stays as it is."""
    repeats = math.ceil(_FEWEST_DIRECTIONS / len(batches))

    def take(receive: Receiver, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None  # so that only one is held at a time
        if gradient is not None:
            receive(widened(gradient.to_dense()), 1 / (rows * repeats * len(batches)))

    # cuDNN has no backward pass for a recurrent layer in eval mode.
    without_cudnn = setting(torch.backends.cudnn, "enabled", False)
    with evaluating(model), Snapshot(model).swapped_in([model]), torch.enable_grad(), without_cudnn:
        leaves = [slot.parameter.requires_grad_() for slot in receivers]
        for receive, leaf in zip(receivers.values(), leaves, strict=True):
            leaf.register_post_accumulate_grad_hook(functools.partial(take, receive))
        for number, batch in track(batches.items(), "Measuring sensitivities"):
            outputs, is_logits = _outputs(model, number, batch)
            outputs = [output for output in outputs if output.requires_grad and len(output)]
            rows, generator = sum(map(len, outputs)), torch.Generator().manual_seed(number)
            draw = _along_logits if is_logits else _along_features
            for left in reversed(range(repeats if outputs else 0)):
                directions = [draw(widened(each.detach()), generator).to(each) for each in outputs]
                torch.autograd.backward(outputs, directions, retain_graph=left > 0, inputs=leaves)


def check_batches(model: nn.Module, batches: Mapping[int, Any]) -> None:
    with evaluating(model):
        for number, batch in batches.items():
            _outputs(model, number, batch)


def output_error(model: nn.Module, unpruned: Snapshot, number: int, batch: Any) -> float:
    """The error that the gradients estimate, measured for one batch."""
    with unpruned.swapped_in([model]):
        wanted, is_logits = _outputs(model, number, batch)
    loss = class_divergence if is_logits else relative_error
    pairs = zip(_outputs(model, number, batch)[0], wanted, strict=True)
    return sum(float(loss(a.float(), b.float(), 1)) for a, b in pairs if a.shape == b.shape)


def _outputs(model: nn.Module, number: int, batch: Any) -> tuple[list[Tensor], bool]:
    """The output as matrices with a row for each prediction, and whether they are logits."""
    try:
        outputs = outputs_of(model, number, batch).values()
    except UnreadableOutput as error:
        advice = "Pass the part of the model that computes its scores, as floating-point tensors."
        raise ValueError(f"{error} {advice}") from None
    logits = [rows.clamp_min(-_MASKED_LOGIT) for rows, kind in outputs if kind == "softmax"]
    matrices = logits or [rows for rows, _ in outputs]
    if not all(each.isfinite().all() for each in matrices):
        raise ValueError(f"expected a finite output, but batch {number} gives NaN or infinity.")
    return matrices, bool(logits)


def _along_logits(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Its covariance is half the softmax's Fisher information."""
    probabilities = logits.softmax(1)
    scaled = random_signs(probabilities, generator).mul_((probabilities / 2).sqrt_())
    return scaled.addcmul_(probabilities, scaled.sum(1, keepdim=True), value=-1)


def _along_features(output: Tensor, generator: torch.Generator) -> Tensor:
    return random_signs(output, generator).div_(float(output.square().sum(1).mean().sqrt()) or 1.0)
