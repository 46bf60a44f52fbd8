"""What a compiled model does as its weights, inputs and surroundings change."""

import copy
import gc
import inspect
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from fused_models import prepared, relative_error
from howto_inputs import save_with_tokenizer
from torch import nn
from torch.nn import functional as F

import sparselayers as sl
from sparselayers.ops.backends.native import fused


def mlp(int8=False):
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))
    model.append(nn.LayerNorm(64))
    return prepared(model, 0.6, [torch.randn(64, 64)] if int8 else None)[0]


def bert(kind=transformers.BertModel, **options):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    return kind(transformers.BertConfig(num_hidden_layers=1, vocab_size=99, **sizes, **options))


class Around(nn.Module):
    """Runs `function` on two layers and the input."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(24, 24), nn.Linear(24, 24), function

    def forward(self, x):
        return self.function(self.first, self.second, x)


def written_through_a_view(first, second, x):
    hidden = first(x)
    view = hidden.view(-1, 24)
    hidden.relu_()
    return second(view), hidden


def input_written_later(first, second, x):
    x = x.clone()
    hidden = first(x)
    x.zero_()
    return second(hidden), x


def argument_written(first, second, x):
    x += first(x)
    return (second(x),)


def result_written(first, second, x):
    hidden = first(x)
    hidden[:, 0] = 1
    return (second(hidden),)


def in_place_by_position(first, second, x):
    hidden, other = first(x), second(x)
    F.leaky_relu(other, 0.1, True)
    return second(F.hardtanh(hidden, 0.0, 0.3, True)), hidden, other


def written_inside_an_activation(first, second, x):
    gate = torch.sigmoid(x)
    x += 1
    return (first(x * gate),)


def mask_written_through_a_view(first, second, x):
    heads = [each.unflatten(2, (3, 8)).transpose(1, 2) for each in (first(x), second(x))]
    mask = (x[:, None, :, :1] > -9) & (x[:, None, None, :, 0] > -9)
    mask[:, :, 1, 0].fill_(False)
    later = first(x + 1).unflatten(2, (3, 8)).transpose(1, 2)
    values = second(x + 1).unflatten(2, (3, 8)).transpose(1, 2)
    return F.scaled_dot_product_attention(later, values, values, mask), *heads


def transposed_in_place(first, second, x):
    return (second(first(x).transpose_(0, 1)),)


def read_before_and_after_the_activation(first, second, x):
    hidden = first(x)
    return hidden, second(F.relu(hidden)) * hidden, hidden.transpose(0, 2).contiguous().view(-1)


def almost_known_activations(first, second, x):
    hidden = first(x)
    return (second(hidden * torch.sigmoid(1.7 * hidden)).clamp(max=1e-3).tanh(),)


def heads_as_a_result(first, second, x):
    heads = [each.unflatten(2, (3, 8)).transpose(1, 2) for each in (first(x), second(x))]
    scores = (heads[0] * 2).contiguous() + 1
    return scores, F.scaled_dot_product_attention(heads[0], heads[1], heads[1], is_causal=True)


def mixed_positions(first, second, x):
    hidden = first(x) + x.mean(2, keepdim=True) + x[0]
    return (second(hidden.reshape(x.shape[1], x.shape[0], 24) - 1).softmax(1),)


def graph_break(first, second, x):
    hidden = first(x)
    return (second(hidden if hidden.sum().item() > 0 else -hidden),)


@pytest.mark.parametrize(
    "function",
    [
        written_through_a_view,
        input_written_later,
        argument_written,
        result_written,
        in_place_by_position,
        written_inside_an_activation,
        mask_written_through_a_view,
        transposed_in_place,
        read_before_and_after_the_activation,
        almost_known_activations,
        heads_as_a_result,
        mixed_positions,
        graph_break,
    ],
)
@torch.no_grad()
def test_an_unusual_graph_gives_the_dense_result(function):
    model, dense = prepared(Around(function), 0.5)
    sl.compile(model)
    for shape in ((3, 7, 24), (5, 2, 24)):
        x, same = (torch.randn(shape, generator=torch.Generator().manual_seed(1)) for _ in "ab")
        torch.testing.assert_close((*model(x), x), (*dense(same), same))
    assert model.forward.fusions


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("int8", [False, True])
def test_the_next_call_uses_new_weights(int8, mode):
    x, limit = torch.randn(20, 64), 0.03 if int8 else 1e-6
    with mode():
        model, other = sl.compile(mlp(int8)), mlp(int8)
        assert relative_error(model(x), other(x)) > 0.5
        sl.load_state_dict(model, other.state_dict())
        assert relative_error(model(x), other(x)) < limit
        for each in (model, other):
            each[1].bias.data += 1
            each[4].weight.data *= -2
            each[4].eps = 0.5
            (each[3].scales if int8 else each[3].values).data *= 3
        assert relative_error(model(x), other(x)) < limit
    assert all(fusion.calls == 1 for fusion in model.forward.fusions)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_bytes_of_the_same_size_are_loaded(mode):
    x = torch.randn(20, 64)
    with mode():
        models = (nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)).eval() for _ in "ab")
        model, other = (sl.quantize(each, dense=True) for each in models)
        sl.compile(model)(x)
        model.load_state_dict(other.state_dict())
        assert relative_error(model(x), other(x)) < 0.02


@torch.no_grad()
def test_a_compiled_model_can_be_pruned_further_quantised_and_densified():
    model, x = sl.compile(mlp()), torch.randn(20, 64)
    changes = (
        lambda: sl.sparsify(model, {"sparsity": 0.8, "method": "admm"}, calibration=[x, x + 1]),
        lambda: sl.quantize(model, calibration=[x]),
        lambda: sl.densify(model),
    )
    for change in changes:
        model(x)
        change()
        assert relative_error(model(x), nn.Sequential.forward(model, x)) < 0.02


@torch.no_grad()
def test_a_lone_layer_can_be_compiled_and_then_change_its_class():
    layer, x = sl.compile(mlp()[1]), torch.randn(20, 64)
    expected = layer(x)
    assert relative_error(sl.quantize(layer)(x), expected) < 0.02
    assert relative_error(sl.densify(layer)(x), expected) < 0.02


@torch.no_grad()
def test_a_hook_that_is_added_later_runs():
    model, x, seen = sl.compile(mlp()), torch.randn(20, 64), []
    before = model(x)
    with model[2].register_forward_hook(lambda _, inputs, result: seen.append(result) or -result):
        torch.testing.assert_close(model(x), nn.Sequential.forward(model, x))
        assert relative_error(model(x), before) > 0.5
    torch.testing.assert_close(seen[0], seen[1])
    assert torch.equal(model(x), before)


@torch.no_grad()
def test_a_global_hook_that_is_added_later_runs():
    model, x, seen = sl.compile(mlp()), torch.randn(20, 64), []
    model(x)
    with nn.modules.module.register_module_forward_hook(lambda each, *_: seen.append(each)):
        model(x)
    assert seen == [*model, model]


@torch.no_grad()
def test_a_bad_input_raises_as_before_and_spoils_no_later_call():
    model = sl.compile(mlp()[1:].eval())
    with pytest.raises(ValueError, match="64 features"):
        model(torch.randn(20, 65))
    with pytest.raises(TypeError, match="float64"):
        model(torch.randn(20, 64).double())
    model(torch.randn(20, 64))
    assert [fusion.fused["spmm"] for fusion in model.forward.fusions] == [2]


@pytest.mark.parametrize("strict", [False, True])
def test_a_compiled_model_can_be_exported(strict):
    model, x = sl.compile(mlp()), torch.randn(20, 64)
    with torch.no_grad():
        expected, program = model(x), torch.export.export(model, (x,), strict=strict)
    torch.testing.assert_close(program.module()(x), expected)


def test_gradients_training_and_autocast_run_as_before():
    model, x = mlp(), torch.randn(20, 64)
    plain = copy.deepcopy(model)
    sl.compile(model)
    with pytest.warns(UserWarning, match="no_grad"):
        model(x).sin().sum().backward()
    plain(x).sin().sum().backward()
    assert torch.equal(model[1].values.grad, plain[1].values.grad)
    with torch.no_grad():
        with torch.autocast("cpu"):
            assert torch.equal(model(x), plain(x))
        with pytest.warns(UserWarning, match="eval"):
            assert torch.equal(model.train()(x), plain(x))
    assert not model.forward.fusions


@torch.no_grad()
def test_a_new_length_or_batch_size_does_not_compile_again():
    model, dense = prepared(bert(), 0.6)
    sl.compile(model)
    for shape in ((4, 4), (2, 31), (7, 100), (3, 2)):
        ids = torch.randint(99, shape)
        torch.testing.assert_close(model(ids)[0], dense(ids)[0])
    assert len(model.forward.fusions) == 1


@pytest.mark.slow
@torch.no_grad()
def test_a_long_padded_sequence_needs_no_matrix_of_scores():
    model, dense = prepared(bert(max_position_embeddings=8192), 0.6)
    ids, mask = torch.randint(99, (2, 8192)), torch.arange(8192) < torch.tensor([[8192], [5000]])
    sl.compile(model)(ids[:, :9].clone(), mask[:, :9].clone())
    with torch.profiler.profile(profile_memory=True) as profile:
        result = model(ids, mask)[0]
    assert max(event.cpu_memory_usage for event in profile.events()) < 8192**2 // 8
    torch.testing.assert_close(result[1, :5000], dense(ids[1:, :5000])[0][0])


def test_threads_may_share_a_model():
    model, inputs = sl.compile(mlp(int8=True)), [torch.randn(8 + n, 64) for n in range(40)]
    call = torch.no_grad()(model)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, inputs))
    assert all(torch.equal(result, call(x)) for result, x in zip(results, inputs, strict=True))


@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_nan_and_infinity_stay_in_their_own_rows(int8):
    model, x = mlp(int8)[1:].eval(), torch.randn(20, 64)
    clean = sl.compile(model)(x)
    x[3, 5], x[11, 60] = math.nan, math.inf
    result = model(x)
    is_spoilt = result.isnan().all(1)
    assert is_spoilt.nonzero().flatten().tolist() == [3, 11]
    assert torch.equal(result[~is_spoilt], clean[~is_spoilt])
    assert model.forward.fusions[0].calls == 1


@torch.no_grad()
def test_a_wrong_width_is_named():
    with pytest.raises(ValueError, match="64 features"):
        sl.compile(mlp(int8=True)[1:].eval())(torch.randn(20, 65))


@torch.no_grad()
def test_copies_and_pickles_are_independent():
    model, x = sl.compile(mlp()), torch.randn(20, 64)
    before = model(x)
    stored = pickle.dumps(model)
    assert b"compil" not in stored
    copies = copy.deepcopy(model), pickle.loads(stored)
    model[4].bias += 1
    for each in copies:
        torch.testing.assert_close(each(x), before)


@torch.no_grad()
def test_a_deleted_model_frees_its_weights():
    gc.collect()
    model, count = sl.compile(mlp(int8=True)), len(fused._matrices)
    model(torch.randn(20, 64))
    assert len(fused._matrices) == count + 2
    packed = weakref.ref(model[1].packed)
    del model
    gc.collect()
    assert packed() is None
    assert len(fused._matrices) == count


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_backend_has_a_name(dynamic):
    model, x = mlp(), torch.randn(20, 64)
    compiled = torch.compile(model, backend="sparselayers", dynamic=dynamic)
    for epsilon in (1e-5, 0.5):
        model[4].eps = epsilon
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), model(x))
            with torch.profiler.profile() as profile:
                compiled(x)
        assert not any("spmm" in event.name or "gelu" in event.name for event in profile.events())
    gradients = [torch.autograd.grad(f(x).sin().sum(), model[1].values) for f in (compiled, model)]
    torch.testing.assert_close(*gradients)


def test_what_cannot_gain_is_said():
    with pytest.raises(ValueError, match="no sparse or int8 layer"):
        sl.compile(nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="float32 on the CPU"):
        sl.compile(mlp().bfloat16())
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=99)
    decoder = prepared(transformers.GPT2LMHeadModel(config), 0.6)[0]
    with pytest.warns(UserWarning, match="decoder"):
        sl.compile(decoder)
    assert not any("forward" in vars(module) for module in decoder.modules())


@pytest.mark.slow
def test_generation_compiles_only_the_encoder():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, vocab_size=99, decoder_start_token_id=0)
    model, dense = prepared(transformers.T5ForConditionalGeneration(config), 0.5)
    ids = torch.randint(2, 99, (2, 9))
    assert torch.equal(*(m.generate(ids, max_new_tokens=5) for m in (sl.compile(model), dense)))
    assert model.encoder.forward.fusions[0].calls
    assert "forward" not in vars(model.decoder)


@pytest.mark.sweep
@pytest.mark.parametrize("library", ["pipeline", "SentenceTransformer", "CrossEncoder"])
def test_it_works_in_place_inside_other_libraries(library, tmp_path):
    import sentence_transformers

    save_with_tokenizer(bert(transformers.BertForSequenceClassification, num_labels=1), tmp_path)
    texts = ["w1 w2 w3", "w4 w5 w6 w7 w8 w9", "w2"] * 2
    if library == "pipeline":
        pipeline = transformers.pipeline("text-classification", str(tmp_path), batch_size=6)
        model, call = pipeline.model, lambda: [each["score"] for each in pipeline(texts)]
    else:
        model = getattr(sentence_transformers, library)(str(tmp_path), device="cpu")
        pairs = list(zip(texts, texts[::-1], strict=True))
        call = lambda: model.predict(pairs) if library == "CrossEncoder" else model.encode(texts)  # noqa: E731
    sl.sparsify(model, 0.5)
    (base,) = (each for each in model.modules() if isinstance(each, transformers.BertModel))
    expected, signature = call(), inspect.signature(base.forward)
    sl.compile(model)
    torch.testing.assert_close(call(), expected)
    assert inspect.signature(base.forward) == signature
    assert base.forward.fusions[0].fused["scaled_dot_product_attention"] == 1
