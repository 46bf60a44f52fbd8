"""What attention and recurrent layers add to the life that test_every_kind.py follows."""

import copy
import io

import pytest
import torch
from oracle import mask_of
from stock_oracle import Twins, never_dense
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparselayers as sl
from sparselayers.nn.slot import sparse_slots

pytestmark = never_dense
CASES = {
    "lstm": ("LSTM", {"input_size": 8, "hidden_size": 12, "proj_size": 4, "bidirectional": True}),
    "gru": ("GRU", {"input_size": 8, "hidden_size": 8, "num_layers": 2, "batch_first": True}),
    "self": ("MultiheadAttention", {"embed_dim": 8, "num_heads": 2, "batch_first": True}),
    "cross": ("MultiheadAttention", {"embed_dim": 8, "num_heads": 2, "add_bias_kv": True}),
    "separate": ("MultiheadAttention", {"embed_dim": 8, "num_heads": 2, "kdim": 4, "vdim": 4}),
}
TYPES = ["Attention", "Recurrent"]


class Model(nn.Module):
    def __init__(self, case, layer):
        super().__init__()
        self.case, self.layer = case, layer

    def forward(self, input):
        if self.case in ("lstm", "gru"):
            return self.layer(input)[0]
        memory = input if self.case == "self" else input.flip(2)[..., : self.layer.kdim].cos()
        return self.layer(input, memory, memory, need_weights=False)[0]


@pytest.fixture(params=CASES)
def case(request):
    return request.param


def stock(case, **options):
    name, settings = CASES[case]
    torch.manual_seed(0)
    return Model(case, getattr(nn, name)(**settings, dtype=torch.float64, **options))


def sparse(case, **options):
    name, settings = CASES[case]
    return Model(case, getattr(sl, f"Sparse{name}")(**settings, dtype=torch.float64, **options))


def batch(seed=0, length=5):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(6, length, 8, dtype=torch.float64, generator=generator)


def called(module, input):
    return module(input)


def weights_of(model):
    return {name: each for name, each in model.named_parameters() if each.dim() == 2}


def masks_of(model):
    return {f"{path}.{slot.name}": mask_of(slot.pattern) for path, slot in sparse_slots(model)}


def top(scores, count):
    best = scores.flatten().topk(count).indices
    return torch.zeros(scores.numel(), dtype=torch.bool).index_fill(0, best, True).view_as(scores)


def test_a_rule_prunes_each_weight_and_densify_gives_the_stock_module_back(case):
    model, twin = stock(case), stock(case)
    report = sl.sparsify(model, {"types": TYPES, "sparsity": 0.75})
    assert list(report.layers) == [name.removesuffix(".weight") for name in weights_of(twin)]
    for weight in weights_of(twin).values():
        weight.data *= top(weight.abs(), weight.numel() // 4)
    assert_close(model(batch()), twin(batch()))
    assert type(sl.densify(model).layer) is type(twin.layer)
    assert vars(model.layer).keys() == vars(twin.layer).keys()
    assert list(model.state_dict()) == list(twin.state_dict())
    with torch.no_grad():
        assert torch.equal(copy.deepcopy(model).eval()(batch()), twin.eval()(batch()))


def test_types_linear_takes_only_linear_layers(case):
    model = nn.Sequential(stock(case), nn.Linear(8, 8))
    rule = {"types": "Linear", "sparsity": 0.5}
    assert set(sl.sparsify(model, rule).layers) - {"0.layer.out_proj"} == {"1"}


def test_from_dense_and_to_module(case):
    source = stock(case).layer.eval()
    layer = type(sparse(case).layer).from_dense(source, 0.75)
    assert (layer.sparsity, layer.training) == (0.75, False)
    for weight in weights_of(source).values():
        weight.data *= top(weight.abs(), weight.numel() // 4)
    assert_close(layer.to_module().state_dict(), source.state_dict(), rtol=0, atol=0)
    assert_close(list(layer.to_dense().values()), list(weights_of(source).values()))
    assert_close(Model(case, layer)(batch()), Model(case, source)(batch()))
    assert sparse(case, pattern=layer.pattern).layer.pattern == layer.pattern


@pytest.mark.parametrize(
    ("name", "sizes"), [("LSTM", (96, 64)), ("GRU", (96, 64)), ("MultiheadAttention", (96, 2))]
)
def test_a_new_layers_rows_are_as_strong_as_dense_ones(name, sizes):
    layer, dense = getattr(sl, f"Sparse{name}")(*sizes), getattr(nn, name)(*sizes)
    for own, other in zip(layer.to_module().parameters(), dense.parameters(), strict=True):
        assert_close(own.norm(), other.norm(), rtol=0.1, atol=0)


def test_files(case, tmp_path):
    model = sparse(case, sparsity=0.6)
    sl.save(model, tmp_path / "model")
    for blank in (
        stock(case),
        stock(case, device="meta"),
        sparse(case),
        sparse(case, device="meta"),
    ):
        assert torch.equal(sl.load(blank, tmp_path / "model")(batch()), model(batch()))


def test_copies_and_state_dicts(case):
    model, other, buffer = sparse(case, sparsity=0.6), sparse(case), io.BytesIO()
    other.load_state_dict(model.state_dict())
    torch.save(model, buffer)
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    for each in (other, loaded, copy.deepcopy(model)):
        assert torch.equal(each(batch()), model(batch()))
    state = model.state_dict()
    assert torch.equal(
        torch.func.functional_call(sparse(case, sparsity=0.6), state, batch()), model(batch())
    )


def test_the_meta_device(case, deterministic):
    model, input = sparse(case, device="meta", sparsity=0.5), batch().to("meta").requires_grad_()
    model(input).sum().backward()
    assert input.grad.shape == input.shape
    model.zero_grad()
    model.to_empty(device="cpu").layer.reset_parameters()
    assert model.layer.sparsity == 0.5
    assert_close(model(batch()), Model(case, model.layer.to_module())(batch()))


def test_a_recipe_builds_it(case):
    name, settings = CASES[case]
    (layer,) = sl.build({"model": [{"type": f"Sparse{name}", **settings, "sparsity": "75%"}]})
    assert layer.sparsity == 0.75
    assert repr(layer.to_module()) == repr(stock(case).layer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(case, dtype):
    model, twin = sparse(case, sparsity=0.5).float(), stock(case)
    twin.layer = model.layer.to_module().double()
    with torch.autocast("cpu", torch.bfloat16):
        output = model(batch().to(dtype))
    assert output.dtype == torch.bfloat16
    for each in (output, expected := twin(batch())):
        each.sin().sum().backward()
    assert_close(output.double(), expected, rtol=0, atol=0.03)
    for name, mask in masks_of(model).items():
        slopes = twin.get_parameter(name).grad[mask]
        key = name.removesuffix("weight") + "values" if "out_proj" in name else f"{name}_values"
        assert (model.get_parameter(key).grad - slopes).norm() < 0.05 * slopes.norm()


@pytest.mark.parametrize(
    ("case", "part"),
    [("lstm", "weight"), ("cross", "weight"), ("gru", "_ih_"), ("separate", "k_proj")],
)
@pytest.mark.slow
def test_compile(case, part):
    torch.compiler.reset()
    twins = Twins(stock(case), lambda name: part in name)
    compiled = torch.compile(twins.sparse, backend="aot_eager", fullgraph=True)
    twins.check(called, batch(length=3), sparse=compiled)


@pytest.mark.parametrize("case", ["gru", "cross"])
@pytest.mark.slow
def test_compiled_code_follows_a_new_pattern_and_length(case):
    torch.compiler.reset()
    model = sparse(case, sparsity=0.5)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        for length, sparsity in [(3, 0.5), (3, 0.5), (5, 0.7), (4, 0.8)]:
            model.load_state_dict(sparse(case, sparsity=sparsity).state_dict())
            assert_close(compiled(batch(length=length)), model(batch(length=length)))


@pytest.mark.parametrize(
    ("case", "strict"), [("lstm", False), ("gru", True), ("cross", False), ("cross", True)]
)
@pytest.mark.slow
def test_export_takes_any_length_and_batch(case, strict):
    model, buffer = sparse(case, sparsity=0.5), io.BytesIO()
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    with torch.no_grad():
        program = torch.export.export(model, (batch(),), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, buffer)
    loaded, input = torch.export.load(io.BytesIO(buffer.getvalue())).module(), batch(1, 7)[:3]
    results = loaded(input.requires_grad_()), model(input)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(each.sin().sum(), input) for each in results))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(case, reentrant):
    model, input = sparse(case, sparsity=0.5), batch().requires_grad_()
    twin = copy.deepcopy(model)
    checkpoint(model, input, use_reentrant=reentrant).sin().sum().backward()
    twin(input).sin().sum().backward()
    assert_close(*([each.grad for each in m.parameters()] for m in (model, twin)))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace(case):
    model = sparse(case, sparsity=0.5)
    assert_close(torch.jit.trace(model, batch())(batch(1)), model(batch(1)))


def test_a_backward_after_a_new_pattern_raises(case):
    model = sparse(case, sparsity=0.5)
    output = model(batch())
    model.load_state_dict(sparse(case, sparsity=0.5).state_dict())
    with pytest.raises(RuntimeError, match=r"pattern changed|inplace operation"):
        output.sum().backward()


def test_a_mask_of_torchs_pruning_becomes_a_pattern():
    model = stock("gru")
    prune.l1_unstructured(model.layer, "weight_hh_l1", 0.75)
    expected = model(batch())
    assert list(sl.sparsify(model, {"types": TYPES, "sparsity": 0}).layers)
    assert model.layer.pattern["weight_hh_l1"].sparsity == 0.75
    assert_close(model(batch()), expected)
    assert_close(sl.densify(model)(batch()), expected)


def test_parents_can_read_but_not_write_the_weights():
    layer = sl.SparseLSTM(4, 6)
    layer.flatten_parameters()
    assert [each.shape for each in layer.all_weights[0]] == [(24, 4), (24, 6), (24,), (24,)]
    with pytest.raises(RuntimeError, match="read-only"):
        nn.init.zeros_(layer.weight_hh_l0)
    with pytest.raises(AttributeError, match="weight_hh_l0_values"):
        layer.weight_hh_l0 = torch.zeros(24, 6)
