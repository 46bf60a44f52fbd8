"""Each Triton kernel on its own, whichever the backend would pick. Run when --backends names it."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from contract import test_cuda_graphs as graphs
from contract import test_primitives as primitives
from contract.test_primitives import both_layouts, check_products, random_mask
from gpu_samples import input_on, sparse_sample
from oracle import assert_rounded, exact, pattern_of, scatter
from triton_interpreter import bounds_checked
from triton_interpreter import module_of_kernels as module

import sparselayers as sl
from sparselayers import ops
from sparselayers.ops.backends import BACKENDS
from sparselayers.ops.backends.choice import choose, worth_timing
from sparselayers.ops.backends.triton import backend as triton_backend

pytestmark = pytest.mark.only_on("triton")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def _on_triton_within_bounds(device):
    bounds = bounds_checked() if device.type == "cpu" else contextlib.nullcontext()
    with sl.use_backend("triton"), bounds:
        yield


@pytest.fixture
def tiles(monkeypatch):
    monkeypatch.setattr(module("products"), "takes_tiles", lambda *_: True)


@pytest.fixture(params=["gathering", "tiles"])
def kernels(request, monkeypatch):
    monkeypatch.setattr(module("products"), "takes_tiles", lambda *_: request.param == "tiles")


@pytest.fixture
def launches(monkeypatch):
    """The name, grid and arguments of each."""
    found, launch = [], module("launching").launch

    def recording(kernel, grid, *arguments, **constants):
        found.append((kernel.__name__, grid, arguments))
        launch(kernel, grid, *arguments, **constants)

    for name in ("bitmap", "gathering", "tiles"):
        monkeypatch.setattr(module(name), "launch", recording)
    return found


def test_a_step_on_each_kernel(kernels, device):
    check_products(random_mask(37, 70, 0.6), 17, True, device)


@pytest.mark.parametrize(
    ("block", "sizes", "batch_first", "dtype"),
    [
        ("one row", (6, 400, 1), True, torch.bfloat16),
        ("few rows", (3, 400, 9), True, torch.float16),
        ("few rows", (3, 400, 9), False, torch.float32),
        ("few entries", (35, 40, 5), True, torch.float64),
        ("wide", (9, 12, 72), False, torch.float16),
        ("wide", (9, 12, 65), False, torch.float32),
    ],
    ids=str,
)
def test_several_blocks_of_each_shape(device, block, sizes, batch_first, dtype):
    gathering, mask = module("gathering"), random_mask(*sizes[:2], 0.5)
    wide = gathering.is_wide(sizes[2], batch_first)
    taken = gathering.product_block(sizes[0], int(mask.sum()), sizes[2], wide)
    assert taken is gathering.PRODUCT_BLOCKS[block]
    check_products(mask, sizes[2], batch_first, device, dtype)


@both_layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(136, 72, 136), (67, 131, 129)], ids=["aligned", "odd"])
def test_several_tiles(tiles, device, batch_first, dtype, sizes):
    check_products(random_mask(*sizes[:2], 0.3), sizes[2], batch_first, device, dtype)


@both_layouts
def test_tiles_of_any_strides(tiles, device, batch_first):
    for make in primitives.STRIDES:
        check_products(random_mask(16, 24, 0.3), 8, batch_first, device, torch.float16, [make] * 4)


def test_full_empty_and_lopsided_tiles(tiles, device):
    for mask in primitives.lopsided_masks(131, 97).values():
        check_products(mask, 9, True, device, torch.float16)


@pytest.mark.parametrize("transpose", [False, True])
def test_more_tiles_than_one_search_finds(tiles, device, monkeypatch, transpose):
    monkeypatch.setattr(module("launching"), "ENOUGH_PROGRAMS", 1)
    mask = random_mask(9, 70 * 32, 0.3) & (torch.rand(70) < 0.3).repeat_interleave(32)
    mask[0, [0, 31 * 32, 32 * 32, -1]] = True
    check_products(mask.t() if transpose else mask, 9, True, device, torch.float16)


@both_layouts
def test_sums_that_are_split(kernels, device, launches, monkeypatch, batch_first):
    monkeypatch.setattr(module("launching"), "SHORTEST_PART", 8)
    width = 70 if not batch_first or module("products").takes_tiles() else 17
    check_products(random_mask(40, 70, 0.05), width, batch_first, device, torch.float16)
    splitting = [grid for _, grid, _ in launches if len(grid) == 2]
    assert min(parts for _, parts in splitting) > 1


@pytest.mark.parametrize(
    ("dtype", "batch_first", "poison"),
    [(torch.float32, False, torch.inf), (torch.float16, True, torch.nan)],
    ids=str,
)
def test_tiles_keep_non_finite_numbers_from_absent_weights(
    tiles, device, dtype, batch_first, poison
):
    primitives.test_non_finite_numbers_follow_stored_entries(
        "triton", device, dtype, batch_first, 5, poison
    )


def test_a_split_sum_keeps_them_away_too(tiles, device, monkeypatch):
    monkeypatch.setattr(module("launching"), "SHORTEST_PART", 8)
    mask = random_mask(6, 70, 0.3)
    mask[:, 40] = torch.arange(6) == 2
    pattern, x, bias = pattern_of(mask, device), torch.randn(9, 70), torch.randn(6)
    values = torch.rand(pattern.nnz) + 1
    expected = x @ scatter(mask, values).t() + bias
    x[3, 40] = expected[3, 2] = torch.inf
    result = ops.spmm(pattern, *(each.to(device) for each in (values, x, bias)), batch_first=True)
    torch.testing.assert_close(result.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_float32_keeps_all_its_bits(kernels, device):
    pattern, ones = pattern_of(torch.eye(40, dtype=torch.bool), device), torch.ones(40).to(device)
    x = torch.randn(24, 40, device=device)
    assert torch.equal(ops.spmm(pattern, ones, x, batch_first=True), x)
    x[0, 0] = torch.finfo(x.dtype).max  # which is infinite in bfloat16
    assert torch.equal(ops.spmm(pattern, ones, x, batch_first=True), x)
    first_row = (torch.arange(24, device=device) == 0).float().unsqueeze(1).expand(-1, 40)
    assert torch.equal(ops.sddmm(pattern, first_row, x, batch_first=True), x[0])


def test_tf32_serves_only_where_torch_allows_it(tiles, device, request):
    precision_of = module("tiles").precision_of
    assert precision_of(torch.float32) == "bf16x6"
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert precision_of(torch.float32) == "tf32"
    layer, x = sl.SparseLinear(64, 48, device=device), torch.randn(32, 64, device=device)
    torch.testing.assert_close(
        exact(layer(x)),
        exact(x) @ exact(layer.to_dense()).t() + exact(layer.bias),
        rtol=0,
        atol=1e-2,
    )


@pytest.mark.parametrize(
    ("sparsity", "rows", "expected"),
    [
        (0.8, 1, {"_gather_product", "_gather_sample"}),
        (0.8, 8, {"_gather_product", "_gather_sample"}),
        (0.8, 128, {"_fill_bitmap", "_tile_product", "_tile_sample"}),
        (0.998, 16, {"_gather_product", "_gather_sample"}),
    ],
)
def test_the_kernels_follow_the_sizes_and_read_the_batch_in_place(
    device, launches, sparsity, rows, expected
):
    layer = sl.SparseLinear(128, 128, sparsity=sparsity, device=device, dtype=torch.bfloat16)
    x, upstream = torch.randn(2, rows, 128, device=device, dtype=torch.bfloat16)
    BACKENDS["triton"].why_missing(layer.pattern.device), launches.clear()
    output = layer(x.requires_grad_())
    (gradient, _) = torch.autograd.grad(output, (x, layer.values), upstream)
    assert {name for name, *_ in launches} == expected
    assert [name for name, *_ in launches].count("_fill_bitmap") <= 2  # one for both gradients
    given = [each for *_, arguments in launches for each in arguments if torch.is_tensor(each)]
    dense = {each.data_ptr() for each in given if each.dim() == 2 and each.dtype == x.dtype}
    assert dense == {each.data_ptr() for each in (x, output, upstream, gradient)}


@both_layouts
@pytest.mark.parametrize("spoilt", [0, 1], ids=["offsets", "columns"])
def test_spoilt_indices_lead_nowhere_outside(device, batch_first, spoilt):
    gathering, tiles, bitmap_of = module("gathering"), module("tiles"), module("bitmap").bitmap_of
    pattern = pattern_of(random_mask(12, 40, 0.9), device)
    indices, nnz = [pattern.crow_indices, pattern.col_indices], pattern.nnz
    checks = gathering.checks_of(*indices)
    nonsense = torch.tensor([-(2**31), -1, 0, 5, 39, 40, 127, nnz, nnz + 1, 2**31 - 1])
    indices[spoilt] = nonsense[torch.randint(10, indices[spoilt].shape)].to(indices[spoilt])
    values, bitmap = torch.randn(nnz, device=device), bitmap_of(*indices, 40)
    for width in (1, 17):
        left, right = (torch.randn((width, n) if batch_first else (n, width)) for n in (12, 40))
        left, right = left.to(device), right.to(device)
        gathering.multiply(*indices, checks, (values, right, None), batch_first)
        gathering.sample(*indices, left, right, batch_first)
        tiles.multiply(bitmap, (values, right, None), 12, batch_first, False)
        tiles.multiply(bitmap, (values, left, None), 40, batch_first, True)
        tiles.sample(bitmap, nnz, left, right, batch_first)
    assert not checks[1]


@pytest.mark.parametrize("shape", [(3, 3), (4, 40)], ids=str)
def test_a_product_notices_two_columns_that_are_swapped(device, shape):
    gathering, pattern = module("gathering"), pattern_of(torch.ones(shape).bool(), device)
    crow, col = pattern.crow_indices, pattern.col_indices.clone()
    operands = torch.ones(pattern.nnz, device=device), torch.ones(1, shape[1], device=device)
    checks = gathering.checks_of(crow, col)
    gathering.multiply(crow, col, checks, (*operands, None), True)
    assert checks[1]
    col[-2:] = col[-2:].flip(0)
    gathering.multiply(crow, col, checks, (*operands, None), True)
    assert not checks[1]


def test_the_check_of_bounds_sees_a_read_too_far(device):
    gathering, pattern = module("gathering"), pattern_of(torch.ones(2, 5).bool(), device)
    indices, values = (pattern.crow_indices, pattern.col_indices), torch.ones(10, device=device)
    operands = values[:9], torch.ones(1, 5, device=device), None
    is_checked = device.type == "cpu"
    with pytest.raises(Exception, match="bounds") if is_checked else contextlib.nullcontext():
        gathering.multiply(*indices, gathering.checks_of(*indices), operands, True)


@both_layouts
def test_offsets_beyond_32_bits(kernels, device, batch_first):
    """On the CPU, the pages that nothing touches take no memory."""
    memory = torch.empty(2**31 + 64, dtype=torch.float16, device=device)
    starts = iter((0, 32))

    def far_apart(shape, **_):
        return memory.as_strided(shape, (2**27, 1), next(starts)).normal_()

    makers = [primitives.contiguous, far_apart, far_apart, primitives.contiguous]
    check_products(random_mask(17, 17, 0.5), 17, batch_first, device, torch.float16, makers)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_large_layer_is_right_and_repeats_exactly(kernels, device, dtype):
    mask = random_mask(2048, 4096, 0.1)
    pattern, x = pattern_of(mask, device), torch.randn(300, 4096, device=device, dtype=dtype)
    values = torch.randn(pattern.nnz, device=device, dtype=dtype)
    first, *others = (ops.spmm(pattern, values, x, batch_first=True) for _ in range(5))
    weight = scatter(mask, exact(values)).t()
    assert_rounded(first, exact(x) @ weight, exact(x).abs() @ weight.abs())
    assert all(torch.equal(first, other) for other in others)


def test_threads_share_the_kernels(device):
    """As the replicas of nn.DataParallel do."""
    layer, batches = sl.SparseLinear(80, 24, sparsity=0.5, device=device), torch.randn(3, 2, 80)

    def forward(x):
        with sl.use_backend("triton"):
            return layer(x.to(device))

    with ThreadPoolExecutor(len(batches)) as threads:
        found = torch.stack(list(threads.map(forward, batches)))
    expected = exact(batches) @ exact(layer.to_dense()).t() + exact(layer.bias)
    torch.testing.assert_close(exact(found), expected, rtol=1e-5, atol=1e-5)


def test_it_is_timed_on_a_gpu_and_never_a_default(device):
    pattern = sl.SparseLinear(64, 64, device=device).pattern
    assert ("triton" in worth_timing(pattern, torch.bfloat16)) == (device.type == "cuda")
    assert choose("auto", pattern, torch.bfloat16, 64).name != "triton"


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_SIZE", "8 rows, columns, entries"), ("MAX_ELEMENTS", "got 27")]
)
def test_sizes_beyond_the_limits_are_refused(device, monkeypatch, limit, message):
    monkeypatch.setattr(triton_backend, limit, 8)
    with pytest.raises(RuntimeError, match=message):
        sl.SparseLinear(7, 9, device=device)(torch.randn(3, 7, device=device))


class InterpretersPool(graphs.Pool):
    """The interpreter views each argument's storage anew, and leaves the views in a cycle."""

    def saw(self, func, args, kwargs, result):
        if func.overloadpacket is not torch.ops.aten.set_:
            super().saw(func, args, kwargs, result)

    def strays(self, results):
        gc.collect()
        return super().strays(results)


@pytest.mark.usefixtures("gpu")
def test_a_graph_may_hold_each_kernel(kernels, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(graphs, "Pool", InterpretersPool)
    imitation, model = graphs.Imitation(monkeypatch, device), sparse_sample("linear", device)
    compiled = imitation.compile(model)
    graphs.assert_steps_alike(model, compiled, input_on(device))
    imitation.captures, imitation.operations = True, set()
    graphs.assert_steps_alike(model, compiled, input_on(device, 1))
    assert imitation.operations
    assert not imitation.operations & {"sort", "cumsum"}


@pytest.mark.cuda
def test_a_real_graph_holds_each_kernel(kernels, device):
    graphs.test_real_graphs(device, "linear")
