"""The `.weight` of a converted layer, for parents that read it rather than call the layer."""

from __future__ import annotations

import re
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from sparselayers.core.torch_compat import (
    is_alias_of,
    make_wrapper_subclass,
    subclass_functions_off,
    tree_leaves,
    tree_map_only,
    version_if_counted,
)
from sparselayers.functional.multi_head import multi_head_attention_forward
from sparselayers.nn.formats.weight import FROZEN
from sparselayers.nn.slot import Slot

_METADATA_NAMES = (
    "shape dtype device layout ndim dim size numel nelement element_size itemsize __len__ __hash__ "
    "is_floating_point is_complex is_cpu is_cuda is_meta is_mps is_xpu is_sparse is_nested "
    "is_quantized is_contiguous get_device"
)
_METADATA = set(_METADATA_NAMES.split())
_FACTORIES = {"new", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}
_CASTS = {"to", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous"}
_IN_PLACE = re.compile(
    r"(.*[^_])?_|__(set|setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor))__"
)
_READ_ONLY = (
    "a sparse layer's .weight is read-only: it is not stored, so the change would be lost. "
    "Change layer.values instead, or for a weight with another name, layer.NAME_values."
)


class LazyWeight(Tensor):
    """Answers shape, dtype and device for free, and lets torch.nn.functional stay sparse.

    Any other read builds the dense weight, with a warning. Writes raise, also through `.data`
    and views, since they would be lost.
    """

    _slot: Slot
    _dense: Tensor | None  # set in a view of the built weight
    _is_detached: bool

    @staticmethod
    def __new__(
        cls: Any, slot: Slot, dense: Tensor | None = None, is_detached: bool = False
    ) -> LazyWeight:
        like = slot.converted.values_in(slot.module) if dense is None else dense
        shape = slot.layout.stock_shape if dense is None else dense.shape
        weight: LazyWeight = make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        weight._slot, weight._dense, weight._is_detached = slot, dense, is_detached
        return weight

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyWeight(shape={tuple(self.shape)}, dtype={self.dtype}, read-only)"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._read().detach().clone()

    @classmethod
    def __torch_function__(
        cls, func: Any, classes: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__
        if name in _METADATA:
            with subclass_functions_off():
                return func(*args, **kwargs)
        if name == "grad":
            _refuse(args[0], "a sparse layer's gradient is in layer.values.grad.")
        if (written := _written_weight(name, args, kwargs)) is not None:
            _refuse(written, _READ_ONLY)
        if func is F.multi_head_attention_forward:
            return multi_head_attention_forward(*args, **kwargs)
        if (answer := _without_reading(name, func, args, kwargs)) is not None:
            return answer
        if (product := _sparse_product(func, args, kwargs)) is not None:
            return product
        return _on_dense(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, classes: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise RuntimeError(
            f"{func} received a sparse layer's .weight where it cannot be differentiated. "
            "Call the layer, or use layer.to_dense()."
        )

    def _read(self) -> Tensor:
        if self._dense is not None:
            return self._dense
        module, name = self._slot
        warnings.warn(
            f"reading the .{name} of this {type(module).__name__} builds the dense matrix. "
            f"Call the layer, or use {'.values or ' * self._slot.is_sparse}.to_dense().",
            stacklevel=2,
        )
        # Contiguous, as the stock weight is, so that `flatten` gives a view and not a copy.
        dense = module._stock_weight(name).contiguous()
        return dense.detach() if self._is_detached else dense


def _without_reading(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result if it does not depend on the weight's entries, or else None."""
    if name in _CASTS or (name in _FACTORIES and not _has_weight((args[1:], kwargs))):
        empty_args, empty_kwargs = tree_map_only(
            LazyWeight,
            lambda each: torch.empty(0, dtype=each.dtype, device=each.device),
            (args, kwargs),
        )
        result = func(*empty_args, **empty_kwargs)
        if name in _FACTORIES or not isinstance(args[0], LazyWeight):
            return result
        return args[0] if result is empty_args[0] and args[0]._dense is None else None
    weight = args[0] if args else None
    if not isinstance(weight, LazyWeight) or weight._dense is not None:
        return None
    if name == "requires_grad":
        slot = weight._slot
        is_trained = slot.is_sparse and slot.sparse.values_in(slot.module).requires_grad
        return is_trained and not weight._is_detached
    return LazyWeight(weight._slot, is_detached=True) if name in ("data", "detach") else None


def _sparse_product(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """`func(input, weight, ...)` as the layer computes it, or None if it does not."""
    operands, options = list(args), dict(kwargs)
    for index, key in enumerate(("input", "weight")):
        if len(operands) == index and key in options:
            operands.append(options.pop(key))
    weight = operands.pop(1) if len(operands) > 1 else None
    if not isinstance(weight, LazyWeight) or weight._dense is not None or weight._is_detached:
        return None
    if _has_weight((operands, options)):
        return None
    product = weight._slot.module._sparse_form(weight._slot.name, func)
    return product(*operands, **options) if product else None


def _written_weight(name: str, args: Any, kwargs: dict[str, Any]) -> LazyWeight | None:
    in_place = _IN_PLACE.fullmatch(name) or name == "register_hook" or kwargs.get("inplace") is True
    # torch.nn.init passes its tensor by keyword.
    target = (args[0] if args else kwargs.get("tensor")) if in_place else kwargs.get("out")
    return next((leaf for leaf in tree_leaves(target) if isinstance(leaf, LazyWeight)), None)


def _has_weight(operands: Any) -> bool:
    return any(isinstance(leaf, LazyWeight) for leaf in tree_leaves(operands))


def _refuse(weight: LazyWeight, if_sparse: str) -> NoReturn:
    raise RuntimeError(FROZEN if weight._slot.is_quantized else if_sparse)


def _on_dense(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    built: list[tuple[LazyWeight, Tensor]] = []

    def read(weight: LazyWeight) -> Tensor:
        built.append((weight, weight._read()))
        return built[-1][1]

    def protect(result: Tensor) -> Tensor:
        for weight, dense in built:
            if is_alias_of(result, dense):
                return LazyWeight(weight._slot, result)
        return result

    args, kwargs = tree_map_only(LazyWeight, read, (args, kwargs))
    versions = [version_if_counted(dense) for _, dense in built]
    result = func(*args, **kwargs)
    for (weight, dense), version in zip(built, versions, strict=True):
        if version_if_counted(dense) != version:  # a write that the name hides, such as `max_norm`
            _refuse(weight, _READ_ONLY)
    if hasattr(result, "setflags"):  # a NumPy view
        result.setflags(write=False)
    return tree_map_only(Tensor, protect, result)
