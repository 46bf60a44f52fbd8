"""Read the graph's products and pools, whichever operation spells them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from sparselayers.inference.fusion.nodes import argument, example, is_floats, name_of, shape_of
from sparselayers.ops.backends.native.fused import Window

OURS = {f"{name}.default" for name in ("spmm", "convolve", "int8_linear", "int8_convolve")}
# A dense convolution up to this size, such as a stem, costs less than the passes that it saves.
_DENSE_WEIGHTS = 2**15


@dataclass
class Product:
    input: Node
    source: Node  # packed bytes, column indices or a dense weight
    bias: Node | None
    window: Window | None = None
    values: Node | None = None
    crow: Node | None = None
    scales: Node | None = None

    @property
    def taps(self) -> int:
        return 1 if self.window is None else math.prod(self.window.kernel)


def product_of(node: Node) -> Product | None:
    """None unless the kernels can run it, with a weight that is the same from call to call."""
    name, args = name_of(node), list[Any](node.args)
    backend, groups, settings = "auto", 1, None
    if name == "int8_linear.default":
        input, packed, scales, bias, backend = args
        product = Product(input, packed, bias, scales=scales)
    elif name == "int8_convolve.default":
        input, packed, scales, bias, backend, *settings, groups, _, _ = args
        product = Product(input, packed, bias, scales=scales)
    elif name == "spmm.default" and args[3]:
        crow, col, _, _, backend, values, input, bias = args
        product = Product(input, col, bias, values=values, crow=crow)
    elif name == "convolve.default":
        crow, col, _, *settings, groups, _, _, backend, values, input, bias = args
        product = Product(input, col, bias, values=values, crow=crow)
    elif name in ("conv1d", "conv2d") and len(args) == 7 and not isinstance(args[4], str):
        input, weight, bias, stride, padding, dilation, groups = args
        sizes = shape_of(weight)
        if not all(size.is_Integer for size in sizes) or math.prod(sizes) > _DENSE_WEIGHTS:
            return None
        settings = [[int(size) for size in sizes[2:]], stride, dilation, padding]
        product = Product(input, weight, bias, values=weight)
    else:
        return None
    if settings is not None:
        if name in OURS:
            settings[3] = settings[3][::2]  # the padding after follows from the result's size
        product.window = window_of(product.input, *settings)
        if product.window is None:
            return None
    floats = node, product.input, product.bias, product.values, product.scales
    is_fixed = all(each.op == "placeholder" for each in (product.source, product.crow) if each)
    is_plain = backend in ("auto", "native") and groups == 1 and example(product.source).dim() > 0
    return product if is_fixed and is_plain and all(is_floats(n) for n in floats if n) else None


def fix_feature_counts(graph: Graph) -> None:
    """An int8 op's arguments do not say how many features it takes, so this adds a guard."""
    for node in graph.nodes:
        if (name := name_of(node)) in ("int8_linear.default", "int8_convolve.default"):
            int(example(node.args[0]).shape[-1 if "linear" in name else 1])


def pool_window(node: Node) -> Window | None:
    kernel = argument(node, 1, "kernel_size")
    stride, padding = argument(node, 2, "stride") or kernel, argument(node, 3, "padding", 0)
    return window_of(node.args[0], kernel, stride, argument(node, 4, "dilation", 1), padding)


def window_of(input: Any, *settings: Any) -> Window | None:
    """For a batch of images or sequences: the kernel, stride, dilation and padding."""
    dims, pairs = example(input).dim() - 2, []
    for setting, neutral in zip(settings, (1, 1, 1, 0), strict=True):
        sizes = list(setting) if isinstance(setting, list | tuple) else [setting] * dims
        if dims not in (1, 2) or len(sizes) != dims or not all(type(n) is int for n in sizes):
            return None
        pairs.append((neutral, *sizes)[-2:])
    return Window(*pairs) if min(pairs[3]) >= 0 else None
