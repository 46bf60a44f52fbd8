"""Block reconstruction, after EBFT (Guo et al. 2024): train a pruned block to act like the dense.

The training happens on copies of the block's values, biases and norms. So the model's own
gradients, flags and hooks are never touched, and the result is put in place at once or not at all.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sparselayers.core.process import finish
from sparselayers.core.torch_compat import call_with_hooks
from sparselayers.nn.slot import Slot, sparse_slots
from sparselayers.pruning.calibration.batches import real_tokens, tensors_in, token_masks
from sparselayers.pruning.calibration.replay import Stream
from sparselayers.pruning.calibration.snapshot import Snapshot
from sparselayers.pruning.calibration.survey import Block, Survey

_JUDGING_BATCHES = 8  # on which the result must beat the start
_VECTOR_SIZE = 0.1  # what a bias's or a norm's entries are taken to measure, for their step size
_QUIET = 0.01  # a token counts as at least this share of the mean, in mean square


class Training(NamedTuple):
    epochs: int
    rate: float  # the first step's size, as a share of a weight's root mean square


def reconstruct(
    survey: Survey,
    block: Block,
    trainings: Mapping[Slot, Training],
    streams: tuple[Stream, Stream],
    holders: Counter[int],
) -> bool:
    """Train the block on the first stream's inputs toward the second's outputs, if it has any.

    `holders` counts the model's modules by the ids of their parameters.
    """
    numbers = sorted(block.spans)
    targets = {number: _outputs(streams[1], block, number) for number in numbers}
    trainee = _Trainee(survey, block, trainings, streams[0], holders)
    judge = numbers[:: math.ceil(len(numbers) / _JUDGING_BATCHES) or 1]

    def error() -> float:
        losses = [trainee.loss(number, targets[number], False) for number in judge]
        return sum((float(loss) for loss in losses if loss is not None), 0.0)

    if not trainee.masters or not any(targets.values()):
        return False
    before, epochs = error(), max(training.epochs for training in trainings.values())
    generator = np.random.default_rng(0)
    order = [int(number) for _ in range(epochs) for number in generator.permutation(numbers)]
    adam = _Adam(trainee.masters, trainee.rates)
    for step, number in enumerate(order if before > 0 else ()):
        loss = trainee.loss(number, targets[number], True)
        if loss is not None and loss.requires_grad and loss.isfinite():
            scale = torch.full_like(loss, 1 / before)  # keeps the gradients far from Adam's epsilon
            gradients = torch.autograd.grad(loss, trainee.masters, scale, allow_unused=True)
            adam.step(gradients, 1 - step / len(order))
    if error() < before:
        trainee.commit()
    return True


def _outputs(stream: Stream, block: Block, number: int, has_grad: bool = False) -> list[Tensor]:
    """The first floating-point tensor that each call of the block returns."""
    outputs: list[Tensor] = []

    def call(unit: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if unit is not block.unit:
            return call_with_hooks(unit, *args, **kwargs)
        with torch.set_grad_enabled(has_grad):
            output = call_with_hooks(unit, *args, **kwargs)
            floats = [each for each in tensors_in(output) if each.is_floating_point()]
            outputs.extend(each.clone() for each in floats[:1])
        return output

    stream.run(number, block.spans[number], call=call)
    return outputs


class _Trainee:
    def __init__(
        self,
        survey: Survey,
        block: Block,
        trainings: Mapping[Slot, Training],
        stream: Stream,
        holders: Counter[int],
    ) -> None:
        self._survey, self._block, self._stream = survey, block, stream
        self._snapshot = Snapshot(block.unit)
        self._has_maps = any(slot.kind.weight_rank > 3 for slot in trainings)
        values = {id(slot.parameter): slot for _, slot in sparse_slots(block.unit)}
        rate = min(training.rate for training in trainings.values())
        self._places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
        for module in block.unit.modules():
            for key, each in module.named_parameters(recurse=False, remove_duplicate=False):
                is_wanted = values[id(each)] in trainings if id(each) in values else each.dim() == 1
                if is_wanted and each.is_floating_point() and each.numel():
                    self._places.setdefault(each, []).append((module, key))
        # What is tied to another block would change that one too.
        self._places = {p: at for p, at in self._places.items() if holders[id(p)] <= len(at)}
        self.masters, self.rates = [], []
        for each in self._places:
            master = each.detach().to(torch.promote_types(each.dtype, torch.float32), copy=True)
            self.masters.append(master.requires_grad_())
            if id(each) in values:
                self.rates.append(trainings[values[id(each)]].rate * _size_of(master))
            else:
                self.rates.append(rate * _VECTOR_SIZE)

    def loss(self, number: int, targets: list[Tensor], has_grad: bool) -> Tensor | None:
        masks = token_masks(self._survey.model, self._survey.batches[number])
        with torch.set_grad_enabled(has_grad):
            for master, (parameter, places) in zip(self.masters, self._places.items(), strict=True):
                for module, key in places:
                    self._snapshot.parameters_of(module)[key] = master.to(parameter.dtype)
        with self._snapshot.swapped_in([self._block.unit]):
            outputs = _outputs(self._stream, self._block, number, has_grad)
        with torch.set_grad_enabled(has_grad):
            errors = [
                self._errors(output, target, masks)
                for output, target in zip(outputs, targets, strict=False)
                if output.shape == target.shape and target.numel()
            ]
            return torch.cat(errors).mean() if sum(map(len, errors)) else None

    def commit(self) -> None:
        pairs = zip(self._places, self.masters, strict=True)
        finish(*(functools.partial(write, parameter, master) for parameter, master in pairs))

    def _errors(self, output: Tensor, target: Tensor, masks: list[Tensor]) -> Tensor:
        """Each token's or image's squared error, over its mean square."""
        dtype, is_real = torch.promote_types(target.dtype, torch.float32), None
        if self._has_maps and target.dim() > 3:
            output, target = output.flatten(1), target.flatten(1)
        else:
            is_real = real_tokens(target.shape[:-1], masks)
            output, target = (torch.atleast_2d(each).flatten(0, -2) for each in (output, target))
        if is_real is not None:
            output, target = (each[is_real.to(each.device)] for each in (output, target))
        output, target = output.to(dtype), target.to(dtype)
        sizes = target.square().mean(1)
        floor = _QUIET * sizes.median().nan_to_num() + torch.finfo(dtype).tiny ** 0.5
        return (output - target).square().mean(1) / (sizes + floor)


def _size_of(values: Tensor) -> float:
    return float(values.detach().square().mean().sqrt())


def write(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


class _Adam:
    """Not torch's, whose steps would set off the hooks that watch the user's optimizers."""

    def __init__(self, parameters: list[Tensor], rates: list[float]) -> None:
        self._parameters, self._rates, self._steps = parameters, rates, 0
        self._moments = [(torch.zeros_like(each), torch.zeros_like(each)) for each in parameters]

    def step(self, gradients: tuple[Tensor | None, ...], share: float) -> None:
        self._steps += 1
        share *= math.sqrt(1 - 0.99**self._steps) / (1 - 0.9**self._steps)
        for parameter, rate, (mean, square), gradient in zip(
            self._parameters, self._rates, self._moments, gradients, strict=True
        ):
            if gradient is not None:
                mean.lerp_(gradient, 0.1)
                square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
                parameter.addcdiv_(mean, square.sqrt().add_(1e-12), value=-rate * share)
