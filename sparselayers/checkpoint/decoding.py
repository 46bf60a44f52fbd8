"""Check the named tensors of a file, of any format, and make a Checkpoint of them."""

from __future__ import annotations

import contextlib
import json
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparselayers.checkpoint.contents import Checkpoint, SavedWeight
from sparselayers.checkpoint.encoding import CHECKSUM, MANIFEST, VERSIONS, checksum_of
from sparselayers.checkpoint.masks import ENCODINGS, StoredMask, read_form
from sparselayers.core.errors import CheckpointError
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import pattern_at
from sparselayers.core.validation import check_value_dtype
from sparselayers.nn.conversion.kinds import kinds_by_name
from sparselayers.nn.formats.weight import FORMATS

_MAX_MANIFEST_BYTES = 64 * 2**20
_UPGRADE = "If a newer release wrote the file, upgrade sparselayers."
_PARTLY_SHARED = "expected it to share all of a pattern or none, got part."


def decode(tensors: Mapping[str, Tensor], source: str) -> Checkpoint:
    """Check everything that needs no model. Memory stays in proportion to the tensors given."""
    try:
        manifest = _manifest(tensors)
        state = {key: value for key, value in tensors.items() if key not in (MANIFEST, CHECKSUM)}
        reader = _Reader(state | _aliased(state, manifest["aliases"]), int(manifest["version"]))
        weights = {name: reader.read(name, entry) for name, entry in manifest["layers"].items()}
        depth = _depth(manifest.get("depth", {}))
    except CheckpointError as error:
        raise CheckpointError(f"{source}: {error}") from None
    state = {key: tensor for key, tensor in reader.state.items() if key not in reader.used_up}
    for saved in weights.values():
        state |= saved.state() if saved.keys else {}
    return Checkpoint(state, weights, source, reader.version, depth=depth)


def _depth(entries: Any) -> dict[str, tuple[list[int], int]]:
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        depth = {name: (entry["kept"], entry["of"]) for name, entry in entries.items()}
        if all(
            {*map(type, [*kept, total])} == {int} and kept == sorted({*kept}) and kept[-1] < total
            for kept, total in depth.values()
        ):
            return depth
    raise CheckpointError(f"expected the kept blocks of each stack, got {reprlib.repr(entries)}.")


def why_unreadable_version(version: object) -> str | None:
    if type(version) in (int, str) and version in (*VERSIONS, *map(str, VERSIONS)):
        return None
    return f"expected format version 1 to {VERSIONS[-1]}, got {reprlib.repr(version)}. {_UPGRADE}"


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
    if (actual := checksum_of(tensors)) != int(checksum):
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


class _Reader:
    """Reads the manifest's entries.

    An alias takes a few bytes of the file, so what is made of a tensor is made only once.
    """

    def __init__(self, state: Mapping[str, Tensor], version: int) -> None:
        self.state, self.version = state, version
        self.used_up: set[str] = set()  # the keys that are no part of a model's state
        self._patterns: dict[int, SparsityPattern] = {}
        self._masks: dict[int, tuple[StoredMask, int]] = {}  # each with its count
        self._checked: set[object] = set()

    def read(self, name: str, entry: Any) -> SavedWeight:
        try:
            saved = _described(name, entry)
            placeholder, values = self._take(saved.stock_key), self._take(saved.keys[0])
            if placeholder.numel():
                raise ValueError(f"expected an empty weight, got {placeholder.numel()}.")
            has_mask = self.version > 1 and entry.keys() & {"positions", "quantized"}
            mask = self._mask(saved, entry, values) if has_mask else None
            if mask and "quantized" in entry:
                saved = replace(saved, positions=mask, dtype=placeholder.dtype)
                return self._quantized(saved, entry)
            pattern = self._masked(saved, mask, values) if mask else self._indexed(saved, values)
            check_value_dtype("values", values.dtype)
            return replace(saved, positions=pattern, tensors={"values": values})
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"layer {name[:200]!r}: {error}") from None

    def _take(self, key: str) -> Tensor:
        if key not in self.state:
            raise ValueError(f"expected the tensor {key[-200:]!r}, got none.")
        self.used_up.add(key)
        return self.state[key]

    def _indexed(self, saved: SavedWeight, values: Tensor) -> SparsityPattern:
        crow, col = map(self._take, saved.keys[1:])
        shape, patterns = saved.matrix_shape, self._patterns
        if id(crow) not in patterns and id(col) not in patterns:
            wide = col.int() if col.dtype == torch.uint16 else col
            patterns[id(crow)] = patterns[id(col)] = SparsityPattern(crow, wide, shape)
        pattern = patterns.get(id(crow))
        if pattern is None or pattern is not patterns.get(id(col)) or pattern.shape != shape:
            raise ValueError(_PARTLY_SHARED)
        _check_count(values, pattern.nnz)
        return pattern

    def _mask(self, saved: SavedWeight, entry: dict[str, Any], values: Tensor) -> StoredMask:
        if (encoding := entry.get("positions")) not in ENCODINGS:
            raise ValueError(
                f"expected positions as {' or '.join(ENCODINGS)}, got {reprlib.repr(encoding)}. "
                + _UPGRADE
            )
        if stray := [key for key in saved.keys[1:] if key in self.state]:
            raise ValueError(f"expected no {stray[0][-200:]!r} beside its {encoding}.")
        own = read_form(encoding, self._take(saved.key(encoding)), saved.shape, entry.get("block"))
        if (identity := id(self.state[saved.key(encoding)])) not in self._masks:
            self._masks[identity] = own, own.count()
        mask, count = self._masks[identity]
        if (mask.encoding, mask.shape, mask.block) != (own.encoding, own.shape, own.block):
            raise ValueError(_PARTLY_SHARED)
        _check_count(values, count)
        return mask

    def _masked(self, saved: SavedWeight, mask: StoredMask, values: Tensor) -> SparsityPattern:
        shape = saved.matrix_shape
        if shape[0] > len(values):  # nothing else in the file would bound the row offsets
            raise ValueError(f"expected at least as many values as its {shape[0]} rows.")
        if id(mask) not in self._patterns:
            self._patterns[id(mask)] = pattern_at(mask.to_positions(), shape)
        if self._patterns[id(mask)].shape != shape:
            raise ValueError(_PARTLY_SHARED)
        return self._patterns[id(mask)]

    def _quantized(self, saved: SavedWeight, entry: dict[str, Any]) -> SavedWeight:
        kind, name, shape = kinds_by_name()[saved.kind], entry["quantized"], saved.shape
        formats: dict[str, Any] = {key: each for key, each in FORMATS.items() if each.is_quantized}
        if name not in list(formats) or kind.generic_layer is None:
            wanted, found = " or ".join(formats), f"a {saved.kind} in {reprlib.repr(name)}"
            raise ValueError(f"expected a layer that can be in {wanted}, got {found}. {_UPGRADE}")
        check_value_dtype("its empty weight", saved.dtype)
        format, rows = formats[name], saved.matrix_shape[0]
        optional = {part: first for part, first in format.optional_extras.items() if part in entry}
        for part, version in optional.items():
            if self.version < version or entry[part] is not True:
                raise ValueError(f"expected {part} only in format {version}, and only as true.")
        sizes = (shape[0], rows, shape[2]) if kind.packs_each_part else (1, rows, shape[1])
        parts = "values", *format.extras, *optional
        tensors = {part: self._take(saved.key(part)) for part in parts}
        for part, tensor in tensors.items():
            if (case := (format, part, id(tensor), sizes)) not in self._checked:
                format.check_saved(part, tensor, sizes)
                self._checked.add(case)
        if not isinstance(copy_of := entry.get("copy_of"), str | None):
            raise ValueError(f"expected copy_of to be a key, got {reprlib.repr(copy_of)}.")
        return replace(saved, format=format, tensors=tensors, copy_of=copy_of)


def _described(name: str, entry: Any) -> SavedWeight:
    kind, shape = (entry.get("kind"), entry.get("shape")) if isinstance(entry, dict) else (0, 0)
    kinds = kinds_by_name()
    if not isinstance(kind, str) or kind not in kinds:
        raise ValueError(
            f"expected one of the kinds {', '.join(sorted(kinds))}, got {reprlib.repr(kind)}. "
            + _UPGRADE
        )
    rank = kinds[kind].weight_rank
    if not (
        isinstance(shape, list)
        and len(shape) == rank
        and all(type(size) is int and 0 <= size < 2**63 for size in shape)
    ):
        raise ValueError(f"expected {rank} sizes, got {reprlib.repr(shape)}.")
    weight = entry.get("weight", "weight")
    path, _, last = (name, "", weight) if weight == "weight" else name.rpartition(".")
    if weight != last:
        raise ValueError(f"expected its weight's name, got {reprlib.repr(weight)}.")
    return SavedWeight(kind, tuple(shape), path, weight)


def _check_count(values: Tensor, count: int) -> None:
    if values.shape != (count,):
        raise ValueError(f"expected values of shape ({count},), got {tuple(values.shape)}.")
