"""Turn stock modules into sparse layers and back, in place.

The module and its Parameter stay the same objects; only the class and the data change. So this
works on a root module, and hooks, optimizers and every other reference stay valid.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.optim import Optimizer

from sparselayers import nn as sparse_nn
from sparselayers.core.matrix import check_values
from sparselayers.core.pattern import SparsityPattern
from sparselayers.core.positions import positions_of
from sparselayers.core.torch_compat import lasting_tensors
from sparselayers.nn.base import INDEX_KEYS, SparseLayer
from sparselayers.nn.rewire import check_can_move, move_entries
from sparselayers.nn.stock import is_conv1d
from sparselayers.pruning.convertible import SKIP_NOTE, kind_of
from sparselayers.pruning.entries import is_masked, shape_of, weight_parameter

_Model = TypeVar("_Model", bound=nn.Module)
_SPARSE_ATTRIBUTES = (
    *("_shape", "_pattern", "_backend", "_observer"),
    *("_conv1d_class", "_stock_class", "sparse_grad"),
)


def convert_in_place(
    module: nn.Module,
    pattern: SparsityPattern,
    values: Tensor,
    optimizers: Iterable[Optimizer] = (),
) -> SparseLayer:
    """Make a convertible module the sparse layer that owns this (out, in) pattern and `values`."""
    weight, kind = weight_parameter(module), kind_of(module)
    if weight is None or kind is None or isinstance(module, SparseLayer):
        raise TypeError(f"expected a stock linear or embedding layer, got {type(module).__name__}.")
    if pattern.shape != shape_of(module):
        raise ValueError(f"expected a pattern of shape {shape_of(module)}, got {pattern.shape}.")
    check_values(pattern, values)
    optimizers = list(optimizers)
    check_can_change(module, optimizers)
    is_transposed = is_conv1d(module)
    if weight.is_meta:
        with lasting_tensors():
            data = values.clone() if values.is_inference() else values.detach()
            weight = nn.Parameter(data, weight.requires_grad)
    else:
        pattern = pattern.to(weight.device)
        positions = functools.cache(lambda: positions_of(pattern))

        def gather(matrix: Tensor) -> Tensor:
            return (matrix.t() if is_transposed else matrix).take(positions().to(matrix.device))

        move_entries(weight, gather, values.detach().to(weight.device, weight.dtype), optimizers)

    _remove_weight_mask(module)
    _put_first(module, "values", weight, replacing=("weight", "weight_orig"))
    attributes = vars(module)
    attributes.update(_shape=pattern.shape, _stock_class=type(module))
    if kind == "Linear":
        attributes.update(out_features=pattern.shape[0], in_features=pattern.shape[1])
    else:
        attributes.update(sparse_grad=module.sparse)
    if is_transposed:
        attributes.update(_conv1d_class=type(module))
    layer: Any = module
    layer.__class__ = getattr(sparse_nn, f"Sparse{kind}")
    layer._install(pattern)
    return layer


def adapt_parents(model: nn.Module) -> None:
    """Do what the parents of sparse layers need, or undo it where none is left."""
    for module in model.modules():
        if not isinstance(module, nn.TransformerEncoder):
            continue
        # The encoder looks only at its first layer before it hands nested tensors to them all.
        if any(isinstance(child, SparseLayer) for child in module.modules()):
            vars(module).setdefault("_used_nested_tensor", module.use_nested_tensor)
            module.use_nested_tensor = False
        elif "_used_nested_tensor" in vars(module):
            module.use_nested_tensor = vars(module).pop("_used_nested_tensor")


def densify(model: _Model, *, optimizer: Optimizer | None = None) -> _Model:
    """Turn every sparse layer back into its stock module, in place, and return `model`.

    Optimizers that have stepped follow by themselves. Pass one that has only loaded its state.
    """
    check_is_module(model)
    optimizers = as_optimizers(optimizer)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, SparseLayer)}
    stock_classes = {name: _stock_class_of(layer) for name, layer in layers.items()}
    holders = [id(layer.values) for layer in layers.values()]
    for name, layer in layers.items():
        if stock_classes[name] is not None:
            check_can_change(layer, optimizers)
            if holders.count(id(layer.values)) > 1:
                raise ValueError(
                    f"{name!r} shares its values with another sparse layer, so it cannot change "
                    "alone. Replace each by its to_module()."
                )
    if left := [repr(name) for name in layers if stock_classes[name] is None]:
        warnings.warn(
            f"no stock module does what {', '.join(left)} does, so it stays sparse.", stacklevel=2
        )
    for name, stock_class in stock_classes.items():
        if stock_class is not None:
            _restore(layers[name], stock_class, optimizers)
    for module in model.modules():
        vars(module).pop(SKIP_NOTE, None)
    adapt_parents(model)
    return model


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model as a torch.nn.Module, got {type(model).__name__}.")


def as_optimizers(optimizer: Any) -> list[Optimizer]:
    """Read None, an optimizer or a list of them."""
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [each for each in given if each is not None]
    for each in optimizers:
        if not (hasattr(each, "param_groups") and hasattr(each, "state")):
            raise TypeError(f"expected a torch optimizer, got {type(each).__name__}.")
    return optimizers


def check_can_change(module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
    """Raise unless the module's weight can take another size."""
    if getattr(module, "_is_fsdp_managed_module", False):
        raise RuntimeError(
            "a layer that is sharded by FSDP cannot change its pattern. "
            "Prune, or load the sparse weights, before sharding."
        )
    weight = weight_parameter(module)
    if weight is not None:
        check_can_move(weight, optimizers)


def _stock_class_of(layer: SparseLayer) -> type[nn.Module] | None:
    kind = kind_of(layer)
    if kind is None or type(layer) is not getattr(sparse_nn, f"Sparse{kind}"):
        return None
    return vars(layer).get("_stock_class") or vars(layer).get("_conv1d_class") or getattr(nn, kind)


def _restore(layer: SparseLayer, stock_class: type[nn.Module], optimizers: list[Optimizer]) -> None:
    (rows, cols), weight = layer._shape, layer.values
    is_transposed = vars(layer).get("_conv1d_class") is not None
    positions = None if weight.is_meta else positions_of(layer.pattern)
    if positions is not None and is_transposed:
        positions = positions % cols * rows + positions // cols

    def scatter(values: Tensor) -> Tensor:
        matrix = values.new_zeros((cols, rows) if is_transposed else (rows, cols))
        return matrix if positions is None else matrix.put_(positions.to(values.device), values)

    move_entries(weight, scatter, None, optimizers)
    attributes = vars(layer)
    if is_transposed:
        attributes.update(nf=attributes.pop("out_features"), nx=attributes.pop("in_features"))
    if kind_of(layer) != "Linear":
        attributes.update(sparse=layer.sparse_grad, max_norm=None, scale_grad_by_freq=False)
        attributes.setdefault("norm_type", 2.0)
    for key in _SPARSE_ATTRIBUTES:
        attributes.pop(key, None)
    for key in INDEX_KEYS:
        del layer._buffers[key]
    _put_first(layer, "weight", weight, replacing=("values",))
    stock: Any = layer
    stock.__class__ = stock_class


def _put_first(
    module: nn.Module, name: str, parameter: nn.Parameter, replacing: tuple[str, ...]
) -> None:
    """A saved optimizer knows parameters only by their order, in which the weight leads."""
    others = {key: value for key, value in module._parameters.items() if key not in replacing}
    module._parameters.clear()
    module._parameters.update({name: parameter, **others})


def _remove_weight_mask(module: nn.Module) -> None:
    if not is_masked(module):
        return
    del module._buffers["weight_mask"]
    vars(module).pop("weight", None)
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == "weight":
            del module._forward_pre_hooks[key]
