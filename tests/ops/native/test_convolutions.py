"""What only the native convolutions promise: threads, no unfolded copy, and when they give way."""

import pytest
import torch
from convolution_oracle import LAYOUTS, Case, square, with_gradients
from torch.profiler import profile

from sparselayers.functional.convolution import convolution
from sparselayers.ops.backends.choice import choose
from sparselayers.ops.backends.geometry import Convolution


@pytest.fixture(autouse=True)
def _threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def native(case):
    pattern = case.pattern()
    return lambda x, values, bias: convolution(x, pattern, values, bias, case.geometry, "native")


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
@pytest.mark.parametrize(("size", "stride"), [(5, 1), (30, 1), (30, 2)])
@pytest.mark.parametrize("threads", [1, 3, 16])
def test_results_are_right_and_repeat_exactly_for_a_thread_count(threads, size, stride, layout):
    case = Case.of(square(3, stride, padding=1), (2, 64, size, size), 80)
    wide = case.operands()
    upstream = torch.randn_like(case.dense(*wide))
    expected = with_gradients(case.dense, wide, upstream)
    operands = LAYOUTS[layout](wide[0].float()), wide[1].float(), wide[2].float()
    torch.set_num_threads(threads)
    layer = native(case)
    first = with_gradients(layer, operands, upstream.float())
    torch.testing.assert_close(first, expected, rtol=1e-5, atol=2e-4, check_dtype=False)
    for _ in range(3):
        assert all(map(torch.equal, with_gradients(layer, operands, upstream.float()), first))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_tensor_is_allocated_but_the_results(layout):
    case = Case.of(square(3, padding=1), (2, 8, 20, 20), 6)
    input, values, bias = case.operands(torch.float32)
    layer, operands = native(case), (LAYOUTS[layout](input), values, bias)
    upstream = LAYOUTS[layout](torch.ones(2, 6, 20, 20))
    with_gradients(layer, operands, upstream)
    with profile(profile_memory=True) as profiled:
        results = with_gradients(layer, operands, upstream)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profiled.events())
    assert allocated == sum(result.nbytes for result in results)


@pytest.mark.parametrize(
    ("groups", "density", "dtype", "expected"),
    [
        (1, 0.3, torch.float32, "native"),
        (1, 0.9, torch.float32, "dense"),
        (128, 0.1, torch.float32, "dense"),
        (1, 0.9, torch.float16, "native"),
    ],
)
def test_dense_serves_low_sparsity_and_depthwise_layers(groups, density, dtype, expected):
    case = Case.of(square(3, padding=1, groups=groups), (8, 128, 28, 28), 128, density)
    whole = Convolution(case.geometry, (28, 28), False)
    *_, positions = whole.shapes(case.pattern().shape, 8)
    assert choose("auto", case.pattern(), dtype, positions, whole).name == expected
