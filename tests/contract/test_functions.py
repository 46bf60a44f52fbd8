"""Every public product against float64 dense, in outputs and gradients, on every backend."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES, exact
from sparse_operands import KINDS, Operand, assert_close, check, coo, entries_of, gradient_layout
from torch.autograd import gradcheck, gradgradcheck

import sparselayers as sl
from sparselayers import functional as SF

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def check_all(kind, rows, cols, width, count, density, device, dtype, beta=0.5, alpha=-2):
    def sparse(*shape):
        return Operand(kind, shape, device, dtype, density)

    def dense(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    def scaled(function):
        return functools.partial(function, beta=beta, alpha=alpha)

    def add_product(c, a, b):
        return beta * c + alpha * a @ b

    a, b, c = sparse(rows, cols), dense(cols, width), sparse(rows, width)
    check(SF.mm, torch.mm, a, b)
    check(SF.mm, torch.mm, dense(rows, width).T, a)
    check(scaled(SF.addmm), add_product, dense(width), a, dense(width, cols).T)
    check(scaled(SF.addmm), add_product, dense(cols, width).T, dense(width, rows), a)
    check(SF.mv, torch.mv, a, dense(cols))
    check(scaled(SF.addmv), add_product, dense(rows), a, dense(cols, 2)[:, 0])

    batch, many = [sparse(rows, cols) for _ in range(count)], dense(count, cols, width)
    for factor in (batch, a):
        check(SF.bmm, torch.matmul, factor, many)
        check(scaled(SF.baddbmm), add_product, dense(rows, 1), factor, dense(count, width, cols).mT)
        summed = lambda c, a, b: beta * c + alpha * (a @ b).sum(0)  # noqa: E731
        check(scaled(SF.addbmm), summed, dense(rows, width), factor, many)

    def filled(operand):
        return operand.mask.any(1, keepdim=True).expand(rows, width)

    x, y, u, v = dense(rows, width), dense(width, cols), dense(rows), dense(cols)
    results = [
        check(SF.smm, torch.mm, a, b, stored=filled(a)),
        *check(SF.smm, torch.bmm, batch, many, stored=torch.stack([filled(m) for m in batch])),
        *check(SF.smm, torch.matmul, a, many, stored=filled(a).expand(count, -1, -1)),
        check(scaled(SF.sspaddmm), add_product, c, a, b, stored=c.mask | filled(a)),
        check(functools.partial(SF.sddmm, a.given), torch.mm, x, y, stored=a.mask),
        *check(
            functools.partial(SF.sddmm, [m.given for m in batch]),
            torch.bmm,
            *(dense(count, rows, width), dense(count, width, cols)),
            stored=torch.stack([m.mask for m in batch]),
        ),
        check(scaled(SF.addr), scaled(torch.addr), a, u, v, stored=a.mask),
    ]
    for result in results:
        assert result.dtype == dtype
        if torch.is_tensor(a.given):
            assert result.layout == a.given.layout
        else:
            assert isinstance(result, sl.SparseMatrix)


@pytest.mark.parametrize("kind", KINDS)
def test_every_function_on_every_layout(backend, device, kind):
    check_all(kind, 10, 9, 6, 3, 0.25, device, torch.float64)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_function_in_every_dtype(backend, device, dtype):
    check_all("matrix", 37, 70, 19, 2, 0.1, device, dtype)


@pytest.mark.parametrize("kind", ["matrix", "uncoalesced", "unsorted", "bsc"])
def test_every_function_in_deterministic_mode(backend, device, deterministic, kind):
    check_all(kind, 38, 69, 18, 2, 0.05, device, torch.float32)
    a, ids = Operand(kind, (8, 6), device), torch.tensor([[3, 1, 3], [0, 7, 2]], device=device)
    x = torch.randn(40, 6, dtype=torch.float64, device=device)
    check(lambda x, a: SF.linear(x, a, outputs=[5, 0]), lambda x, a: x @ a[[5, 0]].T, x, a)
    check(lambda a: SF.embedding(ids, a), lambda a: a[ids.cpu()], a)
    check(lambda a: SF.embedding_bag(ids, a), lambda a: a[ids.cpu()].mean(1), a)
    check(lambda a: sl.as_sparse(a).t().to_dense(), torch.t, a)
    check(SF.sparse_mm_dense, torch.mm, x * (x > 1), x.T)
    assert_close(sl.as_sparse(sl.as_sparse(a.given).to_scipy()).to_dense(), a.dense)


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_one_mask_is_shared_over_a_batch(device, kind, count):
    mask = Operand(kind, (4, 6), device, density=0.5)
    x, y = (torch.randn(count, *s, dtype=torch.float64, device=device) for s in ((4, 5), (5, 6)))
    if count:
        v = torch.randn(count, 6, 2, dtype=torch.float64, device=device)
        attend = lambda x, y, v: SF.bmm(SF.sddmm(mask.given, x, y), v)  # noqa: E731
        check(attend, lambda x, y, v: (x @ y * mask.mask) @ v, x, y, v)
    result = SF.sddmm(mask.given, x, y)
    assert len(result) == count
    if torch.is_tensor(mask.given):
        assert (result.layout, result.shape) == (mask.given.layout, (count, 4, 6))
    else:
        assert all(isinstance(each, sl.SparseMatrix) for each in result)


@settings(max_examples=12)
@given(
    kind=st.sampled_from(["matrix", "scipy", "uncoalesced", "unsorted", "csc"]),
    sizes=st.tuples(*[st.integers(0, 20)] * 3, st.integers(1, 4)),
    density=st.sampled_from([0.3, 0.05, 0, 1]),
    factors=st.tuples(*[st.sampled_from([1, 0, -1.5])] * 2),
    seed=st.integers(0, 2**16),
)
def test_any_size_density_and_scale(backend, device, kind, sizes, density, factors, seed):
    torch.manual_seed(seed)
    check_all(kind, *sizes, density, device, torch.float32, *factors)


@pytest.mark.parametrize("layout", ["coo", "uncoalesced", "csr", "csc", "bsr", "bsc"])
def test_three_dimensional_tensors(backend, device, layout):
    if layout in ("coo", "uncoalesced"):
        mask = torch.rand(3, 4, 6) < torch.tensor([0.5, 0, 0.2]).view(3, 1, 1)
        dense = torch.randn(3, 4, 6, dtype=torch.float64) * mask
        a = coo(dense, mask, layout)
    else:
        grids = torch.tensor([[1, 0, 0, 1], [0, 0, 1, 1], [1, 0, 1, 0]]).view(3, 2, 2)
        mask = grids.repeat_interleave(2, 1).repeat_interleave(3, 2).bool()
        dense = torch.randn(3, 4, 6, dtype=torch.float64) * mask
        block = {"blocksize": (2, 3)} if layout in ("bsr", "bsc") else {}
        a = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), **block)
    a = a.to(device).requires_grad_()
    b, upstream = (torch.randn(3, n, 5, dtype=torch.float64, device=device) for n in (6, 4))
    result = SF.bmm(a, b.requires_grad_())
    assert_close(result, dense @ exact(b))
    grad_a, grad_b = torch.autograd.grad(result, (a, b), upstream)
    assert grad_a.layout == gradient_layout(a)
    assert torch.equal(entries_of(grad_a)[1], mask)
    assert_close(entries_of(grad_a)[0], exact(upstream @ b.mT) * mask)
    assert_close(grad_b, dense.mT @ exact(upstream))
    assert_close(torch.stack([entries_of(part)[0] for part in SF.smm(a, b)]), dense @ exact(b))
    sampled = SF.sddmm(a, upstream, b.mT)
    assert sampled.layout == a.layout
    assert_close(entries_of(sampled)[0], exact(upstream @ b.mT) * mask)


def test_a_list_may_mix_kinds(backend, device):
    batch = [Operand(kind, (4, 6), device) for kind in KINDS]
    check(SF.bmm, torch.bmm, batch, torch.randn(len(KINDS), 6, 2, device=device).double())


def test_second_derivatives_and_forward_mode(backend, device):
    first, second = (Operand("matrix", (3, 4), device, density=0.5).given for _ in range(2))

    def everything(values, other_values, x, y):
        a, other = sl.SparseMatrix(first.pattern, values), second.pattern
        pair = [a, sl.SparseMatrix(other, other_values)]
        square = SF.smm(a, x @ x.T)
        return torch.cat(
            [
                SF.mm(y.T, a).flatten(),
                SF.bmm(pair, torch.stack([x, x * x])).flatten(),
                SF.sspaddmm(square, pair[1], x @ x.T).values,
                SF.addr(SF.sddmm(a, y, x.T), y[:, 0], x[:, 1]).values,
            ]
        )

    x, y = (torch.randn(n, 2, dtype=torch.float64, device=device).requires_grad_() for n in (4, 3))
    inputs = (first.values, second.values, x, y)
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert gradcheck(everything, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(everything, inputs, **options)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_torch_tensors_chain_to_second_order(backend, device, layout):
    a = Operand("matrix", (4, 3), device, density=0.5).given

    def attention(values, x, y):
        mask = sl.SparseMatrix(a.pattern, values).to_torch(layout)
        return SF.mm(SF.addr(mask, x[:, 0], y[0]), y.T) + SF.mm(SF.sddmm(mask, x, y), y.T)

    x, y = (torch.randn(s, dtype=torch.float64, device=device) for s in ((4, 2), (2, 3)))
    inputs = (a.values, x.requires_grad_(), y.requires_grad_())
    assert gradcheck(attention, inputs, fast_mode=True, nondet_tol=1e-12)
    if layout == torch.sparse_coo:
        assert gradgradcheck(attention, inputs, fast_mode=True, nondet_tol=1e-12)


def test_autocast_gives_the_low_dtype_and_full_gradients(backend, device):
    a = Operand("matrix", (6, 6), device, torch.float32)
    x = torch.randn(6, 6, device=device, requires_grad=True)
    m, v, xs = a.given, x[0], x.expand(2, 6, 6)

    def everything():
        spikes = x * torch.eye(6, device=device)[0]
        dense = [SF.addmm(x, m, x), SF.mm(x, m), SF.addmv(v, m, v), SF.baddbmm(x, [m, m], xs)]
        dense += [SF.addbmm(x, m, xs), SF.sparse_mm_dense(spikes, x)]
        sparse = [SF.smm(m, x), SF.sspaddmm(m, m, x), SF.sddmm(m, x, x), SF.addr(m, v, v)]
        return dense + [result.values for result in sparse]

    with torch.autocast(device.type, dtype=torch.bfloat16):
        results = everything()
    for result, expected in zip(results, everything(), strict=True):
        assert result.dtype == torch.bfloat16
        assert_close(result, expected)
    grads = torch.autograd.grad(sum(result.sum() for result in results), (a.leaf, x))
    assert [grad.dtype for grad in grads] == [torch.float32] * 2


def test_a_beta_of_zero_drops_nan(backend, device):
    a = Operand("matrix", (4, 3), device)
    b = torch.randn(3, 2, dtype=torch.float64, device=device)
    c = b.new_full((4, 2), float("nan"))
    assert_close(SF.addmm(c, a.given, b, beta=0), a.dense @ exact(b))


def test_the_values_of_a_mask_are_ignored(backend, device):
    positions = torch.eye(3, dtype=torch.bool)
    x = torch.randn(3, 3, device=device)
    for values in (positions, torch.zeros(3, 3, dtype=torch.int64), torch.full((3, 3), torch.nan)):
        result = SF.sddmm(coo(values, positions).to(device), x, x)
        assert_close(result.to_dense(), exact(x @ x) * positions)


def test_results_can_be_changed_in_place(backend, device):
    a = Operand("matrix", (4, 4), device)
    x = torch.randn(2, 4, 4, dtype=torch.float64, device=device)
    check(lambda a, x: SF.bmm(a, x).relu_(), lambda a, x: (a @ x).relu(), [a, a], x)
    check(lambda a, v: SF.mv(a, v).relu_(), lambda a, v: (a @ v).relu(), a, x[0, 0])


BAD_CALLS = [
    (lambda a, t: SF.mm(a, t(4, 2)), ValueError, r"\(3, 5\) and \(4, 2\).*5 and 4"),
    (lambda a, t: SF.mm(t(2, 4), a), ValueError, "inner sizes, got 4 and 3"),
    (lambda a, t: SF.mm(a, t(5)), ValueError, r"2-D, got shape \(5,\)"),
    (lambda a, t: SF.mm(a, a), ValueError, "inner sizes, got 5 and 3"),
    (lambda a, t: SF.mm(t(3, 5), t(5, 2)), TypeError, "got a dense tensor"),
    (lambda a, t: SF.mm(a, t(5, 2).double()), TypeError, "float32 and torch.float64"),
    (lambda a, t: SF.mm(a, t(5, 2).to("meta")), ValueError, "one device, got .* and meta"),
    (lambda a, t: SF.mv(a, t(6)), ValueError, "got 5 and 6"),
    (lambda a, t: SF.mv(a, [1.0] * 5), TypeError, "a tensor, got list"),
    (lambda a, t: SF.addmv(t(3, 1), a, t(5)), ValueError, r"broadcasts to \(3,\)"),
    (lambda a, t: SF.addmm(t(3, 3), a, t(5, 2)), ValueError, r"broadcasts to \(3, 2\)"),
    (lambda a, t: SF.addmm(t(2).to("meta"), a, t(5, 2)), ValueError, "one device"),
    (lambda a, t: SF.bmm([a, a], t(3, 5, 2)), ValueError, "batch of 2 matrices.*got 3"),
    (lambda a, t: SF.bmm([a, a], t(1, 10, 2)), ValueError, "batch of 2 matrices.*got 1"),
    (lambda a, t: SF.bmm(t(2, 3, 5).to_sparse(), t(4, 5, 2)), ValueError, "batch of 2"),
    (lambda a, t: SF.bmm([a, a], t(2, 4, 2)), ValueError, "got 5 and 4"),
    (lambda a, t: SF.bmm(a, t(2, 4, 2)), ValueError, "got 5 and 4"),
    (lambda a, t: SF.bmm([a, a], t(2, 5, 2).to("meta")), ValueError, "one device"),
    (lambda a, t: SF.bmm([a, a.t()], t(2, 5, 2)), ValueError, r"matrix 1 .*got \(5, 3\)"),
    (lambda a, t: SF.bmm([a, a.to("meta")], t(2, 5, 2)), ValueError, "matrix 1 .* device"),
    (lambda a, t: SF.bmm([a, a.to(torch.half)], t(2, 5, 2)), TypeError, "matrix 1 .* dtype"),
    (lambda a, t: SF.bmm([], t(0, 5, 2)), ValueError, "at least one matrix"),
    (lambda a, t: SF.bmm(t(1, 1, 3, 5).to_sparse(), t(1, 5, 2)), ValueError, "3-D batch"),
    (lambda a, t: SF.addbmm(t(2, 3, 2), a, t(2, 5, 2)), ValueError, "broadcasts"),
    (lambda a, t: SF.smm(a, t(4, 2)), ValueError, "got 5 and 4"),
    (lambda a, t: SF.smm([a], t(2, 5, 2)), ValueError, "batch of 1"),
    (lambda a, t: SF.smm(a, t(5, 2).to("meta")), ValueError, "one device"),
    (lambda a, t: SF.sspaddmm(a, a, t(5, 2)), ValueError, r"\(3, 2\), got \(3, 5\)"),
    (lambda a, t: SF.sddmm(a, t(3, 2), t(3, 5)), ValueError, "got 2 and 3"),
    (lambda a, t: SF.sddmm(a, t(3, 2), t(2, 6)), ValueError, r"mask's shape \(3, 5\)"),
    (lambda a, t: SF.sddmm([a, a], t(2, 3, 2), t(1, 2, 5)), ValueError, "mask's shape"),
    (lambda a, t: SF.sddmm(a, t(2, 3, 2), t(3, 2, 5)), ValueError, "mask's shape"),
    (lambda a, t: SF.sddmm(a, t(2, 3, 2), t(2, 5)), ValueError, "y to be 3-D"),
    (lambda a, t: SF.sddmm(a.to("meta"), t(3, 2), t(2, 5)), ValueError, "one device"),
    (lambda a, t: SF.addr(a, t(5), t(3)), ValueError, "3 and 5 elements.*got 5 and 3"),
    (lambda a, t: SF.sparse_mm_dense(t(3, 5), t(4, 2)), ValueError, "got 5 and 4"),
    (lambda a, t: SF.sparse_mm_dense(t(3, 5), t(5, 2).to("meta")), ValueError, "one device"),
    (lambda a, t: SF.sparse_mm_dense(t(3, 5) > 0, t(5, 2)), TypeError, r"bool.*\.float\(\)"),
]


def test_bad_operands_raise(backend, device):
    a = Operand("matrix", (3, 5), device, torch.float32, 0.6).given
    for call, kind, message in BAD_CALLS:
        with pytest.raises(kind, match=message):
            call(a, lambda *shape: torch.randn(shape, device=device))
