"""Find a graph's regions, and put a native call in the place of each."""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from sparselayers.inference.fusion.call import FusedCall, inputs_of
from sparselayers.inference.fusion.lowering import VIEWS, lower
from sparselayers.inference.fusion.nodes import example, is_mutating, name_of, replace, shape_of
from sparselayers.inference.fusion.products import OURS, fix_feature_counts, product_of
from sparselayers.inference.fusion.region import Boundary, Region
from sparselayers.inference.fusion.simplify import remove_unused, simplify
from sparselayers.inference.fusion.sizes import Symbols
from sparselayers.ops.backends.native.library import why_missing

# These change the sizes of an earlier node's example, and so what it seems to have given.
_IN_PLACE_VIEWS = {f"{name}_" for name in (*VIEWS, "resize", "resize_as", "as_strided", "set")}


@dataclass
class Fusion:
    """How many native calls a graph makes, and the operations in them and outside, by name."""

    calls: int
    fused: Counter[str]
    left: Counter[str]

    def __str__(self) -> str:
        fused, left = (
            ", ".join(f"{count} {name}" for name, count in each.most_common()) or "nothing"
            for each in (self.fused, self.left)
        )
        return f"Native calls: {self.calls}\nFused: {fused}\nLeft as it was: {left}"


def fuse(module: GraphModule) -> Fusion:
    """Rewrite the graph in place, unless it needs gradients or has no product of ours."""
    graph, fusion = module.graph, Fusion(0, Counter(), Counter())
    names = {name_of(node) for node in graph.nodes}
    needs_gradients = any(node.op != "placeholder" and _is_tracked(node) for node in graph.nodes)
    if names & OURS and not (needs_gradients or names & _IN_PLACE_VIEWS or why_missing()):
        fix_feature_counts(graph)
        symbols, region = Symbols(graph), None
        simplify(graph, symbols)
        for node in list(graph.nodes):
            grown = lower(region, node, symbols)
            if region and not grown and _ends(region, node):
                _emit(region, node, symbols, fusion)
                region, grown = None, lower(None, node, symbols)
            region = grown or region
        remove_unused(graph)
        module.recompile()
    fusion.left = _counted(list(graph.nodes))
    return fusion


def _is_tracked(node: Node) -> bool:
    return isinstance(example(node), Tensor) and example(node).grad_fn is not None


def _ends(region: Region, node: Node) -> bool:
    """The call stands after its last node, so nothing before may need it or change its inputs."""
    reads = not region.views.keys().isdisjoint(node.all_input_nodes)
    return reads or is_mutating(node) or node.op == "output" or product_of(node) is not None


def _emit(region: Region, before: Node, symbols: Symbols, fusion: Fusion) -> None:
    if OURS.isdisjoint(map(name_of, region.views)):
        return
    graph, needed = before.graph, set[Node]()
    for node in reversed(region.views):
        outside = (
            u not in region.views or (u in needed and name_of(u) in VIEWS) for u in node.users
        )
        if any(outside):
            needed.add(node)
    results = [node for node in region.views if node in needed and name_of(node) not in VIEWS]
    for node in results:
        view = region.views[node]
        region.store(Boundary(node, shape_of(node), view.layout, is_result=True), view)
    fusion.calls += 1
    fusion.fused += _counted(list(region.views))
    inputs = inputs_of(region, symbols)
    with graph.inserting_before(before):
        call = graph.call_function(_caller(FusedCall(region, symbols, inputs)), tuple(inputs))
    for node in region.views:
        if node in needed:
            before.prepend(node)
    for number, node in enumerate(results):
        replace(node, operator.getitem, call, number)
    for node in reversed(region.views):
        if node not in needed:
            graph.erase_node(node)


def _caller(call: FusedCall) -> Any:
    def fused_call(*args: Any) -> list[Tensor]:
        return call(*args)

    return fused_call


def _counted(nodes: list[Node]) -> Counter[str]:
    tensors = (node for node in nodes if isinstance(example(node), Tensor))
    names = (name_of(node).removesuffix(".default") for node in tensors)
    return Counter(name for name in names if name and name not in VIEWS)
