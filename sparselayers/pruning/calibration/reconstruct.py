"""Block reconstruction, after EBFT (Guo et al. 2024): train a pruned block to act like the dense.

The loss is each token's relative error, so a few tokens with huge activations do not dominate it.
The training happens on copies of the block's values, biases and norms. So the model's own
gradients, flags and hooks are never touched, and the result is put in place at once or not at all.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from sparselayers.core.process import finish
from sparselayers.nn.slot import Slot, slots_of, sparse_slots
from sparselayers.pruning.calibration.analysis import Block
from sparselayers.pruning.calibration.batches import real_tokens
from sparselayers.pruning.calibration.replay import BlockRunner
from sparselayers.pruning.calibration.snapshot import Snapshot

_FEWEST_STEPS = 32  # of an epoch, if there are that many batches
_VALIDATION_BATCHES = 8  # on which the result must beat the start
_VECTOR_SIZE = 0.1  # what a bias's or a norm's entries are taken to measure, for their step size
_WARMUP = 0.05  # of the steps. Adam's first ones go by the gradient's sign alone.
_LEAST_SIZE = 0.01  # a token's mean square counts as at least this share of the median
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-12, "weight_decay": 0}


class Training(NamedTuple):
    epochs: int
    rate: float


def reconstruct(
    block: Block, trainings: Mapping[Slot, Training], runner: BlockRunner, dense: BlockRunner
) -> bool:
    """Train the block toward its dense outputs. False if there is nothing to train or to match."""
    numbers = runner.analysis.needed_batches(block, block.jobs, _FEWEST_STEPS)
    targets = {number: dense.outputs(block, number) for number in numbers}
    student = _Student(block, trainings, runner)
    validation = numbers[:: math.ceil(len(numbers) / _VALIDATION_BATCHES) or 1]

    def error() -> float:
        losses = [student.loss(number, targets[number], False) for number in validation]
        return sum((float(loss) for loss in losses if loss is not None), 0.0) / len(validation)

    if not student.masters or not any(targets.values()):
        return False
    before, epochs = error(), max(training.epochs for training in trainings.values())
    generator = np.random.default_rng(0)
    order = [int(number) for _ in range(epochs) for number in generator.permutation(numbers)]
    # A block that is nearly right needs smaller steps than a poor one.
    relative_error = math.sqrt(min(before, 1))
    rates = [relative_error * each for each in student.step_sizes()]
    for step, number in enumerate(order if before > 0 else ()):
        loss = student.loss(number, targets[number], True)
        if loss is not None and loss.requires_grad and loss.isfinite():
            scale = torch.full_like(loss, 1 / before)  # keeps the gradients far from Adam's epsilon
            gradients = torch.autograd.grad(loss, student.masters, scale, allow_unused=True)
            share = min((step + 1) / (_WARMUP * len(order)), 1 - step / len(order))
            student.step(gradients, [rate * share for rate in rates])
    if error() < before:
        student.commit()
    return True


class _Student:
    """Copies of a block's trainable tensors, in at least single precision."""

    def __init__(self, block: Block, trainings: Mapping[Slot, Training], runner: BlockRunner):
        self._block, self._runner, holders = block, runner, runner.analysis.holders
        self._snapshot = Snapshot(block.unit)
        values = {id(slot.parameter): slot for _, slot in sparse_slots(block.unit)}
        self._rates = {id(slot.parameter): each.rate for slot, each in trainings.items()}
        self._places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
        for module in block.unit.modules():
            for key, each in module.named_parameters(recurse=False, remove_duplicate=False):
                is_wanted = values[id(each)] in trainings if id(each) in values else each.dim() == 1
                if is_wanted and each.is_floating_point() and each.numel():
                    self._places.setdefault(each, []).append((module, key))
        # What is tied to another block would change that one too.
        self._places = {p: at for p, at in self._places.items() if holders[id(p)] <= len(at)}
        self.masters = [
            each.detach()
            .to(torch.promote_types(each.dtype, torch.float32), copy=True)
            .requires_grad_()
            for each in self._places
        ]
        self._states = [
            (torch.zeros_like(each), torch.zeros_like(each), torch.zeros((), device="cpu"))
            for each in self.masters
        ]

    def step_sizes(self) -> list[float]:
        rates = self._rates
        for_vectors = min(rates.values()) * _VECTOR_SIZE
        return [
            rates[id(each)] * _size_of(master) if id(each) in rates else for_vectors
            for each, master in zip(self._places, self.masters, strict=True)
        ]

    def loss(self, number: int, targets: list[Tensor], has_grad: bool) -> Tensor | None:
        masks = self._runner.analysis.masks(number)
        with torch.set_grad_enabled(has_grad):
            for master, (parameter, places) in zip(self.masters, self._places.items(), strict=True):
                for module, key in places:
                    self._snapshot.parameters_of(module)[key] = master.to(parameter.dtype)
        with self._snapshot.swapped_in([self._block.unit]):
            outputs = self._runner.outputs(self._block, number, has_grad)
        with torch.set_grad_enabled(has_grad):
            errors = [
                relative_errors(self._block, output, target, masks).square().mean(1)
                for output, target in zip(outputs, targets, strict=False)
                if output.shape == target.shape and target.numel()
            ]
            return torch.cat(errors).mean() if sum(map(len, errors)) else None

    def step(self, gradients: Sequence[Tensor | None], rates: Sequence[float]) -> None:
        """Functional, since an Optimizer would call the hooks that watch the user's optimizers."""
        for master, gradient, rate, (mean, square, count) in zip(
            self.masters, gradients, rates, self._states, strict=True
        ):
            if gradient is not None:
                tensors: Any = [master], [gradient], [mean], [square], [], [count]
                adam(*tensors, lr=rate, amsgrad=False, maximize=False, **_ADAM)

    def commit(self) -> None:
        pairs = zip(self._places, self.masters, strict=True)
        finish(*(functools.partial(write, parameter, master) for parameter, master in pairs))


def _size_of(values: Tensor) -> float:
    return float(values.detach().square().mean().sqrt())


def write(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


def relative_errors(block: Block, output: Tensor, target: Tensor, masks: list[Tensor]) -> Tensor:
    """A row for each real token or image: its error over the target's root mean square."""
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
    floor = _LEAST_SIZE * sizes.median().nan_to_num() + torch.finfo(dtype).tiny ** 0.5
    return (output - target) * (sizes + floor).rsqrt()
