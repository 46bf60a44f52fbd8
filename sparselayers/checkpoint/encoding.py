"""Format 1: a Checkpoint as the named tensors of a safetensors file. See docs/file-format.md.

The tensors describe themselves, because loaders such as Trainer's drop a file's metadata.
"""

from __future__ import annotations

import json
import reprlib
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparselayers.checkpoint.contents import Checkpoint, SavedLayer, key_of
from sparselayers.core.errors import CheckpointError
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.validation import check_value_dtype
from sparselayers.nn.kinds import kinds_by_name
from sparselayers.nn.weight import keys_of

VERSION = 1
MANIFEST = "__sparselayers_manifest__"
CHECKSUM = "__sparselayers_crc32__"
_MAX_MANIFEST_BYTES = 64 * 2**20
_SHORT_COLUMNS = 2**16


def encode(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Contiguous CPU tensors, no two of which share memory."""
    state = dict(checkpoint.state)
    for layer in checkpoint.layers.values():
        if layer.stock_key in state:
            raise ValueError(f"expected no {layer.stock_key} beside a sparse layer's values.")
        # A loader that skips unknown keys would leave a dense layer random. This makes it raise.
        state[layer.stock_key] = torch.empty(0, dtype=torch.float32, device="cpu")
    saved = checkpoint.layers.values()
    short = {layer.keys[2] for layer in saved if layer.pattern.shape[1] <= _SHORT_COLUMNS}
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
    layers = {
        name: {"kind": layer.kind, "shape": list(layer.shape)}
        | ({} if layer.weight == "weight" else {"weight": layer.weight})
        for name, layer in checkpoint.layers.items()
    }
    return sealed(tensors, {"version": VERSION, "layers": layers, "aliases": aliases})


def sealed(tensors: Mapping[str, Tensor], manifest: object) -> dict[str, Tensor]:
    """The tensors with the manifest, and the checksum of both."""
    text = json.dumps(manifest, separators=(",", ":")).encode()
    whole = {**tensors, MANIFEST: torch.frombuffer(bytearray(text), dtype=torch.uint8)}
    return {**whole, CHECKSUM: torch.tensor([_checksum(whole)], device="cpu")}


def decode(tensors: Mapping[str, Tensor], source: str) -> Checkpoint:
    """Check everything that needs no model. Memory stays in proportion to the tensors given."""
    try:
        manifest = _manifest(tensors)
        state = {key: value for key, value in tensors.items() if key not in (MANIFEST, CHECKSUM)}
        state |= _aliased(state, manifest["aliases"])
        layers = {}
        patterns: dict[int, SparsityPattern] = {}
        for name, entry in manifest["layers"].items():
            layers[name] = _layer(name, entry, state, patterns)
    except CheckpointError as error:
        raise CheckpointError(f"{source}: {error}") from None
    for layer in layers.values():
        state.pop(layer.stock_key, None)
        state[layer.keys[1]] = layer.pattern.crow_indices
        state[layer.keys[2]] = layer.pattern.col_indices
    return Checkpoint(state, layers, source)


def why_unreadable_version(version: object) -> str | None:
    if version == str(VERSION) or (type(version) is int and version == VERSION):
        return None
    return (
        f"expected format version {VERSION}, got {reprlib.repr(version)}. "
        "If a newer release wrote the file, upgrade sparselayers."
    )


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for key in sorted(tensors.keys() - {CHECKSUM}):
        tensor = tensors[key]
        dtype, shape = str(tensor.dtype).removeprefix("torch."), ",".join(map(str, tensor.shape))
        checksum = zlib.crc32(f"{key}\0{dtype}\0{shape}\0".encode(), checksum)
        if tensor.numel():
            flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum


def _manifest(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    text, checksum = tensors.get(MANIFEST), tensors.get(CHECKSUM)
    if text is None or text.dtype != torch.uint8 or text.dim() != 1:
        raise CheckpointError(f"the file is damaged: expected the bytes {MANIFEST}, got none.")
    if text.numel() > _MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"expected a manifest of at most {_MAX_MANIFEST_BYTES} bytes, got {text.numel()}."
        )
    if checksum is None or checksum.dtype != torch.int64 or checksum.shape != (1,):
        raise CheckpointError(f"the file is damaged: expected one int64 {CHECKSUM}, got none.")
    try:
        manifest = json.loads(text.cpu().numpy().tobytes().decode())
    except (ValueError, RecursionError):
        manifest = None
    # A later version may well compute its checksum in another way.
    if isinstance(manifest, dict) and (reason := why_unreadable_version(manifest.get("version"))):
        raise CheckpointError(reason)
    if (actual := _checksum(tensors)) != int(checksum):
        raise CheckpointError(
            f"the file was damaged or edited after saving: expected the checksum "
            f"{int(checksum):08x}, got {actual:08x}. Copy or save it again."
        )
    if not isinstance(manifest, dict) or not all(
        isinstance(manifest.get(key), dict) for key in ("layers", "aliases")
    ):
        raise CheckpointError(
            f"expected a manifest with layers and aliases, got {reprlib.repr(manifest)}."
        )
    return manifest


def _aliased(stored: Mapping[str, Tensor], aliases: Mapping[str, Any]) -> dict[str, Tensor]:
    for alias, target in aliases.items():
        if alias in stored or not isinstance(target, str) or target not in stored:
            raise CheckpointError(
                f"expected the alias {reprlib.repr(alias)} to be a new name for a stored tensor, "
                f"got {reprlib.repr(target)}."
            )
    return {alias: stored[target] for alias, target in aliases.items()}


def _layer(
    name: str,
    entry: Any,
    state: Mapping[str, Tensor],
    patterns: dict[int, SparsityPattern],
) -> SavedLayer:
    label = f"layer {name[:200]!r}"
    kind, shape = (entry.get("kind"), entry.get("shape")) if isinstance(entry, dict) else (0, 0)
    kinds = kinds_by_name()
    if not isinstance(kind, str) or kind not in kinds:
        raise CheckpointError(
            f"{label}: expected one of the kinds {', '.join(sorted(kinds))}, got "
            f"{reprlib.repr(kind)}. If a newer release wrote the file, upgrade sparselayers."
        )
    rank = kinds[kind].weight_rank
    if not (
        isinstance(shape, list)
        and len(shape) == rank
        and all(type(size) is int and 0 <= size < 2**63 for size in shape)
    ):
        raise CheckpointError(f"{label}: expected {rank} sizes, got {reprlib.repr(shape)}.")
    weight = entry.get("weight", "weight")
    path, _, last = (name, "", weight) if weight == "weight" else name.rpartition(".")
    if weight != last:
        raise CheckpointError(f"{label}: expected its weight's name, got {reprlib.repr(weight)}.")
    keys = [key_of(path, part) for part in (*keys_of(weight), weight)]
    if missing := [key for key in keys if key not in state]:
        raise CheckpointError(f"{label}: expected the tensor {missing[0][-200:]!r}, got none.")
    values, crow, col, placeholder = (state[key] for key in keys)
    if placeholder.numel():
        raise CheckpointError(f"{label}: expected an empty weight, got {placeholder.numel()}.")
    matrix_shape = kinds[kind].matrix_shape(shape)
    try:
        check_value_dtype("values", values.dtype)
        # An alias takes a few bytes of the file, so it must not cost a copy of the indices.
        if id(crow) not in patterns and id(col) not in patterns:
            wide = col.int() if col.dtype == torch.uint16 else col
            patterns[id(crow)] = patterns[id(col)] = SparsityPattern(crow, wide, matrix_shape)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{label}: {error}") from None
    pattern = patterns.get(id(crow))
    if pattern is None or pattern is not patterns.get(id(col)) or pattern.shape != matrix_shape:
        raise CheckpointError(f"{label}: expected it to share all of a pattern or none, got part.")
    if values.shape != (pattern.nnz,):
        raise CheckpointError(
            f"{label}: expected values of shape ({pattern.nnz},), got {tuple(values.shape)}."
        )
    return SavedLayer(kind, tuple(shape), pattern, path, weight)
