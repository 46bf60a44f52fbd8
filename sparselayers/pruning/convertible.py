"""Which modules can become sparse layers, by rules that know nothing of any architecture."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparselayers.core.validation import VALUE_DTYPES
from sparselayers.nn.base import SparseLayer
from sparselayers.nn.embedding import SparseEmbedding, SparseEmbeddingBag, why_unsupported
from sparselayers.nn.linear import SparseLinear
from sparselayers.nn.stock import is_conv1d, is_conv1d_class
from sparselayers.pruning.entries import weight_parameter

# The attribute in which a skipped module keeps the reason, for sl.summary.
SKIP_NOTE = "_why_not_sparse"
_KINDS: dict[str, tuple[type[nn.Module], ...]] = {
    "Linear": (nn.Linear, SparseLinear),
    "Embedding": (nn.Embedding, SparseEmbedding),
    "EmbeddingBag": (nn.EmbeddingBag, SparseEmbeddingBag),
}
# A sparse layer needs these names for itself.
_RESERVED = ("values", "crow_indices", "col_indices", "pattern", "nnz", "sparsity")
_HARMLESS_OVERRIDES = ("reset_parameters", "extra_repr")


def kind_of(module: nn.Module) -> str | None:
    """The name that a rule's `types` has for this module, if it has one."""
    if is_conv1d(module):
        return "Linear"
    return next((kind for kind, classes in _KINDS.items() if isinstance(module, classes)), None)


def weight_names(module: nn.Module) -> list[str]:
    """The module's own parameters that one could wish to prune."""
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


def obstacle(module: nn.Module, ties: Mapping[nn.Module, str]) -> str | None:
    if kind_of(module) is None:
        return _why_unsupported(module)
    weight = weight_parameter(module)
    if weight is None:
        return "its weight is computed by a parametrization or a hook"
    if module in ties:
        return f"its weight is tied to {ties[module]}"
    if isinstance(module, SparseLayer):
        return None
    if nn.parameter.is_lazy(weight):
        return "it is a lazy module that has not run yet"
    if type(weight) is not nn.Parameter:
        return f"its weight is a {type(weight).__name__}, not a plain Parameter"
    if weight.dtype not in VALUE_DTYPES:
        return f"its weight is {weight.dtype}, which sparse layers do not take"
    if weight.is_sparse or weight.dim() != 2:
        return "its weight is not a dense matrix"
    return _why_not_stock(module) or _unsupported_option(module)


def find_ties(model: nn.Module) -> dict[nn.Module, str]:
    """For each module whose weight shares memory with another tensor, that tensor's name."""
    holders: dict[object, list[tuple[nn.Module, str, Tensor]]] = defaultdict(list)
    for prefix, module in model.named_modules():
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                name = f"{prefix}.{key}".lstrip(".")
                holders[_memory_of(tensor)].append((module, name, tensor))
    ties: dict[nn.Module, str] = {}
    for group in holders.values():
        for module, name, tensor in group:
            weight = weight_parameter(module)
            if weight is not None and tensor is weight:
                for _, other_name, other in group:
                    if other_name != name and _overlap(tensor, other):
                        ties.setdefault(module, other_name)
    return ties


def _memory_of(tensor: Tensor) -> object:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and str(tensor.layout) == "torch.strided"
    if is_plain and not tensor.is_meta and tensor.numel():
        return tensor.device, tensor.untyped_storage().data_ptr()
    return id(tensor)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Sharing a storage is not enough: a checkpoint may lay all weights out in one."""

    def end(tensor: Tensor) -> int:
        sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
        last = sum((size - 1) * stride for size, stride in sizes_and_strides)
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return first is second or (first.data_ptr() < end(second) and second.data_ptr() < end(first))


def _why_unsupported(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled by TorchScript"
    if isinstance(module, nn.MultiheadAttention):
        return f"MultiheadAttention has no layer for {', '.join(weight_names(module))}"
    kind = parametrize.type_before_parametrizations(module).__name__
    return f"{kind} is not a kind of layer that can be pruned"


def _why_not_stock(module: nn.Module) -> str | None:
    """Conversion replaces the class, so whatever a subclass adds would be lost."""
    if "forward" in vars(module):
        return "its forward has been replaced, as by accelerate's offloading"
    if parametrize.is_parametrized(module):
        return "it has a parametrization"
    classes = type(module).__mro__
    stock = next(
        base
        for base in classes
        if base in (nn.Linear, nn.Embedding, nn.EmbeddingBag) or is_conv1d_class(base)
    )
    added = [
        name
        for base in classes
        if base not in stock.__mro__
        for name in vars(base)
        if name == "__call__"
        or (hasattr(nn.Module, name) and not name.startswith("__"))
        or not name.startswith("_")
    ]
    if lost := [name for name in added if name not in _HARMLESS_OVERRIDES]:
        return f"{type(module).__name__} has its own {'forward' if 'forward' in lost else lost[0]}"
    if taken := [name for name in _RESERVED if hasattr(module, name)]:
        return f"it has an attribute {taken[0]!r}, which a sparse layer needs for itself"
    return None


def _unsupported_option(module: nn.Module) -> str | None:
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return None
    mode = module.mode if isinstance(module, nn.EmbeddingBag) else "sum"
    return why_unsupported(module.max_norm, module.scale_grad_by_freq, mode)
