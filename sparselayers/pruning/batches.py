"""Run a model on batches of inputs, and find their padding."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparselayers.core.torch_compat import (
    is_compiler_loaded,
    stance_setting,
    tree_leaves,
    tree_map_only,
)
from sparselayers.pruning.selection.targets import unwrapped

Arguments = dict[str, Any] | tuple[Any, ...]
_TEXTS_IN_A_BATCH = 16


def as_batches(calibration: Any, model: nn.Module | None = None) -> list[Any]:
    """The batches as a list, since each is needed once per block. A `model` batches any texts."""
    if isinstance(calibration, Tensor | Mapping):
        return [calibration]
    is_iterable = isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    if not is_iterable or isinstance(calibration, str | bytes | os.PathLike):
        raise TypeError(f"expected an iterable of model inputs, got {type(calibration).__name__}.")
    if type(calibration) not in (list, tuple):  # an iterator may refill the same tensors each time
        plain = (dict(batch) if isinstance(batch, Mapping) else batch for batch in calibration)
        calibration = (tree_map_only(Tensor, lambda x: x.detach().clone(), each) for each in plain)
    if not (batches := list(calibration)):
        raise ValueError(
            "expected at least one batch, got none. An iterator can be read only once."
        )
    if model is None and all(isinstance(each, str) for each in batches):
        return batches  # a callback learns its model later
    if model is not None and _are_texts(model, batches):
        size = _TEXTS_IN_A_BATCH
        batches = [batches[start : start + size] for start in range(0, len(batches), size)]
    for index, batch in enumerate(batches):
        if model is not None and _are_texts(model, batch):
            batches[index] = _preprocessed(model, batch)
        else:
            check_batch(batch, f"batch {index}")
    return batches


def _are_texts(model: nn.Module, items: Any) -> bool:
    """Whether these are a SentenceTransformer's texts, or a CrossEncoder's pairs of them."""
    model = unwrapped(model)
    if not (hasattr(model, "default_prompt_name") and isinstance(items, list | tuple) and items):
        return False
    if not hasattr(model, "rank"):
        return all(isinstance(item, str) for item in items)
    if all(isinstance(item, str) for item in items):
        raise TypeError("expected a list of (query, passage) pairs for a CrossEncoder, got texts.")
    return all(isinstance(x, list | tuple) and [*map(type, x)] == [str, str] for x in items)


def _preprocessed(model: nn.Module, texts: Any) -> dict[str, Any]:
    own: Any = unwrapped(model)
    return dict(own.preprocess(list(texts), prompt=own.prompts.get(own.default_prompt_name)))


def check_batch(batch: Any, name: str) -> None:
    if not isinstance(batch, Tensor | tuple | list | Mapping):
        raise TypeError(
            f"expected {name} to be a tensor, a tuple of arguments or a mapping of keyword "
            f"arguments, got {type(batch).__name__}."
        )


def random_subset(numbers: Iterable[int], count: int) -> list[int]:
    """Random, since the data may alternate between sources. A larger subset holds a smaller one."""
    return sorted(np.random.default_rng(0).permutation(sorted(numbers))[:count].tolist())


@contextlib.contextmanager
def setting(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute, and afterwards restore it."""
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients: a forward pass draws no random numbers and changes no state."""
    with contextlib.ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        for module in model.modules():
            # The flags are set directly: an override of train() may do things that do not undo.
            stack.enter_context(setting(module, "training", False))
        if is_compiler_loaded():  # code that was compiled earlier would skip the hooks
            stack.enter_context(setting(*stance_setting("force_eager")))
        yield


def allowing_backward(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """cuDNN has no backward pass for a recurrent layer in eval mode."""
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        return setting(torch.backends.cudnn, "enabled", False)
    return contextlib.nullcontext()


@contextlib.contextmanager
def without_fast_path() -> Iterator[None]:
    """On their fast path, torch's Transformer layers call no child, or pass on nested tensors."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def as_arguments(model: nn.Module, batch: Any) -> Arguments:
    """The keyword or positional arguments that the batch stands for."""
    check_batch(batch, "the batch")
    batch = _preprocessed(model, batch) if _are_texts(model, batch) else batch
    if not isinstance(batch, Mapping):
        return (batch,) if isinstance(batch, Tensor) else tuple(batch)
    # A Sequential, such as a SentenceTransformer, may hand one mapping from module to module.
    model = unwrapped(model)
    is_whole = isinstance(model, nn.Sequential)
    is_whole = is_whole and set(batch).isdisjoint(inspect.signature(type(model).forward).parameters)
    return (dict(batch),) if is_whole else dict(batch)


def prepare_call(model: nn.Module, batch: Any, *, cast: bool = False) -> Callable[[], Any]:
    """The model's call on a copy of the batch, which it may overwrite. `cast` gives its dtype."""
    like = first_float(model)

    def place(tensor: Tensor) -> Tensor:
        dtype = like.dtype if cast and tensor.is_floating_point() else tensor.dtype
        return tensor.to(like.device, dtype, copy=True)

    arguments = tree_map_only(Tensor, place, as_arguments(model, batch))
    if isinstance(arguments, dict):
        return functools.partial(model, **arguments)
    return functools.partial(model, *arguments)


def first_float(model: nn.Module) -> Tensor:
    """A tensor that shows the model's device and dtype."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((each for each in tensors if each.is_floating_point()), torch.empty(0))


def try_batch(model: nn.Module, number: int, batch: Any, *, cast: bool = False) -> Any:
    """Call the model on the batch. An error shows the call that the batch was turned into."""
    try:
        return prepare_call(model, batch, cast=cast)()
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(
            f"batch {number} fails as {_describe(batch)}: {error}\n"
            "A batch holds the model's arguments only, so leave out targets."
        ) from error


def is_out_of_memory(error: Exception) -> bool:
    # On the CPU torch has no class of error for it.
    return any(words in str(error) for words in ("out of memory", "DefaultCPUAllocator"))


def _describe(batch: Any) -> str:
    """The call that the batch stands for, as in `model(x=float32[8, 3])`."""

    def show(value: Any) -> str:
        if not isinstance(value, Tensor) or value.is_nested:
            return type(value).__name__
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"

    if isinstance(batch, Mapping):
        return f"model({', '.join(f'{key}={show(value)}' for key, value in batch.items())})"
    return f"model({', '.join(map(show, [batch] if isinstance(batch, Tensor) else batch))})"


def token_masks(model: nn.Module, batch: Any) -> list[Tensor]:
    """A (batch, length) mask of the real tokens for each sequence that the batch holds."""
    if isinstance(batch, tuple | list) and len(batch) == 1:
        batch = batch[0]
    if not isinstance(batch, Mapping):
        return []
    masks = [batch.get("attention_mask"), batch.get("decoder_attention_mask")]
    if masks[1] is None:
        # Unmasked decoder tokens must not be taken for the padding of a source of equal length.
        config = getattr(unwrapped(model), "config", None)
        has_decoder = getattr(config, "is_encoder_decoder", False)
        targets = batch.get("decoder_input_ids", batch.get("labels") if has_decoder else None)
        masks[1] = torch.ones_like(targets) if isinstance(targets, Tensor) else None
    given = [mask for mask in masks if isinstance(mask, Tensor) and mask.dim() == 2]
    # An additive mask has other entries than these, and there zero marks the real tokens.
    return [mask != 0 for mask in given if ((mask == 0) | (mask == 1)).all()]


def samples_in(model: nn.Module, batch: Any) -> list[int]:
    """The positions along the batch's first dimension that are more than padding."""
    arguments = as_arguments(model, batch)
    if masks := token_masks(model, arguments):
        return masks[0].any(1).nonzero()[:, 0].tolist()
    return list(range(next((each.size(0) for each in tensors_in(arguments) if each.dim()), 1)))


def real_tokens(leading: torch.Size, masks: list[Tensor]) -> Tensor | None:
    """A flat mask for a tensor with these dimensions before its features, or None if none fits."""
    fitting = [mask for mask in masks if leading in (mask.shape, (mask.numel(),))]
    fitting = fitting or [mask.t() for mask in masks if leading == mask.t().shape]
    return torch.stack([mask.reshape(-1) for mask in fitting]).any(0) if fitting else None


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]
