"""The choice of backend: by rule, and by sl.tune on a made-up clock."""

import copy

import pytest
import torch
from torch import nn

import sparselayers as sl
from sparselayers.inference import tuning
from sparselayers.ops.backends import BACKENDS
from sparselayers.ops.backends.native import break_even


@pytest.fixture
def used(monkeypatch):
    """The (backend, product) of each call."""
    calls, fused = [], {"spmm_gradients": ["sddmm", "spmm_t"], "linear": ["spmm"]}

    def spy(backend, product):
        original = getattr(backend, product)

        def recording(*arguments):
            calls.extend((backend.name, each) for each in fused.get(product, [product]))
            return original(*arguments)

        monkeypatch.setitem(vars(backend), product, recording)

    for backend in BACKENDS.values():
        for product in ("spmm", "spmm_t", "sddmm"):
            spy(backend, product)
    spy(BACKENDS["native"], "spmm_gradients")  # the others make it of two products
    spy(BACKENDS["native"], "linear")
    return calls


@pytest.fixture
def favour(monkeypatch):
    """Runs each step for real, but makes the named backend the fastest."""
    real = tuning._time

    def set_favourite(favourite):
        def made_up(step, backend, device):
            real(step, backend, device)
            return 1 if backend == favourite else 2

        monkeypatch.setattr(tuning, "_time", made_up)

    return set_favourite


def small_model():
    return nn.Sequential(
        sl.SparseLinear(12, 16, sparsity=0.5),
        nn.BatchNorm1d(16),
        nn.Dropout(),
        sl.SparseLinear(16, 4, sparsity=0.5),
    )


@pytest.fixture
def processor(request, monkeypatch):
    """Imitates what torch says of the processor, and of its BLAS."""
    features = dict.fromkeys(request.param.split(), True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.__config__, "show", lambda: f"BLAS_INFO={request.param}")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: "accelerate" not in features)
    monkeypatch.setattr(break_even, "_rates", break_even._rates.__wrapped__)


@pytest.mark.parametrize(
    ("processor", "sparsity", "rows", "dtype", "expected"),
    [
        ("avx2", 0.01, 2048, torch.float32, "dense"),
        ("avx2", 0.01, 8, torch.float32, "native"),
        ("avx2", 0.0, 8, torch.float32, "dense"),
        ("avx2", 0.0, 1, torch.bfloat16, "dense"),
        ("avx2", 0.0, 2048, torch.bfloat16, "native"),
        ("avx2", 0.6, 2048, torch.float32, "native"),
        ("avx512_bf16", 0.1, 2048, torch.bfloat16, "dense"),
        ("avx512_bf16", 0.7, 2048, torch.bfloat16, "native"),
        ("avx512_bf16", 0.1, 2048, torch.float16, "native"),
        ("avx512_bf16 amx_bf16", 0.7, 2048, torch.bfloat16, "dense"),
        ("avx512_bf16 amx_bf16", 0.7, 8, torch.bfloat16, "native"),
        ("avx512_bf16 amx_bf16", 0.95, 2048, torch.bfloat16, "native"),
        ("amx_fp16", 0.7, 2048, torch.float16, "dense"),
        ("accelerate bf16", 0.7, 2048, torch.float32, "dense"),
        ("accelerate bf16", 0.9, 2048, torch.float32, "native"),
        ("accelerate bf16", 0.1, 2048, torch.bfloat16, "native"),
    ],
    indirect=["processor"],
)
@pytest.mark.usefixtures("processor")
def test_dense_serves_where_it_is_faster_in_both_passes(used, sparsity, rows, dtype, expected):
    layer = sl.SparseLinear(20, 30, sparsity=sparsity, dtype=dtype)
    layer(torch.randn(rows, 20, dtype=dtype, requires_grad=True)).sum().backward()
    assert sorted(used) == [(expected, "sddmm"), (expected, "spmm"), (expected, "spmm_t")]


@pytest.mark.parametrize("favourite", ["native", "torch", "dense"])
def test_tune_keeps_the_fastest(used, favour, favourite):
    model, x = small_model().eval(), torch.randn(8, 12)
    before = model(x)
    favour(favourite)
    assert sl.tune(model, x) == {"0": favourite, "3": favourite}
    used.clear()
    torch.testing.assert_close(model(x), before)
    assert used == [(favourite, "spmm")] * 2


def test_the_choice_is_not_saved_and_yields_to_use_backend(used, favour):
    model, x = small_model(), torch.randn(8, 12)
    favour("torch")
    sl.tune(model, x)
    used.clear()
    copy.deepcopy(model)(x)
    with sl.use_backend("dense"):
        model(x)
    assert [name for name, _ in used] == ["native", "native", "dense", "dense"]


@pytest.mark.parametrize("training", [False, True])
def test_backward_is_timed_only_in_training(used, training):
    sl.tune(small_model().train(training), (torch.randn(8, 12),))
    assert (("dense", "sddmm") in used) == training


def test_tuning_leaves_the_model_and_the_generator_as_they_were():
    model, x = small_model(), torch.randn(8, 12)
    model[2].eval()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    parameters = list(model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        sl.tune(model, {"input": x})
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert [module.training for module in model] == [True, True, False, True]
    assert all(
        a is b and a.grad is None for a, b in zip(parameters, model.parameters(), strict=True)
    )


def test_a_layer_whose_parent_uses_its_weight_is_tuned(used, favour):
    model, x = nn.MultiheadAttention(8, 2), torch.randn(5, 3, 8)
    sl.sparsify(model, {"types": "Linear", "sparsity": 0.5})
    favour("torch")
    assert sl.tune(model, (x, x, x)) == {"out_proj": "torch"}
    used.clear()
    model(x, x, x)
    assert used == [("torch", "spmm")]


def test_hooks_see_the_example_once_and_none_of_the_trials():
    layer, seen = sl.SparseLinear(12, 4, sparsity=0.5), []
    layer.register_forward_pre_hook(lambda _, args: args[0].repeat(1, 2))
    layer.register_forward_hook(lambda _, args, output: seen.append(output.shape))
    sl.tune(layer, torch.randn(8, 6))
    assert seen == [(8, 4)]


def test_compiled_models_are_tuned_under_the_names_of_the_report():
    model, x = small_model(), torch.randn(8, 12)
    model[0].compile(backend="eager", fullgraph=True)
    with torch.no_grad():
        model.eval()(x)
    assert list(sl.tune(torch.compile(model, backend="eager"), x)) == ["0", "3"]


def test_dense_is_not_tried_where_it_would_take_far_more_memory(used):
    sl.tune(sl.SparseLinear(300, 300, sparsity=0.999), torch.randn(4, 300))
    sl.tune(sl.SparseBmm(40, 8, 8, sparsity=0.9), torch.randn(40, 8, 3))
    assert {name for name, _ in used} == {"native", "torch"}


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="no SparseLinear"):
        sl.tune(nn.Linear(2, 2), torch.ones(2))
    with pytest.raises(TypeError, match="got str"):
        sl.tune(small_model(), "text")
    with sl.use_backend("dense"), pytest.raises(RuntimeError, match="would override"):
        sl.tune(small_model(), torch.ones(2, 12))
    with pytest.raises(ValueError, match="at least one row"):
        sl.tune(small_model(), torch.ones(0, 12))
    with pytest.raises(ValueError, match="'0' is on device meta"):
        sl.tune(small_model().to("meta"), torch.ones(2, 12))
    model = small_model()
    with pytest.raises(ValueError, match="12 features"):
        sl.tune(model, torch.ones(2, 5))
    assert model.training
    assert not model[0]._observers


def test_a_hopeless_backend_is_timed_less_but_a_slow_start_is_forgiven(monkeypatch):
    timed = []

    def made_up(step, backend, device):
        timed.append(backend)
        if backend == "torch":
            return 1000 if timed.count(backend) == 1 else 1
        return 2 if backend == "native" else 50

    monkeypatch.setattr(tuning, "_time", made_up)
    assert sl.tune(small_model()[:1], torch.randn(8, 12)) == {"0": "torch"}
    assert timed.count("dense") < timed.count("native") == timed.count("torch")
