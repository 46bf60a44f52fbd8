"""The `.weight` of a converted layer, for code that reads it rather than calls the layer."""

from __future__ import annotations

import re
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from sparselayers.core.positions import gathered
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
_TRANSPOSES, _DETACHES, MATMULS = ("T", "mT", "t"), ("data", "detach"), ("matmul", "__matmul__")
_IN_PLACE = re.compile(
    r"(.*[^_])?_|__(set|setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor))__"
)
_READ_ONLY = (
    "a sparse layer's .weight is not stored, and so is read-only unless it is assigned as a whole. "
    "Change layer.values instead, or for a weight with another name, layer.NAME_values."
)


class LazyWeight(Tensor):
    """Answers shape, dtype and device for free, and lets torch.nn.functional stay sparse.

    Any other read builds the dense weight, with a warning. It can be assigned as a whole. Other
    writes raise, also through `.data` and views, since they would be lost.
    """

    _slot: Slot
    _dense: Tensor | None  # set in a view of the built weight
    _is_detached: bool
    _is_flipped: bool  # it stands for the transpose
    _replacements: int  # as they were when it was read

    @staticmethod
    def __new__(
        cls: Any, slot: Slot, dense: Any = None, is_detached: bool = False, is_flipped: bool = False
    ) -> LazyWeight:
        own = slot.converted
        like = own.values_in(slot.module) if dense is None else dense
        shape = own.layout.stock_shape[:: -1 if is_flipped else 1] if dense is None else dense.shape
        weight: LazyWeight = make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        weight._slot, weight._dense, weight._replacements = slot, dense, own.replacements
        weight._is_detached, weight._is_flipped = is_detached, is_flipped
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
            is_set = name == "__set__" and func.__self__.__name__ == "data"
            is_whole = written._dense is None and not written._is_flipped and len(args) > 1
            if is_whole and (name == "copy_" or (is_set and not written._is_detached)):
                assign(written._slot, args[1], in_place=not is_set)
                return None if is_set else written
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
        dense = module._stock_weight(name)
        warnings.warn(
            f"reading the .{name} of this {type(module).__name__} builds the dense matrix. "
            f"Call the layer, or use {'.values or ' * self._slot.is_sparse}.to_dense().",
            stacklevel=2,
        )
        # Contiguous, as the stock weight is, so that `flatten` gives a view and not a copy.
        dense = (dense.t() if self._is_flipped else dense).contiguous()
        return dense.detach() if self._is_detached else dense


class TracedWeight:
    """What a subclass's own forward gets in its place while it is compiled or exported."""

    _dense, _is_detached = None, False

    def __init__(self, slot: Slot, is_flipped: bool = False) -> None:
        self._slot, self._is_flipped = slot, is_flipped

    @classmethod
    def __torch_function__(cls, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (product := _sparse_product(func, args, kwargs or {})) is not None:
            return product
        args, kwargs = tree_map_only(TracedWeight, TracedWeight._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _TRANSPOSES and len(self._slot.layout.shape) == 2:
            flipped = TracedWeight(self._slot, not self._is_flipped)
            return (lambda: flipped) if name == "t" else flipped
        if name not in _METADATA and name not in _CASTS:
            return getattr(self._read(), name)
        like = self._slot.converted.values_in(self._slot.module).new_empty(())
        shape = self._slot.layout.stock_shape[:: -1 if self._is_flipped else 1]

        def cast(*args: Any, **kwargs: Any) -> Any:
            result = getattr(like, name)(*args, **kwargs)
            is_same = result.dtype == like.dtype and result.device == like.device
            return self if is_same else getattr(self._read(), name)(*args, **kwargs)

        return cast if name in _CASTS else getattr(like.expand(shape), name)

    def _read(self) -> Tensor:
        dense = self._slot.module._stock_weight(self._slot.name)
        return dense.t() if self._is_flipped else dense


_WEIGHTS = LazyWeight, TracedWeight
for _op in map("__{}__".format, ("add", "radd", "sub", "mul", "rmul", "truediv", "neg", "getitem")):
    setattr(TracedWeight, _op, lambda weight, *rest, op=_op: getattr(weight._read(), op)(*rest))


def assign(slot: Slot, dense: Tensor, *, in_place: bool = False) -> None:
    """Take the entries of a stock weight that is zero outside the pattern."""
    values, shape = slot.parameter, slot.layout.stock_shape
    if slot.is_quantized or slot.is_sharded or values.is_meta:
        raise RuntimeError(FROZEN if slot.is_quantized else _READ_ONLY)
    dense = (dense._read() if isinstance(dense, LazyWeight) else dense).detach()
    dense = dense.to(values).expand(shape) if in_place else dense
    if (dense.shape, dense.dtype, dense.device) != (shape, values.dtype, values.device):
        raise ValueError(
            f"expected a weight of shape {shape} in {values.dtype} on {values.device}, got "
            f"{tuple(dense.shape)} in {dense.dtype} on {dense.device}."
        )
    kept = gathered(slot.pattern, slot.layout.as_matrix(dense))
    if outside := int(dense.count_nonzero() - kept.count_nonzero()):
        raise ValueError(
            f"expected a weight that is zero outside the layer's pattern, which is read-only, got "
            f"{outside} other entries. Make a new layer with from_dense, or sl.densify this one."
        )
    slot.sparse.replacements += 1
    if in_place:
        values.detach().copy_(kept)
    else:
        values.data = kept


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
    if name in _TRANSPOSES and len(weight._slot.layout.stock_shape) == 2:
        return LazyWeight(weight._slot, None, weight._is_detached, not weight._is_flipped)
    return LazyWeight(weight._slot, None, True, weight._is_flipped) if name in _DETACHES else None


def _sparse_product(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """`func(input, weight, ...)` as the layer computes it, or None if it does not."""
    operands, options = list(args), dict(kwargs)
    for index, key in enumerate(("input", "weight")):
        if len(operands) == index and key in options:
            operands.append(options.pop(key))
    weight = operands.pop(1) if len(operands) > 1 else None
    if not isinstance(weight, _WEIGHTS) or weight._dense is not None or weight._is_detached:
        return None
    if (is_matmul := getattr(func, "__name__", "") in MATMULS) or func is F.linear:
        func = F.linear if is_matmul == weight._is_flipped else torch.matmul
    elif weight._is_flipped:
        return None
    if _has_weight((operands, options)) or (is_matmul and options):
        return None
    product = weight._slot.module._sparse_form(weight._slot.name, func)
    return product(*operands, **options) if product else None


def _written_weight(name: str, args: Any, kwargs: dict[str, Any]) -> LazyWeight | None:
    in_place = _IN_PLACE.fullmatch(name) or name == "register_hook" or kwargs.get("inplace") is True
    # torch.nn.init passes its tensor by keyword.
    target = (args[0] if args else kwargs.get("tensor")) if in_place else kwargs.get("out")
    return next((leaf for leaf in tree_leaves(target) if isinstance(leaf, LazyWeight)), None)


def _has_weight(operands: Any) -> bool:
    return any(isinstance(leaf, _WEIGHTS) for leaf in tree_leaves(operands))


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
