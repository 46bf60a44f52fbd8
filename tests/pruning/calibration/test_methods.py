import pytest
import torch
from calibration_oracle import (
    correlated,
    damped_hessian,
    mask_of,
    output_error,
    run,
    run_layer,
    surgeon,
    wanda_half,
    wanda_scores,
    weight_of,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.nn.slot import Slot
from sparselayers.pruning.methods import METHODS, Job
from sparselayers.pruning.methods.moments import Moments
from sparselayers.pruning.methods.sparsegpt import factorise

every_method = pytest.mark.parametrize("method", ["wanda", "sparsegpt", "admm"])


def test_wanda_keeps_each_rows_best_and_changes_no_value():
    layer, inputs = nn.Linear(20, 7), correlated(50, 20)
    mask, weight = run_layer(layer, inputs, "wanda", 70)
    assert torch.equal(mask, wanda_half(weight_of(layer), inputs))
    assert torch.equal(weight, weight_of(layer) * mask)


def test_wanda_gives_the_remainder_to_the_best_next_weights():
    layer, inputs = nn.Linear(20, 7), correlated(50, 20)
    mask, _ = run_layer(layer, inputs, "wanda", 73)
    eleventh = wanda_scores(weight_of(layer), inputs).sort(descending=True).values[:, 10]
    assert torch.equal(mask.sum(1), 10 + (eleventh >= eleventh.topk(3).values[-1]))


def test_wanda_two_of_four():
    layer, inputs = nn.Linear(20, 7), correlated(50, 20)
    mask, _ = run_layer(layer, inputs, "wanda", 70, "n:m", 2, 4)
    groups = wanda_scores(weight_of(layer), inputs).view(-1, 4)
    assert torch.equal(mask.view(-1, 4), groups > groups.median(1, keepdim=True).values)


@pytest.mark.parametrize("structure", [("unstructured", 1, 1), ("block", 2, 3)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_sparsegpt_adjusts_as_the_surgeon_does(structure, dtype, tolerance):
    layer, inputs = nn.Linear(270, 6, dtype=dtype), correlated(400, 270).to(dtype)
    mask, weight = run_layer(layer, inputs, "sparsegpt", 540, *structure)
    _, expected = surgeon(weight_of(layer), inputs, mask)
    assert_close(weight.double(), expected, atol=tolerance, rtol=0)
    blocks = mask.view(-1, structure[1], 270 // structure[2], structure[2])
    assert torch.equal(blocks.any((1, 3)), blocks.all((1, 3)))


def test_sparsegpt_chooses_by_the_surgeons_cost():
    layer, inputs = nn.Linear(24, 9).double(), correlated(60, 24).double()
    hessian = damped_hessian(inputs)
    diagonal = torch.stack([torch.linalg.inv(hessian[j:, j:])[0, 0] for j in range(24)])
    costs = weight_of(layer) ** 2 / diagonal
    mask, _ = run_layer(layer, inputs, "sparsegpt", 108)
    assert torch.equal(mask, costs > costs.median())


@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 3)])
def test_sparsegpt_n_of_m_matches_the_surgeon(n, m):
    layer, inputs = nn.Linear(144, 5).double(), correlated(200, 144).double()
    mask, weight = run_layer(layer, inputs, "sparsegpt", 720 * n // m, "n:m", n, m)
    expected_mask, expected = surgeon(weight_of(layer), inputs, n_of_m=(n, m))
    assert torch.equal(mask, expected_mask)
    assert_close(weight, expected)


def test_sparsegpt_beats_wanda_which_beats_magnitude():
    layer, inputs = nn.Linear(160, 40), correlated(500, 160)
    dense = weight_of(layer)
    errors = [
        output_error(dense, run_layer(layer, inputs, method, 3200)[1], inputs)
        for method in ("sparsegpt", "wanda")
    ]
    magnitude = output_error(dense, dense * (dense.abs() > dense.abs().median()), inputs)
    assert 2 * errors[0] < errors[1] < magnitude


def test_sparsegpt_makes_up_for_the_zeros_of_a_sparse_layer():
    layer = sl.SparseLinear(150, 6, sparsity=0.5, dtype=torch.float64)
    inputs = correlated(300, 150).double()
    mask, weight = run_layer(layer, inputs, "sparsegpt", 200)
    assert not (mask & ~mask_of(layer.pattern)).any()
    assert_close(weight, surgeon(weight_of(layer), inputs, mask)[1])


@every_method
@given(
    structure=st.sampled_from([("unstructured", 1, 1), ("n:m", 1, 4), ("block", 2, 2)]),
    sparsity=st.sampled_from([0.0, 0.3, 0.9]),
    share=st.floats(0, 1),
    features=st.sampled_from([4, 12, 132]),
    has_ties=st.booleans(),
)
def test_the_count_is_exact_and_zeros_stay(method, structure, sparsity, share, features, has_ties):
    torch.manual_seed(0)
    layer, inputs = sl.SparseLinear(features, 4, sparsity=sparsity), correlated(20, features)
    if has_ties:
        layer.values.data.sign_().relu_()
        inputs = torch.ones_like(inputs)
    nnz = round(share * layer.nnz)
    mask, weight = run_layer(layer, inputs, method, nnz, *structure)
    assert mask.sum() == nnz
    assert not (mask & ~mask_of(layer.pattern)).any()
    assert weight.isfinite().all()


@every_method
def test_steps_towards_n_of_m_arrive(method):
    layer, inputs = sl.SparseLinear(136, 5, sparsity=0), correlated(60, 136)
    for nnz in (601, 433, 340):
        mask, weight = run_layer(layer, inputs, method, nnz, "n:m", 2, 4)
        layer = sl.SparseLinear.from_sparse(weight.to_sparse())
    assert (mask.view(-1, 4).sum(1) == 2).all()


@every_method
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_only_rounded_at_the_end(method, dtype):
    # The squares of these inputs overflow float16.
    layer, inputs = nn.Linear(32, 8, dtype=dtype), (300 * correlated(64, 32)).to(dtype)
    mask, weight = run_layer(layer, inputs, method, 128)
    expected_mask, expected = run_layer(layer.float(), inputs.float(), method, 128)
    assert torch.equal(mask, expected_mask)
    assert torch.equal(weight, expected.to(dtype))


def test_an_adjusted_weight_does_not_overflow_half_precision():
    layer = nn.Linear(2, 1, dtype=torch.float16)
    layer.weight.data = torch.tensor([[5e4, 6e4]]).half()
    _, weight = run_layer(layer, torch.full((4, 2), 1e-2).half(), "sparsegpt", 1)
    assert weight.tolist() == [[0, torch.finfo(torch.float16).max]]


@every_method
def test_dead_inputs_go_first(method):
    layer, inputs = nn.Linear(256, 4, bias=False), torch.randn(600, 256)
    layer.weight.data.sign_()
    inputs[:, :128] = 0
    mask, weight = run_layer(layer, inputs, method, 512)
    assert mask[:, 128:].all()
    assert_close(weight[:, 128:], weight_of(layer)[:, 128:])


@every_method
def test_inputs_that_are_all_zero_leave_magnitude_to_decide(method):
    layer = nn.Linear(16, 1)
    _, weight = run_layer(layer, torch.zeros(5, 16), method, 8)
    dense = weight_of(layer)
    assert_close(weight, dense * (dense.abs() > dense.abs().median()))


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_a_singular_hessian_at_any_scale(scale):
    layer, inputs = nn.Linear(40, 6), scale * torch.randn(3, 40)
    mask, weight = run_layer(layer, inputs, "sparsegpt", 120)
    assert_close(weight.double(), surgeon(weight_of(layer), inputs, mask)[1], atol=1e-3, rtol=0)


def test_damping_rises_until_the_hessian_factorises():
    hessian = torch.tensor([[1.0, 1.05], [1.05, 1.0]])
    factor = factorise(hessian)
    assert_close(factor @ factor.t(), hessian + 0.11 * torch.eye(2))


def test_moments_across_tiles():
    inputs = torch.randn(30, 800, dtype=torch.float64)
    moments = Moments(800, True, inputs)
    for rows in inputs.split(16):
        moments.add(rows)
    assert_close(moments.hessian(), inputs.t() @ inputs)


@every_method
def test_conv1d_is_pruned_as_its_transpose(method):
    conv = pytest.importorskip("transformers.pytorch_utils").Conv1D(6, 20)
    linear, inputs = nn.Linear(20, 6), correlated(40, 20)
    linear.weight.data = conv.weight.data.t().contiguous()
    assert_close(run_layer(conv, inputs, method, 50), run_layer(linear, inputs, method, 50))


@every_method
@pytest.mark.parametrize(
    ("amount", "is_masked", "structure"),
    [(0.2, False, ()), (0.2, True, ("block", 2, 2)), (0.6, False, ("block", 2, 2))],
)
def test_the_zeros_of_a_stock_layer_stay(method, amount, is_masked, structure):
    layer, inputs = nn.Linear(300, 6), correlated(40, 300)
    with torch.no_grad():
        earlier = prune.random_unstructured(layer, "weight", amount).weight_mask
    if not is_masked:
        prune.remove(layer, "weight")
    mask, _ = run_layer(layer, inputs, method, 600, *structure)
    assert not (mask & (earlier == 0)).any()


@every_method
@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_callers_mode_changes_nothing(method, mode):
    layer, inputs = sl.SparseLinear(140, 6, sparsity=0.1), correlated(64, 140)
    expected = run_layer(layer, inputs, method, 300)
    with mode():
        actual = run(layer, [Job("", Slot(layer), METHODS[method], 300)], inputs.split(16))[""]
    assert_close(actual, expected, atol=0, rtol=0)
