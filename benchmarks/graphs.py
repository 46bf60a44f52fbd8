"""Time attention, graph layers and sparse inputs beside plain torch, forward and backward.

python -m benchmarks.graphs [attention] [gat] [max] [decoder] [tfidf]

Each pair must first agree in its result and its gradients. The patterns of attention and of the
graph are built once. The decoder's is built at each step, and that of the TF-IDF rows is either
kept, as from one epoch to the next, or new.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import sparselayers as sl
from benchmarks.cases import run_cases
from benchmarks.timing import interleaved
from sparselayers import functional as SF

NODES, EDGES = 20_000, 200_000


def compare(
    title: str, own: Callable[[], Tensor], rival: Callable[[], Tensor], *leaves: Tensor, rounds: int
) -> dict[str, Callable[[], Any]]:
    """Check and time the two, and give their training steps."""
    for leaf in leaves:
        leaf.requires_grad_()
    upstream = torch.randn_like(own())

    def step(forward: Callable[[], Tensor]) -> Sequence[Tensor]:
        result = forward()
        return result, *torch.autograd.grad(result, leaves, upstream)

    for found, expected in zip(step(own), step(rival), strict=True):
        found, expected = found.detach().to_dense(), expected.detach().to_dense()
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    steps = {"own": lambda: step(own), "rival": lambda: step(rival)}
    own_ms, rival_ms = (1e3 * seconds for seconds in interleaved(steps, rounds, 1).values())
    print(f"{title:<46}{own_ms:7.2f} ms against {rival_ms:6.2f}: {rival_ms / own_ms:5.2f}x")
    return steps


def peak_bytes(step: Callable[[], Any]) -> int:
    """Of the tensors that it allocates."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [each for each in profile.profiler.kineto_results.events() if each.nbytes()]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def time_attention() -> None:
    for radius in (64, 256):
        time_window(radius)


def time_window(radius: int) -> None:
    q, k, v = torch.randn(3, 1, 4, 4096, 64)
    pattern, token = sl.SparsityPattern.window(4096, radius, 8), torch.arange(4096)
    mask = ((token[:, None] - token).abs() <= radius) | (token < 8) | (token[:, None] < 8)
    added = torch.zeros(4096, 4096).masked_fill(~mask, -torch.inf)  # or SDPA makes it at each call
    steps = compare(
        f"attention, window ±{radius}, against SDPA",
        lambda: SF.attention(q, k, v, pattern),
        lambda: F.scaled_dot_product_attention(q, k, v, added),
        *(q, k, v),
        rounds=3,
    )
    own, rival = (peak_bytes(step) / 1e6 for step in steps.values())
    held = (pattern.crow_indices.nbytes + pattern.col_indices.nbytes) / 1e6
    print(f"    peak {own:.0f} MB and a pattern of {held:.0f}, ", end="")
    print(f"against {rival:.0f} MB and a mask of {added.nbytes / 1e6:.0f}")


def zipf(size: int, count: int, exponent: float) -> Tensor:
    """`count` draws, with the frequent numbers anywhere in the range."""
    weights = torch.arange(1.0, size + 1) ** -exponent
    return torch.randperm(size)[torch.multinomial(weights, count, replacement=True)]


def skewed_graph() -> sl.SparsityPattern:
    positions = (zipf(NODES, 2 * EDGES, 0.7) * NODES + zipf(NODES, 2 * EDGES, 0.7)).unique()
    positions = positions[torch.randperm(len(positions))[:EDGES]]
    return sl.SparsityPattern.from_edges(positions // NODES, positions % NODES, (NODES, NODES))


def time_gat() -> None:
    graph = skewed_graph()
    rows, cols = graph.row_indices, graph.col_indices.long()
    x, of_target, of_source = torch.randn(NODES, 8, 8), *torch.randn(2, NODES, 8)

    def own() -> Tensor:
        scores = of_target.T.contiguous().index_select(1, rows)
        scores = scores + of_source.T.contiguous().index_select(1, cols)
        weights = SF.softmax(sl.SparseMatrix(graph, F.leaky_relu(scores, 0.2)))
        return (weights @ x.transpose(0, 1)).transpose(0, 1)

    def scatter() -> Tensor:
        scores = of_target.index_select(0, rows) + of_source.index_select(0, cols)
        scores, zeros = F.leaky_relu(scores, 0.2), torch.zeros(NODES, 8)
        index = rows[:, None].expand(-1, 8)
        largest = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
        powers = (scores - largest.index_select(0, rows)).exp()
        weights = powers / zeros.index_add(0, rows, powers).index_select(0, rows)
        return torch.zeros_like(x).index_add(0, rows, weights[..., None] * x.index_select(0, cols))

    compare("GAT, 8 heads of 8, against scatter", own, scatter, x, of_target, of_source, rounds=7)


def time_max() -> None:
    matrix, x = sl.SparseMatrix(skewed_graph(), torch.ones(EDGES)), torch.randn(NODES, 64)
    csr = matrix.to_torch()
    own, rival = lambda: SF.mm(matrix, x, reduce="max"), lambda: torch.sparse.mm(csr, x, "amax")
    compare("max aggregation, against torch.sparse.mm", own, rival, x, rounds=7)


def time_decoder() -> None:
    (values, indices), weight = torch.randn(256, 16_384).topk(32), torch.randn(16_384, 768)
    compare(
        "top-32 decoder, against embedding_bag",
        lambda: sl.SparseMatrix.from_topk(values, indices, 16_384) @ weight,
        lambda: F.embedding_bag(indices, weight, mode="sum", per_sample_weights=values),
        *(values, weight),
        rounds=7,
    )


def time_tfidf() -> None:
    for width in (64, 256):
        time_documents(width)


def time_documents(width: int) -> None:
    """256 documents of 150 words, drawn by Zipf's law."""
    rows, words = torch.arange(256).repeat_interleave(150), zipf(100_000, 256 * 150, 1.0)
    pattern = sl.SparsityPattern.from_edges(rows, words, (256, 100_000))
    crow, col, values = pattern.crow_indices, pattern.col_indices, torch.rand(pattern.nnz)
    weight, options = torch.randn(100_000, width), {"mode": "sum", "include_last_offset": True}

    def kept(pattern: sl.SparsityPattern = pattern) -> Tensor:
        return SF.mm(sl.SparseMatrix(pattern, values), weight, sparse_grad=True)

    def new() -> Tensor:
        return kept(sl.SparsityPattern(crow, col, pattern.shape))

    def bags() -> Tensor:
        return F.embedding_bag(col, weight, crow, sparse=True, per_sample_weights=values, **options)

    for name, own in (("kept", kept), ("new", new)):
        compare(f"{name} TF-IDF, {width} wide, against embedding_bag", own, bags, weight, rounds=9)


CASES = {
    "attention": time_attention,
    "gat": time_gat,
    "max": time_max,
    "decoder": time_decoder,
    "tfidf": time_tfidf,
}


if __name__ == "__main__":
    run_cases(CASES, __doc__)
