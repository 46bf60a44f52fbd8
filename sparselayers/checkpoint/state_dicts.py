"""Read a plain state dict as a Checkpoint. It has no manifest, so the model tells what a key is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from sparselayers.checkpoint.capture import plain_path, slots_by_key, unpacked_int8
from sparselayers.checkpoint.contents import Checkpoint, SavedInt8, SavedLayer, key_of
from sparselayers.core.errors import CheckpointError
from sparselayers.core.matrix import SparseMatrix, check_values
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import positions_of, sources_between
from sparselayers.core.validation import check_value_dtype
from sparselayers.nn.conversion.change import intact_pattern
from sparselayers.nn.conversion.obstacles import obstacle
from sparselayers.nn.formats.int8_change import FROZEN, why_not_int8
from sparselayers.nn.formats.int8_weight import Int8Weight, int8_keys
from sparselayers.nn.formats.weight import keys_of
from sparselayers.nn.loading import is_empty_weight, shape_key
from sparselayers.nn.slot import Slot

SOURCE = "the state dict"
_WRAPPER_PREFIX = "module."  # of DDP and DataParallel


class _Form(Enum):
    DENSE, SPARSE, INT8 = auto(), auto(), auto()


@dataclass(frozen=True)
class _Place:
    """A weight under one of its module's names."""

    path: str
    slot: Slot

    @property
    def form(self) -> _Form:
        slot = self.slot
        return _Form.INT8 if slot.is_int8 else _Form.SPARSE if slot.is_sparse else _Form.DENSE

    @property
    def own_keys(self) -> list[str]:
        return [key_of(self.path, key) for key in self.slot.keys]

    @property
    def int8_keys(self) -> tuple[str, ...]:
        slot = self.slot
        return int8_keys(slot.name, slot.layout.parts if slot.kind.packs_each_part else 1)

    def keys(self, form: _Form) -> list[str]:
        name = self.slot.name
        own = {_Form.DENSE: (name,), _Form.SPARSE: keys_of(name), _Form.INT8: self.int8_keys}
        return [key_of(self.path, key) for key in own[form]]

    def error(self, problem: object) -> CheckpointError:
        label = self.slot.label(self.path)
        return CheckpointError(f"{SOURCE} does not fit the model: layer {label!r}: {problem}")


class StateReader:
    """A state dict beside the model that is to take it. Neither is changed."""

    def __init__(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        live = model.state_dict(keep_vars=True)
        self._live = {plain_path(key): each for key, each in live.items()}
        self._state, self._metadata = _without_wrappers(state, self._live)
        self._holders: dict[int, list[_Place]] = defaultdict(list)
        for key, slot in slots_by_key(model, live).items():
            place = _Place(plain_path(key.rpartition(".")[0]), slot)
            self._holders[id(slot.parameter)].append(place)
            if is_empty_weight(self._state.get(stock_key := place.keys(_Form.DENSE)[0])):
                del self._state[stock_key]
        self._forms = {place: form for place in self._places() if (form := self._form_of(place))}
        self._fill_ties()

    def as_saved(self) -> Checkpoint:
        for place, form in self._forms.items():
            if (form, place.form) == (_Form.DENSE, _Form.SPARSE):
                raise place.error(
                    "it is dense in the state dict and sparse in the model. Pass rewind=True to "
                    "keep the model's patterns, or call sl.densify(model) first."
                )
        return self._checkpoint(dict(self._state), self._forms)

    def conversions(self) -> Checkpoint | None:
        """The model's own state, but for the weights that must be converted to take this one."""
        due = {place: form for place, form in self._forms.items() if form.value > place.form.value}
        dropped = {key for place in due for key in place.own_keys}
        taken = {key for place, form in due.items() for key in place.keys(form)}
        state = {key: each for key, each in self._live.items() if key not in dropped}
        state |= {key: each for key, each in self._state.items() if key in taken}
        return self._checkpoint(state, due) if due else None

    def rewound(self) -> Checkpoint:
        """The saved values in the model's own patterns, with zeros where the state has none."""
        state, layers = dict(self._state), {}
        for place, form in self._forms.items():
            if _Form.INT8 in (form, place.form):
                raise place.error(f"rewinding is for float weights, since {FROZEN}")
            if place.form is _Form.SPARSE:
                layer, values = self._rewound_layer(place, form)
                tensors = [values, layer.pattern.crow_indices, layer.pattern.col_indices]
                state.pop(layer.stock_key, None)
                state |= zip(layer.keys, tensors, strict=True)
                layers[layer.label] = layer
            elif form is _Form.SPARSE:
                layer = self._layer(place)
                values, _, _ = map(state.pop, layer.keys)
                dense = SparseMatrix(layer.pattern, values).to_dense()
                state[layer.stock_key] = place.slot.layout.as_stock(dense)
        self._check_is_a_copy()
        return Checkpoint(state, layers, source=SOURCE, medium="state dict")

    def _places(self) -> Iterator[_Place]:
        return (place for holders in self._holders.values() for place in holders)

    def _form_of(self, place: _Place) -> _Form | None:
        """A subclass may have a tensor of its own called `scales` or `values`."""
        own = place.own_keys
        for form in reversed(_Form):
            keys = (key for key in place.keys(form) if key in own or key not in self._live)
            if any(key in self._state for key in keys):
                return form
        return None

    def _fill_ties(self) -> None:
        """safetensors, and so accelerate, keep a tied tensor under only one of its names."""
        for holders in self._holders.values():
            saved = [place for place in holders if place in self._forms]
            for place in holders if saved else ():
                self._forms.setdefault(place, self._forms[saved[0]])
            for form in _Form:
                alike = [place.keys(form) for place in holders if self._forms.get(place) is form]
                for keys in zip(*alike, strict=False):
                    self._share(keys, keys)
        converted = (place for place, form in self._forms.items() if form is not place.form)
        replaced = {key for place in converted for key in place.own_keys}
        names: dict[int, list[str]] = defaultdict(list)
        for key, each in self._live.items():
            names[id(each)] += [key] if isinstance(each, Tensor) else []
        for tied in names.values():
            self._share(tied, [key for key in tied if key not in replaced])

    def _share(self, sources: Iterable[str], receivers: Iterable[str]) -> None:
        if (found := next((key for key in sources if key in self._state), None)) is not None:
            for key in receivers:
                self._state.setdefault(key, self._state[found])

    def _checkpoint(self, state: dict[str, Any], forms: Mapping[_Place, _Form]) -> Checkpoint:
        layers = [self._layer(place) for place, form in forms.items() if form is _Form.SPARSE]
        quantized: dict[str, SavedInt8] = {}
        for holders in self._holders.values():
            places = [place for place in holders if forms.get(place) is _Form.INT8]
            quantized |= {saved.label: saved for saved in self._int8_weights(places)}
            for key in (key for place in places for key in place.keys(_Form.INT8)):
                state.pop(key, None)
        by_label = {layer.label: layer for layer in layers}
        return Checkpoint(state, by_label, quantized, SOURCE, medium="state dict")

    def _tensors(self, place: _Place, keys: list[str], why_not: str | None) -> list[Tensor]:
        if why_not:
            raise place.error(f"it cannot be converted: {why_not}.")
        shape = place.slot.layout.shape  # the indices tell only the rows
        saved = self._metadata.get(place.path, {}).get(shape_key(place.slot.name), shape)
        if tuple(saved) != shape:
            raise place.error(f"expected a weight of shape {shape}, got {tuple(saved)}.")
        for key in keys:
            if key not in self._state:
                raise place.error(f"{', '.join(keys)} load only together; {key} is missing.")
            each = self._state[key]
            if not isinstance(each, Tensor) or each.layout != torch.strided or each.is_nested:
                raise place.error(f"expected {key} to be an ordinary tensor.")
        return [self._state[key].detach() for key in keys]

    def _layer(self, place: _Place) -> SavedLayer:
        slot = place.slot
        values, crow, col = self._tensors(place, place.keys(_Form.SPARSE), obstacle(slot))
        try:
            check_value_dtype("values", values.dtype)
            check_values(pattern := SparsityPattern(crow, col, slot.layout.matrix_shape), values)
        except (TypeError, ValueError) as error:
            raise place.error(error) from None
        return SavedLayer(slot.kind.name, slot.layout.shape, place.path, slot.name, pattern)

    def _int8_weights(self, places: list[_Place]) -> Iterator[SavedInt8]:
        """For holders of one Parameter. Those with equal bytes go on sharing them."""
        first: tuple[list[Tensor], SavedInt8] | None = None
        for place in places:
            slot, (placeholder, *keys) = place.slot, place.keys(_Form.INT8)
            buffers = self._tensors(place, keys, why_not_int8(slot))
            if first is None or not _are_equal(first[0], buffers):
                # accelerate takes all empty tensors for one, and keeps only the first.
                dtype = getattr(self._state.get(placeholder), "dtype", slot.parameter.dtype)
                weight = Int8Weight(slot.layout, place.int8_keys, nnz=0)
                try:
                    first = buffers, unpacked_int8(slot, weight, buffers, dtype)
                except ValueError as error:
                    raise place.error(error) from None
            yield replace(first[1], path=place.path, weight=slot.name, copy_of=self._source(place))

    def _source(self, place: _Place) -> str | None:
        """The stock key of the float weight that an int8 one was tied to."""
        slot = place.slot
        source = slot.int8.source if slot.is_int8 else slot
        for other in self._holders.get(id(source.parameter), ()) if source else ():
            if self._forms.get(other) is not _Form.INT8:
                return other.keys(_Form.DENSE)[0]
        return None

    def _rewound_layer(self, place: _Place, form: _Form) -> tuple[SavedLayer, Tensor]:
        slot, layout = place.slot, place.slot.layout
        if (pattern := intact_pattern(slot)) is None:
            raise place.error("it has no pattern to keep. Load it without rewind=True.")
        values = self._tensors(place, place.keys(form), None)[0]
        if form is _Form.DENSE:
            if values.shape != layout.stock_shape:
                raise place.error(
                    f"expected a weight of shape {layout.stock_shape}, got {tuple(values.shape)}."
                )
            values = layout.as_matrix(values).take(positions_of(pattern).to(values.device))
        elif (saved := self._layer(place).pattern).nnz:
            sources = sources_between(saved, pattern.to(saved.device))
            values = torch.cat([values, values.new_zeros(1)])[sources]  # -1 takes the zero
        else:
            values = values.new_zeros(pattern.nnz)
        return SavedLayer(slot.kind.name, layout.shape, place.path, slot.name, pattern), values

    def _check_is_a_copy(self) -> None:
        for key, own in self._live.items():
            saved = self._state.get(key)
            is_plain = type(own) is nn.Parameter and type(saved) in (Tensor, nn.Parameter)
            if is_plain and own.requires_grad and _memory_of(own) == _memory_of(saved) != 0:
                raise CheckpointError(
                    f"{key} in the state dict is the model's own tensor, so it was trained along "
                    "and cannot be rewound to. Keep a copy.deepcopy(model.state_dict())."
                )


def may_convert(state: Mapping[str, Any]) -> bool:
    """False for the state of a model that has no sparse or int8 weight. No model is looked at."""
    endings = (keys_of("weight")[1], int8_keys("weight")[2], int8_keys("weight", pieces=2)[2])
    return any(str(key).endswith(endings) for key in state)


def _without_wrappers(
    state: Mapping[str, Any], live: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state and its metadata, under the names of a model that nothing has wrapped."""
    for key, each in state.items():
        if not isinstance(key, str):
            raise CheckpointError(f"expected a model's state dict, got the key {key!r}.")
        if isinstance(each, Tensor) and each.is_meta:
            raise CheckpointError(f"expected {key} to hold data, got a tensor on device meta.")
    plain = {plain_path(key): each for key, each in state.items()}
    metadata = {plain_path(path): each for path, each in getattr(state, "_metadata", {}).items()}
    if plain.keys().isdisjoint(live):
        for key, each in plain.items():
            if isinstance(each, Mapping) and not each.keys().isdisjoint(live):
                raise CheckpointError(
                    f"expected a model's state dict, got a checkpoint with one under {key!r}. "
                    "Pass that entry."
                )
    if _all_start_wrapped(plain) and not _all_start_wrapped(live):
        plain = {key.removeprefix(_WRAPPER_PREFIX): each for key, each in plain.items()}
        inner = {path: f"{path}.".removeprefix(_WRAPPER_PREFIX)[:-1] for path in metadata}
        metadata = {inner[path]: each for path, each in metadata.items()}
    return plain, metadata


def _all_start_wrapped(state: Mapping[str, Any]) -> bool:
    return all(key.startswith(_WRAPPER_PREFIX) for key in state)


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _memory_of(tensor: Any) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided else 0
