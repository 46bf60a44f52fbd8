"""Why a weight cannot take a format, by rules that know nothing of any architecture."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparselayers.core.validation import VALUE_DTYPES
from sparselayers.nn.conversion.change import Holding, become, form_with, has_stock_class
from sparselayers.nn.conversion.device_hooks import OFFLOADED, is_offloaded, runs_own_forward
from sparselayers.nn.formats.weight import SparseWeight, Weight, weights_of
from sparselayers.nn.slot import Slot

_HARMLESS_OVERRIDES = ("reset_parameters", "extra_repr")


def obstacle(slot: Slot) -> str | None:
    weight, kind = slot.parameter, slot.kind
    if weight is None:
        return "its weight is computed by a parametrization or a hook"
    if is_offloaded(slot.module):
        return OFFLOADED
    if slot.converted:
        return None
    if nn.parameter.is_lazy(weight):
        return "it is a lazy module that has not run yet"
    if type(weight) is not nn.Parameter:
        return f"its weight is a {type(weight).__name__}, not a plain Parameter"
    if weight.dtype not in VALUE_DTYPES:
        return f"its weight is {weight.dtype}, which sparse layers do not take"
    if weight.is_sparse or not 2 <= weight.dim() <= kind.weight_rank:
        return "its weight is not a dense matrix"
    if weights_of(slot.module):
        return None
    return _why_not_stock(slot) or kind.why_not(slot.module)


def why_not_format(slot: Slot, format: type[Weight]) -> str | None:
    """Like `obstacle`, for any format."""
    module, kind = slot.module, slot.kind
    if not format.is_quantized:
        return obstacle(slot)
    if kind.generic_layer is None:
        title = "ConvTranspose" if getattr(module, "transposed", False) else kind.rule_type
        return f"{title or type(module).__name__} layers have no {format.format} form"
    if slot.is_sharded:
        return "it is sharded by FSDP2 or tensor parallelism"
    if (reason := obstacle(slot)) or slot.is_quantized:
        return reason
    if isinstance(module, kind.layer) and not has_stock_class(slot):
        return f"what {type(module).__name__} adds to {kind.layer.__name__} would be lost"
    if not math.prod(slot.layout.shape):
        return "its weight is empty"
    return _why_taken(module, format.keys_for(slot.name, slot.pieces), "quantised")


def weight_like_names(module: nn.Module) -> list[str]:
    """The own parameters that one could wish to prune, of a module that is of no kind."""
    if parametrize.is_parametrized(module, "weight"):
        return ["weight"]
    if isinstance(module, parametrize.ParametrizationList):
        return []
    return [
        name
        for name, parameter in module.named_parameters(recurse=False)
        if (nn.parameter.is_lazy(parameter) or parameter.dim() > 1)
        and ("weight" in name or not module._modules)
    ]


def why_no_kind(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled by TorchScript"
    cls = parametrize.type_before_parametrizations(module)
    if module._modules and not parametrize.is_parametrized(module):
        return f"no kind of layer takes the parameters that {cls.__name__} holds itself"
    return f"{cls.__name__} is not a kind of layer that can be pruned"


def _why_not_stock(slot: Slot) -> str | None:
    """What a subclass adds would be lost, or if it keeps its forward, overridden by the layer."""
    module, cls = slot.module, type(slot.module)
    if not runs_own_forward(module):
        return "its forward has been replaced"
    if parametrize.is_parametrized(module):
        return "it has a parametrization"
    inherited = (slot.kind.stock_base(cls) or cls).__mro__
    lost = [
        name
        for base in cls.__mro__
        if base not in inherited
        for name in vars(base)
        if name == "__call__"
        or (hasattr(inherited[0], name) and not name.startswith("__"))
        or not name.startswith("_")
        if name not in _HARMLESS_OVERRIDES
    ]
    if keeps_forward := slot.kind.has_own_forward(cls):
        lost = [name for name in lost if name != "forward" and hasattr(slot.kind.layer, name)]
    if lost:
        return f"{cls.__name__} has its own {'forward' if 'forward' in lost else lost[0]}"
    taken = _why_taken(module, [*SparseWeight.keys_for(slot.name), *slot.kind.reserved], "sparse")
    return taken or (_why_not_own_forward(slot) if keeps_forward else None)


class _BuildsDense(BaseException):
    """No `except Exception` in a forward may swallow it."""


def _why_not_own_forward(slot: Slot) -> str | None:
    """Try it on the meta device, in both modes, to see whether it would build the dense weight."""
    # No result rests on this: whatever a forward does with the weight is right, or raises.
    start, (rows, _) = f"{type(slot.module).__name__} has its own forward", slot.layout.matrix_shape
    inputs, kernel = slot.layout.shape[1] * slot.layout.parts, slot.layout.shape[2:]

    def refuse(name: str) -> NoReturn:
        raise _BuildsDense

    for shape in [(2, inputs, *(64 * size for size in kernel)), (2, 8, inputs)][: 2 - bool(kernel)]:
        try:
            with torch.device("meta"), torch.no_grad():
                twin, input = _on_meta(slot.module), torch.empty(shape, dtype=slot.parameter.dtype)
                indices = [torch.empty(size, dtype=torch.int32) for size in (rows + 1, 0)]
                held = nn.Parameter(input.new_empty(0)), SparseWeight(slot.name, slot.layout)
                cls, attributes = form_with(twin, {slot.name: Holding(*held, indices)})
                become(twin, cls, attributes | {"_stock_weight": refuse})
                twin.train().forward(input), twin.eval().forward(input)
                return None
        except _BuildsDense:
            return f"{start}, which needs the dense weight"
        except Exception as error:
            failure = f"{type(error).__name__}: {error}".partition("\n")[0][:100]
    return f"{start}, which fails a trial on the meta device ({failure})"


def _on_meta(held: Any) -> Any:
    """A copy without data and hooks, so that the trial leaves no mark on the original."""
    if isinstance(held, Tensor):
        empty = torch.empty_like(held, device="meta")
        return nn.Parameter(empty, False) if isinstance(held, nn.Parameter) else empty
    if type(held) is dict:
        return {key: _on_meta(each) for key, each in held.items()}
    if not isinstance(held, nn.Module):
        return copy.copy(held) if isinstance(held, list | set | dict) else held
    twin = object.__new__(type(held))
    hooks = {key: each for key, each in vars(nn.Module()).items() if "hook" in key}
    vars(twin).update(_on_meta(vars(held) | hooks))
    vars(twin).pop("forward", None)  # accelerate's, which is bound to the original
    return twin


def _why_taken(module: nn.Module, keys: Sequence[str], form: str) -> str | None:
    taken = next((key for key in keys if hasattr(module, key)), None)
    return taken and f"it has an attribute {taken!r}, which a {form} layer needs for itself"
