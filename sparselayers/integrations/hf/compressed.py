"""Read models that were pruned elsewhere, and saved by compressed-tensors before its 0.15."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparselayers.core.errors import CheckpointError
from sparselayers.integrations.hf.weights import read_weights
from sparselayers.nn.conversion.ties import find_ties, why_not_with_ties
from sparselayers.nn.slot import slots_of
from sparselayers.pruning.one_shot import sparsify
from sparselayers.pruning.selection.matching import prunable_kind

# Where its releases, and SparseML before them, have put their settings in a config.
CONFIG_KEYS = ("quantization_config", "compression_config", "sparsity_config")
_BITMASK_FORMATS = ("sparse-bitmask", "sparse-24-bitmask")
_FORMATS = (*_BITMASK_FORMATS, "dense")
# Training leaves next to no exact zeros, so a weight with this share of them was pruned.
_LEAST_SPARSITY = 0.1
_LEAST_TABLE_SPARSITY = 0.5  # a table, and so a head that is tied to it, may have unused rows


def sparsity_format(entries: Mapping[str, Any]) -> str | None:
    """The format that a config's entries name, or None if compressed-tensors did not prune it."""
    sparsity = _settings(entries).get("sparsity_config")
    return str(sparsity.get("format")) if sparsity and isinstance(sparsity, Mapping) else None


def load(model_class: Any, config: Any, entries: Mapping[str, Any], files: list[Path]) -> Any:
    """Load the model dense, since only transformers can convert its keys, and make it sparse."""
    source = os.path.commonpath(files)
    if (format := sparsity_format(entries)) not in _FORMATS:
        raise CheckpointError(
            f"{source}: expected one of the sparsity formats {', '.join(_FORMATS)}, "
            f"got {reprlib.repr(format)}."
        )
    extras = ("config_groups", "kv_cache_scheme", "transform_config")
    if found := [key for key in extras if _settings(entries).get(key)]:
        raise CheckpointError(
            f"{source}: expected a model that is only pruned, got one that is also quantised or "
            f"transformed (its config has {found[0]}). Start from the float checkpoint; "
            "sl.quantize can then make it int8."
        )
    state = _decompressed(read_weights(files), source)
    model, facts = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if wrong := sorted({*facts["missing_keys"], *(key for key, *_ in facts["mismatched_keys"])}):
        raise CheckpointError(
            f"{source} does not fit the model: expected weights of the config's sizes for "
            f"{', '.join(wrong[:3])}, got none."
        )
    sparsify(model, masks=_masks(model, format))
    return model


def _decompressed(state: dict[str, Tensor], source: str) -> dict[str, Tensor]:
    """The dense state dict. A pruned weight is 0.0 in it, and a kept one that is zero is -0.0.

    The sign carries the mask through transformers' renaming, merging and transposing of weights.
    """
    for name in [key.removesuffix(".compressed") for key in state if key.endswith(".compressed")]:
        state.pop(f"{name}.row_offsets", None)  # the bitmask implies them
        try:
            parts = (state.pop(f"{name}.{each}") for each in ("compressed", "bitmask", "shape"))
            dense = _scattered(*parts)
        except KeyError as error:
            raise CheckpointError(f"{source}: expected the tensor {error}, got none.") from None
        except ValueError as error:
            raise CheckpointError(f"{source}: layer {name!r}: {error}") from None
        # Early releases name the parts after the tensor, and later ones after its module.
        state[name if name.endswith((".weight", ".bias")) else f"{name}.weight"] = dense
    return state


def _masks(model: Any, format: str | None) -> dict[str, Tensor]:
    """The kept positions of each weight that was pruned."""
    ties, masks = find_ties(model), {}
    for path, module in model.named_modules():
        for slot in slots_of(module) if prunable_kind(module) else ():
            if why_not_with_ties(slot, ties):
                continue
            weight = slot.stock_tensor().detach()
            # A product with a mask leaves -0.0 too, so only `_decompressed` gives it a meaning.
            kept = (weight != 0) | weight.signbit() if format in _BITMASK_FORMATS else weight != 0
            least = _LEAST_TABLE_SPARSITY if slot.kind.is_table or slot in ties else _LEAST_SPARSITY
            if 0 < kept.count_nonzero() <= (1 - least) * kept.numel():
                masks[slot.label(path)] = kept
    return masks


def why_stock_loader_fails(entries: Mapping[str, Any]) -> str | None:
    """transformers skips the keys of a bitmask, and would return those layers at random values."""
    if (format := sparsity_format(entries)) not in _BITMASK_FORMATS:
        return None
    return (
        f"transformers cannot read the {format} format of compressed-tensors. "
        "Load this model with sparselayers.hf.from_pretrained."
    )


def _settings(entries: Mapping[str, Any]) -> Mapping[str, Any]:
    places = (*map(entries.get, CONFIG_KEYS[:2]), entries)
    return next((e for e in places if isinstance(e, Mapping) and e.get("sparsity_config")), {})


def _scattered(values: Tensor, bitmask: Tensor, sizes: Tensor) -> Tensor:
    """Each row of the bitmask starts a new byte, at its lowest bit."""
    shape = sizes.flatten().tolist()
    if sizes.is_floating_point() or not shape or min(shape) < 0:
        raise ValueError(f"expected a shape, got {reprlib.repr(shape)}.")
    expected = (*shape[:-1], -(-shape[-1] // 8))
    if (bitmask.dtype, bitmask.shape) != (torch.uint8, expected):
        raise ValueError(
            f"expected a bitmask of uint8 and shape {expected}, got {bitmask.dtype} and "
            f"{tuple(bitmask.shape)}."
        )
    if not values.is_floating_point() or values.element_size() < 2:
        raise ValueError(f"expected float weights, got quantised ones in {values.dtype}.")
    bits = np.unpackbits(bitmask.numpy(), axis=-1, count=shape[-1], bitorder="little")
    if (count := np.count_nonzero(bits)) != values.numel():
        raise ValueError(f"expected the {count} values of its bitmask, got {values.numel()}.")
    signed = values.masked_fill(values == 0, -0.0)
    return values.new_zeros(shape).masked_scatter_(torch.from_numpy(bits.view(bool)), signed)
