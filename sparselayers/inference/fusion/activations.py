"""Recognise an activation by its values, however a model spells it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional as F

from sparselayers.inference.fusion.nodes import evaluate, is_floats, is_mutating, name_of, replace
from sparselayers.ops.backends.native.fused import Activation

# A name, or the bounds of a clamp.
Key = str | tuple[float, float]
IDENTITY = (-math.inf, math.inf)
_TANH = math.sqrt(8 / math.pi)
# Each is x × sigmoid(x × P(x²)). These are P's terms; GELU's are a minimax fit, good to 7e-7.
_GATED: dict[str, tuple[Callable[[Tensor], Tensor], tuple[float, ...]]] = {
    "gelu": (
        F.gelu,
        (1.5957459, 7.272983e-2, -1.147107e-4, -9.479634e-5, 5.624975e-6, -1.142188e-7),
    ),
    "gelu_tanh": (functools.partial(F.gelu, approximate="tanh"), (_TANH, _TANH * 0.044715)),
    "quick_gelu": (lambda x: x * torch.sigmoid(1.702 * x), (1.702,)),
    "silu": (F.silu, (1.0,)),
}
_ELEMENTWISE = {
    *("add", "sub", "mul", "truediv", "div", "neg", "pow", "square", "tanh", "sigmoid", "erf"),
    *("relu", "relu6", "hardtanh", "clamp", "clamp_min", "gelu", "silu"),
}


def activate(input: Tensor, key: Key) -> Tensor:
    return _GATED[key][0](input) if isinstance(key, str) else input.clamp(*key)


def in_c(key: Key) -> Activation:
    return Activation(gate=_GATED[key][1]) if isinstance(key, str) else Activation(*key)


def merge_activations(graph: Graph) -> None:
    """Replace each chain of operations that amounts to a known activation by `activate`."""
    sizes = torch.cat(
        [torch.arange(1, 129, device="cpu") / 16, torch.logspace(-4, 38, 43, device="cpu")]
    )
    points = torch.cat([-sizes, sizes]).double().sort().values
    # For each node, its values as a function of each node that alone decides it, earliest first.
    values: dict[Node, dict[Node, Tensor]] = {}
    for node in list(graph.nodes):
        inputs = node.all_input_nodes
        if is_mutating(node):
            values.clear()  # what they were functions of may have changed
            continue
        if name_of(node) not in _ELEMENTWISE:
            continue
        if not (inputs and is_floats(node) and all(map(is_floats, inputs))):
            continue
        known = {each: {**values.get(each, {}), each: points} for each in inputs}
        values[node] = {
            source: evaluate(node, {each: own[source] for each, own in known.items()}.__getitem__)
            for source in known[inputs[0]]
            if all(source in own for own in known.values())
        }
        for source, results in values[node].items():
            if key := _recognised(points, results):
                values[replace(node, activate, source, key)] = values.pop(node)
                break


def _recognised(points: Tensor, results: Tensor) -> Key | None:
    low, high = float(results[0]), float(results[-1])
    bounds = (low if low > points[0] else -math.inf, high if high < points[-1] else math.inf)
    keys: list[Key] = [*_GATED, bounds]
    for key in keys:
        if key != IDENTITY and torch.allclose(results, activate(points, key), 1e-7, 1e-7):
            return key
    return None
