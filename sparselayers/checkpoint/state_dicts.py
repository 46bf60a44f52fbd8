"""Read a plain state dict as a Checkpoint. It has no manifest, so the model tells what a key is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparselayers.checkpoint.capture import plain_path, slots_by_key
from sparselayers.checkpoint.contents import Checkpoint, SavedWeight, key_of
from sparselayers.core.errors import CheckpointError
from sparselayers.core.matrix import SparseMatrix
from sparselayers.core.positions import gathered, sources_between
from sparselayers.nn.conversion.change import intact_pattern
from sparselayers.nn.conversion.obstacles import why_not_format
from sparselayers.nn.formats.weight import FORMATS, FROZEN, SparseWeight, Weight
from sparselayers.nn.loading import is_empty_weight, shape_key
from sparselayers.nn.slot import Slot

SOURCE = "the state dict"
_WRAPPER_PREFIX = "module."  # of DDP and DataParallel
_Form = type[Weight] | None  # None is dense


class _Place(NamedTuple):
    """A weight under one of its module's names."""

    path: str
    slot: Slot

    @property
    def own_keys(self) -> list[str]:
        return [key_of(self.path, key) for key in self.slot.keys]

    def keys(self, form: _Form) -> list[str]:
        own = form.keys_for(self.slot.name, self.slot.pieces) if form else [self.slot.name]
        return [key_of(self.path, key) for key in own]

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
            if is_empty_weight(self._state.get(stock_key := place.keys(None)[0])):
                del self._state[stock_key]
        self._forms: dict[_Place, _Form] = {}
        for place in (place for holders in self._holders.values() for place in holders):
            if found := [form for form in (None, *FORMATS.values()) if self._has(place, form)]:
                self._forms[place] = found[-1]
        self._fill_ties()

    def as_saved(self) -> Checkpoint:
        for place, form in self._forms.items():
            if form is None and place.slot.is_sparse:
                raise place.error(
                    "it is dense in the state dict and sparse in the model. Pass rewind=True to "
                    "keep the model's patterns, or call sl.densify(model) first."
                )
        return self._checkpoint(dict(self._state), self._forms)

    def conversions(self) -> Checkpoint | None:
        """The model's own state, but for the weights that must be converted to take this one."""
        due = {place: form for place, form in self._forms.items() if _is_due(place, form)}
        dropped = {key for place in due for key in place.own_keys}
        taken = {key for place, form in due.items() for key in place.keys(form)}
        state = {key: each for key, each in self._live.items() if key not in dropped}
        state |= {key: each for key, each in self._state.items() if key in taken}
        return self._checkpoint(state, due) if due else None

    def rewound(self) -> Checkpoint:
        """The saved values in the model's own patterns, with zeros where the state has none."""
        state, layers = dict(self._state), {}
        for place, form in self._forms.items():
            if place.slot.is_quantized or (form and form.is_quantized):
                raise place.error(f"rewinding is for float weights, since {FROZEN}")
            if place.slot.is_sparse:
                saved = self._rewound(place, form)
                state.pop(saved.stock_key, None)
                state |= saved.state()
                layers[saved.label] = saved
            elif form:
                saved = self._saved(place, form)
                for key in saved.keys:
                    del state[key]
                dense = SparseMatrix(saved.pattern, saved.values).to_dense()
                state[saved.stock_key] = place.slot.layout.as_stock(dense)
        self._check_is_a_copy()
        return Checkpoint(state, layers, SOURCE, medium="state dict")

    def _has(self, place: _Place, form: _Form) -> bool:
        """A subclass may have a tensor of its own called `scales` or `values`."""
        keys = place.keys(form)
        keys = keys[1:] if form and form.is_quantized else keys  # all have the same placeholder
        own = set(place.own_keys)
        return any(key in self._state and (key in own or key not in self._live) for key in keys)

    def _fill_ties(self) -> None:
        """safetensors, and so accelerate, keep a tied tensor under only one of its names."""
        for holders in self._holders.values():
            saved = [place for place in holders if place in self._forms]
            for place in holders if saved else ():
                self._forms.setdefault(place, self._forms[saved[0]])
            for form in {self._forms[place] for place in saved}:
                alike = [place.keys(form) for place in holders if self._forms[place] is form]
                for keys in zip(*alike, strict=False):
                    self._share(keys, keys)
        converted = (place for place, form in self._forms.items() if form is not place.slot.format)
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
        weights = {}
        for holders in self._holders.values():
            alike: list[tuple[list[Tensor], SavedWeight]] = []
            for place in (place for place in holders if forms.get(place)):
                saved = self._saved(place, forms[place], alike)
                weights[saved.label] = saved
                for key in place.keys(saved.format) if saved.format.is_quantized else ():
                    state.pop(key, None)
        return Checkpoint(state, weights, SOURCE, medium="state dict")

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

    def _saved(self, place: _Place, form: Any, alike: Any = None) -> SavedWeight:
        """Quantised holders with equal buffers go on sharing them. `alike` has the earlier ones."""
        slot, keys = place.slot, place.keys(form)
        tensors = self._tensors(place, keys[form.is_quantized :], why_not_format(slot, form))
        try:
            if not form.is_quantized:
                return SavedWeight.of(slot, place.path, form, tensors)
            last = alike[-1][0] if alike else ()
            if not (len(last) == len(tensors) and all(map(torch.equal, last, tensors))):
                # accelerate takes all empty tensors for one, and keeps only the first.
                like = self._state.get(keys[0])
                like = like if isinstance(like, Tensor) else slot.parameter
                alike.append((tensors, SavedWeight.of(slot, place.path, form, [like, *tensors])))
        except (TypeError, ValueError) as error:
            raise place.error(error) from None
        return replace(alike[-1][1], path=place.path, weight=slot.name, copy_of=self._source(place))

    def _source(self, place: _Place) -> str | None:
        """The stock key of the float weight that a quantised one was tied to."""
        source = place.slot.converted.source if place.slot.is_quantized else place.slot
        for other in self._holders.get(id(source.parameter), ()) if source else ():
            if not ((form := self._forms.get(other)) and form.is_quantized):
                return other.keys(None)[0]
        return None

    def _rewound(self, place: _Place, form: _Form) -> SavedWeight:
        slot, layout = place.slot, place.slot.layout
        if (pattern := intact_pattern(slot)) is None:
            raise place.error("it has no pattern to keep. Load it without rewind=True.")
        values = self._tensors(place, place.keys(form), None)[0]
        if form is None:
            if values.shape != layout.stock_shape:
                raise place.error(
                    f"expected a weight of shape {layout.stock_shape}, got {tuple(values.shape)}."
                )
            values = gathered(pattern, layout.as_matrix(values))
        else:
            saved = self._saved(place, form).pattern
            sources = sources_between(saved, pattern.to(saved.device))
            values = torch.cat([values, values.new_zeros(1)])[sources]  # -1 takes the zero
        where = slot.kind.name, layout.shape, place.path, slot.name
        return SavedWeight(*where, SparseWeight, pattern, {"values": values})

    def _check_is_a_copy(self) -> None:
        for key, own in self._live.items():
            saved = self._state.get(key)
            is_plain = type(own) is nn.Parameter and type(saved) in (Tensor, nn.Parameter)
            if is_plain and own.requires_grad and _memory_of(own) == _memory_of(saved) != 0:
                raise CheckpointError(
                    f"{key} in the state dict is the model's own tensor, so it was trained along "
                    "and cannot be rewound to. Keep a copy.deepcopy(model.state_dict())."
                )


def _is_due(place: _Place, saved: _Form) -> bool:
    """Loading makes a dense weight sparse and any weight quantised, and never the reverse."""
    own = place.slot.format
    return saved is not None and saved is not own and (saved.is_quantized or own is None)


def may_convert(state: Mapping[str, Any]) -> bool:
    """False for the state of a model whose weights are all dense. No model is looked at."""
    endings = tuple(each.tensor_names(pieces)[-1] for each in FORMATS.values() for pieces in (1, 2))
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
    is_wrapped = [all(key.startswith(_WRAPPER_PREFIX) for key in each) for each in (plain, live)]
    if is_wrapped == [True, False]:
        plain = {key.removeprefix(_WRAPPER_PREFIX): each for key, each in plain.items()}
        inner = {path: f"{path}.".removeprefix(_WRAPPER_PREFIX)[:-1] for path in metadata}
        metadata = {inner[path]: each for path, each in metadata.items()}
    return plain, metadata


def _memory_of(tensor: Any) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided else 0
