"""Time sl.functional and the embeddings on the CPU beside torch's own products, in float32.

python -m benchmarks.functions [mm] [bmm] [activations] [lookup] [embedding] [call] [warp]

The products' rivals are the dense `@`, `torch.sparse.mm` on CSR, and `torch.bmm` on COO. `lookup`
and `call` time a forward pass without gradients, and `embedding` one with backward.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import sparselayers as sl
from benchmarks.cases import run_cases
from benchmarks.timing import interleaved
from sparselayers import functional as SF


def random_matrix(*shape: int, sparsity: float) -> Tensor:
    return torch.randn(shape) * (torch.rand(shape) >= sparsity)


def training_step(
    product: Callable[[], Tensor], leaves: list[Tensor]
) -> Callable[[], tuple[Tensor, ...]]:
    upstream = torch.randn_like(product())
    return lambda: torch.autograd.grad(product(), leaves, upstream)


def compare(
    title: str, own: Mapping[str, Callable[[], Any]], rivals: Mapping[str, Callable[[], Any]]
) -> None:
    seconds = interleaved({**own, **rivals})
    print(f"{title}: " + ", ".join(f"{name} {seconds[name] * 1e3:.2f} ms" for name in rivals))
    for name in own:
        ratios = "".join(f"  {seconds[rival] / seconds[name]:5.2f}x {rival}" for rival in rivals)
        print(f"    {name:<22}{seconds[name] * 1e3:8.2f} ms{ratios}")


def time_mm() -> None:
    b = torch.randn(768, 512, requires_grad=True)
    for sparsity in (0.9, 0.99):
        dense = random_matrix(3072, 768, sparsity=sparsity)
        matrix, csr = sl.as_sparse(dense.to_sparse()), dense.to_sparse_csr()
        torch.testing.assert_close(SF.mm(matrix, b), dense @ b, atol=1e-3, rtol=0)

        def step(function: Callable[..., Tensor], a: Any, leaf: Tensor) -> Callable[[], Any]:
            return training_step(functools.partial(function, a, b), [leaf.requires_grad_(), b])

        compare(
            f"mm, 3072 x 768 by 768 x 512 at {sparsity:.0%}, forward and backward",
            {"SparseMatrix": step(SF.mm, matrix, matrix.values), "CSR": step(SF.mm, csr, csr)},
            {"torch CSR": step(torch.sparse.mm, csr, csr), "dense": step(torch.mm, dense, dense)},
        )


def time_bmm() -> None:
    dense, b = random_matrix(64, 256, 256, sparsity=0.95), torch.randn(64, 256, 64)
    coo, layer = dense.to_sparse(), sl.SparseBmm.from_dense(dense)
    matrices = [sl.as_sparse(matrix.to_sparse()) for matrix in dense]
    own = {
        "list of SparseMatrix": lambda: SF.bmm(matrices, b),
        "3-D COO": lambda: SF.bmm(coo, b),
        "SparseBmm": lambda: layer(b),
    }
    for call in own.values():
        torch.testing.assert_close(call(), dense @ b, atol=1e-3, rtol=0)
    rivals = {"torch COO": lambda: torch.bmm(coo, b), "dense": lambda: torch.bmm(dense, b)}
    title = "bmm, 64 of 256 x 256 at 95% by 64 columns, forward"
    with torch.no_grad():
        compare(title, own, rivals)
    b.requires_grad_()
    compare(
        f"{title} and backward",
        {"SparseBmm": training_step(own["SparseBmm"], [layer.values, b])},
        {"dense": training_step(rivals["dense"], [dense.requires_grad_(), b])},
    )


@torch.no_grad()
def time_activations() -> None:
    b = torch.randn(3072, 768)
    for sparsity in (0.98, 0.9, 0.8, 0):
        a = random_matrix(512, 3072, sparsity=sparsity)
        torch.testing.assert_close(SF.sparse_mm_dense(a, b), a @ b, atol=1e-3, rtol=0)
        compare(
            f"512 x 3072 with {sparsity:.0%} zeros by 3072 x 768, forward with conversion",
            {"sparse_mm_dense": functools.partial(SF.sparse_mm_dense, a, b)},
            {"dense": functools.partial(torch.mm, a, b)},
        )


@torch.no_grad()
def time_lookup() -> None:
    print("lookups of 4,096 ids in 50,000 rows, 256 wide, forward")
    for sparsity in (0.5, 0.9):
        table, ids = (
            sl.SparseEmbedding(50_000, 256, sparsity=sparsity),
            torch.randint(50_000, (64, 4096)),
        )
        stock = table.to_module()
        torch.testing.assert_close(table(ids[0]), stock(ids[0]))
        # The same rows stay in the cache, and new ones come from memory.
        for label, batches in (
            ("the same", itertools.repeat(ids[0])),
            ("new", itertools.cycle(ids)),
        ):
            calls = {
                name: lambda module=module, batches=batches: module(next(batches))
                for name, module in (("sparse", table), ("stock", stock))
            }
            print_beside_stock(f"{sparsity:.0%}, {label} ids", interleaved(calls))


@torch.no_grad()
def time_call() -> None:
    print("a linear layer at 90% on one token, forward")
    for inputs, outputs in ((64, 64), (576, 576), (768, 3072)):
        layer, x = sl.SparseLinear(inputs, outputs), torch.randn(1, 1, inputs)
        stock = layer.to_module()
        torch.testing.assert_close(layer(x), stock(x))
        calls = {"sparse": functools.partial(layer, x), "stock": functools.partial(stock, x)}
        print_beside_stock(f"{inputs}→{outputs}", interleaved(calls))


def print_beside_stock(label: str, seconds: Mapping[str, float]) -> None:
    sparse, stock = seconds["sparse"] * 1e6, seconds["stock"] * 1e6
    print(f"    {label:<18}{sparse:8.1f} µs, {sparse / stock:.2f} times the stock {stock:.1f} µs")


def time_embedding() -> None:
    small, table = (
        sl.SparseEmbedding(rows, 256, sparsity=0.98, sparse_grad=True)
        for rows in (50_000, 5_000_000)
    )
    stock, steps = small.to_module(), {}
    for module in (stock, small, table):
        rows, kind = module.num_embeddings, type(module).__name__
        for count in (512, 4096, 32768):
            lookup = functools.partial(module, torch.randint(rows, (count,)))
            name = f"{kind:<16}{rows:>9,} rows, {count:>6,} ids"
            steps[name] = training_step(lookup, list(module.parameters()))
    ids = torch.randint(small.num_embeddings, (4096,))
    torch.testing.assert_close(small(ids), stock(ids))
    print("lookups, 256 wide at 98% with sparse gradients, forward and backward")
    for name, seconds in interleaved(steps).items():
        print(f"    {name}{seconds * 1e3:8.2f} ms")
    optimizer = torch.optim.SparseAdam(list(table.parameters()))
    for ids in torch.randint(table.num_embeddings, (10, 4096)):
        optimizer.zero_grad()
        table(ids).square().mean().backward()
        optimizer.step()
    print(f"    after 10 steps of SparseAdam on the larger table: {peak_memory()}")


def time_warp() -> None:
    size = 224 * 224 * 3
    rows = torch.arange(size).repeat(4)
    neighbours = torch.tensor([0, 3, 224 * 3, 225 * 3]).repeat_interleave(size)
    indices, shape = torch.stack([rows, (rows + neighbours) % size]), (size, size)
    coo = torch.sparse_coo_tensor(indices, torch.rand(4 * size), shape, check_invariants=True)
    matrix, image = sl.as_sparse(coo), torch.randn(size, 1, requires_grad=True)
    steps = {
        name: training_step(functools.partial(SF.mm, a, image), [leaf.requires_grad_(), image])
        for name, a, leaf in (("SparseMatrix", matrix, matrix.values), ("COO", coo, coo))
    }
    print(f"mm, a {size:,}-square bilinear warp by one column, forward and backward")
    for name, seconds in interleaved(steps).items():
        print(f"    {name:<22}{seconds * 1e3:8.2f} ms")
    print(f"    {peak_memory()}")


def peak_memory() -> str:
    try:
        with open("/proc/self/status") as status:
            kib = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    except (OSError, StopIteration):
        return "this system does not report peak memory"
    return f"the process has peaked at {kib * 1024 / 1e9:.2f} GB"


# In order of memory, since the peak is the whole process's.
CASES = {
    "warp": time_warp,
    "mm": time_mm,
    "bmm": time_bmm,
    "activations": time_activations,
    "lookup": time_lookup,
    "call": time_call,
    "embedding": time_embedding,
}


if __name__ == "__main__":
    run_cases(CASES, __doc__)
