"""Conversion in place, and back."""

import copy
import itertools
import sys

import pytest
import torch
from pruning.models import largest, linears, mask_of, mlp, train_step
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import sparselayers as sl
from sparselayers.nn.conversion.change import change
from sparselayers.nn.slot import Slot

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STOCK = {
    "linear": lambda: nn.Linear(8, 12),
    "no bias": lambda: nn.Linear(8, 12, bias=False),
    "subclass": lambda: nn.modules.linear.NonDynamicallyQuantizableLinear(8, 12),
    "conv1d": lambda: Conv1D(12, 8),
    "embedding": lambda: nn.Embedding(8, 12, padding_idx=1),
    "sparse gradient": lambda: nn.Embedding(8, 12, sparse=True),
    "bag": lambda: nn.EmbeddingBag(8, 12, mode="sum", padding_idx=2),
}


def masked_copy(dense, sparse):
    """`dense` with the weights that the same layers of `sparse` have left."""
    for name, layer in sparse.named_modules():
        if hasattr(layer, "values"):
            stock = dense.get_submodule(name)
            mask = mask_of(layer).t() if isinstance(stock, Conv1D) else mask_of(layer)
            stock.weight.data *= mask
    return dense


@pytest.mark.parametrize("kind", STOCK)
def test_a_root_module_is_converted_and_restored_as_the_same_objects(kind):
    module = STOCK[kind]().double().eval()
    reference, weight, attributes = copy.deepcopy(module), module.weight, set(vars(module))
    is_table = hasattr(module, "num_embeddings")
    input = torch.randint(8, (5, 3)) if is_table else torch.randn(5, 3, 8, dtype=torch.float64)
    sl.sparsify(module, {"sparsity": 0.75, "types": ["Linear", "Embedding", "EmbeddingBag"]})
    assert module.values is weight
    assert (module.nnz, module.training) == (24, False)
    expected = masked_copy(reference, module)(input)
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    output = module(input)
    output.backward(upstream)
    assert_close(output, expected)
    assert weight.grad.is_sparse == reference.weight.grad.is_sparse

    assert sl.densify(module) is module
    assert (type(module), set(vars(module))) == (type(reference), attributes)
    assert module.weight is weight
    assert list(module.state_dict()) == list(reference.state_dict())
    assert_close(module.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert_close(weight.grad.to_dense(), reference.weight.grad.to_dense() * (weight != 0))
    assert_close(module(input), expected)


def test_n_of_m_runs_along_the_inputs_of_a_conv1d():
    layer = Conv1D(6, 8)
    weight = layer.weight.detach().t().abs()
    sl.sparsify(layer, {"structure": "1:4"})
    expected = torch.stack([largest(group, 1) for group in weight.reshape(-1, 4)]).view(6, 8)
    assert torch.equal(mask_of(layer), expected)


@pytest.mark.parametrize("kind", ["SparseLinear", "SparseEmbedding", "SparseEmbeddingBag"])
def test_layers_that_were_born_sparse_densify_to_their_stock_module(kind):
    layer = getattr(sl, kind)(8, 12, sparsity=0.5)
    input = torch.randn(5, 8) if kind == "SparseLinear" else torch.randint(8, (5, 3))
    expected, stock = layer(input), layer.to_module()
    sl.densify(layer)
    assert (type(layer), repr(layer)) == (type(stock), repr(stock))
    assert_close(layer(input), expected)


def test_densify_says_what_it_cannot_restore():
    model = nn.ModuleDict({"heads": sl.SparseBmm(2, 4, 4), "fc": sl.SparseLinear(4, 4)})
    with pytest.warns(UserWarning, match="'heads'"):
        sl.densify(model)
    assert list(sl.summary(model).layers) == ["heads"]


def test_hooks_frozen_weights_and_a_module_used_twice_survive():
    shared, frozen = nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)
    model, calls = nn.Sequential(shared, frozen, shared), []
    shared.register_forward_hook(lambda *_: calls.append("forward"))
    shared.weight.register_hook(lambda gradient: calls.append(gradient.shape))
    report = sl.sparsify(model, {"targets": ["1", "2"], "sparsity": 0.75})
    model(torch.randn(2, 8)).sum().backward()
    assert list(report.layers) == ["0", "1"]
    assert calls == ["forward", "forward", (16,)]
    assert not frozen.values.requires_grad


def test_a_model_pruned_in_inference_mode_can_be_trained():
    model = mlp()
    with torch.inference_mode():
        sl.sparsify(model, 0.5)
        sl.sparsify(model, 0.8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert train_step(model, optimizer, 0) > train_step(model, optimizer, 0)


def test_an_optimizer_follows_into_sparse_layers_and_out_again():
    model = mlp()
    reference = copy.deepcopy(model)
    own, theirs = (torch.optim.AdamW(each.parameters(), 0.01) for each in (model, reference))
    last_loss = train_step(model, own, 0)
    train_step(reference, theirs, 0)
    sl.sparsify(model, 0.7)
    masked_copy(reference, model)
    for layer, stock in zip(linears(model), linears(reference), strict=True):
        for key in ("exp_avg", "exp_avg_sq"):
            theirs.state[stock.weight][key] *= mask_of(layer)
    sl.densify(model)
    for step in range(1, 4):
        assert_close(train_step(model, own, step), train_step(reference, theirs, step))
    assert last_loss.grad_fn is not None


def test_a_module_without_data_takes_the_values_it_is_given():
    module, source = nn.Linear(8, 4, bias=False, device="meta"), sl.SparseLinear(8, 4).double()
    change(Slot(module), source.pattern, source.values.detach().clone())
    assert_close(module.to_dense(), source.to_dense())


@pytest.mark.parametrize("mode", ["train", "eval", "no_grad", "inference_mode"])
@pytest.mark.parametrize("targets", ["*", "layers.1.*", "layers.1.self_attn.out_proj"])
@pytest.mark.parametrize("padded", [False, True])
def test_a_transformer_encoder_stays_sparse_and_right(mode, targets, padded):
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True, dtype=torch.float64)
    model = nn.TransformerEncoder(layer, 2).train(mode == "train")
    reference = copy.deepcopy(model)
    sl.sparsify(model, {"targets": targets, "types": "Linear", "sparsity": 0.7})
    masked_copy(reference, model)
    input = torch.randn(3, 5, 16, dtype=torch.float64)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [2]]) if padded else None
    real = ~padding if padded else torch.ones(3, 5, dtype=torch.bool)
    expected = reference(input, src_key_padding_mask=padding)[real]
    with getattr(torch, mode, torch.enable_grad)():
        output = model(input, src_key_padding_mask=padding)[real]
    assert_close(output, expected)
    if output.requires_grad:
        upstream = torch.randn_like(output)
        output.backward(upstream)
        expected.backward(upstream)
        for name in sl.summary(model).layers:
            sparse, stock = model.get_submodule(name), reference.get_submodule(name)
            assert_close(sparse.values.grad, stock.weight.grad[mask_of(sparse)])
    assert sl.densify(model).use_nested_tensor


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "options", [{"batch_first": True}, {"bias": False}, {"kdim": 6, "vdim": 6}]
)
def test_attention_keeps_its_output_projection_sparse(options, need_weights, training):
    model = nn.MultiheadAttention(8, 2, dtype=torch.float64, **options).train(training)
    reference = copy.deepcopy(model)
    report = sl.sparsify(model, {"types": "Linear", "sparsity": 0.5})
    assert list(report.layers) == ["out_proj"]
    assert any(each.name.endswith("_proj_weight") for each in report.dense)
    query = torch.randn(4, 4, 8, dtype=torch.float64)
    key = torch.randn(4, 4, 6, dtype=torch.float64) if "kdim" in options else query
    call = {"key_padding_mask": torch.eye(4, dtype=torch.bool), "need_weights": need_weights}
    expected = masked_copy(reference, model)(query, key, key, **call)
    with torch.set_grad_enabled(training):
        assert_close(model(query, key, key, **call), expected)


@pytest.mark.parametrize(
    "rule",
    [
        {"sparsity": 0.5, "distribution": "global", "schedule": {"end": 2}},
        {"sparsity": 0.5, "structure": "2x2", "method": "random"},
        {"structure": "2:4", "method": "sparsegpt"},
        {"sparsity": 0.5, "method": "wanda", "regrow": {"method": "set", "every": 1, "end": 2}},
        {"sparsity": 0.5, "regrow": {"method": "rigl", "every": 1, "end": 2}},
    ],
    ids=str,
)
def test_deterministic_mode_changes_nothing(rule, tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 12), Conv1D(4, 12))

    def life():
        model, input = build(), torch.randn(5, 8)
        optimizer = torch.optim.AdamW(model.parameters())
        calibration = None if rule.get("method") == "random" else [input]
        pruner = sl.Pruner(model, rule, optimizer, calibration=calibration)
        for _ in range(2):
            model(input).square().sum().backward()
            optimizer.step(), pruner.step()
        sl.save(model, tmp_path / "model")
        return [
            sl.densify(each).state_dict() for each in (model, sl.load(build(), tmp_path / "model"))
        ]

    expected = life()
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(life(), expected, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("storage", ["own", "flat", "tied", "joined"])
def test_the_work_grows_with_the_number_of_layers_and_no_faster(storage):
    def calls(count):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(count)))
        if storage == "flat":
            flat = nn.utils.parameters_to_vector(model.parameters()).detach()
            nn.utils.vector_to_parameters(flat, model.parameters())
        for layer in model if storage in ("tied", "joined") else ():
            layer.weight = model[0].weight
        optimizer, counter = torch.optim.SGD(model.parameters()), itertools.count()
        sys.setprofile(lambda *_: next(counter))
        try:
            types = "all" if storage == "joined" else "Linear"
            sl.sparsify(model, {"sparsity": 0.5, "types": types}, optimizer=optimizer)
        finally:
            sys.setprofile(None)
        return next(counter)

    calls(2)
    assert calls(200) < 11 * calls(20)
