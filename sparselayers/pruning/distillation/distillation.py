"""The loss that draws a model toward its teacher."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sparselayers.pruning.distillation.blocks import named_blocks, repeated_blocks
from sparselayers.pruning.distillation.lessons import Lesson, LessonCache, run
from sparselayers.pruning.distillation.losses import OUTPUT_LOSSES, relative_error
from sparselayers.pruning.targets import unwrapped

# By transformers' `config.problem_type`.
_OUTPUTS_OF_PROBLEM = {"regression": "values", "multi_label_classification": "sigmoid"}


class Distillation:
    """Called with a batch, runs `model` and `teacher` and returns a loss to call backward on.

    The loss is the divergence of the logits at `temperature`, plus `block_weight` times the mean
    relative error of the blocks' outputs, plus `label_weight` times the loss that the model
    returns. Padding is left out. `blocks` holds names or globs, and by default the model's
    repeated layers. `outputs` says how to read what the model returns. Up to `cache_gb` of the
    teacher's outputs are kept for batches that come again. The teacher is put in eval mode.
    """

    def __init__(
        self,
        model: nn.Module,
        teacher: nn.Module,
        *,
        temperature: float = 2.0,
        block_weight: float = 40.0,
        label_weight: float = 0.0,
        blocks: str | Sequence[str] | None = None,
        outputs: Literal["softmax", "sigmoid", "values"] | None = None,
        cache_gb: float = 0.0,
    ) -> None:
        _check_pair(model, teacher)
        _check_numbers(
            temperature=temperature,
            block_weight=block_weight,
            label_weight=label_weight,
            cache_gb=cache_gb,
        )
        if temperature == 0:
            raise ValueError("expected a temperature above 0, got 0. Use 1 for plain logits.")
        if outputs is not None and outputs not in OUTPUT_LOSSES:
            raise ValueError(f"expected outputs to be one of {[*OUTPUT_LOSSES]}, got {outputs!r}.")
        self._model, self._teacher = model, unwrapped(teacher).eval()
        self._temperature, self._outputs = temperature, outputs
        self._block_weight, self._label_weight = block_weight, label_weight
        self._blocks = self._find_blocks(blocks) if block_weight else []
        self._cache = LessonCache(cache_gb * 1e9)

    @property
    def blocks(self) -> tuple[str, ...]:
        """The names of the modules whose outputs are compared."""
        return tuple(self._blocks)

    def __call__(self, batch: Any) -> Tensor:
        """`batch` is a tensor, a tuple of arguments or a mapping of keyword arguments."""
        return self._loss(self._model, batch)

    def attach(self, trainer: Any) -> None:
        """Make a transformers Trainer train on this loss. It evaluates as before."""
        if unwrapped(trainer.model) is not unwrapped(self._model):
            raise ValueError("expected a Trainer of the model that is distilled, got another's.")
        stock = trainer.compute_loss

        def compute_loss(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return stock(model, inputs, *args, **kwargs)
            return self._loss(model, inputs)  # Trainer's wrapper, which averages the gradients

        self._teacher.to(trainer.args.device)
        trainer.compute_loss = compute_loss
        # The loss is one batch's mean, which Trainer must divide when it accumulates gradients.
        trainer.model_accepts_loss_kwargs, trainer.loss_is_scaled_for_ga = False, False

    def __repr__(self) -> str:
        return f"Distillation(blocks={len(self._blocks)}, temperature={self._temperature:g})"

    def _find_blocks(self, patterns: str | Sequence[str] | None) -> list[str]:
        if patterns is None:
            names = list(repeated_blocks(self._teacher))
        else:
            names = named_blocks(
                self._teacher, [patterns] if isinstance(patterns, str) else patterns
            )
        present = dict(unwrapped(self._model).named_modules(remove_duplicate=False))
        if missing := [name for name in names if name not in present]:
            raise ValueError(
                f"the teacher has the block {missing[0]!r}, and the model does not. Name blocks "
                "that both have with `blocks`, or set `block_weight` to 0."
            )
        return names

    def _loss(self, model: nn.Module, batch: Any) -> Tensor:
        wanted = self._teach(batch)
        own = run(model, batch, self._blocks)
        compare = OUTPUT_LOSSES[self._outputs or self._kind_of_outputs(wanted)]
        loss = compare(*_alike(own.outputs, wanted.outputs, "the output"), self._temperature)
        if self._blocks:
            loss = loss + self._block_weight * self._block_error(own, wanted).to(loss.device)
        if self._label_weight:
            if own.loss is None:
                raise ValueError(
                    "`label_weight` needs a model that returns a `loss`, and this one did not. "
                    "Put `labels` in the batch."
                )
            loss = loss + self._label_weight * own.loss
        return loss

    def _teach(self, batch: Any) -> Lesson:
        key = self._cache.key_of(batch)
        if (lesson := self._cache.get(key)) is not None:
            return lesson
        # On its fast path, torch's TransformerEncoder hands nested tensors from block to block.
        was_fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with torch.no_grad():
                lesson = run(self._teacher.eval(), batch, self._blocks, cast=True)
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fast)
        self._cache.offer(key, lesson)
        return lesson

    def _kind_of_outputs(self, lesson: Lesson) -> str:
        problem = getattr(getattr(self._teacher, "config", None), "problem_type", None)
        if problem in _OUTPUTS_OF_PROBLEM:
            return _OUTPUTS_OF_PROBLEM[problem]
        # The softmax of a single number is always 1, and would teach nothing.
        return "softmax" if lesson.has_logits and lesson.outputs.shape[-1] > 1 else "values"

    def _block_error(self, own: Lesson, wanted: Lesson) -> Tensor:
        # In training, a model may skip a block at random.
        errors = [
            relative_error(*_alike(state, target, f"the block {name!r}")).to(own.outputs.device)
            for name, targets in wanted.blocks.items()
            for state, target in zip(own.blocks.get(name, ()), targets, strict=False)
        ]
        if not errors:
            raise ValueError(
                f"no block, such as {self._blocks[0]!r}, was called and returned a tensor in both "
                "models. Name others with `blocks`, or set `block_weight` to 0. A compiled model "
                "that has already run hides its blocks: call torch.compiler.reset() first."
            )
        return torch.stack(errors).mean()


def _alike(own: Tensor, wanted: Tensor, what: str) -> tuple[Tensor, Tensor]:
    """Both on the model's device, in float32 or better."""
    if own.shape != wanted.shape:
        raise ValueError(
            f"expected {what} to have the teacher's rows and features, {tuple(wanted.shape)}, got "
            f"{tuple(own.shape)}. A teacher needs the model's classes, and unless `block_weight` "
            "is 0 its widths too."
        )
    dtype = torch.promote_types(own.dtype, torch.float32)
    return own.to(dtype), wanted.to(own.device, dtype)


def _check_pair(model: nn.Module, teacher: nn.Module) -> None:
    for name, module in (("model", model), ("teacher", teacher)):
        if not isinstance(module, nn.Module):
            raise TypeError(f"expected {name} to be an nn.Module, got {type(module).__name__}.")
    trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    if any(id(parameter) in trained for parameter in teacher.parameters()):
        raise ValueError(
            "the teacher shares trainable parameters with the model, so it would change with it. "
            "Make it with copy.deepcopy(model), before pruning."
        )


def _check_numbers(**values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"expected {name} to be a finite number from 0, got {value!r}.")
