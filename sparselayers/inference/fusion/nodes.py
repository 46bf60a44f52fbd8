"""Read the nodes of a graph that dynamo traced."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from sparselayers.core.torch_compat import expression_of, is_mutating_op

IN_PLACE_OPERATORS: dict[Any, Callable[..., Any]] = {
    getattr(operator, f"i{name}"): getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "xor")
} | {operator.iand: operator.and_, operator.ior: operator.or_}
RESHAPES = {
    "view",
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "contiguous",
    "clone",
}
PERMUTATIONS = {"transpose", "permute", "movedim", "swapaxes", "t"}
SPLITS = {"chunk", "split", "unbind"}


def name_of(node: object) -> str:
    """The name of a tensor's method, an operator or a function of torch's, and otherwise empty."""
    if not isinstance(node, Node) or not node.op.startswith("call"):
        return ""
    if isinstance(node.target, str):
        return node.target if node.op == "call_method" else ""
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    is_known = package in ("torch", "_operator", "sparselayers")
    return getattr(node.target, "__name__", "") if is_known else ""


def example(value: Any) -> Any:
    """What tracing found a node to give, with symbolic sizes. Anything else is itself."""
    return value.meta.get("example_value") if isinstance(value, Node) else value


def argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def shape_of(node: Node) -> tuple[sympy.Expr, ...]:
    return tuple(sympy.sympify(expression_of(size)) for size in example(node).shape)


def is_floats(node: object) -> bool:
    """Whether it is what the kernels work on: a plain float32 tensor on the CPU."""
    tensor = example(node)
    return (
        isinstance(tensor, Tensor)
        and type(tensor).__name__ == "FakeTensor"
        and (tensor.dtype, tensor.layout) == (torch.float32, torch.strided)
        and tensor.device.type == "cpu"
        and not tensor.is_neg()
    )


def is_number(value: object) -> bool:
    return isinstance(value, int | float)


def is_mutating(node: Node) -> bool:
    """Whether it writes to an argument, or has some other effect than a result."""
    if not node.op.startswith("call") or node.target in (operator.and_, operator.or_):
        return False
    name = name_of(node)
    return (
        example(node) is None
        or (not name and node.target is not getattr)
        or (name.endswith("_") and isinstance(example(node), Tensor))
        or (node.target in IN_PLACE_OPERATORS and isinstance(example(node.args[0]), Tensor))
        or name == "setitem"
        or bool(node.kwargs.get("inplace"))
        or node.kwargs.get("out") is not None
        or is_mutating_op(node.target)
    )


def is_written_between(first: Node, last: Node) -> bool:
    while first is not last and not is_mutating(first):
        first = first.next
    return first is not last


def evaluate(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Run the node's operation on other arguments."""
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def replace(node: Node, function: Callable[..., Any], *args: Any) -> Node:
    """Put a call with the same result in the node's place."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(function, args)
    new.meta["example_value"] = example(node)
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
    return new
