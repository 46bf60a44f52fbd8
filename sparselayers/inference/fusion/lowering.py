"""Express a node as steps of a region. Each rule gives None, and adds nothing, if it cannot."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from sparselayers.inference.fusion.layouts import (
    Layout,
    feature_count,
    feature_dim,
    layout_of,
    narrowed,
    reshaped,
)
from sparselayers.inference.fusion.nodes import (
    PERMUTATIONS,
    RESHAPES,
    SPLITS,
    argument,
    evaluate,
    example,
    is_floats,
    is_mutating,
    is_number,
    is_written_between,
    name_of,
    shape_of,
)
from sparselayers.inference.fusion.products import Product, pool_window, product_of
from sparselayers.inference.fusion.region import Boundary, Region, Space, View
from sparselayers.inference.fusion.sizes import Symbols, are_equal
from sparselayers.ops.backends.native.fused import MAX_MASKS, Kind, TermKind

# These only say how a result is read, so they stay in the graph for any reader outside the region.
VIEWS = {*RESHAPES, *PERMUTATIONS, *SPLITS, "getitem"}
# Fewer positions leave most of a vector idle, and the layers have better kernels for them.
_FEWEST_POSITIONS = 4
_ONE = sympy.Integer(1)


def lower(region: Region | None, node: Node, symbols: Symbols) -> Region | None:
    """The region with the node in it, which a product may begin."""
    view = None
    if (product := product_of(node)) is not None:
        if not symbols.cover((*shape_of(node), *shape_of(product.input))):
            return None
        region = region or Region(shape_of(_unflattened(product.input, node))[0])
        view = _product(region, node, product)
    elif region is None or region.views.keys().isdisjoint(node.all_input_nodes):
        return None
    elif name_of(node) in _RULES and not is_mutating(node):
        is_plain = is_floats(node) or name_of(node) in SPLITS
        view = _RULES[name_of(node)](region, node) if is_plain else None
    if view is None:
        return None
    region.views[node] = replace(view, is_shared=view.is_shared or len(node.users) > 1)
    return region


def _input(region: Region, node: Node) -> View | None:
    """The first argument, if it alone comes from the region."""
    fused = [each for each in node.all_input_nodes if each in region.views]
    return region.views[fused[0]] if fused == list(node.args[:1]) else None


def _unflattened(input: Node, product: Node) -> Node:
    """A float layer flattens its input, which would hide the sequences from attention."""
    if name_of(input) not in RESHAPES or input.next is not product:
        return input
    source = input.all_input_nodes[0]
    is_batch = is_floats(source) and example(source).dim() in (3, 4)
    return source if is_batch and shape_of(source)[-1] == shape_of(input)[-1] else input


def _images(shape: tuple[sympy.Expr, ...]) -> tuple[Space, Layout]:
    """Those of a tensor that is (samples, channels, *size)."""
    ranks = (0, 3, *range(5 - len(shape), 3))
    return (_ONE, _ONE, *shape[2:])[-2:], layout_of(shape, ranks)


def _loaded_input(region: Region, node: Node, product: Product) -> View | None:
    source = product.input if product.window else _unflattened(product.input, node)
    shape = shape_of(source)
    if not 2 <= len(shape) <= 4 or not are_equal(shape[0], region.samples):
        return None
    space, layout = _images(shape if product.window else (shape[0], shape[-1], *shape[1:-1]))
    if product.window is None:
        layout = (layout[0], *layout[2:], layout[1])
    positions, flat = shape[0] * math.prod(space), reshaped(layout, shape_of(product.input))
    if flat is None or (positions.is_Integer and positions < _FEWEST_POSITIONS):
        return None
    return replace(region.load(Boundary(source, shape, layout), space), layout=flat)


def _product(region: Region, node: Node, product: Product) -> View | None:
    dim, shape = 1 if product.window else -1, shape_of(node)
    rows, channels = shape[dim], shape_of(product.input)[dim]
    if not all(size.is_Integer and size > 0 for size in (rows, channels)):
        return None
    if any(each in region.views for each in (product.bias, product.values, product.scales)):
        return None
    input = region.views.get(product.input) or _loaded_input(region, node, product)
    if input is None:
        return None
    fields: dict[str, Any] = {"input": input.operand}
    if product.window is not None:
        if not _is_images(region, input):
            return None
        (space, layout), window = _images(shape), product.window
        # A plain 1×1 convolution reads its input in place.
        if (*window.kernel, *window.stride) != (1, 1, 1, 1) or space != region.space_of(input):
            fields["window"] = window
    elif input.layout[-1:] == layout_of([feature_count(input.layout)], [3]):
        space, layout = region.space_of(input), input.layout[:-1] + layout_of([rows], [3])
    else:
        return None
    view = region.add_step(
        Kind.PRODUCT, space, layout, vector=region.vector(product.values), **fields
    )
    region.products.append((product, (int(rows), int(channels), product.taps)))
    return _scaled(region, view, product.scales, product.bias)


def _is_images(region: Region, view: View) -> bool:
    height, width = region.space_of(view)
    size = (width,) if len(view.layout) == 3 and height == 1 else (height, width)
    return view.layout == _images((region.samples, feature_count(view.layout), *size))[1]


def _scaled(region: Region, view: View, scales: Node | None, shifts: Node | None) -> View:
    for kind, vector in ((TermKind.MULTIPLY, scales), (TermKind.ADD, shifts)):
        view = view if vector is None else region.with_term(view, kind, vector)
    return view


def _max_pool(region: Region, node: Node) -> View | None:
    input, window = _input(region, node), pool_window(node)
    if input is None or window is None or len(input.layout) != 4 or not _is_images(region, input):
        return None
    space, layout = _images(shape_of(node))
    return region.add_step(Kind.MAX_POOL, space, layout, input=input.operand, window=window)


def _batch_norm(region: Region, node: Node) -> View | None:
    names = ("running_mean", "running_var", "weight", "bias", "training")
    mean, variance, *affine, training = (argument(node, i, n) for i, n in enumerate(names, 1))
    view, epsilon = _input(region, node), argument(node, 7, "eps", 1e-5)
    if node.target is not torch.nn.functional.batch_norm or training or not is_number(epsilon):
        return None
    if view is None or feature_dim(view.layout) != 1 or not _are_floats(mean, variance, *affine):
        return None
    view = region.with_term(view, TermKind.SUBTRACT, mean)
    return _scaled(
        region, region.with_term(view, TermKind.DIVIDE_BY_ROOT, variance, epsilon), *affine
    )


def _norm(region: Region, node: Node) -> View | None:
    view, centres = _input(region, node), name_of(node) == "layer_norm"
    affine = argument(node, 2, "weight"), argument(node, 3, "bias") if centres else None
    epsilon = argument(node, 4, "eps", 1e-5) if centres else argument(node, 3, "eps")
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    if view is None or feature_dim(view.layout) != len(view.layout) - 1 or not is_number(epsilon):
        return None
    if len(example(argument(node, 1, "normalized_shape"))) != 1 or not _are_floats(*affine):
        return None
    kind, space = Kind.LAYER_NORM if centres else Kind.RMS_NORM, region.space_of(view)
    view = region.add_step(kind, space, view.layout, input=view.operand, constant=epsilon)
    return _scaled(region, view, *affine)


def _are_floats(*nodes: Node | None) -> bool:
    return all(node is None or is_floats(node) for node in nodes)


def _activation(region: Region, node: Node) -> View | None:
    return region.with_activation(region.views[node.all_input_nodes[0]], argument(node, 1, "key"))


def _arithmetic(region: Region, node: Node) -> View | None:
    """With a number, a value for each feature, or a tensor of the same shape."""
    name, shape = name_of(node), shape_of(node)
    operands: list[Any] = list(node.args)
    if name in ("add", "mul"):
        operands.sort(key=lambda each: each not in region.views)
    if node.kwargs or len(operands) != 2 or operands[0] not in region.views:
        return None
    view, other = region.views[operands[0]], operands[1]
    kind = {"add": TermKind.ADD, "sub": TermKind.SUBTRACT}.get(name, TermKind.MULTIPLY)
    if shape_of(operands[0]) != shape:
        return None
    if is_number(other) and (name != "truediv" or other):
        return region.with_term(view, kind, None, 1 / other if name == "truediv" else other)
    if name not in ("add", "mul") or not is_floats(other):
        return None
    space, dim = region.space_of(view), feature_dim(view.layout)
    if other in region.views:
        fused = region.views[other]
        is_alike = fused.layout == view.layout and region.space_of(fused) == space
        return region.with_other(view, fused, name == "mul") if is_alike else None
    sizes = (1,) * (len(shape) - len(shape_of(other))) + shape_of(other)
    if dim is not None and sizes[dim] == shape[dim] == math.prod(sizes):
        return region.with_term(view, kind, other)
    return region.with_other(
        view, region.load(Boundary(other, shape, view.layout), space), name == "mul"
    )


def _attention(region: Region, node: Node) -> View | None:
    views = [region.views.get(each) for each in node.args[:3]]  # type: ignore[arg-type]
    if name_of(node) == "attention":
        masks, scale = argument(node, 3, "masks"), argument(node, 4, "scale")
    elif argument(node, 4, "dropout_p") or argument(node, 5, "is_causal"):
        return None
    else:
        masks, scale = [argument(node, 3, "attn_mask")], node.kwargs.get("scale")
    if len(views) != 3 or len(shape := shape_of(node)) != 4 or not shape[1].is_Integer:
        return None
    query, key, value = (
        view if view and _is_heads(region, view, shape[1]) else None for view in views
    )
    if not (query and key and value) or region.space_of(key) != region.space_of(value):
        return None
    scale = (int(shape[1]) / feature_count(query.layout)) ** 0.5 if scale is None else scale
    masks = [term for mask in masks if mask is not None for term in _mask_terms(mask, node)]
    if len(masks) > MAX_MASKS or not is_number(scale) or region.views.keys() & masks:
        return None
    scores = (*shape[:3], math.prod(region.space_of(key)))
    return region.add_step(
        Kind.ATTENTION,
        region.space_of(query),
        _heads(region, region.space_of(query), shape[1], feature_count(value.layout)),
        input=query.operand,
        keys=key.operand,
        values=value.operand,
        constant=scale,
        heads=int(shape[1]),
        mask_count=len(masks),
        masks=tuple(region.tensor(Boundary(mask, scores, None)) for mask in masks),
    )


def _heads(region: Region, space: Space, heads: sympy.Expr, features: int) -> Any:
    """The layout (samples, heads, positions, features of a head), or None."""
    tokens = layout_of((region.samples, *space, features), range(4))
    split = reshaped(tokens, (region.samples, math.prod(space), heads, features // heads))
    return split and (split[0], split[2], split[1], split[3])


def _is_heads(region: Region, view: View, heads: sympy.Expr) -> bool:
    layout = _heads(region, region.space_of(view), heads, feature_count(view.layout))
    return bool(view.layout == layout)


def _mask_terms(mask: Node, reader: Node) -> list[Node]:
    """Smaller masks with the same effect, so that padding needs no matrix of queries by keys."""
    count = {"and_": 2, "expand": 1, "contiguous": 1}.get(name_of(mask), 0)
    parts: Any = mask.args[:count]
    are_tensors = all(isinstance(example(part), torch.Tensor) for part in parts)
    if not (parts and are_tensors) or is_written_between(mask, reader):
        return [mask]
    terms = [term for part in parts for term in _mask_terms(part, reader)]
    return terms if len(terms) <= MAX_MASKS - 1 else [mask]


def _reshape(region: Region, node: Node) -> View | None:
    view = _input(region, node)
    layout = view and reshaped(view.layout, shape_of(node))
    return replace(view, layout=layout) if view and layout else None


def _permute(region: Region, node: Node) -> View | None:
    if (view := _input(region, node)) is None or len(node.all_input_nodes) > 1:
        return None
    probe = torch.empty(tuple(range(2, len(view.layout) + 2)), device="meta")
    order = evaluate(node, lambda _: probe).shape
    return replace(view, layout=tuple(view.layout[size - 2] for size in order))


def _split(region: Region, node: Node) -> View | None:
    """Its pieces are taken by `getitem`."""
    view = _input(region, node)
    fits = view and narrowed(view.layout, _split_dim(node), 1)
    return view if fits and all(_is_index(user) for user in node.users) else None


def _split_dim(node: Node) -> int:
    return int(argument(node, 1 if name_of(node) == "unbind" else 2, "dim", 0))


def _is_index(node: Node) -> bool:
    return name_of(node) == "getitem" and type(node.args[1]) is int


def _piece(region: Region, node: Node) -> View | None:
    if (view := _input(region, node)) is None or not _is_index(node):
        return None
    source, index = node.all_input_nodes[0], argument(node, 1, "index")
    is_split = name_of(source) in SPLITS
    dim = _split_dim(source) if is_split else 0
    if not (is_split or narrowed(view.layout, dim, 1)):
        return None
    drops_dim = example(node).dim() < len(view.layout)
    sizes = [1 if drops_dim else int(piece.shape[dim]) for piece in example(source)]
    found = narrowed(view.layout, dim, sizes[index])
    layout = found and sizes[index] and reshaped(found[0], shape_of(node))
    if not (found and layout):
        return None
    return View(view.step, layout, view.first + sum(sizes[:index]) * found[1], True)


_RULES: dict[str, Callable[[Region, Node], View | None]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(PERMUTATIONS, _permute),
    **dict.fromkeys(SPLITS, _split),
    **dict.fromkeys(("add", "sub", "mul", "truediv"), _arithmetic),
    **dict.fromkeys(("layer_norm", "rms_norm"), _norm),
    **dict.fromkeys(("attention", "scaled_dot_product_attention"), _attention),
    "getitem": _piece,
    "activate": _activation,
    "batch_norm": _batch_norm,
    "max_pool2d": _max_pool,
}
