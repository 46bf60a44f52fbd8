"""SparseMultiheadAttention against torch's module in float64, on every backend."""

import itertools

import pytest
import torch
from stock_oracle import Twins, never_dense
from torch import nn
from torch.nn import functional as F

import sparselayers as sl
from sparselayers.nn.conversion.convert import adapt_parents

pytestmark = [never_dense, pytest.mark.filterwarnings("ignore:Support for mismatched")]
OPTIONS = [
    {},
    {"batch_first": True, "bias": False},
    {"kdim": 5, "vdim": 6, "batch_first": True},
    {"kdim": 5, "add_bias_kv": True, "bias": False},
    {"add_zero_attn": True},
    {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True},
]
# With only `out_proj` sparse the module stays torch's, and reaches us through that weight.
SPARSE = {"all": "weight", "input": "proj_weight", "out_proj": "out_proj"}


def operands(module, batch=(3,), keys=5):
    def sequence(length, features):
        is_first = module.batch_first
        return torch.randn((*batch, length, features) if is_first else (length, *batch, features))

    return sequence(4, 8), sequence(keys, module.kdim), sequence(keys, module.vdim)


def masks(batch, keys):
    causal = torch.ones(4, keys, dtype=torch.bool).triu(1)
    padding = (torch.rand(*batch, keys) < 0.4).index_fill(-1, torch.tensor(0), False)
    return [
        {},
        {"attn_mask": causal, "is_causal": True},
        {"attn_mask": causal, "is_causal": True, "key_padding_mask": padding},
        {"key_padding_mask": padding, "average_attn_weights": False},
        {"key_padding_mask": torch.randn(*batch, keys).double(), "attn_mask": causal},
        {"attn_mask": torch.randn(2 * torch.Size(batch).numel(), 4, keys).double()},
    ]


def calling(order, **options):
    def call(module, *inputs):
        device = inputs[0].device
        own = {k: each.to(device) if torch.is_tensor(each) else each for k, each in options.items()}
        return module(*(inputs[at] for at in order), **own)

    return call


@pytest.mark.parametrize("sparse", SPARSE)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_option(device, options, sparse):
    twins = Twins(nn.MultiheadAttention(8, 2, **options), lambda key: SPARSE[sparse] in key, device)
    assert isinstance(twins.sparse, sl.SparseMultiheadAttention) == (sparse != "out_proj")
    for batch, need_weights in itertools.product([(3,), ()], [False, True]):
        for mask in masks(batch, 5):
            call = calling((0, 1, 2), need_weights=need_weights, **mask)
            twins.check(call, *operands(twins.stock, batch))


@pytest.mark.parametrize("sparse", SPARSE)
@pytest.mark.parametrize("options", OPTIONS[:3], ids=str)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
def test_inputs_that_are_one_tensor(backend, device, options, sparse, dtype, error):
    stock = nn.MultiheadAttention(8, 2, **options)
    twins = Twins(stock, lambda key: SPARSE[sparse] in key, device, dtype)
    for order in [(0, 1, 2)] if "kdim" in options else [(0, 0, 0), (0, 1, 1), (0, 0, 1), (0, 1, 2)]:
        inputs = operands(stock, keys=4)[: max(order) + 1]
        for need_weights in (False, True):
            twins.check(calling(order, need_weights=need_weights), *inputs, rtol=error, atol=error)


def test_one_of_three_separate_weights_is_sparse(backend, device):
    twins = Twins(nn.MultiheadAttention(8, 2, kdim=5), lambda key: key == "k_proj_weight", device)
    twins.check(calling((0, 1, 2)), *operands(twins.stock), order=2)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_dropout_draws_what_torch_draws(need_weights, training):
    def seeded(module, *inputs):
        torch.manual_seed(1)
        return module(*inputs, need_weights=need_weights)

    twins = Twins(nn.MultiheadAttention(8, 2, dropout=0.5).train(training))
    twins.check(seeded, *operands(twins.stock))


def test_attention_stays_fused():
    layer, input = sl.SparseMultiheadAttention(8, 2), torch.randn(4, 3, 8)
    with torch.profiler.profile() as profile:
        layer(input, input, input, need_weights=False)
    names = {event.name for event in profile.events()}
    assert any("flash_attention" in name for name in names)
    assert not names & {"aten::bmm", "aten::linear", "aten::softmax"}


def test_torchs_function_with_static_keys():
    def call(module, query, *static):
        weights = (module.in_proj_weight, module.in_proj_bias, None, None, True, 0.0)
        out = module.out_proj.weight, module.out_proj.bias
        options = dict(zip(("static_k", "static_v"), static, strict=True))
        return F.multi_head_attention_forward(query, query, query, 8, 2, *weights, *out, **options)

    Twins(nn.MultiheadAttention(8, 2)).check(call, torch.randn(4, 3, 8), *torch.randn(2, 6, 5, 4))


@pytest.mark.parametrize("mode", ["train", "eval", "no_grad", "inference_mode"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("sparse", ["weight", "in_proj", "encoder.layers.1.self_attn.in_proj"])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")
def test_inside_a_transformer(device, mode, batch_first, sparse):
    stock = nn.Transformer(8, 2, 2, 1, 12, dropout=0, batch_first=batch_first)
    twins = Twins(stock.train(mode == "train"), lambda key: sparse in key, device)
    adapt_parents(twins.sparse)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [2]])
    causal = nn.Transformer.generate_square_subsequent_mask(4, dtype=torch.float64)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    target, source, _ = operands(stock.encoder.layers[0].self_attn)
    with getattr(torch, mode, torch.enable_grad)():
        call = calling((0, 1), tgt_mask=causal, **masks)
        twins.check(call, source, target, order=int(torch.is_grad_enabled()))


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


@pytest.mark.parametrize("sparse", ["all", "out_proj"])
@pytest.mark.parametrize("kdim", [8, 5])
@pytest.mark.parametrize(
    "fault",
    [
        lambda k: {"query": ones(8)},
        lambda k: {"query": ones(4, 8)},
        lambda k: {"query": ones(4, 3, 6)},
        lambda k: {"query": ones(4, 3, 8).float()},
        lambda k: {"query": ones(4, 1, 8)},
        lambda k: {"key": ones(6, 3, k)},
        lambda k: {"key": ones(5, 3, 6)},
        lambda k: {"key": ones(5, 3, 6), "value": ones(5, 3, 6)},
        lambda k: {"key": ones(5, 1, k), "value": ones(5, 1, k)},
        lambda k: {"is_causal": True},
        lambda k: {"attn_mask": ones(1, 5)},
        lambda k: {"attn_mask": ones(3, 4, 5)},
        lambda k: {"attn_mask": ones(3, 2, 4, 5)},
        lambda k: {"attn_mask": ones(4, 5).long()},
        lambda k: {"key_padding_mask": ones(5)},
        lambda k: {"key_padding_mask": ones(5, 3)},
    ],
)
def test_bad_inputs_raise_as_in_torch(fault, kdim, sparse):
    stock = nn.MultiheadAttention(8, 2, kdim=kdim, vdim=kdim)
    inputs = {"query": ones(4, 3, 8), "key": ones(5, 3, kdim), "value": ones(5, 3, kdim)}
    twins = Twins(stock, lambda key: SPARSE[sparse] in key)
    twins.check_error(lambda module: module(**inputs | fault(kdim)), says="expected|only bool")


@pytest.mark.parametrize(("sizes", "error"), [((8, 3), AssertionError), ((0, 1), ValueError)])
def test_bad_arguments(sizes, error):
    with pytest.raises(error, match="embed_dim"):
        sl.SparseMultiheadAttention(*sizes)
