"""The loss that trains a pruned model to match its dense teacher."""

from __future__ import annotations

import functools
import hashlib
import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparselayers.core.indexing import widened
from sparselayers.core.torch_compat import tree_flatten, tree_map_only
from sparselayers.pruning import batches
from sparselayers.pruning.allocation.depth import kept_in, shortened_stacks
from sparselayers.pruning.calibration.blocks import outermost_blocks
from sparselayers.pruning.fidelity import outputs as results
from sparselayers.pruning.fidelity.losses import OUTPUT_LOSSES, relative_error
from sparselayers.pruning.selection.matching import closest
from sparselayers.pruning.selection.targets import unwrapped
from sparselayers.recipe.values import matches

Lesson = LessonCache = SimpleNamespace  # what pickles of version 0.1.0 name as the cache


class ModelOutputs(NamedTuple):
    """All tensors are (rows, features), without padding."""

    outputs: dict[str, results.Output]
    blocks: dict[str, list[Tensor]]
    loss: Tensor | None  # the model's own, on the batch's labels


class Distillation:
    """Called with a batch, runs `model` and `teacher` and returns a loss to call backward on.

    The loss is the error of the outputs, plus `block_weight` times the mean relative error of the
    blocks' outputs, plus `label_weight` times the loss that the model returns. Padding is left out.
    Where `depth` has removed blocks, one that stays stands in for those removed after it too.

    Args:
        model: The model to train, or its DDP wrapper.
        teacher: Usually a copy of the model from before pruning. It is put in eval mode.
        temperature: Softens logits before their KL divergence is taken.
        block_weight: Use 0 for a teacher of another shape.
        label_weight: Needs a model that returns a `loss`.
        blocks: Names or globs of the modules to compare. By default, the repeated layers.
        outputs: What the model returns: "softmax" or "sigmoid" for logits, "embedding" or
            "values". By default it is read from the model, and a plain tensor gets a loss that
            suits both logits and values.
        cache_gb: Memory for the teacher's outputs, for batches that come again.

    Raises:
        ValueError: An option is invalid, the two share trainable parameters, or a block is missing
            from one. A call raises it if their outputs differ in shape.

    Example:
        >>> import copy
        >>> teacher = nn.Sequential(nn.Linear(64, 10))
        >>> model = copy.deepcopy(teacher)
        >>> _ = sl.sparsify(model, 0.8)
        >>> loss = sl.Distillation(model, teacher)(torch.randn(16, 64))
        >>> loss.backward()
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
        outputs: results.OutputKind | None = None,
        cache_gb: float = 0.0,
    ) -> None:
        for name, module in (("model", model), ("teacher", teacher)):
            if not isinstance(module, nn.Module):
                raise TypeError(f"expected {name} to be an nn.Module, got {type(module).__name__}.")
        if any(each.requires_grad for each in {*model.parameters()} & {*teacher.parameters()}):
            raise ValueError(
                "the teacher shares trainable parameters with the model, so it would change with "
                "it. Make it with copy.deepcopy(model), before pruning."
            )
        weights = {"block_weight": block_weight, "label_weight": label_weight}
        for name, value in {"temperature": temperature, **weights, "cache_gb": cache_gb}.items():
            if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"expected {name} to be a finite number from 0, got {value!r}.")
        if temperature == 0:
            raise ValueError("expected a temperature above 0, got 0. Use 1 for plain logits.")
        results.check_kind(outputs)
        self._model, self._teacher = model, unwrapped(teacher).eval()
        self._temperature, self._outputs = temperature, outputs
        self._block_weight, self._label_weight = block_weight, label_weight
        self._blocks = self._find_blocks(blocks) if block_weight else []
        self._pairs()
        # Nothing is evicted: each epoch asks for every batch once, so the first are as good as any.
        self._cache: dict[bytes | None, ModelOutputs] = {}
        self._capacity = self._free = cache_gb * 1e9

    @property
    def blocks(self) -> tuple[str, ...]:
        """The names of the modules whose outputs are compared."""
        return tuple(self._pairs())

    def __call__(self, batch: Any) -> Tensor:
        """`batch` is a tensor, a tuple of arguments, a mapping of keyword arguments, or texts."""
        return self._loss(self._model, batch)

    def attach(self, trainer: Any) -> None:
        """Make a Trainer, also of sentence-transformers, train on this loss alone."""
        if unwrapped(trainer.model) is not unwrapped(self._model):
            raise ValueError("expected a Trainer of the model that is distilled, got another's.")
        stock = trainer.compute_loss

        def compute_loss(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return stock(model, inputs, *args, **kwargs)
            # `model` is Trainer's wrapper, which averages the gradients.
            return _mean([self._loss(model, batch) for batch in _batches_in(trainer, inputs)])

        self._teacher.to(trainer.args.device)
        trainer.compute_loss = compute_loss
        # The loss is one batch's mean, which Trainer must divide when it accumulates gradients.
        trainer.model_accepts_loss_kwargs, trainer.loss_is_scaled_for_ga = False, False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": self._capacity}

    def __setstate__(self, state: dict[str, Any]) -> None:
        capacity = cache = state["_cache"]
        if isinstance(cache, SimpleNamespace):  # version 0.1.0 pickled the cached outputs too
            kept = [(each.outputs, each.blocks) for each in cache._lessons.values()]
            capacity = cache._free + sum(tensor.nbytes for tensor in batches.tensors_in(kept))
        vars(self).update(state, _cache={}, _capacity=capacity, _free=capacity)

    def __repr__(self) -> str:
        return f"Distillation(blocks={len(self.blocks)}, temperature={self._temperature:g})"

    def _find_blocks(self, patterns: str | Sequence[str] | None) -> list[str]:
        if patterns is None:  # not inner blocks: two models send different tokens to an expert
            return list(outermost_blocks(self._teacher))
        return _named_blocks(self._teacher, patterns)

    def _pairs(self) -> dict[str, str]:
        """The teacher's block for each of the model's. A Pruner may remove blocks at any time."""
        names = {name: name for name in self._blocks}
        teacher = dict(self._teacher.named_modules())
        for stack, (kept, _) in shortened_stacks(unwrapped(self._model)).items():
            theirs = kept_in(teacher[stack]).blocks if stack in teacher else ()
            if len(theirs) == len(kept) or not set(kept) <= set(theirs):
                continue
            ends = [theirs.index(number) - 1 for number in kept[1:]] + [len(theirs) - 1]
            prefix = f"{stack}." if stack else ""
            for name in [each for each in names if each.startswith(prefix)]:
                number, dot, rest = name.removeprefix(prefix).partition(".")
                del names[name]
                if int(number) in ends:
                    names[name] = f"{prefix}{ends.index(int(number))}{dot}{rest}"
        present = dict(unwrapped(self._model).named_modules(remove_duplicate=False))
        if missing := [name for name in names.values() if name not in present]:
            raise ValueError(
                f"the teacher has the block {missing[0]!r}, and the model does not. Name blocks "
                "that both have with `blocks`, or set `block_weight` to 0."
            )
        return {own: name for name, own in names.items()}

    def _loss(self, model: nn.Module, batch: Any) -> Tensor:
        arguments = batches.as_arguments(model, batch)
        pairs = self._pairs()
        wanted = self._teacher_outputs(arguments, pairs)
        own = self._run(model, arguments, {name: name for name in pairs}, cast=False)
        errors = []
        for name, (rows, kind) in wanted.outputs.items():  # a teacher may have other heads too
            output = own.outputs.get(name)
            if output and (name == "main" or output.rows.shape == rows.shape):
                pair = _alike(output.rows, rows, "the output")
                errors.append(OUTPUT_LOSSES[kind](*pair, self._temperature))
        loss = _mean(errors)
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

    def _run(
        self, model: nn.Module, arguments: Any, blocks: Mapping[str, str], *, cast: bool
    ) -> ModelOutputs:
        """With `cast`, floating-point inputs take the model's dtype."""
        if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise TypeError("DataParallel splits the batch, and mixes up the blocks. Use torchrun.")
        masks, states = batches.token_masks(model, arguments), dict[str, list[Tensor]]()

        def keep(name: str, block: nn.Module, inputs: Any, output: Any) -> None:
            if (state := results.first_tensor(output)) is not None:
                # The next layer may overwrite it, as ReLU(inplace=True) does.
                states.setdefault(name, []).append(state.clone())

        with ExitStack() as hooks:
            for name, path in blocks.items():
                block = unwrapped(model).get_submodule(path)
                hooks.enter_context(block.register_forward_hook(functools.partial(keep, name)))
            output = batches.prepare_call(model, arguments, cast=cast)()
        rows = tree_map_only(Tensor, lambda state: results.real_rows(state, masks), states)
        loss = output.get("loss") if isinstance(output, Mapping) else None
        return ModelOutputs(results.read_outputs(model, output, masks, self._outputs), rows, loss)

    def _teacher_outputs(self, arguments: Any, pairs: dict[str, str]) -> ModelOutputs:
        key = _digest((arguments, pairs)) if self._capacity else None
        if key in self._cache:
            return self._cache[key]
        with torch.no_grad(), batches.without_fast_path():
            outputs = self._run(self._teacher.eval(), arguments, pairs, cast=True)
        outputs = outputs._replace(loss=None)
        size = sum(tensor.nbytes for tensor in batches.tensors_in(outputs))
        if key is not None and size <= self._free:
            self._free -= size
            self._cache[key] = tree_map_only(Tensor, Tensor.cpu, outputs)
        return outputs

    def _block_error(self, own: ModelOutputs, wanted: ModelOutputs) -> Tensor:
        # In training, a model may skip a block at random.
        errors = [
            relative_error(*_alike(state, target, f"the block {name!r}"))
            for name, targets in wanted.blocks.items()
            for state, target in zip(own.blocks.get(name, ()), targets, strict=False)
        ]
        if not errors:
            raise ValueError(
                f"no block, such as {self._blocks[0]!r}, was called and returned a tensor in both "
                "models. Name others with `blocks`, or set `block_weight` to 0. A compiled model "
                "that has already run hides its blocks: call torch.compiler.reset() first."
            )
        return _mean(errors)


def _batches_in(trainer: Any, inputs: Any) -> list[Any]:
    """The trainers of sentence-transformers give a batch for each column of their data."""
    if not hasattr(trainer, "collect_features"):
        return [inputs]
    inputs = dict(inputs)
    options = {key: inputs.pop(key, None) for key in ("prompt", "task", "dataset_name")}
    first, *others = columns = trainer.collect_features(inputs)[0]
    if isinstance(first, Mapping):
        return list(columns)
    pairs = [  # a CrossEncoder's columns are still text: queries, then passages or lists of them
        (query, passage)
        for column in others
        for query, cell in zip(first, column, strict=True)
        for passage in (cell if isinstance(cell, list) else [cell])
    ]
    return [trainer.model.preprocess(pairs, prompt=options["prompt"], task=options["task"])]


def _digest(arguments: Any) -> bytes | None:
    """None for a batch that cannot be told from others by its contents."""
    leaves, structure = tree_flatten(arguments)
    digest = hashlib.sha256(repr(structure).encode())
    for leaf in leaves:
        if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            digest.update(repr((leaf.dtype, leaf.shape)).encode())
            digest.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        elif isinstance(leaf, bool | int | float | str | None):
            digest.update(repr([leaf]).encode())
        else:
            return None
    return digest.digest()


def _mean(errors: Sequence[Tensor]) -> Tensor:
    return torch.stack([error.to(errors[0].device) for error in errors]).mean()


def _alike(own: Tensor, wanted: Tensor, what: str) -> tuple[Tensor, Tensor]:
    """Both on the model's device, in float32 or better."""
    if own.shape != wanted.shape:
        raise ValueError(
            f"expected {what} to have the teacher's rows and features, {tuple(wanted.shape)}, got "
            f"{tuple(own.shape)}. A teacher needs the model's classes, and unless `block_weight` "
            "is 0 its widths too."
        )
    own = widened(own)
    return own, wanted.to(own)


def _named_blocks(model: nn.Module, patterns: str | Sequence[str]) -> list[str]:
    """The outermost modules that each pattern matches."""
    names = [name for name, _ in model.named_modules()][1:]
    blocks: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [name for name in names if matches(pattern, name)]
        if not found:
            advice = f" {closest(pattern, names)}" if names else ""
            raise ValueError(f"the block {pattern!r} matches no module of the teacher.{advice}")
        outer = None
        for name in found:  # a parent comes just before its descendants
            if outer is None or not name.startswith(f"{outer}."):
                blocks.append(outer := name)
    return list(dict.fromkeys(blocks))
