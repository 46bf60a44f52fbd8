"""Sparse experts against transformers' own loop over masked dense ones."""

import copy
import io
import pickle
import types

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.moe import use_experts_implementation

import sparselayers as sl
from sparselayers.nn.layers.experts import routers

pytestmark = pytest.mark.filterwarnings("error:.*builds the dense")
RULE = {"types": "Experts", "sparsity": 0.75}


def layouts():
    """Classes that between them have every option of the interface."""
    from transformers.models.aria.modeling_aria import AriaExperts
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

    return {
        "plain": MixtralExperts,
        "transposed": AriaExperts,
        "biased and interleaved": GptOssExperts,
        "no gate": NemotronHExperts,
        "post norm": Normed,
    }


@use_experts_implementation(has_gate=False, has_post_expert_norm=True)
class Normed(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.up_proj = nn.Parameter(torch.empty(config.num_experts, 12, 8))
        self.down_proj = nn.Parameter(torch.empty(config.num_experts, 8, 12))
        self.scales = nn.Parameter(torch.empty(config.num_experts))
        self.act_fn = nn.Tanh()

    def _apply_post_expert_norm(self, rows, ids):
        return rows.softmax(-1) * self.scales[ids, None]

    def forward(self, tokens, ids, shares):
        inner = torch.einsum("tkoi,ti->tko", self.up_proj[ids], tokens).tanh()
        rows = torch.einsum("tkoi,tki->tko", self.down_proj[ids], inner)
        return (self._apply_post_expert_norm(rows, ids) * shares[..., None]).sum(1)


def build(layout="plain", count=5, inner=12):
    config = types.SimpleNamespace(
        **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], count),
        **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], inner),
        **dict.fromkeys(["hidden_act", "mlp_hidden_act"], "silu"),
        hidden_size=8,
        moe_num_experts=count,
        moe_latent_size=None,
        swiglu_alpha=1.7,
        swiglu_limit=2.0,
        _experts_implementation="eager",
    )
    experts, generator = layouts()[layout](config).double(), torch.Generator().manual_seed(0)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.5, generator=generator)
    return experts


def routed(tokens=9, among=(0, 1, 3, 4), dtype=torch.float64):
    ids = torch.tensor(among)[torch.rand(tokens, len(among)).argsort(1)[:, :2]]
    features, shares = torch.randn(tokens, 8, dtype=dtype), torch.rand(tokens, 2, dtype=dtype)
    return features.requires_grad_(), ids, shares.requires_grad_()


def pruned(layout="plain"):
    experts, twin = build(layout), build(layout)
    sl.sparsify(experts, RULE)
    for weight in (each for each in twin.parameters() if each.dim() == 3):
        weight.data *= weight.abs() > weight.abs().quantile(0.75)
    return experts, twin


def outputs_first(twin, tensor):
    return tensor.mT if twin.is_transposed else tensor


def check(run, experts, twin, inputs, twin_inputs=None):
    actual, expected = run(*inputs), twin(*(twin_inputs or inputs))
    assert_close(actual, expected)
    upstream, leaves = torch.randn_like(expected), [inputs[0], inputs[2]]
    ours = torch.autograd.grad(actual, [*experts.parameters(), *leaves], upstream)
    theirs = torch.autograd.grad(expected, [*twin.parameters(), *leaves], upstream)
    for own, other, like in zip(ours, theirs, [*twin.parameters(), *leaves], strict=True):
        if own.dim() != other.dim():
            other = outputs_first(twin, other)[outputs_first(twin, like) != 0]
        assert_close(own, other)


@pytest.fixture(params=["plain", "transposed", "biased and interleaved", "no gate", "post norm"])
def layout(request):
    return request.param


def test_outputs_and_gradients_match_masked_dense(layout, backend):
    experts, twin = pruned(layout)
    check(experts, experts, twin, routed())


def test_an_index_past_the_last_expert_chooses_none(layout):
    experts, twin = pruned(layout)
    features, ids, shares = routed(among=(0, 2, 5))
    check(experts, experts, twin, (features, ids, shares), (features, ids % 5, shares * (ids < 5)))


@pytest.mark.parametrize("options", [{"tokens": 0}, {"among": (5, 5)}])
def test_without_tokens_every_parameter_still_gets_a_gradient(layout, options):
    experts, _ = pruned(layout)
    output = experts(*routed(**options))
    output.sum().backward()
    assert not output.any()
    assert not any(parameter.grad.any() for parameter in experts.parameters())


def test_bad_routing_is_refused_and_keywords_are_taken():
    (experts, _), (features, ids, shares) = pruned(), routed()
    named = experts(features, top_k_weights=shares, top_k_index=ids)
    assert torch.equal(named, experts(features, ids, shares))
    with pytest.raises(IndexError, match="negative"):
        experts(features, ids - 1, shares)
    with pytest.raises(ValueError, match=r"\(tokens, k\)"):
        experts(features, ids[1:], shares[1:])
    with pytest.raises(ValueError, match="8 features"):
        experts(features[:, 1:], ids, shares)
    with pytest.raises(TypeError, match="as integers"):
        experts(features, ids.double(), shares)


def test_second_derivatives_and_forward_mode():
    (experts, _), (features, ids, shares) = pruned(), routed(3)
    function = lambda features: experts(features, ids, shares)  # noqa: E731
    assert torch.autograd.gradcheck(function, features, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, features, fast_mode=True)


class Work(TorchDispatchMode):
    """Counts the elements that operations make."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements += result.numel() if torch.is_tensor(result) and not func.is_view else 0
        return result


def test_the_work_grows_linearly_with_the_experts():
    work = {}
    for count in (4, 40):
        experts, inputs = build("biased and interleaved", count), routed(4 * count, range(count))
        sl.sparsify(experts, RULE)
        with Work() as work[count]:
            experts(*inputs).sum().backward()
    assert work[40].elements < 11 * work[4].elements


def test_one_weight_may_stay_dense():
    experts, twin = build(inner=6), build(inner=6)
    report = sl.sparsify(experts, {"types": "Experts", "structure": "2:4"})
    assert list(report.layers) == ["gate_up_proj"]
    groups = twin.gate_up_proj.data.view(-1, 4)
    groups.scatter_(1, groups.abs().argsort(1)[:, :2], 0)
    check(experts, experts, twin, routed())
    check(torch.compile(experts, backend="aot_eager", fullgraph=True), experts, twin, routed())


def test_blocks_are_whole(layout):
    experts = build(layout)
    sl.sparsify(experts, {**RULE, "structure": "4x2"})
    for weight in experts.to_dense().values():
        sizes = (weight != 0).unflatten(1, (-1, 4)).unflatten(3, (-1, 2)).sum((2, 4))
        assert sizes.unique().tolist() == [0, 8]


def test_copies_files_and_the_way_back(layout, tmp_path):
    (experts, twin), inputs = pruned(layout), routed()
    sl.save(experts, tmp_path / "file")
    other = build(layout)
    sl.sparsify(other, {**RULE, "sparsity": 0.5})
    other.load_state_dict(experts.state_dict())
    copies = copy.deepcopy(experts), pickle.loads(pickle.dumps(experts))
    for each in (*copies, other, sl.load(build(layout), tmp_path / "file")):
        assert type(each) is type(experts)
        assert torch.equal(each(*inputs), experts(*inputs))
    for stock in (experts.to_module(), sl.densify(experts)):
        assert type(stock) is type(twin)
        assert vars(stock).keys() == vars(twin).keys()
        assert_close(stock.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.sweep("export")
@pytest.mark.parametrize("tool", ["compile", "export", "trace"])
def test_one_graph_serves_any_routing(tool):
    experts, twin = pruned("biased and interleaved")
    if tool == "compile":
        graph = torch.compile(experts, backend="aot_eager", fullgraph=True)
    elif tool == "export":
        torch.export.save(torch.export.export(experts, routed()), file := io.BytesIO())
        graph = torch.export.load(file).module()
    else:
        graph = torch.jit.trace(experts, routed())
    check(graph, graph, twin, routed())
    with torch.compiler.set_stance("fail_on_recompile"):
        check(graph, graph, twin, routed(among=(2, 4)))


def test_the_ops_are_registered_rightly():
    (experts, _), bounds = pruned(), torch.tensor([0, 2, 2, 3, 6, 6])
    pattern, values = experts.pattern["down_proj"], experts.down_proj_values
    inputs, outputs = (torch.randn(7, n, dtype=torch.float64, requires_grad=True) for n in (12, 8))
    start = pattern.crow_indices, pattern.col_indices, 12, "auto", bounds
    cases = {"spmm": (values, inputs), "spmm_t": (values, outputs), "sddmm": (outputs, inputs)}
    for name, operands in cases.items():
        op = getattr(torch.ops.sparselayers, f"grouped_{name}")
        torch.library.opcheck(op, (*start, *operands), test_utils=["test_faketensor"])
        assert torch.autograd.gradcheck(op, (*start, *operands), fast_mode=True)


@pytest.mark.sweep
@pytest.mark.parametrize("is_compiled", [False, True])
def test_rigl_grows_where_the_dense_gradient_is_largest(is_compiled):
    experts, inputs = build("transposed", 3), routed(40, (0, 2))
    optimizer = torch.optim.SGD(experts.parameters(), 0.0)
    regrow = {"method": "rigl", "every": 1, "end": 100}
    pruner = sl.Pruner(experts, {**RULE, "regrow": regrow}, optimizer)
    twin, before = experts.to_module(), experts.pattern
    run = torch.compile(experts, backend="aot_eager", fullgraph=True) if is_compiled else experts
    for each in (run, twin):
        each(*inputs).sin().sum().backward()
    optimizer.step()
    pruner.step()
    for name, pattern in experts.pattern.items():
        old, new = (
            sl.SparseMatrix(each, torch.ones(each.nnz)).to_dense() != 0
            for each in (before[name], pattern)
        )
        slopes = getattr(twin, name).grad.mT.flatten(0, 1).abs()
        assert pattern.nnz == before[name].nnz
        assert slopes[new & ~old].min() >= slopes[~new & ~old].max()


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 40, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.MixtralConfig(**sizes, **heads, num_local_experts=4, initializer_range=0.3)
    return hf.MixtralForCausalLM(config).eval()


def test_a_whole_model_generates_and_goes_through_folders(tmp_path):
    model, prompt = mixtral(), torch.randint(3, 40, (2, 4))
    sl.sparsify(model, RULE)
    model.save_pretrained(tmp_path / "sparse")
    made = []

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            made.extend([result.dim()] if torch.is_tensor(result) and not result.is_meta else [])
            return result

    with Shapes():
        loaded = sl.hf.from_pretrained(tmp_path / "sparse")
    assert max(made) == 2
    assert torch.equal(loaded(prompt).logits, model(prompt).logits)
    sl.densify(model).save_pretrained(tmp_path / "dense")
    stock = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    options = {"max_new_tokens": 5, "min_new_tokens": 5}
    assert torch.equal(loaded.generate(prompt, **options), stock.generate(prompt, **options))


def test_routers_are_found_beside_their_experts():
    def names(model):
        return [name for name, module in model.named_modules() if module in routers(model)]

    assert names(mixtral()) == ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
    three = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    others = {"chooser": nn.Linear(8, 3), "shared": nn.Linear(8, 8)}
    assert names(nn.ModuleDict({"experts": three, **others})) == ["chooser"]
    assert names(nn.ModuleDict({"blocks": three, **others})) == []
    assert names(nn.ModuleDict({"blocks": three, "gate": nn.Linear(8, 3)})) == ["gate"]
    assert names(nn.ModuleDict({"blocks": three, "gate": nn.Linear(8, 8)})) == []
