"""Softmax, attention, reductions, heads and sparse inputs against float64 dense."""

import functools
import math

import pytest
import torch
from oracle import DTYPES, exact, mask_of, pattern_of
from sparse_operands import KINDS, Operand, assert_close, check, entries_of
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import sparselayers as sl
from sparselayers import functional as SF

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
REDUCTIONS = ["sum", "mean", "max", "min"]


def random_mask(rows, cols, density=0.3):
    """With an empty row and a full one, if there is room."""
    mask = torch.rand(rows, cols) < density
    mask[1:2], mask[3:4] = False, True
    return mask


def filled(mask, values):
    dense = values.new_zeros(*values.shape[:-1], mask.numel())
    return dense.index_copy(-1, mask.flatten().nonzero()[:, 0], values).unflatten(-1, mask.shape)


def dense_softmax(mask, scores):
    has_entries = mask.any(-1, keepdim=True)
    return scores.masked_fill(~mask & has_entries, -math.inf).softmax(-1) * has_entries


def dense_attention(mask, q, k, v, scale=None):
    return dense_softmax(mask, q @ k.mT * (scale or q.shape[-1] ** -0.5)) @ v


def dense_reduction(mask, reduce, a, b):
    if reduce in ("sum", "mean"):
        return a @ b / (mask.sum(1, keepdim=True).clamp(min=1) if reduce == "mean" else 1)
    sign = 1 if reduce == "max" else -1
    terms = (sign * a[..., None] * b[..., None, :, :]).masked_fill(~mask[..., None], -math.inf)
    return sign * terms.max(-2).values.masked_fill(~mask.any(1, keepdim=True), 0)


def check_heads(leading, rows, cols, width, device, dtype, density=0.3):
    mask = random_mask(rows, cols, density)
    pattern = pattern_of(mask, device)
    matrix = functools.partial(sl.SparseMatrix, pattern)

    def dense(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    values, x = dense(*leading, pattern.nnz), dense(*leading, cols, width)
    for reduce in REDUCTIONS:
        for a, b in ((values, x), (dense(pattern.nnz), x), (values, dense(width, cols).T)):
            check(
                lambda a, b, reduce=reduce: SF.mm(matrix(a), b, reduce=reduce),
                lambda a, b, reduce=reduce: dense_reduction(mask, reduce, filled(mask, a), b),
                *(a, b),
            )
    check(
        lambda a: SF.softmax(matrix(a)).values,
        lambda a: dense_softmax(mask, filled(mask, a))[..., mask],
        3 * values,
    )
    q, v = dense(*leading, rows, width), dense(cols, width + 3)
    check(lambda q, k: SF.sddmm(pattern, q, k.mT).values, lambda q, k: (q @ k.mT)[..., mask], q, x)
    check(lambda q, a: q.mT @ matrix(a), lambda q, a: q.mT @ filled(mask, a), q, values)
    attention = functools.partial(SF.attention, pattern=pattern)
    check(attention, functools.partial(dense_attention, mask), q, x, v)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_heads_in_every_dtype(backend, device, dtype):
    check_heads((2, 3), 19, 45, 21, device, dtype)


@pytest.mark.parametrize("case", [((), 37, 70, 77), ((1,), 1, 1, 1), ((0,), 5, 4, 3)], ids=str)
def test_heads_of_any_size(backend, device, deterministic, case):
    check_heads(*case, device, torch.float32)


def test_no_entries_give_zeros(backend, device):
    check_heads((2,), 3, 4, 5, device, torch.float32, density=0)


@pytest.mark.sweep
def test_several_threads_share_a_head(backend, device, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    check_heads((), 150, 200, 33, device, torch.float32, density=0.1)


def test_few_entries_in_a_column(backend, device):
    """The native backend then reads the dense rows in place."""
    a = Operand("matrix", (70, 300), device, torch.float32, density=0.01)
    check(SF.mm, torch.mm, a, torch.randn(300, 40, device=device))


@pytest.mark.parametrize("kind", KINDS)
def test_every_layout(backend, device, kind):
    a, b = Operand(kind, (8, 6), device), Operand(kind, (6, 9), device)
    x, y = (torch.randn(s, dtype=torch.float64, device=device) for s in ((6, 5), (3, 2, 8)))
    for reduce in REDUCTIONS[1:]:
        function = functools.partial(SF.mm, reduce=reduce)
        check(function, functools.partial(dense_reduction, a.mask, reduce), a, x)
        check(function, lambda y, b, r=reduce: dense_reduction(a.mask.T, r, b.T, y.mT).mT, y, a)
    check(SF.mm, torch.matmul, y, a)
    check(
        functools.partial(SF.attention, pattern=a.given, scale=-0.7),
        functools.partial(dense_attention, a.mask, scale=-0.7),
        y[0].T,
        x[:, :2],
        x,
    )
    reached = a.mask.double() @ b.mask.double() > 0
    if kind == "scipy":
        assert_close(SF.mm(a.given, b.given).to_dense(), a.dense @ b.dense)
        return
    results = [
        check(SF.mm, torch.mm, a, b, stored=reached),
        check(SF.softmax, functools.partial(dense_softmax, a.mask), a, stored=a.mask),
    ]
    assert all(getattr(x, "layout", None) == getattr(a.given, "layout", None) for x in results)


def everything(pattern, values, x, y):
    a = sl.SparseMatrix(pattern, values)
    results = [SF.mm(a, x, reduce=reduce) for reduce in REDUCTIONS]
    results += [SF.softmax(a).values, SF.attention(y, x, x, pattern), a.sum(-2), a.sum(-1)]
    return torch.cat([each.flatten() for each in results])


def small_inputs(device):
    pattern = pattern_of(random_mask(5, 4, 0.5), device)
    shapes = (2, pattern.nnz), (4, 3), (2, 5, 3)
    inputs = [torch.randn(s, dtype=torch.float64, device=device).requires_grad_() for s in shapes]
    return pattern, inputs


@pytest.mark.sweep
def test_gradcheck_to_second_order(backend, device):
    pattern, inputs = small_inputs(device)

    def function(values, x, y):
        a, top = sl.SparseMatrix(pattern, values), sl.SparseMatrix.from_topk(*x.topk(2), 3)
        others = (a @ top).values, a[[3, 0, 3]].values, SF.linear(a, x.T), SF.linear(y, top)
        others += ((a * x[:, 0]).values,)
        return torch.cat([everything(pattern, values, x, y), *(x.flatten() for x in others)])

    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert gradcheck(function, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(function, inputs, **options)


def test_an_operand_that_is_given_thrice_has_second_derivatives(backend, device):
    pattern = sl.SparsityPattern.window(5, 1).to(device)
    x = torch.randn(5, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert gradgradcheck(lambda x: SF.attention(x, x, x, pattern), [x], nondet_tol=1e-12)


@pytest.mark.sweep
def test_vmap_and_jacobians(backend, device):
    pattern, (values, x, y) = small_inputs(device)
    function = functools.partial(everything, pattern, values, y=y)
    mapped = torch.func.vmap(function)(torch.stack([x, -x]))
    assert_close(mapped, torch.stack([function(x), function(-x)]))
    expected = torch.autograd.functional.jacobian(lambda x: function(x)[::9], x)
    assert_close(torch.func.jacrev(function)(x)[::9], expected)


@pytest.mark.slow
def test_one_compiled_graph(device):
    pattern, inputs = small_inputs(device)

    def function(values, x, y):
        top = SF.linear(sl.SparseMatrix.from_topk(*y[0].topk(2), 3), x)
        return torch.cat([everything(pattern, values, x, y), top.flatten()])

    check(
        torch.compile(function, fullgraph=True, backend="aot_eager"),
        lambda *given: function(*(x.to(device) for x in given)).cpu(),
        *inputs,
    )


@pytest.mark.slow
def test_what_ends_a_compiled_graph(device):
    x, weight = (torch.randn(s, dtype=torch.float64, device=device) for s in ((3, 300), (300, 2)))
    layer = sl.SparseLinear(300, 2, sparsity=0.5, dtype=torch.float64, device=device)

    def function(x):
        a = sl.SparseMatrix.from_topk(*x.topk(2), 300)
        return SF.mm(a, weight, sparse_grad=True) + (a * x[0]) @ x.T[:, :2] + layer(a)

    leaves, twin = (x.requires_grad_(), weight.requires_grad_()), exact(layer.to_dense())
    a = x * (x >= x.topk(2).values[:, 1:])
    results = torch.compile(function, backend="aot_eager")(x), a @ weight + a * x[0] @ x.T[:, :2]
    assert_close(results[0], exact(results[1]) + exact(a) @ twin.T + exact(layer.bias))
    upstream = torch.randn_like(results[0])
    found = torch.autograd.grad(results[0], leaves, upstream)
    expected = torch.autograd.grad(results[1] + a @ twin.T.to(device), leaves, upstream)
    assert found[1].is_sparse
    for own, other in zip(found, expected, strict=True):
        assert_close(own.to_dense(), other)


def test_softmax_of_extreme_scores(backend, device):
    inf, nan = math.inf, math.nan
    scores = torch.tensor([[1e30, 1e30, -1e30], [-inf, 2, -inf], [-inf] * 3, [0, nan, 1]])
    pattern = pattern_of(torch.ones(4, 3, dtype=torch.bool), device)
    values = scores.flatten().to(device).requires_grad_()
    weights = SF.softmax(sl.SparseMatrix(pattern, values)).values.view(4, 3)
    expected = torch.tensor([[0.5, 0.5, 0], [0, 1, 0], [0, 0, 0], [nan] * 3])
    torch.testing.assert_close(weights.cpu(), expected, equal_nan=True)
    assert torch.autograd.grad(weights, values, torch.rand_like(weights))[0][:9].isfinite().all()


def test_extremes_of_ties_and_of_what_is_not_finite(backend, device):
    inf, nan = math.inf, math.nan
    x = torch.tensor([[inf, 2, -inf, 1], [0, 2, -inf, nan], [-1, 2, -inf, 3]], device=device)
    mask = torch.tensor([[0, 0, 0], [1, 1, 1], [0, 0, 1]], dtype=torch.bool)
    a = sl.SparseMatrix(pattern_of(mask, device), torch.ones(4, device=device))
    result = SF.mm(a, x.requires_grad_(), reduce="max")
    # torch-sparse's kernel passes over NaN.
    third = [inf, 2, -inf, 3 if backend == "torch_sparse" else nan]
    expected = torch.tensor([[0] * 4, third, [-1, 2, -inf, 3]])
    torch.testing.assert_close(result.cpu(), expected, equal_nan=True)
    (grad,) = torch.autograd.grad(result, x, torch.ones_like(x))
    assert grad[:, :3].tolist() == [[1, 1, 1], [0, 0, 0], [1, 1, 1]]


def test_dropout_drops_and_scales_weights(backend, device):
    mask = random_mask(40, 30)
    q, k = torch.randn(2, 40, 4, device=device), torch.randn(30, 4, device=device)
    identity = torch.eye(30, device=device)
    found = exact(SF.attention(q, k, identity, pattern_of(mask, device), dropout_p=0.25))
    assert_close(
        found.float(), dense_attention(mask, *map(exact, (q, k, identity))) * (found > 0) / 0.75
    )
    assert float((found[:, mask] == 0).double().mean()) == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize("extra", [False, True])
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_pattern_as_attn_mask(backend, device, extra, is_padded):
    options = {"add_bias_kv": extra, "add_zero_attn": extra, "dtype": torch.float64}
    layer = sl.SparseMultiheadAttention(8, 2, sparsity=0.5, **options)
    stock, pattern = layer.to_module(), sl.SparsityPattern.window(7, 1, global_tokens=1)
    mask = nn.functional.pad(mask_of(pattern), (0, 2 * extra), value=True)  # for the added keys
    padding = torch.arange(7) >= torch.tensor([[7], [4], [2]]) if is_padded else None

    def call(module, x, mask, is_unbatched, **settings):
        own = padding if padding is None else padding.to(x.device)[1 if is_unbatched else ...]
        x = x[:, 1] if is_unbatched else x
        output, weights = module(x, x, x, own, attn_mask=mask, **settings)
        parts = [output] if weights is None else [output, weights.to_dense()]
        return torch.cat([each.flatten() for each in parts])

    for is_unbatched, settings in (
        (False, {"need_weights": False}),
        (False, {"average_attn_weights": False}),
        (True, {}),
    ):
        common = {"is_unbatched": is_unbatched, **settings}
        check(
            functools.partial(call, layer.to(device), mask=pattern_of(mask, device), **common),
            functools.partial(call, stock, mask=~mask_of(pattern), **common),
            torch.randn(7, 3, 8, dtype=torch.float64, device=device),
        )


@pytest.mark.parametrize("kind", ["matrix", "scipy", "uncoalesced", "csr"])
def test_sparse_inputs(backend, device, kind):
    for density in (0.008, 0.3):  # a sparse weight meets the first term by term
        x, weight = (
            Operand(kind, (6, 150), device, density=density),
            Operand(kind, (5, 150), device),
        )
        dense, bias = weight.dense.to(device), torch.randn(5, dtype=torch.float64, device=device)
        for given in (weight, dense, dense.T.contiguous().T):
            check(SF.linear, nn.functional.linear, x, given, bias)
            check(
                functools.partial(SF.linear, outputs=[4, 0, 4]),
                lambda *operands: nn.functional.linear(*operands)[:, [4, 0, 4]],
                *(x, given, bias),
            )
        layer = sl.SparseLinear.from_sparse(weight.given, bias=bias, device=device)
        result, upstream = layer(x.given), torch.randn(6, 5, dtype=torch.float64)
        assert_close(result, x.dense @ weight.dense.T + exact(bias))
        result.backward(upstream.to(device))
        assert_close(layer.values.grad, (upstream.T @ x.dense)[weight.mask])


@pytest.mark.parametrize("kind", ["matrix", "scipy", "uncoalesced", "csr"])
def test_rigl_grows_from_a_sparse_input_as_from_a_dense_one(kind):
    x, weights = Operand(kind, (6, 150), "cpu", density=0.01), []
    for given in (x.given, x.dense):
        torch.manual_seed(0)
        layer = sl.SparseLinear(150, 5, sparsity=0.8, dtype=torch.float64)
        optimizer, first = torch.optim.SGD(layer.parameters(), lr=0.1), layer.pattern
        regrow = {"method": "rigl", "every": 2, "end": 8}
        pruner = sl.Pruner(layer, {"sparsity": 0.8, "regrow": regrow}, optimizer)
        for _ in range(3):
            layer(given).square().sum().backward()
            optimizer.step(), pruner.step(), optimizer.zero_grad()
        assert layer.pattern != first
        weights.append(layer.to_dense())
    assert_close(*weights)


def test_calibration_does_not_cut_a_graph_into_samples():
    class Network(nn.Sequential):
        def forward(self, x, graph):
            return SF.mm(graph, self[0](x))

    x, graph, weights = torch.randn(50, 32), (torch.rand(50, 50) < 0.1).float().to_sparse(), []
    for given in (graph, sl.as_sparse(graph)):
        torch.manual_seed(0)
        sl.sparsify(model := Network(nn.Linear(32, 64)), 0.7, calibration=[(x, given)])
        weights.append(model[0].to_dense())
    assert_close(*weights)


def test_a_sparse_input_of_three_dimensions_and_an_int8_layer(device):
    dense = torch.randn(2, 3, 64, device=device) * (torch.rand(2, 3, 64, device=device) < 0.01)
    layer = sl.SparseLinear(64, 32, sparsity=0.5, device=device)
    assert_close(layer(dense.to_sparse()), layer(dense))
    assert_close(SF.linear(dense.to_sparse(), layer.to_dense()), dense @ layer.to_dense().T)
    layer = sl.quantize(layer)
    assert torch.equal(layer(dense.to_sparse()), layer(dense))


@pytest.mark.parametrize("reduce", ["sum", "max", "linear"])
def test_a_sparse_gradient_covers_only_the_rows_in_use(backend, device, reduce):
    a, table = Operand("matrix", (5, 40), device, density=0.1), torch.randn(40, 3).double()
    is_linear, twin = reduce == "linear", table.clone().requires_grad_()
    weight = (table.T.contiguous() if is_linear else table).to(device).requires_grad_()
    function = SF.linear if is_linear else functools.partial(SF.mm, reduce=reduce)
    result = function(a.given, weight, sparse_grad=True)
    expected = dense_reduction(a.mask, "sum" if is_linear else reduce, a.twin, twin)
    upstream = torch.randn_like(expected)
    assert_close(result, expected)
    torch.autograd.backward([result, expected], [upstream.to(device), upstream])
    a.check_gradient(a.leaf.grad, a.twin.grad)
    grad, stored = (each.T if is_linear else each for each in entries_of(weight.grad))
    assert_close(grad, twin.grad)
    assert torch.equal(stored, a.mask.any(0)[:, None].expand(40, 3))
    torch.optim.SparseAdam([weight]).step()


def test_autocast(backend, device):
    pattern, inputs = small_inputs(device)
    values, x, y = (each.detach().bfloat16().float() for each in inputs)
    a = sl.SparseMatrix(pattern, values)

    def compute():
        products = [SF.mm(a, x, reduce=reduce) for reduce in REDUCTIONS]
        return [*products, SF.attention(y, x, x, pattern), (a @ a.t()).values, SF.linear(a, x.T)]

    with torch.autocast(device.type, dtype=torch.bfloat16):
        results = compute()
    for result, expected in zip(results, compute(), strict=True):
        assert result.dtype == torch.bfloat16
        assert_close(result, expected)


def test_indices_that_were_written_to_are_noticed(backend, device, assertions_raise):
    pattern, (values, x, y) = small_inputs(device)
    a = sl.SparseMatrix(pattern, values)
    calls = [lambda: SF.softmax(a), lambda: SF.attention(y, x, x, pattern), lambda: a @ x]
    calls += [lambda: SF.mm(a, x, reduce="min"), lambda: a @ a.t()]
    for call in calls:
        call()
    pattern.col_indices.data[0] = 2**30
    for call in calls:
        with pytest.raises(RuntimeError, match="changed in place"):
            call()


BAD_CALLS = [
    (lambda a, t: SF.mm(a, t(5, 2), reduce="amax"), ValueError, "sum, mean, max, min, got 'amax'"),
    (lambda a, t: SF.mm(a, a.t(), reduce="max"), ValueError, "two sparse ones"),
    (lambda a, t: SF.mm(t(2, 3), a, sparse_grad=True), ValueError, "a dense 2-D b"),
    (lambda a, t: SF.mm(a, t(2, 5, 2), sparse_grad=True), ValueError, "a dense 2-D b"),
    (lambda a, t: SF.mm(a * t(2, 1, 1), t(3, 5, 2)), ValueError, r"broadcast, got \[\(2,\), \(3"),
    (lambda a, t: SF.mm(a, t(5, 2).to("meta"), reduce="max"), ValueError, "one device"),
    (lambda a, t: SF.mv(a * t(2, 1, 1), t(5)), ValueError, "values of shape"),
    (lambda a, t: SF.softmax(t(3, 5)), TypeError, "got a dense tensor"),
    (lambda a, t: SF.softmax(a.to(torch.int64)), TypeError, "int64"),
    (lambda a, t: SF.attention(t(3, 2), t(5, 2), t(4, 2), a), ValueError, r"and \(4, 2\)"),
    (lambda a, t: SF.attention(t(3, 2), t(5, 3), t(5, 2), a), ValueError, "depth"),
    (lambda a, t: SF.attention(t(3, 2), t(5, 2), t(5, 2).double(), a), TypeError, "one dtype"),
    (
        lambda a, t: SF.attention(t(3, 2), t(5, 2), t(5, 2), t(3, 5) > 0),
        TypeError,
        "a dense tensor",
    ),
    (
        lambda a, t: SF.attention(t(3, 2), t(5, 2), t(5, 2), a, dropout_p=2),
        ValueError,
        "between 0 and 1",
    ),
    (lambda a, t: SF.sddmm(a.pattern, t(2, 3, 2), t(2, 4)), ValueError, "mask's shape"),
    (lambda a, t: SF.linear(a, t(2, 4)), ValueError, "4 features"),
    (lambda a, t: SF.linear(a, t(2, 5), t(3)), ValueError, r"broadcasts to \(3, 2\)"),
    (lambda a, t: SF.linear(a, t(2, 5), outputs=[2]), IndexError, "index 2"),
    (lambda a, t: SF.linear(t(2, 5), a, sparse_grad=True), ValueError, "a dense weight"),
]


def test_bad_operands_raise(device):
    a = Operand("matrix", (3, 5), device, torch.float32, 0.6).given
    for call, kind, message in BAD_CALLS:
        with pytest.raises(kind, match=message):
            call(a, lambda *shape: torch.randn(shape, device=device))
    layer, x = sl.SparseMultiheadAttention(4, 2, device=device), torch.ones(3, 4, device=device)
    with pytest.raises(ValueError, match=r"\(..., 5, depth\)"):
        layer(x, x, x, attn_mask=a.pattern)
    with pytest.raises(TypeError, match="SparsityPattern"):
        layer(x, x, x, attn_mask=a @ a.t())
