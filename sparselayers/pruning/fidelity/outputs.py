"""Read what a model returns, as rows without padding."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from sparselayers.pruning.batches import real_tokens, token_masks, try_batch
from sparselayers.pruning.selection.targets import unwrapped

OutputKind = Literal["softmax", "sigmoid", "embedding", "values"]

# By transformers' `config.problem_type`.
_KIND_OF_PROBLEM = {"regression": "values", "multi_label_classification": "sigmoid"}
_EMBEDDINGS = ("sentence_embedding", "text_embeds", "image_embeds")
_STATES = re.compile("hidden_state|token_embed|attention")
# Question answering chooses among the positions, so that padding is a class and not a row.
_POSITION_LOGITS = ("start_logits", "end_logits")


class Output(NamedTuple):
    """One result of a model. `kind` is an OutputKind, "score", or "unknown": logits or values."""

    rows: Tensor  # (samples or tokens, features)
    kind: str


class UnreadableOutput(TypeError):
    """What a model returns cannot be compared with what another does."""


def check_kind(kind: str | None) -> None:
    if kind is not None and kind not in get_args(OutputKind):
        raise ValueError(f"expected outputs to be one of {[*get_args(OutputKind)]}, got {kind!r}.")


def read_outputs(
    model: nn.Module, output: Any, masks: list[Tensor], kind: str | None = None, pool: bool = False
) -> dict[str, Output]:
    """Each result by its name. The first is called "main", and `kind` overrides its kind.

    With `pool`, a backbone gives one embedding for each sample in place of its token states.
    """
    tensors = _results(output)
    if pool and kind in (None, "embedding") and next(iter(tensors)) == "last_hidden_state":
        tensors = {"sentence_embedding": _pooled(model, tensors, masks)}
    outputs: dict[str, Output] = {}
    for name, tensor in tensors.items():
        if name in _POSITION_LOGITS and masks:
            tensor = tensor.masked_fill(~masks[0].to(tensor.device), -torch.inf)
        found = _kind_of(unwrapped(model), name, tensor, is_main=not outputs)
        if tensor.dim() > 3:  # an image of classes, which come second as for cross_entropy
            tensor = tensor.movedim(1, -1)
        is_stated = not outputs or name in _POSITION_LOGITS
        rows = real_rows(tensor, masks)
        outputs[name if outputs else "main"] = Output(rows, kind if kind and is_stated else found)
    return outputs


def outputs_of(
    model: nn.Module, number: int, batch: Any, *, cast: bool = False, **options: Any
) -> dict[str, Output]:
    """Run the model on a batch and read its outputs. An error names the batch by `number`."""
    output = try_batch(model, number, batch, cast=cast)
    return read_outputs(model, output, token_masks(model, batch), **options)


def real_rows(tensor: Tensor, masks: list[Tensor]) -> Tensor:
    rows = tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.reshape(-1, 1)
    leading = tensor.shape[: max(tensor.dim() - 1, 1)]
    is_real = real_tokens(leading, masks)
    if is_real is None and masks and leading == masks[0].shape[:1]:
        is_real = masks[0].any(1)  # a sample may be nothing but padding
    return rows if is_real is None or is_real.all() else rows[is_real.to(rows.device)]


def first_tensor(output: Any) -> Tensor | None:
    """The first floating-point tensor of an output, which by convention is the main one."""
    if isinstance(output, Tensor):
        return output if output.is_floating_point() else None
    parts = list(output.values()) if isinstance(output, Mapping) else output
    if not isinstance(parts, list | tuple):
        return None
    return next((found for found in map(first_tensor, parts) if found is not None), None)


def _results(output: Any) -> dict[str, Tensor]:
    """What the model's heads return: no losses, caches or states on the way to a head."""
    if isinstance(output, Mapping) or dataclasses.is_dataclass(output):
        items = output.items() if isinstance(output, Mapping) else vars(output).items()
        parts = {str(key): value for key, value in items if not str(key).endswith("loss")}
    else:
        values = output if isinstance(output, tuple | list) else [output]
        values = [each for each in values if not isinstance(each, Tensor) or each.dim()]
        parts = {str(number): each for number, each in enumerate(values)}
    found = {key: each for key, each in parts.items() if isinstance(each, Tensor)}
    found = {key: each for key, each in found.items() if each.is_floating_point() and each.dim()}
    if "logits" in found:
        found = {"logits": found["logits"], **found}
    elif embeddings := {key: found[key] for key in _EMBEDDINGS if key in found}:
        return embeddings
    heads = {key: each for key, each in found.items() if not _STATES.search(key)}
    if next(iter(found), None) == "last_hidden_state":
        heads = {"last_hidden_state": found["last_hidden_state"], **heads}
    if heads or found:
        return heads or found
    if (nested := first_tensor(list(parts.values()))) is None:
        raise UnreadableOutput(
            "expected the model to return a floating-point tensor, or a tuple or mapping with "
            f"one, got {type(output).__name__}."
        )
    return {"0": nested}


def _kind_of(model: nn.Module, name: str, tensor: Tensor, *, is_main: bool) -> str:
    if name in _POSITION_LOGITS:
        return "softmax"
    if name in _EMBEDDINGS:
        return "embedding"
    width = tensor.shape[1 if tensor.dim() > 3 else -1] if tensor.dim() > 1 else 1
    if width == 1:  # whose softmax is always 1
        return "score" if tensor.dim() < 3 else "values"
    if name.endswith("logits"):
        problem = getattr(getattr(model, "config", None), "problem_type", None)
        return _KIND_OF_PROBLEM.get(problem or "", "softmax")
    classes = getattr(model, "num_classes", None) if is_main else None  # as in timm
    if isinstance(classes, int) and classes in (0, width):
        return "softmax" if classes else "embedding"
    return "values" if name in ("last_hidden_state", "pooler_output") else "unknown"


def _pooled(model: nn.Module, tensors: Mapping[str, Tensor], masks: list[Tensor]) -> Tensor:
    # Text encoders are used by their mean, and their pooler is often untrained.
    is_text = getattr(unwrapped(model), "main_input_name", None) == "input_ids"
    if "pooler_output" in tensors and not is_text:
        return tensors["pooler_output"].flatten(1)
    states = tensors["last_hidden_state"]
    if states.dim() != 3:
        return states.flatten(2).mean(2) if states.dim() > 3 else states
    is_real = real_tokens(states.shape[:2], masks[-1:])
    if is_real is None:
        return states.mean(1)
    is_real = is_real.view(*states.shape[:2], 1).to(states.device)
    return states.float().masked_fill(~is_real, 0).sum(1) / is_real.sum(1).clamp_min(1)
