"""Rewrite a graph into fewer, larger operations with the same results."""

from __future__ import annotations

import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.nn import functional as F

from sparselayers.inference.fusion.activations import activate, merge_activations
from sparselayers.inference.fusion.nodes import (
    IN_PLACE_OPERATORS,
    PERMUTATIONS,
    RESHAPES,
    SPLITS,
    argument,
    example,
    is_floats,
    is_mutating,
    is_number,
    is_written_between,
    name_of,
    replace,
    shape_of,
)
from sparselayers.inference.fusion.sizes import Symbols

_PURE = {
    *RESHAPES,
    *PERMUTATIONS,
    *SPLITS,
    *("expand", "size", "item", "sizes_at", "sym_sum", "matmul", "softmax", "mean", "rsqrt"),
    *("add", "mul", "div", "pow", "square", "tanh", "sigmoid", "erf", activate.__name__),
}
_OUT_OF_PLACE: dict[str, Any] = {"add_": operator.add, "mul_": operator.mul, "relu_": torch.relu}


def attention(
    query: Tensor, key: Tensor, value: Tensor, masks: Sequence[Tensor], scale: float
) -> Tensor:
    mask = functools.reduce(operator.add, masks) if masks else None
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale).contiguous()


def simplify(graph: Graph, symbols: Symbols) -> None:
    for node in list(graph.nodes):
        _name_inplace(node)
        _fold_numbers(node, symbols)
    remove_unused(graph)
    _remove_aliases(graph)
    merge_activations(graph)
    remove_unused(graph)
    for node in list(graph.nodes):
        if name_of(node) == "softmax":
            _merge_attention(node)
        elif name_of(node) == "rsqrt":
            _merge_rms_norm(node)
    remove_unused(graph)


def remove_unused(graph: Graph) -> None:
    """torch's own pass would also remove a method that works in place."""
    for node in reversed(graph.nodes):
        is_operator = getattr(node.target, "__module__", None) == "_operator"
        if (is_operator or name_of(node) in _PURE) and not (node.users or is_mutating(node)):
            graph.erase_node(node)


def _name_inplace(node: Node) -> None:
    """Modules such as ReLU6 pass `inplace` by position."""
    names = (
        list(inspect.signature(node.target).parameters) if inspect.isfunction(node.target) else []
    )
    if names[-1:] == ["inplace"] and len(node.args) == len(names):
        node.args, node.kwargs = node.args[:-1], {"inplace": node.args[-1]}


def _fold_numbers(node: Node, symbols: Symbols) -> None:
    """A float setting becomes a guarded constant, and a size no longer needs its tensor."""
    value, name = example(node), name_of(node)
    if name == "item" and isinstance(value, torch.SymFloat) and value.node.has_hint():
        for user in list(node.users):
            both = user.args, user.kwargs
            user.args, user.kwargs = map_arg(both, lambda n: float(value) if n is node else n)
    elif name == "size" and is_floats(source := node.args[0]):
        assert isinstance(source, Node)
        if source.op != "placeholder" and symbols.cover(shape := shape_of(source)):
            dim = argument(node, 1, "dim")
            replace(node, symbols.function(shape, dim), *symbols.nodes)


def _remove_aliases(graph: Graph) -> None:
    """Drop what returns its input, and stop writing in place where nobody could tell."""
    sharing: dict[object, list[Node]] = defaultdict(list)
    for node in list(graph.nodes):
        if not is_floats(node):
            continue
        source, name = node.args[0] if node.args else None, name_of(node)
        is_idle = name == "dropout" and not argument(node, 2, "training", True)
        is_cast = name in ("to", "float", "type_as") and example(node) is example(source)
        if isinstance(source, Node) and (is_idle or is_cast):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
            continue
        aliases = sharing[example(node).untyped_storage()]
        if isinstance(source, Node) and source in aliases and is_mutating(node):
            _write_elsewhere(node, source, aliases)
        aliases.append(node)


def _write_elsewhere(node: Node, source: Node, aliases: list[Node]) -> None:
    function = IN_PLACE_OPERATORS.get(node.target) or _OUT_OF_PLACE.get(name_of(node))
    if function is None and not node.kwargs.get("inplace"):
        return
    tensors = (each for each in node.all_input_nodes if isinstance(example(each), Tensor))
    is_read_later = any(user > node for each in aliases if each != source for user in each.users)
    if is_read_later or any(each.op in ("placeholder", "get_attr") for each in aliases):
        return
    if not all(map(is_floats, tensors)) or (function and node.kwargs):
        return
    source.replace_all_uses_with(node, lambda user: user > node)
    if function is None:
        node.update_kwarg("inplace", False)
    else:
        node.op, node.target = "call_function", function


def _step(node: Any, *names: str) -> bool:
    """Whether it is one of these operations, with plain arguments and a single user."""
    return name_of(node) in names and len(node.users) == 1 and is_floats(node)


def _merge_attention(softmax: Node) -> None:
    """softmax(query @ key.T * scale + masks) @ value"""
    if not _step(softmax, "softmax") or argument(softmax, 1, "dim") not in (-1, 3):
        return
    (last,), masks, scale = softmax.users, list[Node](), 1.0
    scores: Any = softmax.args[0]
    while _step(scores, "add") and not scores.kwargs and all(map(is_floats, scores.args)):
        scores, mask = scores.args
        masks.insert(0, mask)
    while _step(scores, "mul", "truediv") and len(scores.args) == 2 and is_number(scores.args[1]):
        scale *= scores.args[1] if name_of(scores) == "mul" else 1 / scores.args[1]
        scores = scores.args[0]
    if not (_step(scores, "matmul") and name_of(last) == "matmul" and last.args[0] is softmax):
        return
    operands = *scores.args, last.args[-1]
    if len(operands) != 3 or any(example(each).dim() != 4 for each in operands):
        return
    # They are read later than they were, so nothing may write in between.
    if shape_of(scores) != shape_of(softmax) or is_written_between(scores, last):
        return
    with last.graph.inserting_before(last):
        key = last.graph.call_method("transpose", (operands[1], 2, 3))
    key.meta["example_value"] = example(operands[1]).transpose(2, 3)
    replace(last, attention, operands[0], key, operands[2], masks, scale)


def _merge_rms_norm(root: Node) -> None:
    """x * rsqrt(mean(x ** 2, -1) + epsilon)"""
    total: Any = root.args[0]
    if not (_step(root, "rsqrt") and _step(total, "add") and not total.kwargs):
        return
    (last,), (mean, epsilon) = root.users, total.args
    if not (_step(mean, "mean") and is_number(epsilon) and _step(mean.args[0], "pow")):
        return
    (x, power), axis = mean.args[0].args, (argument(mean, 1, "dim"), argument(mean, 2, "keepdim"))
    if name_of(last) == "mul" and {*last.args} == {x, root} and (power, axis) == (2, (-1, True)):
        features = shape_of(x)[-1]
        if is_floats(x) and features.is_Integer and not is_written_between(mean.args[0], last):
            replace(last, F.rms_norm, x, (int(features),), None, epsilon)
