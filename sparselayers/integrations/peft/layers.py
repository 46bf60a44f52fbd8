"""peft's LoRA layers, around a sparse or int8 base layer.

A masked adapter adds B × A only where the base has entries: its weight is `values + SDDMM(B, A)`.
No dense matrix is formed, and the forward pass multiplies by the very numbers that merging stores.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners._buffer_dict import BufferDict
from peft.tuners.lora.layer import Conv1d, LoraVariant
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from sparselayers import ops
from sparselayers.core.pattern import fingerprint
from sparselayers.core.process import finish
from sparselayers.integrations.peft.config import MaskedLoraConfig
from sparselayers.nn.conversion.adapters import MASKED_ADAPTERS
from sparselayers.nn.conversion.convert import as_stock
from sparselayers.nn.formats.weight import sparse_weights
from sparselayers.nn.slot import Slot, is_converted

_Weights = dict[str, Tensor]  # some of a base layer's parameters, by their keys


class _MaskedVariant(LoraVariant):
    """For peft's own forward, which adds one adapter at a time, as dropout needs."""

    @staticmethod
    def init(module: Any, adapter_name: str, **options: Any) -> None:
        """The layer has done all that there is to do."""

    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        update = module.masked_output(active_adapter, module.lora_dropout[active_adapter](x))
        return result + update * module.scaling[active_adapter]


class ConvertedLora(lora.LoraLayer):
    """What is mixed into each of peft's layers. An adapter that is not masked stays peft's own."""

    other_param_names = (*lora.LoraLayer.other_param_names, MASKED_ADAPTERS)
    base_layer: Any
    lora_pattern: Any  # for each masked adapter the pattern's fingerprint, which is saved with it

    def __init__(self, base_layer: nn.Module, adapter_name: str, **options: Any) -> None:
        options["config"].fan_in_fan_out = Slot(base_layer).layout.is_transposed
        # peft reads the sizes from a stock layer, and makes a convolution's A and B of its class.
        with as_stock(base_layer):
            super().__init__(base_layer, adapter_name, **options)  # type: ignore[arg-type]
        self.lora_pattern = BufferDict(persistent=True)
        self._before_merge: dict[str, _Weights] = {}
        self._mask_if_asked(adapter_name, options["config"])
        self.register_state_dict_pre_hook(_note_pattern)  # type: ignore[attr-defined]

    def update_layer(self, adapter_name: str, *args: Any, **options: Any) -> None:
        with as_stock(self.base_layer):
            super().update_layer(adapter_name, *args, **options)
        self._mask_if_asked(adapter_name, options["config"])

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = [name for name in self.active_adapters if name in self.r]
        dropouts = (self.lora_dropout[name] for name in names)
        drops = any(each.training and isinstance(each, nn.Dropout) for each in dropouts)
        is_one_product = names and not drops and all(name in self.lora_pattern for name in names)
        if not is_one_product or self.disable_adapters or self.merged or args or kwargs:
            return super().forward(x, *args, **kwargs)  # type: ignore[misc]
        weights = self._weights()
        for name in names:
            weights = self._plus(weights, name)
        return _call_with(self.base_layer, weights, x)

    def masked_output(self, name: str, input: Tensor) -> Tensor:
        """What one adapter adds to the output, before it is scaled."""
        update = {"bias": None, **self._update(name)}
        input = input.to(update["values"].dtype) if input.is_floating_point() else input  # type: ignore[union-attr]
        return _call_with(self.base_layer, update, input)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if not Slot(self.base_layer).converted and not self.lora_pattern:
            return super().merge(safe_merge, adapter_names)
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.r]
        check_can_merge(self, names, "this layer")
        for name in names:
            with torch.no_grad():
                before = {key: each.clone() for key, each in self._weights().items()}
                merged = self._plus(before, name)
            if safe_merge and not all(each.isfinite().all() for each in merged.values()):
                raise ValueError(f"merging the adapter {name!r} gives weights that are not finite.")
            self._before_merge[name] = before
            self._store(merged, [*self.merged_adapters, name])

    def unmerge(self) -> None:
        if not self.merged or self.merged_adapters[-1] not in self.lora_pattern:
            return super().unmerge()
        for name in reversed(self.merged_adapters):
            with torch.no_grad():
                weights = self._unmerged(name)
            self._store(weights, self.merged_adapters[:-1])
            del self._before_merge[name]

    def _unmerged(self, name: str) -> _Weights:
        """Subtracting leaves rounding errors, so it serves only for weights changed since."""
        now = self._weights()
        weights = self._plus(now, name, sign=-1)
        before = {key: each.to(now[key]) for key, each in self._before_merge[name].items()}
        if before["values"].shape != now["values"].shape:
            return weights
        again = self._plus(before, name)
        return {key: before[key].where(again[key] == now[key], weights[key]) for key in now}

    def _store(self, weights: _Weights, merged_adapters: list[str]) -> None:
        def store() -> None:
            for key, each in weights.items():
                getattr(self.base_layer, key).detach().copy_(each)
            self.merged_adapters = merged_adapters

        finish(store)

    def _weights(self) -> _Weights:
        self._check_is_sparse()
        named = {key: getattr(self.base_layer, key, None) for key in ("values", "bias")}
        return {key: each for key, each in named.items() if each is not None}

    def _plus(self, weights: _Weights, name: str, sign: int = 1) -> _Weights:
        """The sum is made in the adapter's precision, and then rounded once."""
        scale, weights = sign * self.scaling[name], dict(weights)
        for key, update in self._update(name).items():
            weights[key] = (weights[key] + update * scale).to(weights[key].dtype)
        return weights

    def _update(self, name: str) -> _Weights:
        self._check_is_sparse()
        by_row, by_column = self._factors(name)
        wide = torch.promote_types(by_row.dtype, torch.float32)
        factors = by_row.to(wide), by_column.to(wide)
        update = {"values": ops.sddmm(self.base_layer.pattern, *factors, batch_first=True)}
        if self.lora_bias[name]:
            update["bias"] = self.lora_B[name].bias.to(wide)  # type: ignore[assignment]
        return update

    def _factors(self, name: str) -> tuple[Tensor, Tensor]:
        """(rank, the matrix's rows) and (rank, its columns)."""
        a: Any = self.lora_A[name].weight
        b: Any = self.lora_B[name].weight
        return b.flatten(1).T, a.flatten(1)

    def _mask_if_asked(self, name: str, config: Any) -> None:
        if isinstance(config, MaskedLoraConfig) and Slot(self.base_layer).is_sparse:
            self.lora_variant[name] = _MaskedVariant()
            self.lora_pattern[name] = _fingerprint(self.base_layer)

    def _check_is_sparse(self) -> None:
        if not sparse_weights(self.base_layer):
            raise RuntimeError(
                f"a LoRA adapter is masked to the pattern of a layer that has since become a "
                f"{type(self.base_layer).__name__}. Merge adapters before you densify or quantise."
            )


class ConvertedLinear(ConvertedLora, lora.Linear):
    pass


class ConvertedConv1d(ConvertedLora, Conv1d):
    pass


class ConvertedConv2d(ConvertedLora, lora.Conv2d):
    pass


class ConvertedConv3d(ConvertedLora, lora.Conv3d):
    pass


class ConvertedEmbedding(ConvertedLora, lora.Embedding):
    def _factors(self, name: str) -> tuple[Tensor, Tensor]:
        return self.lora_embedding_A[name], self.lora_embedding_B[name].T

    def _embedding_forward(self, x: Tensor, adapter_name: str) -> Tensor:
        if adapter_name in self.lora_pattern:
            return self.masked_output(adapter_name, x)
        by_row, by_column = self._factors(adapter_name)
        return nn.functional.embedding(x, by_row.T, self.base_layer.padding_idx) @ by_column

    def _mask_if_asked(self, name: str, config: Any) -> None:
        super()._mask_if_asked(name, config)
        # peft drops nothing of a lookup, and reaches the mask through `_embedding_forward`.
        self.lora_dropout[name] = nn.Identity()
        self.lora_variant.pop(name, None)


# By a kind's stock class.
LORA_LAYERS: dict[Any, type[ConvertedLora]] = {
    nn.Linear: ConvertedLinear,
    nn.Conv1d: ConvertedConv1d,
    nn.Conv2d: ConvertedConv2d,
    nn.Conv3d: ConvertedConv3d,
    nn.Embedding: ConvertedEmbedding,
}


def check_can_merge(layer: Any, names: Iterable[str], label: str) -> None:
    """For any of peft's layers, since a base may have been converted under a stock one."""
    base = layer.get_base_layer()
    plain = [name for name in names if name not in getattr(layer, MASKED_ADAPTERS, ())]
    if plain and is_converted(base):
        form, way = ("sparse", "sl.hf.get_peft_model") if sparse_weights(base) else ("int8", "")
        raise ValueError(
            f"cannot merge the adapter {plain[0]!r} into {label}, which is {form}: its update is a "
            "dense float matrix. Run it unmerged, or call sl.densify(model) and then merge."
            + (f" {way} makes adapters that keep the pattern." if way else "")
        )
    if sparse_weights(base) and len(Slot(base).holders()) > 1 and list(names):
        raise ValueError(f"cannot merge into {label}: that would change the layer tied to it too.")


def check_saved_mask(layer: Any, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A hook before loading. peft's loaders only warn of keys that are missing or left over."""
    label, masked = repr(prefix[:-1]), getattr(layer, MASKED_ADAPTERS, ())
    base, key = layer.get_base_layer(), prefix + MASKED_ADAPTERS
    for name in layer.r:
        saved = state.get(f"{key}.{name}", state.get(key))
        own_keys = (f"{prefix}lora_A.{name}.weight", f"{prefix}lora_embedding_A.{name}")
        if not any(each in state for each in own_keys) or (saved is None and name not in masked):
            continue
        if saved is None:
            raise ValueError(
                f"the saved adapter was trained without a mask at {label}, and {name!r} has one "
                "there. Load it under a new name, into the model that it was trained on."
            )
        if name not in masked:
            raise ValueError(
                f"the saved adapter is masked to a sparse pattern at {label}, and {name!r} is not. "
                "Load it under a new name, into the sparse model that it was trained on."
            )
        brings_pattern = f"{prefix}base_layer.col_indices" in state
        if not brings_pattern and saved.tolist() != list(fingerprint(base.pattern)):
            raise ValueError(
                f"the saved adapter was trained on another pattern than that of {label}. Load it "
                "into the sparse model that it was trained on."
            )


def _note_pattern(layer: ConvertedLora, *_: Any) -> None:
    """A masked adapter follows its base when that is pruned further."""
    for name in list(layer.lora_pattern) if sparse_weights(layer.base_layer) else ():
        layer.lora_pattern[name] = _fingerprint(layer.base_layer)


def _fingerprint(base: Any) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(fingerprint(base.pattern), device=base.values.device)


def _call_with(layer: nn.Module, weights: Mapping[str, Any], input: Tensor) -> Tensor:
    """`layer(input)` with other tensors in place of its parameters."""
    given = {key: each for key, each in weights.items() if key in layer._parameters}
    if torch.compiler.is_dynamo_compiling():
        return torch.func.functional_call(layer, given, input)
    # functional_call swaps the tensors in the layer itself, under any other thread that uses it.
    view = object.__new__(type(layer))
    vars(view).update(vars(layer), _parameters={**layer._parameters, **given})
    return type(layer).forward(view, input)
