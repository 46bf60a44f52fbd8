import copy
import gc

import pytest
import torch
from calibration_oracle import halving_jobs, run, surgeon, wanda_half, weight_of
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import sparselayers as sl
from sparselayers.nn.slot import Slot
from sparselayers.pruning.calibration.sequential import prune_sequentially
from sparselayers.pruning.methods import METHODS, Job
from sparselayers.pruning.methods.moments import Moments


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.gate, self.up = nn.Linear(12, 8), nn.Linear(8, 12), nn.Linear(8, 12)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return x + self.dropout(self.down(self.gate(x).sigmoid() * self.up(x)))


class Overwriting(Gated):
    def forward(self, x):
        gate = self.gate(x)
        return x + self.down(gate * self.up(x.relu_()))


class Stack(nn.Module):
    def __init__(self, depth=4, wiring="chain"):
        super().__init__()
        block = Overwriting if wiring == "in place" else Gated
        self.blocks, self.wiring = nn.ModuleList(block() for _ in range(depth)), wiring

    def forward(self, x, attention_mask=None):
        order = {"reversed": self.blocks[::-1], "looped": [*self.blocks] * 2}
        outputs = []
        for index, block in enumerate(order.get(self.wiring, self.blocks)):
            if self.wiring == "skips" and index == 3:
                x += outputs[0]
            x = block(2 * x if self.wiring == "scaled" else x)
            outputs.append(x)
        return x


def inputs_of(model, layers, batches):
    seen = {layer: [] for layer in layers}

    def hook(layer, args):
        seen[layer].append(args[0].flatten(0, -2).clone())

    handles = [layer.register_forward_pre_hook(hook) for layer in layers]
    with torch.no_grad():
        for batch in batches:
            model(**batch) if isinstance(batch, dict) else model(batch.clone())
    for handle in handles:
        handle.remove()
    return {layer: torch.cat(parts) for layer, parts in seen.items()}


def check_against_full_passes(model, blocks_of, batches, names=None):
    """Each block must be pruned on what whole forward passes bring it, after those before it."""
    oracle = copy.deepcopy(model.double()).eval()
    results = run(model, halving_jobs(model, "sparsegpt", names), batches)
    name_of = {job.slot.module: job.name for job in halving_jobs(oracle, "sparsegpt", names)}
    for block in blocks_of(oracle):
        layers = [layer for layer in block.modules() if layer in name_of]
        for layer, inputs in inputs_of(oracle, layers, batches).items():
            mask, weight = results.pop(name_of[layer])
            assert_close(weight, surgeon(weight_of(layer), inputs, mask)[1], atol=1e-9, rtol=0)
            weight_of(layer).copy_(weight)
    assert not results


def random_batches(count=3):
    return list(torch.randn(count, 2, 5, 8, dtype=torch.float64))


@pytest.mark.parametrize("wiring", ["chain", "reversed", "looped", "skips", "scaled", "in place"])
def test_each_block_sees_the_pruned_blocks_before_it(wiring):
    batches = random_batches()
    before = copy.deepcopy(batches)
    step = -1 if wiring == "reversed" else 1
    check_against_full_passes(Stack(5, wiring), lambda model: model.blocks[::step], batches)
    assert_close(batches, before)


def test_layers_outside_blocks_go_one_by_one():
    model = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 6), nn.Linear(6, 4))
    check_against_full_passes(model, lambda model: model, random_batches())


@pytest.mark.parametrize("family", ["gpt2", "llama", "distilbert", "t5"])
@pytest.mark.sweep
def test_transformers(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2, "vocab_size": 30}
    own, stack = {
        "gpt2": ({}, "h"),
        "llama": ({"intermediate_size": 12}, "layers"),
        "distilbert": ({"hidden_dim": 12}, "transformer.layer"),
        "t5": ({"d_ff": 12, "d_kv": 4, "num_decoder_layers": 4}, "decoder.block"),
    }[family]
    config = transformers.AutoConfig.for_model(family, **sizes, **own)
    keys = ["input_ids", "decoder_input_ids"] if family == "t5" else ["input_ids"]
    batches = [{key: torch.randint(30, (2, 7)) for key in keys} for _ in range(2)]
    model = transformers.AutoModel.from_config(config)
    check_against_full_passes(model, lambda model: model.get_submodule(stack), batches, stack)


@pytest.mark.slow
def test_only_one_blocks_hessians_are_alive_and_a_shared_input_has_one():
    model, alive = Stack(2).double(), []

    def apply(job, pattern, values):
        alive.append(sum(type(thing) is Moments for thing in gc.get_objects()))

    gc.collect()
    prune_sequentially(model, halving_jobs(model, "sparsegpt"), random_batches(), apply)
    assert alive == [2, 2, 1] * 2


def test_methods_may_differ_between_layers_that_share_an_input():
    model, batches = Gated().double(), random_batches()
    oracle, inputs = copy.deepcopy(model), torch.cat(batches).flatten(0, 1)
    jobs = [
        Job("0.gate", Slot(model.gate), METHODS["wanda"], 48),
        Job("0.up", Slot(model.up), METHODS["sparsegpt"], 48),
    ]
    results = run(nn.Sequential(model, Gated().double()), jobs, batches)
    assert torch.equal(results["0.gate"][0], wanda_half(weight_of(oracle.gate), inputs))
    mask, weight = results["0.up"]
    assert_close(weight, surgeon(weight_of(oracle.up), inputs, mask)[1])


@pytest.mark.parametrize(
    "form",
    [
        lambda batches: iter(batches),
        lambda batches: [(batch,) for batch in batches],
        lambda batches: [{"x": batch} for batch in batches],
        lambda batches: torch.cat(batches),
        lambda batches: {"x": torch.cat(batches)},
        lambda batches: [*batches, batches[0][:0]],
        lambda batches: torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(torch.cat(batches)), batch_size=4
        ),
    ],
)
def test_forms_of_calibration_data(form):
    model, batches = Stack().double(), random_batches()
    other = copy.deepcopy(model)
    expected = run(other, halving_jobs(other, "sparsegpt"), batches)
    assert_close(run(model, halving_jobs(model, "sparsegpt"), form(batches)), expected)


class Rearranged(Stack):
    def forward(self, x, **masks):
        return super().forward(self.rearrange(x))


@pytest.mark.parametrize(
    "rearrange", [lambda x: x, lambda x: x.flatten(0, 1), lambda x: x.transpose(0, 1)]
)
def test_padding_is_left_out(rearrange):
    model, x = Rearranged().double(), random_batches(1)[0]
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
    x[mask == 0] = float("nan")
    other = copy.deepcopy(model)
    model.rearrange, other.rearrange = rearrange, lambda x: x
    expected = run(other, halving_jobs(other, "sparsegpt"), [x[mask == 1]])
    batches = [{"x": x, "attention_mask": mask}]
    assert_close(run(model, halving_jobs(model, "sparsegpt"), batches), expected)


@pytest.mark.parametrize(
    "masks",
    [
        {"attention_mask": torch.zeros(2, 4)},
        {"attention_mask": torch.tensor([[0, 0, 0, -1e9, -1e9]] * 2)},
        {"attention_mask": None},
        {"attention_mask": torch.eye(2, 5), "decoder_input_ids": torch.zeros(2, 5)},
        {"attention_mask": torch.eye(2, 5), "decoder_attention_mask": 1 - torch.eye(2, 5)},
    ],
)
def test_no_token_is_lost_to_a_mask_that_may_not_be_its_own(masks):
    model, x = Rearranged().double(), random_batches(1)[0]
    model.rearrange = lambda x: x
    other = copy.deepcopy(model)
    expected = run(other, halving_jobs(other, "sparsegpt"), [x])
    assert_close(run(model, halving_jobs(model, "sparsegpt"), [{"x": x, **masks}]), expected)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_the_output_projection_of_attention(batch_first, is_sparse):
    attention = nn.MultiheadAttention(8, 2, batch_first=batch_first).double()
    x = torch.randn(3, 7, 8, dtype=torch.float64)
    q, k, v = (
        part.unflatten(2, (2, 4)).transpose(1, 2)
        for part in F.linear(x, attention.in_proj_weight).detach().chunk(3, -1)
    )
    heads = ((q @ k.mT / 2).softmax(-1) @ v).transpose(1, 2).reshape(21, 8)
    if is_sparse:
        attention.out_proj = sl.SparseLinear.from_dense(attention.out_proj, 0.2)
    dense = weight_of(attention.out_proj).clone()
    x = x if batch_first else x.transpose(0, 1)
    mask, weight = run(attention, halving_jobs(attention, "sparsegpt"), [(x, x, x)])["out_proj"]
    assert_close(weight, surgeon(dense, heads, mask)[1])


def test_a_transformer_encoder_whose_fast_path_calls_no_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 3).double(), random_batches(1)[0]
    first = copy.deepcopy(model.layers[0])
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    batch = {"src": x, "src_key_padding_mask": padding}
    inputs = inputs_of(first, [first.linear2], [batch])[first.linear2]
    results = run(model.eval(), halving_jobs(model, "sparsegpt"), [batch])
    assert len(results) == 9
    mask, weight = results["layers.0.linear2"]
    assert_close(weight, surgeon(weight_of(first.linear2), inputs, mask)[1])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_parent_that_both_calls_a_layer_and_uses_its_weight(is_sparse):
    class Parent(nn.Module):
        def forward(self, a, b):
            return self.layer(input=a) + F.linear(b, self.layer.weight)

    model, (a, b) = Parent(), random_batches(2)
    model.layer = (sl.SparseLinear(8, 6, sparsity=0.2) if is_sparse else nn.Linear(8, 6)).double()
    dense = weight_of(model.layer).clone()
    with pytest.warns(UserWarning, match="'layer': a parent reads"):
        mask, weight = run(model, halving_jobs(model, "sparsegpt"), [(a, b)])["layer"]
    assert_close(weight, surgeon(dense, torch.cat([a, b]).flatten(0, 1), mask)[1])


def test_experts_that_only_some_batches_reach():
    class Routed(Stack):
        def forward(self, x):
            return self.blocks[len(x) - 1](x)

    batches = [torch.randn(size, 9, 8, dtype=torch.float64) for size in (1, 2, 3, 2)]
    check_against_full_passes(Routed(3), lambda model: model.blocks, batches)


@pytest.mark.slow
def test_a_model_that_has_been_compiled_and_run():
    model, batches = Stack(2).double().eval(), random_batches()
    other = copy.deepcopy(model)
    model.compile(backend="eager")
    with torch.no_grad():
        model(batches[0])
    expected = run(other, halving_jobs(other, "wanda"), batches)
    assert_close(run(model, halving_jobs(model, "wanda"), batches), expected)
