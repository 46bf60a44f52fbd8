"""SparseLSTM, SparseGRU and SparseRNN against torch's modules in float64, on every backend."""

import pytest
import torch
from stock_oracle import Twins, never_dense
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close

import sparselayers as sl

pytestmark = never_dense
DEEP = {"num_layers": 2, "bidirectional": True}
MODULES = {
    "lstm": lambda: nn.LSTM(5, 7),
    "deep lstm": lambda: nn.LSTM(5, 7, batch_first=True, **DEEP),
    "projected lstm": lambda: nn.LSTM(5, 7, proj_size=3, **DEEP),
    "lstm without bias": lambda: nn.LSTM(5, 7, 3, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(5, 7, batch_first=True),
    "deep gru": lambda: nn.GRU(5, 7, **DEEP),
    "gru without bias": lambda: nn.GRU(5, 7, 2, bias=False),
    "deep rnn": lambda: nn.RNN(5, 7, **DEEP),
    "relu without bias": lambda: nn.RNN(5, 7, 2, "relu", bias=False, batch_first=True),
}
each_module = pytest.mark.parametrize("build", MODULES.values(), ids=MODULES)
each_cell = pytest.mark.parametrize("name", ["projected lstm", "deep gru", "deep rnn"])


def operands(module, steps=4, batch=(3,)):
    count = module.num_layers * (1 + module.bidirectional)
    hidden = torch.randn(count, *batch, module.proj_size or 7)
    state = (hidden, torch.randn(count, *batch, 7)) if module.mode == "LSTM" else hidden
    return torch.randn((*batch, steps, 5) if module.batch_first else (steps, *batch, 5)), state


def called(module, *inputs):
    return module(*inputs)


def packed(lengths):
    def call(module, input, *state):
        is_sorted = lengths == sorted(lengths, reverse=True)
        output, last = module(
            pack_padded_sequence(input, lengths, module.batch_first, is_sorted), *state
        )
        return nn.utils.rnn.pad_packed_sequence(output)[0], last

    return call


@each_module
def test_outputs_and_gradients(backend, device, build):
    twins = Twins(build(), device=device)
    assert isinstance(twins.sparse, sl.SparseLSTM | sl.SparseGRU | sl.SparseRNN)
    input, state = operands(twins.stock)
    twins.check(called, input)
    twins.check(called, input, state)
    twins.check(called, *operands(twins.stock, batch=()))
    twins.check(called, *operands(twins.stock, steps=1, batch=(1,)))
    twins.check(packed([4, 4, 1]), input)
    twins.check(packed([2, 4, 3]), input, state)
    with torch.inference_mode():
        twins.check(packed([2, 4, 3]), input, state, order=0)


@each_cell
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-4), (torch.float16, 3e-2), (torch.bfloat16, 2e-1)]
)
def test_narrower_types(backend, device, name, dtype, error):
    twins = Twins(MODULES[name](), device=device, dtype=dtype)
    twins.check(called, *operands(twins.stock, batch=(19,)), rtol=error, atol=error)


@each_cell
@pytest.mark.parametrize("sparse", ["_ih_", "_hh_", "l1_reverse", "_hh_l0"])
def test_some_weights_stay_dense(backend, device, name, sparse):
    twins = Twins(MODULES[name](), lambda key: sparse in key, device)
    twins.check(called, *operands(twins.stock))
    twins.check(packed([2, 4, 3]), *operands(twins.stock))


@each_cell
def test_second_derivatives_through_a_state_that_is_handed_on(backend, device, name):
    def twice(module, input, state):
        return packed([2, 4, 3])(module, input, module(input, state)[1])

    twins = Twins(MODULES[name](), device=device)
    twins.check(twice, *operands(twins.stock), order=2)


@each_cell
def test_results_that_are_left_unused_or_overwritten(device, name):
    twins = Twins(MODULES[name](), device=device)
    twins.check(lambda module, *inputs: module(*inputs)[1][-1], *operands(twins.stock))
    twins = Twins(type(twins.stock)(5, 7), device=device)
    twins.check(lambda module, *inputs: module(*inputs)[0].relu_(), *operands(twins.stock))


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("training", [False, True])
def test_dropout_draws_what_torch_draws(cls, training):
    def seeded(module, input):
        torch.manual_seed(1)
        return module(input)

    twins = Twins(cls(5, 7, 3, dropout=0.5, bidirectional=True).train(training))
    twins.check(seeded, torch.randn(4, 3, 5))


@each_cell
def test_an_empty_batch(device, name):
    twins = Twins(MODULES[name](), device=device)
    twins.check(called, *operands(twins.stock, batch=(0,)))


@each_cell
def test_frozen_weights(name):
    twins = Twins(MODULES[name]().requires_grad_(False))
    input = operands(twins.stock)[0].double().requires_grad_()
    slopes = [
        torch.autograd.grad(m(input)[0].sin().sum(), input) for m in (twins.sparse, twins.stock)
    ]
    assert_close(*slopes)


@each_cell
def test_torch_func_and_forward_mode(name):
    twins = Twins(MODULES[name]())
    input = operands(twins.stock, steps=2, batch=(2,))[0].double()
    expected = torch.autograd.functional.jacobian(lambda x: twins.stock(x)[0], input)

    def run(x):
        return twins.sparse(x)[0]

    assert_close(torch.func.jacrev(run)(input), expected)
    assert_close(torch.func.jacfwd(run)(input), expected)
    assert_close(torch.autograd.functional.jacobian(run, input, vectorize=True), expected)
    assert_close(torch.vmap(run, 1, 1)(input), twins.stock(input)[0])
    with torch.autograd.forward_ad.dual_level():
        dual = run(torch.autograd.forward_ad.make_dual(input, input))
        tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
    assert_close(tangent, torch.tensordot(expected, input, 3))


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    ("input", "state"),
    [
        (ones(5), None),
        (ones(1, 4, 3, 5), None),
        (ones(4, 3, 6), None),
        (ones(0, 3, 5), None),
        (ones(4, 3, 5).float(), None),
        (ones(4, 3, 5), ones(1, 7)),
        (ones(4, 5), ones(1, 1, 7)),
        (ones(4, 3, 5), ones(1, 1, 7)),
        (ones(4, 3, 5), ones(2, 3, 7)),
        (ones(4, 3, 5), ones(1, 3, 6)),
        (ones(4, 3, 5), ones(1, 3, 7).float()),
        (PackedSequence(ones(4, 6), torch.tensor([2, 2])), None),
        (PackedSequence(ones(4, 5), torch.tensor([3, 2])), None),
    ],
)
def test_bad_inputs_raise_as_in_torch(cls, input, state):
    state = (state, state) if cls is nn.LSTM and state is not None else state
    Twins(cls(5, 7)).check_error(lambda module: module(input, state))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"hidden_size": 0}, ValueError),
        ({"hidden_size": 7.0}, TypeError),
        ({"dropout": 2}, ValueError),
        ({"num_layers": 0}, ValueError),
        ({"sparsity": 1.5}, ValueError),
        ({"pattern": {"weight": None}}, TypeError),
        ({"dtype": torch.int32}, TypeError),
    ],
)
@pytest.mark.parametrize("cls", [sl.SparseLSTM, sl.SparseGRU])
def test_bad_arguments(cls, options, error):
    with pytest.raises(error):
        cls(**{"input_size": 5, "hidden_size": 7, **options})
