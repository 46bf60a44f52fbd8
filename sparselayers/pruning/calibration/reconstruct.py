"""Block reconstruction, after EBFT (Guo et al. 2024): train a pruned block to act like the dense.

The loss is each token's relative error, so a few tokens with huge activations do not dominate it.
The training happens on copies of the block's values, biases and norms. So the model's own
gradients, flags and hooks are never touched, and the result is put in place at once or not at all.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from sparselayers.core.indexing import widened
from sparselayers.core.process import finish
from sparselayers.nn.slot import Slot, slots_of, sparse_slots
from sparselayers.pruning.batches import real_tokens
from sparselayers.pruning.calibration.analysis import Block
from sparselayers.pruning.calibration.replay import BlockRunner, Snapshot
from sparselayers.recipe import Reconstruct

_FEWEST_STEPS = 32  # of an epoch, if there are that many batches
_VALIDATION_BATCHES = 8  # on which the result must beat the start
_VECTOR_SIZE = 0.1  # what a bias's or a norm's entries are taken to measure, for their step size
_WARMUP = 0.05  # of the steps. Adam's first ones go by the gradient's sign alone.
_LEAST_SIZE = 0.01  # a token's mean square counts as at least this share of the median
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-12, "weight_decay": 0}
_ADAM |= {"amsgrad": False, "maximize": False}


def reconstruct(
    block: Block, trainings: Mapping[Slot, Reconstruct], runner: BlockRunner, dense: BlockRunner
) -> bool:
    """Train the block toward its dense outputs. False if there is nothing to train or to match."""
    analysis, places = runner.analysis, _trainable(block, trainings, runner.analysis.holders)
    numbers = analysis.needed_batches(block, block.jobs, _FEWEST_STEPS)
    targets = {number: dense.outputs(block, number) for number in numbers}
    if not places or not any(targets.values()):
        return False
    snapshot = Snapshot(block.unit)
    masters = {each: widened(each.detach()).clone().requires_grad_() for each in places}

    def loss_of(number: int, has_grad: bool) -> Tensor | None:
        with torch.set_grad_enabled(has_grad):
            with snapshot.swapped_in([block.unit]):
                for parameter, master in masters.items():
                    for module, key in places[parameter]:
                        module._parameters[key] = master.to(parameter.dtype)  # type: ignore[assignment]
                outputs = runner.outputs(block, number, has_grad)
            errors = [
                relative_errors(block, output, target, analysis.masks(number)).square().mean(1)
                for output, target in zip(outputs, targets[number], strict=False)
                if output.shape == target.shape and target.numel()
            ]
            return torch.cat(errors).mean() if sum(map(len, errors)) else None

    def error() -> float:
        validation = numbers[:: math.ceil(len(numbers) / _VALIDATION_BATCHES)]
        return sum(float(loss_of(number, False) or 0) for number in validation) / len(validation)

    before, epochs = error(), max(training.epochs for training in trainings.values())
    generator = np.random.default_rng(0)
    order = [int(number) for _ in range(epochs) for number in generator.permutation(numbers)]
    rates = {slot.parameter: each.rate for slot, each in trainings.items()}
    for_vectors, optimizers = min(rates.values()) * _VECTOR_SIZE, []
    for parameter, master in masters.items():
        rate = rates[parameter] * _size_of(master) if parameter in rates else for_vectors
        # A block that is nearly right needs smaller steps than a poor one.
        optimizers.append(_adam_for(master, math.sqrt(min(before, 1)) * rate))
    for step, number in enumerate(order if before > 0 else ()):
        loss = loss_of(number, True)
        if loss is not None and loss.requires_grad and loss.isfinite():
            scale = torch.full_like(loss, 1 / before)  # keeps the gradients far from Adam's epsilon
            gradients = torch.autograd.grad(loss, [*masters.values()], scale, allow_unused=True)
            share = min((step + 1) / (_WARMUP * len(order)), 1 - step / len(order))
            for update, gradient in zip(optimizers, gradients, strict=True):
                update(gradient, share)
    if error() < before:
        finish(*(functools.partial(write, *pair) for pair in masters.items()))
    return True


def _trainable(
    block: Block, trainings: Mapping[Slot, Reconstruct], holders: Counter[int]
) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """The block's values, biases and norms, each with the modules and keys that hold it."""
    values = {slot.parameter: slot for _, slot in sparse_slots(block.unit)}
    places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for module in block.unit.modules():
        for key, each in module.named_parameters(recurse=False, remove_duplicate=False):
            is_wanted = values[each] in trainings if each in values else each.dim() == 1
            if is_wanted and each.is_floating_point() and each.numel():
                places.setdefault(each, []).append((module, key))
    # What is tied to another block would change that one too.
    return {each: own for each, own in places.items() if holders[id(each)] <= len(own)}


def _adam_for(master: Tensor, rate: float) -> Callable[[Tensor | None, float], None]:
    """Functional, since an Optimizer would call the hooks that watch the user's optimizers."""
    count = torch.zeros((), device="cpu")
    state: Any = [torch.zeros_like(master)], [torch.zeros_like(master)], [], [count]

    def update(gradient: Tensor | None, share: float) -> None:
        if gradient is not None:
            adam([master], [gradient], *state, lr=rate * share, **_ADAM)

    return update


def _size_of(values: Tensor) -> float:
    return float(values.detach().square().mean().sqrt())


def write(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


def relative_errors(block: Block, output: Tensor, target: Tensor, masks: list[Tensor]) -> Tensor:
    """A row for each real token or image: its error over the target's root mean square."""
    slots = (slot for module in block.unit.modules() for slot in slots_of(module))
    if target.dim() > 3 and any(slot.kind.weight_rank > 3 for slot in slots):
        output, target = output.flatten(1), target.flatten(1)
    else:
        is_real = real_tokens(target.shape[:-1], masks)
        rows = slice(None) if is_real is None else is_real.to(target.device)
        output, target = (torch.atleast_2d(each).flatten(0, -2)[rows] for each in (output, target))
    output, target = widened(output), widened(target)
    sizes = target.square().mean(1, keepdim=True)
    floor = _LEAST_SIZE * sizes.median().nan_to_num() + torch.finfo(sizes.dtype).tiny ** 0.5
    return (output - target) * (sizes + floor).rsqrt()
