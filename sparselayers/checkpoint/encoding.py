"""A Checkpoint as the named tensors of a safetensors file. See docs/file-format.md.

The tensors describe themselves, because loaders such as Trainer's drop a file's metadata.
"""

from __future__ import annotations

import json
import math
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparselayers.checkpoint.contents import Checkpoint, SavedWeight
from sparselayers.checkpoint.masks import StoredMask, smallest_form
from sparselayers.core.pattern import trusted_pattern
from sparselayers.core.positions import mask_of

VERSIONS = (1, 2, 3)
MANIFEST = "__sparselayers_manifest__"
CHECKSUM = "__sparselayers_crc32__"
_SHORT_COLUMNS = 2**16
# 80%, less what a whole number of weights for each row or block may miss it by.
_FORMAT_1_SPARSITY = 0.795
# A sparser float layer keeps its indices, and spares the byte for each position that a mask takes.
_MAX_POSITIONS_PER_ENTRY = 64


def check_format(format: object, *, is_quantized: bool = False) -> None:
    if format is not None and (type(format) is not int or format not in VERSIONS):
        raise ValueError(f"expected format to be 1, 2, 3 or None for the choice, got {format!r}.")
    if format == 1 and is_quantized:
        raise ValueError(
            "format 1 cannot hold a quantised model. Leave out `format`, or save the model "
            "before sl.quantize."
        )


def encode(checkpoint: Checkpoint, format: int | None = None) -> tuple[dict[str, Tensor], int]:
    """Contiguous CPU tensors, no two of which share memory, and the version of their format."""
    check_format(format, is_quantized=checkpoint.is_quantized)
    may_compact = format != 1 if format else not _suits_format_1(checkpoint)
    masks = _smaller_masks(checkpoint) if may_compact else {}
    if format == 1:
        _warn_if_larger_than_dense(checkpoint)
    state, entries, short, version = dict(checkpoint.state), {}, set(), format or 1
    for name, saved in checkpoint.weights.items():
        mask = saved.positions if saved.format.is_quantized else masks.get(name)
        entries[name], needed = _add_weight(state, saved, mask, format)
        version = max(version, needed)
        if mask is None and saved.pattern.shape[1] <= _SHORT_COLUMNS:
            short.add(saved.keys[2])
    tensors, aliases = _stored_once(state, short)
    manifest = {"version": version, "layers": entries, "aliases": aliases}
    depth = {name: {"kept": kept, "of": total} for name, (kept, total) in checkpoint.depth.items()}
    return sealed(tensors, manifest | ({"depth": depth} if depth else {})), version


def sealed(tensors: Mapping[str, Tensor], manifest: object) -> dict[str, Tensor]:
    """The tensors with the manifest, and the checksum of both."""
    text = json.dumps(manifest, separators=(",", ":")).encode()
    whole = {**tensors, MANIFEST: torch.frombuffer(bytearray(text), dtype=torch.uint8)}
    return {**whole, CHECKSUM: torch.tensor([checksum_of(whole)], device="cpu")}


def checksum_of(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for key in sorted(tensors.keys() - {CHECKSUM}):
        tensor = tensors[key]
        dtype, shape = str(tensor.dtype).removeprefix("torch."), ",".join(map(str, tensor.shape))
        checksum = zlib.crc32(f"{key}\0{dtype}\0{shape}\0".encode(), checksum)
        if tensor.numel():
            flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum


def _distinct(checkpoint: Checkpoint) -> list[SavedWeight]:
    return list({id(saved.values): saved for saved in checkpoint.weights.values()}.values())


def _suits_format_1(checkpoint: Checkpoint) -> bool:
    """Such a model gains little from format 2, which earlier releases cannot read."""
    layers = _distinct(checkpoint)
    nnz = sum(len(layer.values) for layer in layers)
    numel = sum(math.prod(layer.shape) for layer in layers)
    return not checkpoint.is_quantized and nnz - len(layers) <= (1 - _FORMAT_1_SPARSITY) * numel


def _index_bytes(layer: SavedWeight, state: Mapping[str, Tensor]) -> int:
    crow, col = (state[key] for key in layer.keys[1:])
    return crow.nbytes + (2 * len(col) if layer.pattern.shape[1] <= _SHORT_COLUMNS else col.nbytes)


def _smaller_masks(checkpoint: Checkpoint) -> dict[str, StoredMask]:
    """By the names of the float layers whose indices take more bytes."""
    masks, made = {}, dict[object, StoredMask]()
    for name, layer in checkpoint.weights.items():
        if layer.format.is_quantized:
            continue
        rows, cols = layer.pattern.shape
        crow, col = (checkpoint.state[key] for key in layer.keys[1:])
        # A reader takes the values for proof of the row count.
        if not (0 < rows <= len(col) and rows * cols <= _MAX_POSITIONS_PER_ENTRY * len(col)):
            continue
        if (case := (id(crow), id(col), layer.shape)) not in made:
            mask = mask_of(trusted_pattern(crow.cpu(), col.cpu(), (rows, cols)))
            made[case] = smallest_form(mask.view(layer.shape))
        is_free = layer.key(made[case].encoding) not in checkpoint.state
        if is_free and made[case].data.nbytes < _index_bytes(layer, checkpoint.state):
            masks[name] = made[case]
    return masks


def _warn_if_larger_than_dense(checkpoint: Checkpoint) -> None:
    layers = _distinct(checkpoint)
    stored = sum(each.values.nbytes + _index_bytes(each, checkpoint.state) for each in layers)
    dense = sum(math.prod(each.shape) * each.values.itemsize for each in layers)
    if stored > dense:
        warnings.warn(
            f"in format 1 the sparse layers take {stored:,} bytes, more than the {dense:,} of "
            "dense ones. Leave out `format`, which stores a bitmask in place of the indices.",
            stacklevel=2,
        )


def _add_weight(
    state: dict[str, Tensor], saved: SavedWeight, mask: StoredMask | None, format: int | None
) -> tuple[dict[str, Any], int]:
    """Add what the file holds of it. Gives its entry in the manifest, and the version it needs."""
    entry: dict[str, Any] = {"kind": saved.kind, "shape": list(saved.shape)}
    entry |= {} if saved.weight == "weight" else {"weight": saved.weight}
    # A loader that skips unknown keys would leave a dense layer random. This makes it raise.
    added, version = {saved.stock_key: torch.empty(0, dtype=saved.dtype, device="cpu")}, 1
    if mask is not None:
        added[saved.key(mask.encoding)], version = mask.data, 2
        entry |= {"positions": mask.encoding, "block": list(mask.block)}
        for key in saved.keys[1:]:
            del state[key]
    if saved.format.is_quantized:
        added |= {saved.key(part): tensor for part, tensor in saved.tensors.items()}
        entry["quantized"] = saved.format.format
        entry |= {"copy_of": saved.copy_of} if saved.copy_of else {}
        for part in (part for part in saved.format.optional_extras if part in saved.tensors):
            entry[part], version = True, max(version, saved.format.optional_extras[part])
            if format and format < version:
                raise ValueError(
                    f"format {format} cannot hold the {part.replace('_', ' ')} of the "
                    f"{saved.format.format} layer {saved.label!r}. Leave out `format`."
                )
    if taken := [key for key in added if key in state]:
        raise ValueError(f"expected no {taken[0]} in the model's state: the file needs that name.")
    state |= added
    return entry, version


def _stored_once(
    state: Mapping[str, Tensor], short: set[str]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors to store, with those named in `short` as uint16, and the aliases."""
    tensors: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    first_keys: dict[int, str] = {}
    storages: set[int] = set()
    for key, tensor in state.items():
        if first_keys.setdefault(id(tensor), key) != key:
            aliases[key] = first_keys[id(tensor)]
            continue
        tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
        tensor = tensor.to(torch.uint16) if key in short else tensor
        storage = tensor.untyped_storage()
        if storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes:
            tensor = tensor.clone()  # safetensors refuses views of a shared buffer
        storages.add(tensor.untyped_storage().data_ptr())
        tensors[key] = tensor
    return tensors, aliases
